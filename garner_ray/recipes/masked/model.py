"""The masked recipe's model (one layer over a road and its three views), its two losses, and its sampler."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from garner_ray.arrays import Array
from garner_ray.recipes.loop import OptimiserSettings, RecipeModel
from garner_ray.recipes.parts import DIFFUSION, OWN, SIMILARITY, TOPOLOGY, VIEWS, step_rng
from garner_ray.recipes.products import SparseRows, linear, to_device

HIDDEN_SHARE = 0.5
TEMPERATURE = 0.2
CONTRAST_WEIGHT = 0.02
_CRITIC_DIM = 64
_HELD_OUT_BATCHES = 8


@dataclass(frozen=True)
class MaskedShape:
    road_dim: int
    """The number of inputs that describe the road itself. Each view holds their means over other roads."""
    area_dim: int
    """The number of inputs that describe the surrounding area. The views leave these out."""
    place_dim: int = 0
    """The number of values at the end of the embedding that encode position. They are not learnt."""
    views: tuple[str, ...] = VIEWS
    embedding_dim: int = 512

    def split(self, rows: Tensor) -> dict[str, Tensor]:
        """Split stored rows into the road's own inputs (those of its area included) and each view that is in use."""
        parts = rows.split([self.road_dim + self.area_dim, *[self.road_dim] * len(VIEWS)], dim=1)
        return {name: part for name, part in zip((OWN, *VIEWS), parts, strict=True) if name in (OWN, *self.views)}


@dataclass(frozen=True)
class Batch:
    rows: Mapping[str, Tensor]
    hidden: Tensor
    """The mask: 1 for each input that the model must reconstruct. It is hidden in the road's views too."""
    spectral_negatives: Tensor | None
    """Each road's mean over its neighbours in a random regular graph."""


class MaskedGarner(RecipeModel):
    def __init__(self, shape: MaskedShape) -> None:
        super().__init__()
        self.shape, width = shape, shape.embedding_dim - shape.place_dim
        dims = {OWN: shape.road_dim + shape.area_dim} | dict.fromkeys(shape.views, shape.road_dim)
        # Each unit starts with a sum of about variance 1, which makes the untrained layer good random features.
        initial = [(name, torch.randn(width, dim) / sum(dims.values()) ** 0.5) for name, dim in dims.items()]
        self.encoders = nn.ParameterDict(initial)
        self.bias = nn.Parameter(0.3 * torch.randn(width))
        self.decoder = nn.Linear(width, dims[OWN] + 2 * shape.road_dim)
        self.critic = nn.Linear(width, _CRITIC_DIM, bias=False)

    def optimiser_settings(self) -> OptimiserSettings:
        # The decay is strong, so that the random initial weights fade unless the loss needs them.
        return OptimiserSettings(weight_decay=2.5, learning_rate_scales={})

    def _activate(self, sums: Tensor) -> Tensor:
        return functional.gelu(sums + self.bias)

    def embed(self, rows: Mapping[str, Tensor]) -> Tensor:
        return self._activate(torch.stack([linear(rows[name], self.encoders[name]) for name in rows]).sum(dim=0))

    def _reconstruction_loss(self, batch: Batch, sums: dict[str, Tensor]) -> Tensor:
        """Return the mean squared error on the hidden inputs, and on the same in the topology and diffusion views."""
        targets = [batch.rows[name] for name in (OWN, TOPOLOGY, DIFFUSION)]
        hidden = torch.cat([batch.hidden[:, : target.shape[1]] for target in targets], dim=1)
        predicted = linear(self._activate(sum(sums.values())), self.decoder.weight, self.decoder.bias)  # type: ignore[arg-type]
        return ((predicted.float() - torch.cat(targets, dim=1)).square() * hidden).sum() / hidden.sum().clamp(min=1)

    def _contrastive_loss(self, batch: Batch, sums: dict[str, Tensor]) -> Tensor:
        """Return the InfoNCE loss of matching a road's inputs and topology view to its row in each other view."""

        def project(part: Tensor) -> Tensor:
            return functional.normalize(self.critic(self._activate(part)).float())

        anchors, losses = project(sums[OWN] + sums[TOPOLOGY]), []
        for view in (view for view in (DIFFUSION, SIMILARITY) if view in sums):
            logits = (anchors @ project(sums[view]).T).float()
            if view == SIMILARITY and batch.spectral_negatives is not None:
                negatives = project(linear(batch.spectral_negatives, self.encoders[view]))
                logits = torch.cat([logits, (anchors * negatives).sum(dim=1, keepdim=True)], dim=1)
            own_row = torch.arange(len(logits), device=logits.device)
            losses.append(functional.cross_entropy(logits / TEMPERATURE, own_row))
        return torch.stack(losses).mean()

    def forward(self, batch: Batch) -> Tensor:
        shown = (1 - batch.hidden) / (1 - HIDDEN_SHARE)
        masked = {name: rows * shown[:, : rows.shape[1]] for name, rows in batch.rows.items()}
        sums = {name: linear(rows, self.encoders[name]) for name, rows in masked.items()}
        return self._reconstruction_loss(batch, sums) + CONTRAST_WEIGHT * self._contrastive_loss(batch, sums)


@dataclass
class RowSampler:
    """Draws batches of rows, each with a random mask."""

    shape: MaskedShape
    training: Array
    validation: Array
    """The rows that the held-out batches are drawn from."""
    negative_graph: SparseRows | None
    """A random regular graph over the rows of a batch, or None for no spectral negatives."""
    sample_size: int
    seed: int
    device: torch.device

    def __post_init__(self) -> None:
        rng = np.random.default_rng(self.seed)
        count = min(_HELD_OUT_BATCHES, 1 + 2 * len(self.validation) // self.sample_size)
        self.held_out = [self._draw(self.validation, rng) for _ in range(count)]

    def _draw(self, candidates: Array, rng: np.random.Generator) -> Batch:
        chosen = rng.choice(len(candidates), self.sample_size, replace=self.sample_size > len(candidates))
        rows = self.shape.split(to_device(candidates[chosen], self.device).float())
        hidden = to_device(rng.random(rows[OWN].shape, dtype=np.float32) < HIDDEN_SHARE, self.device).float()
        own = rows[OWN][:, : self.shape.road_dim].contiguous()
        return Batch(rows, hidden, self.negative_graph @ own if self.negative_graph else None)

    def __call__(self, step: int, rank: int) -> Batch:
        return self._draw(self.training, step_rng(self.seed, step, rank))
