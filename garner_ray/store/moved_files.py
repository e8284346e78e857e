"""Finds a file again after a folder has moved: where it would be now, and whether it is there.

A path's *counterpart* is the path that is to the folder's new location as the path was to its old one. Where the old
location is not on record, each of the `folders_above` the path is a guess at it.
"""

import posixpath
from pathlib import PurePosixPath

from garner_ray.store import files


def _split_bucket(uri: str) -> tuple[str, str]:
    """Split a URI into `s3://bucket`, which is empty for a local path, and the rest."""
    if not files.is_s3(uri):
        return "", uri
    bucket, _, key = uri.removeprefix("s3://").partition("/")
    return f"s3://{bucket}", f"/{key}"


def folders_above(uri: str) -> list[str]:
    """Return the URI's ancestor folders, nearest first."""
    bucket, key = _split_bucket(uri)
    return [bucket + str(folder).rstrip("/") for folder in PurePosixPath(key).parents]


def counterpart(path: str, then: str, now: str) -> str:
    """Return the path that is to the folder `now` as `path` was to the folder `then`, or `path` if there is none."""
    if path.startswith(f"{then}/"):
        return now + path.removeprefix(then)
    bucket, key = _split_bucket(path)
    old_bucket, old_key = _split_bucket(then)
    new_bucket, new_key = _split_bucket(now)
    relative = posixpath.relpath(key, old_key)
    climbs_above_root = relative.split("/").count("..") > new_key.count("/")
    if bucket != old_bucket or climbs_above_root:
        return path
    return new_bucket + posixpath.normpath(f"{new_key}/{relative}").rstrip("/")


def has_moved_along(path: str, version: str | None, then: str, now: str) -> bool:
    """Whether a file's counterpart exists and has its size. `version` is `<size>-<time>`, as in a listing of photos."""
    other = counterpart(path, then, now)
    found = files.info(other) if other != path else None
    return found is not None and (version or "").startswith(f"{found.size}-")
