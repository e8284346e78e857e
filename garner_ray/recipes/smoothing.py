"""Stores matrices that have a row for each road, and averages a shard of one over the graphs of roads."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from garner_ray.arrays import Array
from garner_ray.execution.tasks import task
from garner_ray.geo.lines import road_lines
from garner_ray.graphs.diffusion import GraphRows, UndirectedTopology, neighbourhood, smooth
from garner_ray.graphs.matrices import row_means
from garner_ray.graphs.sharded import Neighbours, ShardedGraph, propagate, shard_starts, split_by_shard, write_graph
from garner_ray.graphs.streets import along_streets, headings
from garner_ray.recipes.inputs import CityInputs
from garner_ray.store.city import CityStore, StageStore
from garner_ray.store.manifest import Receipt, StoredFile


def write_matrix(stage: StageStore, name: str, matrix: Array) -> StoredFile:
    """Store one shard of a matrix as float32, for `StoredMatrix` to read."""
    return stage.write_arrays(name, rows=matrix.astype(np.float32, copy=False))


@dataclass(frozen=True)
class StoredMatrix:
    """A matrix with a row for each road, stored as one file for each shard."""

    shards: list[StoredFile]

    def rows(self, city: CityStore, shard: int) -> Array:
        return city.read_arrays(self.shards[shard])["rows"]


@task("write_streets")
def write_streets(stage: StageStore, roads: list[StoredFile], *, topology: list[StoredFile]) -> Receipt:
    """Store the graph that averages each road with its linked roads, weighting straight continuations most."""
    bearings = np.concatenate([headings(road_lines(stage.city.read_table(file, ["geometry"]))) for file in roads])
    graph = along_streets(ShardedGraph(stage.city, topology).whole(), bearings)
    return Receipt(tables={"streets": write_graph(stage, "streets", graph, shard_starts(roads))})


def undirected_topology(city: CityStore, inputs: CityInputs) -> GraphRows:
    """Return the graph that averages each road with all that it links to or from. Its shards load on demand."""
    forwards = inputs.graphs["topology"]
    backwards = inputs.reversed_topology
    return UndirectedTopology(ShardedGraph(city, forwards), ShardedGraph(city, backwards))


def similar_means(city: CityStore, inputs: CityInputs, shard: int, similar: Neighbours) -> Array:
    """Return, for a shard's roads, the mean of a matrix's rows over their neighbours in the similarity graph."""
    graph = row_means(ShardedGraph(city, inputs.graphs["similarity"]).shard(shard))
    return propagate([graph], shard_starts(inputs.roads), similar.reader(city, shard))[0]


def read_rows(city: CityStore, matrix: list[StoredFile], rows: Array) -> Array:
    """Return some rows of a stored matrix. It reads only the shards that hold them, and one at a time."""
    stored = StoredMatrix(matrix)
    values = None
    for shard, places, within in split_by_shard(rows, shard_starts(matrix)):
        found = stored.rows(city, shard)[within]
        if values is None:
            values = np.empty((len(rows), found.shape[1]), dtype=np.float32)
        values[places] = found
    assert values is not None
    return values


def smooth_shard(city: CityStore, matrix: list[StoredFile], shard: int, graph: GraphRows, hops: Sequence[int]) -> Array:
    """Return a shard of `matrix` smoothed over `graph` by each number of `hops`. It reads only shards within reach."""
    starts = shard_starts(matrix)
    halo, subgraph, reach = neighbourhood(graph, np.arange(starts[shard], starts[shard + 1]), max(hops))
    return smooth(subgraph, read_rows(city, matrix, halo), hops, reach)
