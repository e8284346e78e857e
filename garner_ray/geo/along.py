"""Finds the roads that run along other lines, such as a route or a layer of surveyed streets."""

import numpy as np
import pandas as pd
import shapely

from garner_ray.arrays import Array
from garner_ray.geo.lines import local_plane

REACH_M = 20
_SAMPLE_FRACTIONS = np.linspace(0.1, 0.9, 5)
_MIN_COSINE = np.cos(np.radians(35))


def directions_at(lines: Array, at_m: Array) -> Array:
    behind, ahead = (
        shapely.get_coordinates(shapely.line_interpolate_point(lines, (at_m + step_m).clip(0))) for step_m in (-2, 2)
    )
    return np.asarray((ahead - behind) / np.linalg.norm(ahead - behind, axis=1, keepdims=True).clip(1e-9))


def roads_along(roads: Array, others: Array) -> pd.DataFrame:
    """Return a table that pairs a road's `row` with each `entry` of `others` that it follows, in either direction."""
    # Five points on each road vote for the nearest parallel line within reach. At least three must find one.
    plane = local_plane(roads)
    parts, entries = shapely.get_parts(others, return_index=True)
    is_line = (shapely.get_type_id(parts) == shapely.GeometryType.LINESTRING) & ~shapely.is_empty(parts)
    # Normalise the orientation, so that both directions of a street are sampled at the same points.
    roads = shapely.transform(shapely.normalize(roads), plane, interleaved=False)
    parts = shapely.transform(parts[is_line], plane, interleaved=False)
    sampled = np.repeat(roads, len(_SAMPLE_FRACTIONS))
    at_m = np.outer(shapely.length(roads), _SAMPLE_FRACTIONS).ravel()
    points = shapely.line_interpolate_point(sampled, at_m)
    point, part = shapely.STRtree(parts).query(points, "dwithin", distance=REACH_M)
    part_directions = directions_at(parts[part], shapely.line_locate_point(parts[part], points[point]))
    is_parallel = np.abs((part_directions * directions_at(sampled[point], at_m[point])).sum(axis=1)) >= _MIN_COSINE
    point = point[is_parallel]
    part = part[is_parallel]
    distance_m = shapely.distance(points[point], parts[part]).round(1)
    votes = pd.DataFrame({"point": point, "row": point // len(_SAMPLE_FRACTIONS), "entry": entries[is_line][part]})
    votes = votes[distance_m == pd.Series(distance_m).groupby(point).transform("min")]
    return votes[votes.groupby("row")["point"].transform("nunique") > len(_SAMPLE_FRACTIONS) / 2][["row", "entry"]]
