"""The features from which `predict` learns, and the weights with which labelled neighbours inform a road."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse
from scipy.spatial import KDTree

from garner_ray.arrays import Array
from garner_ray.probes.stored import StoredArray

# A distance that keeps roads of different groups from ever being neighbours.
_APART_M = 1e8
# Scales the heading in neighbour searches: roads that run opposite ways count as twice this far apart.
_HEADING_M = 40
_SOFTENING_M = 30  # Added to every distance, so that no neighbour's weight is infinite.


@dataclass(frozen=True)
class RoadFeatures:
    """Everything that is known of some roads apart from their labels. Every array has a row for each road."""

    vectors: StoredArray
    """The embedding. It has no columns where it is withheld."""
    columns: StoredArray
    """`[roads, columns]`: the inputs, with NaN where one is unknown."""
    names: list[str]
    """The names of the `columns`. Each starts with its kind, as in `attributes.lanes`."""
    places: StoredArray
    """Each road's midpoint, in metres from the Earth's centre."""
    headings: StoredArray
    """Each road's direction, as a unit vector of east and north."""
    lengths_m: StoredArray
    segments: StoredArray
    """An id that the two directions of a street between two junctions share."""
    ways: StoredArray
    """An id shared along an OSM way, or else a named street within a district. Labels often cover a whole way."""
    streets: StoredArray
    """An id that all roads of one name share."""
    road_classes: StoredArray
    districts: StoredArray
    transferred: StoredArray
    """What another city's labels predict for each road. It has no columns where there is no such city."""

    def __len__(self) -> int:
        return len(self.places)

    @property
    def arrays(self) -> dict[str, Any]:
        """The fields that have a row for each road, by name."""
        return {name: array for name, array in vars(self).items() if name != "names"}

    def take(self, rows: Array) -> "RoadFeatures":
        """Return the roads at these rows, or under this mask."""
        return replace(self, **{name: array[rows] for name, array in self.arrays.items()})

    def keeping(self, names: list[str]) -> "RoadFeatures":
        """Return the roads with only these columns, in this order."""
        return replace(self, columns=self.columns[:, [self.names.index(name) for name in names]], names=names)

    def without_inputs(self) -> "RoadFeatures":
        """Return the roads without their embedding and inputs. That is all that `neighbourhoods` reads."""
        return replace(self.keeping([]), vectors=self.vectors[:, :0], transferred=self.transferred[:, :0])

    def of_kinds(self, *kinds: str) -> "RoadFeatures":
        """Return the roads with only the columns of these kinds, such as `attributes`."""
        return self.keeping([name for name in self.names if name.partition(".")[0] in kinds])


class Neighbours(NamedTuple):
    """The labelled roads that lie nearest to each of some roads."""

    weights: sparse.csr_array
    """`[roads, labelled roads]`: inverse-distance weights. A row adds up to 1, or to 0 if it has no neighbour."""
    distance_m: Array
    """The distance to each road's nearest neighbour. It is infinite if there is none."""

    def mean(self, values: Array) -> Array:
        """Return each road's weighted mean of `values`, which has a row for each labelled road."""
        return np.asarray(self.weights @ values)


class Neighbourhoods(NamedTuple):
    """The nearest labelled roads on the same way, on the same street, of the same class, close by and in the area."""

    way: Neighbours
    street: Neighbours
    road_class: Neighbours
    close: Neighbours
    area: Neighbours


def _nearest(query: Array, train: Array, *, count: int, power: int) -> Neighbours:
    """Return each query point's `count` nearest `train` points, with weights that fall by a `power` of the distance."""
    distance_m, rows = KDTree(train).query(query, list(range(1, count + 1)), distance_upper_bound=_APART_M / 2)
    weights = (distance_m + _SOFTENING_M) ** -float(power)
    weights /= weights.sum(axis=1, keepdims=True).clip(1e-300)
    # A missing neighbour has a row past the last, and a weight of 0.
    cells = (np.repeat(np.arange(len(query)), count), rows.clip(max=len(train) - 1).ravel())
    return Neighbours(sparse.csr_array((weights.ravel(), cells), shape=(len(query), len(train))), distance_m[:, 0])


def neighbourhoods(query: RoadFeatures, train: RoadFeatures) -> Neighbourhoods:
    """Find the `train` roads in each neighbourhood of each `query` road."""

    def within(roads: RoadFeatures, groups: Array) -> Array:
        """Return points that are near each other only if their roads are of one group."""
        return np.column_stack([roads.places, _HEADING_M * roads.headings, _APART_M * groups])

    return Neighbourhoods(
        way=_nearest(within(query, query.ways), within(train, train.ways), count=4, power=2),
        street=_nearest(within(query, query.streets), within(train, train.streets), count=6, power=1),
        road_class=_nearest(within(query, query.road_classes), within(train, train.road_classes), count=10, power=1),
        close=_nearest(query.places, train.places, count=8, power=2),
        area=_nearest(query.places, train.places, count=40, power=1),
    )
