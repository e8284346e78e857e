"""All that is known of each road before it has a label, and how the labels of other roads reach it."""

from dataclasses import dataclass, fields, replace

import numpy as np
from scipy import sparse
from scipy.spatial import KDTree

from garner_ray.arrays import Array

# A distance that keeps roads of different groups from ever being neighbours.
_APART_M = 1e8
# Roads that run opposite ways count as twice this far apart.
_HEADING_M = 40
_SOFTENING_M = 30


@dataclass(frozen=True)
class Evidence:
    """Every array has a row for each road."""

    vectors: Array
    """The embedding. It has no columns where it is withheld."""
    columns: Array
    names: list[str]
    """The names of the `columns`. Each starts with its kind, as in `attributes.lanes`."""
    places: Array
    """In metres from the Earth's centre."""
    headings: Array
    """East and north, of length 1."""
    segments: Array
    """Equal for the two directions of a street between two junctions."""
    ways: Array
    """Equal along an OSM way, or else along a named street within a district. Labels often come a way at a time."""
    streets: Array
    """Equal for roads of one name."""
    road_classes: Array
    districts: Array
    transferred: Array
    """What another city's labels predict for each road. It has no columns where there is no such city."""

    def __len__(self) -> int:
        return len(self.places)

    def take(self, rows: Array) -> "Evidence":
        return replace(self, **{f.name: getattr(self, f.name)[rows] for f in fields(self) if f.name != "names"})

    def keeping(self, names: list[str]) -> "Evidence":
        return replace(self, columns=self.columns[:, [self.names.index(name) for name in names]], names=names)

    def of_kinds(self, *kinds: str) -> "Evidence":
        return self.keeping([name for name in self.names if name.partition(".")[0] in kinds])


def _nearest(asked: Array, known: Array, count: int, power: int) -> tuple[sparse.csr_array, Array]:
    """Weights that fall with distance and add up to 1, or to 0 where no road qualifies; and the least distance."""
    distance_m, rows = KDTree(known).query(asked, list(range(1, count + 1)), distance_upper_bound=_APART_M / 2)
    weights = (distance_m + _SOFTENING_M) ** -float(power)
    weights /= weights.sum(axis=1, keepdims=True).clip(1e-300)
    cells = (np.repeat(np.arange(len(asked)), count), rows.clip(max=len(known) - 1).ravel())
    return sparse.csr_array((weights.ravel(), cells), shape=(len(asked), len(known))), distance_m[:, 0]


def neighbours(asked: Evidence, known: Evidence) -> list[tuple[sparse.csr_array, Array]]:
    """`_nearest` on the same way, on the same street, of the same class, close by, and in the wider area."""

    def along(roads: Evidence, group: Array) -> Array:
        return np.column_stack([roads.places, _HEADING_M * roads.headings, _APART_M * group])

    return [
        _nearest(along(asked, asked.ways), along(known, known.ways), 4, 2),
        _nearest(along(asked, asked.streets), along(known, known.streets), 6, 1),
        _nearest(along(asked, asked.road_classes), along(known, known.road_classes), 10, 1),
        _nearest(asked.places, known.places, 8, 2),
        _nearest(asked.places, known.places, 40, 1),
    ]
