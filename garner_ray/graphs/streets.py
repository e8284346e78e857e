"""Measures how roads continue into each other: turns, straight streets, junctions and dead ends."""

import numpy as np
import shapely
from scipy import sparse

from garner_ray.arrays import Array
from garner_ray.geo.lines import EARTH
from garner_ray.graphs.matrices import connected_components, row_means

STRAIGHT_DEGREES = 25
_MAX_DEAD_END_DEPTH = 32

_BEND_DEGREES = 35
_U_TURN_DEGREES = 178
_TURN_WEIGHT = 0.02
_U_TURN_WEIGHT = 0.3
_SELF_WEIGHT = 0.5


def degrees_between(bearings: Array, others: Array) -> Array:
    """Return the angle between each pair of compass bearings, from 0 to 180 degrees."""
    return np.asarray(np.abs((bearings - others + 180) % 360 - 180))


def bends(lines: Array) -> Array:
    """Return `[lines, 3]` degrees: each line's bearing at its start and at its end, and its total turning."""
    points, owners = shapely.get_coordinates(lines, return_index=True)
    bearing, _, step_m = EARTH.inv(*points[:-1].T, *points[1:].T)
    is_step = (np.diff(owners) == 0) & (step_m > 0)
    bearing = bearing[is_step]
    owners = owners[1:][is_step]
    found = np.zeros((len(lines), 3))
    present, first, counts = np.unique(owners, return_index=True, return_counts=True)
    found[present, 0] = bearing[first]
    found[present, 1] = bearing[first + counts - 1]
    turned = degrees_between(bearing[1:], bearing[:-1]) * (np.diff(owners) == 0)
    found[:, 2] = np.bincount(owners[1:], turned, len(lines))
    return found


def straight_streets(count: int, before: Array, after: Array, turn: Array) -> Array:
    """Return a street id for each road. Linked roads share one if each is the other's straightest continuation."""
    # Link i leads from road `before[i]` to road `after[i]`, turning by `turn[i]` degrees. Ties go to the first.
    order = np.argsort(turn, kind="stable")
    order = order[turn[order] < STRAIGHT_DEGREES]
    best_out, best_in = (order[np.unique(ends[order], return_index=True)[1]] for ends in (before, after))
    best = np.intersect1d(best_out, best_in)
    return connected_components(count, before[best], after[best])


def junction_shapes(start: Array, end: Array) -> tuple[Array, Array]:
    """Return each junction's degree, and whether it is on a dead-end branch, given the roads' junction indices."""
    count = max(start.max(), end.max()) + 1
    is_link = start != end  # A loop joins no two junctions.
    start = start[is_link]
    end = end[is_link]
    joined = sparse.csr_array((np.ones(len(start)), (start, end)), shape=(count, count))
    joined = ((joined + joined.T) > 0).astype(np.int32)
    is_dead = np.zeros(count, dtype=bool)
    for _ in range(_MAX_DEAD_END_DEPTH):
        is_dead = joined @ (~is_dead).astype(np.int32) <= 1
    return np.diff(joined.indptr), is_dead


def headings(lines: Array) -> Array:
    """Return `[roads, 2]` compass bearings in degrees, at each road's start and at its end."""
    points = [shapely.get_coordinates(shapely.get_point(lines, place)) for place in (0, 1, -2, -1)]
    return np.column_stack([EARTH.inv(*start.T, *end.T)[0] for start, end in (points[:2], points[2:])])


def along_streets(topology: sparse.csr_array, road_headings: Array) -> sparse.csr_array:
    """Return a matrix that averages each road with its linked roads, weighting straight continuations most."""
    links = topology.tocoo()
    turn = degrees_between(road_headings[links.row, 0], road_headings[links.col, 1])
    by_angle = _TURN_WEIGHT + np.exp(-((turn / _BEND_DEGREES) ** 2))
    weights = np.select([links.row == links.col, turn > _U_TURN_DEGREES], [_SELF_WEIGHT, _U_TURN_WEIGHT], by_angle)
    one_way = sparse.csr_array((weights, (links.row, links.col)), shape=topology.shape)
    return row_means((one_way + one_way.T).tocsr())
