"""Stores points weighted by amounts, such as shops or metres of railway, and sums the amounts near each road."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import h3.api.basic_int as h3
import numpy as np
import shapely
from scipy import sparse

from garner_ray.arrays import Array
from garner_ray.geo.cells import cells_at
from garner_ray.geo.clipping import Window, nearest_longitudes, window_of
from garner_ray.geo.lines import road_lines
from garner_ray.geo.nearby import CUBES_IN_A_RADIUS, distinct_cubes, points_along, sums_near, to_lon_lat
from garner_ray.graphs.matrices import row_means
from garner_ray.store.city import CityStore, StageStore
from garner_ray.store.manifest import Receipt, Shards

RADII_M = (50, 200, 600)

_RESOLUTION = 7
# Each ring of H3 cells at that resolution is at least this wide, anywhere on Earth.
_RING_WIDTH_M = 870
# Points are binned into cubes of this size, which share an H3 cell: a lookup for each point would be too slow.
_CUBE_M = 100
_POINTS_PER_FILE = 200_000
# Sums within a narrow radius are averaged over steps along the road. For a wide one, its midpoint is enough.
_NARROW_M = 75
_STEP_M = 30
_MAX_STEPS = 8

Batch = tuple[Array, sparse.csr_array]
"""The Earth-centred (ECEF) coordinates of some points, and their amounts as a `[points, columns]` matrix."""


def _cells_of(points: Array) -> Array:
    centres, cubes = distinct_cubes(points, _CUBE_M)
    lon, lat = to_lon_lat(centres).T
    return np.asarray(cells_at(lon=lon, lat=lat, resolution=_RESOLUTION)[cubes])


def window_around(city: CityStore, roads: Shards) -> Window:
    """Return a lon/lat box that covers the roads and their `RADII_M`."""
    corners = []
    first_lon = None
    for shard in city.each_table(roads):
        lon_lat = shapely.get_coordinates(road_lines(shard))
        if first_lon is None:
            first_lon = lon_lat[0, 0]
        lon_lat = nearest_longitudes(lon_lat, first_lon)
        corners += [lon_lat.min(axis=0), lon_lat.max(axis=0)]
    return window_of(np.array(corners), 2 * max(RADII_M))


def bounds_around(city: CityStore, roads: Shards) -> tuple[float, float, float, float] | None:
    """Return a lon/lat box that covers the roads and their `RADII_M`, or None if it would cross the antimeridian."""
    window = window_around(city, roads)
    west, _, east, _ = window
    return window if west >= -180 and east <= 180 else None


class RoadPlaces:
    """The Earth-centred (ECEF) places at which roads are measured: their midpoints, and steps along them."""

    def __init__(self, lines: Array) -> None:
        self._middles = points_along(lines, math.inf)[0]
        self._steps, road, _ = points_along(lines, _STEP_M, _MAX_STEPS)
        self._means = row_means(sparse.csr_array((np.ones(len(road)), (road, np.arange(len(road))))))

    def all(self) -> Array:
        """Return every place, as `[places, 3]` coordinates."""
        return np.vstack([self._middles, self._steps])

    def measure(self, sums: Callable[[Array, float], Array], radii_m: Sequence[int]) -> Array:
        """Return `[radii, roads, columns]` values, from a function of places and a radius to `[places, columns]`."""
        by_radius = []
        for radius_m in radii_m:
            if radius_m <= _NARROW_M:
                by_radius.append(self._means @ sums(self._steps, radius_m))
            else:
                by_radius.append(sums(self._middles, radius_m))
        return np.stack(by_radius)


def one_hot(columns: Array, amounts: Array, count: int) -> sparse.csr_array:
    """Return a sparse `[points, count]` matrix, in which each point has its amount in its one column."""
    return sparse.csr_array((amounts.astype(np.float32), columns, np.arange(len(columns) + 1)), (len(columns), count))


def write_points(stage: StageStore, batches: Iterable[Batch]) -> Receipt:
    """Store weighted points in H3 order, so that a shard of roads needs only the files near it."""
    batches = [batch for batch in batches if len(batch[0])]
    if not batches:
        return Receipt(tables={"things": []}, facts={"cells": []})
    points = np.vstack([at for at, _ in batches])
    amounts = sparse.vstack([of for _, of in batches], format="csr")
    cells = _cells_of(points)
    order = np.argsort(cells, kind="stable")
    files = []
    held = []
    for rows in np.array_split(order, math.ceil(len(order) / _POINTS_PER_FILE)):
        part = amounts[rows].astype(np.float32)
        arrays = {"points": points[rows], "cells": cells[rows], "amounts": part.data, "columns": part.indices}
        files.append(stage.write_arrays("things", **arrays, starts=part.indptr))
        held.append(np.unique(cells[rows]).tolist())
    return Receipt(tables={"things": files}, facts={"cells": held})


@dataclass(frozen=True)
class WeightedPoints:
    """Stored points, each with an amount for every one of `names`, which can be summed around roads."""

    names: Sequence[str]
    files: Shards
    cells: list[list[int]]
    """The H3 cells that each file has points in."""

    @classmethod
    def of(cls, names: Sequence[str], written: Sequence[Receipt]) -> "WeightedPoints":
        """Gather the points from the receipts that `write_points` returned."""
        files = [file for receipt in written for file in receipt.tables["things"]]
        return cls(names, files, [cells for receipt in written for cells in receipt.facts["cells"]])

    def _read(self, city: CityStore, places: Array, radius_m: float) -> Batch:
        """Read the points in the H3 cells that lie within `radius_m` of the places."""
        rings = math.ceil((radius_m * (1 + 1 / CUBES_IN_A_RADIUS) + 2 * _CUBE_M) / _RING_WIDTH_M)
        halo = {cell for centre in np.unique(_cells_of(places)).tolist() for cell in h3.grid_disk(centre, rings)}
        points = [np.empty((0, 3))]
        amounts = [sparse.csr_array((0, len(self.names)), dtype=np.float32)]
        for file, cells in zip(self.files, self.cells, strict=True):
            near = halo.intersection(cells)
            if near:
                stored = city.read_arrays(file)
                rows = np.isin(stored["cells"], list(near))
                parts = (stored["amounts"], stored["columns"], stored["starts"])
                points.append(stored["points"][rows])
                amounts.append(sparse.csr_array(parts, (len(rows), len(self.names)))[rows])
        return np.vstack(points), sparse.vstack(amounts, format="csr")

    def sums(self, city: CityStore, roads: RoadPlaces, radii_m: Sequence[int]) -> Array:
        """Return `[radii, roads, names]` distance-weighted sums of the amounts around each road."""
        nearby = self._read(city, roads.all(), max(radii_m))
        return roads.measure(lambda places, radius_m: sums_near(places, *nearby, radius_m), radii_m)
