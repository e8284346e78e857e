"""The masked recipe's work on shards. Its layer is linear before the activation, so each view is computed only once."""

from typing import Any

import numpy as np
import pyarrow as pa
import safetensors.numpy
import torch

from garner_ray.arrays import Array, vector_column
from garner_ray.execution.executor import Executor
from garner_ray.execution.tasks import task
from garner_ray.network.matrices import row_means, with_self_loops
from garner_ray.network.sharded import Neighbours, ShardedGraph, propagate, shard_starts
from garner_ray.recipes.inputs import CityInputs, Sampling
from garner_ray.recipes.masked.model import MaskedGarner, MaskedShape, RowSampler
from garner_ray.recipes.parts import SIMILARITY, TOPOLOGY, is_held_out, random_regular_graph, with_weights
from garner_ray.recipes.products import SparseRows
from garner_ray.recipes.scaling import Scaling, fit_scaling
from garner_ray.recipes.smoothing import StoredMatrix, smooth_shard, undirected_topology, write_matrix, write_streets
from garner_ray.store.city import CityStore, StageStore
from garner_ray.store.manifest import Receipt, StoredFile, combine

STREET_HOPS, AROUND_HOPS = 8, 12
# A factor for each view. Means vary less than their inputs, but the mean of similar roads adds little that is new.
VIEW_GAINS = (1.4, 1.7, 0.5)
MAX_TRAINING_ROADS = 250_000


def basis(executor: Executor, inputs: CityInputs, others: dict[str, CityInputs]) -> bytes | None:
    fitted = executor.one("fitting scales", fit_scaling, inputs, others=others)
    return executor.stage.city.read_bytes(fitted.file("basis"))


@task("scale_shard")
def scale_shard(stage: StageStore, shard: int, *, inputs: CityInputs, scaling: StoredFile) -> Receipt:
    rows = Scaling(stage.city.read_arrays(scaling)).rows(stage.city, inputs, shard, "road", "vector")
    return Receipt(tables={"scaled": [write_matrix(stage, "scaled", rows)]})


@task("gather_views")
def gather_views(
    stage: StageStore,
    shard: int,
    *,
    inputs: CityInputs,
    scaling: StoredFile,
    scaled: list[StoredFile],
    streets: list[StoredFile],
    similar: Neighbours | None,
) -> Receipt:
    """Store each road's inputs and views as `rows`, and the shard's share of the training set as `sample`."""
    city, starts = stage.city, shard_starts(inputs.roads)
    own = StoredMatrix(scaled).rows(city, shard)
    views = [
        smooth_shard(city, scaled, shard, ShardedGraph(city, streets), [STREET_HOPS]),
        smooth_shard(city, scaled, shard, undirected_topology(city, inputs), [AROUND_HOPS]),
        np.zeros_like(own),
    ]
    if similar:
        graph = row_means(ShardedGraph(city, inputs.graphs[SIMILARITY]).shard(shard))
        (views[-1],) = propagate([graph], starts, similar.reader(city, shard))
    area = Scaling(city.read_arrays(scaling)).rows(city, inputs, shard, "area")
    rows = np.hstack([own, area, *map(np.multiply, views, VIEW_GAINS)]).astype(np.float16)
    held_out = is_held_out(city.read_table(inputs.roads[shard], ["h3"])["h3"])
    whole = sample = stage.write_arrays("rows", rows=rows, is_held_out=held_out)
    if starts[-1] > MAX_TRAINING_ROADS:
        drawn = np.random.default_rng(shard).permutation(len(rows))[: 1 + len(rows) * MAX_TRAINING_ROADS // starts[-1]]
        sample = stage.write_arrays("sample", rows=rows[drawn], is_held_out=held_out[drawn])
    return Receipt(tables={"rows": [whole], "sample": [sample]})


def prepare(executor: Executor, inputs: CityInputs, basis: bytes | None) -> Receipt:
    assert basis is not None
    file = executor.stage.write_bytes("basis", basis, extension="safetensors")
    shared: dict[str, Any] = {"inputs": inputs, "scaling": file}
    scaled = combine(executor.map("scaling inputs", scale_shard, inputs.shards, **shared)).tables["scaled"]
    streets = executor.one("following streets", write_streets, inputs.roads, topology=inputs.graphs[TOPOLOGY])
    similarity = inputs.graphs.get(SIMILARITY)
    similar = None if similarity is None else Neighbours.of(executor, [similarity], StoredMatrix(scaled))
    shared |= {"scaled": scaled, "streets": streets.tables["streets"], "similar": similar}
    gathered = executor.map("gathering views", gather_views, inputs.shards, **shared)
    dims = Scaling(safetensors.numpy.load(basis)).dims()
    return combine([Receipt(tables={"basis": [file]}, facts={"dims": dims}), *gathered])


def _shape(inputs: CityInputs, prepared: Receipt) -> MaskedShape:
    return MaskedShape(**prepared.facts["dims"], views=tuple(inputs.graphs))


def new_model(inputs: CityInputs, prepared: Receipt) -> MaskedGarner:
    return MaskedGarner(_shape(inputs, prepared))


def new_sampler(
    city: CityStore, inputs: CityInputs, prepared: Receipt, sampling: Sampling, device: torch.device
) -> RowSampler:
    shards = [city.read_arrays(file) for file in prepared.tables["sample"]]
    held_out = np.concatenate([shard["is_held_out"] for shard in shards])
    rows = np.concatenate([shard.pop("rows") for shard in shards])
    # In a village of a few H3 cells, validate on the training rows, since no cell can be spared.
    training, validation = (rows[~held_out], rows[held_out]) if 0 < held_out.mean() < 0.25 else (rows, rows)
    size, negative_graph = min(sampling.sample_size, len(training)), None
    if sampling.negative_degree:
        regular = random_regular_graph(size, sampling.negative_degree, sampling.seed)
        negative_graph = SparseRows.of(row_means(with_self_loops(regular)), device)
    return RowSampler(_shape(inputs, prepared), training, validation, negative_graph, size, sampling.seed, device)


def shard_rows(city: CityStore, inputs: CityInputs, prepared: Receipt, shard: int) -> tuple[Array, Array]:
    """Return a shard's input rows for the model, and the Fourier features of its roads' positions."""
    place = Scaling(city.read_arrays(prepared.file("basis"))).rows(city, inputs, shard, "place")
    return city.read_arrays(prepared.tables["rows"][shard])["rows"].astype(np.float32), place


@task("encode_shard")
@torch.inference_mode()
def encode_shard(
    stage: StageStore, shard: int, *, inputs: CityInputs, prepared: Receipt, model_file: StoredFile, shape: MaskedShape
) -> Receipt:
    model = with_weights(MaskedGarner(shape), stage.city.read_bytes(model_file))
    rows, place = shard_rows(stage.city, inputs, prepared, shard)
    embeddings = np.hstack([model.embed(shape.split(torch.from_numpy(rows))).numpy(), place])
    return Receipt(tables=stage.write_tables(embeddings=pa.table({"embedding": vector_column(embeddings)})))


def embed(executor: Executor, inputs: CityInputs, prepared: Receipt, fitted: Receipt) -> Receipt:
    shared: dict[str, Any] = {"inputs": inputs, "prepared": prepared, "model_file": fitted.file("model")}
    shape = MaskedShape(**fitted.facts["model"]["shape"])
    return combine(executor.map("encoding roads", encode_shard, inputs.shards, shape=shape, **shared))
