"""The steps of the encoding stream. Each item is a table of one row, which holds a whole batch of photos."""

import time
import uuid
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa

from garner_ray.arrays import Array
from garner_ray.execution.capacity import Workers
from garner_ray.execution.shuffle import from_bytes, to_bytes
from garner_ray.stages.images import parts
from garner_ray.stages.images.batches import decode_batch, encode_batch
from garner_ray.stages.images.cache import store_loose
from garner_ray.stages.images.throughput import split_wait
from garner_ray.stages.images.tuning import Tuning
from garner_ray.store.city import CityStore, StageStore
from garner_ray.store.manifest import StoredFile
from garner_ray.vision.gpu_failures import ADVICE
from garner_ray.vision.pictures import Framing

if TYPE_CHECKING:
    from garner_ray.vision.encoders import Encoder
    from garner_ray.vision.weights import Weights


def split_pack(item: pa.Table, city: CityStore, shard_photos: int) -> Iterator[pa.Table]:
    """Yield a pack's planned photos in batches of `shard_photos`."""
    (row,) = item.to_pylist()
    for number, batch in enumerate(parts.rebatched([city.read_table(StoredFile(**row["plan"]))], shard_photos)):
        yield pa.Table.from_pylist([{"pack": row["pack"], "number": number, "photos": to_bytes(batch)}])


def _binary_cell(data: bytes | Array) -> pa.Array:
    """Wrap `data` as an Arrow array of one binary value, without copying it."""
    buffer = pa.py_buffer(data)
    offsets = pa.py_buffer(np.array([0, buffer.size], dtype=np.int64))
    return pa.Array.from_buffers(pa.large_binary(), 1, [None, offsets, buffer])


def decode_item(item: pa.Table, framing: Framing, tuning: Tuning) -> pa.Table:
    """Read and decode a batch's photos, and add their pixels and the time that this took."""
    (row,) = item.to_pylist()
    started = time.monotonic()
    photos, pixels, reading_s = decode_batch(from_bytes(row.pop("photos")), framing, tuning.gpu_jpegs)
    row |= {"reading_s": reading_s, "decoding_s": time.monotonic() - started - reading_s, "decoded_at": time.time()}
    table = pa.Table.from_pylist([row]).append_column("photos", _binary_cell(to_bytes(photos)))
    return table.append_column("pixels", _binary_cell(pixels.ravel()))


def new_encoder(
    weights: "Callable[[], Weights]", workers: Workers, batch_size: int | None, tuning: Tuning
) -> "Encoder":
    """Make one worker's encoder from the broadcast weights, in the run's precision."""
    from garner_ray.vision.encoders import Encoder

    use_gpu = workers.use_cuda
    threads = workers.threads
    return Encoder(weights(), use_gpu=use_gpu, batch_size=batch_size, precision=tuning.precision, threads=threads)


class EncoderStep:
    """Encodes decoded batches with one model, and records how long it waited for each, and why."""

    def __init__(self, make_encoder: "Callable[[], Encoder]") -> None:
        self._encoder = make_encoder()
        self._name = uuid.uuid4().hex
        self._idle_since: float | None = None

    def __call__(self, item: pa.Table) -> pa.Table:
        started_at = time.time()
        (batch,) = item.drop_columns(["photos", "pixels"]).to_pylist()
        pixels = np.frombuffer(item["pixels"][0].as_buffer(), np.uint8)
        overflows = self._encoder.overflows
        self._encoder.undecoded.clear()
        photos = encode_batch(from_bytes(item["photos"][0].as_buffer()), pixels, self._encoder)
        batch |= split_wait(self._idle_since or started_at, started_at, batch)
        batch |= {"photos": to_bytes(photos), "count": len(photos), "overflows": self._encoder.overflows - overflows}
        batch |= {f"undecoded_{cause}": self._encoder.undecoded[cause] for cause in ADVICE}
        self._idle_since = time.time()
        batch |= {"encoder": self._name, "started_at": started_at, "ended_at": self._idle_since}
        return pa.Table.from_pylist([batch])


def store_item(item: pa.Table, stage: StageStore) -> pa.Table:
    """Store a batch's vectors, and pass on its timings alone."""
    (row,) = item.select(["pack", "number", "photos"]).to_pylist()
    store_loose(stage, row["pack"], row["number"], from_bytes(row["photos"]))
    return item.drop_columns("photos")
