"""Runs the network on every road, and gathers the blocks of features that the projection reads."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from scipy import linalg, sparse
from threadpoolctl import threadpool_limits

from garner_ray.arrays import Array
from garner_ray.execution.executor import Executor
from garner_ray.execution.tasks import task
from garner_ray.graphs.diffusion import GraphRows
from garner_ray.graphs.matrices import row_means
from garner_ray.graphs.sharded import ShardedGraph, shard_starts
from garner_ray.recipes.inputs import TAG_TARGETS, CityInputs
from garner_ray.recipes.parts import TOPOLOGY
from garner_ray.recipes.pretrained.network import GROUPS, NetworkShape, RoadNetwork
from garner_ray.recipes.pretrained.objectives import PHOTO_TARGETS, TRAITS
from garner_ray.recipes.pretrained.projection import place_waves
from garner_ray.recipes.smoothing import read_rows, smooth_shard, undirected_topology, write_matrix
from garner_ray.store.city import CityStore, StageStore
from garner_ray.store.manifest import Receipt, Shards, StoredFile, combine

CITY_SCALE = "basis.projection.city_scale"
"""The name of the tensor with each input's mean and standard deviation in the city that the model was fitted to."""
DISTRICT_HOPS = 48
LONG_STREET_HOPS = 32
_SAMPLED_ROADS = 12_000
_STORED_BLOCKS = ("map", "own", "similar", "words", "name", "photos", "photos_around", "coverage")
Tensors = dict[str, torch.Tensor]


@contextmanager
def one_thread() -> Iterator[None]:
    """Compute on one thread. The number of threads changes rounding, and a task must give one result anywhere."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        with threadpool_limits(1, user_api="blas"):
            yield
    finally:
        torch.set_num_threads(threads)


def hidden_layers(network: RoadNetwork, scale: torch.Tensor, present: torch.Tensor, rows: Tensors) -> Tensors:
    """Return the hidden layers for the roads' `inputs` as they are, and as they compare with the city's other roads.

    `scale` is the `CITY_SCALE`, and `present` says which groups of inputs the city has.
    """
    inputs = rows["inputs"]
    means, deviations = scale
    shown = present.to(inputs.dtype).expand(len(inputs), -1)
    # Pretraining rescales half of its batches in the same way.
    relative = ((inputs - means) / (deviations + 0.25)).clip(-5, 5)
    first, second, _ = network.layers(inputs, shown)
    first_in_city, second_in_city, predicted = network.layers(relative, shown)
    return {
        "first": first,
        "second": second,
        "first_in_city": first_in_city,
        "second_in_city": second_in_city,
        "traits": predicted[:, : len(TRAITS)],
        "tags": predicted[:, -PHOTO_TARGETS - len(TAG_TARGETS) : -PHOTO_TARGETS],
    }


def with_layers(network: RoadNetwork, scale: torch.Tensor, present: torch.Tensor, rows: Tensors) -> Tensors:
    """Return the blocks that the projection reads, given some roads' `stored_rows`."""
    blocks = rows | hidden_layers(network, scale, present, rows)
    del blocks["tags"]  # They follow from the second layer, and count only at junctions.
    blocks["map"] = torch.cat([blocks.pop("inputs"), blocks["map"]], dim=1)
    return blocks


@dataclass(frozen=True)
class CityNetwork:
    """The pretrained network's stored weights, with what it needs to know of one city."""

    weights: StoredFile
    """The network's weights, and the `CITY_SCALE`."""
    facts: dict[str, Any]
    """The network's `shape`, and which groups of inputs are `present` in the city."""

    def load(self, city: CityStore) -> tuple[RoadNetwork, Array]:
        """Return the network in evaluation mode, and its inputs' means and standard deviations in the city."""
        tensors = city.read_arrays(self.weights)
        network = RoadNetwork(NetworkShape(**self.facts["shape"]))
        network.load_state_dict({name: torch.tensor(tensors[name]) for name in network.state_dict()})
        return network.eval(), tensors[CITY_SCALE]

    @torch.inference_mode()
    def apply(self, city: CityStore, function: Callable[..., Tensors], rows: dict[str, Array]) -> dict[str, Array]:
        """Return `hidden_layers` or `with_layers` of some roads' arrays, by this network."""
        network, scale = self.load(city)
        tensors = {name: torch.from_numpy(values).float() for name, values in rows.items()}
        found = function(network, torch.from_numpy(scale), torch.tensor(self.facts["present"]), tensors)
        return {name: values.numpy() for name, values in found.items()}

    @torch.inference_mode()
    def shared_vectors(self, city: CityStore, blocks: dict[str, Array], dim: int) -> Array:
        """Return `dim` mixtures of the hidden layers, less those of an average road. All of them vary alike."""
        network, _ = self.load(city)
        average = network.layers(torch.zeros(1, len(network.input_groups)), torch.ones(1, len(GROUPS)))[:2]
        hidden = np.hstack([blocks["first"], blocks["second"]]) - torch.cat(average, dim=1).numpy()
        size = hidden.shape[1]
        signs = np.random.default_rng(0).choice([-1, 1], size)
        rotation = signs[:, None] * linalg.hadamard(size) / math.sqrt(size)
        return np.asarray(hidden @ rotation.take(range(dim), axis=1, mode="wrap").astype(np.float32))


@task("apply_network")
@one_thread()
def apply_network(stage: StageStore, rows: StoredFile, *, network: CityNetwork) -> Receipt:
    """Store the network's second layer and predictions for a shard's roads, for their neighbours to read."""
    layers = network.apply(stage.city, hidden_layers, {"inputs": stage.city.read_arrays(rows)["inputs"]})
    matrices = {"hidden": layers["second"], "predicted": np.hstack([layers["traits"], layers["tags"]])}
    return Receipt(tables={name: [write_matrix(stage, name, matrix)] for name, matrix in matrices.items()})


def _links(graph: GraphRows, rows: Array) -> sparse.csr_array:
    """Return the given rows of the topology without each road's link to itself, with weights of 1."""
    links = graph[rows].tocoo()
    is_other = links.col != rows[links.row]
    return sparse.csr_array((np.ones(is_other.sum()), (links.row[is_other], links.col[is_other])), links.shape)


def _at_junction(city: CityStore, matrix: Shards, rows: Array, towards: GraphRows, back: GraphRows) -> Array:
    """Return the maximum and the mean of `matrix` over the roads that meet at one end of each road of `rows`."""
    linked = _links(towards, rows)
    others = np.unique(linked.indices)
    own = sparse.csr_array((np.ones(len(rows)), (np.arange(len(rows)), rows)), linked.shape)
    meeting = own + linked
    if len(others):
        meeting = meeting + linked[:, others] @ _links(back, others)
    needed = np.unique(meeting.indices)
    meeting = (meeting[:, needed] > 0).astype(np.float32)
    values = read_rows(city, matrix, needed)
    maximum = np.maximum.reduceat(values[meeting.indices], meeting.indptr[:-1])
    return np.hstack([maximum, row_means(meeting) @ values])


@task("spread_network")
def spread_network(
    stage: StageStore, shard: int, *, inputs: CityInputs, streets: Shards, hidden: Shards, predicted: Shards
) -> Receipt:
    """Store the network's outputs pooled over each road's junctions, along its street and in its district."""
    city = stage.city
    rows = np.arange(*shard_starts(inputs.roads)[shard : shard + 2])
    incoming = ShardedGraph(city, inputs.graphs[TOPOLOGY])
    outgoing = ShardedGraph(city, inputs.reversed_topology)
    at_start = _at_junction(city, predicted, rows, towards=incoming, back=outgoing)
    at_end = _at_junction(city, predicted, rows, towards=outgoing, back=incoming)
    views = {
        "junctions": np.hstack([at_start, at_end]),
        "long_street": smooth_shard(city, hidden, shard, ShardedGraph(city, streets), [LONG_STREET_HOPS]),
        "district": smooth_shard(city, hidden, shard, undirected_topology(city, inputs), [DISTRICT_HOPS]),
    }
    stored = stage.write_arrays("spread", **{name: values.astype(np.float16) for name, values in views.items()})
    return Receipt(tables={"spread": [stored]})


def stored_blocks(
    executor: Executor, inputs: CityInputs, prepared: Receipt, network: CityNetwork
) -> list[tuple[StoredFile, StoredFile]]:
    """Return the two files of each shard from which `read_blocks` gathers its blocks."""
    rows = prepared.tables["rows"]
    applied = combine(executor.map("applying the network", apply_network, rows, seconds=0.5, network=network)).tables
    shared: dict[str, Any] = {"inputs": inputs, "streets": prepared.tables["streets"], **applied}
    spread = combine(executor.map("spreading its output", spread_network, inputs.shards, seconds=1.5, **shared))
    return list(zip(rows, spread.tables["spread"], strict=True))


def stored_rows(
    city: CityStore, files: tuple[StoredFile, StoredFile], rows: Array | slice = slice(None)
) -> dict[str, Array]:
    """Return the network's `inputs` and the other blocks of a shard's `rows`, given the files from `stored_blocks`."""
    own, spread = ({name: values[rows] for name, values in city.read_arrays(file).items()} for file in files)
    return {name: own[name] for name in ("inputs", *_STORED_BLOCKS)} | spread | {"place": place_waves(own["place"])}


def read_blocks(
    city: CityStore, network: CityNetwork, files: tuple[StoredFile, StoredFile], rows: Array | slice = slice(None)
) -> dict[str, Array]:
    """Return the blocks of features of a shard's `rows`, by name, given the files from `stored_blocks`."""
    return network.apply(city, with_layers, stored_rows(city, files, rows))


def stacked(parts: list[dict[str, Array]]) -> dict[str, Array]:
    """Join the arrays of each name by their rows. It empties `parts` as it goes, to save memory."""
    return {name: np.vstack([part.pop(name) for part in parts]) for name in sorted(parts[0])}


def sample_share(inputs: CityInputs, cities: int) -> float:
    """Return the share of a city's roads that a projection is fitted to. Several cities weigh the same."""
    share = _SAMPLED_ROADS / cities / sum(file.rows for file in inputs.roads)
    return share if cities > 1 else min(share, 1)


def sample_rows(roads: int, share: float) -> Array:
    """Return a share of a shard's rows. A share above 1 repeats them."""
    return np.resize(np.random.default_rng(0).permutation(roads), math.ceil(roads * share))


def read_samples(store: str, samples: dict[str, Shards]) -> dict[str, Array]:
    """Return the blocks of all the sampled roads, given each city's files."""
    return stacked([CityStore(store, name).read_arrays(file) for name, files in samples.items() for file in files])
