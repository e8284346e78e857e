"""Garner's encoders and the projection, with a city's features, as a torch module."""

from typing import Any

from torch import Tensor, nn

from garner_ray.arrays import Array
from garner_ray.recipes.garner.embedding import Embedder, with_learnt
from garner_ray.recipes.garner.model import CityGarner, Shape
from garner_ray.recipes.parts import Constants, load_weights
from garner_ray.recipes.pretrained.module import TunableProjection


class GarnerModule(nn.Module):
    """Encodes some roads' views and photos, and projects them. The pretrained network stays frozen, as in training."""

    def __init__(self, card: dict[str, Any], model: dict[str, Array], roads: dict[str, Array]) -> None:
        super().__init__()
        self.encoders = load_weights(CityGarner(Shape(**card["shape"])), model)
        self.projection = TunableProjection(model)
        self.roads = Constants(roads)

    def forward(self, roads: Tensor) -> Tensor:
        blocks = with_learnt(self.encoders, self.roads.rows(roads, self.projection.weights.dtype))
        vectors: Tensor = Embedder(self.projection.tensors())(blocks)
        return vectors
