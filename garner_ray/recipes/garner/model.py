"""Garner's model and loss, with each road contrasted against the other roads of a sample.

A road has a row in each of three views: the mean of the map's features over its neighbours in that graph. One encoder
turns each view into Z, and another turns the road's photos into Z_photos. With `match` for the InfoNCE loss,

    loss = match(Z_photos, Z_topology) + Σ weight_v · (match(Z_photos, Z_v) + DUAL_WEIGHT · match(Z_topology, Z_v))

where v is diffusion, the First Law of Geography, or similarity, the Third. Similarity also has spectral negatives.
In the shapes below, n is the number of roads and d is `contrast_dim`.
"""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional

from garner_ray.recipes.loop import OptimiserSettings, RecipeModel
from garner_ray.recipes.parts import SIMILARITY, TOPOLOGY
from garner_ray.recipes.products import Linear, linear

TEMPERATURE = 0.3
# Two views of the map share most of their inputs, so matching them teaches less than matching either with a photo.
DUAL_WEIGHT = 0.1


@dataclass(frozen=True)
class Shape:
    """The widths of the model's inputs, layers and embeddings, and the views that it contrasts."""

    map_dim: int
    photo_dim: int
    """The number of principal components of the photos, or 0 for a model without photos."""
    view_weights: Mapping[str, float]
    """The weight of each view that is in use. Topology always is."""
    hidden_dim: int = 256
    contrast_dim: int = 64
    embedding_dim: int = 512


@dataclass(frozen=True)
class Batch:
    """A sample of n roads."""

    views: Mapping[str, Tensor]
    """For each view, `[n, map_dim]`."""
    photos: Tensor
    """`[n, photo_dim]`."""
    has_photos: bool
    """False for a city that has none, and trains beside others that have."""
    spectral_negatives: Tensor | None
    """`[n, map_dim]`: each road's mean over its neighbours in a random regular graph."""


@dataclass(frozen=True)
class Encodings:
    """What the two encoders make of a batch. Each tensor is `[n, d]`."""

    views: Mapping[str, Tensor]
    """Z_v for each view."""
    photos: Tensor | None
    """Z_photos, or None for a model without photos."""
    negatives: Mapping[str, Tensor]
    """The encoded spectral negatives, under the view that has them: similarity, or none."""


class Encoder(nn.Module):
    """Maps rows to unit vectors through one hidden layer."""

    def __init__(self, input_dim: int, shape: Shape) -> None:
        super().__init__()
        self.hidden = Linear(input_dim, shape.hidden_dim)
        self.output = Linear(shape.hidden_dim, shape.contrast_dim)

    def forward(self, rows: Tensor) -> Tensor:
        """Return `[n, d]` unit vectors. They are float32 even under mixed precision."""
        hidden = functional.gelu(self.hidden(rows))  # [n, hidden_dim]
        return functional.normalize(self.output(hidden).float())


def match(anchors: Tensor, positives: Tensor, negatives: Tensor | None = None) -> Tensor:
    """Return the InfoNCE loss of finding each anchor's positive among the sample's, and each positive's anchor.

    All are `[n, d]` unit vectors. An anchor must also prefer its positive to all the further `negatives`.
    """
    candidates = positives if negatives is None else torch.cat([positives, negatives])
    logits = linear(anchors, candidates).float() / TEMPERATURE  # [n, n], or [n, 2n] with negatives
    own = torch.arange(len(anchors), device=anchors.device)
    finding_positives = functional.cross_entropy(logits, own)
    finding_anchors = functional.cross_entropy(logits[:, : len(own)].T, own)
    return (finding_positives + finding_anchors) / 2


class CityGarner(RecipeModel):
    """One encoder that all views of the map share, and one for photos."""

    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.shape = shape
        self.map_encoder = Encoder(shape.map_dim, shape)
        self.photo_encoder = Encoder(shape.photo_dim, shape) if shape.photo_dim else None

    def optimiser_settings(self) -> OptimiserSettings:
        return OptimiserSettings(weight_decay=0.01, learning_rate_scales={})

    def encode(self, batch: Batch) -> Encodings:
        """Return the encodings of the batch's views, photos and spectral negatives."""
        views = {view: self.map_encoder(batch.views[view]) for view in self.shape.view_weights}
        photos = self.photo_encoder(batch.photos) if self.photo_encoder else None
        negatives = {}
        if SIMILARITY in views and batch.spectral_negatives is not None:
            negatives[SIMILARITY] = self.map_encoder(batch.spectral_negatives)
        return Encodings(views, photos, negatives)

    def loss(self, encodings: Encodings, *, has_photos: bool) -> Tensor:
        """Return the weighted sum of each view's match with the photos, and with topology."""
        # A weight of 0 still gives each parameter the gradient that data-parallel workers wait for.
        photo_weight = 1 if has_photos else 0
        terms = []
        for view, weight in self.shape.view_weights.items():
            positives = encodings.views[view]
            negatives = encodings.negatives.get(view)
            if encodings.photos is not None:
                terms.append(weight * photo_weight * match(encodings.photos, positives, negatives))
            if view != TOPOLOGY:
                terms.append(weight * DUAL_WEIGHT * match(encodings.views[TOPOLOGY], positives, negatives))
        return torch.stack(terms).sum()

    def forward(self, batch: Batch) -> Tensor:
        return self.loss(self.encode(batch), has_photos=batch.has_photos)

    def embed_map(self, views: Mapping[str, Tensor]) -> Tensor:
        """Return the weighted mean of the views' encodings, `[n, d]`, given each view's `[n, map_dim]` rows."""
        weights = self.shape.view_weights
        total = torch.stack([weight * self.map_encoder(views[view]) for view, weight in weights.items()]).sum(dim=0)
        return total / sum(weights.values())
