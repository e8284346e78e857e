"""The default recipe's last step: each tower's output, smoothed over several ranges and joined."""

import numpy as np
import pyarrow as pa

from garner_ray.arrays import vector_column
from garner_ray.geometry import road_lines
from garner_ray.graphs.diffusion import GraphRows, neighbourhood
from garner_ray.graphs.smoothing import BothWays, smooth
from garner_ray.graphs.streets import along_streets, headings
from garner_ray.model.multiscale import NETWORK, STREET, MultiscaleShape
from garner_ray.store.city import StageStore
from garner_ray.store.manifest import Receipt, StoredFile
from garner_ray.store.sharded import ShardedGraph, shard_starts, split_by_shard, write_graph
from garner_ray.training.inputs import CityInputs
from garner_ray.training.rows import read_matrix


def write_streets(stage: StageStore, roads: list[StoredFile], *, topology: list[StoredFile]) -> Receipt:
    found = np.concatenate([headings(road_lines(stage.city.read_table(file, ["geometry"]))) for file in roads])
    graph = along_streets(ShardedGraph(stage.city, topology).whole(), found)
    return Receipt(tables={"streets": write_graph(stage, "streets", graph, shard_starts(roads))})


def mix_ranges(
    stage: StageStore,
    shard: int,
    *,
    inputs: CityInputs,
    shape: MultiscaleShape,
    streets: list[StoredFile],
    encoded: dict[str, list[StoredFile]],
) -> Receipt:
    """Each range reads a halo as wide as its hops."""
    city, starts = stage.city, shard_starts(streets)
    graphs: dict[str, GraphRows] = {
        STREET: ShardedGraph(city, streets),
        NETWORK: BothWays(ShardedGraph(city, inputs.graphs["topology"]), ShardedGraph(city, inputs.reversed_topology)),
    }
    parts = []
    for tower, ranges in shape.ranges.items():
        for over, hops in ranges.items():
            halo, graph, reach = neighbourhood(graphs[over], np.arange(starts[shard], starts[shard + 1]), max(hops))
            values = np.empty((len(halo), shape.width(tower)), dtype=np.float32)
            for number, places, rows in split_by_shard(halo, starts):
                values[places] = read_matrix(city, encoded[tower][number])[rows]
            parts.append(smooth(graph, values, hops, reach))
    return Receipt(tables=stage.write_tables(embeddings=pa.table({"embedding": vector_column(np.hstack(parts))})))
