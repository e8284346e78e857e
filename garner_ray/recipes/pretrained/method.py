"""The pretrained recipe's work on shards: it describes the roads, fits the projection, and embeds."""

import math
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import safetensors.numpy
import torch

from garner_ray.arrays import Array, vector_column
from garner_ray.execution.executor import Executor
from garner_ray.execution.tasks import task
from garner_ray.network.sharded import Neighbours
from garner_ray.recipes.declaration import BASIS_PREFIX
from garner_ray.recipes.inputs import CityInputs, Sampling
from garner_ray.recipes.parts import SIMILARITY, TOPOLOGY
from garner_ray.recipes.pretrained import NETWORK_KINDS
from garner_ray.recipes.pretrained.blocks import CITY_SCALE, CityNetwork, one_thread, read_blocks, stored_blocks
from garner_ray.recipes.pretrained.network import GROUPS, ChunkSampler, NetworkShape, RoadNetwork
from garner_ray.recipes.pretrained.projection import Projection
from garner_ray.recipes.pretrained.rows import NETWORK_PREFIX, Scalings, describe_roads, scale_roads
from garner_ray.recipes.scaling import fit_scaling
from garner_ray.recipes.smoothing import StoredMatrix, write_streets
from garner_ray.store.city import CityStore, StageStore
from garner_ray.store.manifest import Receipt, Shards, StoredFile, combine

PROJECTION_PREFIX = f"{BASIS_PREFIX}projection."
"""Name prefix of the projection's tensors in a model file. A file without them holds a network alone."""
_PROJECTION_ROADS = 12_000


def basis(executor: Executor, inputs: CityInputs, others: dict[str, CityInputs]) -> bytes | None:
    """Fit the scaling of every input, and give a new network the same for those that it reads."""
    made = executor.one("fitting scales", fit_scaling, inputs, others=others)
    fitted = executor.stage.city.read_arrays(made.file("basis"))
    read = [key for key in fitted if key.partition("/")[2].partition(".")[0] in NETWORK_KINDS]
    return safetensors.numpy.save(fitted | {NETWORK_PREFIX + key: fitted[key] for key in read})


def with_network_of(own: bytes, pretrained: bytes) -> bytes:
    """Return the basis `own`, with the scaling of the network's inputs taken from the basis of a pretrained model."""
    kept = {key: values for key, values in safetensors.numpy.load(own).items() if not key.startswith(NETWORK_PREFIX)}
    taken = {key: value for key, value in safetensors.numpy.load(pretrained).items() if key.startswith(NETWORK_PREFIX)}
    return safetensors.numpy.save(kept | taken)


def prepare(executor: Executor, inputs: CityInputs, basis: bytes | None) -> Receipt:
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


def new_model(inputs: CityInputs, prepared: Receipt) -> RoadNetwork:
    return RoadNetwork(NetworkShape(**prepared.facts["shape"]))


def _read_chunk(city: CityStore, chunks: list[StoredFile], number: int) -> dict[str, Array]:
    return city.read_arrays(chunks[number])


def new_sampler(
    city: CityStore, inputs: CityInputs, prepared: Receipt, sampling: Sampling, device: torch.device
) -> ChunkSampler:
    shape, chunks = NetworkShape(**prepared.facts["shape"]), prepared.tables["chunks"]
    roads, present = np.array([file.rows for file in chunks]), np.array(prepared.facts["present"])
    read = partial(_read_chunk, city, chunks)
    return ChunkSampler(shape, read, roads, present, sampling.sample_size, sampling.seed, device)


@task("fit_city_scale")
def fit_city_scale(stage: StageStore, chunks: dict[str, Shards]) -> Receipt:
    """Store the mean and the standard deviation of each of the network's inputs. Each city weighs the same."""
    moments = np.zeros(())
    for name, files in chunks.items():
        for file in files:
            inputs = CityStore(stage.city.store, name).read_arrays(file)["inputs"].astype(np.float64)
            weight = 1 / sum(one.rows for one in files) / len(chunks)
            moments = moments + weight * np.array([inputs.sum(axis=0), np.square(inputs).sum(axis=0)])
    scale = np.array([moments[0], np.sqrt((moments[1] - np.square(moments[0])).clip(0))], np.float32)
    return Receipt(tables={"scale": [stage.write_arrays("scale", **{CITY_SCALE: scale})]})


def _city_network(stage: StageStore, tensors: dict[str, Array], prepared: Receipt) -> CityNetwork:
    """Store the network apart from the rest of a model, so that fitting and embedding share their tasks."""
    own = {name: tensors[name] for name in tensors if name == CITY_SCALE or not name.startswith(BASIS_PREFIX)}
    return CityNetwork(stage.write_arrays("network", **own), prepared.facts)


@task("sample_blocks")
@one_thread()
def sample_blocks(
    stage: StageStore, files: tuple[StoredFile, StoredFile], *, network: CityNetwork, share: float
) -> Receipt:
    rows = np.resize(np.random.default_rng(0).permutation(files[0].rows), math.ceil(files[0].rows * share))
    return Receipt(tables={"sample": [stage.write_arrays("sample", **read_blocks(stage.city, network, files, rows))]})


@task("fit_projection")
@one_thread()
def _fit_projection(stage: StageStore, samples: dict[str, Shards], *, network: CityNetwork, seed: int) -> Receipt:
    parts = [CityStore(stage.city.store, name).read_arrays(file) for name, files in samples.items() for file in files]
    blocks = {name: np.vstack([part.pop(name) for part in parts]) for name in sorted(parts[0])}
    tensors = Projection.fit(blocks, network.shared_vectors(stage.city, blocks), seed).tensors
    named = {PROJECTION_PREFIX + name: values for name, values in tensors.items()}
    return Receipt(tables={"projection": [stage.write_arrays("projection", **named)]})


def fit_projection(
    executor: Executor, model_file: StoredFile, cities: dict[str, tuple[CityInputs, Receipt]], seed: int
) -> dict[str, Array]:
    """Return the model's tensors with a projection, fitted to a sample in which each city weighs the same."""
    own, chunks = executor.stage.city, {name: prepared.tables["chunks"] for name, (_, prepared) in cities.items()}
    scale = executor.one("measuring the city", fit_city_scale, chunks).file("scale")
    tensors, samples, networks = own.read_arrays(model_file) | own.read_arrays(scale), {}, {}
    for name, (inputs, prepared) in cities.items():
        there = replace(executor, stage=CityStore(own.store, name).stage(executor.stage.name))
        network = networks[name] = _city_network(there.stage, tensors, prepared)
        share = _PROJECTION_ROADS / len(cities) / sum(file.rows for file in inputs.roads)
        shared: dict[str, Any] = {"network": network, "share": share if len(cities) > 1 else min(share, 1)}
        files = stored_blocks(there, inputs, prepared, network)
        sampled = combine(there.map("sampling roads", sample_blocks, files, seconds=0.3, **shared))
        samples[name] = sampled.tables["sample"]
    made = executor.one("fitting the projection", _fit_projection, samples, network=networks[own.name], seed=seed)
    return tensors | own.read_arrays(made.file("projection"))


@task("project_roads")
@one_thread()
def project_roads(
    stage: StageStore, files: tuple[StoredFile, StoredFile], *, network: CityNetwork, model_file: StoredFile
) -> Receipt:
    tensors = stage.city.read_arrays(model_file)
    fitted = {name.removeprefix(PROJECTION_PREFIX): tensors[name] for name in tensors if PROJECTION_PREFIX in name}
    embeddings = Projection(fitted)(read_blocks(stage.city, network, files))
    return Receipt(tables=stage.write_tables(embeddings=pa.table({"embedding": vector_column(embeddings)})))


def embed(executor: Executor, inputs: CityInputs, prepared: Receipt, fitted: Receipt) -> Receipt:
    network = _city_network(executor.stage, executor.stage.city.read_arrays(fitted.file("model")), prepared)
    shared: dict[str, Any] = {"network": network, "model_file": fitted.file("model")}
    files = stored_blocks(executor, inputs, prepared, network)
    return combine(executor.map("embedding roads", project_roads, files, seconds=1.5, **shared))
