"""The paper recipe's functions. It samples the city uniformly, so each worker holds all features and graphs."""

from typing import Any, cast

import numpy as np
import pyarrow as pa
import torch

from garner_ray.arrays import Array, vector_column
from garner_ray.execution.executor import Executor
from garner_ray.execution.tasks import task
from garner_ray.graphs.matrices import with_self_loops
from garner_ray.graphs.sharded import Neighbours, ShardedGraph, propagate, shard_starts
from garner_ray.recipes.inputs import CityInputs
from garner_ray.recipes.paper.base import Shape
from garner_ray.recipes.paper.model import Garner, ViewEncoder
from garner_ray.recipes.paper.module import CityGraphs, PaperModule, shape_in
from garner_ray.recipes.paper.sampling import SubgraphSampler
from garner_ray.recipes.paper.settings import Settings
from garner_ray.recipes.parts import load_weights, random_regular_graph
from garner_ray.store.city import CityStore, StageStore
from garner_ray.store.manifest import Receipt, StoredFile, combine


def basis(executor: Executor, cities: dict[str, CityInputs], settings: Settings, start: bytes | None) -> bytes | None:
    """Return None: the paper's model reads X and C as they are, with no fitted preprocessing."""
    return None


def prepare(executor: Executor, inputs: CityInputs, basis: bytes | None) -> Receipt:
    """Store nothing: training and embedding read the earlier stages' tables directly."""
    return Receipt()


def shape_of(inputs: CityInputs, dim: int) -> Shape:
    """Return the shape of a model of the city's widths and views, with embeddings of `dim` values."""
    return Shape(len(inputs.vocabulary), inputs.image_dim, embedding_dim=dim, views=tuple(inputs.graphs))


def new_model(inputs: CityInputs, prepared: Receipt, settings: Settings, start: bytes | None) -> Garner:
    """Return an untrained model of the city's widths and views."""
    return Garner(shape_of(inputs, settings.dim))


def new_sampler(
    city: CityStore, inputs: CityInputs, prepared: Receipt, settings: Settings, device: torch.device
) -> SubgraphSampler:
    """Load the whole city's features and graphs, and return a sampler of uniform subgraphs."""
    features = torch.from_numpy(inputs.features.whole(city))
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
    stage: StageStore, shard: int, *, inputs: CityInputs, features: Neighbours, model_file: StoredFile, dim: int
) -> Receipt:
    """Store a shard's embeddings, from each road's whole neighbourhood in every view."""
    city = stage.city
    model = load_weights(Garner(shape_of(inputs, dim)), city.read_arrays(model_file))
    graphs = [ShardedGraph(city, shards).shard(shard) for shards in inputs.graphs.values()]
    rows = propagate(graphs, shard_starts(inputs.features.attributes), features.reader(city, shard))
    # Transforming is affine, so M·transform(F) = transform(M·F) + (M's row sums - 1)·transform(0). In this order
    # only the shard's own rows are transformed, and not all their neighbours.
    zero = torch.zeros(1, model.shape.attribute_dim + model.shape.image_dim)
    encodings = []
    for view, graph, values in zip(inputs.graphs, graphs, rows, strict=True):
        encoder = cast(ViewEncoder, model.encoders[view])
        row_sums = torch.from_numpy(graph.sum(axis=1))[:, None]
        transformed, at_zero = (encoder.transform(model.project(some)) for some in (torch.from_numpy(values), zero))
        encodings.append(encoder.activate(transformed + (row_sums - 1) * at_zero))
    table = pa.table({"embedding": vector_column(torch.stack(encodings).mean(dim=0).numpy())})
    return Receipt(tables=stage.write_tables(embeddings=table))


def embed(executor: Executor, inputs: CityInputs, prepared: Receipt, fitted: Receipt) -> Receipt:
    """Send each shard its neighbours' features, and embed it with the model in `fitted`."""
    features = Neighbours.of(executor, list(inputs.graphs.values()), inputs.features)
    shared: dict[str, Any] = {"inputs": inputs, "features": features, "model_file": fitted.file("model")}
    shared["dim"] = fitted.facts["model"]["shape"]["embedding_dim"]
    return combine(executor.map("embedding roads", embed_shard, inputs.shards, **shared))


def whole_city(city: CityStore, inputs: CityInputs) -> dict[str, Array]:
    """Return every road's `[X, C]`, and each view's graph as the three arrays of a CSR matrix."""
    arrays = {"features": inputs.features.whole(city)}
    for view, shards in inputs.graphs.items():
        graph = ShardedGraph(city, shards).whole()
        arrays[f"{view}.starts"] = graph.indptr.astype(np.int64)
        arrays[f"{view}.sources"] = graph.indices.astype(np.int64)
        arrays[f"{view}.weights"] = graph.data
    return arrays


def road_arrays(executor: Executor, inputs: CityInputs, prepared: Receipt, model: dict[str, Array]) -> dict[str, Array]:
    """Return the city's features and graphs."""
    return whole_city(executor.stage.city, inputs)


def new_module(card: dict[str, Any], model: dict[str, Array], roads: dict[str, Array]) -> PaperModule:
    """Return the trained model, with the city's features and graphs."""
    shape = shape_in(card)
    return PaperModule(load_weights(Garner(shape), model), CityGraphs(roads, shape.views))
