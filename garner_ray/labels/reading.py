"""Reads labels from a file or a frame, whatever its format."""

import logging
from collections.abc import Collection
from pathlib import Path

import geopandas as gpd
import osmium
import pandas as pd
import pyarrow as pa

from garner_ray.arrays import Array
from garner_ray.errors import GarnerError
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
    value_column,
)
from garner_ray.labels.road_keys import NEEDS, keys_of
from garner_ray.readers.archives import unpacked
from garner_ray.readers.columns import plain_name
from garner_ray.readers.formats import is_osm, sniff
from garner_ray.readers.geometry import geometry_column, with_geometry, with_lon_lat
from garner_ray.readers.layers import in_degrees, read_rows
from garner_ray.readers.numbers import decimal_mark
from garner_ray.readers.osm.areas import tagged_areas
from garner_ray.readers.osm.cropping import reading_osm
from garner_ray.readers.osm.overpass import as_plain_osm
from garner_ray.readers.rows import Reading
from garner_ray.readers.tables import as_frame, frame_as_text, is_layer, sidecar, table_chunks
from garner_ray.store import files

log = logging.getLogger(__name__)


def osm_land_use(path: Path, file_format: str) -> tuple[Array, Array]:
    """Return an OSM file's polygons of the paper's eight land-use classes, and the class of each."""
    return tagged_areas(osmium.io.File(path, file_format), "landuse", CLASSES)


def label_reading(label: str, encoding: str | None = None) -> Reading:
    return Reading(label, lambda names: bool(keys_of(names)), f"{NEEDS}; or a column of WKT", encoding=encoding)


def osm_labels(uri: str | None, roads: pa.Table) -> Labels | None:
    """Return land-use labels from the OSM file at `uri`, or None if it is not an OSM file."""
    if uri is None or not files.info(uri):
        return None
    with files.local_copy(uri) as path:
        file_format = sniff(path, uri)
        if not is_osm(file_format):
            return None
        with reading_osm(uri), as_plain_osm(path, file_format, uri) as plain:
            return label_by_polygons(road_lines(roads), *osm_land_use(*plain), "landuse")


def _is_osm_file(path: Path, uri: str) -> bool:
    return path.is_file() and is_osm(sniff(path, uri))


def _read_rows(path: Path, uri: str, encoding: str | None) -> pd.DataFrame | pa.Table:
    """Return a file's rows: as a frame if they have shapes or a GIS format, and otherwise as a table of text."""
    with unpacked(path, uri) as inner:
        if is_layer(inner, uri):
            frame = read_rows(inner, label=uri, shape="Polygon", encoding=encoding)
            for note in frame.attrs.get("notes", ()):
                log.warning(note)
            return frame
        table = pa.concat_tables(table_chunks(inner, label_reading(uri, encoding)))
        text = as_frame(table)
        prj = sidecar(inner, ".prj")
        if keys_of(table.column_names) and not prj and geometry_column(text) is None:
            return table
        try:
            frame = with_geometry(text, uri, prj)
            return in_degrees(frame, uri) if isinstance(frame, gpd.GeoDataFrame) else frame
        except GarnerError:
            if not keys_of(table.column_names):
                raise
            return table  # Its shapes are cut off or have no CRS, but its ids or coordinates will do.


def _as_table(rows: pd.DataFrame | pa.Table, label: str) -> pa.Table:
    if isinstance(rows, pa.Table):
        return rows
    return frame_as_text(with_lon_lat(rows) if isinstance(rows, gpd.GeoDataFrame) else rows, label_reading(label))


def _from_rows(rows: pd.DataFrame | pa.Table, label: str, roads: pa.Table, spellings: Collection[str]) -> Labels:
    labels = from_shapes(rows, label, roads, spellings) if isinstance(rows, gpd.GeoDataFrame) else None
    labels = not_empty(labels or from_table(_as_table(rows, label), label, roads, spellings), label)
    # The rows that fit no road, and the other columns, also show whether 12.400 is a dozen or thousands.
    frame = as_frame(rows) if isinstance(rows, pa.Table) else rows
    own = [name for name in frame if plain_name(name) == labels.column]
    is_native = any(pd.api.types.is_numeric_dtype(frame[name]) for name in own)
    labels.values.attrs["decimal_mark"] = "." if is_native else decimal_mark(frame)
    return labels


def read_labels(uri: str, roads: pa.Table, spellings: Collection[str], encoding: str | None = None) -> Labels:
    """Read labels from a file: from the column with one of these `spellings`, or else the only one that is no key."""
    if not files.exists(uri):
        raise GarnerError(f"{uri} does not exist. Check the path.")
    with files.local_copy(uri) as path:
        if _is_osm_file(path, uri) and (labels := osm_labels(uri, roads)):
            return not_empty(labels, uri)
        return _from_rows(_read_rows(path, uri, encoding), uri, roads, spellings)


def describe_labels(uri: str, spellings: Collection[str], encoding: str | None) -> tuple[str, str]:
    """Return, in words, how the file's rows would be joined to roads, and which column holds their values."""
    with files.local_copy(uri) as path:
        if _is_osm_file(path, uri):
            return "the polygons beside them", "landuse"
        rows = _read_rows(path, uri, encoding)
    if isinstance(rows, gpd.GeoDataFrame) and (shape := labelling_shape(rows)):
        return f"the {shape}s beside them", value_column(list(attributes(rows)), spellings, uri)
    names = _as_table(rows, uri).column_names
    return " and ".join(keys_of(names)[0]), value_column(names, spellings, uri)


def labels_of_frame(frame: pd.DataFrame, roads: pa.Table, spellings: Collection[str]) -> Labels:
    """Read labels from a frame in memory, as `read_labels` would from a file."""
    label = "The frame of labels"
    frame = frame.reset_index(drop=not any(name and name not in frame for name in frame.index.names))
    has_shapes = isinstance(frame, gpd.GeoDataFrame) and frame.active_geometry_name
    return _from_rows(in_degrees(frame, label) if has_shapes else pd.DataFrame(frame), label, roads, spellings)
