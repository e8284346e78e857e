"""The choices that hold for all of a run's encoders: their precision, and which JPEGs they decode themselves."""

from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa

from garner_ray.arrays import Array
from garner_ray.stages.images.batches import read_photo
from garner_ray.vision.pictures import BadPictureError, JpegKind, decode, plain_jpeg_kind

if TYPE_CHECKING:
    from garner_ray.vision.encoders import Encoder
    from garner_ray.vision.precision import Precision

_SAMPLED_PHOTOS = 32


@dataclass(frozen=True)
class Tuning:
    precision: "Precision" = "fp32"
    refusals: tuple[str, ...] = ()
    """Why each quicker precision was passed over."""
    gpu_jpegs: tuple[JpegKind, ...] = ()
    """The kinds of JPEG that the GPUs decode. CPUs decode all other files."""

    def __str__(self) -> str:
        because = f", since {' and '.join(self.refusals)}" if self.refusals else ""
        decoded = f". The GPUs decode {' and '.join(self.gpu_jpegs)} JPEGs" if self.gpu_jpegs else ""
        return f"The encoder runs in {self.precision}{because}{decoded}"


def _read_sample(photos: pa.Table) -> list[tuple[bytes, bool | None]]:
    """The content of some files, from all over the table, and whether each is a panorama."""

    def read(photo: dict[str, Any]) -> tuple[bytes, bool | None] | None:
        with suppress(BadPictureError):
            return read_photo(photo["path"]), photo["is_panorama"]
        return None

    rows = np.random.default_rng(0).permutation(len(photos))[:_SAMPLED_PHOTOS]
    with ThreadPoolExecutor(_SAMPLED_PHOTOS) as pool:
        return list(filter(None, pool.map(read, photos.take(rows).to_pylist())))


def _quicker_on_gpu(sample: list[tuple[bytes, bool | None]], encoder: "Encoder", cores: float) -> tuple[JpegKind, ...]:
    from garner_ray.vision.gpu_decoding import is_quicker

    by_kind: dict[JpegKind, list[bytes]] = defaultdict(list)
    for data, is_panorama in sample:
        with suppress(BadPictureError):
            if kind := plain_jpeg_kind(data, is_panorama=is_panorama):
                decode(data, encoder.framing, is_panorama=False)  # Leaves out a damaged file.
                by_kind[kind].append(data)
    return tuple(kind for kind, files in sorted(by_kind.items()) if is_quicker(files, encoder, cores))


def tune(encoder: "Encoder", photos: pa.Table, decoding_cores: float) -> Tuning:
    """Tries the encoder on a sample of `photos`, and leaves it in the chosen precision.

    `decoding_cores` is how many CPU cores decode for each encoder.
    """
    sample, size = cache(lambda: _read_sample(photos)), encoder.framing.size

    def pixels() -> Array:
        pictures = [np.empty((0, size, size, 3), np.uint8)]
        for data, is_panorama in sample():
            with suppress(BadPictureError):
                pictures.append(decode(data, encoder.framing, is_panorama=is_panorama)[:1])
        return np.concatenate(pictures)

    choice = encoder.choose_precision(pixels)
    gpu_jpegs = _quicker_on_gpu(sample(), encoder, decoding_cores) if encoder.device.type == "cuda" else ()
    return Tuning(choice.precision, tuple(choice.refusals), gpu_jpegs)
