"""Checks that torch can use a device, and that encoding and training there give the results that a CPU gives."""

import copy
import time
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch

from garner_ray.arrays import Array
from garner_ray.devices import require_usable_gpu, training_dtype
from garner_ray.doctor.findings import Passed
from garner_ray.errors import GarnerError
from garner_ray.recipes.declaration import Sampler
from garner_ray.recipes.loop import RecipeModel, Trainer
from garner_ray.recipes.masked.model import MaskedGarner, MaskedShape, RowSampler
from garner_ray.recipes.multiscale.model import MultiscaleGarner, MultiscaleShape, ShardRows, ShardStream, TowerSampler
from garner_ray.recipes.paper.model import Garner, Shape
from garner_ray.recipes.paper.sampling import SubgraphSampler
from garner_ray.recipes.parts import OWN, VIEWS
from garner_ray.recipes.pretrained.network import GROUPS, ChunkSampler, NetworkShape, RoadNetwork
from garner_ray.recipes.products import SparseRows
from garner_ray.vision.encoders import Encoder

DRIVER_FIX = "See that `nvidia-smi` works on that node and shows the GPU free, or replace the node."

ENCODING_FIX = "If the GPU is out of memory, lower images.batch_size. Otherwise try another --encoder, or another node."
_PICTURE_COUNT = 8
# A share of the spread of the pictures' vectors. A cosine would hide errors: unlike pictures often exceed 0.9.
_MAX_ENCODING_ERROR = 0.1
_TIMED_S = 2

ModelAndSampler = tuple[RecipeModel, Sampler]
_DEGREES = {"topology": 4, "diffusion": 17, "similarity": 7}
_NEGATIVE_DEGREE = 23

TRAINING_FIX = "If other nodes pass, replace this one. Otherwise install the torch that constraints.txt pins."
Losses = dict[str, list[float]]
_STEPS = 30
# A share of how far the loss falls, so that a model which learns nothing cannot pass.
_MAX_TRAINING_ERROR = 0.1


def check_driver(device: torch.device) -> Passed:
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
    rng, cells = np.random.default_rng(0), [np.arange(size) * (2 + 2 * n) // size for n in range(_PICTURE_COUNT)]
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
    started, encoded = time.perf_counter(), 0
    while (elapsed := time.perf_counter() - started) < _TIMED_S:
        encoded += len(encoder.encode(pixels))
    rate = encoded / elapsed
    return Passed(
        f"{encoder.name} on {encoder.device.type} in {encoder.precision}, {rate:,.1f} photos a second, "
        f"within {error:.1%} of the CPU's",
        {"photos_per_s": round(rate, 2), "error": error},
    )


def _random_graph(roads: int, degree: int, rng: np.random.Generator) -> Any:
    """Return a random graph with self-loops, as an object with the fields of a SciPy CSR matrix that samplers read."""
    sources = rng.integers(roads, size=(roads, degree))
    sources[:, 0] = np.arange(roads)
    weights, starts = np.full(sources.size, 1 / degree, np.float32), np.arange(roads + 1) * degree
    return SimpleNamespace(data=weights, indices=sources.ravel(), indptr=starts, shape=(roads, roads))


def paper(device: torch.device, shape: Shape, roads: int, sample_size: int) -> ModelAndSampler:
    rng = np.random.default_rng(0)
    features = torch.from_numpy(rng.standard_normal((roads, shape.attribute_dim + shape.image_dim), np.float32))
    graphs = {view: _random_graph(roads, degree, rng) for view, degree in _DEGREES.items()}
    sampler = SubgraphSampler(features.to(device), graphs, _random_graph(roads, _NEGATIVE_DEGREE, rng), sample_size, 0)
    torch.manual_seed(0)
    return Garner(shape), sampler


def multiscale(device: torch.device, shape: MultiscaleShape, roads: int, sample_size: int) -> ModelAndSampler:
    rng, streams = np.random.default_rng(0), {}
    for tower, dim in zip(shape.ranges, (shape.attribute_dim, shape.image_dim), strict=False):
        own = rng.standard_normal((roads, dim), np.float32)
        rows = {view: own + rng.standard_normal(own.shape, np.float32) for view in VIEWS} | {OWN: own}
        shards = [ShardRows(rows, np.arange(roads), _random_graph(roads, _DEGREES["topology"], rng))]
        negative_graph = SparseRows.of(_random_graph(sample_size, _NEGATIVE_DEGREE, rng), device)
        streams[tower] = ShardStream(shards.__getitem__, np.array([roads]), negative_graph, sample_size, 0, device)
    torch.manual_seed(0)
    return MultiscaleGarner(shape), TowerSampler(streams, 0)


def masked(device: torch.device, shape: MaskedShape, roads: int, sample_size: int) -> ModelAndSampler:
    rng = np.random.default_rng(0)
    rows = rng.standard_normal((roads, 8)) @ rng.standard_normal((8, 4 * shape.road_dim + shape.area_dim)) / 3
    rows = rows.astype(np.float16)
    negative_graph = SparseRows.of(_random_graph(sample_size, _NEGATIVE_DEGREE, rng), device)
    torch.manual_seed(0)
    return MaskedGarner(shape), RowSampler(shape, rows, rows, negative_graph, sample_size, 0, device)


def pretrained(device: torch.device, road_dim: int, area_dim: int, roads: int, sample_size: int) -> ModelAndSampler:
    rng, groups = np.random.default_rng(0), [number % len(GROUPS) for number in range(road_dim + area_dim)]
    shape = NetworkShape(groups[:road_dim], groups[road_dim:], groups, [1 / len(groups)] * len(groups))
    targets = (rng.standard_normal((roads, 8)) @ rng.standard_normal((8, len(groups))) / 3).astype(np.float16)
    chunks = [{"inputs": targets[:, shape.input_columns], "targets": targets, "is_held_out": np.zeros(roads, bool)}]
    sampler = ChunkSampler(
        shape, chunks.__getitem__, np.array([roads]), np.ones(len(GROUPS), bool), sample_size, 0, device
    )
    torch.manual_seed(0)
    return RoadNetwork(shape), sampler


def _losses_with_resume(model: RecipeModel, sampler: Sampler, device: torch.device, dtype: torch.dtype) -> list[float]:
    def trainer() -> Trainer:
        options: dict[str, Any] = {"device": device, "dtype": dtype, "held_out": sampler.held_out}
        return Trainer(copy.deepcopy(model), steps=_STEPS, learning_rate=0.01, patience=_STEPS, **options)

    def as_rank_zero(step: int, rank: int) -> object:
        """Return rank 0's batch on every rank, so that a group of workers must give the losses of a single one."""
        return sampler(step, 0)

    first, resumed = trainer(), trainer()
    next(first.run(as_rank_zero, prefetch=True))
    resumed.restore(first.state())
    list(resumed.run(as_rank_zero, prefetch=True))
    return resumed.losses()


def synthetic_losses(device: torch.device, dtype: torch.dtype = torch.float32) -> Losses:
    """Train each recipe briefly on synthetic data, resuming once from a checkpoint, and return its losses."""
    return {
        "pretrained": _losses_with_resume(*pretrained(device, 16, 16, 1000, 128), device, dtype),
        "paper": _losses_with_resume(*paper(device, Shape(16, 32, 32, 32, 64), 1000, 256), device, dtype),
        "masked": _losses_with_resume(*masked(device, MaskedShape(16, 16, embedding_dim=64), 1000, 128), device, dtype),
        "multiscale": _losses_with_resume(*multiscale(device, MultiscaleShape(16, 32), 1000, 128), device, dtype),
    }


def check_training(device: torch.device, expected: Losses, dtype: torch.dtype | None = None) -> Passed:
    """Check each recipe's losses on `device` against `expected`, which is `synthetic_losses` on a CPU."""
    dtype = dtype or training_dtype(device)
    precision, errors = str(dtype).removeprefix("torch."), []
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
