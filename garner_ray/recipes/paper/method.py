"""The paper recipe's functions. It samples the city uniformly, so each worker holds all features and graphs."""

from typing import Any

import numpy as np
import pyarrow as pa
import torch

from garner_ray.arrays import vector_column
from garner_ray.execution.executor import Executor
from garner_ray.execution.tasks import task
from garner_ray.network.matrices import with_self_loops
from garner_ray.network.sharded import Neighbours, ShardedGraph, propagate, shard_starts
from garner_ray.recipes.inputs import CityInputs, Sampling
from garner_ray.recipes.paper.model import Garner, Shape
from garner_ray.recipes.paper.sampling import SubgraphSampler
from garner_ray.recipes.parts import random_regular_graph, with_weights
from garner_ray.store.city import CityStore, StageStore
from garner_ray.store.manifest import Receipt, StoredFile, combine


def basis(executor: Executor, inputs: CityInputs, others: dict[str, CityInputs]) -> bytes | None:
    return None


def prepare(executor: Executor, inputs: CityInputs, basis: bytes | None) -> Receipt:
    return Receipt()


def new_model(inputs: CityInputs, prepared: Receipt | None = None) -> Garner:
    return Garner(Shape(len(inputs.vocabulary), inputs.image_dim, views=tuple(inputs.graphs)))


def new_sampler(
    city: CityStore, inputs: CityInputs, prepared: Receipt, sampling: Sampling, device: torch.device
) -> SubgraphSampler:
    features = torch.from_numpy(np.concatenate([inputs.features.rows(city, shard) for shard in inputs.shards]))
    negative_graph = None
    if sampling.negative_degree:
        negative_graph = with_self_loops(random_regular_graph(len(features), sampling.negative_degree, sampling.seed))
    graphs = {view: ShardedGraph(city, shards).whole() for view, shards in inputs.graphs.items()}
    return SubgraphSampler(features.to(device), graphs, negative_graph, sampling.sample_size, sampling.seed)


@task("embed_shard")
@torch.inference_mode()
def embed_shard(
    stage: StageStore, shard: int, *, inputs: CityInputs, features: Neighbours, model_file: StoredFile
) -> Receipt:
    city = stage.city
    model = with_weights(new_model(inputs), city.read_bytes(model_file))
    graphs = [ShardedGraph(city, shards).shard(shard) for shards in inputs.graphs.values()]
    rows = propagate(graphs, shard_starts(inputs.features.attributes), features.reader(city, shard))
    propagated = {
        view: model.transform(torch.from_numpy(values), torch.from_numpy(graph.sum(axis=1))[:, None], [view])[view]
        for view, graph, values in zip(inputs.graphs, graphs, rows, strict=True)
    }
    table = pa.table({"embedding": vector_column(model.embed(propagated).numpy())})
    return Receipt(tables=stage.write_tables(embeddings=table))


def embed(executor: Executor, inputs: CityInputs, prepared: Receipt, fitted: Receipt) -> Receipt:
    features = Neighbours.of(executor, list(inputs.graphs.values()), inputs.features)
    shared: dict[str, Any] = {"inputs": inputs, "features": features, "model_file": fitted.file("model")}
    return combine(executor.map("embedding roads", embed_shard, inputs.shards, **shared))
