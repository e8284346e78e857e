"""Matches GPS traces to roads, with the hidden Markov model of the `fastmm` library (FMM)."""

import os
import sys
import tempfile
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import shapely

from garner_ray.arrays import Array
from garner_ray.geo.lines import straight_segments
from garner_ray.geo.network import RoadNetwork

SEARCH_M = 60
"""A fix is matched only to roads within this distance."""
GPS_ERROR_M = 15
"""The standard deviation that is assumed of a fix's position."""
_CANDIDATES = 16
# Fixes nearer to the last one than this only add noise, as when a vehicle stands. Longer steps get points put in.
_MIN_STEP_M = 30
_MAX_STEP_M = 1000
# A path between two fixes may be this many times as long as the longest step, and in any case this long.
_DETOUR = 2.5
_MIN_PATH_M = 400
# People walk and cycle against one-way streets, so that is allowed, at this share of the speed.
_AGAINST_SPEED = 0.4
# Traces are matched in groups by squares of this size. The library tabulates all short paths of a group's roads.
_GROUP_M = 5000
_NOWHERE_M = 1e9
_BATCH_STEPS = 10_000


def is_available() -> bool:
    """Whether fastmm is installed. It has wheels only for some platforms."""
    return find_spec("fastmm") is not None


@contextmanager
def _without_stdout() -> Iterator[None]:
    """Drop what the library's C++ code prints, which has no switch and would spoil the output of `--json`."""
    sys.stdout.flush()
    saved = os.dup(1)
    try:
        with Path(os.devnull).open("wb") as nowhere:
            os.dup2(nowhere.fileno(), 1)
        yield
    finally:
        os.dup2(saved, 1)
        os.close(saved)


def _fixes(line: shapely.LineString) -> Array:
    """Return the `[fixes, 2]` coordinates to match: the line's vertices, thinned or filled in to usable steps."""
    points = shapely.get_coordinates(shapely.segmentize(line, _MAX_STEP_M)).tolist()
    kept = points[:1]
    for x, y in points[1:-1]:
        if (x - kept[-1][0]) ** 2 + (y - kept[-1][1]) ** 2 >= _MIN_STEP_M**2:
            kept.append([x, y])
    return np.array([*kept, points[-1]])


def _fastmm_network(roads: RoadNetwork, rows: Array) -> Any:
    """Return the roads of `rows` as the library's network. Road r is edge 2r, and edge 2r + 1 runs against it."""
    import fastmm

    network = fastmm.Network()
    for row in rows.tolist():
        points = list(roads.tree.geometries[row].coords)
        start, end = roads.junctions[row].tolist()
        network.add_edge(2 * row, start, end, points, 1.0)
        if roads.is_oneway[row]:
            network.add_edge(2 * row + 1, end, start, points[::-1], _AGAINST_SPEED)
    # The library refuses a network that has no short path, so it gets one, far from every trace.
    spare = int(roads.junctions.max()) + 1
    network.add_edge(2 * len(roads.junctions), spare, spare + 1, [(_NOWHERE_M, 0), (_NOWHERE_M, 1)], 1.0)
    network.finalize()
    return network


def _travelled(network: Any, traces: list[Array], longest_path_m: float) -> Iterator[Counter[int]]:
    """Yield the metres that each trace travels on each road."""
    import fastmm

    options = {"max_candidates": _CANDIDATES, "candidate_search_radius": SEARCH_M, "gps_error": GPS_ERROR_M}
    with tempfile.TemporaryDirectory(prefix="garner-paths-") as folder:
        mode = fastmm.TransitionMode.FASTEST
        matcher = fastmm.FastMapMatch(network, mode, max_time_between_candidates=longest_path_m, cache_dir=folder)
        for fixes in traces:
            trace = fastmm.Trajectory.from_xy_tuples(list(map(tuple, fixes.tolist())))
            metres = Counter[int]()
            for part in matcher.match(trace, **options, reference_speed=1.0).subtrajectories:
                edges = [edge for segment in part.segments for edge in segment.edges if edge.points]
                for edge in edges:
                    metres[edge.edge_id // 2] += abs(edge.points[-1].edge_offset - edge.points[0].edge_offset)
            yield metres


def _rows_in_reach(roads: RoadNetwork, steps: Array) -> Array:
    """Return the roads that a path between the ends of any of the steps may use."""
    rows = []
    for batch in np.array_split(steps, len(steps) // _BATCH_STEPS + 1):
        near = roads.tree.query(batch, "dwithin", distance=SEARCH_M + shapely.length(batch))[1]
        rows.append(np.unique(near))
    distinct = np.unique(np.concatenate(rows))
    return np.asarray(distinct[shapely.length(roads.tree.geometries[distinct]) > 0])


@_without_stdout()
def match_traces(traces: Array, roads: RoadNetwork) -> pd.DataFrame:
    """Return the `metres` that each trace (`route`) travels on each road's `row`. Traces are lines in metres."""
    found = []
    squares = shapely.get_coordinates(shapely.centroid(traces)) // _GROUP_M
    for group in pd.DataFrame(squares).groupby([0, 1]).indices.values():
        fixes = [_fixes(trace) for trace in traces[group]]
        steps, _ = straight_segments(np.array([shapely.LineString(points) for points in fixes]))
        rows = _rows_in_reach(roads, steps)
        if not len(rows):
            continue
        longest_path_m = max(_DETOUR * float(shapely.length(steps).max()), _MIN_PATH_M)
        travelled = _travelled(_fastmm_network(roads, rows), fixes, longest_path_m)
        for trace, metres in zip(group, travelled, strict=True):
            found += [(trace, row, length) for row, length in metres.items() if length > 0]
    return pd.DataFrame(found, columns=["route", "row", "metres"]).astype({"route": int, "row": int, "metres": float})
