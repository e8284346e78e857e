"""The pretrained recipe's work on shards: it describes the roads, fits the projection, and embeds."""

from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import safetensors.numpy
import torch

from garner_ray.arrays import Array, vector_column
from garner_ray.execution.executor import Executor
from garner_ray.execution.tasks import task
from garner_ray.graphs.sharded import Neighbours
from garner_ray.recipes.declaration import BASIS_PREFIX
from garner_ray.recipes.inputs import CityInputs
from garner_ray.recipes.parts import SIMILARITY, TOPOLOGY, load_weights, with_prefix
from garner_ray.recipes.pretrained import NETWORK_KINDS, NETWORK_PREFIX
from garner_ray.recipes.pretrained.blocks import (
    CITY_SCALE,
    CityNetwork,
    one_thread,
    read_blocks,
    read_samples,
    sample_rows,
    sample_share,
    stacked,
    stored_blocks,
    stored_rows,
)
from garner_ray.recipes.pretrained.module import PretrainedModule
from garner_ray.recipes.pretrained.network import GROUPS, ChunkSampler, NetworkShape, RoadNetwork
from garner_ray.recipes.pretrained.projection import PROJECTION_PREFIX, Projection
from garner_ray.recipes.pretrained.rows import Scalings, describe_roads, kind_of, scale_roads
from garner_ray.recipes.pretrained.settings import FromNetwork
from garner_ray.recipes.scaling import fit_scaling
from garner_ray.recipes.smoothing import StoredMatrix, write_streets
from garner_ray.store.city import CityStore, StageStore
from garner_ray.store.manifest import Receipt, Shards, StoredFile, combine

Cities = dict[str, tuple[CityInputs, Receipt]]
"""Each city's inputs, and what `prepare` has stored of them, by its name."""


def basis(executor: Executor, cities: dict[str, CityInputs], settings: FromNetwork, start: bytes | None) -> bytes:
    """Fit the scaling of every input. The network's own inputs keep the scaling of `start`, if there is one."""
    own = executor.stage.city
    others = {name: inputs for name, inputs in cities.items() if name != own.name}
    scaling = executor.one("fitting scales", fit_scaling, cities[own.name], others=others)
    fitted = own.read_arrays(scaling.file("basis"))
    if start:
        tensors = safetensors.numpy.load(start)
        names = [name for name in tensors if name.startswith(BASIS_PREFIX + NETWORK_PREFIX)]
        return safetensors.numpy.save(fitted | {name.removeprefix(BASIS_PREFIX): tensors[name] for name in names})
    read = [key for key in fitted if kind_of(key) in NETWORK_KINDS]
    return safetensors.numpy.save(fitted | {NETWORK_PREFIX + key: fitted[key] for key in read})


def prepare(executor: Executor, inputs: CityInputs, basis: bytes | None) -> Receipt:
    """Store every road's scaled inputs and their means over its neighbours, and chunks of roads to train on."""
    assert basis is not None
    scales = {key: values for key, values in safetensors.numpy.load(basis).items() if "/" in key}
    file = executor.stage.write_bytes("basis", safetensors.numpy.save(scales), extension="safetensors")
    shared: dict[str, Any] = {"inputs": inputs, "basis": file}
    scaled = combine(executor.map("scaling inputs", scale_roads, inputs.shards, seconds=0.3, **shared)).tables["scaled"]
    streets = executor.one("following streets", write_streets, inputs.roads, topology=inputs.graphs[TOPOLOGY])
    similarity = inputs.graphs.get(SIMILARITY)
    similar = None if similarity is None else Neighbours.of(executor, [similarity], StoredMatrix(scaled))
    shared |= {"scaled": scaled, "streets": streets.tables["streets"], "similar": similar}
    described = combine(executor.map("describing roads", describe_roads, inputs.shards, seconds=1.5, **shared))
    facts = {"shape": vars(Scalings.of(scales).shape), "present": [group in described.counts for group in GROUPS]}
    return Receipt(tables={"basis": [file], **streets.tables, **described.tables}, facts=facts)


def new_model(inputs: CityInputs, prepared: Receipt, settings: FromNetwork, start: bytes | None) -> RoadNetwork:
    """Return the network with the weights of `start`, or with random ones if that is None."""
    network = RoadNetwork(NetworkShape(**prepared.facts["shape"] | {"embedding_dim": settings.dim}))
    return load_weights(network, safetensors.numpy.load(start)).train() if start else network


def read_chunk(city: CityStore, chunks: list[StoredFile], number: int) -> dict[str, Array]:
    """Return the arrays of one stored chunk of training roads."""
    return city.read_arrays(chunks[number])


def new_sampler(
    city: CityStore, inputs: CityInputs, prepared: Receipt, settings: FromNetwork, device: torch.device
) -> ChunkSampler:
    """Return a sampler of the city's stored chunks of roads."""
    chunks = prepared.tables["chunks"]
    return ChunkSampler(
        NetworkShape(**prepared.facts["shape"]),
        partial(read_chunk, city, chunks),
        chunk_roads=np.array([file.rows for file in chunks]),
        present=np.array(prepared.facts["present"]),
        sample_size=settings.sample_size,
        seed=settings.seed,
        device=device,
    )


@task("fit_city_scale")
def fit_city_scale(stage: StageStore, chunks: dict[str, Shards]) -> Receipt:
    """Store the mean and the standard deviation of each of the network's inputs. Each city weighs the same."""
    moments = np.zeros(())
    for name, files in chunks.items():
        for file in files:
            inputs = CityStore(stage.city.store, name).read_arrays(file)["inputs"].astype(np.float64)
            weight = 1 / sum(one.rows for one in files) / len(chunks)
            moments = moments + weight * np.array([inputs.sum(axis=0), np.square(inputs).sum(axis=0)])
    means, mean_squares = moments
    deviations = np.sqrt((mean_squares - np.square(means)).clip(0))
    scale = np.array([means, deviations], np.float32)
    return Receipt(tables={"scale": [stage.write_arrays("scale", **{CITY_SCALE: scale})]})


def network_for(executor: Executor, model: dict[str, Array], cities: Cities) -> dict[str, Array]:
    """Return the network's weights among a `model`'s tensors, with the scale of its inputs in these cities."""
    chunks = {name: prepared.tables["chunks"] for name, (_, prepared) in cities.items()}
    scale = executor.one("measuring the city", fit_city_scale, chunks).file("scale")
    weights = {name: values for name, values in model.items() if not name.startswith(BASIS_PREFIX)}
    return weights | executor.stage.city.read_arrays(scale)


def city_network(stage: StageStore, tensors: dict[str, Array], prepared: Receipt) -> CityNetwork:
    """Store the network apart from the rest of a model, so that fitting and embedding share their tasks."""
    names = sorted(name for name in tensors if name == CITY_SCALE or not name.startswith(BASIS_PREFIX))
    return CityNetwork(stage.write_arrays("network", **{name: tensors[name] for name in names}), prepared.facts)


@task("sample_blocks")
@one_thread()
def sample_blocks(
    stage: StageStore, files: tuple[StoredFile, StoredFile], *, network: CityNetwork, share: float
) -> Receipt:
    """Store the blocks of features of a `share` of a shard's roads."""
    blocks = read_blocks(stage.city, network, files, sample_rows(files[0].rows, share))
    return Receipt(tables={"sample": [stage.write_arrays("sample", **blocks)]})


def sample_cities(executor: Executor, network: dict[str, Array], cities: Cities) -> dict[str, Shards]:
    """Store the blocks of a sample of each city's roads, for `read_samples`."""
    samples = {}
    for name, (inputs, prepared) in cities.items():
        there = executor.in_city(name)
        stored = city_network(there.stage, network, prepared)
        files = stored_blocks(there, inputs, prepared, stored)
        shared: dict[str, Any] = {"network": stored, "share": sample_share(inputs, len(cities))}
        sampled = there.map("sampling roads", sample_blocks, files, seconds=0.3, **shared)
        samples[name] = combine(sampled).tables["sample"]
    return samples


@task("fit_projection")
@one_thread()
def _fit_projection(
    stage: StageStore, samples: dict[str, Shards], *, network: CityNetwork, seed: int, dim: int
) -> Receipt:
    blocks = read_samples(stage.city.store, samples)
    tensors = Projection.fit(blocks, network.shared_vectors(stage.city, blocks, dim), seed).tensors
    named = {PROJECTION_PREFIX + name: values for name, values in tensors.items()}
    return Receipt(tables={"projection": [stage.write_arrays("projection", **named)]})


def after_training(
    executor: Executor, model_file: StoredFile, cities: Cities, settings: FromNetwork
) -> dict[str, Array]:
    """Return the tensors of a projection, fitted to a sample in which each city weighs the same."""
    own = executor.stage.city
    network = network_for(executor, own.read_arrays(model_file), cities)
    samples = sample_cities(executor, network, cities)
    stored = city_network(executor.stage, network, cities[own.name][1])
    shared: dict[str, Any] = {"network": stored, "seed": settings.seed, "dim": settings.dim}
    made = executor.one("fitting the projection", _fit_projection, samples, **shared)
    return {CITY_SCALE: network[CITY_SCALE]} | own.read_arrays(made.file("projection"))


@task("project_roads")
@one_thread()
def project_roads(
    stage: StageStore, files: tuple[StoredFile, StoredFile], *, network: CityNetwork, model_file: StoredFile
) -> Receipt:
    """Store a shard's embeddings: the fitted projection of its blocks of features."""
    fitted = with_prefix(stage.city.read_arrays(model_file), PROJECTION_PREFIX)
    embeddings = Projection(fitted)(read_blocks(stage.city, network, files))
    return Receipt(tables=stage.write_tables(embeddings=pa.table({"embedding": vector_column(embeddings)})))


def embed(executor: Executor, inputs: CityInputs, prepared: Receipt, fitted: Receipt) -> Receipt:
    """Run the network on every shard, and project its features with the model in `fitted`."""
    network = city_network(executor.stage, executor.stage.city.read_arrays(fitted.file("model")), prepared)
    shared: dict[str, Any] = {"network": network, "model_file": fitted.file("model")}
    files = stored_blocks(executor, inputs, prepared, network)
    return combine(executor.map("embedding roads", project_roads, files, seconds=1.5, **shared))


def road_arrays(executor: Executor, inputs: CityInputs, prepared: Receipt, model: dict[str, Array]) -> dict[str, Array]:
    """Return every road's inputs and further blocks, and which groups of inputs are `present`."""
    files = stored_blocks(executor, inputs, prepared, city_network(executor.stage, model, prepared))
    rows = stacked([stored_rows(executor.stage.city, shard) for shard in files])
    return rows | {"present": np.array(prepared.facts["present"])}


def new_module(card: dict[str, Any], model: dict[str, Array], roads: dict[str, Array]) -> PretrainedModule:
    """Return the network and the projection, with the city's inputs."""
    return PretrainedModule(card, model, roads)
