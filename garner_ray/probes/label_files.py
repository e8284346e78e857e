"""Reads labels from a file or a frame, whatever its format."""

from collections.abc import Collection
from pathlib import Path

import geopandas as gpd
import numpy as np
import osmium
import pandas as pd
import pyarrow as pa
import shapely

from garner_ray.arrays import Array
from garner_ray.errors import GarnerError
from garner_ray.geo.lines import road_lines
from garner_ray.probes.labels import (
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
from garner_ray.probes.road_keys import NEEDS, keys_of
from garner_ray.store import files
from garner_ray.tables.formats import is_osm, sniff
from garner_ray.tables.layers import in_degrees, read_layer, with_lon_lat
from garner_ray.tables.osm import reading_osm
from garner_ray.tables.overpass import as_plain_osm
from garner_ray.tables.read import frame_as_text, is_layer, local_chunks
from garner_ray.tables.rows import Reading


def osm_land_use(path: Path, file_format: str) -> tuple[Array, Array]:
    """Return an OSM file's polygons of the paper's eight land-use classes, and the class of each."""
    wanted = osmium.filter.TagFilter(*(("landuse", name) for name in CLASSES))
    factory, shapes, names = osmium.geom.WKBFactory(), [], []
    for area in osmium.FileProcessor(osmium.io.File(path, file_format)).with_areas(wanted).with_filter(wanted):
        if isinstance(area, osmium.osm.Area) and area.num_rings()[0]:
            shapes.append(factory.create_multipolygon(area))
            names.append(area.tags["landuse"])
    return shapely.from_wkb(np.array(shapes, dtype=object)), np.array(names, dtype=object)


def label_reading(label: str, encoding: str | None = None) -> Reading:
    return Reading(label, lambda names: bool(keys_of(names)), NEEDS, encoding=encoding)


def osm_labels(uri: str, roads: pa.Table) -> Labels | None:
    """Return land-use labels from the OSM file at `uri`, or None if it is not an OSM file."""
    if not files.info(uri):
        return None
    with files.local_copy(uri) as path:
        if not is_osm(file_format := sniff(path, uri)):
            return None
        with reading_osm(uri), as_plain_osm(path, file_format, uri) as plain:
            return Labels(label_by_polygons(road_lines(roads), *osm_land_use(*plain)), "landuse", 0)


def read_labels(uri: str, roads: pa.Table, spellings: Collection[str], encoding: str | None = None) -> Labels:
    """Read labels from a file: from the column with one of these `spellings`, or else the only one that is no key."""
    if not files.info(uri):
        raise GarnerError(f"{uri} does not exist. Check the path.")
    with files.local_copy(uri) as path:
        labels = osm_labels(uri, roads) if is_osm(sniff(path, uri)) else None
        if labels is None and is_layer(path, uri):
            labels = from_shapes(read_layer(path, label=uri, shape="Polygon"), uri, roads, spellings)
        if labels is None:
            table = pa.concat_tables(local_chunks(path, label_reading(uri, encoding)))
            labels = from_table(table, uri, roads, spellings)
    return not_empty(labels, uri)


def describe_labels(uri: str, spellings: Collection[str], encoding: str | None) -> tuple[str, str]:
    """Return, in words, how the file's rows would be joined to roads, and which column holds their values."""
    with files.local_copy(uri) as path:
        if is_osm(sniff(path, uri)):
            return "the polygons beside them", "landuse"
        if is_layer(path, uri):
            frame = read_layer(path, label=uri, shape="Polygon")
            if shape := labelling_shape(frame):
                return f"the {shape}s beside them", value_column(list(attributes(frame)), spellings, uri)
        names = next(local_chunks(path, label_reading(uri, encoding))).column_names
    return " and ".join(keys_of(names)[0]), value_column(names, spellings, uri)


def labels_of_frame(frame: pd.DataFrame, roads: pa.Table, spellings: Collection[str]) -> Labels:
    """Read labels from a frame in memory, as `read_labels` would from a file."""
    label = "The frame of labels"
    frame = frame.reset_index(drop=not any(name and name not in frame for name in frame.index.names))
    if isinstance(frame, gpd.GeoDataFrame) and frame.active_geometry_name:
        if labels := from_shapes(frame := in_degrees(frame, label), label, roads, spellings):
            return not_empty(labels, label)
        frame = with_lon_lat(frame)
    return not_empty(from_table(frame_as_text(frame, label_reading(label)), label, roads, spellings), label)
