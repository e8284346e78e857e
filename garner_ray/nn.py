"""The public torch classes: those to write a recipe with, and the module that a trained city gives."""

from garner_ray.recipes.loop import OptimiserSettings
from garner_ray.recipes.paper.base import Batch, RoadModel, Shape
from garner_ray.recipes.paper.model import Encoding, Garner
from garner_ray.recipes.paper.settings import Settings
from garner_ray.recipes.products import Propagation
from garner_ray.recipes.road_encoder import RoadEncoder

__all__ = [
    "Batch", "Encoding", "Garner", "OptimiserSettings", "Propagation", "RoadEncoder", "RoadModel", "Settings", "Shape",
]  # fmt: skip
