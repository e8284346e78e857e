"""The pretrained network: two hidden layers that predict a road's masked inputs, and targets that are never inputs."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from garner_ray.arrays import Array
from garner_ray.recipes.loop import OptimiserSettings, RecipeModel
from garner_ray.recipes.parts import step_rng
from garner_ray.recipes.products import Linear, to_device

HIDING_CHANCES = {
    "class": 0.45, "lanes": 0.55, "speed": 0.55, "rules": 0.45, "surroundings": 0.5, "shape": 0.25, "network": 0.25,
}  # fmt: skip
"""The groups of inputs, each with the chance that training hides it from a road. A city may lack any of them."""
GROUPS = list(HIDING_CHANCES)
NO_GROUP = len(GROUPS)
"""Stands for the group of a target that is never an input, such as a tag or a photo."""
NETWORK_VIEWS = ("own", "near", "street", "around")

_DROPOUT = 0.2
# The weight of a target that the network can read among its inputs, where a hidden one has 1.
_VISIBLE_TARGET_WEIGHT = 0.15
_HELD_OUT_ROADS = 128


@dataclass(frozen=True)
class NetworkShape:
    """The network's widths, and the group that each of its inputs and targets belongs to."""

    road_groups: Sequence[int]
    """The index in `GROUPS` of each input that describes the road itself. Each of the views has them all."""
    area_groups: Sequence[int]
    """The index in `GROUPS` of each input that describes the surrounding area. These have no views."""
    target_groups: Sequence[int]
    target_weights: Sequence[float]
    hidden_dim: int = 256
    embedding_dim: int = 512

    @property
    def input_columns(self) -> Array:
        """For each value of a row of inputs, the index of its column among the road's and then the area's."""
        roads = len(self.road_groups)
        areas = len(self.area_groups)
        return np.concatenate([np.tile(np.arange(roads), len(NETWORK_VIEWS)), roads + np.arange(areas)])


@dataclass(frozen=True)
class Batch:
    """A sample of roads, all of one city."""

    inputs: Tensor
    shown: Tensor
    """For each road and each of `GROUPS`, 1 if the network may read the group."""
    targets: Tensor
    """NaN where a target is unknown."""


class RoadNetwork(RecipeModel):
    """A masked autoencoder of a road's inputs, whose hidden layers serve as the road's features."""

    input_groups: Tensor
    target_groups: Tensor
    target_weights: Tensor

    def __init__(self, shape: NetworkShape) -> None:
        super().__init__()
        self.shape = shape
        self.first = Linear(len(shape.input_columns) + len(GROUPS), shape.hidden_dim)
        self.second = Linear(shape.hidden_dim, shape.hidden_dim)
        self.heads = Linear(shape.hidden_dim, len(shape.target_groups))
        constants = {
            "input_groups": torch.tensor([*shape.road_groups, *shape.area_groups])[shape.input_columns],
            "target_groups": torch.tensor(shape.target_groups),
            "target_weights": torch.tensor(shape.target_weights),
        }
        for name, values in constants.items():
            self.register_buffer(name, values, persistent=False)

    def optimiser_settings(self) -> OptimiserSettings:
        return OptimiserSettings(weight_decay=0.2, learning_rate_scales={})

    def layers(self, inputs: Tensor, shown: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return both hidden layers and the predicted targets. The network is told which groups it is not shown."""
        values = torch.cat([inputs * shown[:, self.input_groups], 2 * shown - 1], dim=1)
        first = functional.gelu(self.first(values))
        second = functional.gelu(self.second(first))
        return first, second, self.heads(second)

    def forward(self, batch: Batch) -> Tensor:
        """Return the weighted squared error of the known targets, after taking out each target's mean error.

        Cities differ in how fully they are mapped, so only the differences between one city's roads are learnt.
        """
        is_visible = functional.pad(batch.shown, (0, 1))[:, self.target_groups]
        weights = ~batch.targets.isnan() * (1 - (1 - _VISIBLE_TARGET_WEIGHT) * is_visible)
        _, _, predicted = self.layers(batch.inputs, batch.shown)
        errors = predicted.float() - batch.targets.nan_to_num()
        errors = errors - (errors * weights).sum(dim=0) / weights.sum(dim=0).clamp(min=1e-6)
        return (errors.square() * weights * self.target_weights).sum() / len(errors)


@dataclass
class ChunkSampler:
    """Draws each batch from one stored chunk of a city's roads, and holds none, so any number of cities can train."""

    shape: NetworkShape
    read_chunk: Callable[[int], dict[str, Array]]
    """Returns a chunk's `inputs`, `targets` and `is_held_out`."""
    chunk_roads: Array
    present: Array
    """For each of `GROUPS`, whether the city has it."""
    sample_size: int
    seed: int
    device: torch.device

    @property
    def held_out(self) -> list[Batch]:
        """One fixed validation batch, of roads in H3 cells that training does not see."""
        return [self._draw(np.random.default_rng(self.seed), _HELD_OUT_ROADS, is_held_out=True)]

    def _draw(self, rng: np.random.Generator, size: int, *, is_held_out: bool) -> Batch:
        chances = self.chunk_roads / self.chunk_roads.sum()
        chunk = self.read_chunk(int(rng.choice(len(chances), p=chances)))
        # A village of a few H3 cells validates on its training roads, since no cell can be spared.
        can_spare = 0 < chunk["is_held_out"].mean() < 0.25
        rows = rng.choice(np.flatnonzero((chunk["is_held_out"] == is_held_out) | ~can_spare), size)
        inputs = chunk["inputs"][rows].astype(np.float32)
        if not is_held_out and rng.random() < 0.5:
            # Rescaling stands in for the many cities that are denser or sparser than any that the network sees.
            inputs = ((inputs - inputs.mean(axis=0)) / (inputs.std(axis=0) + 0.25)).clip(-5, 5)
        if not is_held_out:
            columns = self.shape.input_columns
            is_kept = rng.random((size, columns.max(initial=0) + 1)) > _DROPOUT  # An input drops from all its views.
            inputs *= is_kept[:, columns] / np.float32(1 - _DROPOUT)
        shown = (rng.random((size, len(GROUPS))) > np.array([*HIDING_CHANCES.values()])) & self.present
        return Batch(*(to_device(part, self.device).float() for part in (inputs, shown, chunk["targets"][rows])))

    def __call__(self, step: int, rank: int) -> Batch:
        return self._draw(step_rng(self.seed, step, rank), self.sample_size, is_held_out=False)
