"""Garner: three one-layer encoders over three graphs of the same roads, trained to agree with each other."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional

from garner_ray.recipes.loop import OptimiserSettings, RecipeModel
from garner_ray.recipes.paper.encoded import Encoded
from garner_ray.recipes.parts import TOPOLOGY, VIEWS, ViewEncoder
from garner_ray.recipes.products import Propagation, linear


@dataclass(frozen=True)
class Shape:
    attribute_dim: int
    image_dim: int
    """The width of the photo vectors, or 0 for a model without photos."""
    attribute_hidden: int = 256
    image_hidden: int = 256
    embedding_dim: int = 512
    views: tuple[str, ...] = VIEWS


@dataclass(frozen=True)
class Batch:
    features: Tensor
    """The attributes and photo vectors, `[X, C]`, of the n sampled roads."""
    graphs: dict[str, Propagation]
    """For each view, a `[2n, n]` matrix: its graph, and below that the graph that gives its negatives."""


class Critic(nn.Module):
    """The bilinear discriminator `D(z, s) = zᵀ·W·s + c`, of a road's encoding z and a graph summary s."""

    def __init__(self, embedding_dim: int) -> None:
        super().__init__()
        bound = embedding_dim**-0.5
        self.weight = nn.Parameter(torch.empty(embedding_dim, embedding_dim).uniform_(-bound, bound))
        self.bias = nn.Parameter(torch.empty(1).uniform_(-bound, bound))

    def query(self, summary: Tensor) -> Tensor:
        """Return `W·s`, which is the same for all roads."""
        return self.weight @ summary


class Garner(RecipeModel):
    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.shape = shape
        self.road_projection = nn.Linear(shape.attribute_dim, shape.attribute_hidden)
        self.image_projection = nn.Linear(shape.image_dim, shape.image_hidden) if shape.image_dim else None
        hidden_dim = shape.attribute_hidden + (shape.image_hidden if shape.image_dim else 0)
        self.encoders = {view: ViewEncoder(hidden_dim, shape.embedding_dim) for view in shape.views}
        self.critics = {view: Critic(shape.embedding_dim) for view in shape.views if view != TOPOLOGY}
        for role, modules in (("encoder", self.encoders), ("critic", self.critics)):
            for view, module in modules.items():
                self.add_module(f"{view}_{role}", module)

    def optimiser_settings(self) -> OptimiserSettings:
        return OptimiserSettings(weight_decay=0, learning_rate_scales={})

    def _hidden(self, features: Tensor, weight_sums: Tensor | None = None) -> Tensor:
        """Return `[X, 1, C·Wc + bc]`: H, except that X is narrow and so `_folded` applies its projection."""
        attributes, images = features.split([self.shape.attribute_dim, self.shape.image_dim], dim=1)
        hidden = [attributes, torch.ones_like(attributes[:, :1]) if weight_sums is None else weight_sums]
        if self.image_projection:
            hidden.append(linear(images, self.image_projection.weight, self.image_projection.bias))
            if weight_sums is not None:
                hidden[-1] += (weight_sums - 1) * self.image_projection.bias
        return torch.cat(hidden, dim=1)

    def _folded(self, view: str) -> Tensor:
        """Return a view's weight matrix Θ with the projection of X multiplied into it."""
        weight = self.encoders[view].weight
        split = self.shape.attribute_hidden
        projection = torch.cat([self.road_projection.weight.T, self.road_projection.bias[None]])
        return torch.cat([projection @ weight[:split], weight[split:]])

    def transform(
        self, features: Tensor, weight_sums: Tensor | None = None, views: list[str] | None = None
    ) -> dict[str, Tensor]:
        """Return `H·Θ` for each view; or `M·H·Θ`, given `M·features` and M's row sums, which scale the biases."""
        hidden = self._hidden(features, weight_sums)
        return {view: linear(hidden, self._folded(view).T) for view in views or self.encoders}

    def _factors(self, batch: Batch) -> dict[str, tuple[Propagation, Tensor]]:
        """Return two factors of each view's `M·H·Θ`. Without photos H is narrow and fixed, so `M·H` comes first."""
        if self.image_projection:
            return {view: (batch.graphs[view], rows) for view, rows in self.transform(batch.features).items()}
        hidden = self._hidden(batch.features)
        graphs = batch.graphs
        return {view: (Propagation.dense(graphs[view].matrix @ hidden), self._folded(view)) for view in self.encoders}

    def forward(self, batch: Batch) -> Tensor:
        """Return the loss. Shuffling and propagating commute with Θ, so one product serves positives and negatives."""
        factors = self._factors(batch)
        # Sums over neighbours and the critics stay in float32 under mixed precision.
        with torch.autocast(batch.features.device.type, enabled=False):
            encoded = {}
            for view, encoder in self.encoders.items():
                vector_count = len(self.critics) if view == TOPOLOGY else 1
                encoded[view] = Encoded.of(*factors[view], encoder.bias, encoder.slope, vector_count=vector_count)
            summaries = {view: rows.mean.sigmoid() for view, rows in encoded.items()}
            critics = self.critics.items()
            # Each view's roads against topology's summary, and topology's roads against each view's summary.
            views = torch.cat([encoded[view].dot(critic.query(summaries[TOPOLOGY])[None]) for view, critic in critics])
            topology = encoded[TOPOLOGY].dot(torch.stack([critic.query(summaries[view]) for view, critic in critics]))
            logits = torch.stack([views, topology]) + torch.stack([critic.bias for _, critic in critics])
            is_true = torch.arange(logits.shape[-1], device=logits.device) < len(batch.features)
            return functional.binary_cross_entropy_with_logits(logits, is_true.float().expand_as(logits))

    def embed(self, propagated: dict[str, Tensor]) -> Tensor:
        """Return the embeddings: the mean of the views' encodings, given each view's `M·H·Θ` on the whole graph."""
        return torch.stack([self.encoders[view].activate(rows) for view, rows in propagated.items()]).mean(dim=0)
