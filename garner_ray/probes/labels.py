"""Assigns a user's labels to roads: from polygons, from lines, or from a table with road ids or positions."""

from collections.abc import Collection, Hashable
from dataclasses import dataclass

import geopandas as gpd
import numpy as np
import pandas as pd
import pyarrow as pa
import shapely

from garner_ray.arrays import Array
from garner_ray.errors import GarnerError
from garner_ray.geo.along import roads_along
from garner_ray.geo.lines import local_plane, road_lines
from garner_ray.probes.road_keys import KEYS, has_ids, join_to_roads
from garner_ray.tables import columns
from garner_ray.tables.read import cell_text

CLASSES = (
    "commercial", "construction", "education", "fairground", "industrial", "institutional", "residential", "retail"
)  # fmt: skip
# Land use is usually drawn up to the kerb, so it lies beside a road and not under it.
_REACH_M = 25
_SAMPLES = np.linspace(0.1, 0.9, 5)

FUNCTION_COLUMNS = ("function", "roadfunction", "landuse", "label", "class", "category")
SPEED_COLUMNS = (
    "speedkph", "speedkmh", "speedkphmean", "speed", "speedmph", "speedmphmean", "averagespeed", "avgspeed", "meanspeed"
)  # fmt: skip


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


def value_column(names: list[str], spellings: Collection[str], label: str) -> str:
    others = [name for name in names if name not in KEYS]
    if found := columns.find(names, spellings) or (len(others) == 1 and others[0]):
        return found
    raise GarnerError(
        f"{label} needs a column of values named {next(iter(spellings))!r}, and has {', '.join(others) or 'none'}. "
        "Rename the right one, or name it to `predict` with --column."
    )


def attributes(frame: gpd.GeoDataFrame) -> dict[str, Hashable]:
    """Return the frame's column names other than its geometry, keyed by their plain spelling."""
    return {columns.plain_name(name): name for name in frame if name != frame.geometry.name}


def labelling_shape(frame: gpd.GeoDataFrame) -> str | None:
    """Return the geometry type to match roads by, or None for points and for lines that carry road ids."""
    shapes = ["Polygon"] if has_ids(attributes(frame)) else ["Polygon", "LineString"]
    return next((shape for shape in shapes if frame.geom_type.str.endswith(shape, na=False).any()), None)


def from_shapes(frame: gpd.GeoDataFrame, label: str, roads: pa.Table, spellings: Collection[str]) -> Labels | None:
    if (shape := labelling_shape(frame)) is None:
        return None
    column = value_column(list(names := attributes(frame)), spellings, label)
    values = frame[names[column]][frame.geom_type.str.endswith(shape, na=False)].dropna().astype(object).map(cell_text)
    shapes, lines = np.array(frame.geometry[(values := values.dropna()).index].values), road_lines(roads)
    if shape == "Polygon":
        return Labels(label_by_polygons(lines, shapes, values.to_numpy()), column, 0)
    pairs = roads_along(lines, shapes)
    return Labels(values.take(pairs["entry"]).set_axis(pairs["row"]), column, len(values) - pairs["entry"].nunique())


def from_table(table: pa.Table, label: str, roads: pa.Table, spellings: Collection[str]) -> Labels:
    column, pairs = value_column(table.column_names, spellings, label), join_to_roads(table, roads, label)
    if table[column].null_count == len(table):
        raise GarnerError(f"{label}: the column {column} is empty. Export it again with its values.")
    values = table[column].take(pairs["entry"].to_numpy(np.int64)).to_pandas().set_axis(pairs["row"]).dropna()
    return Labels(values, column, len(table) - pairs["entry"].nunique())


def not_empty(labels: Labels, label: str) -> Labels:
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
