"""Trains a user's model on the paper's samples, and embeds with it."""

from dataclasses import dataclass
from typing import Any

import pyarrow as pa
import torch
from torch import Tensor, nn

from garner_ray.arrays import Array, vector_column
from garner_ray.errors import GarnerError, first_line
from garner_ray.execution.executor import Executor
from garner_ray.execution.tasks import task
from garner_ray.recipes.inputs import CityInputs
from garner_ray.recipes.own.classes import model_class
from garner_ray.recipes.paper import method as paper
from garner_ray.recipes.paper.base import RoadModel
from garner_ray.recipes.paper.module import CityGraphs, shape_in
from garner_ray.recipes.paper.settings import Settings
from garner_ray.recipes.parts import load_weights
from garner_ray.store.city import StageStore
from garner_ray.store.manifest import Receipt, StoredFile


def _trained_model(target: str, card: dict[str, Any], tensors: dict[str, Array]) -> RoadModel:
    """Return the model in a model file, built by the class as it is now."""
    model = model_class(target)
    try:
        return load_weights(model(shape_in(card), model.Settings.model_validate(card["settings"])), tensors)
    except (RuntimeError, ValueError) as error:
        raise GarnerError(
            f"{target} has changed since the model was trained, and no longer fits it: {first_line(error)}\n"
            "Restore that version of its code, or train again."
        ) from None


class WholeCity(nn.Module):
    """Embeds the whole city at each call, since a model of the user's may look at any road to embed another."""

    def __init__(self, model: RoadModel, city: CityGraphs) -> None:
        super().__init__()
        self.model = model
        self.city = city

    def forward(self, roads: Tensor) -> Tensor:
        features = self.city.features
        vectors = self.model.embed(features, self.city.graphs())
        expected = (len(features), self.model.shape.embedding_dim)
        if vectors.shape != expected:
            raise GarnerError(
                f"{type(self.model).__name__}.embed gave the shape {tuple(vectors.shape)}, and {expected} is needed: "
                "a row for each road, of `self.shape.embedding_dim` values, which is train.dim."
            )
        return vectors[roads]


@task("embed_city")
@torch.inference_mode()
def embed_city(
    stage: StageStore, inputs: CityInputs, *, target: str, card: dict[str, Any], model_file: StoredFile
) -> Receipt:
    """Store every shard's embeddings."""
    city = stage.city
    module = OwnMethod(target).new_module(card, city.read_arrays(model_file), paper.whole_city(city, inputs))
    sizes = [file.rows for file in inputs.roads]
    vectors = module(torch.arange(sum(sizes)))
    if not vectors.isfinite().all():
        raise GarnerError(f"The embeddings of {target} hold NaN or infinite values. Check its `embed`.")
    tables = (pa.table({"embedding": vector_column(shard.numpy())}) for shard in vectors.split(sizes))
    return Receipt(tables={"embeddings": [stage.write_table("embeddings", table) for table in tables]})


@dataclass(frozen=True)
class OwnMethod:
    """The paper recipe's `Method`, with the user's class `target` as its model."""

    target: str

    basis = staticmethod(paper.basis)
    prepare = staticmethod(paper.prepare)
    new_sampler = staticmethod(paper.new_sampler)
    after_training = staticmethod(paper.after_training)
    road_arrays = staticmethod(paper.road_arrays)

    def new_model(self, inputs: CityInputs, prepared: Receipt, settings: Settings, start: bytes | None) -> RoadModel:
        """Return the user's model before its first step."""
        model = model_class(self.target)(paper.shape_of(inputs, settings.dim), settings)
        model.is_users = True
        return model

    def embed(self, executor: Executor, inputs: CityInputs, prepared: Receipt, fitted: Receipt) -> Receipt:
        """Embed all roads in one task, which holds the whole city, as a training worker does."""
        shared: dict[str, Any] = {"card": fitted.facts["model"], "model_file": fitted.file("model")}
        return executor.one("embedding roads", embed_city, inputs, target=self.target, **shared)

    def new_module(self, card: dict[str, Any], model: dict[str, Array], roads: dict[str, Array]) -> nn.Module:
        """Return the trained model, with the city's features and graphs."""
        return WholeCity(_trained_model(self.target, card, model), CityGraphs(roads, card["shape"]["views"]))
