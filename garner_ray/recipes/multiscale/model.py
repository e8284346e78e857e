"""The multiscale recipe's model, with one tower for attributes and one for photos, and its sampler."""

import threading
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from garner_ray.arrays import Array
from garner_ray.recipes.loop import OptimiserSettings, RecipeModel
from garner_ray.recipes.parts import DIFFUSION, OWN, SIMILARITY, TOPOLOGY, VIEWS, ViewEncoder, step_rng
from garner_ray.recipes.products import SparseRows, to_device

if TYPE_CHECKING:
    from scipy import sparse

ATTRIBUTES, PHOTOS = "attributes", "photos"
STREET, NETWORK = "street", "network"
TEMPERATURE = 0.2
# Photo vectors are pretrained on far more photos than a city has, so their tower should change them little.
_PHOTO_LEARNING_RATE_SCALE = 1 / 16

WALK_HOPS = 12
_CACHED_SHARDS = 4
_STEPS_PER_SWAP = 10


@dataclass(frozen=True)
class MultiscaleShape:
    attribute_dim: int
    image_dim: int
    """The width of the photo vectors after PCA, or 0 for a model without photos."""
    views: tuple[str, ...] = VIEWS
    embedding_dim: int = 512

    @property
    def ranges(self) -> dict[str, dict[str, tuple[int, ...]]]:
        """For each tower, the graphs and hop counts by which its output is smoothed. The embedding joins them all."""
        # Speed carries on along a street, and land use spreads over a district.
        ranges: dict[str, dict[str, tuple[int, ...]]] = {ATTRIBUTES: {STREET: (0, 12), NETWORK: (12, 32)}}
        return ranges | ({PHOTOS: {NETWORK: (0, 12)}} if self.image_dim else {})

    def width(self, tower: str) -> int:
        return self.embedding_dim // len(self.ranges) // sum(map(len, self.ranges[tower].values()))


@dataclass(frozen=True)
class TowerBatch:
    rows: dict[str, Tensor]
    """For each view, n rows of `M·features`. The diffusion rows are those of roads a short random walk away."""
    spectral_negatives: Tensor | None
    """Each of the n roads' mean over its neighbours in a random regular graph."""


class Tower(nn.Module):
    def __init__(self, input_dim: int, width: int, views: tuple[str, ...], *, stay_near_input: bool) -> None:
        super().__init__()
        self.encoders = {view: ViewEncoder(input_dim, width) for view in views}
        # The embedding averages the views, so their encoders start with the same weights.
        start = nn.init.orthogonal_(torch.empty(input_dim, width))
        for view, encoder in self.encoders.items():
            self.add_module(view, encoder)
            encoder.weight.data.copy_(start)
            encoder.slope.data.fill_(1 if stay_near_input else 0.25)
        self.critics = None if stay_near_input else nn.Parameter(torch.eye(width).repeat(len(views) - 1, 1, 1))

    def encode(self, view: str, rows: Tensor) -> Tensor:
        product = rows @ self.encoders[view].weight
        # Autocast would run PReLU in half precision, and centring its result would then cancel most of the digits.
        with torch.autocast(rows.device.type, enabled=False):
            return self.encoders[view].activate(product.float())

    def forward(self, batch: TowerBatch) -> Tensor:
        """Return the InfoNCE loss of matching each road's topology view to its own row in each other view."""
        encoded = {view: self.encode(view, rows) for view, rows in batch.rows.items()}
        centres = {view: rows.mean(dim=0) for view, rows in encoded.items()}
        anchors, losses = encoded[TOPOLOGY] - centres[TOPOLOGY], []
        for number, view in enumerate(view for view in (DIFFUSION, SIMILARITY) if view in encoded):
            queries = functional.normalize(anchors if self.critics is None else anchors @ self.critics[number])
            logits = queries @ functional.normalize(encoded[view] - centres[view]).T
            if view == SIMILARITY and batch.spectral_negatives is not None:
                negatives = functional.normalize(self.encode(view, batch.spectral_negatives) - centres[view])
                logits = torch.cat([logits, (queries * negatives).sum(dim=1, keepdim=True)], dim=1)
            own_row = torch.arange(len(logits), device=logits.device)
            losses.append(functional.cross_entropy(logits / TEMPERATURE, own_row))
        return torch.stack(losses).mean()

    def embed(self, rows: dict[str, Tensor]) -> Tensor:
        return torch.stack([self.encode(view, rows[view]) for view in self.encoders]).mean(dim=0)


class MultiscaleGarner(RecipeModel):
    def __init__(self, shape: MultiscaleShape) -> None:
        super().__init__()
        self.shape = shape
        dims = {ATTRIBUTES: shape.attribute_dim, PHOTOS: shape.image_dim}
        self.towers: dict[str, Tower] = {}
        for name in shape.ranges:
            self.towers[name] = Tower(dims[name], shape.width(name), shape.views, stay_near_input=name == PHOTOS)
            self.add_module(name, self.towers[name])

    def optimiser_settings(self) -> OptimiserSettings:
        scales = {PHOTOS: _PHOTO_LEARNING_RATE_SCALE} if PHOTOS in self.towers else {}
        return OptimiserSettings(weight_decay=0, learning_rate_scales=scales)

    def forward(self, batches: dict[str, TowerBatch]) -> Tensor:
        return torch.stack([tower(batches[name]) for name, tower in self.towers.items()]).sum()


@dataclass(frozen=True)
class ShardRows:
    rows: dict[str, Array]
    """The shard's rows for each view, and under `OWN` the roads' own features."""
    eligible: Array
    """The numbers of the rows that may be drawn."""
    links: "sparse.csr_array"
    """The links between the shard's roads, in both directions and with self-loops."""

    def walk(self, starts: Array, rng: np.random.Generator) -> Array:
        for _ in range(WALK_HOPS):
            starts = self.links.indices[rng.integers(self.links.indptr[starts], self.links.indptr[starts + 1])]
        return starts


@dataclass
class ShardStream:
    """Draws one tower's batches from a few cached shards, which are chosen by the seed, the step and the rank."""

    load: Callable[[int], ShardRows]
    eligible_counts: Array
    negative_graph: SparseRows | None
    """A random regular graph over the rows of a batch, or None for no spectral negatives."""
    sample_size: int
    seed: int
    device: torch.device

    def __post_init__(self) -> None:
        # The cache has one spare slot, since draws from before and after a swap of shards may run at once.
        self._cached_load, self._loading = lru_cache(_CACHED_SHARDS + 1)(self.load), threading.Lock()

    def _shares(self, step: int, rank: int) -> dict[int, float]:
        """Return the shards to draw from, with their shares of the batch. Over time all roads are equally likely."""
        probabilities = self.eligible_counts / self.eligible_counts.sum()
        if np.count_nonzero(probabilities) <= _CACHED_SHARDS:
            return {int(shard): probabilities[shard] for shard in np.flatnonzero(probabilities)}
        swaps = range(step // _STEPS_PER_SWAP, step // _STEPS_PER_SWAP + _CACHED_SHARDS)
        rngs = (np.random.default_rng([self.seed, swap, rank, 1]) for swap in swaps)
        active = [int(rng.choice(len(probabilities), p=probabilities)) for rng in rngs]
        return {shard: active.count(shard) / _CACHED_SHARDS for shard in active}

    def draw(self, step: int, rank: int, rng: np.random.Generator) -> TowerBatch:
        shares = self._shares(step, rank)
        with self._loading:
            active = {number: self._cached_load(number) for number in shares}
        parts = []
        for number, size in zip(shares, rng.multinomial(self.sample_size, list(shares.values())), strict=True):
            shard = active[number]
            roads = rng.choice(shard.eligible, size, replace=size > len(shard.eligible))
            nearby = shard.walk(roads, rng)
            parts.append({view: rows[nearby if view == DIFFUSION else roads] for view, rows in shard.rows.items()})
        rows = {view: to_device(np.concatenate([part[view] for part in parts]), self.device) for view in parts[0]}
        own = rows.pop(OWN)
        return TowerBatch(rows, self.negative_graph @ own if self.negative_graph else None)


@dataclass(frozen=True)
class TowerSampler:
    streams: dict[str, ShardStream]
    seed: int
    held_out = ()

    def __call__(self, step: int, rank: int) -> dict[str, TowerBatch]:
        rng = step_rng(self.seed, step, rank)
        return {tower: stream.draw(step, rank, rng) for tower, stream in self.streams.items()}
