"""Matches the points of a label table to roads, by their position and any street and direction that they name."""

import logging
from functools import cache

import numpy as np
import pandas as pd
import pyarrow as pa
import shapely

from garner_ray.arrays import Array
from garner_ray.errors import GarnerError
from garner_ray.geo.lines import local_plane, road_lines
from garner_ray.graphs.streets import degrees_between
from garner_ray.labels.directions import Directions, read_directions
from garner_ray.labels.street_names import STREET_COLUMN, parse_name, similarity

log = logging.getLogger(__name__)

REACH_M = 30
NAMED_REACH_M = 100
# The two carriageways of a divided road lie at most this far apart.
_CARRIAGEWAYS_M = 50
# Roads whose distances differ by less are equally near: six decimals of a degree are no more exact.
_TIE_M = 0.2
# Directions are nominal: a northbound road may run north-east, or in places almost east.
_MAX_DEGREES = 70
_MAX_DEGREES_IF_NAMED = 85
# A road at right angles to a row's direction counts as this much farther away than one that runs that way.
_RIGHT_ANGLE_M = 50
_BATCH_POINTS = 20_000


def _bearings_at(lines: Array, points: Array) -> Array:
    """Return the bearing in degrees of each projected line, over the 20 m that lie nearest to its point."""
    at_m = shapely.line_locate_point(lines, points)
    behind, ahead = (
        shapely.get_coordinates(shapely.line_interpolate_point(lines, (at_m + step_m).clip(0))) for step_m in (-10, 10)
    )
    return np.asarray(np.degrees(np.arctan2(*(ahead - behind).T)))


def _only(points: Array, is_kept: Array) -> Array:
    """Return the points with None for those that are not kept, which the spatial index skips."""
    return np.where(is_kept, points, np.array(None))


def _near_least(pairs: pd.DataFrame, column: str, tolerance: float) -> pd.DataFrame:
    """Keep the pairs whose `column` is within `tolerance` of the least among those of the same point."""
    return pairs[pairs[column] <= pairs.groupby("entry")[column].transform("min") + tolerance]


class _Streets:
    """A city's roads in metres, with their names. Its methods return pairs of a point (`entry`) and a road (`row`)."""

    def __init__(self, roads: pa.Table) -> None:
        lines = road_lines(roads)
        self.plane = local_plane(lines)
        self.lines = shapely.transform(lines, self.plane, interleaved=False)
        self.tree = shapely.STRtree(self.lines)
        self.name_codes, names = pd.factorize(roads["name"].to_pandas())
        # Merged ways have all their names. The last item is for the code -1, of roads without a name.
        self.names = [[parse_name(part) for part in name.split(";")] for name in names] + [[]]
        self.cores = {name.core for parts in self.names for name in parts} - {""}

    def _measured(self, points: Array, pairs: pd.DataFrame) -> pd.DataFrame:
        return pairs.assign(distance_m=shapely.distance(points[pairs["entry"]], self.lines[pairs["row"]]))

    def _within(self, points: Array, reach_m: float | Array) -> pd.DataFrame:
        return pd.DataFrame(self.tree.query(points, "dwithin", reach_m).T, columns=["entry", "row"])

    def named(self, points: Array, texts: Array) -> pd.DataFrame:
        """Pair each point with the roads in reach whose name best fits its text."""
        pairs = self._within(_only(points, texts != ""), NAMED_REACH_M)
        parsed = cache(parse_name)
        asked = pd.MultiIndex.from_arrays([texts[pairs["entry"]], self.name_codes[pairs["row"]]])
        codes, distinct = asked.factorize() if len(pairs) else (np.empty(0, int), [])
        fits = [max((similarity(parsed(text), one) for one in self.names[code]), default=0) for text, code in distinct]
        pairs = pairs.assign(misfit=-np.array(fits, dtype=float)[codes]).query("misfit < 0")
        return self._measured(points, _near_least(pairs, "misfit", 0).drop(columns="misfit"))

    def near(self, points: Array, is_directed: Array) -> pd.DataFrame:
        """Pair each point with the nearest roads. A directed one gets all in reach, and the opposite carriageway."""
        (entry, row), nearest_m = self.tree.query_nearest(points, REACH_M, return_distance=True, all_matches=False)
        reach_m = nearest_m + np.where(is_directed[entry], _CARRIAGEWAYS_M, _TIE_M)
        pairs = self._within(points[entry], reach_m)
        names = self.name_codes[pairs["row"]]
        nearest_names = self.name_codes[row[pairs["entry"]]]
        pairs = self._measured(points, pairs.assign(entry=entry[pairs["entry"]]))
        return pairs[(pairs["distance_m"] <= REACH_M) | ((names == nearest_names) & (names >= 0))]

    def running(self, pairs: pd.DataFrame, points: Array, bearings: Array) -> pd.DataFrame:
        """Keep the pairs whose road runs the way that its point names, and add to their distance for any angle."""
        pairs = _near_least(pairs[~np.isnan(bearings[pairs["entry"]])], "distance_m", _CARRIAGEWAYS_M)
        entry = pairs["entry"].to_numpy()
        angle = degrees_between(_bearings_at(self.lines[pairs["row"]], points[entry]), bearings[entry])
        pairs = pairs.assign(distance_m=pairs["distance_m"] + _RIGHT_ANGLE_M * (1 - np.cos(np.radians(angle))))
        return pairs[angle <= np.where(pairs["by_street"], _MAX_DEGREES_IF_NAMED, _MAX_DEGREES)]


def _street_texts(table: pa.Table, cores: set[str]) -> tuple[str, Array, Array]:
    """Return the column that most often names a street of the city, its cells, and which of them do."""
    found = []
    for name in filter(STREET_COLUMN.fullmatch, table.column_names):
        cells = table[name].to_pandas().fillna("")
        codes, distinct = pd.factorize(cells)
        is_known = np.array([parse_name(text).core in cores for text in distinct], dtype=bool)
        found.append((name, cells.to_numpy(object), is_known[codes]))
    nothing = "", np.full(len(table), "", dtype=object), np.zeros(len(table), dtype=bool)
    return max(found, key=lambda one: one[2].sum(), default=nothing)


def _match(
    streets: _Streets, points: Array, texts: Array, is_known: Array, bearings: Array, *, are_events: bool
) -> pd.DataFrame:
    """Return each point's roads, and whether they were found `by_street` and `by_direction`."""
    named = streets.named(points, texts)
    is_directed = ~np.isnan(bearings)
    near = streets.near(_only(points, ~np.isin(np.arange(len(points)), named["entry"])), is_directed)
    if not are_events:  # A value of one of the city's streets is not that of another. An event happened all the same.
        near = near[~is_known[near["entry"]] | (streets.name_codes[near["row"]] < 0)]
    pairs = pd.concat([named.assign(by_street=True), near.assign(by_street=False)], ignore_index=True)
    directed = streets.running(pairs, points, bearings)
    others = pairs[~pairs["entry"].isin(directed["entry"]) & (are_events | ~is_directed[pairs["entry"]])]
    pairs = pd.concat([directed.assign(by_direction=True), others.assign(by_direction=False)])
    return _near_least(pairs, "distance_m", _TIE_M)


def _without_unreadable(points: Array, directions: Directions, label: str) -> Array:
    """Return the points, with None for a row whose direction cannot be read. Raise an error if that is common."""
    unreadable = directions.unreadable
    if not len(unreadable):
        return points
    problem = f"{label}: {unreadable.iloc[0]!r} in the column {directions.column} is not a compass direction"
    if len(unreadable) > (~np.isnan(directions.bearings)).sum():
        raise GarnerError(
            f"{problem}. Write directions such as N, eastbound, both or a bearing in degrees. "
            "Or remove that column, so that each row labels both directions of its street."
        )
    log.warning(f"{problem}. {len(unreadable):,} such rows are left out.")
    return _only(points, ~np.isin(np.arange(len(points)), unreadable.index))


def _log_matches(pairs: pd.DataFrame, texts: Array, street_column: str, directions: Directions, label: str) -> None:
    found = pairs.drop_duplicates("entry")
    by_street = found["by_street"]
    by_direction = found["by_direction"]
    street = f"street ({street_column})"
    direction = f"direction ({directions.column})"
    counts = {
        f"position, {street} and {direction}": (by_street & by_direction).sum(),
        f"position and {street}": (by_street & ~by_direction).sum(),
        f"position and {direction}": (~by_street & by_direction).sum(),
        "position alone": (~by_street & ~by_direction).sum(),
    }
    ways = "".join(f"{count:,} by {how}; " for how, count in counts.items() if count)
    log.info(f"Rows of {label} that found a road: {ways}{len(texts) - len(found):,} found none")
    unknown = [text for text in texts[found["entry"][~by_street]] if text]
    if len(unknown):
        log.warning(
            f"{len(unknown):,} rows of {label} have a {street_column}, such as {unknown[0]!r}, that no road within "
            f"{NAMED_REACH_M} m has. They are matched without it."
        )


def match_points(
    table: pa.Table, lon: Array, lat: Array, roads: pa.Table, label: str, *, are_events: bool = False
) -> pd.DataFrame:
    """Return the pairs of a table row (`entry`) and a road (`row`).

    1. A row that names a street takes the roads of that name within `NAMED_REACH_M`. Others take any within `REACH_M`.
    2. A row that names a direction keeps those that run that way.
    3. The nearest of these is its road. Several may be equally near, as the two directions of a street are.

    A value is left out if its street or its direction fits no road there. An event then takes the nearest road.
    """
    streets = _Streets(roads)
    directions = read_directions(table)
    street_column, texts, is_known = _street_texts(table, streets.cores)
    xy = np.column_stack(streets.plane(lon, lat))
    points = _only(shapely.points(np.nan_to_num(xy)), np.isfinite(xy).all(axis=1) & (np.abs(lon) <= 360))
    if not are_events:
        points = _without_unreadable(points, directions, label)
    parts = []
    for start in range(0, len(points), _BATCH_POINTS):
        batch = (values[start : start + _BATCH_POINTS] for values in (points, texts, is_known, directions.bearings))
        found = _match(streets, *batch, are_events=are_events)
        parts.append(found.assign(entry=found["entry"] + start))
    pairs = pd.concat(parts, ignore_index=True)
    _log_matches(pairs, texts, street_column, directions, label)
    return pairs


def in_named_direction(pairs: pd.DataFrame, table: pa.Table, roads: pa.Table, label: str) -> pd.DataFrame:
    """Of the roads that a way id or a line gave to each row, keep those that run in any direction that it names."""
    directions = read_directions(table)
    unreadable = directions.unreadable
    if len(unreadable):
        log.warning(
            f"{label}: {unreadable.iloc[0]!r} in the column {directions.column} is not a compass direction. "
            f"{len(unreadable):,} such rows label both directions."
        )
    if np.isnan(directions.bearings).all() or pairs.empty:
        return pairs
    lines = road_lines(roads)[pairs["row"]]
    lines = shapely.transform(lines, local_plane(lines), interleaved=False)
    bearings = _bearings_at(lines, shapely.line_interpolate_point(lines, 0.5, normalized=True))
    log.info(f"Rows of {label} label only the direction that the column {directions.column} names")
    return pairs[~(degrees_between(bearings, directions.bearings[pairs["entry"]]) > _MAX_DEGREES_IF_NAMED)]
