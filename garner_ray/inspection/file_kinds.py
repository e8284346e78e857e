"""Guesses whether a file is a map, photos, labels or a layer, for `garner inspect`."""

from collections.abc import Collection
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any

from garner_ray.errors import GarnerError
from garner_ray.readers import columns
from garner_ray.readers.archives import unpacked
from garner_ray.readers.formats import is_osm, sniff
from garner_ray.readers.rows import Reading
from garner_ray.readers.sources import is_layer
from garner_ray.stages.images import embedding_column, list_photos
from garner_ray.stages.inputs import INPUTS
from garner_ray.store import datasets, files

_ONLY_OF_PHOTOS = (
    "imageid", "panoid", "photoid", "imgid", "path", "imagepath", "photopath", "imgpath", "sourcefile", "compassangle",
    "capturedat", *columns.PANORAMA,
)  # fmt: skip
_FILES_LISTED = 10_000


def _first_features(path: Path, uri: str, encoding: str | None) -> Any:
    """Return a file's first batch of features, or None if its rows have no shapes or coordinates."""
    from garner_ray.readers.layers import scan_layer

    batches = scan_layer(path, label=uri, shape="LineString", layer=None, encoding=encoding, is_wanted=lambda _: True)
    first = next(batches, None)
    return None if first is None or first.geometry.isna().all() else first


def _lists_photos(frame: Any, names: dict[str, str], others: Collection[str], uri: str) -> bool:
    """Whether points are photos. An `id` or a `file` alone does not show it, since traffic counts have those too."""
    if columns.find(names, _ONLY_OF_PHOTOS) or embedding_column(uri):
        return True
    path = columns.find(names, columns.PHOTO_PATH)
    if path:
        return bool(frame[names[path]].astype(str).str.contains(r"(?i)\.(?:jpe?g|png|hei[cf]|webp|tiff?|avif)$").any())
    key = columns.find(names, columns.PHOTO_ID)
    if not key:
        return False
    stems = {Path(photo).stem for photo, _ in islice(list_photos(files.parent(uri)), _FILES_LISTED)}
    ids_of_files = stems | {stem.rpartition("_")[0] for stem in stems}
    return not others or not ids_of_files.isdisjoint(map(str, frame[names[key]]))


def _kind_of_features(frame: Any, uri: str) -> str:
    from garner_ray.labels.assignment import FUNCTION_COLUMNS, SPEED_COLUMNS
    from garner_ray.labels.road_keys import KEYS, has_ids

    shapes = " ".join(frame.geom_type.dropna().unique())
    if "LineString" in shapes:
        return "map"
    names = {columns.plain_name(name): name for name in frame if name != frame.geometry.name}
    others = set(names) - KEYS - set(columns.PHOTO_ID)
    if "Point" in shapes and _lists_photos(frame, names, others, uri):
        return "photos"
    has_one_value = "Point" in shapes and len(set(names) - KEYS) == 1
    is_labels = has_one_value or has_ids(names) or columns.find(names, (*FUNCTION_COLUMNS, *SPEED_COLUMNS))
    return "labels" if is_labels else "layer"


def _is_table_of_photos(path: Path, uri: str, encoding: str | None) -> bool:
    """Whether a table has a column that only photos have, and coordinates, even if none of those can be read."""
    from garner_ray.readers.tables import local_chunks

    needed = (_ONLY_OF_PHOTOS, columns.LON, columns.LAT)
    reading = Reading(
        uri, lambda names: all(columns.find(names, one) for one in needed), "", encoding=encoding, warn=lambda _: None
    )
    with suppress(GarnerError):
        return bool(next(local_chunks(path, reading)))
    return False


def detect_kind(uri: str, encoding: str | None) -> str:
    """Return whether a file or folder holds a `map`, `photos`, `labels` or a `layer`, judging by its content."""
    if (files.is_folder(uri) and any(islice(list_photos(uri), 1))) or uri.lower().endswith(".tar"):
        return "photos"
    if INPUTS.is_raster(uri):
        return "layer"
    with datasets.local_copy(uri) as source, unpacked(source, uri) as path:
        if path.is_file():
            file_format = sniff(path, uri)
            if is_osm(file_format) or file_format == "graphml":
                return "map"
        is_table = not is_layer(path, uri)
        if is_table and _is_table_of_photos(path, uri, encoding):
            return "photos"
        try:
            frame = _first_features(path, uri, encoding)
        except GarnerError:  # Let the reader of that kind report the error.
            return "labels" if is_table else "map"
        return "labels" if frame is None else _kind_of_features(frame, uri)
