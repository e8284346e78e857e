"""Finds a city's sources again after its store was moved or copied, with them or alone.

`city.json` holds absolute paths, and for each its anchor: where the city's folder was when the path was last found.
If the folder is elsewhere now, the path has a counterpart at the same place relative to the folder.
"""

import posixpath
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cache, cached_property
from pathlib import PurePosixPath
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from garner_ray.errors import GarnerError
from garner_ray.pipeline import STAGES
from garner_ray.stages.images import IMAGES
from garner_ray.store import files
from garner_ray.store.city import CityStore
from garner_ray.store.manifest import checksum
from garner_ray.tables import columns

GIVEN = "given"
"""The folder of a city that holds the frames and graphs given in Python."""
_PHOTOS_SAMPLED = 32


def with_paths(value: Any, change: Callable[[str], str]) -> Any:
    """A copy of a JSON value in which `change` has been applied to every absolute path."""
    if isinstance(value, dict):
        return {name: with_paths(one, change) for name, one in value.items()}
    if isinstance(value, list):
        return [with_paths(one, change) for one in value]
    return change(value) if isinstance(value, str) and value.startswith(("/", "s3://")) else value


def paths_in(value: Any) -> list[str]:
    found: dict[str, str] = {}
    with_paths(value, lambda path: found.setdefault(path, path))
    return list(found)


def is_reachable(uri: str) -> bool:
    """False too for a bucket that the project has left, and that now denies access."""
    with suppress(GarnerError), files.without_retries():
        return files.exists(uri)
    return False


def _split_bucket(uri: str) -> tuple[str, str]:
    """`s3://bucket`, or nothing for a local path; and the rest."""
    bucket, _, key = uri.removeprefix("s3://").partition("/")
    return (f"s3://{bucket}", f"/{key}") if files.is_s3(uri) else ("", uri)


def _counterpart(path: str, then: str, now: str) -> str:
    """What lies from the folder `now` as `path` lay from `then`. It is `path` itself if nothing can."""
    (bucket, key), (old_bucket, old_key), (new_bucket, new_key) = map(_split_bucket, (path, then, now))
    relative = posixpath.relpath(key, old_key)
    if bucket != old_bucket or relative.split("/").count("..") > new_key.count("/"):
        return path
    return new_bucket + posixpath.normpath(f"{new_key}/{relative}").rstrip("/")


def _folders_above(uri: str) -> list[str]:
    """Nearest first."""
    bucket, key = _split_bucket(uri)
    return [bucket + str(folder).rstrip("/") for folder in PurePosixPath(key).parents]


class Whereabouts:
    """Where the paths of a city's record are now. It writes nothing."""

    def __init__(self, city: CityStore, record: dict[str, Any]) -> None:
        self._city, self._here, self._paths = city, city.uri(), paths_in(record.get("settings"))
        self._recorded = record["anchors"] if isinstance(record.get("anchors"), dict) else {}
        self._came_along = cache(self._has_come_along)

    def anchor(self, path: str) -> str:
        return str(self._recorded.get(path) or self._inferred_anchor)

    def anchors(self, paths: list[str]) -> dict[str, str]:
        """What to record. A missing source keeps what it had, so that it is found if it follows the store later."""
        anchors = {}
        for path in paths:
            if path not in self._paths or self._recorded.get(path) == self._here or is_reachable(path):
                anchors[path] = self._here
            elif self.anchor(path) != self._here:
                anchors[path] = self.anchor(path)
        return anchors

    @cached_property
    def moved(self) -> dict[str, str]:
        """The new path for each that has changed."""
        return {path: now for path in self._paths if (now := self.find(path, self.anchor(path))) != path}

    def find(self, path: str, anchor: str) -> str:
        """The counterpart if it exists, unless `path` exists too and the store has moved away from it alone."""
        if anchor == self._here or (other := _counterpart(path, anchor, self._here)) == path or not is_reachable(other):
            return path
        if not is_reachable(path):
            return other
        # Only the spelling may differ, as through a link.
        if files.is_same(path, other) or files.is_same(anchor, self._here):
            return path
        return other if path.startswith(f"{anchor}/") or self._came_along(anchor) else path

    def _has_come_along(self, anchor: str) -> bool:
        """A store that was copied takes the copies beside it. One that was moved takes only files that it knows."""
        return is_reachable(f"{anchor}/city.json") or self._knows_counterparts(anchor)

    def _counterparts(self, anchor: str) -> dict[str, str]:
        others = {path: _counterpart(path, anchor, self._here) for path in self._paths}
        return {path: other for path, other in others.items() if other != path and is_reachable(other)}

    def _knows_counterparts(self, anchor: str) -> bool:
        """Whether a source or a photo beside the store is one that a result was made from."""
        manifests = filter(None, (self._city.stage(stage.name).manifest() for stage in STAGES))
        ids = [value for manifest in manifests for value in manifest.inputs.values() if value]
        with suppress(GarnerError):
            if any(files.info(one) and files.source_id(one) in ids for one in self._counterparts(anchor).values()):
                return True
            images = IMAGES.finished(self._city)
            for shard in self._city.each_table((images.watched or [])[:1] if images else []):
                for photo in shard.to_pylist()[:: max(1, len(shard) // _PHOTOS_SAMPLED)]:
                    other = _counterpart(photo["path"], anchor, self._here)
                    found = files.info(other) if other != photo["path"] else None
                    if found and str(photo["version"]).startswith(f"{found.size}-"):
                        return True
        return False

    def _possible_anchors(self, paths: list[str]) -> Iterator[str]:
        """Takes each folder above a source for an earlier name of each folder above the city, nearest first."""
        for now in (self._here, *_folders_above(self._here)):
            yield from (then + self._here.removeprefix(now) for path in paths for then in _folders_above(path) if then)

    @cached_property
    def _inferred_anchor(self) -> str:
        """For a record of a release that wrote no anchors. A name alone is too little: the evidence must be more."""
        inside = next((path for path in self._paths if files.parent(path).endswith(f"/{GIVEN}")), None)
        if inside and files.info(self._city.uri(f"{GIVEN}/{posixpath.basename(inside)}")):
            return files.parent(files.parent(inside))
        # No bucket is searched for a local store's sources, nor for an original while nothing is missing.
        paths = [path for path in self._paths if files.is_s3(self._here) or not files.is_s3(path)]
        lost = {path for path in paths if not is_reachable(path)}
        if files.is_s3(self._here) and not lost:
            return self._here
        for anchor in dict.fromkeys(self._possible_anchors(paths)):
            if files.is_same(anchor, self._here) or not (found := self._counterparts(anchor)):
                continue
            if self._is_original(anchor):
                return anchor
            if (regained := lost & found.keys()) and (len(regained) > 1 or self._knows_counterparts(anchor)):
                return anchor
        return self._here

    def _is_original(self, anchor: str) -> bool:
        """Whether the city that this one was copied from is still there."""
        if files.is_s3(anchor):
            return False
        with suppress(GarnerError):
            record = CityStore(*anchor.rsplit("/", 1)).read_json("city.json") or {}
            return bool(set(paths_in(record.get("settings"))) & set(self._paths))
        return False

    def with_photos_found(self, table: str, anchor: str) -> str:
        """A frame of photos in `given/` has absolute paths. If those have moved, this writes a table of the new."""
        if files.parent(table) != self._city.uri(GIVEN) or not table.endswith(".parquet") or not files.info(table):
            return table
        with files.open_seekable(table) as file:
            names = {columns.plain_name(name): name for name in pq.read_schema(file).names}
            if not (found := columns.find(names, columns.PHOTO_PATH)):
                return table
            photos = pq.read_table(file)
        old = photos[names[found]].to_pylist()
        if not all(path is None or paths_in(path) for path in old):  # Another kind of frame, with a column so named.
            return table
        folder_now = cache(lambda folder: self.find(folder, anchor))
        new = [path and f"{folder_now(files.parent(path))}/{posixpath.basename(path)}" for path in old]
        if new == old:
            return table
        if not columns.find(names, columns.PHOTO_ID):  # The paths served as ids, and ids do not change.
            photos = photos.append_column("image_id", photos[names[found]])
        photos = photos.set_column(photos.column_names.index(names[found]), names[found], pa.array(new, pa.string()))
        pq.write_table(photos, buffer := pa.BufferOutputStream())
        data, kind = buffer.getvalue().to_pybytes(), posixpath.basename(table).partition("-")[0]
        files.write(uri := self._city.uri(f"{GIVEN}/{kind}-{checksum(data)}.parquet"), data)
        return uri
