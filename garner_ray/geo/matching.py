"""Matches photos to the roads within a radius of them, in metres on the ground."""

import math

import h3.api.basic_int as h3
import numpy as np
import shapely
from pyproj import Proj

from garner_ray.arrays import Array
from garner_ray.geo.cells import HALO_RESOLUTION, cells_at, parents
from garner_ray.geo.lines import plane_at, points_every

# Each H3 cell of this resolution, about 45 km across, has its own map projection.
_PLANE_RESOLUTION = 4
_SAMPLE_EVERY_M = 100
# Each ring of H3 cells widens the halo by at least this much, anywhere on Earth.
_RING_WIDTH_M = 330


class RoadMatcher:
    """Matches photos to the roads of one shard."""

    def __init__(self, lines: Array, road_cells: Array, radius_m: float) -> None:
        self._radius_m = radius_m
        self._areas = []
        areas = parents(road_cells, _PLANE_RESOLUTION)
        for area in np.unique(areas).tolist():
            roads = np.flatnonzero(areas == area)
            lat, lon = h3.cell_to_latlng(area)
            plane = plane_at(lon=lon, lat=lat)
            projected = shapely.transform(lines[roads], plane, interleaved=False)
            self._areas.append((roads, projected, plane, self._halo(projected, plane)))
        self.halo: Array = np.unique(np.concatenate([halo for *_, halo in self._areas]))
        """The halo: every H3 cell, at `HALO_RESOLUTION`, in which a matching photo can lie."""

    def _halo(self, projected: Array, plane: Proj) -> Array:
        """Return the H3 cells that lie within the radius of some lines, which are in metres on the `plane`."""
        samples = points_every(projected, _SAMPLE_EVERY_M)
        snapped = np.unique(np.round(samples / _SAMPLE_EVERY_M) @ [1, 1j]) * _SAMPLE_EVERY_M
        lon, lat = plane(snapped.real, snapped.imag, inverse=True)
        crossed = np.unique(cells_at(lon=lon, lat=lat, resolution=HALO_RESOLUTION)).tolist()
        rings = math.ceil((self._radius_m + 1.25 * _SAMPLE_EVERY_M) / _RING_WIDTH_M)
        return np.unique([cell for centre in crossed for cell in h3.grid_disk(centre, rings)])

    def match(self, *, lon: Array, lat: Array, cells: Array) -> tuple[Array, Array, Array]:
        """Return the photo index, road index and distance in metres of each match, sorted by road, then photo."""
        found = []
        for roads, projected, plane, halo in self._areas:
            near = np.flatnonzero(np.isin(cells, halo))
            points = shapely.points(np.column_stack(plane(lon[near], lat[near])))
            photo, road = shapely.STRtree(projected).query(points, "dwithin", distance=self._radius_m)
            found.append((near[photo], roads[road], shapely.distance(points[photo], projected[road])))
        photo, road, distance_m = map(np.concatenate, zip(*found, strict=True))
        order = np.lexsort((photo, road))
        return photo[order], road[order], distance_m[order]
