"""Checks that torch can use a device, and that encoding and training there give the results that a CPU gives."""

import copy
import time
from typing import Any

import numpy as np
import torch

from garner_ray.arrays import Array
from garner_ray.devices import require_usable_gpu, training_dtype
from garner_ray.doctor.findings import Passed
from garner_ray.errors import GarnerError
from garner_ray.recipes import RECIPES
from garner_ray.recipes.declaration import Sampler
from garner_ray.recipes.loop import RecipeModel, Trainer
from garner_ray.vision import gpu_decoding
from garner_ray.vision.encoders import Encoder
from garner_ray.vision.gpu_failures import ADVICE
from garner_ray.vision.pictures import Framing, decode

DRIVER_FIX = "See that `nvidia-smi` works on that node and shows the GPU free, or replace the node."

ENCODING_FIX = "If the GPU is out of memory, lower images.batch_size. Otherwise try another --encoder, or another node."
_PICTURE_COUNT = 8
# A share of the spread of the pictures' vectors. A cosine would hide errors: unlike pictures often exceed 0.9.
_MAX_ENCODING_ERROR = 0.1
_TIMED_S = 2

DECODING_FIX = "Runs still work, since CPUs decode what a GPU cannot, but they may keep the GPU waiting."
_DECODED_FILES = 64

TRAINING_FIX = "If other nodes pass, replace this one. Otherwise install the torch that constraints.txt pins."
Losses = dict[str, list[float]]
_STEPS = 30
# A share of how far the loss falls, so that a model which learns nothing cannot pass.
_MAX_TRAINING_ERROR = 0.1


def check_driver(device: torch.device) -> Passed:
    """Check that torch has a driver and kernels for the GPU, and that a matrix product there is right."""
    require_usable_gpu(device)
    # Small whole numbers, whose products are exact at any precision.
    matrix = (torch.arange(64 * 64) % 7).view(64, 64).float()
    if not torch.equal((matrix.to(device) @ matrix.to(device)).cpu(), matrix @ matrix):
        raise GarnerError(f"A matrix product differs from the CPU's. {DRIVER_FIX}")
    gpu = torch.cuda.get_device_properties(device)
    return Passed(
        f"{gpu.name} (sm_{gpu.major}{gpu.minor}, {gpu.total_memory / 2**30:.0f} GiB); torch {torch.__version__} "
        f"for CUDA {torch.version.cuda} has {' '.join(torch.cuda.get_arch_list())}"
    )


def synthetic_pictures(size: int) -> Array:
    """Return synthetic pictures: grids of randomly coloured squares, with another size of square in each."""
    rng = np.random.default_rng(0)
    cells = [np.arange(size) * (2 + 2 * n) // size for n in range(_PICTURE_COUNT)]
    return np.stack([rng.integers(256, size=(size, size, 3), dtype=np.uint8)[cell][:, cell] for cell in cells])


def check_encoder(encoder: Encoder, expected: Array) -> Passed:
    """Check an encoder against `expected`, a CPU's float32 vectors of `synthetic_pictures`, and measure its speed."""
    encoder.choose_precision(lambda: synthetic_pictures(encoder.framing.size))
    # A GPU gets several different batches, to test the copying of one while the one before it is encoded.
    count = 4 * encoder.batch_size if encoder.device.type == "cuda" else _PICTURE_COUNT
    order = np.random.default_rng(0).permutation(max(count, _PICTURE_COUNT)) % _PICTURE_COUNT
    pixels = synthetic_pictures(encoder.framing.size)[order]
    spread = np.linalg.norm(expected - expected.mean(axis=0), axis=1).mean()
    error = float(np.linalg.norm(encoder.encode(pixels) - expected[order], axis=1).max() / spread)
    if not error <= _MAX_ENCODING_ERROR:
        raise GarnerError(
            f"The vectors of {encoder.name} differ from the CPU's by {error:.0%} of their spread. If other nodes pass, "
            "replace this one. If none does, choose another --encoder."
        )
    started = time.perf_counter()
    encoded = 0
    while time.perf_counter() - started < _TIMED_S:
        encoded += len(encoder.encode(pixels))
    rate = encoded / (time.perf_counter() - started)
    return Passed(
        f"{encoder.name} on {encoder.device.type} in {encoder.precision}, {rate:,.1f} photos a second, "
        f"within {error:.1%} of the CPU's",
        {"photos_per_s": round(rate, 2), "error": error},
    )


def check_decoding(device: torch.device) -> Passed:
    """Check that `device` decodes and crops JPEGs as Pillow does, and measure its speed. A GPU uses nvJPEG."""
    reason = gpu_decoding.why_unusable(device)
    if reason:
        if gpu_decoding.decode_jpeg is None:
            return Passed(f"CPUs will decode every photo, since {reason}")
        raise GarnerError(f"No JPEG can be decoded there, since {reason}. {DECODING_FIX}")
    framing = Framing(224, 224, "bicubic")
    files = [gpu_decoding.sound_jpeg(progressive=progressive) for progressive in (False, True)]
    expected = np.concatenate([decode(file, framing, is_panorama=False) for file in files])
    pixels, failed = gpu_decoding.decode_jpegs(files, framing, device)
    if failed:
        raise GarnerError(f"A sound JPEG was not decoded, since {ADVICE[min(failed.values())]}. {DECODING_FIX}")
    error = float(np.abs(pixels.cpu().numpy() - expected.astype(np.int16)).mean(axis=(1, 2, 3)).max())
    if error > gpu_decoding.MAX_MEAN_DIFFERENCE:
        raise GarnerError(f"The decoded pixels differ from Pillow's by {error:.1f} of 255. {DECODING_FIX}")
    started = time.perf_counter()
    gpu_decoding.decode_jpegs(files[:1] * _DECODED_FILES, framing, device)
    rate = _DECODED_FILES / (time.perf_counter() - started)
    decoder = "nvJPEG" if device.type == "cuda" else "libjpeg, not nvJPEG,"
    detail = f"{decoder} decodes {rate:,.0f} small JPEGs a second, within {error:.1f} of Pillow's pixel values"
    return Passed(detail, {"jpegs_per_s": round(rate, 1), "error": error})


def _losses_with_resume(model: RecipeModel, sampler: Sampler, device: torch.device, dtype: torch.dtype) -> list[float]:
    def trainer() -> Trainer:
        options: dict[str, Any] = {"device": device, "dtype": dtype, "held_out": sampler.held_out}
        return Trainer(copy.deepcopy(model), steps=_STEPS, learning_rate=0.01, patience=_STEPS, **options)

    def as_rank_zero(step: int, rank: int) -> object:
        """Return rank 0's batch on every rank, so that a group of workers must give the losses of a single one."""
        return sampler(step, 0)

    first = trainer()
    resumed = trainer()
    next(first.run(as_rank_zero, prefetch=True))
    resumed.restore(first.state())
    list(resumed.run(as_rank_zero, prefetch=True))
    return resumed.losses()


def synthetic_losses(device: torch.device, dtype: torch.dtype = torch.float32) -> Losses:
    """Train each recipe briefly on synthetic data, resuming once from a checkpoint, and return its losses."""
    return {recipe.name: _losses_with_resume(*recipe.example(device), device, dtype) for recipe in RECIPES}


def check_training(device: torch.device, expected: Losses, dtype: torch.dtype | None = None) -> Passed:
    """Check each recipe's losses on `device` against `expected`, which is `synthetic_losses` on a CPU."""
    dtype = dtype or training_dtype(device)
    precision = str(dtype).removeprefix("torch.")
    errors = []
    for recipe, losses in synthetic_losses(device, dtype).items():
        errors.append(float(np.abs(np.subtract(losses, expected[recipe])).max() / np.ptp(expected[recipe])))
        if not errors[-1] <= _MAX_TRAINING_ERROR:
            raise GarnerError(
                f"In {precision}, the {recipe} recipe's losses differ from the CPU's by {errors[-1]:.0%} of "
                f"their range. {TRAINING_FIX}"
            )
    return Passed(
        f"{_STEPS} steps of each recipe on {device.type} in {precision}, within {max(errors):.1%} of the CPU's losses",
        {"error": max(errors)},
    )
