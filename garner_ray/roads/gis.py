"""Reads roads from a GIS line layer, as they are: nothing is filtered or merged."""

import ast
import re
from collections.abc import Iterable
from contextlib import suppress

import geopandas as gpd
import numpy as np
import pandas as pd
import pyarrow as pa
import shapely

from garner_ray.arrays import Array, vector_column
from garner_ray.errors import GarnerError
from garner_ray.roads.networks import travel_direction
from garner_ray.roads.streets import TAGS, DirectedLines

# In OSMnx's files `from` and `to` give the direction, and `u` and `v` are in no order.
_JUNCTION_COLUMNS = (("from", "to"), ("u", "v"), ("source", "target"), ("from_node", "to_node"))
_LONGEST_LIST_TEXT = 10_000
_OTHER_NAMES = {
    "highway": ("fclass", "class"),
    "maxspeed": ("maxspeed_kph",),
    "osmid": ("osm_id", "osm_way_ids", "way_id"),
}


def _as_text(value: object) -> str | None:
    if isinstance(value, str) and value.startswith(("['", '["', '[ "')) and len(value) < _LONGEST_LIST_TEXT:
        with suppress(ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
            value = ast.literal_eval(value.replace("\xa0", " "))
    if isinstance(value, list | tuple | np.ndarray):
        return ";".join(sorted(set(filter(None, map(_as_text, value))))) or None
    if value is None or pd.isna(value):
        return None
    if isinstance(value, float) and value.is_integer():
        return str(int(value))
    return str(value).strip() or None


def _text_column(frame: pd.DataFrame, name: str) -> Array:
    found = next((column for column in (name, *_OTHER_NAMES.get(name, ())) if column in frame), None)
    if found is None:
        return np.full(len(frame), None, dtype=object)
    return np.array([_as_text(value) for value in frame[found].tolist()], dtype=object)


def _junction_ids(frame: pd.DataFrame) -> tuple[Array, Array] | None:
    for start, end in _JUNCTION_COLUMNS:
        if start in frame and end in frame:
            ids = np.concatenate([_text_column(frame, start), _text_column(frame, end)])
            if all(ids):
                if all(re.fullmatch(r"0|-?[1-9][0-9]{0,17}", value) for value in ids):
                    ids = ids.astype(np.int64)
                return ids[: len(frame)], ids[len(frame) :]
    return None


def _directions(frame: pd.DataFrame) -> Array:
    oneway = _text_column(frame, "oneway")
    # `F` and `T` mean forwards and backwards beside `B` for both, as in Geofabrik's files; else false and true.
    if set(oneway) <= {"T", "F", None} and "fclass" not in frame:
        oneway = np.where(oneway == "T", "yes", "no")
    pairs = zip(oneway, _text_column(frame, "junction"), strict=True)
    return np.array([travel_direction(*pair) for pair in pairs])


def _lacks_its_reverse(lines: Array) -> Array:
    """A file with a row for each direction already holds both roads of a two-way street."""
    forwards, backwards = shapely.to_wkb(lines), shapely.to_wkb(shapely.reverse(lines))
    present = set(forwards)
    pairs = zip(forwards, backwards, strict=True)
    return np.array([back == forth or back not in present for forth, back in pairs], dtype=bool)


def _way_ids(texts: Iterable[str | None]) -> pa.Array:
    ids = [sorted(map(int, re.findall(r"\b[0-9]{1,18}\b", text))) if text else None for text in texts]
    return pa.array(ids, pa.list_(pa.int64()))


def read_gis(frame: gpd.GeoDataFrame, *, label: str, both_ways: bool, is_directed: bool = False) -> DirectedLines:
    """`both_ways` ignores one-way rules, which do not bind pedestrians. Each row of a directed file is one road."""
    shapes = shapely.force_2d(np.array(frame.geometry.values))
    frame = pd.DataFrame(frame).rename(columns=lambda name: str(name).strip().lower())
    frame = frame.loc[:, ~frame.columns.duplicated()]
    several = (shapely.get_type_id(shapes) == shapely.GeometryType.MULTILINESTRING) & (
        shapely.get_num_geometries(shapes) > 1
    )
    shapes[several] = shapely.line_merge(shapes[several], directed=True)
    lines, rows = shapely.get_parts(shapes, return_index=True)
    is_line = (shapely.get_type_id(lines) == shapely.GeometryType.LINESTRING) & ~shapely.is_empty(lines)
    lines, rows = lines[is_line], rows[is_line]
    if not len(lines):
        raise GarnerError(f"{label} holds no roads: none of its {len(frame):,} features is a line.")
    counts = {"features_without_a_line": len(frame) - len(np.unique(rows))}
    frame = frame.iloc[rows]

    direction = np.zeros(len(lines), dtype=int) if both_ways else _directions(frame)
    # `garner export` writes such files, and so does the importer of the authors' release.
    is_ours = {"road_id", "u", "v", "length_m"} <= set(frame) and frame["road_id"].is_unique
    is_directed = is_ours or (is_directed and not both_ways)
    forwards = np.flatnonzero((direction >= 0) | is_directed)
    two_way = np.flatnonzero((direction == 0) & (not is_directed))
    against = np.flatnonzero((direction < 0) & (not is_directed))
    backwards = np.concatenate([against, two_way[_lacks_its_reverse(lines[two_way])]])
    order = np.concatenate([forwards, backwards])
    columns = {tag: pa.array(_text_column(frame, tag), pa.string()) for tag in TAGS}
    columns |= {"osm_way_ids": _way_ids(_text_column(frame, "osmid")), "oneway": pa.array(direction != 0)}
    if is_ours and "attributes" in frame:
        columns["attributes"] = vector_column(np.stack(frame["attributes"]))
    roads = DirectedLines(
        lines=np.concatenate([lines[forwards], shapely.reverse(lines[backwards])]),
        u=None,
        v=None,
        columns=pa.table(columns).take(order),
        counts=counts,
        ids=pa.array(_text_column(frame, "road_id"), pa.string()) if is_ours else None,
    )
    # A row's ids say nothing about where its separate parts meet.
    if len(np.unique(rows)) == len(rows) and (ids := _junction_ids(frame)):
        u, v = ids
        roads.u, roads.v = (
            np.concatenate([u[forwards], v[backwards]]),
            np.concatenate([v[forwards], u[backwards]]),
        )
    return roads
