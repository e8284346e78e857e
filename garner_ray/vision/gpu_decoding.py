"""Decodes and crops plain JPEGs with torchvision, which uses nvJPEG on a GPU. Only tests run it on a CPU."""

import io
import re
import time
from collections.abc import Callable, Sequence
from functools import partial
from itertools import cycle, islice

import numpy as np
import torch
import torchvision
from PIL import Image
from torch import Tensor
from torchvision.transforms.v2.functional import InterpolationMode, resize

from garner_ray.errors import first_line
from garner_ray.vision.encoders import Encoder
from garner_ray.vision.gpu_failures import ADVICE, Failure
from garner_ray.vision.pictures import Framing, decode, placement

# torchvision 0.29 deprecates it for removal.
decode_jpeg = getattr(torchvision.io, "decode_jpeg", None)

# Enough for the hardware decoder to work on several at once, and few enough to fit its memory at their full size.
_BATCH_FILES = 32
_TIMED_PHOTOS = 128
# In pixel values from 0 to 255. Correct decoders differ by about 1, from rounding and chroma upsampling.
MAX_MEAN_DIFFERENCE = 3
# torch says so in words. nvJPEG ends its message with a status, of which 5 is NVJPEG_STATUS_ALLOCATOR_FAILURE.
_LACK_OF_MEMORY = re.compile(r"out of memory|: 5$")


def sound_jpeg(*, progressive: bool = False) -> bytes:
    """Return a JPEG of smooth colours, which any working decoder reads."""
    colours = np.random.default_rng(0).integers(256, size=(3, 4, 3), dtype=np.uint8)
    file = io.BytesIO()
    Image.fromarray(colours).resize((640, 480), Image.Resampling.BICUBIC).save(file, "JPEG", progressive=progressive)
    return file.getvalue()


def _decode(files: Sequence[bytes], device: torch.device) -> list[Tensor]:
    if decode_jpeg is None:
        raise RuntimeError(f"torchvision {torchvision.__version__} has no decode_jpeg")
    encoded = [torch.frombuffer(bytearray(file), dtype=torch.uint8) for file in files]
    return list(decode_jpeg(encoded, torchvision.io.ImageReadMode.RGB, device))


def _lacks_memory(error: RuntimeError) -> bool:
    return isinstance(error, torch.OutOfMemoryError) or bool(_LACK_OF_MEMORY.search(first_line(error)))


def _failure_on_a_sound_file(device: torch.device) -> tuple[Failure, str] | None:
    """Return why the decoder cannot work at all, with its own message, or None if it can."""
    try:
        _decode([sound_jpeg()], device)
    except RuntimeError as error:
        return "memory" if _lacks_memory(error) else "start", first_line(error)
    return None


def why_unusable(device: torch.device) -> str | None:
    """Return why no JPEG can be decoded on `device`, and what to do, or None if they can."""
    if decode_jpeg is None:
        return f"torchvision {torchvision.__version__} has no decode_jpeg"
    found = _failure_on_a_sound_file(device)
    if found:
        failure, message = found
        return f"{ADVICE[failure]} ({message})"
    return None


def _framed(picture: Tensor, framing: Framing) -> Tensor:
    width, height, left, top = placement((picture.shape[2], picture.shape[1]), framing)
    scaled: Tensor = resize(picture, [height, width], InterpolationMode(framing.interpolation), antialias=True)
    return scaled[:, top : top + framing.size, left : left + framing.size].permute(1, 2, 0)


def _framed_pictures(files: Sequence[bytes], framing: Framing, device: torch.device) -> list[Tensor | Failure]:
    """Return each file's picture, or why it has none."""
    try:
        return [_framed(picture, framing) for picture in _decode(files, device)]
    except RuntimeError as error:
        lacks_memory = _lacks_memory(error)
    # The error is the same for a bad file and for a decoder that did not start. A sound file tells them apart.
    found = None if lacks_memory else _failure_on_a_sound_file(device)
    if found:
        return [found[0]] * len(files)
    if len(files) == 1:
        return ["memory" if lacks_memory else "file"]
    # One file fails the whole call, and single files need less memory.
    return [_framed_pictures([file], framing, device)[0] for file in files]


def decode_jpegs(files: Sequence[bytes], framing: Framing, device: torch.device) -> tuple[Tensor, dict[int, Failure]]:
    """Return `[files, size, size, 3]` bytes on `device`, and by index the cause of each failure, whose pixels are 0."""
    pixels = torch.zeros((len(files), framing.size, framing.size, 3), dtype=torch.uint8, device=device)
    failed = {}
    for start in range(0, len(files), _BATCH_FILES):
        for number, picture in enumerate(_framed_pictures(files[start : start + _BATCH_FILES], framing, device), start):
            if isinstance(picture, Tensor):
                pixels[number] = picture
            else:
                failed[number] = picture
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
    framing = encoder.framing
    repeated = list(islice(cycle(files), _TIMED_PHOTOS))
    if framing.interpolation not in ("bilinear", "bicubic"):
        return False
    started = time.perf_counter()
    expected = np.concatenate([decode(file, framing, is_panorama=False) for file in files])
    cores_s = (time.perf_counter() - started) * len(repeated) / len(files) / cores
    pixels, failed = decode_jpegs(repeated, framing, encoder.device)
    differences = np.abs(pixels[: len(files)].cpu().numpy() - expected.astype(np.int16)).mean(axis=(1, 2, 3))
    if failed or differences.max() > MAX_MEAN_DIFFERENCE:
        return False
    model_s = len(repeated) / pictures_per_s(encoder)
    return model_s + _seconds(partial(decode_jpegs, repeated, framing, encoder.device)) < cores_s
