"""Where a city's roads lie and what its photos' vectors are like, to tell whether a later version is the same."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from garner_ray.arrays import Array, vector_matrix
from garner_ray.geo.cells import cell_numbers
from garner_ray.store.city import CityStore
from garner_ray.store.manifest import Shards

_PHOTO_CELLS = 256
_MIN_PHOTO_CELLS = 8
# Vectors are of another kind if their spread changes by this factor, or their mean moves by this share of it.
_SPREAD_RATIO = 3
_MEAN_SHIFT = 0.5
# The same places' vectors from two encoders have a correlation near 0.
_MIN_CORRELATION = 0.25


@dataclass(frozen=True)
class Footprint:
    """The number of roads in each H3 cell of a city, and the mean photo vectors of some cells."""

    cells: Array
    """The H3 cells that hold roads, sorted."""
    roads: Array
    """The number of roads in each."""
    photo_cells: Array
    """A sample of the cells that have photos. It goes by their hashes, so two versions sample mostly the same."""
    photo_means: Array
    """The mean photo vector in each of those."""

    @classmethod
    def of(cls, city: CityStore, roads: Shards, pooled: Shards | None) -> "Footprint":
        """Measure a city from its roads and their `pooled` photo vectors, one shard at a time."""
        cells = []
        means = pd.DataFrame()
        for shard, file in enumerate(roads):
            cells.append(cell_numbers(city.read_table(file, ["h3"])["h3"].to_pylist()))
            if pooled and pooled[shard].rows:
                photos = city.read_table(pooled[shard], ["row", "embedding"])
                vectors = pd.DataFrame(vector_matrix(photos["embedding"]))
                by_cell = vectors.groupby(cells[-1][photos["row"].to_numpy()]).mean()
                means = pd.concat([means, by_cell]) if len(means) else by_cell
                means = means.take(np.argsort(pd.util.hash_array(means.index.to_numpy()))[:_PHOTO_CELLS])
        distinct, counts = np.unique(np.concatenate(cells), return_counts=True)
        return cls(distinct, counts, means.index.to_numpy(distinct.dtype), means.to_numpy(np.float32))

    def share_within(self, other: "Footprint") -> float:
        """Return the share of the roads that lie in cells where the other has some."""
        return float(np.average(np.isin(self.cells, other.cells), weights=self.roads))

    def has_other_photo_vectors(self, other: "Footprint", *, is_encoder_known: bool) -> bool:
        """Whether the two cities' photo vectors seem to come from different encoders.

        They do if their widths, means or spreads differ or, with no encoder named, the same cells' are uncorrelated.
        """
        if self.photo_means.shape[1] != other.photo_means.shape[1]:
            return True
        count = min(len(self.photo_cells), len(other.photo_cells))
        if count < 2:
            return False
        narrow, wide = sorted(np.sqrt(one.photo_means.var(axis=0, ddof=1).sum()) for one in (self, other))
        shift = np.linalg.norm(self.photo_means.mean(axis=0) - other.photo_means.mean(axis=0))
        # The mean of few cells also moves by chance.
        if shift > wide * np.hypot(_MEAN_SHIFT, 2 / np.sqrt(count)):
            return True
        if count >= _MIN_PHOTO_CELLS and wide > _SPREAD_RATIO * narrow:
            return True
        _, here, there = np.intersect1d(self.photo_cells, other.photo_cells, return_indices=True)
        if is_encoder_known or len(here) < _MIN_PHOTO_CELLS:
            return False
        first, second = (means - means.mean(axis=0) for means in (self.photo_means[here], other.photo_means[there]))
        return bool((first * second).sum() < _MIN_CORRELATION * np.linalg.norm(first) * np.linalg.norm(second))
