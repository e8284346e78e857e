"""Chooses what all of a run's encoders share: their precision, the JPEGs that they decode, and their batch size."""

from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa

from garner_ray.arrays import Array
from garner_ray.stages.images import BATCH_PHOTOS
from garner_ray.stages.images.batches import read_photo
from garner_ray.store.files import in_threads
from garner_ray.vision.pictures import BadPictureError, JpegKind, decode, plain_jpeg_kind

if TYPE_CHECKING:
    from garner_ray.vision.encoders import Encoder
    from garner_ray.vision.precision import Precision

_SAMPLED_PHOTOS = 32
_MOST_BATCH_PHOTOS = 1024
# Ray Data's driver spends about 40 ms on a batch, whatever its size, and the GPUs wait if it falls behind.
_MOST_BATCHES_PER_S = 10


@dataclass(frozen=True)
class Tuning:
    """How all the encoders of a run work, as chosen by a trial on a sample of its photos."""

    precision: "Precision" = "fp32"
    refusals: tuple[str, ...] = ()
    """Why each faster precision was rejected."""
    gpu_jpegs: tuple[JpegKind, ...] = ()
    """The kinds of JPEG that the GPUs decode. CPUs decode all other files."""
    no_gpu_decoding: str | None = None
    """Why the GPUs cannot decode any JPEG, if they cannot."""
    pictures_per_s: float = 0
    """The speed of one encoder, if it is on a GPU."""

    def batch_photos(self, encoders: int) -> int:
        """Return the smallest batch size at which the driver keeps up. A crash loses less with small batches."""
        size = BATCH_PHOTOS
        while size < _MOST_BATCH_PHOTOS and encoders * self.pictures_per_s / size > _MOST_BATCHES_PER_S:
            size *= 2
        return size

    def __str__(self) -> str:
        because = f", since {' and '.join(self.refusals)}" if self.refusals else ""
        decoded = f". The GPUs decode {' and '.join(self.gpu_jpegs)} JPEGs" if self.gpu_jpegs else ""
        if self.no_gpu_decoding:
            decoded = f". CPUs decode every photo, since {self.no_gpu_decoding}"
        return f"The encoder runs in {self.precision}{because}{decoded}"


def _read_sample(photos: pa.Table) -> list[tuple[bytes, bool | None]]:
    """Return the bytes of a random sample of the photos, each with whether it is a panorama."""

    def read(photo: dict[str, Any]) -> tuple[bytes, bool | None] | None:
        with suppress(BadPictureError):
            return read_photo(photo["path"]), photo["is_panorama"]
        return None

    rows = np.random.default_rng(0).permutation(len(photos))[:_SAMPLED_PHOTOS]
    return list(filter(None, in_threads(read, photos.take(rows).to_pylist())))


def _timed(tuning: Tuning, sample: list[tuple[bytes, bool | None]], encoder: "Encoder", cores: float) -> Tuning:
    """Return `tuning` with the encoder's measured speed, and the kinds of JPEG that its device decodes faster."""
    from garner_ray.vision.gpu_decoding import gpu_decoding_is_faster, pictures_per_s, why_unusable

    reason = why_unusable(encoder.device)
    if reason:
        return replace(tuning, no_gpu_decoding=reason, pictures_per_s=pictures_per_s(encoder))
    by_kind: dict[JpegKind, list[bytes]] = defaultdict(list)
    for data, is_panorama in sample:
        with suppress(BadPictureError):
            kind = plain_jpeg_kind(data, is_panorama=is_panorama)
            if kind:
                decode(data, encoder.framing, is_panorama=False)  # Leaves out a damaged file.
                by_kind[kind].append(data)
    kinds = tuple(kind for kind, files in sorted(by_kind.items()) if gpu_decoding_is_faster(files, encoder, cores))
    return replace(tuning, gpu_jpegs=kinds, pictures_per_s=pictures_per_s(encoder))


def tune(encoder: "Encoder", photos: pa.Table, decoding_cores: float) -> Tuning:
    """Try the encoder on a sample of `photos`, and return the choices. The encoder is left in the chosen precision.

    `decoding_cores` is how many CPU cores decode for each encoder.
    """
    sample = cache(lambda: _read_sample(photos))
    size = encoder.framing.size

    def pixels() -> Array:
        pictures = [np.empty((0, size, size, 3), np.uint8)]
        for data, is_panorama in sample():
            with suppress(BadPictureError):
                pictures.append(decode(data, encoder.framing, is_panorama=is_panorama)[:1])
        return np.concatenate(pictures)

    choice = encoder.choose_precision(pixels)
    tuning = Tuning(choice.precision, tuple(choice.refusals))
    return _timed(tuning, sample(), encoder, decoding_cores) if encoder.device.type == "cuda" else tuning
