"""Projects all that is known of a road to its embedding. The projection is fitted to a city in closed form.

1. Blocks of features are centred, and scaled so that each has a set share of the variance.
2. Nonlinear features of their leading principal components are added.
3. The leading principal components of the whole are kept, and their variances reshaped for learning from few labels.
4. They are rotated to match the network's hidden layers, which mean the same in every city.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from scipy import linalg

from garner_ray.arrays import Array
from garner_ray.components import principal_axes as principal_axes
from garner_ray.recipes.declaration import BASIS_PREFIX
from garner_ray.recipes.parts import side_by_side

PROJECTION_PREFIX = f"{BASIS_PREFIX}projection."
"""Name prefix of the projection's tensors in a model file. A file without them holds a network alone."""
SHARES = {
    "first": 0.06, "second": 0.05, "first_in_city": 0.12, "second_in_city": 0.09, "traits": 0.05, "junctions": 0.07,
    "long_street": 0.04, "district": 0.04, "map": 0.15, "similar": 0.01, "words": 0.03, "name": 0.03, "own": 0.25,
    "photos": 0.22, "photos_around": 0.42, "coverage": 0.04, "place": 0.08, "curved": 0.14, "local": 0.04,
}  # fmt: skip
"""Each block's variance. A city has only some of the blocks, so only their ratios matter."""
_STANDARDISED = ("map", "own", "coverage")
_LEADING = 48
_CURVED_WIDTH = 384
_LOCAL_LEADING = 4
_LOCAL_WAVES = 24
# A ridge regression from few labels is steadiest on a few strong components and a flat tail of weak ones.
SHARPENING = 1.15
FLOOR = 0.2
# No component is amplified more than this, since the weakest may be mere rounding.
_MAX_GAIN = 10
_BALANCING_ROUNDS = 5
_PLACE_WAVES = 64
_PLACE_SCALES_M = (1000, 300, 3000, 500)
Rows = Any
"""A matrix with a row for each road: a NumPy array or, where gradients are wanted, a torch tensor."""
Blocks = Mapping[str, Rows]


def place_waves(places: Array) -> Array:
    """Return random Fourier features of position. The last few also turn with the road's bearing."""
    if not places.shape[1]:
        return np.zeros((len(places), 2 * _PLACE_WAVES), np.float32)
    frequencies = np.random.default_rng(0).standard_normal((4, _PLACE_WAVES)) / np.resize(_PLACE_SCALES_M, _PLACE_WAVES)
    frequencies[3] = 0
    frequencies[3, -12:] = np.resize([2, -2, 1], 12)
    frequencies[:3, -4:] = 0
    phases = places @ frequencies
    return np.stack([np.cos(phases), np.sin(phases)], axis=2).reshape(len(places), -1).astype(np.float32)


def _rotation(components: Array, shared: Array) -> Array:
    """Return the rotation that best matches `components` to `shared`, and gives every value about the same variance.

    Users standardise each value, which would otherwise undo the shaping of the variances.
    """
    agreement = components.T @ shared
    variances = components.var(axis=0)
    emphasis = np.ones(shared.shape[1], np.float32)
    for _ in range(_BALANCING_ROUNDS):
        # This solves the orthogonal Procrustes problem.
        left, _, right = linalg.svd(agreement * emphasis, full_matrices=False)
        rotation = left @ right
        spread = variances @ np.square(rotation) + 1e-12
        emphasis *= np.sqrt(spread.mean() / spread).clip(0.5, 2)
    return np.asarray(rotation)


@dataclass(frozen=True)
class Projection:
    """The map from blocks of a road's features to its embedding, fitted to a city in closed form."""

    tensors: dict[str, Any]
    """NumPy arrays. A projection that is already fitted may have torch tensors, for blocks that are."""
    shares: Mapping[str, float] = field(default_factory=lambda: SHARES)
    """Each block's variance, for fitting."""
    sharpening: float = SHARPENING
    """The power to which fitting raises the components' variances."""

    def scaled(self, blocks: Blocks, *, fits: bool) -> Rows:
        """Centre and scale the blocks, and join them. With `fits`, first find the scales from these rows."""
        found = [next(iter(blocks.values()))[:, :0]]
        for name, block in sorted(blocks.items()):
            if fits and (deviations := block.std(axis=0, dtype=np.float64)).max(initial=0) > 1e-4:
                if name in _STANDARDISED:
                    scales = (deviations > 1e-4) / (deviations + 0.25)
                else:
                    scales = np.full(len(deviations), 1 / deviations.max())
                gain = np.sqrt(self.shares[name] / np.square(deviations * scales).sum())
                fitted = [block.mean(axis=0, dtype=np.float64), scales, np.full(len(scales), gain)]
                self.tensors[f"block.{name}"] = np.array(fitted, np.float32)
            if f"block.{name}" in self.tensors:
                means, scales, gains = self.tensors[f"block.{name}"]
                found.append(((block - means) * scales).clip(-5, 5) * gains)
        return side_by_side(found)

    def _nonlinear(self, plain: Rows, waves: Rows) -> dict[str, Rows]:
        """Return `curved`, in which the leading components interact, and `local`, in which they vary by place."""
        leading = plain @ self.tensors["leading"]
        # An even function has no linear part, which the other blocks hold already.
        curved = (1 + (2 * leading @ self.tensors["directions"] + self.tensors["offsets"]) ** 2) ** 0.5
        local = leading[:, :_LOCAL_LEADING, None] * waves[:, None, :_LOCAL_WAVES]
        return {"curved": curved, "local": local.reshape(len(plain), -1)}

    def _features(self, blocks: Blocks, seed: int | None = None) -> Rows:
        """Return all the scaled features. Given a `seed`, first fit what they need."""
        fits = seed is not None
        plain = self.scaled({name: block for name, block in blocks.items() if name != "place"}, fits=fits)
        if fits:
            variances, axes = principal_axes(plain, _LEADING)
            rng = np.random.default_rng(seed)
            self.tensors["leading"] = axes / np.sqrt(variances.sum())
            self.tensors["directions"] = rng.standard_normal((_LEADING, _CURVED_WIDTH), np.float32)[: len(variances)]
            self.tensors["offsets"] = 0.5 * rng.standard_normal(_CURVED_WIDTH, np.float32)
        further = {"place": blocks["place"], **self._nonlinear(plain, blocks["place"])}
        return side_by_side([plain, self.scaled(further, fits=fits)])

    def _fit_weights(self, features: Array, shared: Array) -> None:
        rank = shared.shape[1]
        centre = features.mean(axis=0)
        shared_centre = shared.mean(axis=0)
        features = features - centre
        shared = shared - shared_centre
        variances, axes = principal_axes(features, rank)
        sharpened = variances**self.sharpening
        wanted = variances.sum() * (sharpened / sharpened.sum() + FLOOR / rank)
        axes = axes * np.sqrt(wanted / variances).clip(max=_MAX_GAIN)
        components = features @ axes
        size = np.linalg.norm(shared).clip(1e-6) / np.linalg.norm(components).clip(1e-6)
        weights = (size * axes @ _rotation(components, shared)).astype(np.float32)
        self.tensors.update(weights=weights, bias=(shared_centre - centre @ weights).astype(np.float32))

    @classmethod
    def fit(cls, blocks: Blocks, shared: Array, seed: int) -> "Projection":
        """Fit to a sample of roads. `shared` has their vectors in the space that all cities share."""
        projection = cls({})
        projection._fit_weights(projection._features(blocks, seed), shared)
        return projection

    def fit_alone(self, blocks: Blocks, *, width: int, seed: int) -> None:
        """Fit to `width` values, in a space of the sample's own. Vectors have a length of about 1."""
        features = self._features(blocks, seed)
        # Components of nearly equal variance swap at the least rounding. Matching a fixed mixture undoes that.
        mixed = features @ np.random.default_rng(seed).standard_normal((features.shape[1], width), np.float32)
        self._fit_weights(features, mixed / np.sqrt(mixed.var(axis=0).sum()).clip(1e-6))

    def __call__(self, blocks: Blocks) -> Rows:
        return self._features(blocks) @ self.tensors["weights"] + self.tensors["bias"]
