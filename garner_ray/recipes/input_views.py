"""Every scaled input of a road, beside its means along the street, over the surroundings and over similar roads."""

from typing import Any

import numpy as np

from garner_ray.arrays import Array
from garner_ray.execution.executor import Executor
from garner_ray.execution.tasks import task
from garner_ray.graphs.sharded import Neighbours, ShardedGraph
from garner_ray.recipes.inputs import CityInputs
from garner_ray.recipes.parts import SIMILARITY, TOPOLOGY
from garner_ray.recipes.scaling import Scaling
from garner_ray.recipes.smoothing import (
    StoredMatrix,
    similar_means,
    smooth_shard,
    undirected_topology,
    write_matrix,
    write_streets,
)
from garner_ray.store.city import CityStore, StageStore
from garner_ray.store.manifest import Receipt, Shards, StoredFile, combine

STREET_HOPS = 8
AROUND_HOPS = 12
# A factor for each view. Means vary less than their inputs, but the mean of similar roads adds little that is new.
VIEW_GAINS = (1.4, 1.7, 0.5)


@task("scale_shard")
def scale_shard(stage: StageStore, shard: int, *, inputs: CityInputs, scaling: StoredFile) -> Receipt:
    """Store the scaled inputs that describe a shard's roads themselves, as opposed to their areas."""
    rows = Scaling(stage.city.read_arrays(scaling)).rows(stage.city, inputs, shard, "road", "vector")
    return Receipt(tables={"scaled": [write_matrix(stage, "scaled", rows)]})


@task("gather_views")
def gather_views(
    stage: StageStore,
    shard: int,
    *,
    inputs: CityInputs,
    scaling: StoredFile,
    scaled: Shards,
    streets: Shards,
    similar: Neighbours | None,
) -> Receipt:
    """Store, as `rows`, each road's own inputs, those of its area, and then its three views."""
    city = stage.city
    own = StoredMatrix(scaled).rows(city, shard)
    along_street = smooth_shard(city, scaled, shard, ShardedGraph(city, streets), [STREET_HOPS])
    around = smooth_shard(city, scaled, shard, undirected_topology(city, inputs), [AROUND_HOPS])
    of_similar = similar_means(city, inputs, shard, similar) if similar else np.zeros_like(own)
    views = [along_street, around, of_similar]
    area = Scaling(city.read_arrays(scaling)).rows(city, inputs, shard, "area")
    weighted = [view * gain for view, gain in zip(views, VIEW_GAINS, strict=True)]
    rows = np.hstack([own, area, *weighted]).astype(np.float16)
    return Receipt(tables={"rows": [stage.write_arrays("rows", rows=rows)]})


def store_views(executor: Executor, inputs: CityInputs, scaling: StoredFile) -> Receipt:
    """Store every road's inputs and views under a fitted `scaling`, for `read_views`."""
    shared: dict[str, Any] = {"inputs": inputs, "scaling": scaling}
    scaled = combine(executor.map("scaling inputs", scale_shard, inputs.shards, **shared)).tables["scaled"]
    streets = executor.one("following streets", write_streets, inputs.roads, topology=inputs.graphs[TOPOLOGY])
    similarity = inputs.graphs.get(SIMILARITY)
    similar = None if similarity is None else Neighbours.of(executor, [similarity], StoredMatrix(scaled))
    shared |= {"scaled": scaled, "streets": streets.tables["streets"], "similar": similar}
    gathered = executor.map("gathering views", gather_views, inputs.shards, **shared)
    return combine([Receipt(tables={"basis": [scaling]}), *gathered])


def read_views(city: CityStore, inputs: CityInputs, stored: Receipt, shard: int) -> tuple[Array, Array]:
    """Return a shard's inputs and views, and the Fourier features of its roads' positions."""
    place = Scaling(city.read_arrays(stored.file("basis"))).rows(city, inputs, shard, "place")
    return city.read_arrays(stored.tables["rows"][shard])["rows"].astype(np.float32), place
