"""The area of polygons, or the length of lines, near each place, weighted by `1 - (distance / radius)²`.

The weight is a polynomial, so its integral has a closed form and nothing is sampled. A shape that lies wholly within
the radius needs only its size, centroid and variance. Any other is summed over its edges, a polygon by Green's theorem.
Coordinates are in degrees, and are scaled to metres at each place, so no map projection limits the extent.
"""

import math

import numpy as np
import shapely
from scipy.spatial import KDTree

from garner_ray.arrays import Array
from garner_ray.geo.lines import EARTH

_BATCH_PLACES = 64
# Few enough for their edges to stay in the CPU's cache.
_BATCH_PAIRS = 1024
# With the radius as the unit. Less than this is rounding error, from a shape that lies outside the radius.
_NOISE = 1e-10


def metres_per_degree(lat: Array) -> Array:
    """Return `[2, latitudes]`: the length of a degree of longitude, and of a degree of latitude."""
    squeeze = 1 - EARTH.es * np.sin(np.radians(lat)) ** 2
    across = np.radians(EARTH.a) / np.sqrt(squeeze)
    return np.stack([across * np.cos(np.radians(lat)), across * (1 - EARTH.es) / squeeze])


def place_batches(places: Array, radius_m: float) -> tuple[list[Array], Array]:
    """Group `[places, 2]` coordinates with their neighbours. Return each group's rows, and a box around its discs."""
    # Halving the k-d tree's order again and again gives its nodes, which are compact.
    count = 2 ** max(math.ceil(math.log2(len(places) / _BATCH_PLACES)), 0)
    batches = np.array_split(KDTree(places).indices, count)
    reach = radius_m / metres_per_degree(places[:, 1]).T
    low = places - reach
    high = places + reach
    bounds = np.array([[*low[rows].min(axis=0), *high[rows].max(axis=0)] for rows in batches])
    return batches, shapely.box(*bounds.T)


def holds_box(shapes: Array, box: shapely.Polygon) -> Array:
    """Return whether each shape holds the whole box. It prepares only those whose bounds do."""
    west, south, east, north = box.bounds
    bounds = shapely.bounds(shapes).T
    holds = (bounds[0] < west) & (bounds[1] < south) & (bounds[2] > east) & (bounds[3] > north)
    shapely.prepare(shapes[holds])
    holds[holds] = shapely.contains_properly(shapes[holds], box)
    return np.asarray(holds)


def _edge_integrals(start: Array, end: Array, dimension: int) -> Array:
    """Integrate the unit disc's weight along `[2, edges]` edges (1), or over their triangles with the origin (2)."""
    step = end - start
    length = np.sqrt(step[0] ** 2 + step[1] ** 2).clip(1e-300)
    # The edge's line passes the origin at `offset`. From there, the edge runs from `first` to `last`.
    offset = (start[0] * step[1] - start[1] * step[0]) / length
    first = (start * step).sum(axis=0) / length
    last = first + length
    squared = offset**2
    half_chord = np.sqrt((1 - squared).clip(0))
    enters = first.clip(-half_chord, half_chord)
    leaves = last.clip(-half_chord, half_chord)
    inside = leaves - enters
    mean_square = squared + (enters**2 + enters * leaves + leaves**2) / 3
    if dimension == 1:
        return np.asarray(inside * (1 - mean_square))
    whole_angle = np.arctan2(offset * length, squared + first * last)
    inside_angle = np.arctan2(offset * inside, squared + enters * leaves)
    # Where the edge is outside the disc, the triangle holds a whole sector, which weighs a quarter of its angle.
    return np.asarray((offset * inside * (2 - mean_square) + whole_angle - inside_angle) / 4)


class Shapes:
    """Single lines (`dimension` 1) or valid polygons (2), indexed for sums. It is fastest if each has few vertices."""

    def __init__(self, shapes: Array, dimension: int) -> None:
        self._dimension = dimension
        self._tree = shapely.STRtree(shapes)
        self._bounds = shapely.bounds(shapes).T
        lines = shapes
        owners = np.arange(len(shapes))
        if dimension == 2:
            lines, owners = shapely.get_rings(shapely.orient_polygons(shapes), return_index=True)
        lon_lat, line = shapely.get_coordinates(lines, return_index=True)
        edges = np.flatnonzero((np.diff(line) == 0) & np.diff(lon_lat, axis=0).any(axis=1))
        self._starts = lon_lat[edges].T.copy()
        self._ends = lon_lat[edges + 1].T.copy()
        owners = owners[line[edges]]
        self._first_edges = np.searchsorted(owners, np.arange(len(shapes) + 1))

        # Moments, summed over the edges, or over the triangles that they make with a corner of the shape's bounds.
        corners = self._bounds[:2]
        scale = metres_per_degree((self._bounds[1] + self._bounds[3]) / 2)[:, owners]
        a = self._starts - corners[:, owners]
        b = self._ends - corners[:, owners]
        cross_product = a[0] * b[1] - a[1] * b[0]
        size = np.hypot(*(b - a) * scale) if dimension == 1 else cross_product * scale.prod(axis=0) / 2
        first_moments = size * (a + b) / (dimension + 1)
        second_moments = size * (a * a + a * b + b * b) / (3 * dimension)
        terms = [size, *first_moments, *second_moments]
        sums = np.array([np.bincount(owners, term, len(shapes)) for term in terms])
        self._sizes = sums[0]
        means = sums[1:] / np.where(sums[0] > 0, sums[0], np.inf)
        self._centroids = corners + means[:2]
        self._variances = means[2:] - means[:2] ** 2

    def _by_edges(self, places: Array, scale: Array, shapes: Array) -> Array:
        """Return the integral for each pair of a place and a shape. `scale` turns degrees into radii."""
        counts = self._first_edges[shapes + 1] - self._first_edges[shapes]
        pair = np.repeat(np.arange(len(shapes)), counts)
        edges = np.arange(len(pair)) + np.repeat(self._first_edges[shapes + 1] - np.cumsum(counts), counts)
        places = np.repeat(places, counts, axis=1)
        scale = np.repeat(scale, counts, axis=1)
        start = (self._starts.take(edges, axis=1) - places) * scale
        end = (self._ends.take(edges, axis=1) - places) * scale
        integrals = np.bincount(pair, _edge_integrals(start, end, self._dimension), len(shapes))
        return np.where(integrals > _NOISE, integrals, 0)

    def _weights(self, places: Array, shapes: Array, radius_m: float) -> Array:
        """Return `[places, shapes]` weighted sizes, for `[2, places]` coordinates."""
        scale = metres_per_degree(places[1]) / radius_m
        # Squared distances, in radii: to the nearest and farthest points of a shape's bounds, and its mean.
        nearest, farthest = np.zeros((2, places.shape[1], len(shapes)))
        mean = (scale**2).T @ self._variances[:, shapes]
        for axis, (at, factor) in enumerate(zip(places[:, :, None], scale[:, :, None], strict=True)):
            low = self._bounds[axis, shapes]
            high = self._bounds[axis + 2, shapes]
            to_middle = np.abs((low + high) / 2 - at)
            half_side = (high - low) / 2
            nearest += ((to_middle - half_side).clip(0) * factor) ** 2
            farthest += ((to_middle + half_side) * factor) ** 2
            mean += ((self._centroids[axis, shapes] - at) * factor) ** 2
        weights = (1 - mean) * self._sizes[shapes] * (farthest <= 1)
        rows, columns = np.nonzero((nearest < 1) & (farthest > 1))
        for first in range(0, len(rows), _BATCH_PAIRS):
            row = rows[first : first + _BATCH_PAIRS]
            column = columns[first : first + _BATCH_PAIRS]
            integrals = self._by_edges(places[:, row], scale[:, row], shapes[column])
            weights[row, column] = integrals * radius_m**self._dimension
        return np.asarray(weights)

    def sums_near(self, places: Array, amounts: Array, radius_m: float) -> Array:
        """Return `[places, columns]` sums of `[shapes, columns]` amounts, each times its shape's weighted m or m²."""
        places, repeats = np.unique(places, axis=0, return_inverse=True)
        sums = np.zeros((len(places), amounts.shape[1]))
        for rows, box in zip(*place_batches(places, radius_m), strict=True):
            shapes = self._tree.query(box)
            # A polygon that holds every disc of the batch gives half of each one's area.
            holds_all = holds_box(self._tree.geometries[shapes], box)
            sums[rows] = math.pi * radius_m**2 / 2 * amounts[shapes[holds_all]].sum(axis=0)
            shapes = shapes[~holds_all]
            if len(shapes):
                sums[rows] += self._weights(places[rows].T, shapes, radius_m) @ amounts[shapes]
        return sums[repeats]
