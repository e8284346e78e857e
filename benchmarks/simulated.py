"""`garner` with stand-ins that sleep: for a GPU, for decoding, and for S3. All else is the product's own code."""

import os
import sys
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from garner_ray.arrays import Array
from garner_ray.vision.pictures import Framing

FOLDER_VARIABLE = "SIMULATION_FOLDER"
SPEED_VARIABLE = "SIMULATION_PHOTOS_PER_S"
# For a flat photo as fetch-svi stores it, by `benchmarks.decoding`.
DECODE_S = 0.0055
READ_S = 0.04
WRITE_S = 0.1
# At 224, a small machine would spend its cores on copying the pixels that a whole cluster copies.
PICTURE_SIDE = 32


def _local(uri: str) -> Path:
    return Path(os.environ[FOLDER_VARIABLE], uri.removeprefix("s3://"))


class SlowS3:
    """The calls of s3fs that the store makes, on a folder. A real server would take the cores that Ray needs."""

    def cat_file(self, uri: str, start: int | None = None, end: int | None = None) -> bytes:
        """Return an object's bytes, or a range of them."""
        time.sleep(READ_S)
        return _local(uri).read_bytes()[start:end]

    def pipe_file(self, uri: str, data: bytes) -> None:
        """Store bytes as an object."""
        time.sleep(WRITE_S)
        _local(uri).parent.mkdir(parents=True, exist_ok=True)
        _local(uri).write_bytes(data)

    def put_file(self, path: str, uri: str) -> None:
        """Upload a local file as an object."""
        self.pipe_file(uri, Path(path).read_bytes())

    def rm_file(self, uri: str) -> None:
        """Delete an object."""
        time.sleep(READ_S)
        _local(uri).unlink()

    def info(self, uri: str) -> dict[str, Any]:
        """Return an object's size and type."""
        time.sleep(READ_S)
        return {"size": _local(uri).stat().st_size, "type": "file" if _local(uri).is_file() else "directory"}

    def size(self, uri: str) -> int:
        """Return an object's size in bytes."""
        return int(self.info(uri)["size"])

    def call_s3(self, _: str, **request: str) -> dict[str, Any]:
        """Answer a request to list a prefix, in one page."""
        time.sleep(READ_S)
        bucket = _local(request["Bucket"])
        found = [path for path in sorted((bucket / request["Prefix"]).rglob("*")) if path.is_file()]
        return {"Contents": [{"Key": str(path.relative_to(bucket)), "Size": path.stat().st_size} for path in found]}


@dataclass(frozen=True)
class Weights:
    """Stands in for an encoder's weights, of which only the size of its pictures is needed."""

    framing: Framing


def load_weights(_: str) -> Weights:
    """Return the stand-in weights, whichever encoder is named."""
    return Weights(Framing(PICTURE_SIDE, PICTURE_SIDE, "bicubic", False))


class Encoder:
    """Sleeps in place of a GPU, and records when it was busy independently of the product's own figures."""

    overflows = 0

    def __init__(self, weights: Weights, **_: object) -> None:
        self.framing = weights.framing

    def encode(self, pixels: Array, views: Array) -> Array:
        """Sleep for as long as the GPU would take, and return a random vector for each photo."""
        started_at = time.time()
        seconds = len(pixels) / float(os.environ[SPEED_VARIABLE])
        time.sleep(seconds)
        with _local("busy.txt").open("a") as notes:
            print(os.getpid(), started_at, started_at + seconds, file=notes)
        return np.random.default_rng().random((len(views), 768), np.float32)


def _decode_batch(photos: pa.Table, framing: Framing, gpu_jpegs: object = ()) -> tuple[pa.Table, Array, float]:
    """Sleep for the decoding and for one read, since the other photos are read ahead."""
    time.sleep(READ_S + DECODE_S * len(photos))
    return blank_pictures(photos, framing)


def blank_pictures(photos: pa.Table, framing: Framing, gpu_jpegs: object = ()) -> tuple[pa.Table, Array, float]:
    """Return what decoding a batch would, with black pictures and no reading."""
    nulls = {"reason": pa.scalar(None, pa.string()), "jpeg": pa.scalar(None, pa.large_binary())}
    for name, value in ({"checksum": "", "views": 1} | nulls).items():
        photos = photos.append_column(name, pa.repeat(value, len(photos)))
    return photos, np.zeros((len(photos), framing.size, framing.size, 3), np.uint8), READ_S


def install() -> None:
    """Put the stand-ins in place of S3, decoding and the encoder. Ray calls this in every worker."""
    from garner_ray.stages.images import batches, tuning
    from garner_ray.store import files

    vars(files)["_s3"] = SlowS3
    batches.decode_batch = _decode_batch
    vars(tuning)["tune"] = lambda *_: tuning.Tuning("fp16", pictures_per_s=float(os.environ[SPEED_VARIABLE]))
    sys.modules["garner_ray.vision.encoders"] = sys.modules["garner_ray.vision.weights"] = sys.modules[__name__]


if __name__ == "__main__":
    from garner_ray.cli.main import main

    install()
    sys.exit(main(sys.argv[1:]))
