"""Stores matrices that have a row for each road, and smooths a shard of one along streets or over all links."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from garner_ray.arrays import Array
from garner_ray.execution.tasks import task
from garner_ray.geo.lines import road_lines
from garner_ray.graphs.diffusion import GraphRows, UndirectedTopology, neighbourhood, smooth
from garner_ray.graphs.sharded import ShardedGraph, shard_starts, split_by_shard, write_graph
from garner_ray.graphs.streets import along_streets, headings
from garner_ray.recipes.inputs import CityInputs
from garner_ray.store.city import CityStore, StageStore
from garner_ray.store.manifest import Receipt, StoredFile


def write_matrix(stage: StageStore, name: str, matrix: Array) -> StoredFile:
    return stage.write_arrays(name, rows=matrix.astype(np.float32, copy=False))


@dataclass(frozen=True)
class StoredMatrix:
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
    forwards = inputs.graphs["topology"]
    backwards = inputs.reversed_topology
    return UndirectedTopology(ShardedGraph(city, forwards), ShardedGraph(city, backwards))


def read_rows(city: CityStore, matrix: list[StoredFile], rows: Array) -> Array:
    """Return some rows of a stored matrix. It reads only the shards that hold them, and one at a time."""
    stored = StoredMatrix(matrix)
    values = None
    for shard, places, within in split_by_shard(rows, shard_starts(matrix)):
        found = stored.rows(city, shard)[within]
        values = np.empty((len(rows), found.shape[1]), dtype=np.float32) if values is None else values
        values[places] = found
    assert values is not None
    return values


def smooth_shard(city: CityStore, matrix: list[StoredFile], shard: int, graph: GraphRows, hops: Sequence[int]) -> Array:
    """Return a shard of `matrix` smoothed over `graph` by each number of `hops`. It reads only shards within reach."""
    halo, subgraph, reach = neighbourhood(graph, np.arange(*shard_starts(matrix)[shard : shard + 2]), max(hops))
    return smooth(subgraph, read_rows(city, matrix, halo), hops, reach)
