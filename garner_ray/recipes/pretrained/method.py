"""The pretrained recipe's work on shards: it describes the roads, fits the projection, and embeds."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import safetensors.numpy
import torch
from scipy import linalg
from threadpoolctl import threadpool_limits

from garner_ray.arrays import Array, vector_column
from garner_ray.execution.executor import Executor
from garner_ray.execution.tasks import task
from garner_ray.network.sharded import Neighbours
from garner_ray.recipes.declaration import BASIS_PREFIX
from garner_ray.recipes.inputs import CityInputs, Sampling
from garner_ray.recipes.parts import SIMILARITY, TOPOLOGY, with_weights
from garner_ray.recipes.pretrained import NETWORK_KINDS
from garner_ray.recipes.pretrained.network import GROUPS, ChunkSampler, NetworkShape, RoadNetwork
from garner_ray.recipes.pretrained.objectives import TRAITS
from garner_ray.recipes.pretrained.projection import Projection, place_waves
from garner_ray.recipes.pretrained.rows import NETWORK_PREFIX, Scalings, describe_roads, scale_roads
from garner_ray.recipes.scaling import fit_scaling
from garner_ray.recipes.smoothing import StoredMatrix, write_streets
from garner_ray.store.city import CityStore, StageStore
from garner_ray.store.manifest import Receipt, StoredFile, combine

PROJECTION_PREFIX = f"{BASIS_PREFIX}projection."
"""Name prefix of the projection's tensors in a model file. A file without them holds a network alone."""
_PROJECTION_ROADS = 12_000


@contextmanager
def _one_thread() -> Iterator[None]:
    """Compute on one thread. Their number changes the rounding, and a task must give the same result anywhere."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        with threadpool_limits(1, user_api="blas"):
            yield
    finally:
        torch.set_num_threads(threads)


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
    return Receipt(tables={"basis": [file], **described.tables}, facts=facts)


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


@torch.inference_mode()
def blocks_of(network: RoadNetwork, arrays: dict[str, Array], present: list[bool]) -> dict[str, Array]:
    """Return the blocks of features that the projection reads, from a shard's or a chunk's stored arrays."""
    names = ("map", "own", "similar", "words", "photos", "photos_around", "coverage")
    blocks, inputs = {name: arrays[name].astype(np.float32) for name in names}, arrays["inputs"].astype(np.float32)
    shown = torch.tensor(present).float().expand(len(inputs), -1)
    first, second, predicted = (layer.numpy() for layer in network.layers(torch.from_numpy(inputs), shown))
    blocks |= {"first": first, "second": second, "traits": predicted[:, : len(TRAITS)]}
    return blocks | {"map": np.hstack([inputs, blocks["map"]]), "place": place_waves(arrays["place"])}


@torch.inference_mode()
def shared_vectors(network: RoadNetwork, blocks: dict[str, Array]) -> Array:
    """Return the network's hidden layers, less those of an average road, and mixed so that all values vary alike."""
    average = network.layers(torch.zeros(1, len(network.input_groups)), torch.ones(1, len(GROUPS)))[:2]
    hidden = np.hstack([blocks["first"], blocks["second"]]) - torch.cat(average, dim=1).numpy()
    signs = np.random.default_rng(0).choice([-1, 1], size := hidden.shape[1])
    return np.asarray(hidden @ (signs[:, None] * linalg.hadamard(size) / math.sqrt(size)).astype(np.float32))


def _network(city: CityStore, model_file: StoredFile, prepared: Receipt) -> RoadNetwork:
    return with_weights(RoadNetwork(NetworkShape(**prepared.facts["shape"])), city.read_bytes(model_file))


@task("fit_projection")
@_one_thread()
def fit_projection(stage: StageStore, model_file: StoredFile, *, cities: dict[str, Receipt], seed: int) -> Receipt:
    """Fit the projection to a sample of the cities' roads, in which each city weighs the same."""
    network, samples = _network(stage.city, model_file, cities[stage.city.name]), []
    for name, prepared in cities.items():
        chunks = prepared.tables["chunks"]
        share = _PROJECTION_ROADS / len(cities) / sum(file.rows for file in chunks)
        for file in chunks:
            rows = np.arange(math.ceil(file.rows * (share if len(cities) > 1 else min(share, 1)))) % file.rows
            arrays = {key: values[rows] for key, values in CityStore(stage.city.store, name).read_arrays(file).items()}
            samples.append(blocks_of(network, arrays, prepared.facts["present"]))
    blocks = {name: np.vstack([sample.pop(name) for sample in samples]) for name in list(samples[0])}
    tensors = Projection.fit(blocks, shared_vectors(network, blocks), seed).tensors
    named = {PROJECTION_PREFIX + name: values for name, values in tensors.items()}
    return Receipt(tables={"projection": [stage.write_arrays("projection", **named)]})


@task("project_roads")
@_one_thread()
def project_roads(stage: StageStore, rows: StoredFile, *, prepared: Receipt, model_file: StoredFile) -> Receipt:
    tensors = stage.city.read_arrays(model_file)
    fitted = {name.removeprefix(PROJECTION_PREFIX): tensors[name] for name in tensors if PROJECTION_PREFIX in name}
    network = _network(stage.city, model_file, prepared)
    embeddings = Projection(fitted)(blocks_of(network, stage.city.read_arrays(rows), prepared.facts["present"]))
    return Receipt(tables=stage.write_tables(embeddings=pa.table({"embedding": vector_column(embeddings)})))


def embed(executor: Executor, inputs: CityInputs, prepared: Receipt, fitted: Receipt) -> Receipt:
    shared: dict[str, Any] = {"prepared": Receipt(facts=prepared.facts), "model_file": fitted.file("model")}
    return combine(executor.map("embedding roads", project_roads, prepared.tables["rows"], seconds=1.5, **shared))
