"""Reads labels from a file or a frame, whatever its format."""

from collections.abc import Collection
from pathlib import Path

import osmium
import pandas as pd
import pyarrow as pa

from garner_ray.geo.lines import road_lines
from garner_ray.labels.assignment import (
    CLASSES,
    Labels,
    attributes,
    from_shapes,
    from_table,
    label_by_polygons,
    labelling_shape,
    not_empty,
)
from garner_ray.labels.road_keys import NEEDS, keys_of
from garner_ray.labels.value_column import value_column
from garner_ray.readers.columns import plain_name
from garner_ray.readers.formats import is_osm, sniff
from garner_ray.readers.numbers import decimal_mark
from garner_ray.readers.osm.areas import tagged_areas
from garner_ray.readers.osm.objects import reading_osm
from garner_ray.readers.osm.overpass import as_plain_osm
from garner_ray.readers.rows import Reading
from garner_ray.readers.sources import local_file
from garner_ray.readers.tables import UserTable, read_table
from garner_ray.store import datasets, files


def _read_rows(given: Path | pd.DataFrame, label: str, encoding: str | None = None) -> UserTable:
    reading = Reading(label, lambda names: bool(keys_of(names)), f"{NEEDS}; or a column of WKT", encoding=encoding)
    return read_table(given, reading, shape="Polygon")


def _land_use_labels(path: Path, uri: str, roads: pa.Table) -> Labels:
    """Label roads by an OSM file's polygons of the paper's eight land-use classes."""
    with reading_osm(uri), as_plain_osm(path, sniff(path, uri), uri) as plain:
        polygons, classes = tagged_areas(osmium.io.File(*plain), "landuse", CLASSES)
        return label_by_polygons(road_lines(roads), polygons, classes, "landuse")


def osm_labels(uri: str | None, roads: pa.Table) -> Labels | None:
    """Return land-use labels from the OSM file at `uri`, or None if it is not an OSM file."""
    if uri is None or not files.info(uri):
        return None
    with datasets.local_copy(uri) as path:
        return _land_use_labels(path, uri, roads) if _is_osm_file(path, uri) else None


def _is_osm_file(path: Path, uri: str) -> bool:
    return path.is_file() and is_osm(sniff(path, uri))


def _from_rows(rows: UserTable, roads: pa.Table, spellings: Collection[str]) -> Labels:
    """Join rows to roads: by their shapes where those can label a road, and otherwise by ids or coordinates."""
    label = rows.reading.label
    labels = None
    if rows.shapes is not None:
        labels = from_shapes(rows.shapes, label, roads, spellings)
    labels = not_empty(labels or from_table(rows.as_text(), label, roads, spellings), label)
    # The rows that fit no road, and the other columns, also show whether 12.400 is a dozen or thousands.
    frame = rows.as_frame()
    own = [name for name in frame if plain_name(name) == labels.column]
    is_native = any(pd.api.types.is_numeric_dtype(frame[name]) for name in own)
    labels.values.attrs["decimal_mark"] = "." if is_native else decimal_mark(frame)
    return labels


def read_labels(uri: str, roads: pa.Table, spellings: Collection[str], encoding: str | None = None) -> Labels:
    """Read labels from a file: from the column with one of these `spellings`, or else the only one that is no key."""
    with local_file(uri) as (path, _):
        if _is_osm_file(path, uri):
            return not_empty(_land_use_labels(path, uri, roads), uri)
        rows = _read_rows(path, uri, encoding)
    return _from_rows(rows, roads, spellings)


def describe_labels(uri: str, spellings: Collection[str], encoding: str | None) -> tuple[str, str]:
    """Return, in words, how the file's rows would be joined to roads, and which column holds their values."""
    with local_file(uri) as (path, _):
        if _is_osm_file(path, uri):
            return "the polygons beside them", "landuse"
        rows = _read_rows(path, uri, encoding)
    shape = None if rows.shapes is None else labelling_shape(rows.shapes)
    if shape:
        return f"the {shape}s beside them", value_column(list(attributes(rows.shapes)), spellings, uri)
    names = rows.as_text().column_names
    return " and ".join(keys_of(names)[0]), value_column(names, spellings, uri)


def labels_of_frame(frame: pd.DataFrame, roads: pa.Table, spellings: Collection[str]) -> Labels:
    """Read labels from a frame in memory, as `read_labels` would from a file."""
    return _from_rows(_read_rows(frame, "The frame of labels"), roads, spellings)
