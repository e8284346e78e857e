"""Reads roads from a GIS line layer. No road is filtered out or merged with another."""

import re
from collections import Counter
from collections.abc import Iterable

import geopandas as gpd
import numpy as np
import pandas as pd
import pyarrow as pa
import shapely

from garner_ray.arrays import Array, vector_column
from garner_ray.errors import GarnerError, did_you_mean
from garner_ray.geo.nearby import to_ecef
from garner_ray.stages.roads import RoadSettings, publishers
from garner_ray.stages.roads.field_mapping import FieldMapping, normalise_name, texts, with_normalised_names
from garner_ray.stages.roads.lines import MODEL_COLUMN_PREFIX, TAGS, DirectedLines, end_points, position_keys
from garner_ray.stages.roads.passthrough import passthrough_columns
from garner_ray.stages.roads.repair import repair

# Ids count as junction ids if the lines that share one end within this distance, at all but this share of the ids.
_JUNCTION_M = 30
_STRAY_SHARE = 0.1
# pgRouting marks a closed direction with a negative cost, and osm2po with this cost.
_CLOSED_COST = 1_000_000
_POINT_KEY_BYTES = 8


def split_lines(features: gpd.GeoDataFrame) -> tuple[pd.DataFrame, Array, Array]:
    """Split features into single lines. Return each line's attributes, its geometry and its feature's row number."""
    shapes = shapely.force_2d(np.array(features.geometry.values))
    is_multi = shapely.get_type_id(shapes) == shapely.GeometryType.MULTILINESTRING
    several = is_multi & (shapely.get_num_geometries(shapes) > 1)
    shapes[several] = shapely.line_merge(shapes[several], directed=True)
    lines, rows = shapely.get_parts(shapes, return_index=True)
    is_line = (shapely.get_type_id(lines) == shapely.GeometryType.LINESTRING) & ~shapely.is_empty(lines)
    return with_normalised_names(features).iloc[rows[is_line]], lines[is_line], rows[is_line]


def _numbers(values: Array) -> Array:
    return np.asarray(pd.to_numeric(pd.Series(values), errors="coerce").fillna(0))


def _tags(frame: pd.DataFrame, mapping: FieldMapping) -> dict[str, Array]:
    tags = {tag: mapping.values(frame, tag) for tag in TAGS}
    tags["junction"] = np.where(mapping.values(frame, "roundabout") == "yes", "roundabout", tags["junction"])
    return tags


def _directions(frame: pd.DataFrame, mapping: FieldMapping, junction: Array) -> Array:
    """Return each line's direction of travel: 1 along the line only, -1 against it only, 0 both ways."""
    if "oneway" not in mapping.columns and {"cost", "reverse_cost"} <= set(frame):
        costs = (_numbers(texts(frame[name])) for name in ("cost", "reverse_cost"))
        is_open_along, is_open_against = ((cost >= 0) & (cost < _CLOSED_COST) for cost in costs)
        return np.subtract(is_open_along, is_open_against, dtype=int)
    meanings = mapping.values(frame, "oneway")
    found = [meanings == meaning for meaning in (publishers.FORWARD, publishers.BACKWARD, publishers.BOTH)]
    return np.select(found, [1, -1, 0], (junction == "roundabout") | mapping.is_gmns)


def _speed_tag(text: str | None, *, is_mph: bool) -> str | None:
    if text == "0":  # GIS files write 0 for a limit that is not known.
        return None
    return f"{text} mph" if is_mph and text and text[-1].isdigit() else text


def _speeds(frame: pd.DataFrame, mapping: FieldMapping, unit: str | None, rows: Array, is_against: Array) -> pa.Array:
    """Return each directed road's speed limit, written as OSM's `maxspeed` tag would be."""
    column = mapping.columns.get("maxspeed", "")
    speeds = mapping.values(frame, "maxspeed")[rows]
    other = publishers.BACKWARD_SPEEDS.get(column)
    if other in frame:
        speeds = np.where(is_against, texts(frame[other])[rows], speeds)
    is_mph = unit == "mph" if unit else column.endswith("mph")
    return pa.array([_speed_tag(text, is_mph=is_mph) for text in speeds], pa.string())


def _are_junction_ids(u: Array, v: Array, lines: Array) -> bool:
    """Whether the ids in `u` and `v` each stand for one location. Cross streets' names or house numbers do not."""
    ids = pd.factorize(np.concatenate([u, v]))[0]
    ends = np.tile(np.stack([to_ecef(points) for points in end_points(lines)], axis=1), (2, 1, 1))
    # A line may run either way between its ids, so an id may lie at either end of the first line that has it.
    first_with_id = np.unique(ids, return_index=True)[1][ids]
    gaps_m = np.linalg.norm(ends[first_with_id][:, :, None] - ends[:, None], axis=3)
    is_stray = pd.DataFrame(gaps_m.min(axis=2)).groupby(ids).max().min(axis=1) > _JUNCTION_M
    return bool(is_stray.sum() <= _STRAY_SHARE * (np.bincount(ids) > 1).sum())


def _junction_ids(frame: pd.DataFrame, lines: Array, mapping: FieldMapping, *, are_trusted: bool) -> Array | None:
    """Return the junction ids of each line's ends, `[lines, 2]`, or None if the file has no usable ones."""
    if "from" not in mapping.columns:
        return None
    kind = np.int64 if mapping.junctions_are_numbers else object
    u, v = (texts(frame[mapping.columns[end]]).astype(kind) for end in ("from", "to"))
    if are_trusted or _are_junction_ids(u, v, lines):
        return np.column_stack([u, v])
    names = " and ".join(mapping.columns.pop(end) for end in ("from", "to"))
    mapping.hints.append(f"{names} are not junction ids, since one value lies at several places")
    return None


def _line_keys(lines: Array) -> list[bytes]:
    """Return a key for each line, equal for lines through the same points in the same order, to about a centimetre."""
    points, owners = shapely.get_coordinates(lines, return_index=True)
    keys = position_keys(points)
    is_new = (np.diff(keys, prepend=-1) != 0) | (np.diff(owners, prepend=-1) != 0)
    return [part.tobytes() for part in np.split(keys[is_new], np.flatnonzero(np.diff(owners[is_new])) + 1)]


def _distinct_roads(lines: Array, direction: Array, ids: Array | None) -> tuple[Array, Array]:
    """Return each distinct directed road's line number, and whether the road runs against that line."""
    along = np.flatnonzero(direction >= 0)
    against = np.flatnonzero(direction < 0)
    taken = np.concatenate([along, against, np.flatnonzero(direction == 0)])
    is_against = np.arange(len(taken)) >= len(along)
    roads = pd.DataFrame({"key": _line_keys(np.where(is_against, shapely.reverse(lines[taken]), lines[taken]))})
    if ids is not None:
        roads[["one", "other"]] = np.sort(ids[taken].astype(str), axis=1)
    # A line that goes out and back is its own reverse, and is still two roads.
    roads["is_own_reverse"] = is_against & (roads["key"] == np.array(_line_keys(lines), dtype=object)[taken])
    is_first = ~roads.duplicated().to_numpy()
    return taken[is_first], is_against[is_first]


def _end_levels(frame: pd.DataFrame) -> Array | None:
    """Return the level of each line's two ends, `[lines, 2]`, or None if the file does not give them."""
    for pair in publishers.END_LEVELS:
        if set(pair) <= set(frame):
            return np.column_stack([_numbers(texts(frame[name])) for name in pair]).astype(np.int64)
    return None


def _line_levels(frame: pd.DataFrame, mapping: FieldMapping, tags: dict[str, Array]) -> Array:
    """Return each line's level: that which the file gives, or else 1 on a bridge and -1 in a tunnel."""
    height = (tags["bridge"] == "yes").astype(int) - (tags["tunnel"] == "yes")
    level = _numbers(mapping.values(frame, "level"))
    return np.where(level != 0, level, height)


def _columns_read_as_fields(mapping: FieldMapping, *, has_junction_ids: bool) -> list[str]:
    """Return the file's columns that the roads' built-in ones replace. All others are passed through."""
    used = [column for name, column in mapping.columns.items() if name != "level" and column in (name, "osmid", *TAGS)]
    used += [mapping.columns.get(end, "") for end in ("from", "to")]
    if has_junction_ids:
        used += ["u", "v"]
    return used


def _way_ids(values: Iterable[str | None]) -> pa.Array:
    ids = [sorted(map(int, re.findall(r"\b[0-9]{1,18}\b", text))) if text else None for text in values]
    return pa.array(ids, pa.list_(pa.int64()))


def _model_columns(frame: pd.DataFrame, names: Iterable[str], label: str) -> dict[str, pa.Array]:
    for name in names:
        if normalise_name(name) not in frame:
            raise GarnerError(f"{label} has no column {name!r}. {did_you_mean(normalise_name(name), frame.columns)}")
    return {MODEL_COLUMN_PREFIX + name: pa.array(texts(frame[normalise_name(name)]), pa.string()) for name in names}


def read_gis(
    features: gpd.GeoDataFrame, mapping: FieldMapping, settings: RoadSettings, *, label: str, is_directed: bool | None
) -> DirectedLines:
    """Turn line features into directed roads. `is_directed` is None except for a graph; if true, a row is one road."""
    frame, lines, feature = split_lines(features)
    if not len(lines):
        raise GarnerError(f"{label} holds no roads: none of its {len(features):,} features is a line.")
    counts = Counter(features_without_a_line=len(features) - len(np.unique(feature)))
    if mapping.is_gmns and "dir_flag" in frame:
        lines = np.where(texts(frame["dir_flag"]) == "-1", shapely.reverse(lines), lines)
    tags = _tags(frame, mapping)
    is_walked = settings.network == "walk"
    direction = _directions(frame, mapping, tags["junction"])
    if is_walked:  # One-way rules do not bind walkers.
        direction = np.zeros_like(direction)
    is_as_given = mapping.is_export or bool(is_directed and not is_walked)
    are_trusted = mapping.is_export or is_directed is not None or "from" in dict(settings.fields)
    ids = _junction_ids(frame, lines, mapping, are_trusted=are_trusted)
    end_levels = _end_levels(frame)

    is_kept = np.ones(len(lines), dtype=bool)
    if not is_as_given:
        is_kept = np.array([len(key) > _POINT_KEY_BYTES for key in _line_keys(lines)])
        if ids is not None:  # Even a line without length connects two different junctions.
            is_kept |= ids[:, 0] != ids[:, 1]
    rows = np.flatnonzero(is_kept)
    if not len(rows):
        raise GarnerError(f"{label} holds no roads: none of its lines has any length.")
    counts["lines_without_length"] = len(lines) - len(rows)
    lines = lines[rows]
    if ids is None and end_levels is None and settings.repair and not is_as_given:
        levels = _line_levels(frame, mapping, tags)
        lines, parents, repairs = repair(lines, levels[rows], settings, label)
        rows = rows[parents]
        counts = counts + repairs
    elif settings.snap_m or settings.cut_crossings:
        raise GarnerError(f"{label} says itself where its lines meet. To go by geometry, add --road-field from=,to=")
    taken = np.arange(len(lines))
    is_against = np.zeros(len(lines), dtype=bool)
    if not is_as_given:
        taken, is_against = _distinct_roads(lines, direction[rows], None if ids is None else ids[rows])
        counts["repeated_lines"] = len(lines) - len(np.unique(taken))
    lines = np.where(is_against, shapely.reverse(lines[taken]), lines[taken])
    rows = rows[taken]

    columns = {tag: pa.array(values, pa.string()) for tag, values in tags.items()}
    columns["osm_way_ids"] = _way_ids(mapping.values(frame, "osm_id"))
    columns |= _model_columns(frame, settings.columns, label)
    used = _columns_read_as_fields(mapping, has_junction_ids=ids is not None)
    columns |= passthrough_columns(pd.DataFrame(features).iloc[feature], used, is_export=mapping.is_export)
    if mapping.is_export and "attributes" in frame:
        columns["attributes"] = vector_column(np.stack(frame["attributes"]))
    columns = {name: column.take(rows) for name, column in columns.items()}
    columns["maxspeed"] = _speeds(frame, mapping, settings.speed_unit, rows, is_against)
    is_one_way = direction[rows] != 0
    if mapping.is_gmns:  # Every GMNS row is directed, so a street is one-way if no row runs the other way.
        is_one_way = ~pd.Series(_line_keys(shapely.reverse(lines))).isin(_line_keys(lines)).to_numpy()

    def in_travel_order(pairs: Array | None) -> Array | None:
        return None if pairs is None else np.where(is_against[:, None], pairs[rows, ::-1], pairs[rows])

    ends = in_travel_order(ids)
    return DirectedLines(
        lines=lines,
        u=None if ends is None else ends[:, 0].copy(),
        v=None if ends is None else ends[:, 1].copy(),
        columns=pa.table(columns | {"oneway": pa.array(is_one_way)}),
        counts={"features_without_a_line": 0} | +counts,
        ids=pa.array(texts(frame["road_id"])[rows], pa.string()) if mapping.is_export else None,
        end_levels=in_travel_order(end_levels),
        notes=[*features.attrs.get("notes", ()), *mapping.describe(features.columns)],
    )
