"""Decodes and frames plain JPEGs with torchvision, which on a GPU uses nvJPEG. On a CPU it serves tests."""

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
_FILES_AT_ONCE = 32
_TIMED_PHOTOS = 128
# In levels of 255. Two right decoders differ by about one, since they round and upsample colour in their own ways.
_MOST_MEAN_DIFFERENCE = 3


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
    """`[files, size, size, 3]` bytes on `device`, and the numbers of the files that failed, whose pixels are 0."""
    pixels = torch.zeros((len(files), framing.size, framing.size, 3), dtype=torch.uint8, device=device)
    failed = []
    for start in range(0, len(files), _FILES_AT_ONCE):
        for number, picture in enumerate(_decoded(files[start : start + _FILES_AT_ONCE], device), start):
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
    """Its speed on pictures that are already on its device."""
    size = encoder.framing.size
    pixels = torch.zeros((_TIMED_PHOTOS, size, size, 3), dtype=torch.uint8, device=encoder.device)
    return _TIMED_PHOTOS / _seconds(partial(encoder.encode, pixels))


def is_quicker(files: Sequence[bytes], encoder: Encoder, cores: float) -> bool:
    """Whether the encoder gets through photos like these sooner by decoding them itself than when `cores` feed it.

    That depends on the GPU, of which few have a JPEG decoder in hardware, and on the files. So it is measured.
    """
    framing, many = encoder.framing, list(islice(cycle(files), _TIMED_PHOTOS))
    if framing.interpolation not in ("bilinear", "bicubic"):
        return False
    started = time.perf_counter()
    expected = np.concatenate([decode(file, framing, is_panorama=False) for file in files])
    cores_s = (time.perf_counter() - started) * len(many) / len(files) / cores
    pixels, failed = decode_jpegs(many, framing, encoder.device)
    differences = np.abs(pixels[: len(files)].cpu().numpy() - expected.astype(np.int16)).mean(axis=(1, 2, 3))
    if failed or differences.max() > _MOST_MEAN_DIFFERENCE:
        return False
    model_s = len(many) / pictures_per_s(encoder)
    return model_s + _seconds(partial(decode_jpegs, many, framing, encoder.device)) < cores_s
