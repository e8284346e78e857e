"""The pretrained network and a city's projection, with the city's inputs, as a torch module."""

from typing import Any

import torch
from torch import Tensor, nn

from garner_ray.arrays import Array
from garner_ray.recipes.parts import Constants, load_weights, with_prefix
from garner_ray.recipes.pretrained.blocks import CITY_SCALE, with_layers
from garner_ray.recipes.pretrained.network import NetworkShape, RoadNetwork
from garner_ray.recipes.pretrained.projection import PROJECTION_PREFIX, Projection


class TunableProjection(nn.Module):
    """A fitted projection whose last, linear map has gradients. Its scales stay as they were fitted."""

    def __init__(self, model: dict[str, Array]) -> None:
        super().__init__()
        tensors = with_prefix(model, PROJECTION_PREFIX)
        self.weights = nn.Parameter(torch.tensor(tensors.pop("weights")))
        self.bias = nn.Parameter(torch.tensor(tensors.pop("bias")))
        self.fitted = Constants(tensors)

    def tensors(self) -> dict[str, Tensor]:
        """Return the projection's tensors, as `Projection` takes them."""
        return self.fitted.tensors() | {"weights": self.weights, "bias": self.bias}


class PretrainedModule(nn.Module):
    """Runs the network on some roads' inputs, and projects them. Its means over other roads stay as stored."""

    def __init__(self, card: dict[str, Any], model: dict[str, Array], roads: dict[str, Array]) -> None:
        super().__init__()
        self.network = load_weights(RoadNetwork(NetworkShape(**card["shape"])), model)
        self.projection = TunableProjection(model)
        self.city = Constants({"scale": model[CITY_SCALE], "present": roads["present"]})
        self.roads = Constants({name: values for name, values in roads.items() if name != "present"})

    def forward(self, roads: Tensor) -> Tensor:
        rows = self.roads.rows(roads, self.projection.weights.dtype)
        blocks = with_layers(self.network, self.city["scale"], self.city["present"], rows)
        vectors: Tensor = Projection(self.projection.tensors())(blocks)
        return vectors
