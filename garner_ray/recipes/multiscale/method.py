"""The multiscale recipe's functions. Each works on a few H3 shards at a time, and never holds the whole city."""

from functools import partial
from typing import Any

import numpy as np
import torch

from garner_ray.arrays import Array
from garner_ray.execution.executor import Executor
from garner_ray.execution.tasks import task
from garner_ray.network.matrices import row_means, with_self_loops
from garner_ray.network.sharded import Neighbours, ShardedGraph
from garner_ray.recipes.inputs import CityInputs, Sampling
from garner_ray.recipes.multiscale.model import PHOTOS, MultiscaleGarner, ShardRows, ShardStream, TowerSampler
from garner_ray.recipes.multiscale.per_shard import fit_basis, gather_rows, mix_ranges, model_shape, reduce_shard
from garner_ray.recipes.parts import OWN, random_regular_graph, with_weights
from garner_ray.recipes.products import SparseRows
from garner_ray.recipes.smoothing import StoredMatrix, write_matrix, write_streets
from garner_ray.store.city import CityStore, StageStore
from garner_ray.store.manifest import Receipt, StoredFile, combine


def basis(executor: Executor, inputs: CityInputs, others: dict[str, CityInputs]) -> bytes | None:
    features = {name: other.features for name, other in others.items()}
    fitted = executor.one("finding principal components", fit_basis, inputs.features, others=features)
    return executor.stage.city.read_bytes(fitted.file("basis"))


def prepare(executor: Executor, inputs: CityInputs, basis: bytes | None) -> Receipt:
    assert basis is not None
    file = executor.stage.write_bytes("basis", basis, extension="safetensors")
    reduced = executor.map("reducing features", reduce_shard, inputs.shards, features=inputs.features, basis_file=file)
    rows = Neighbours.of(executor, list(inputs.graphs.values()), StoredMatrix(combine(reduced).tables["reduced"]))
    gathered = executor.map("gathering neighbourhoods", gather_rows, inputs.shards, inputs=inputs, reduced=rows)
    return combine([Receipt(tables={"basis": [file]}), *gathered])


def new_model(inputs: CityInputs, prepared: Receipt) -> MultiscaleGarner:
    return MultiscaleGarner(model_shape(inputs))


def _view_rows(city: CityStore, inputs: CityInputs, prepared: Receipt, tower: str, shard: int) -> dict[str, Array]:
    rows = StoredMatrix(prepared.tables[f"{tower}_rows"]).rows(city, shard)
    return dict(zip([OWN, *inputs.graphs], np.split(rows, 1 + len(inputs.graphs), axis=1), strict=True))


def _load_shard(city: CityStore, inputs: CityInputs, prepared: Receipt, tower: str, shard: int) -> ShardRows:
    topology = ShardedGraph(city, inputs.graphs["topology"])
    links = topology.shard(shard)[:, topology.starts[shard] : topology.starts[shard + 1]]
    eligible = np.arange(links.shape[0])
    if tower == PHOTOS and inputs.features.pooled:
        eligible = city.read_table(inputs.features.pooled[shard], ["row"])["row"].to_numpy()
    return ShardRows(_view_rows(city, inputs, prepared, tower, shard), eligible, (links + links.T).tocsr())


def new_sampler(
    city: CityStore, inputs: CityInputs, prepared: Receipt, sampling: Sampling, device: torch.device
) -> TowerSampler:
    streams = {}
    for tower in model_shape(inputs).ranges:
        eligible = (tower == PHOTOS and inputs.features.pooled) or inputs.features.attributes
        counts = np.array([file.rows for file in eligible])
        size = int(min(sampling.sample_size, counts.sum()))
        negative_graph = None
        if sampling.negative_degree:
            regular = random_regular_graph(size, sampling.negative_degree, sampling.seed)
            negative_graph = SparseRows.of(row_means(with_self_loops(regular)), device)
        load = partial(_load_shard, city, inputs, prepared, tower)
        streams[tower] = ShardStream(load, counts, negative_graph, size, sampling.seed, device)
    return TowerSampler(streams, sampling.seed)


@task("encode_shard")
@torch.inference_mode()
def encode_shard(
    stage: StageStore, shard: int, *, inputs: CityInputs, prepared: Receipt, model_file: StoredFile
) -> Receipt:
    model = with_weights(new_model(inputs, prepared), stage.city.read_bytes(model_file))
    tables = {}
    for name, tower in model.towers.items():
        rows = _view_rows(stage.city, inputs, prepared, name, shard)
        encoded = tower.embed({view: torch.tensor(values) for view, values in rows.items()})
        tables[name] = [write_matrix(stage, f"{name}_encoded", encoded.numpy())]
    return Receipt(tables=tables)


def embed(executor: Executor, inputs: CityInputs, prepared: Receipt, fitted: Receipt) -> Receipt:
    shared: dict[str, Any] = {"inputs": inputs, "prepared": prepared, "model_file": fitted.file("model")}
    encoded = combine(executor.map("encoding roads", encode_shard, inputs.shards, **shared)).tables
    streets = executor.one("following streets", write_streets, inputs.roads, topology=inputs.graphs["topology"])
    shared = {"inputs": inputs, "shape": model_shape(inputs), "streets": streets.tables["streets"], "encoded": encoded}
    return combine(executor.map("mixing ranges", mix_ranges, inputs.shards, **shared))
