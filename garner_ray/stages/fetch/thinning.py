"""Where to look for photos along some roads, and which of them to keep."""

import bisect
from collections import defaultdict
from itertools import product

import numpy as np
import pandas as pd
import shapely

from garner_ray.arrays import Array
from garner_ray.geo.lines import local_plane, points_every, street_numbers
from garner_ray.stages.fetch.services import Box

# This makes a tile much smaller than the largest box that Mapillary accepts.
_TILES_PER_DEGREE = 125
_SAMPLE_EVERY_M = 25

Tile = tuple[int, int]


def tile_box(tile: Tile) -> Box:
    """Return the bounds in degrees of a tile, which is given as its column and row."""
    x, y = tile
    return x / _TILES_PER_DEGREE, y / _TILES_PER_DEGREE, (x + 1) / _TILES_PER_DEGREE, (y + 1) / _TILES_PER_DEGREE


class Streets:
    """The roads of one shard, with the two directions of a street as one."""

    def __init__(self, lines: Array, reach_m: float) -> None:
        self._plane = local_plane(lines)
        self._reach_m = reach_m
        once = np.unique(street_numbers(lines), return_index=True)[1]
        self._lines = shapely.transform(shapely.normalize(lines[once]), self._plane, interleaved=False)

    def tiles(self) -> list[Tile]:
        """Return the tiles that lie within reach of a street."""
        points = points_every(self._lines, _SAMPLE_EVERY_M)
        steps = np.array([-1, 0, 1]) * (self._reach_m + _SAMPLE_EVERY_M / 2)
        found: set[Tile] = set()
        for offset in product(steps, steps):
            x, y = (points + offset).T
            degrees = np.column_stack(self._plane(x, y, inverse=True))
            tiles = np.unique(np.floor(degrees * _TILES_PER_DEGREE).astype(int), axis=0)
            found.update(map(tuple, tiles.tolist()))
        return sorted(found)

    def thin(self, photos: pd.DataFrame, spacing_m: float) -> pd.DataFrame:
        """Assign each photo to its nearest street, and return those with no better photo kept within `spacing_m`.

        Panoramas are best, since they show both sides; then the newest.
        """
        photos = photos.assign(is_whole_view=photos["is_pano"].eq(True).fillna(False))
        ranked = photos.sort_values(["is_whole_view", "captured_at", "image_id"], ascending=[False, False, True])
        points = shapely.points(np.column_stack(self._plane(ranked["lon"].to_numpy(), ranked["lat"].to_numpy())))
        near, streets = shapely.STRtree(self._lines).query_nearest(points, self._reach_m, all_matches=False)
        along_m = shapely.line_locate_point(self._lines[streets], points[near])
        taken: dict[int, list[float]] = defaultdict(list)
        kept = []
        for photo, street, at_m in zip(near.tolist(), streets.tolist(), along_m.tolist(), strict=True):
            place = bisect.bisect(taken[street], at_m)
            neighbours_m = taken[street][max(place - 1, 0) : place + 1]
            if all(abs(at_m - other) >= spacing_m for other in neighbours_m):
                taken[street].insert(place, at_m)
                kept.append(photo)
        return ranked.iloc[kept].drop(columns="is_whole_view")
