"""Embeds with a masked model: `GELU` of the sum of a road's and its views' encodings, and then its position."""

from typing import Any

import numpy as np
import pyarrow as pa
from scipy.special import ndtr

from garner_ray.arrays import vector_column
from garner_ray.execution.executor import Executor
from garner_ray.execution.tasks import task
from garner_ray.recipes.input_views import read_views, store_views
from garner_ray.recipes.inputs import CityInputs
from garner_ray.recipes.parts import VIEWS
from garner_ray.store.city import StageStore
from garner_ray.store.manifest import Receipt, StoredFile, combine


def prepare(executor: Executor, inputs: CityInputs, basis: bytes | None) -> Receipt:
    """Store every road's inputs and views, scaled as the model's basis says."""
    assert basis is not None
    return store_views(executor, inputs, executor.stage.write_bytes("basis", basis, extension="safetensors"))


@task("encode_shard")
def encode_shard(
    stage: StageStore, shard: int, *, inputs: CityInputs, prepared: Receipt, model_file: StoredFile
) -> Receipt:
    """Store a shard's embeddings: the model's one layer on each road's inputs and views, beside its position."""
    weights = stage.city.read_arrays(model_file)
    rows, place = read_views(stage.city, inputs, prepared, shard)
    own, views = np.hsplit(rows, [weights["encoders.own"].shape[1]])
    sums = own @ weights["encoders.own"].T + weights["bias"]
    for view, values in zip(VIEWS, np.hsplit(views, len(VIEWS)), strict=True):
        if f"encoders.{view}" in weights:  # An ablation has no similarity view.
            sums += values @ weights[f"encoders.{view}"].T
    embeddings = np.hstack([sums * ndtr(sums), place])
    return Receipt(tables=stage.write_tables(embeddings=pa.table({"embedding": vector_column(embeddings)})))


def embed(executor: Executor, inputs: CityInputs, prepared: Receipt, fitted: Receipt) -> Receipt:
    """Embed every shard with the model in `fitted`."""
    shared: dict[str, Any] = {"inputs": inputs, "prepared": prepared, "model_file": fitted.file("model")}
    return combine(executor.map("encoding roads", encode_shard, inputs.shards, **shared))
