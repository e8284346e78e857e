"""Lets GDAL read a TIFF on S3 through the store's own client, so that only the parts it needs are downloaded."""

import io
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

import rasterio
from rasterio.abc import FileContainer

from garner_ray.errors import GarnerError
from garner_ray.store import datasets, files


class _Object(io.RawIOBase):
    """An S3 object that records a failed read in `failures`, since no exception can pass through GDAL."""

    def __init__(self, uri: str, failures: list[Exception]) -> None:
        self._failures = failures
        self._file: IO[bytes] = files.open_seekable(uri)

    def read(self, size: int = -1) -> bytes:
        try:
            return b"" if self._failures else self._file.read(size)
        except (GarnerError, OSError) as error:
            self._failures.append(error)
            return b""

    def seek(self, offset: int, whence: int = 0) -> int:
        return self._file.seek(offset, whence)

    def tell(self) -> int:
        return self._file.tell()


class _Companions(FileContainer):  # type: ignore[misc]
    """A read-only file system for rasterio, which holds a raster and its sidecars."""

    def __init__(self, uri: str) -> None:
        self.failures: list[Exception] = []
        found = {name.removeprefix("s3://"): files.info(name) for name in datasets.companions(uri)}
        self._sizes = {path: info.size for path, info in found.items() if info}

    def open(self, path: str, mode: str = "rb", **_: Any) -> _Object:
        if path not in self._sizes:
            raise FileNotFoundError(path)
        try:
            return _Object(f"s3://{path}", self.failures)
        except GarnerError as error:
            self.failures.append(error)
            raise

    def isfile(self, path: str) -> bool:
        return path in self._sizes

    def isdir(self, path: str) -> bool:
        return any(files.parent(name) == path for name in self._sizes)

    def ls(self, path: str) -> list[str]:
        return [Path(name).name for name in self._sizes]

    def mtime(self, path: str) -> int:
        return 0

    def size(self, path: str) -> int:
        return self._sizes[path]

    def rm(self, path: str) -> None:
        raise io.UnsupportedOperation


@contextmanager
def open_tiff_on_s3(uri: str) -> Iterator[Any]:
    """Yield the TIFF as a rasterio dataset. A failed request is raised at the end, even if GDAL did without it."""
    companions = _Companions(uri)
    try:
        with rasterio.open(uri.removeprefix("s3://"), driver="GTiff", opener=companions) as raster:
            yield raster
    finally:
        if companions.failures:
            raise companions.failures[0]
