"""A city's directed roads in metres, with the junctions that link them."""

from dataclasses import dataclass

import numpy as np
import shapely

from garner_ray.arrays import Array


@dataclass(frozen=True)
class RoadNetwork:
    """What a route is matched to. Each array has a row for each road."""

    tree: shapely.STRtree
    """The spatial index of the roads' lines, in metres."""
    junctions: Array
    """`[roads, 2]`: the numbers of the junctions at which each road starts and ends."""
    is_oneway: Array
    """Whether no other road runs back along the same line."""

    def is_within(self, shapes: Array, distance_m: float) -> Array:
        """Return whether each shape lies within the distance of some road."""
        near = self.tree.query(shapes, "dwithin", distance=distance_m)[0]
        return np.bincount(near, minlength=len(shapes)) > 0
