"""The paper recipe's functions. It samples the city uniformly, so each worker holds all features and graphs."""

from typing import Any

import numpy as np
import pyarrow as pa
import torch

from garner_ray.arrays import Array, vector_column
from garner_ray.execution.executor import Executor
from garner_ray.execution.tasks import task
from garner_ray.graphs.matrices import with_self_loops
from garner_ray.graphs.sharded import Neighbours, ShardedGraph, propagate, shard_starts
from garner_ray.recipes.inputs import CityInputs
from garner_ray.recipes.paper.model import Garner, Shape
from garner_ray.recipes.paper.sampling import SubgraphSampler
from garner_ray.recipes.paper.settings import Settings
from garner_ray.recipes.parts import random_regular_graph, with_weights
from garner_ray.store.city import CityStore, StageStore
from garner_ray.store.manifest import Receipt, StoredFile, combine


def basis(executor: Executor, cities: dict[str, CityInputs], settings: Settings, start: bytes | None) -> bytes | None:
    """Return None: the paper's model reads X and C as they are, with no fitted preprocessing."""
    return None


def prepare(executor: Executor, inputs: CityInputs, basis: bytes | None) -> Receipt:
    """Store nothing: training and embedding read the earlier stages' tables directly."""
    return Receipt()


def _shape(inputs: CityInputs) -> Shape:
    return Shape(len(inputs.vocabulary), inputs.image_dim, views=tuple(inputs.graphs))


def new_model(inputs: CityInputs, prepared: Receipt, settings: Settings, start: bytes | None) -> Garner:
    """Return an untrained model of the city's widths and views."""
    return Garner(_shape(inputs))


def new_sampler(
    city: CityStore, inputs: CityInputs, prepared: Receipt, settings: Settings, device: torch.device
) -> SubgraphSampler:
    """Load the whole city's features and graphs, and return a sampler of uniform subgraphs."""
    features = torch.from_numpy(np.concatenate([inputs.features.rows(city, shard) for shard in inputs.shards]))
    negative_graph = None
    if settings.has_spectral_negatives:
        negative_graph = with_self_loops(random_regular_graph(len(features), settings.negative_degree, settings.seed))
    graphs = {view: ShardedGraph(city, shards).whole() for view, shards in inputs.graphs.items()}
    return SubgraphSampler(features.to(device), graphs, negative_graph, settings.sample_size, settings.seed)


def after_training(
    executor: Executor, model_file: StoredFile, cities: dict[str, tuple[CityInputs, Receipt]], settings: Settings
) -> dict[str, Array]:
    """Return no further tensors: the trained weights are the whole model."""
    return {}


@task("embed_shard")
@torch.inference_mode()
def embed_shard(
    stage: StageStore, shard: int, *, inputs: CityInputs, features: Neighbours, model_file: StoredFile
) -> Receipt:
    """Store a shard's embeddings, from each road's whole neighbourhood in every view."""
    city = stage.city
    model = with_weights(Garner(_shape(inputs)), city.read_bytes(model_file))
    graphs = [ShardedGraph(city, shards).shard(shard) for shards in inputs.graphs.values()]
    rows = propagate(graphs, shard_starts(inputs.features.attributes), features.reader(city, shard))
    # Transforming is affine, so M·transform(F) = transform(M·F) + (M's row sums - 1)·transform(0). In this order
    # only the shard's own rows are transformed, and not all their neighbours.
    at_zero = model.transform(torch.zeros(1, model.shape.attribute_dim + model.shape.image_dim))
    propagated = {}
    for view, graph, values in zip(inputs.graphs, graphs, rows, strict=True):
        row_sums = torch.from_numpy(graph.sum(axis=1))[:, None]
        propagated[view] = model.transform(torch.from_numpy(values), [view])[view] + (row_sums - 1) * at_zero[view]
    table = pa.table({"embedding": vector_column(model.embed(propagated).numpy())})
    return Receipt(tables=stage.write_tables(embeddings=table))


def embed(executor: Executor, inputs: CityInputs, prepared: Receipt, fitted: Receipt) -> Receipt:
    """Send each shard its neighbours' features, and embed it with the model in `fitted`."""
    features = Neighbours.of(executor, list(inputs.graphs.values()), inputs.features)
    shared: dict[str, Any] = {"inputs": inputs, "features": features, "model_file": fitted.file("model")}
    return combine(executor.map("embedding roads", embed_shard, inputs.shards, **shared))
