"""Decodes and crops plain JPEGs with torchvision, which uses nvJPEG on a GPU. Only tests run it on a CPU."""

import time
from collections.abc import Callable, Sequence
from functools import partial
from itertools import cycle, islice

import numpy as np
import torch
from torch import Tensor
from torchvision.io import ImageReadMode, decode_jpeg
from torchvision.transforms.v2.functional import InterpolationMode, resize

from garner_ray.vision.encoders import Encoder
from garner_ray.vision.pictures import Framing, decode, placement

# Enough for the hardware decoder to work on several at once, and few enough to fit its memory at their full size.
_BATCH_FILES = 32
_TIMED_PHOTOS = 128
# In pixel values from 0 to 255. Correct decoders differ by about 1, from rounding and chroma upsampling.
_MAX_MEAN_DIFFERENCE = 3


def _decoded(files: Sequence[bytes], device: torch.device) -> list[Tensor | None]:
    try:
        encoded = [torch.frombuffer(bytearray(file), dtype=torch.uint8) for file in files]
        return list(decode_jpeg(encoded, ImageReadMode.RGB, device))
    except RuntimeError:  # One bad file fails the whole call.
        return [None] if len(files) == 1 else [_decoded([file], device)[0] for file in files]


def _framed(picture: Tensor, framing: Framing) -> Tensor:
    width, height, left, top = placement((picture.shape[2], picture.shape[1]), framing)
    scaled: Tensor = resize(picture, [height, width], InterpolationMode(framing.interpolation), antialias=True)
    return scaled[:, top : top + framing.size, left : left + framing.size].permute(1, 2, 0)


def decode_jpegs(files: Sequence[bytes], framing: Framing, device: torch.device) -> tuple[Tensor, list[int]]:
    """Return `[files, size, size, 3]` bytes on `device`, and the indices of failed files, whose pixels are 0."""
    pixels = torch.zeros((len(files), framing.size, framing.size, 3), dtype=torch.uint8, device=device)
    failed = []
    for start in range(0, len(files), _BATCH_FILES):
        for number, picture in enumerate(_decoded(files[start : start + _BATCH_FILES], device), start):
            if picture is None:
                failed.append(number)
            else:
                pixels[number] = _framed(picture, framing)
        if device.type == "cuda":
            # nvJPEG writes on a stream of its own, into memory that these pictures may still be read from.
            torch.cuda.current_stream().synchronize()
    return pixels, failed


def _seconds(work: Callable[[], object]) -> float:
    work()  # The first call loads libraries and kernels.
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def pictures_per_s(encoder: Encoder) -> float:
    """Measure the encoder's throughput on pictures that are already on its device."""
    size = encoder.framing.size
    pixels = torch.zeros((_TIMED_PHOTOS, size, size, 3), dtype=torch.uint8, device=encoder.device)
    return _TIMED_PHOTOS / _seconds(partial(encoder.encode, pixels))


def gpu_decoding_is_faster(files: Sequence[bytes], encoder: Encoder, cores: float) -> bool:
    """Whether photos like `files` are encoded faster if the GPU decodes them than if `cores` CPU cores do."""
    # It is measured, since it depends on the files and on the GPU: few have a JPEG decoder in hardware.
    framing, repeated = encoder.framing, list(islice(cycle(files), _TIMED_PHOTOS))
    if framing.interpolation not in ("bilinear", "bicubic"):
        return False
    started = time.perf_counter()
    expected = np.concatenate([decode(file, framing, is_panorama=False) for file in files])
    cores_s = (time.perf_counter() - started) * len(repeated) / len(files) / cores
    pixels, failed = decode_jpegs(repeated, framing, encoder.device)
    differences = np.abs(pixels[: len(files)].cpu().numpy() - expected.astype(np.int16)).mean(axis=(1, 2, 3))
    if failed or differences.max() > _MAX_MEAN_DIFFERENCE:
        return False
    model_s = len(repeated) / pictures_per_s(encoder)
    return model_s + _seconds(partial(decode_jpegs, repeated, framing, encoder.device)) < cores_s
