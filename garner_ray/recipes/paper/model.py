"""The paper's model: three one-layer encoders over three graphs of the same roads, trained to agree with each other.

    H         = [X·Wx + bx, C·Wc + bc]    the roads' attributes X and geographic configuration C (their photo vectors)
    Z_v       = PReLU(M_v·H·Θ_v + b_v)    for each view v, whose graph is M_v: topology, diffusion and similarity
    s_v       = sigmoid(mean of Z_v's rows)
    D_v(z, s) = zᵀ·W_v·s + c_v            for diffusion and similarity

The negatives N_v come from the same encoders: on shuffled rows of H or, for similarity, on a random regular graph
(spectral negative sampling). D_v learns to accept (Z_v, s_topology) and (Z_topology, s_v), and to reject the same pairs
with N in place of Z. In the shapes below, n is the number of roads and d is `embedding_dim`.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn
from torch.nn import functional

from garner_ray.recipes.paper.base import Batch, RoadModel, Shape
from garner_ray.recipes.parts import SIMILARITY, TOPOLOGY
from garner_ray.recipes.products import Linear, Propagation, linear, without_autocast

if TYPE_CHECKING:
    from garner_ray.recipes.paper import settings as paper


@dataclass(frozen=True)
class Encoding:
    """What one view's encoder makes of a batch."""

    positives: Tensor  # Z_v, [n, d]
    negatives: Tensor  # N_v, [n, d]
    summary: Tensor  # s_v, [d]


class ViewEncoder(nn.Module):
    """One graph convolution, `PReLU(M·H·Θ + b)`."""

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


class Garner(RoadModel):
    """The projections, one encoder for each view, and one critic for each view but topology."""

    def __init__(self, shape: Shape, settings: "paper.Settings | None" = None) -> None:
        super().__init__(shape, settings)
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

    def new_encoder(self, hidden_dim: int) -> nn.Module:
        """Return an untrained encoder for one view: any module that maps M_v and H to Z_v."""
        return ViewEncoder(hidden_dim, self.shape.embedding_dim)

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
            graph = batch.graphs[view]
            random_graph = batch.random_graph if view == SIMILARITY else None
            if type(encoder) is ViewEncoder:
                # With one layer, shuffling H's rows is renaming M's columns. So both sides share one H·Θ.
                transformed = encoder.transform(hidden)
                shuffled_graph = replace(graph, sources=batch.shuffle[graph.sources])
                positives = encoder.activate(graph @ transformed)
                negatives = encoder.activate((random_graph or shuffled_graph) @ transformed)
            else:
                positives = encoder(graph, hidden).float()
                negatives = encoder(random_graph or graph, hidden if random_graph else hidden[batch.shuffle]).float()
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

    def embed(self, features: Tensor, graphs: Mapping[str, Propagation]) -> Tensor:
        """Return the `[n, d]` embeddings: the mean of the views' Z_v."""
        hidden = self.project(features)
        return torch.stack([encoder(graphs[view], hidden) for view, encoder in self.encoders.items()]).mean(dim=0)
