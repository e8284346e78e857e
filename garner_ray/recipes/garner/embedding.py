"""Joins what Garner has learnt with the map and the photos themselves, and projects them to the embedding."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import Tensor

from garner_ray.arrays import Array
from garner_ray.recipes.garner.model import CityGarner
from garner_ray.recipes.parts import side_by_side
from garner_ray.recipes.pretrained.projection import Blocks, Projection, Rows
from garner_ray.recipes.settings import DEFAULT_DIM

MAP_SHARES = {"components": 0.55, "map_around": 0.22, "place": 0.2, "curved": 0.5, "local": 0.03}
"""The variance that each block of map features gets before the projection, in any city."""
PHOTO_SHARES = {
    "photos": 0.07, "photos_nearby": 0.12, "photos_around": 0.65, "coverage": 0.1, "similar": 0.08,
    "learnt_photos": 0.42,
}  # fmt: skip
"""Each block's variance in a city of the `USUAL_COVERAGE`. In any other it is in proportion to the coverage."""
LEARNT_MAP_SHARE = 0.85
"""The variance of the map's encoding at the `USUAL_COVERAGE`. It grows with the square root of the coverage."""
USUAL_COVERAGE = 0.5
"""A mean confidence in the roads' own photos, which is 0 for a road with none and nears 1 for a road with many."""
OWN_PHOTOS_WIDTH = 48
OWN_PHOTOS_LENGTH = 1.1
"""How many of 512 values hold a road's own photos, and their length against the usual length of all the rest."""
_SHARPENING = 1.22
# A floor on the coverage, so that the map's encoding still counts in a city without photos.
_LEAST_COVERAGE = 0.01
# Shrinks a mean of photos towards the city's mean where few of the averaged roads have photos.
_SPARSE_PRIOR = 0.1


def _mean_photo(sums: Tensor) -> Tensor:
    """Return mean photos, from rows of weighted sums that end with the sum of the weights."""
    return sums[:, :-1] / (sums[:, -1:] + _SPARSE_PRIOR)


def with_learnt(model: CityGarner, rows: dict[str, Tensor]) -> dict[str, Tensor]:
    """Return some roads' blocks of features and their encodings, given their stored `blocks` and `views`."""
    blocks = {name: rows[name] for name in ("components", "map_around", "place", "photos", "coverage", "similar")}
    blocks["own_photos"] = rows["own_photos"][:, :OWN_PHOTOS_WIDTH]
    blocks["photos_nearby"] = _mean_photo(rows["photos_nearby"])
    blocks["photos_around"] = _mean_photo(rows["photos_around"])
    blocks["learnt_map"] = model.embed_map(rows)
    if model.photo_encoder:
        # A road's own photos count by its confidence in them, and those of the roads nearby fill in the rest.
        confidence = rows["coverage"][:, :1]
        sums, weights = rows["photos_nearby"].tensor_split([-1], dim=1)
        own = model.photo_encoder(rows["own_photos"])
        nearby = model.photo_encoder(sums / weights.clip(1e-3))
        nearby_share = (1 - confidence) * weights / (weights + _SPARSE_PRIOR)
        blocks["learnt_photos"] = confidence * own + nearby_share * nearby
    return blocks


def block_shares(coverage: float) -> dict[str, float]:
    """Return each block's variance, given the mean confidence of a city's roads in their own photos."""
    of_photos = {name: share * coverage / USUAL_COVERAGE for name, share in PHOTO_SHARES.items()}
    learnt_map = LEARNT_MAP_SHARE * math.sqrt(max(coverage, _LEAST_COVERAGE) / USUAL_COVERAGE)
    return MAP_SHARES | of_photos | {"learnt_map": learnt_map}


@dataclass(frozen=True)
class Embedder:
    """The projection of all the blocks, followed by a road's own photos.

    Finding a photo's road needs the road's own photos to weigh much in a cosine, and learning from few labels needs
    them to weigh little. A model for labels standardises each value, so photos that lie in few values suit both.
    """

    tensors: dict[str, Any]

    @classmethod
    def fit(cls, blocks: dict[str, Array], embedding_dim: int, seed: int) -> "Embedder":
        """Fit the projection to the blocks of a sample of roads."""
        shares = block_shares(float(blocks["coverage"][:, 0].mean()))
        width = min(blocks["own_photos"].shape[1], OWN_PHOTOS_WIDTH * embedding_dim // DEFAULT_DIM)
        projection = Projection({}, shares, _SHARPENING)
        projected = {name: block for name, block in blocks.items() if name in shares}
        projection.fit_alone(projected, width=embedding_dim - width, seed=seed)
        # The rotation gives each of those values the same variance.
        rotation = np.linalg.qr(np.random.default_rng(seed).standard_normal((width, width)))[0]
        return cls(projection.tensors | {"own_photos": (OWN_PHOTOS_LENGTH * rotation).astype(np.float32)})

    def __call__(self, blocks: Blocks) -> Rows:
        projected = Projection(self.tensors)(blocks)
        rotation = self.tensors["own_photos"]
        photos = blocks["own_photos"][:, : len(rotation)]
        lengths = (photos**2).sum(1)[:, None] ** 0.5
        own_photos = (photos / lengths.clip(1e-20)) @ rotation
        # Were these values 0 on every road without photos, standardising would blow up the few that have some.
        return side_by_side([projected, own_photos + projected[:, : len(rotation)]])
