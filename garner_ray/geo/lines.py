"""Reads roads as Shapely lines, and measures them in metres."""

import numpy as np
import pyarrow as pa
import shapely
from pyproj import Geod, Proj

from garner_ray.arrays import Array

EARTH = Geod(ellps="WGS84")


def road_lines(roads: pa.Table) -> Array:
    """Return the WKB `geometry` column of a table as an array of Shapely's shapes."""
    return np.asarray(shapely.from_wkb(roads["geometry"].to_numpy(zero_copy_only=False)))


def street_numbers(lines: Array) -> Array:
    """Return an id for each line, in order of first appearance. The two directions of a street share one."""
    numbers: dict[bytes, int] = {}
    return np.array([numbers.setdefault(key, len(numbers)) for key in shapely.to_wkb(shapely.normalize(lines))])


def points_every(lines: Array, spacing: float) -> Array:
    """Return `[points, 2]` coordinates along the lines, at most `spacing` apart."""
    has_length = shapely.length(lines) > 0  # GEOS cannot segmentize a line of no length.
    return np.asarray(shapely.get_coordinates([*shapely.segmentize(lines[has_length], spacing), *lines[~has_length]]))


def straight_segments(lines: Array) -> tuple[Array, Array]:
    """Return a line for each step from one vertex to the next, and the index of the line that it is a part of."""
    vertices, owners = shapely.get_coordinates(lines, return_index=True)
    starts = np.flatnonzero(np.diff(owners) == 0)
    ends = np.stack([vertices[starts], vertices[starts + 1]], axis=1)
    return np.asarray(shapely.linestrings(ends)), owners[starts]


def plane_at(*, lon: float, lat: float) -> Proj:
    """Return a projection to metres around a point. Lengths are true to 1 in 10⁵ within 50 km, 1 in 10³ within 500."""
    return Proj(proj="aeqd", lat_0=lat, lon_0=lon, ellps="WGS84")


def local_plane(shapes: Array) -> Proj:
    """Return a projection to metres around one of the shapes. Their mean would be wrong across the antimeridian."""
    lon, lat = shapely.get_coordinates(shapes[len(shapes) // 2])[0]
    return plane_at(lon=lon, lat=lat)


def measure(lines: Array) -> tuple[Array, Array, Array]:
    """Return each line's length in metres, and the longitude and latitude of its midpoint."""
    # Normalise the orientation, so that both directions of a street get the same figures to the last bit.
    points, owners = shapely.get_coordinates(shapely.normalize(lines), return_index=True)
    lon, lat = points.T
    within = np.diff(owners) == 0
    azimuth, _, step_m = EARTH.inv(lon[:-1], lat[:-1], lon[1:], lat[1:])
    # Whole micrometres add up exactly, so a line's result does not depend on the lines before it.
    along = np.concatenate([[0], np.cumsum(np.round(step_m * within * 1e6).astype(np.int64))])
    first = np.flatnonzero(np.diff(owners, prepend=-1))
    last = np.append(first[1:], len(owners)) - 1
    halfway = (along[first] + along[last]) // 2
    step = np.clip(np.searchsorted(along, halfway, side="right") - 1, first, last - 1)
    mid_lon, mid_lat, _ = EARTH.fwd(lon[step], lat[step], azimuth[step], (halfway - along[step]) / 1e6)
    return (along[last] - along[first]) / 1e6, mid_lon, mid_lat
