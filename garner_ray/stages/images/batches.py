"""The two steps that a batch of photos goes through: decoding on a CPU, then encoding."""

import time
from collections import deque
from collections.abc import Collection, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa

from garner_ray.arrays import Array, vector_column
from garner_ray.stages.images.sources import MISSING
from garner_ray.stages.images.tars import member_span
from garner_ray.store import files
from garner_ray.store.manifest import checksum
from garner_ray.vision.pictures import MAX_FILE_BYTES, BadPictureError, Framing, JpegKind, decode, plain_jpeg_kind

if TYPE_CHECKING:
    from garner_ray.vision.encoders import Encoder


UNREADABLE = "no permission to read the file"
TRANSIENT_REASONS = (MISSING, UNREADABLE)
"""The reasons for rejection that say nothing about a file's content. The next run retries such a file."""
BATCH_SCHEMA = {
    "image_id": pa.string(),
    "path": pa.string(),
    "version": pa.string(),
    "lon": pa.float64(),
    "lat": pa.float64(),
    "is_panorama": pa.bool_(),
}
PHOTO_SCHEMA = BATCH_SCHEMA | {"checksum": pa.string(), "reason": pa.string(), "row": pa.int32()}
_DECODED = {"checksum": pa.string(), "reason": pa.string(), "views": pa.int32(), "jpeg": pa.large_binary()}
# Passing a larger JPEG through Ray's object store to a GPU costs more than decoding it on a CPU.
_MAX_GPU_JPEG_BYTES = 2 << 20
# Enough requests in flight to hide S3's latency.
_S3_REQUESTS = 16


def read_photo(path: str, limit: int = MAX_FILE_BYTES + 1) -> bytes:
    """Return up to `limit` bytes of a file, or of a tar's member. Raise `BadPictureError` if that cannot be done."""
    try:
        uri, start, size = member_span(path) or (path, 0, limit)
        data = files.read(uri, start=start, limit=min(size, limit)) if size else b""
    except PermissionError:
        raise BadPictureError(UNREADABLE) from None
    except (FileNotFoundError, IsADirectoryError, NotADirectoryError):
        raise BadPictureError(MISSING) from None
    if len(data) > MAX_FILE_BYTES:
        raise BadPictureError(f"larger than {MAX_FILE_BYTES >> 20} MiB")
    return data


def _read_ahead(paths: list[str]) -> Iterator[Future[bytes]]:
    ahead = _S3_REQUESTS if files.is_s3(paths[0]) else 1
    with ThreadPoolExecutor(ahead) as pool:
        started = deque(pool.submit(read_photo, path) for path in paths[:ahead])
        for path in paths[ahead:]:
            started.append(pool.submit(read_photo, path))
            yield started.popleft()
        yield from started


def decode_batch(
    photos: pa.Table, framing: Framing, gpu_jpegs: Collection[JpegKind] = ()
) -> tuple[pa.Table, Array, float]:
    """Decode a batch of photos. Return its table, the pixels of all its views, and the seconds spent waiting for files.

    The table gains each photo's `checksum`, and its number of `views` or the `reason` that it has none. A JPEG of a
    kind in `gpu_jpegs` has neither: its bytes are passed on as `jpeg`, for the encoder to decode.
    """
    pictures = [np.empty((0, framing.size, framing.size, 3), np.uint8)]
    reading_s = 0.0
    rows: list[tuple[str | None, str | None, int, bytes | None]] = []
    reads = _read_ahead(photos["path"].to_pylist())
    for read, is_panorama in zip(reads, photos["is_panorama"].to_pylist(), strict=True):
        asked_at = time.monotonic()
        digest = None
        wait([read])
        reading_s += time.monotonic() - asked_at
        try:
            data = read.result()
            digest = checksum(data)
            may_pass_on = gpu_jpegs and len(data) <= _MAX_GPU_JPEG_BYTES
            if may_pass_on and plain_jpeg_kind(data, is_panorama=is_panorama) in gpu_jpegs:
                rows.append((digest, None, 0, data))
            else:
                pictures.append(decode(data, framing, is_panorama=is_panorama))
                rows.append((digest, None, len(pictures[-1]), None))
        except BadPictureError as error:
            rows.append((digest, str(error), 0, None))
    for (name, kind), values in zip(_DECODED.items(), zip(*rows, strict=True), strict=True):
        photos = photos.append_column(name, pa.array(values, kind))
    return photos, np.concatenate(pictures), reading_s


def _encode_jpegs(jpegs: list[bytes], encoder: "Encoder") -> tuple[Array, dict[int, str]]:
    """Return the JPEGs' vectors, and by index the reason for each that neither the device nor Pillow can decode."""
    import torch

    from garner_ray.vision.gpu_decoding import decode_jpegs

    pixels, failed = decode_jpegs(jpegs, encoder.framing, encoder.device)
    reasons = {}
    encoder.undecoded.update(failed.values())
    for number in failed:
        try:
            pixels[number] = torch.tensor(decode(jpegs[number], encoder.framing, is_panorama=False)[0])
        except BadPictureError as error:
            reasons[number] = str(error)
    return encoder.encode(pixels), reasons


def encode_batch(decoded: pa.Table, pixels: Array, encoder: "Encoder") -> pa.Table:
    """Add an `embedding` column, unless no photo was decoded. The vector of a row with a `reason` is meaningless."""
    views = decoded["views"].to_numpy()
    size = encoder.framing.size
    reasons = decoded["reason"].to_pylist()
    encoded = []
    if views.any():
        encoded.append((np.flatnonzero(views), encoder.encode(pixels.reshape(-1, size, size, 3), views[views > 0])))
    passed_on = np.flatnonzero(decoded["jpeg"].is_valid())
    if len(passed_on):
        found, failures = _encode_jpegs(decoded["jpeg"].drop_null().to_pylist(), encoder)
        encoded.append((passed_on, found))
        for number, reason in failures.items():
            reasons[passed_on[number]] = reason
    decoded = decoded.drop_columns(["jpeg", "reason"]).append_column("reason", pa.array(reasons, pa.string()))
    if not encoded:
        return decoded
    vectors = np.zeros((len(decoded), encoded[0][1].shape[1]), dtype=np.float32)
    for rows, found in encoded:
        vectors[rows] = found
    return decoded.append_column("embedding", vector_column(vectors))
