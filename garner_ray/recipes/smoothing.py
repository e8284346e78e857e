"""Stores matrices that have a row for each road, and smooths a shard of one along streets or over all links."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from garner_ray.arrays import Array
from garner_ray.execution.tasks import task
from garner_ray.geo.lines import road_lines
from garner_ray.network.diffusion import GraphRows, UndirectedTopology, neighbourhood, smooth
from garner_ray.network.sharded import ShardedGraph, shard_starts, split_by_shard, write_graph
from garner_ray.network.streets import along_streets, headings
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
    forwards, backwards = inputs.graphs["topology"], inputs.reversed_topology
    return UndirectedTopology(ShardedGraph(city, forwards), ShardedGraph(city, backwards))


def smooth_shard(city: CityStore, matrix: list[StoredFile], shard: int, graph: GraphRows, hops: Sequence[int]) -> Array:
    """Return a shard of `matrix` smoothed over `graph` by each number of `hops`. It reads only shards within reach."""
    starts, stored = shard_starts(matrix), StoredMatrix(matrix)
    halo, subgraph, reach = neighbourhood(graph, np.arange(starts[shard], starts[shard + 1]), max(hops))
    pieces = [(at, stored.rows(city, number)[rows]) for number, at, rows in split_by_shard(halo, starts)]
    values = np.empty((len(halo), pieces[0][1].shape[1]), dtype=np.float32)
    for places, rows in pieces:
        values[places] = rows
    return smooth(subgraph, values, hops, reach)
