"""Joins and cuts ways, which are tagged sequences of nodes, into roads that run from junction to junction."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import shapely

from garner_ray.arrays import Array
from garner_ray.errors import GarnerError
from garner_ray.geo.lines import EARTH
from garner_ray.graphs.matrices import connected_components
from garner_ray.stages.roads import Network
from garner_ray.stages.roads.lines import MARGIN_DEGREES, TAGS, DirectedLines, outside_error
from garner_ray.stages.roads.tag_columns import tag_columns

_NOT_A_ROAD = "abandoned|bus_guideway|construction|no|planned|platform|proposed|raceway|razed|rest_area|services"
_ALWAYS_EXCLUDED = {"area": "yes", "access": "private"}
# A way is left out when a tag contains one of these words. They select what OSMnx's network types do.
_EXCLUDED_TAGS: dict[Network, dict[str, str]] = {
    "drive": {
        "highway": f"{_NOT_A_ROAD}|bridleway|corridor|cycleway|elevator|escalator|footway|path|pedestrian"
        "|service|steps|track",
        "motor_vehicle": "no",
        "motorcar": "no",
        "service": "alley|driveway|emergency_access|parking|private",
    },
    "walk": {
        "highway": f"{_NOT_A_ROAD}|cycleway|motor",
        "foot": "no",
        "service": "private",
        **dict.fromkeys(("sidewalk", "sidewalk:both", "sidewalk:left", "sidewalk:right"), "separate"),
    },
    "bike": {
        "highway": f"{_NOT_A_ROAD}|corridor|elevator|escalator|footway|motor|steps",
        "bicycle": "no",
        "service": "private",
    },
    "all": {"highway": _NOT_A_ROAD, "service": "private"},
}
_FOR_CARS = "motorway|trunk|primary|secondary|tertiary|unclassified|residential|living_street|busway|road"
_DRIVEN = rf"(?i)(^|;)\s*({_FOR_CARS})(_link)?\s*($|;)"
_RULES = {network: list((rules | _ALWAYS_EXCLUDED).items()) for network, rules in _EXCLUDED_TAGS.items()}


@cache
def _contains(words: str, value: str) -> bool:
    return re.search(words, value) is not None


def is_in_network(tag: Callable[[str], str | None], network: Network) -> bool:
    """Whether a way belongs to the network. `tag` looks up one of the way's tags."""
    for key, words in _RULES[network]:
        value = tag(key)
        if value and _contains(words, value):
            return False
    return True


def is_for_driving(highway: str) -> bool:
    """Whether a class is known to carry cars. `is_in_network` also admits unknown classes, such as `trail`."""
    return _contains(_DRIVEN, highway)


def travel_direction(oneway: str | None, junction: str | None) -> int:
    """Return a way's direction of travel from its tags: 1 along the line only, -1 against it only, 0 both ways."""
    value = (oneway or "").strip().lower()
    if value in ("-1", "reverse"):
        return -1
    if value in ("yes", "y", "true", "1"):
        return 1
    return int(junction == "roundabout" and value not in ("no", "false", "0"))


def _is_through_node(starts: Array, ends: Array, is_oneway: Array, node_count: int) -> Array:
    """Return whether each node is a through node, not a junction. Traffic can only pass straight through when:

    1. it has exactly two neighbours, and
    2. one one-way segment enters and one leaves, or it joins two two-way segments.
    """
    pairs = np.unique(np.minimum(starts, ends) * node_count + np.maximum(starts, ends))
    neighbours = np.bincount(np.concatenate(np.divmod(pairs, node_count)), minlength=node_count)
    leaving = np.bincount(starts, minlength=node_count)
    entering = np.bincount(ends, minlength=node_count)
    oneway = np.bincount(np.concatenate([starts[is_oneway], ends[is_oneway]]), minlength=node_count)
    passes = (leaving == entering) & ((leaving == 1) | ((leaving == 2) & (oneway == 0)))
    return np.asarray((neighbours == 2) & passes)


def _cut_isolated_rings(through: Array, starts: Array, ends: Array) -> None:
    """Mark the lowest node of each isolated ring as a junction, by clearing it in `through`."""
    components = connected_components(len(through), starts, ends)
    has_junction = np.bincount(components, weights=~through) > 0
    lowest_nodes = np.unique(components, return_index=True)[1]
    through[lowest_nodes[~has_junction]] = False


def chain_segments(start_ids: Array, end_ids: Array, is_oneway: Array) -> tuple[Array, Array]:
    """Chain directed segments into roads. Return their indices in travel order, and the road number of each."""
    node_ids, numbers = np.unique(np.concatenate([start_ids, end_ids]), return_inverse=True)
    starts, ends = np.split(numbers, 2)
    through = _is_through_node(starts, ends, is_oneway, len(node_ids))
    _cut_isolated_rings(through, starts, ends)

    # One or two segments enter a through node. A leaving segment continues the one from which it is no U-turn.
    by_end = np.argsort(ends, kind="stable")
    continuing = np.flatnonzero(through[starts])
    place = np.searchsorted(ends[by_end], starts[continuing])
    place += starts[by_end[place]] == ends[continuing]
    head = np.arange(len(starts))
    head[continuing] = by_end[place]

    # Pointer jumping: each round doubles how far back a segment looks.
    distance = through[starts].astype(np.int64)
    while (further := distance[head]).any():
        distance += further
        head = head[head]
    order = np.lexsort((distance, head))
    return order, np.cumsum(distance[order] == 0) - 1


@dataclass
class Ways:
    """A map's ways, which are tagged sequences of nodes, as flat arrays."""

    osm_ids: pa.ListArray
    tags: list[tuple[str | None, ...]]
    """Each way's tag values, in the order of `TAGS`."""
    directions: Array
    node_way: Array
    """The way that each node belongs to. This array and those below have an entry for each node of each way."""
    node_ids: Array
    lon: Array
    lat: Array
    further_keys: Sequence[str] = ()
    """The OSM keys that the user wants as columns of the roads."""
    further_tags: Sequence[Mapping[str, str]] = ()
    """Each way's tags that those columns are made from."""
    of_unknown_class: int = 0
    """How many ways were left out because their class is not known to carry cars."""


def _merge_ways(ways: Ways, road_numbers: Array, way_numbers: Array) -> pa.Table:
    """Return each road's tags and OSM way ids, merged from the ways that it is made of."""
    roads, members = np.divmod(np.unique(road_numbers * len(ways.tags) + way_numbers), len(ways.tags))
    every_road = np.arange(roads[-1] + 2)
    offsets = np.searchsorted(roads, every_road)
    rows = [ways.tags[way] for way in members[offsets[:-1]].tolist()]
    for road in np.flatnonzero(np.diff(offsets) > 1).tolist():
        distinct = {ways.tags[way] for way in members[offsets[road] : offsets[road + 1]].tolist()}
        if len(distinct) > 1:
            by_tag = zip(*distinct, strict=True)
            rows[road] = tuple(";".join(sorted(filter(None, set(values)))) or None for values in by_tag)
    columns = {tag: pa.array(values, pa.string()) for tag, values in zip(TAGS, zip(*rows, strict=True), strict=True)}
    lists = ways.osm_ids.take(members)
    owners = roads[pc.list_parent_indices(lists).to_numpy()]
    ids = lists.flatten().to_numpy()
    order = np.lexsort((ids, owners))
    order = order[(np.diff(owners[order], prepend=-1) != 0) | (np.diff(ids[order], prepend=0) != 0)]
    id_offsets = np.searchsorted(owners[order], every_road).astype(np.int32)
    columns["osm_way_ids"] = pa.ListArray.from_arrays(id_offsets, ids[order])
    columns["oneway"] = pa.array(ways.directions[members[offsets[:-1]]] != 0)
    return pa.table(columns)


def _near(ways: Ways, area: shapely.Geometry) -> Array:
    """Return, for each node of each way, whether its way has any node in or around the area."""
    west, south, east, north = shapely.bounds(area) + MARGIN_DEGREES * np.array([-1, -1, 1, 1])
    is_near = (ways.lon >= west) & (ways.lon <= east) & (ways.lat >= south) & (ways.lat <= north)
    return np.isin(ways.node_way, ways.node_way[is_near])


def join_ways(ways: Ways, *, label: str, network: Network, area: shapely.Geometry | None) -> DirectedLines:
    """Turn the ways in and around `area` into directed roads. A way is cut where the file lacks one of its nodes."""
    # libosmium puts an absent node beyond the pole.
    located = np.abs(ways.lat) <= 90
    first = np.flatnonzero((np.diff(ways.node_way) == 0) & (np.diff(ways.node_ids) != 0))
    first = first[located[first] & located[first + 1]]
    if area is not None and not ways.tags:
        raise outside_error(label, area, network)
    if not len(first):
        reason = "its ways have no node coordinates" if ways.tags else f"no way belongs to the {network} network"
        raise GarnerError(f"{label} holds no roads: {reason}. Use an extract with highways and their nodes.")
    wanted = np.ones(len(located), dtype=bool) if area is None else _near(ways, area)
    first = first[wanted[first]]
    if not len(first):
        raise outside_error(label, area)
    direction = ways.directions[ways.node_way[first]]
    starts = np.concatenate([first[direction >= 0], first[direction <= 0] + 1])
    ends = np.concatenate([first[direction >= 0] + 1, first[direction <= 0]])
    is_oneway = ways.directions[ways.node_way[starts]] != 0
    order, roads = chain_segments(ways.node_ids[starts], ways.node_ids[ends], is_oneway)
    starts = starts[order]
    ends = ends[order]

    heads = np.flatnonzero(np.diff(roads, prepend=-1))
    points = np.insert(ends, heads, starts[heads])
    lines = shapely.linestrings(ways.lon[points], ways.lat[points], indices=np.insert(roads, heads, roads[heads]))
    counts = {"ways_cut_at_absent_nodes": len(np.unique(ways.node_way[wanted & ~located]))}
    counts["ways_of_unknown_class"] = ways.of_unknown_class
    u = ways.node_ids[starts[heads]]
    v = ways.node_ids[ends[np.append(heads[1:], len(ends)) - 1]]
    columns = _merge_ways(ways, roads, ways.node_way[starts])
    notes = list[str]()
    if ways.further_keys:
        # Measure along the way, and in whole millimetres, so that both directions of a street break ties alike.
        first = np.minimum(starts, ends)
        _, _, length_m = EARTH.inv(ways.lon[first], ways.lat[first], ways.lon[first + 1], ways.lat[first + 1])
        further, notes = tag_columns(
            ways.further_keys,
            ways.further_tags,
            road=roads,
            way=ways.node_way[starts],
            against=ends < starts,
            mm=np.round(1000 * length_m),
        )
        columns = pa.table(dict(zip(columns.column_names, columns.columns, strict=True)) | further)
    return DirectedLines(lines, u, v, columns, counts, notes=notes)
