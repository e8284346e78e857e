"""Embeds with a multiscale model. Each tower averages its three views, and is then smoothed over several ranges."""

from typing import Any

import numpy as np
import pyarrow as pa

from garner_ray.arrays import vector_column
from garner_ray.execution.executor import Executor
from garner_ray.execution.tasks import task
from garner_ray.graphs.matrices import row_means
from garner_ray.graphs.sharded import Features, Neighbours, ShardedGraph, propagate, shard_starts
from garner_ray.recipes.inputs import CityInputs
from garner_ray.recipes.parts import TOPOLOGY
from garner_ray.recipes.smoothing import StoredMatrix, smooth_shard, undirected_topology, write_matrix, write_streets
from garner_ray.store.city import StageStore
from garner_ray.store.manifest import Receipt, Shards, StoredFile, combine

# The weight of a road's own photo vector in each view. Photos are sparse, so a plain mean would dilute it.
_OWN_PHOTO_SHARE = 0.5


@task("reduce_shard")
def reduce_shard(stage: StageStore, shard: int, *, features: Features, basis_file: StoredFile) -> Receipt:
    """Store a shard's `[X, C]`, centred and with C reduced by PCA. Without photos, a road's C is 0: the mean."""
    basis = stage.city.read_arrays(basis_file)
    parts = [features.road_attributes(stage.city, shard) - basis["attribute_mean"]]
    if features.pooled:
        parts.append(np.zeros((len(parts[0]), basis["photo_components"].shape[1])))
        if features.pooled[shard].rows:
            rows, vectors = features.appearance(stage.city, shard)
            parts[1][rows] = (vectors - basis["photo_mean"]) @ basis["photo_components"]
    return Receipt(tables={"reduced": [write_matrix(stage, "reduced", np.hstack(parts))]})


def prepare(executor: Executor, inputs: CityInputs, basis: bytes | None) -> Receipt:
    """Store every road's `[X, C]`, centred and reduced as the model's basis says."""
    assert basis is not None
    file = executor.stage.write_bytes("basis", basis, extension="safetensors")
    reduced = executor.map("reducing features", reduce_shard, inputs.shards, features=inputs.features, basis_file=file)
    return combine(reduced)


@task("encode_towers")
def encode_towers(
    stage: StageStore, shard: int, *, inputs: CityInputs, reduced: Neighbours, model_file: StoredFile
) -> Receipt:
    """Store each tower's output: the mean over the views of `PReLU(M·features·Θ + b)`."""
    city = stage.city
    weights = city.read_arrays(model_file)
    split = len(inputs.vocabulary)
    graphs = [row_means(ShardedGraph(city, shards).shard(shard)) for shards in inputs.graphs.values()]
    means = propagate(graphs, shard_starts(inputs.roads), reduced.reader(city, shard))
    towers = {"attributes": [mean[:, :split] for mean in means]}
    if inputs.features.pooled:
        own = reduced.matrix.rows(city, shard)[:, split:]
        towers["photos"] = [(1 - _OWN_PHOTO_SHARE) * mean[:, split:] + _OWN_PHOTO_SHARE * own for mean in means]
    tables = {}
    for tower, views in towers.items():
        encoded = []
        for view, rows in zip(inputs.graphs, views, strict=True):
            sums = rows @ weights[f"{tower}.{view}.weight"] + weights[f"{tower}.{view}.bias"]
            encoded.append(np.where(sums > 0, sums, weights[f"{tower}.{view}.slope"] * sums))
        tables[tower] = [write_matrix(stage, f"{tower}_encoded", np.mean(encoded, axis=0))]
    return Receipt(tables=tables)


@task("mix_ranges")
def mix_ranges(
    stage: StageStore, shard: int, *, inputs: CityInputs, streets: Shards, encoded: dict[str, Shards]
) -> Receipt:
    """Store a shard's embeddings: each tower's output after several numbers of hops, side by side."""
    city = stage.city
    network = undirected_topology(city, inputs)
    parts = [
        smooth_shard(city, encoded["attributes"], shard, ShardedGraph(city, streets), (0, 12)),
        smooth_shard(city, encoded["attributes"], shard, network, (12, 32)),
    ]
    if "photos" in encoded:
        parts.append(smooth_shard(city, encoded["photos"], shard, network, (0, 12)))
    return Receipt(tables=stage.write_tables(embeddings=pa.table({"embedding": vector_column(np.hstack(parts))})))


def embed(executor: Executor, inputs: CityInputs, prepared: Receipt, fitted: Receipt) -> Receipt:
    """Encode every shard with the model in `fitted`, and then smooth the encodings over the road network."""
    reduced = Neighbours.of(executor, list(inputs.graphs.values()), StoredMatrix(prepared.tables["reduced"]))
    shared: dict[str, Any] = {"inputs": inputs, "reduced": reduced, "model_file": fitted.file("model")}
    encoded = combine(executor.map("encoding roads", encode_towers, inputs.shards, **shared)).tables
    streets = executor.one("following streets", write_streets, inputs.roads, topology=inputs.graphs[TOPOLOGY])
    shared = {"inputs": inputs, "streets": streets.tables["streets"], "encoded": encoded}
    return combine(executor.map("mixing ranges", mix_ranges, inputs.shards, **shared))
