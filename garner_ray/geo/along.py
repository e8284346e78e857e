"""Finds where lines run along other lines, from the distance and the direction at points on them. All is in metres."""

import math
from dataclasses import dataclass

import numpy as np
import pandas as pd
import shapely

from garner_ray.arrays import Array, rank_within

_MIN_COSINE = math.cos(math.radians(35))
# A line's direction at a point is that of the chord from this far behind the point to this far ahead.
_CHORD_M = 2
_BATCH_POINTS = 100_000


@dataclass(frozen=True)
class Samples:
    """Points on some lines. Each is the middle of one of the equal pieces that its line is cut into."""

    lines: Array
    line: Array
    """For each point, the index of its line."""
    at_m: Array
    """For each point, its distance from the start of its line."""
    piece_m: Array
    """For each point, the length of line that it stands for."""
    points: Array


@dataclass(frozen=True)
class Tolerance:
    """How closely a line must follow another. It must also be parallel to it, within 35°."""

    reach_m: float
    opposite_penalty_m: float
    """Added to the distance of a line that runs the opposite way. With 0 direction is ignored, with `inf` required."""
    keeps_ties: bool = False
    """Whether a point takes every line that is nearest to a decimetre, and not just one."""


def sample(lines: Array, *, at_least: int, spacing_m: float = math.inf) -> Samples:
    """Place points evenly on each line: `at_least` of them, and more if they would be over `spacing_m` apart."""
    lengths_m = shapely.length(lines)
    counts = np.ceil(lengths_m / spacing_m).astype(int).clip(at_least)
    line = np.repeat(np.arange(len(lines)), counts)
    piece_m = (lengths_m / counts)[line]
    at_m = (rank_within(line) + 0.5) * piece_m
    points = shapely.line_interpolate_point(lines[line], at_m)
    return Samples(lines, line, at_m, piece_m, points)


def _directions_at(lines: Array, line: Array, at_m: Array) -> Array:
    """Return `[points, 2]` unit vectors: the way that each point's `line` runs, `at_m` metres from its start."""
    # The lines are laid end to end, since NumPy interpolates many times faster than GEOS.
    used, line = np.unique(line, return_inverse=True)
    vertices, owners = shapely.get_coordinates(lines[used], return_index=True)
    along_m = np.cumsum(np.linalg.norm(np.diff(vertices, axis=0, prepend=vertices[:1]), axis=1))
    start_m = along_m[np.searchsorted(owners, line, side="left")]
    end_m = along_m[np.searchsorted(owners, line, side="right") - 1]
    behind_m = np.maximum(start_m + at_m - _CHORD_M, start_m)
    ahead_m = np.minimum(start_m + at_m + _CHORD_M, end_m)
    chords = [np.interp(ahead_m, along_m, axis) - np.interp(behind_m, along_m, axis) for axis in vertices.T]
    return np.asarray(np.column_stack(chords) / np.hypot(*chords).clip(1e-9)[:, None])


def _nearest_in_batch(samples: Samples, batch: Array, targets: shapely.STRtree, tolerance: Tolerance) -> pd.DataFrame:
    """Do what `nearest_parallel` does, for the points whose indices are in `batch`."""
    near, target = targets.query(samples.points[batch], "dwithin", distance=tolerance.reach_m)
    point = batch[near]
    points = samples.points[point]
    target_lines = targets.geometries[target]
    cosine = np.zeros(0)
    if len(point):
        own_directions = _directions_at(samples.lines, samples.line[point], samples.at_m[point])
        target_directions = _directions_at(targets.geometries, target, shapely.line_locate_point(target_lines, points))
        cosine = (own_directions * target_directions).sum(axis=1)

    pairs = pd.DataFrame({"point": point, "line": samples.line[point], "target": target})
    pairs["metres"] = samples.piece_m[point]
    pairs["cost_m"] = shapely.distance(points, target_lines) + np.where(cosine < 0, tolerance.opposite_penalty_m, 0)
    pairs = pairs[(np.abs(cosine) >= _MIN_COSINE) & np.isfinite(pairs["cost_m"])]
    if tolerance.keeps_ties:
        cost_m = pairs["cost_m"].round(1)
        nearest = pairs[cost_m == cost_m.groupby(pairs["point"]).transform("min")]
    else:
        nearest = pairs.sort_values(["point", "cost_m", "target"]).drop_duplicates("point")
    return nearest.drop(columns="cost_m")


def nearest_parallel(samples: Samples, targets: shapely.STRtree, tolerance: Tolerance) -> pd.DataFrame:
    """Pair each sampled `point` with the nearest `target` line that is parallel to it there and within reach.

    A row also has the point's own `line`, and the `metres` of it that the point stands for.
    """
    count = len(samples.points)
    batches = np.array_split(np.arange(count), count // _BATCH_POINTS + 1)
    return pd.concat([_nearest_in_batch(samples, batch, targets, tolerance) for batch in batches], ignore_index=True)
