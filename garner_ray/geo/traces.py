"""Matches routes and GPS traces to roads, with the hidden Markov model of the `fastmm` library (FMM)."""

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
from garner_ray.errors import GarnerError

SEARCH_M = 60
_GPS_ERROR_M = 15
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
    points = shapely.get_coordinates(shapely.segmentize(line, _MAX_STEP_M)).tolist()
    kept = points[:1]
    for x, y in points[1:-1]:
        if (x - kept[-1][0]) ** 2 + (y - kept[-1][1]) ** 2 >= _MIN_STEP_M**2:
            kept.append([x, y])
    return np.array([*kept, points[-1]])


def _network(lines: Array, rows: Array, junctions: Array, is_oneway: Array) -> Any:
    """Return the roads of `rows` as the library's network. Road r is edge 2r, and edge 2r + 1 runs against it."""
    import fastmm

    network = fastmm.Network()
    for row in rows.tolist():
        points = list(lines[row].coords)
        (start, end) = junctions[row].tolist()
        network.add_edge(2 * row, start, end, points, 1.0)
        if is_oneway[row]:
            network.add_edge(2 * row + 1, end, start, points[::-1], _AGAINST_SPEED)
    # The library refuses a network that has no short path, so it gets one, far from every trace.
    spare = int(junctions.max()) + 1
    network.add_edge(2 * len(lines), spare, spare + 1, [(_NOWHERE_M, 0), (_NOWHERE_M, 1)], 1.0)
    network.finalize()
    return network


def _travelled(network: Any, traces: list[Array], longest_path_m: float) -> Iterator[Counter[int]]:
    """Yield the metres that each trace travels on each road."""
    import fastmm

    options = {"max_candidates": _CANDIDATES, "candidate_search_radius": SEARCH_M, "gps_error": _GPS_ERROR_M}
    with tempfile.TemporaryDirectory(prefix="garner-paths-") as folder:
        mode = fastmm.TransitionMode.FASTEST
        matcher = fastmm.FastMapMatch(network, mode, max_time_between_candidates=longest_path_m, cache_dir=folder)
        for fixes in traces:
            trace = fastmm.Trajectory.from_xy_tuples(list(map(tuple, fixes.tolist())))
            metres = Counter[int]()
            for part in matcher.match(trace, **options, reference_speed=1.0).subtrajectories:
                for edge in (edge for segment in part.segments for edge in segment.edges if edge.points):
                    metres[edge.edge_id // 2] += abs(edge.points[-1].edge_offset - edge.points[0].edge_offset)
            yield metres


@_without_stdout()
def match_traces(traces: Array, roads: shapely.STRtree, junctions: Array, is_oneway: Array) -> pd.DataFrame:
    """Return the `metres` that each `trace` travels on each road's `row`. All lines are in metres, and have a length.

    `junctions` has each road's start and end, as numbers. A stretch that is far from every road is left out.
    """
    if not find_spec("fastmm"):
        raise GarnerError(
            "Lines are matched to roads by fastmm, which needs Linux x86_64 and Python 3.11 or 3.12. Elsewhere, "
            "--radius-m 20 takes the roads along each line, in both directions."
        )
    fixes = list(map(_fixes, traces))
    found = []
    steps_m = np.array([np.linalg.norm(np.diff(one, axis=0), axis=1).max() for one in fixes])
    squares = shapely.get_coordinates(shapely.centroid(traces)) // _GROUP_M
    for group in pd.DataFrame(squares).groupby([0, 1]).indices.values():
        steps = [shapely.linestrings(np.stack([fixes[one][:-1], fixes[one][1:]], axis=1)) for one in group]
        reach_m = SEARCH_M + shapely.length(pieces := np.concatenate(steps))
        rows = np.unique(np.concatenate([
            np.unique(roads.query(pieces[some], "dwithin", distance=reach_m[some])[1])
            for some in np.array_split(np.arange(len(pieces)), len(pieces) // 10_000 + 1)
        ]))  # fmt: skip
        rows = rows[shapely.length(roads.geometries[rows]) > 0]
        if len(rows):
            network = _network(roads.geometries, rows, junctions, is_oneway)
            longest_m = max(_DETOUR * float(steps_m[group].max()), _MIN_PATH_M)
            for trace, metres in zip(group, _travelled(network, [fixes[one] for one in group], longest_m), strict=True):
                found += [(trace, row, length) for row, length in metres.items() if length > 0]
    return pd.DataFrame(found, columns=["trace", "row", "metres"]).astype({"trace": int, "row": int, "metres": float})
