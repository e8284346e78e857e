"""Finds photos and encoders, and detects whether they have changed."""

from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from garner_ray.store import files
from garner_ray.store.city import CityStore
from garner_ray.store.manifest import Shards, StoredFile, fingerprint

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
"""The revision of the method that turns a photo into a vector. `review.py` finds what revision 1 got wrong."""


def is_tar(uri: str) -> bool:
    """Whether a path is that of an uncompressed tar, by its ending."""
    return uri.lower().endswith(".tar")


def version_of(found: files.FileInfo) -> str:
    """Return a text that changes when a file does: `<size>-<time>`, or on S3 `<size>-<ETag>`."""
    return f"{found.size}-{found.version}"


def list_photos(folder: str) -> Iterator[tuple[str, str]]:
    """Yield the path and version of each photo and tar below a folder, except hidden ones, like macOS's `._*`."""
    for name, found in files.scan(folder):
        if name.lower().endswith((*PHOTO_ENDINGS, *RAW_ENDINGS, ".tar")) and "/." not in f"/{name}":
            yield f"{folder}/{name}", version_of(found)


def photo_versions(paths: Iterable[str]) -> dict[str, str | None]:
    """Return each file's version by its path, or None if it is missing."""
    return {path: version_of(found) if found else None for path, found in files.infos(paths).items()}


def encoder_id(name: str) -> str | None:
    """Return an encoder's name, or a hash of its folder's files: moving a model keeps the id, retraining does not."""
    if not Path(name).is_absolute():
        return name
    parts = [part for part in files.walk(name) if part.endswith((".json", ".safetensors", ".bin", ".pt", ".pth"))]
    return f"folder-{fingerprint([files.content_id(f'{name}/{part}') for part in parts])}" if parts else None


def watched_files_changed(city: CityStore, watched: StoredFile, *, ignore_deleted: bool = False) -> bool:
    """Whether a file in this shard of a result's `watched` table was replaced, found again or deleted."""
    listed = city.read_table(watched).to_pydict()
    now = photo_versions(listed["path"])
    pairs = zip(listed["path"], listed["version"], strict=True)
    return any(now[path] != then and (now[path] or not ignore_deleted) for path, then in pairs)


def folder_changed(city: CityStore, folder: str, watched: Shards, *, ignore_deleted: bool) -> bool:
    """Whether a folder's photos differ from those that a result has listed."""
    then = {file for shard in city.each_table(watched) for file in zip(*shard.to_pydict().values(), strict=True)}
    now = set(islice(list_photos(folder), len(then) + 1))
    return bool(now - then) if ignore_deleted else now != then


def is_parquet(uri: str) -> bool:
    """Whether a file exists, and starts as Parquet files do."""
    return files.info(uri) is not None and files.read(uri, limit=4) == b"PAR1"


def embedding_column(source: str) -> str | None:
    """Return the name of the column of vectors if `source` is a Parquet table that has one, or else None."""
    if not is_parquet(source):
        return None
    try:
        with files.open_seekable(source) as file:
            names: list[str] = pq.read_schema(file).names
    except pa.ArrowException:
        return None  # The table reader explains what is wrong with it.
    return next((name for name in names if name.strip().lower() == "embedding"), None)
