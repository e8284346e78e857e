"""Finds a city's sources again after its store was moved or copied, with them or alone.

`city.json` holds absolute paths, and for each its anchor: where the city's folder was when the path was last found.
If the folder is elsewhere now, the path has a counterpart at the same place relative to the folder.
"""

import posixpath
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cache, cached_property
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from garner_ray.errors import GarnerError
from garner_ray.pipeline import STAGES
from garner_ray.readers import columns
from garner_ray.stages.images import IMAGES
from garner_ray.store import datasets, files
from garner_ray.store.city import CityStore
from garner_ray.store.manifest import checksum
from garner_ray.store.moved_files import counterpart, folders_above, has_moved_along

GIVEN_FOLDER = "given"
"""The subfolder of a city that stores the data frames and graphs passed to the Python API."""
_PHOTOS_SAMPLED = 32


def with_paths(value: Any, change: Callable[[str], str]) -> Any:
    """Return a copy of a JSON value in which `change` has been applied to every absolute path."""
    if isinstance(value, dict):
        return {name: with_paths(one, change) for name, one in value.items()}
    if isinstance(value, list):
        return [with_paths(one, change) for one in value]
    return change(value) if isinstance(value, str) and value.startswith(("/", "s3://")) else value


def paths_in(value: Any) -> list[str]:
    """Return the distinct absolute paths anywhere in a JSON value, in order."""
    found: dict[str, str] = {}
    with_paths(value, lambda path: found.setdefault(path, path))
    return list(found)


def is_reachable(uri: str) -> bool:
    """Whether the file or folder exists. An error counts as no, since a former bucket may now deny access."""
    with suppress(GarnerError), files.without_retries():
        return files.exists(uri)
    return False


def whereabouts(path: str, then: str | None, city: CityStore) -> list[str]:
    """Return the places where a recorded path may be, given the city's folder `then`: beside the city, or as it was."""
    return list(dict.fromkeys([counterpart(path, then or city.uri(), city.uri()), path]))


class SourceLocator:
    """Finds where the paths in a city's `city.json` are now, without changing that record."""

    def __init__(self, city: CityStore, record: dict[str, Any]) -> None:
        self._city = city
        self._here = city.uri()
        self._paths = paths_in(record.get("settings"))
        self._recorded = record["anchors"] if isinstance(record.get("anchors"), dict) else {}
        self._sources_followed = cache(self._have_sources_followed)

    def anchor(self, path: str) -> str:
        """Return where the city's folder was when `path` was last found: on record, or else inferred."""
        return str(self._recorded.get(path) or self._inferred_anchor)

    def anchors(self, paths: list[str]) -> dict[str, str]:
        """Return the anchors to record. A missing source keeps its old one, to be found if it is moved later."""
        anchors = {}
        for path in paths:
            if path not in self._paths or self._recorded.get(path) == self._here or is_reachable(path):
                anchors[path] = self._here
            elif self.anchor(path) != self._here:
                anchors[path] = self.anchor(path)
        return anchors

    @cached_property
    def moved(self) -> dict[str, str]:
        """Map each recorded path that has moved to its new location."""
        found = {path: self.find(path, self.anchor(path)) for path in self._paths}
        return {path: now for path, now in found.items() if now != path}

    def find(self, path: str, anchor: str) -> str:
        """Return where `path` is now: its counterpart if that exists, unless the store moved and left `path` behind."""
        if anchor == self._here:
            return path
        other = counterpart(path, anchor, self._here)
        if other == path or not is_reachable(other):
            return path
        if not is_reachable(path):
            return other
        # The two may be one file under two names, as with a symbolic link.
        if files.is_same(path, other) or files.is_same(anchor, self._here):
            return path
        return other if path.startswith(f"{anchor}/") or self._sources_followed(anchor) else path

    def _have_sources_followed(self, anchor: str) -> bool:
        """Whether the sources moved with the store: it is a copy, or files beside it match its results' sources."""
        return is_reachable(f"{anchor}/city.json") or self._recognises_counterparts(anchor)

    def _counterparts(self, anchor: str) -> dict[str, str]:
        others = {path: counterpart(path, anchor, self._here) for path in self._paths}
        return {path: other for path, other in others.items() if other != path and is_reachable(other)}

    def _recognises_counterparts(self, anchor: str) -> bool:
        """Whether any counterpart of a source or of a photo matches a file that a stored result was made from."""
        manifests = filter(None, (self._city.stage(stage.name).manifest() for stage in STAGES))
        ids = [value for manifest in manifests for value in manifest.inputs.values() if value]
        with suppress(GarnerError):
            if any(files.info(one) and datasets.source_id(one) in ids for one in self._counterparts(anchor).values()):
                return True
            return any(has_moved_along(path, version, anchor, self._here) for path, version in self._some_photos())
        return False

    def _some_photos(self) -> list[tuple[str, str | None]]:
        """Return the path and version of a sample of the photos that the city has encoded."""
        images = IMAGES.finished(self._city)
        if images is None or not images.watched:
            return []
        photos = self._city.read_table(images.watched[0]).to_pylist()
        stride = max(1, len(photos) // _PHOTOS_SAMPLED)
        return [(photo["path"], photo["version"]) for photo in photos[::stride]]

    def _possible_anchors(self, paths: list[str]) -> Iterator[str]:
        """Yield guesses at the city's old folder, taking each ancestor of a source as a renamed one of the city."""
        for now in (self._here, *folders_above(self._here)):
            below = self._here.removeprefix(now)
            for path in paths:
                yield from (then + below for then in folders_above(path) if then)

    @cached_property
    def _inferred_anchor(self) -> str:
        """Guess the anchor of a record that has none. One matching file name is not enough evidence."""
        inside = next((path for path in self._paths if files.parent(path).endswith(f"/{GIVEN_FOLDER}")), None)
        if inside and files.info(self._city.uri(f"{GIVEN_FOLDER}/{posixpath.basename(inside)}")):
            return files.parent(files.parent(inside))
        # Search S3 only if the store is there too, and then only if a source is missing.
        paths = [path for path in self._paths if files.is_s3(self._here) or not files.is_s3(path)]
        lost = {path for path in paths if not is_reachable(path)}
        if files.is_s3(self._here) and not lost:
            return self._here
        for anchor in dict.fromkeys(self._possible_anchors(paths)):
            if files.is_same(anchor, self._here):
                continue
            found = self._counterparts(anchor)
            if not found:
                continue
            if self._is_original(anchor):
                return anchor
            regained = lost & found.keys()
            if regained and (len(regained) > 1 or self._recognises_counterparts(anchor)):
                return anchor
        return self._here

    def _is_original(self, anchor: str) -> bool:
        """Whether `anchor` holds a local city with some of the same sources, of which this one is then a copy."""
        if files.is_s3(anchor):
            return False
        with suppress(GarnerError):
            record = CityStore(*anchor.rsplit("/", 1)).read_json("city.json") or {}
            return bool(set(paths_in(record.get("settings"))) & set(self._paths))
        return False

    def with_photos_found(self, table: str, anchor: str) -> str:
        """If `table` is a photo table in `given/` whose photos moved, write an updated one. Return the one to use."""
        is_given_table = files.parent(table) == self._city.uri(GIVEN_FOLDER) and table.endswith(".parquet")
        if not (is_given_table and files.info(table)):
            return table
        with files.open_seekable(table) as file:
            names = {columns.plain_name(name): name for name in pq.read_schema(file).names}
            found = columns.find(names, columns.PHOTO_PATH)
            if not found:
                return table
            photos = pq.read_table(file)
        path_column = names[found]
        old = photos[path_column].to_pylist()
        if not all(path is None or paths_in(path) for path in old):  # The column does not hold absolute paths.
            return table
        folder_now = cache(lambda folder: self.find(folder, anchor))
        new = [path and f"{folder_now(files.parent(path))}/{posixpath.basename(path)}" for path in old]
        if new == old:
            return table
        if not columns.find(names, columns.PHOTO_ID):  # The old paths were the ids, which must not change.
            photos = photos.append_column("image_id", photos[path_column])
        photos = photos.set_column(photos.column_names.index(path_column), path_column, pa.array(new, pa.string()))
        buffer = pa.BufferOutputStream()
        pq.write_table(photos, buffer)
        data = buffer.getvalue().to_pybytes()
        kind = posixpath.basename(table).partition("-")[0]
        uri = self._city.uri(f"{GIVEN_FOLDER}/{kind}-{checksum(data)}.parquet")
        files.write(uri, data)
        return uri
