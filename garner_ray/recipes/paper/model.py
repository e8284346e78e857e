"""The paper's model: three one-layer encoders over three graphs of the same roads, trained to agree with each other.

    H         = [X·Wx + bx, C·Wc + bc]    the roads' attributes X and geographic configuration C (their photo vectors)
    Z_v       = PReLU(M_v·H·Θ_v + b_v)    for each view v, whose graph is M_v: topology, diffusion and similarity
    s_v       = sigmoid(mean of Z_v's rows)
    D_v(z, s) = zᵀ·W_v·s + c_v            for diffusion and similarity

The negatives N_v come from the same encoders: on shuffled rows of H or, for similarity, on a random regular graph
(spectral negative sampling). D_v learns to accept (Z_v, s_topology) and (Z_topology, s_v), and to reject the same pairs
with N in place of Z. In the shapes below, n is the number of roads and d is `embedding_dim`.
"""

from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional

from garner_ray.recipes.loop import OptimiserSettings, RecipeModel
from garner_ray.recipes.parts import TOPOLOGY, VIEWS
from garner_ray.recipes.products import Linear, Propagation, linear, without_autocast


@dataclass(frozen=True)
class Shape:
    """The widths of X, of C (0 without photos), of their two parts of H and of Z, and the views that are in use."""

    attribute_dim: int
    image_dim: int
    attribute_hidden: int = 256
    image_hidden: int = 256
    embedding_dim: int = 512
    views: tuple[str, ...] = VIEWS


@dataclass(frozen=True)
class Batch:
    """A uniform sample of n roads, and each view's graph among them."""

    features: Tensor
    """`[X, C]`, as `[n, attribute_dim + image_dim]`."""
    graphs: dict[str, Propagation]
    """`[2n, n]` for each view: M_v, above the matrix that gives N_v (M_v with shuffled columns, or a random graph)."""


@dataclass(frozen=True)
class Encoding:
    """What one view's encoder makes of a batch."""

    positives: Tensor  # Z_v, [n, d]
    negatives: Tensor  # N_v, [n, d]
    summary: Tensor  # s_v, [d]


class ViewEncoder(nn.Module):
    """One graph convolution, `PReLU(M·H·Θ + b)`. Θ comes before M, so positives and negatives share one `H·Θ`."""

    def __init__(self, hidden_dim: int, embedding_dim: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(nn.init.xavier_uniform_(torch.empty(hidden_dim, embedding_dim)))
        self.bias = nn.Parameter(torch.zeros(embedding_dim))
        self.slope = nn.Parameter(torch.tensor([0.25]))

    def transform(self, hidden: Tensor) -> Tensor:
        """Return `H·Θ`, `[n, d]`. It is float32 even under mixed precision, as is all that follows it."""
        return linear(hidden, self.weight.T).float()

    def activate(self, propagated: Tensor) -> Tensor:
        """Return Z, given `M·H·Θ`."""
        with without_autocast(propagated.device):
            return functional.prelu(propagated + self.bias, self.slope)

    def forward(self, graph: Propagation, hidden: Tensor) -> Tensor:
        """Return one row of d values for each row of the graph's matrix."""
        return self.activate(graph @ self.transform(hidden))


class Critic(nn.Module):
    """The bilinear discriminator `D(z, s) = zᵀ·W·s + c`, of a road's encoding z and a graph's summary s."""

    def __init__(self, embedding_dim: int) -> None:
        super().__init__()
        bound = embedding_dim**-0.5
        self.weight = nn.Parameter(torch.empty(embedding_dim, embedding_dim).uniform_(-bound, bound))
        self.bias = nn.Parameter(torch.empty(1).uniform_(-bound, bound))

    def forward(self, roads: Tensor, summary: Tensor) -> Tensor:
        """Return `[n]` logits for `[n, d]` roads. `W·s` is the same for every road, so it comes first."""
        return roads @ (self.weight @ summary) + self.bias


class Garner(RecipeModel):
    """The projections, one encoder for each view, and one critic for each view but topology."""

    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.shape = shape
        self.road_projection = Linear(shape.attribute_dim, shape.attribute_hidden)
        self.image_projection = Linear(shape.image_dim, shape.image_hidden) if shape.image_dim else None
        hidden_dim = shape.attribute_hidden + (shape.image_hidden if shape.image_dim else 0)
        self.encoders = {view: self.new_encoder(hidden_dim) for view in shape.views}
        self.critics = {view: Critic(shape.embedding_dim) for view in shape.views if view != TOPOLOGY}
        # Model files have the weights under these names.
        for view, encoder in self.encoders.items():
            self.add_module(f"{view}_encoder", encoder)
        for view, critic in self.critics.items():
            self.add_module(f"{view}_critic", critic)

    def new_encoder(self, hidden_dim: int) -> ViewEncoder:
        """Return an untrained encoder for one view."""
        return ViewEncoder(hidden_dim, self.shape.embedding_dim)

    def optimiser_settings(self) -> OptimiserSettings:
        return OptimiserSettings(weight_decay=0, learning_rate_scales={})

    def project(self, features: Tensor) -> Tensor:
        """Return H, `[n, attribute_hidden + image_hidden]`, given `[X, C]`."""
        attributes, geo_configuration = features.split([self.shape.attribute_dim, self.shape.image_dim], dim=1)
        parts = [self.road_projection(attributes)]
        if self.image_projection is not None:
            parts.append(self.image_projection(geo_configuration))
        return torch.cat(parts, dim=1)

    def encode(self, batch: Batch) -> dict[str, Encoding]:
        """Return each view's positives, negatives and summary."""
        hidden = self.project(batch.features)
        encodings = {}
        for view, encoder in self.encoders.items():
            positives, negatives = encoder(batch.graphs[view], hidden).chunk(2)
            encodings[view] = Encoding(positives, negatives, summary=positives.mean(dim=0).sigmoid())
        return encodings

    def contrast(self, critic: Critic, view: Encoding, topology: Encoding) -> Tensor:
        """Return the critic's binary cross-entropy on the roads of each of two views, given the other's summary."""
        true = torch.cat([critic(view.positives, topology.summary), critic(topology.positives, view.summary)])
        false = torch.cat([critic(view.negatives, topology.summary), critic(topology.negatives, view.summary)])
        labels = torch.cat([torch.ones_like(true), torch.zeros_like(false)])  # [4n]
        return functional.binary_cross_entropy_with_logits(torch.cat([true, false]), labels)

    def loss(self, encodings: dict[str, Encoding]) -> Tensor:
        """Return the mean of topology's contrasts with diffusion (the First Law) and similarity (the Third)."""
        terms = [self.contrast(critic, encodings[view], encodings[TOPOLOGY]) for view, critic in self.critics.items()]
        return torch.stack(terms).mean()

    def forward(self, batch: Batch) -> Tensor:
        encodings = self.encode(batch)
        with without_autocast(batch.features.device):
            return self.loss(encodings)

    def transform(self, features: Tensor, views: Iterable[str] | None = None) -> dict[str, Tensor]:
        """Return `H·Θ_v` for each view, or for those named. Embedding relies on its being affine in `[X, C]`."""
        hidden = self.project(features)
        return {view: self.encoders[view].transform(hidden) for view in views or self.encoders}

    def embed(self, propagated: dict[str, Tensor]) -> Tensor:
        """Return the `[n, d]` embeddings, the mean of the views' Z_v, given each `M_v·H·Θ_v` on the whole graph."""
        return torch.stack([self.encoders[view].activate(rows) for view, rows in propagated.items()]).mean(dim=0)
