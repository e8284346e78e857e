"""The garner recipe's work on shards. The pretrained network stays as it is, and is part of the model's basis."""

from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import safetensors.numpy
import torch

from garner_ray.arrays import Array, vector_column
from garner_ray.errors import GarnerError
from garner_ray.execution.executor import Executor
from garner_ray.execution.tasks import task
from garner_ray.graphs.matrices import with_self_loops
from garner_ray.graphs.sharded import Neighbours
from garner_ray.recipes.declaration import BASIS_PREFIX
from garner_ray.recipes.garner.embedding import Embedder, with_learnt
from garner_ray.recipes.garner.features import Components, fit_map_components, fit_photo_components
from garner_ray.recipes.garner.model import CityGarner, Shape
from garner_ray.recipes.garner.module import GarnerModule
from garner_ray.recipes.garner.sampling import RoadSampler
from garner_ray.recipes.garner.settings import Settings
from garner_ray.recipes.garner.views import reduce_roads, take_views
from garner_ray.recipes.inputs import CityInputs
from garner_ray.recipes.parts import DIFFUSION, SIMILARITY, TOPOLOGY, load_weights, random_regular_graph, with_prefix
from garner_ray.recipes.pretrained import method as pretrained
from garner_ray.recipes.pretrained.blocks import (
    one_thread,
    read_samples,
    sample_rows,
    sample_share,
    stacked,
    stored_blocks,
)
from garner_ray.recipes.pretrained.projection import PROJECTION_PREFIX
from garner_ray.recipes.smoothing import StoredMatrix
from garner_ray.store.city import CityStore, StageStore
from garner_ray.store.manifest import Receipt, Shards, StoredFile, combine

_NETWORK_PREFIX = "pretrained."
RoadFiles = tuple[StoredFile, StoredFile]
"""A shard's `blocks` and `views`."""


def basis(executor: Executor, cities: dict[str, CityInputs], settings: Settings, start: bytes | None) -> bytes:
    """Fit the scaling of the inputs, and the principal components of the photos and of the network's features."""
    assert start is not None
    scaling = pretrained.basis(executor, cities, settings, start)
    prepared = {}
    for name, inputs in cities.items():
        prepared[name] = (inputs, pretrained.prepare(executor.in_city(name), inputs, scaling))
    network = pretrained.network_for(executor, safetensors.numpy.load(start), prepared)
    samples = pretrained.sample_cities(executor, network, prepared)
    of_map = executor.one("reducing the map", fit_map_components, samples)
    of_photos = executor.one("reducing the photos", fit_photo_components, cities)
    tensors = safetensors.numpy.load(scaling) | {_NETWORK_PREFIX + name: values for name, values in network.items()}
    for file in combine([of_map, of_photos]).tables["components"]:
        tensors |= executor.stage.city.read_arrays(file)
    return safetensors.numpy.save(tensors)


def prepare(executor: Executor, inputs: CityInputs, basis: bytes | None) -> Receipt:
    """Store every road's components and views, and the chunks of roads that training samples from."""
    assert basis is not None
    tensors = safetensors.numpy.load(basis)
    components = Components(tensors)
    file = executor.stage.write_bytes("basis", basis, extension="safetensors")
    described = pretrained.prepare(executor, inputs, basis)
    network = pretrained.city_network(executor.stage, with_prefix(tensors, _NETWORK_PREFIX), described)
    shards = enumerate(stored_blocks(executor, inputs, described, network))
    shared: dict[str, Any] = {"inputs": inputs, "network": network, "basis": file}
    reduced = combine(executor.map("reducing roads", reduce_roads, shards, seconds=1.5, **shared)).tables
    neighbours = Neighbours.of(executor, list(inputs.graphs.values()), StoredMatrix(reduced["reduced"]))
    shared = {"inputs": inputs, "matrix": reduced["reduced"], "neighbours": neighbours, "map_dim": components.map_dim}
    views = combine(executor.map("taking views", take_views, inputs.shards, seconds=1, **shared)).tables
    facts = {"map_dim": components.map_dim, "photo_dim": components.photo_dim}
    return Receipt(tables={"basis": [file], "blocks": reduced["blocks"], **views}, facts=facts)


def _shape(inputs: CityInputs, prepared: Receipt, settings: Settings) -> Shape:
    weights = {TOPOLOGY: 1.0, DIFFUSION: settings.diffusion_weight, SIMILARITY: settings.similarity_weight}
    in_use = {view: weights[view] for view in inputs.graphs if weights[view]}
    return Shape(**prepared.facts, view_weights=in_use, embedding_dim=settings.dim)


def new_model(inputs: CityInputs, prepared: Receipt, settings: Settings, start: bytes | None) -> CityGarner:
    """Return untrained encoders. Raise an error if the city gives them nothing to contrast."""
    shape = _shape(inputs, prepared, settings)
    if not shape.photo_dim and len(shape.view_weights) == 1:
        raise GarnerError("Without photos, Garner needs a second view to learn from. Raise train.diffusion_weight.")
    return CityGarner(shape)


def new_sampler(
    city: CityStore, inputs: CityInputs, prepared: Receipt, settings: Settings, device: torch.device
) -> RoadSampler:
    """Return a sampler of the city's stored chunks of roads."""
    chunks = prepared.tables["chunks"]
    chunk_roads = np.array([file.rows for file in chunks])
    size = int(max(2, min(settings.sample_size, chunk_roads.sum())))
    negative_graph = None
    if settings.has_spectral_negatives:
        regular = with_self_loops(random_regular_graph(size, settings.negative_degree, settings.seed))
        negative_graph = regular.indices.reshape(size, -1)
    return RoadSampler(
        _shape(inputs, prepared, settings),
        partial(pretrained.read_chunk, city, chunks),
        chunk_roads=chunk_roads,
        negative_graph=negative_graph,
        has_photos=bool(inputs.roads_with_photos),
        sample_size=size,
        seed=settings.seed,
        device=device,
    )


def _road_files(prepared: Receipt) -> list[RoadFiles]:
    return list(zip(prepared.tables["blocks"], prepared.tables["views"], strict=True))


def _stored_rows(city: CityStore, files: RoadFiles) -> dict[str, Array]:
    return city.read_arrays(files[0]) | city.read_arrays(files[1])


@torch.inference_mode()
def _read_blocks(city: CityStore, files: RoadFiles, model: CityGarner, rows: Array | slice) -> dict[str, Array]:
    stored = {name: torch.from_numpy(values[rows]).float() for name, values in _stored_rows(city, files).items()}
    return {name: block.numpy() for name, block in with_learnt(model, stored).items()}


def _store_encoders(stage: StageStore, tensors: dict[str, Array]) -> StoredFile:
    encoders = {name: values for name, values in tensors.items() if not name.startswith(BASIS_PREFIX)}
    return stage.write_arrays("encoders", **encoders)


@task("sample_learnt")
@one_thread()
def sample_learnt(stage: StageStore, files: RoadFiles, *, shape: Shape, encoders: StoredFile, share: float) -> Receipt:
    """Store a `share` of a shard's blocks of features, with the trained encoders' outputs among them."""
    model = load_weights(CityGarner(shape), stage.city.read_arrays(encoders))
    blocks = _read_blocks(stage.city, files, model, sample_rows(files[0].rows, share))
    return Receipt(tables={"sample": [stage.write_arrays("sample", **blocks)]})


@task("fit_embedder")
@one_thread()
def fit_embedder(stage: StageStore, samples: dict[str, Shards], *, embedding_dim: int, seed: int) -> Receipt:
    """Store the projection from blocks of features to embeddings, fitted to the sampled roads."""
    tensors = Embedder.fit(read_samples(stage.city.store, samples), embedding_dim, seed).tensors
    named = {PROJECTION_PREFIX + name: values for name, values in tensors.items()}
    return Receipt(tables={"projection": [stage.write_arrays("projection", **named)]})


def after_training(
    executor: Executor, model_file: StoredFile, cities: dict[str, tuple[CityInputs, Receipt]], settings: Settings
) -> dict[str, Array]:
    """Return the tensors of the projection, fitted to a sample in which each city weighs the same."""
    own = executor.stage.city
    tensors = own.read_arrays(model_file)
    shape = _shape(*cities[own.name], settings)
    samples = {}
    for name, (inputs, prepared) in cities.items():
        there = executor.in_city(name)
        shared: dict[str, Any] = {"shape": shape, "share": sample_share(inputs, len(cities))}
        shared["encoders"] = _store_encoders(there.stage, tensors)
        sampled = there.map("sampling roads", sample_learnt, _road_files(prepared), seconds=0.2, **shared)
        samples[name] = combine(sampled).tables["sample"]
    shared = {"embedding_dim": shape.embedding_dim, "seed": settings.seed}
    fitted = executor.one("fitting the projection", fit_embedder, samples, **shared)
    return own.read_arrays(fitted.file("projection"))


@task("embed_roads")
@one_thread()
def embed_roads(stage: StageStore, files: RoadFiles, *, shape: Shape, model_file: StoredFile) -> Receipt:
    """Store a shard's embeddings."""
    tensors = stage.city.read_arrays(model_file)
    embedder = Embedder(with_prefix(tensors, PROJECTION_PREFIX))
    model = load_weights(CityGarner(shape), tensors)
    embeddings = embedder(_read_blocks(stage.city, files, model, slice(None)))
    return Receipt(tables=stage.write_tables(embeddings=pa.table({"embedding": vector_column(embeddings)})))


def embed(executor: Executor, inputs: CityInputs, prepared: Receipt, fitted: Receipt) -> Receipt:
    """Embed every shard with the model in `fitted`. Raise an error if the model needs a graph that is withheld."""
    shape = Shape(**fitted.facts["model"]["shape"])
    lacking = shape.view_weights.keys() - inputs.graphs.keys()
    if lacking:
        raise GarnerError(
            f"The model reads the {lacking.pop()} graph, which would give away an input that --without withholds. "
            "Withhold less, or train a model for this city."
        )
    shared: dict[str, Any] = {"shape": shape, "model_file": fitted.file("model")}
    return combine(executor.map("embedding roads", embed_roads, _road_files(prepared), seconds=0.7, **shared))


def road_arrays(executor: Executor, inputs: CityInputs, prepared: Receipt, model: dict[str, Array]) -> dict[str, Array]:
    """Return every road's blocks of features and views."""
    return stacked([_stored_rows(executor.stage.city, files) for files in _road_files(prepared)])


def new_module(card: dict[str, Any], model: dict[str, Array], roads: dict[str, Array]) -> GarnerModule:
    """Return the trained encoders and the projection, with the city's features."""
    return GarnerModule(card, model, roads)
