"""Assigns a user's labels to roads: from polygons, from lines, or from a table with road ids or positions."""

from collections.abc import Collection, Hashable
from dataclasses import dataclass
from pathlib import Path

import geopandas as gpd
import numpy as np
import osmium
import pandas as pd
import pyarrow as pa
import shapely

from garner_ray.arrays import Array
from garner_ray.errors import GarnerError
from garner_ray.geo.along import roads_along
from garner_ray.geo.lines import local_plane, road_lines
from garner_ray.probes.road_keys import KEYS, NEEDS, has_ids, join_to_roads, keys_of
from garner_ray.store import files
from garner_ray.tables import columns
from garner_ray.tables.formats import is_osm, sniff
from garner_ray.tables.layers import in_degrees, read_layer, with_lon_lat
from garner_ray.tables.osm import reading_osm
from garner_ray.tables.overpass import as_plain_osm
from garner_ray.tables.read import cell_text, frame_as_text, is_layer, local_chunks
from garner_ray.tables.rows import Reading

CLASSES = (
    "commercial", "construction", "education", "fairground", "industrial", "institutional", "residential", "retail"
)  # fmt: skip
# Land use is usually drawn up to the kerb, so it lies beside a road and not under it.
_REACH_M = 25
_SAMPLES = np.linspace(0.1, 0.9, 5)
# The models work in float32, where the square of a much larger label overflows.
_LARGEST = 1e15

FUNCTION_COLUMNS = ("function", "roadfunction", "landuse", "label", "class", "category")
SPEED_COLUMNS = (
    "speedkph", "speedkmh", "speedkphmean", "speed", "speedmph", "speedmphmean", "averagespeed", "avgspeed", "meanspeed"
)  # fmt: skip


def osm_land_use(path: Path, file_format: str) -> tuple[Array, Array]:
    """Return an OSM file's polygons of the paper's eight land-use classes, and the class of each."""
    wanted = osmium.filter.TagFilter(*(("landuse", name) for name in CLASSES))
    factory, shapes, names = osmium.geom.WKBFactory(), [], []
    for area in osmium.FileProcessor(osmium.io.File(path, file_format)).with_areas(wanted).with_filter(wanted):
        if isinstance(area, osmium.osm.Area) and area.num_rings()[0]:
            shapes.append(factory.create_multipolygon(area))
            names.append(area.tags["landuse"])
    return shapely.from_wkb(np.array(shapes, dtype=object)), np.array(names, dtype=object)


def label_by_polygons(lines: Array, polygons: Array, values: Array) -> "pd.Series[str]":
    """Return labels by road row. Five points along a road each take the nearest polygon, and three must agree."""
    if not len(polygons):
        return pd.Series(dtype=str)
    plane = local_plane(lines)
    # In one orientation, so that both directions of a street are sampled at the same points.
    lines = shapely.transform(shapely.normalize(lines), plane, interleaved=False)
    polygons = shapely.transform(polygons, plane, interleaved=False)
    points = shapely.line_interpolate_point(lines[:, None], _SAMPLES, normalized=True).ravel()
    point, polygon = shapely.STRtree(polygons).query_nearest(points, max_distance=_REACH_M)
    # Where polygons overlap, the smallest is the most specific.
    votes = pd.DataFrame({"point": point, "area": shapely.area(polygons)[polygon], "value": values[polygon]})
    votes = votes.sort_values(["area", "value"]).drop_duplicates("point")
    counts = votes.assign(row=votes["point"] // len(_SAMPLES)).groupby(["row", "value"]).size()
    return counts[counts > len(_SAMPLES) / 2].reset_index().set_index("row")["value"]


@dataclass(frozen=True)
class Labels:
    values: pd.Series
    """The labels as text, indexed by road row. A road may have several."""
    column: str
    unmatched: int
    """The number of rows of the user's table that match no road of the city."""


def label_reading(label: str, encoding: str | None = None) -> Reading:
    return Reading(label, lambda names: bool(keys_of(names)), NEEDS, encoding=encoding)


def _value_column(names: list[str], spellings: Collection[str], label: str) -> str:
    others = [name for name in names if name not in KEYS]
    if found := columns.find(names, spellings) or (len(others) == 1 and others[0]):
        return found
    raise GarnerError(
        f"{label} needs a column of values named {next(iter(spellings))!r}, and has {', '.join(others) or 'none'}. "
        "Rename the right one, or name it to `predict` with --column."
    )


def _attributes(frame: gpd.GeoDataFrame) -> dict[str, Hashable]:
    """Return the frame's column names other than its geometry, keyed by their plain spelling."""
    return {columns.plain_name(name): name for name in frame if name != frame.geometry.name}


def _labelling_shape(frame: gpd.GeoDataFrame) -> str | None:
    """Return the geometry type to match roads by, or None for points and for lines that carry road ids."""
    shapes = ["Polygon"] if has_ids(_attributes(frame)) else ["Polygon", "LineString"]
    return next((shape for shape in shapes if frame.geom_type.str.endswith(shape, na=False).any()), None)


def _from_shapes(frame: gpd.GeoDataFrame, label: str, roads: pa.Table, spellings: Collection[str]) -> Labels | None:
    if (shape := _labelling_shape(frame)) is None:
        return None
    column = _value_column(list(names := _attributes(frame)), spellings, label)
    values = frame[names[column]][frame.geom_type.str.endswith(shape, na=False)].dropna().astype(object).map(cell_text)
    shapes, lines = np.array(frame.geometry[(values := values.dropna()).index].values), road_lines(roads)
    if shape == "Polygon":
        return Labels(label_by_polygons(lines, shapes, values.to_numpy()), column, 0)
    pairs = roads_along(lines, shapes)
    return Labels(values.take(pairs["entry"]).set_axis(pairs["row"]), column, len(values) - pairs["entry"].nunique())


def _from_table(table: pa.Table, label: str, roads: pa.Table, spellings: Collection[str]) -> Labels:
    column, pairs = _value_column(table.column_names, spellings, label), join_to_roads(table, roads, label)
    if table[column].null_count == len(table):
        raise GarnerError(f"{label}: the column {column} is empty. Export it again with its values.")
    values = table[column].take(pairs["entry"].to_numpy(np.int64)).to_pandas().set_axis(pairs["row"]).dropna()
    return Labels(values, column, len(table) - pairs["entry"].nunique())


def osm_labels(uri: str, roads: pa.Table) -> Labels | None:
    """Return land-use labels from the OSM file at `uri`, or None if it is not an OSM file."""
    if not files.info(uri):
        return None
    with files.local_copy(uri) as path:
        if not is_osm(file_format := sniff(path, uri)):
            return None
        with reading_osm(uri), as_plain_osm(path, file_format, uri) as plain:
            return Labels(label_by_polygons(road_lines(roads), *osm_land_use(*plain)), "landuse", 0)


def _not_empty(labels: Labels, label: str) -> Labels:
    if not len(labels.values):
        raise GarnerError(
            f"Nothing in {label} fits a road of this city. Check that its ids are those of `garner export --table "
            "roads`, or that its positions are longitude and latitude in the same place."
        )
    return labels


def read_labels(uri: str, roads: pa.Table, spellings: Collection[str], encoding: str | None = None) -> Labels:
    """Read labels from a file: from the column with one of these `spellings`, or else the only one that is no key."""
    if not files.info(uri):
        raise GarnerError(f"{uri} does not exist. Check the path.")
    with files.local_copy(uri) as path:
        labels = osm_labels(uri, roads) if is_osm(sniff(path, uri)) else None
        if labels is None and is_layer(path, uri):
            labels = _from_shapes(read_layer(path, label=uri, shape="Polygon"), uri, roads, spellings)
        if labels is None:
            table = pa.concat_tables(local_chunks(path, label_reading(uri, encoding)))
            labels = _from_table(table, uri, roads, spellings)
    return _not_empty(labels, uri)


def describe_labels(uri: str, spellings: Collection[str], encoding: str | None) -> tuple[str, str]:
    """Return, in words, how the file's rows would be joined to roads, and which column holds their values."""
    with files.local_copy(uri) as path:
        if is_osm(sniff(path, uri)):
            return "the polygons beside them", "landuse"
        if is_layer(path, uri):
            frame = read_layer(path, label=uri, shape="Polygon")
            if shape := _labelling_shape(frame):
                return f"the {shape}s beside them", _value_column(list(_attributes(frame)), spellings, uri)
        names = next(local_chunks(path, label_reading(uri, encoding))).column_names
    return " and ".join(keys_of(names)[0]), _value_column(names, spellings, uri)


def labels_of_frame(frame: pd.DataFrame, roads: pa.Table, spellings: Collection[str]) -> Labels:
    """Read labels from a frame in memory, as `read_labels` would from a file."""
    label = "The frame of labels"
    frame = frame.reset_index(drop=not any(name and name not in frame for name in frame.index.names))
    if isinstance(frame, gpd.GeoDataFrame) and frame.active_geometry_name:
        if labels := _from_shapes(frame := in_degrees(frame, label), label, roads, spellings):
            return _not_empty(labels, label)
        frame = with_lon_lat(frame)
    return _not_empty(_from_table(frame_as_text(frame, label_reading(label)), label, roads, spellings), label)


def labels_by_id(given: pd.Series, roads: pa.Table) -> Labels:
    """Return the labels in a Series that is indexed by `road_id`."""
    if given.isna().all():
        raise GarnerError("No label has a value: they are all empty or NaN.")
    given = given.dropna()
    rows = pd.Index(roads["road_id"].to_pandas()).get_indexer(given.index)
    if not (rows >= 0).any():
        raise GarnerError("No label is indexed by a road_id of this city. Try frame.set_index('road_id')['speed'].")
    values = pd.Series(list(map(cell_text, given.tolist())), rows, dtype="string")[rows >= 0].dropna()
    is_categorical = isinstance(given.dtype, pd.CategoricalDtype)
    column = "class" if is_categorical else columns.plain_name(given.name or "value")
    return _not_empty(Labels(values, column, int((rows < 0).sum())), "the labels")


class NotANumberError(GarnerError):
    """A label is text where a number was expected."""


def _with_a_value(labels: Labels, label: str, no_value: str) -> pd.Series:
    given = labels.values[~labels.values.str.fullmatch(no_value, case=False)]
    if given.empty:
        raise GarnerError(
            f"{label}: the column {labels.column} has no value for any road, only {labels.values.iloc[0]!r} and the "
            "like. Fill it in, or choose another column."
        )
    return given


def as_classes(labels: Labels, label: str = "the labels") -> pd.Series:
    """Return each road's commonest class. Spellings that differ only in case, width or a full stop are one class."""
    # `none` may be a class, as it is of OSM's sidewalks.
    given = _with_a_value(labels, label, r"#?n/a|nan|null")
    votes = given.rename("value").rename_axis("row").reset_index()
    plain = votes["value"].str.normalize("NFKC").str.casefold().str.rstrip(".")
    spelling = votes["value"].groupby(plain).transform("min")
    counts = votes.assign(value=spelling).groupby(["row", "value"]).size().sort_values(ascending=False, kind="stable")
    return counts.reset_index().drop_duplicates("row").set_index("row")["value"].sort_index()


def as_numbers(labels: Labels, label: str, *, above: float = -np.inf) -> pd.Series:
    """Return each road's mean value. Values that are not greater than `above` count as missing."""
    text, where = _with_a_value(labels, label, columns.NO_VALUE), f"{label}, column {labels.column}"
    try:
        numbers = columns.quantities(pa.chunked_array([pa.array(text, pa.string())]), where)
    except GarnerError as error:
        raise NotANumberError(str(error)) from None
    if np.abs(numbers).max() > _LARGEST:
        raise GarnerError(
            f"{where}: {text.iloc[int(np.abs(numbers).argmax())]} is beyond ±{_LARGEST:g}. "
            "If it stands for no data, leave the cell empty. Otherwise use a larger unit."
        )
    if numbers.max() <= above:
        raise GarnerError(f"{label}: the column {labels.column} has no value above {above:g}. Check the column.")
    return pd.Series(numbers, text.index)[numbers > above].groupby(level=0).mean()
