"""Counts a source's photos without opening any, to plan the work on them."""

from collections.abc import Iterator

import pyarrow.parquet as pq

from garner_ray.stages.images.catalog import read_photo_table
from garner_ray.stages.images.sources import is_parquet, is_tar, list_photos
from garner_ray.store import files

# A tar has no index, so its photos are taken to be this large.
_BYTES_OF_A_PHOTO = 100_000


def _photos_in_file(path: str) -> int:
    found = files.info(path) if is_tar(path) else None
    return max(1, found.size // _BYTES_OF_A_PHOTO) if found else 1


def _counts(source: str, encoding: str | None) -> Iterator[int]:
    if files.is_folder(source):
        yield from (_photos_in_file(path) for path, _ in list_photos(source))
    elif is_tar(source):
        yield _photos_in_file(source)
    elif is_parquet(source):
        with files.open_seekable(source) as file:
            yield pq.read_metadata(file).num_rows
    else:
        yield from map(len, read_photo_table(source, None, encoding))


def count_photos(source: str, encoding: str | None, most: float) -> int:
    """Return about how many photos a folder, a tar or a table has. Counting stops once there are `most`."""
    total = 0
    for count in _counts(source, encoding):
        total += count
        if total >= most:
            break
    return total
