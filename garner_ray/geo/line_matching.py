"""Matches lines to roads, for every command. The method follows from what the lines are, and is chosen only here.

| The lines | Function | Method |
|---|---|---|
| Another map of the streets, as with labels | `roads_along` | Nearest parallel line |
| Another version of the same map | `shares_along` | Nearest parallel line |
| Routes that are drawn on the roads | `metres_travelled` | Nearest parallel line |
| Routes that stray from the roads, as GPS traces do | `metres_travelled` | Hidden Markov model |
"""

import logging
import math

import numpy as np
import pandas as pd
import shapely
from pyproj import Proj

from garner_ray.arrays import Array
from garner_ray.geo import traces
from garner_ray.geo.along import Samples, Tolerance, nearest_parallel, sample
from garner_ray.geo.clipping import simple_parts
from garner_ray.geo.lines import local_plane, straight_segments
from garner_ray.geo.network import RoadNetwork

log = logging.getLogger(__name__)

_OTHER_MAP = Tolerance(reach_m=20, opposite_penalty_m=0, keeps_ties=True)
_SAME_MAP = Tolerance(reach_m=5, opposite_penalty_m=math.inf)
# People walk and cycle against one-way streets, so a route takes an opposite road if no other is within reach.
_DRAWN_ROUTE = Tolerance(reach_m=5, opposite_penalty_m=5)
_STRAYING_ROUTE = Tolerance(reach_m=20, opposite_penalty_m=20)

_POINTS_PER_ROAD = 5
_ROAD_SPACING_M = 10
_ROUTE_SPACING_M = 5
# A route counts as drawn on the roads if no more than this share of it strays from them.
_MAX_ASTRAY_SHARE = 0.02
# A first look at a few points of each route finds most GPS traces, and saves following each of their many fixes.
_FIRST_LOOK_POINTS = 25
_FIRST_LOOK_MAX_ASTRAY = 3
_LONGEST_SEGMENT_M = 1000
_BATCH_ROUTES = 256


def lines_on_plane(shapes: Array, plane: Proj) -> tuple[Array, Array]:
    """Return the single lines of shapes in WGS 84, in metres, and each one's shape. Those of no length are left out."""
    lines, owners = simple_parts(shapely.force_2d(shapes), 1)
    lines = shapely.transform(lines, plane, interleaved=False)
    lengths_m = shapely.length(lines)
    is_usable = np.isfinite(lengths_m) & (lengths_m > 0)
    return lines[is_usable], owners[is_usable]


def roads_along(roads: Array, others: Array) -> pd.DataFrame:
    """Pair a road's `row` with each `entry` of `others` that it follows, in either direction. Both are in WGS 84.

    Five points on each road vote for the nearest parallel line, and at least three must find one. A row is one vote.
    """
    plane = local_plane(roads)
    lines, entries = lines_on_plane(others, plane)
    # Normalise the orientation, so that both directions of a street are sampled at the same points.
    roads = shapely.transform(shapely.normalize(roads), plane, interleaved=False)
    votes = nearest_parallel(sample(roads, at_least=_POINTS_PER_ROAD), shapely.STRtree(lines), _OTHER_MAP)
    voters = votes.groupby("line")["point"].transform("nunique")
    votes = votes[voters > _POINTS_PER_ROAD / 2]
    return pd.DataFrame({"row": votes["line"], "entry": entries[votes["target"]]})


def shares_along(lines: Array, others: Array) -> pd.Series:
    """Return the share of each line that lies on each of the `others` and runs its way, indexed by both. In metres."""
    samples = sample(lines, at_least=_POINTS_PER_ROAD, spacing_m=_ROAD_SPACING_M)
    votes = nearest_parallel(samples, shapely.STRtree(others), _SAME_MAP)
    return votes.groupby(["line", "target"]).size().div(pd.Series(np.bincount(samples.line)), level="line")


def _points_astray(samples: Samples, votes: pd.DataFrame, network: RoadNetwork) -> Array:
    """Return the indices of the points that follow no road, though they are near enough to be GPS fixes of one."""
    unmatched = np.flatnonzero(np.bincount(votes["point"], minlength=len(samples.points)) == 0)
    return unmatched[network.is_within(samples.points[unmatched], traces.SEARCH_M)]


def _may_be_drawn(routes: Array, network: RoadNetwork) -> Array:
    """Return whether each route passes a first look: few of its points stray from the roads."""
    samples = sample(routes, at_least=_FIRST_LOOK_POINTS)
    astray = _points_astray(samples, nearest_parallel(samples, network.tree, _DRAWN_ROUTE), network)
    return np.bincount(samples.line[astray], minlength=len(routes)) <= _FIRST_LOOK_MAX_ASTRAY


def _without_overshoots(found: pd.DataFrame, network: RoadNetwork, tolerance: Tolerance) -> pd.DataFrame:
    """Drop the roads that a route enters only because it runs a little past a junction."""
    road_m = shapely.length(network.tree.geometries[found["row"]])
    route_m = found.groupby("route")["metres"].transform("sum")
    # A short road is kept if the route covers half of it, and so is the road that holds half of a short route.
    least_m = np.minimum(tolerance.reach_m + _ROUTE_SPACING_M / 2, np.minimum(road_m, route_m) / 2)
    return found[found["metres"] >= least_m]


def _follow(routes: Array, network: RoadNetwork, tolerance: Tolerance) -> tuple[pd.DataFrame, Array]:
    """Return the `metres` of each `route` along each road's `row`, and whether each route keeps to the roads."""
    tables = []
    astray_m = np.zeros(len(routes))
    for batch in np.array_split(np.arange(len(routes)), len(routes) // _BATCH_ROUTES + 1):
        # A route usually has a vertex at each junction, so each piece of a straight segment lies on just one road.
        segments, owners = straight_segments(shapely.segmentize(routes[batch], _LONGEST_SEGMENT_M))
        is_kept = (shapely.length(segments) > 0) & network.is_within(segments, traces.SEARCH_M)
        samples = sample(segments[is_kept], at_least=1, spacing_m=_ROUTE_SPACING_M)
        route_of_point = batch[owners[is_kept]][samples.line]
        votes = nearest_parallel(samples, network.tree, tolerance)
        astray = _points_astray(samples, votes, network)
        np.add.at(astray_m, route_of_point[astray], samples.piece_m[astray])
        votes = votes.assign(route=route_of_point[votes["point"]], row=votes["target"])
        tables.append(votes.groupby(["route", "row"])["metres"].sum().reset_index())
    found = pd.concat(tables, ignore_index=True)
    along_m = np.bincount(found["route"], found["metres"], minlength=len(routes))
    keeps_to_roads = astray_m <= _MAX_ASTRAY_SHARE * (along_m + astray_m)
    return _without_overshoots(found, network, tolerance), keeps_to_roads


def _match_as_traces(routes: Array, network: RoadNetwork) -> pd.DataFrame:
    """Return the `metres` of each `route` on each road's `row`, for routes that stray from the roads."""
    if traces.is_available():
        return _without_overshoots(traces.match_traces(routes, network), network, _DRAWN_ROUTE)
    log.warning(
        f"{len(routes):,} lines stray from the roads, as GPS traces do. Those are best matched by fastmm, which needs "
        f"Linux x86_64 and Python 3.11 or 3.12. Here they take the nearest parallel roads within "
        f"{_STRAYING_ROUTE.reach_m} m, so they may miss some roads and gain others."
    )
    smoothed = shapely.simplify(routes, traces.GPS_ERROR_M)
    return _follow(smoothed, network, _STRAYING_ROUTE)[0]


def metres_travelled(routes: Array, network: RoadNetwork) -> pd.DataFrame:
    """Return the `metres` that each `route` travels on each road's `row`, in its own direction.

    The routes are single lines in metres, each with a length. A stretch that is far from every road is left out.
    """
    candidates = np.flatnonzero(_may_be_drawn(routes, network))
    found, is_drawn = _follow(routes[candidates], network, _DRAWN_ROUTE)
    found = found[is_drawn[found["route"]]]
    found = found.assign(route=candidates[found["route"]])
    straying = np.setdiff1d(np.arange(len(routes)), candidates[is_drawn])
    if not len(straying):
        return found
    traced = _match_as_traces(routes[straying], network)
    return pd.concat([found, traced.assign(route=straying[traced["route"]])], ignore_index=True)
