"""Reduces the pretrained network's features of a road, and the road's photos, to their principal components."""

from dataclasses import dataclass

import numpy as np

from garner_ray.arrays import Array
from garner_ray.components import principal_axes
from garner_ray.execution.tasks import task
from garner_ray.recipes.inputs import CityInputs
from garner_ray.recipes.pretrained.blocks import one_thread, read_samples
from garner_ray.recipes.pretrained.projection import Blocks, Projection
from garner_ray.recipes.scaling import fit_vectors
from garner_ray.store.city import CityStore, StageStore
from garner_ray.store.manifest import Receipt, Shards

MAP_COMPONENTS = 384
ENCODED_COMPONENTS = 96
"""How many components of the map, and of the photos, the encoders read."""
# The pretrained recipe's blocks that depend on photos. The map's components are made without them.
_FROM_PHOTOS = ("photos", "photos_around", "coverage", "similar")
_MAP_PREFIX = "map."
_PHOTO_KEY = "photo_components"
_SAMPLED_ROADS = 32_000
_SAMPLED_SHARDS = 16


def _of_map(blocks: Blocks) -> Blocks:
    return {name: block for name, block in blocks.items() if name not in _FROM_PHOTOS}


@task("fit_map_components")
@one_thread()
def fit_map_components(stage: StageStore, samples: dict[str, Shards]) -> Receipt:
    """Store the scaling and the principal axes of the map's features, fitted to the sampled roads."""
    scaling = Projection({})
    scaled = scaling.scaled(_of_map(read_samples(stage.city.store, samples)), fits=True)
    variances, axes = principal_axes(scaled - scaled.mean(axis=0), MAP_COMPONENTS)
    tensors = scaling.tensors | {"axes": axes, "variances": variances}
    named = {_MAP_PREFIX + name: values.astype(np.float32) for name, values in tensors.items()}
    return Receipt(tables={"components": [stage.write_arrays("components", **named)]})


def _photo_sample(city: CityStore, inputs: CityInputs, count: int) -> list[Array]:
    """Return the vectors of up to `count` roads that have photos, from shards all over the city."""
    part = inputs.photo_vectors
    shards = [shard for shard in inputs.shards if part and part.shards[shard].rows]
    if part is None or not shards:
        return []
    shards = shards[:: -(-len(shards) // _SAMPLED_SHARDS)]
    stride = -(-sum(part.shards[shard].rows for shard in shards) // count)
    found = []
    for shard in shards:
        vectors = part.read(city, shard, inputs.roads[shard].rows)
        found.append(vectors[np.flatnonzero(~np.isnan(vectors[:, 0]))[::stride]])
    return found


@task("fit_photo_components")
@one_thread()
def fit_photo_components(stage: StageStore, cities: dict[str, CityInputs]) -> Receipt:
    """Store the photos' half-whitened principal components. It stores nothing unless some photos differ."""
    parts = []
    for name, inputs in cities.items():
        parts += _photo_sample(CityStore(stage.city.store, name), inputs, _SAMPLED_ROADS // len(cities))
    fitted = fit_vectors(np.concatenate(parts), ENCODED_COMPONENTS) if parts else None
    if fitted is None:
        return Receipt()
    return Receipt(tables={"components": [stage.write_arrays("components", **{_PHOTO_KEY: fitted.astype(np.float32)})]})


@dataclass(frozen=True)
class Components:
    """The fitted components, as the model's basis has them."""

    basis: dict[str, Array]

    @property
    def map_dim(self) -> int:
        """How many of the map's components the encoder reads."""
        return min(len(self.basis[f"{_MAP_PREFIX}variances"]), ENCODED_COMPONENTS)

    @property
    def photo_dim(self) -> int:
        """How many components the photos have, or 0 for a model without photos."""
        return len(self.basis[_PHOTO_KEY]) - 1 if _PHOTO_KEY in self.basis else 0

    def of_map(self, blocks: Blocks) -> Array:
        """Return some roads' principal components of the map, given the pretrained recipe's blocks of features."""
        fitted = {name.removeprefix(_MAP_PREFIX): self.basis[name] for name in self.basis}
        return np.asarray(Projection(fitted).scaled(_of_map(blocks), fits=False) @ fitted["axes"])

    def to_encode(self, of_map: Array) -> Array:
        """Return the map's leading components, half whitened so that none dominates, with a mean variance of 1."""
        deviations = np.sqrt(self.basis[f"{_MAP_PREFIX}variances"][: self.map_dim])
        return np.asarray(of_map[:, : self.map_dim] / np.sqrt(deviations * deviations.mean()))

    def of_photos(self, city: CityStore, inputs: CityInputs, shard: int) -> Array:
        """Return the components of a shard's photos. A road without any has zeros, which are the mean."""
        roads = inputs.roads[shard].rows
        if inputs.photo_vectors is None or not self.photo_dim:
            return np.zeros((roads, self.photo_dim), np.float32)
        fitted = self.basis[_PHOTO_KEY]
        vectors = inputs.photo_vectors.read(city, shard, roads)
        return np.asarray(np.nan_to_num((vectors - fitted[0]) @ fitted[1:].T))
