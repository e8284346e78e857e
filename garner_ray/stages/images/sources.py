"""Finding photos and encoders, and telling whether they have changed. Runs on the driver, without Ray."""

from collections.abc import Iterable, Iterator
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from garner_ray.store import files
from garner_ray.store.manifest import fingerprint

PHOTO_ENDINGS = (
    ".jpg", ".jpeg", ".jfif", ".png", ".webp", ".tif", ".tiff", ".bmp", ".gif", ".avif", ".heic", ".heif", ".hif"
)  # fmt: skip
RAW_ENDINGS = (".dng", ".cr2", ".cr3", ".nef", ".arw", ".raf", ".orf", ".rw2", ".gpr", ".insp", ".jxl")
RAW = "a RAW or other format that is not read; export it as JPEG"
MISSING = "missing file"
LISTING_SCHEMA = {"path": pa.string(), "version": pa.string()}
# Parquet metadata that names the encoder of an exported table.
ENCODER_KEY = "garner.encoder"
UNKNOWN_ENCODER = "precomputed"
REVISION = 2
"""Of the way from a photo to its vector. `review.py` finds the vectors that revision 1 got wrong."""
_MISSING_CHECKED_ON_S3 = 32


def is_tar(uri: str) -> bool:
    return uri.lower().endswith(".tar")


def version_of(found: files.FileInfo) -> str:
    return f"{found.size}-{found.version}"


def list_photos(folder: str) -> Iterator[tuple[str, str]]:
    """The path and version of each photo and tar. Leaves out what is hidden, such as macOS's `._` companions."""
    for name, found in files.scan(folder):
        if name.lower().endswith((*PHOTO_ENDINGS, *RAW_ENDINGS, ".tar")) and "/." not in f"/{name}":
            yield f"{folder}/{name}", version_of(found)


def photo_version(path: str) -> str | None:
    """None for a missing file. An S3 object is taken to be there, and never to change under its name."""
    if files.is_s3(path):
        return ""
    found = files.info(path)
    return version_of(found) if found else None


def encoder_id(name: str) -> str | None:
    """A folder is known by its weights, so that moving it encodes nothing and retraining it encodes all."""
    if not Path(name).is_absolute():
        return name
    parts = [part for part in files.walk(name) if part.endswith((".json", ".safetensors", ".bin", ".pt", ".pth"))]
    return f"folder-{fingerprint([files.content_id(f'{name}/{part}') for part in parts])}" if parts else None


def listing_id(folder: str) -> str | None:
    listing = {path.removeprefix(f"{folder}/"): files.info(path) for path, _ in list_photos(folder)}
    return fingerprint(listing) if listing else None


def photos_changed(watched: Iterable[tuple[str, str | None]], folder: str | None, *, keep_deleted: bool) -> bool:
    """Whether a photo was added, replaced or found again; or deleted, unless such photos keep their vectors."""
    present = checked_on_s3 = 0
    for path, version in watched:
        if not files.is_s3(path):
            now = photo_version(path)
            if now != version and (now or not keep_deleted):
                return True
            present += bool(now)
        # Only those with no version could not be read.
        elif not version and (checked_on_s3 := checked_on_s3 + 1) <= _MISSING_CHECKED_ON_S3 and files.info(path):
            return True
    return folder is not None and sum(1 for _ in list_photos(folder)) > present


def is_parquet(uri: str) -> bool:
    return files.info(uri) is not None and files.read(uri, limit=4) == b"PAR1"


def embedding_column(source: str) -> str | None:
    """The name of the column of vectors, if `source` is a Parquet table that has one."""
    if not is_parquet(source):
        return None
    try:
        with files.open_seekable(source) as file:
            names: list[str] = pq.read_schema(file).names
    except pa.ArrowException:
        return None  # The table reader explains what is wrong with it.
    return next((name for name in names if name.strip().lower() == "embedding"), None)
