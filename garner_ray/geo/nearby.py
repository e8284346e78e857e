"""Sums what lies near each place. Points are Earth-centred 3D coordinates, so it works anywhere on Earth."""

import numpy as np
import shapely
from pyproj import Transformer
from scipy import sparse
from scipy.spatial import KDTree

from garner_ray.arrays import Array, rank_within

_TO_ECEF = Transformer.from_crs(4326, 4978, always_xy=True)
# Points are first binned in cubes, this many to a radius, so that a wide radius costs no more than a narrow one.
CUBES_IN_A_RADIUS = 3
_BATCH_PLACES = 16_384
_M_PER_DEGREE = 111_195


def to_ecef(lon_lat: Array) -> Array:
    """Convert longitudes and latitudes to `[points, 3]` Earth-centred (ECEF) coordinates in metres."""
    return np.column_stack(_TO_ECEF.transform(*np.vstack([lon_lat.T, np.zeros(len(lon_lat))])))


def to_lon_lat(points: Array) -> Array:
    """Convert Earth-centred (ECEF) coordinates to `[points, 2]` longitudes and latitudes."""
    x, y, z = points.T
    return np.column_stack(_TO_ECEF.transform(x, y, z, direction="INVERSE")[:2])


def points_along(lines: Array, spacing_m: float, most: int = 1000) -> tuple[Array, Array, Array]:
    """Cut each line into equal pieces, and return their ECEF midpoints, their lines' indices and their lengths in m."""
    # Normalise the orientation, so that both directions of a street get the same points.
    lon_lat, owners = shapely.get_coordinates(shapely.normalize(lines), return_index=True)
    corners = to_ecef(lon_lat)
    # Whole millimetres add up exactly, so a line's result does not depend on the lines before it.
    steps = np.round(1000 * np.linalg.norm(np.diff(corners, axis=0), axis=1)) * (np.diff(owners) == 0)
    along = np.concatenate([[0], np.cumsum(steps)])
    first = np.searchsorted(owners, np.arange(len(lines)), "left")
    last = np.searchsorted(owners, np.arange(len(lines)), "right")
    length = along[last - 1] - along[first]
    pieces = np.ceil(length / (1000 * spacing_m)).clip(1, most).astype(int)
    line = np.repeat(np.arange(len(lines)), pieces)
    at = along[first[line]] + np.round((rank_within(line) + 0.5) * (length / pieces)[line])
    step = np.clip(np.searchsorted(along, at, side="right") - 1, first[line], last[line] - 2)
    share = (at - along[step]) / np.maximum(steps[step], 1)
    midpoints = corners[step] + share[:, None] * (corners[step + 1] - corners[step])
    return midpoints, line, (length / pieces)[line] / 1000


def areas_m2(shapes: Array) -> Array:
    """Return each shape's area. It takes the Earth as a sphere, which is true to 1% for shapes of a city's size."""
    _, south, _, north = shapely.bounds(shapes).T
    return np.asarray(shapely.area(shapes) * _M_PER_DEGREE**2 * np.cos(np.radians((south + north) / 2)))


def distinct_cubes(points: Array, side_m: float) -> tuple[Array, Array]:
    """Bin points in a grid of cubes, and return the centres of the occupied cubes and each point's cube index."""
    corners = np.floor(points / side_m).astype(np.int64)
    # 21 bits for each axis hold the Earth in cubes of 7 m.
    _, first, cubes = np.unique((corners + (1 << 20)) @ [1, 1 << 21, 1 << 42], return_index=True, return_inverse=True)
    return (corners[first] + 0.5) * side_m, cubes


def sums_near(places: Array, things: Array, amounts: sparse.csr_array, radius_m: float) -> Array:
    """Return `[places, columns]` sums of the `amounts` within the radius, weighted by `1 - (distance / radius)²`."""
    centres, cubes = distinct_cubes(things, radius_m / CUBES_IN_A_RADIUS)
    members = sparse.csr_array((np.ones(len(cubes)), (cubes, np.arange(len(cubes)))), (len(centres), len(cubes)))
    totals = members @ amounts
    # Move each cube's centre to the surface: from underground it would seem further off than its points are.
    tree = KDTree(to_ecef(to_lon_lat(centres)))
    sums = []
    for start in range(0, len(places), _BATCH_PLACES):
        batch = places[start : start + _BATCH_PLACES]
        pairs = KDTree(batch).sparse_distance_matrix(tree, radius_m, output_type="ndarray")
        is_used = np.bincount(pairs["j"], minlength=tree.n) > 0
        used = np.flatnonzero(is_used)
        columns = (np.cumsum(is_used) - 1)[pairs["j"]]
        weights = sparse.coo_array((1 - (pairs["v"] / radius_m) ** 2, (pairs["i"], columns)), (len(batch), len(used)))
        sums.append((weights @ totals[used].toarray()).reshape(len(batch), -1).astype(np.float32))
    return np.vstack(sums)
