"""Assigns a user's labels to roads: from polygons, from lines, or from a table with road ids or positions."""

import logging
from collections.abc import Collection, Hashable
from dataclasses import dataclass

import geopandas as gpd
import numpy as np
import pandas as pd
import pyarrow as pa
import shapely

from garner_ray.arrays import Array
from garner_ray.errors import GarnerError
from garner_ray.geo.along import sample
from garner_ray.geo.clipping import polygons_on_plane
from garner_ray.geo.line_matching import roads_along
from garner_ray.geo.lines import local_plane, measure, road_lines, street_numbers
from garner_ray.labels.points import in_named_direction
from garner_ray.labels.road_keys import KEYS, has_ids, ids_name_roads, join_to_roads, position_key
from garner_ray.labels.value_column import EVENTS, value_column
from garner_ray.readers import columns
from garner_ray.readers.text_tables import cell_text

log = logging.getLogger(__name__)

CLASSES = (
    "commercial", "construction", "education", "fairground", "industrial", "institutional", "residential", "retail"
)  # fmt: skip
# Land use is usually drawn up to the kerb, so it lies beside a road and not under it.
_REACH_M = 25
_POINTS_PER_ROAD = 5

FUNCTION_COLUMNS = ("function", "roadfunction", "landuse", "label", "class", "category")
SPEED_COLUMNS = (
    "speedkph", "speedkmh", "speedkphmean", "speed", "speedmph", "speedmphmean", "averagespeed", "avgspeed", "meanspeed"
)  # fmt: skip


@dataclass(frozen=True)
class Labels:
    """A user's labels, after they have been assigned to a city's roads."""

    values: pd.Series
    """The labels as text, indexed by road row. A road may have several."""
    column: str
    """The plain spelling of the name of the user's column."""
    unmatched: int
    """The number of rows of the user's table that match no road of the city."""
    shares: Array | None = None
    """For each of the `values`, its road's share of the row. The shares of one row add up to 1."""
    lon_lat: tuple[Array, Array] | None = None
    """Where each row of a table of points or of events lies."""
    is_road_column: bool = False
    """Whether the labels are a column of the city's own roads."""
    entries: pd.Series | None = None
    """The row or the shape of the user's that each label came from, indexed by road row."""


def label_by_polygons(lines: Array, polygons: Array, values: Array, column: str) -> Labels:
    """Label roads by polygons. Five points along a road each take the nearest polygon, and three must agree."""
    plane = local_plane(lines)
    parts, owners = polygons_on_plane(polygons, lines, plane, _REACH_M)
    # In one orientation, so that both directions of a street are sampled at the same points.
    lines = shapely.transform(shapely.normalize(lines), plane, interleaved=False)
    samples = sample(lines, at_least=_POINTS_PER_ROAD)
    point, part = shapely.STRtree(parts).query_nearest(samples.points, max_distance=_REACH_M)
    polygon = owners[part]
    # Where polygons overlap, the smallest is the most specific.
    votes = pd.DataFrame({"point": point, "area": shapely.area(polygons)[polygon], "value": values[polygon]})
    votes = votes.assign(polygon=polygon, row=samples.line[point])
    votes = votes.sort_values(["area", "value"]).drop_duplicates("point")
    counts = votes.groupby(["row", "value"])["polygon"].agg(["size", "first"])
    chosen = counts[counts["size"] > _POINTS_PER_ROAD / 2].reset_index().set_index("row")
    return Labels(chosen["value"], column, 0, entries=chosen["first"])


def attributes(frame: gpd.GeoDataFrame) -> dict[str, Hashable]:
    """Return the frame's column names other than its geometry, keyed by their plain spelling."""
    return {columns.plain_name(name): name for name in frame if name != frame.geometry.name}


def labelling_shape(frame: gpd.GeoDataFrame) -> str | None:
    """Return the geometry type to match roads by, or None for points and for lines that carry road ids."""
    shapes = ["Polygon"] if has_ids(attributes(frame)) else ["Polygon", "LineString"]
    return next((shape for shape in shapes if frame.geom_type.str.endswith(shape, na=False).any()), None)


def _text_table(frame: gpd.GeoDataFrame, names: dict[str, Hashable]) -> pa.Table:
    cells = {plain: frame[name].astype(object).where(frame[name].notna(), None) for plain, name in names.items()}
    return pa.table({plain: pa.array(map(cell_text, column), pa.string()) for plain, column in cells.items()})


def from_shapes(frame: gpd.GeoDataFrame, label: str, roads: pa.Table, spellings: Collection[str]) -> Labels | None:
    """Return the labels of polygons or lines. Return None for points, and for lines with ids of this city's roads."""
    names = attributes(frame)
    shape = labelling_shape(frame)
    if shape is None and frame.geom_type.str.endswith("LineString", na=False).any():
        if ids_name_roads(_text_table(frame, {name: names[name] for name in KEYS & set(names)}), roads, label):
            return None
        log.info(f"No id in {label} names a road of this city, so its lines are matched by position")
        shape = "LineString"
    if shape is None:
        return None
    spellings = [name for name in spellings if name != EVENTS]
    if not spellings:
        raise GarnerError(f"{label} holds {shape}s, and events are points. Name its column of counts with --column.")
    column = value_column(list(names), spellings, label)
    has_shape = frame.geom_type.str.endswith(shape, na=False)
    values = frame[names[column]][has_shape].dropna().astype(object).map(cell_text).dropna()
    shapes = np.array(frame.geometry[values.index].values)
    lines = road_lines(roads)
    if shape == "Polygon":
        return label_by_polygons(lines, shapes, values.to_numpy(), column)
    pairs = roads_along(lines, shapes)
    others = {plain: name for plain, name in names.items() if plain != column}
    if others:
        pairs = in_named_direction(pairs, _text_table(frame.loc[values.index], others), roads, label)
    # A road has a pair for each of its sampled points, so a line's count is shared among roads by those.
    shares = 1 / pairs.groupby("entry")["row"].transform("size").to_numpy()
    unmatched = len(values) - pairs["entry"].nunique()
    entries = pairs["entry"].set_axis(pairs["row"])
    return Labels(values.take(pairs["entry"]).set_axis(pairs["row"]), column, unmatched, shares, entries=entries)


def _shares(pairs: pd.DataFrame, roads: pa.Table) -> Array:
    """Share each table row equally among its streets, and a street's part equally between its directions."""
    pairs = pairs.assign(street=street_numbers(road_lines(roads))[pairs["row"]])
    streets = pairs.groupby("entry")["street"].transform("nunique")
    return np.asarray(1 / (streets * pairs.groupby(["entry", "street"])["row"].transform("size")), dtype=float)


def from_table(table: pa.Table, label: str, roads: pa.Table, spellings: Collection[str]) -> Labels:
    """Return the labels of a table of text. Each row of a table of events has the value 1."""
    column = value_column(table.column_names, spellings, label)
    are_events = column == EVENTS
    cells = pa.repeat("1", len(table)) if are_events else table[column]
    if not are_events and cells.null_count == len(table):
        raise GarnerError(f"{label}: the column {column} is empty. Export it again with its values.")
    # A column of values does not also choose the road, though it may hold headings or street names.
    keys = table if are_events or column in KEYS else table.drop_columns(column)
    pairs, is_position = join_to_roads(keys, roads, label, are_events=are_events)
    values = cells.take(pairs["entry"].to_numpy(np.int64)).to_pandas().set_axis(pairs["row"])
    lon_lat = None
    if is_position:
        lon, lat = (columns.degrees(table[name]) for name in position_key(table.column_names))
        lon_lat = lon, lat
    elif are_events:
        _, lon, lat = measure(road_lines(roads))
        lon_lat = lon[pairs["row"]], lat[pairs["row"]]
    has_value = values.notna().to_numpy()
    return Labels(
        values=values.dropna(),
        column=column,
        unmatched=len(table) - pairs["entry"].nunique(),
        shares=_shares(pairs, roads)[has_value],
        lon_lat=lon_lat,
        entries=pairs["entry"].set_axis(pairs["row"])[has_value],
    )


def not_empty(labels: Labels, label: str) -> Labels:
    """Return the labels, or raise an error if no road has one. `label` names their source in the message."""
    if not len(labels.values):
        raise GarnerError(
            f"Nothing in {label} fits a road of this city. Check that its ids are those of `garner export --table "
            "roads`, or that its positions are longitude and latitude in the same place."
        )
    return labels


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
    return not_empty(Labels(values, column, int((rows < 0).sum())), "the labels")
