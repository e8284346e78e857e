"""Roads as lines, and measuring them in metres."""

import numpy as np
import pyarrow as pa
import shapely
from pyproj import Proj

from garner_ray.arrays import Array


def road_lines(roads: pa.Table) -> Array:
    lines: Array = shapely.from_wkb(roads["geometry"].to_numpy(zero_copy_only=False))
    return lines


def street_numbers(lines: Array) -> Array:
    """Equal for the two directions of a street, and counted in order of first appearance."""
    numbers: dict[bytes, int] = {}
    return np.array([numbers.setdefault(key, len(numbers)) for key in shapely.to_wkb(shapely.normalize(lines))])


def plane_at(*, lon: float, lat: float) -> Proj:
    """Longitude and latitude to metres. Lengths are true to 1 part in 10⁵ within 50 km, and in 10³ within 500."""
    return Proj(proj="aeqd", lat_0=lat, lon_0=lon, ellps="WGS84")


def local_plane(shapes: Array) -> Proj:
    """Around one of the shapes, since a mean longitude is wrong across the 180th meridian."""
    lon, lat = shapely.get_coordinates(shapes[len(shapes) // 2])[0]
    return plane_at(lon=lon, lat=lat)
