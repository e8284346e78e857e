"""Standardises input columns of any unit. The scaling is fitted to the training cities and kept in the model file."""

import math
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from garner_ray import asinh
from garner_ray.arrays import Array
from garner_ray.columns.named import Columns, vector_name
from garner_ray.components import MIN_VARIANCE_SHARE, axes_of_covariance, covariance_of, with_fixed_signs
from garner_ray.errors import GarnerError
from garner_ray.execution.tasks import task
from garner_ray.geo.nearby import to_ecef
from garner_ray.recipes.inputs import CityInputs
from garner_ray.store.city import CityStore, StageStore
from garner_ray.store.manifest import Receipt

COMPONENTS = 32
FREQUENCY_COUNT = 32
WAVELENGTHS_M = (1000, 3000)
# Small beside the learnt values, so that the roads most similar to a road are not simply its neighbours.
_FOURIER_AMPLITUDE = 0.3
_MAX_DEVIATIONS = 5
_SAMPLE_SHARDS = 16
_SAMPLE_ROADS = 32_000


def _fit_scalars(values: Array) -> Array | None:
    """Return `[unit, mean, deviation]` that standardise `asinh(values / unit)`, or None if the values never vary."""
    values = values[~np.isnan(values)].astype(np.float64)
    magnitudes = np.abs(values[np.abs(values) > 1e-6])
    if not len(magnitudes):
        return None
    unit = 0.7 * np.median(magnitudes)
    mean, deviation = asinh.moments(values, unit)
    return np.array([unit, mean, deviation]) if deviation > 1e-6 else None


def fit_vectors(vectors: Array, count: int = COMPONENTS) -> Array | None:
    """Return the mean, stacked on the principal components. These are half whitened, so that none dominates."""
    vectors = vectors[~np.isnan(vectors).all(axis=1)].astype(np.float64)
    if len(vectors) < 2:
        return None
    is_known = ~np.isnan(vectors)  # A user's vector may lack some values, as a raster's band does under a cloud.
    vectors = np.where(is_known, vectors, np.nansum(vectors, axis=0) / is_known.sum(axis=0).clip(1))
    if not np.ptp(vectors, axis=0).any():
        return None
    variances, axes = axes_of_covariance(covariance_of(vectors, ddof=1), count)
    kept = np.flatnonzero(variances > MIN_VARIANCE_SHARE * variances[0])
    variances = variances[kept]
    scales = variances**-0.25 / np.sqrt(np.sqrt(variances).mean())
    return np.vstack([vectors.mean(axis=0), (with_fixed_signs(axes[:, kept]) * scales).T])


def _fit_own_vectors(vectors: Array) -> Array | None:
    """As `fit_vectors`, but the leading component has a variance of 1. It may dwarf the rest, and would be clipped."""
    fitted = fit_vectors(vectors)
    if fitted is not None:
        known = vectors[~np.isnan(vectors).all(axis=1)]
        fitted[1:] /= (np.nan_to_num(known - fitted[0]) @ fitted[1]).std()
    return fitted


def _fit(key: str, values: Array) -> Array | None:
    if key == "vector/photos":
        return fit_vectors(values)
    fits: dict[str, Callable[[Array], Array | None]] = {"vector": _fit_own_vectors, "place": _fourier_frequencies}
    return fits.get(key.partition("/")[0], _fit_scalars)(values)


def _fourier_frequencies(places: Array) -> Array:
    """Return the frequencies for random Fourier features of position. They are the same in every model."""
    directions = np.random.default_rng(0).standard_normal((3, FREQUENCY_COUNT))
    return np.asarray(directions / np.resize(WAVELENGTHS_M, FREQUENCY_COUNT))


def _by_key(city: CityStore, columns: list[Columns], shard: int, roads: int) -> dict[str, Array]:
    """Return a shard's inputs by their keys in the basis: one for each scalar column, and for each vector or place."""
    found = {}
    for part in columns:
        values = part.read(city, shard, roads)
        if part.form in ("vector", "place"):
            found[f"{part.form}/{vector_name(part.names[0]) or part.kind}"] = values
        else:
            found |= {f"{part.form}/{name}": column for name, column in zip(part.names, values.T, strict=True)}
    return found


@task("fit_scaling")
def fit_scaling(stage: StageStore, inputs: CityInputs, *, others: dict[str, CityInputs]) -> Receipt:
    """Fit the scaling to a sample of each city's roads, and store it. A column that never varies is left out."""
    cities = {stage.city: inputs} | {CityStore(stage.city.store, name): other for name, other in others.items()}
    samples = defaultdict(list)
    rng = np.random.default_rng(0)
    for city, own in cities.items():
        # Cities weigh the same. The shard with the most vectors is always sampled, in case photos are few.
        shards = set(own.shards[:: math.ceil(len(own.shards) / _SAMPLE_SHARDS)])
        shards |= {int(np.argmax([file.rows for file in part.shards])) for part in own.columns if part.form == "vector"}
        share = _SAMPLE_ROADS / len(cities) / sum(own.roads[shard].rows for shard in shards)
        for shard in sorted(shards):
            roads = own.roads[shard].rows
            rows = np.resize(rng.permutation(roads), math.ceil(roads * (share if others else min(share, 1))))
            for key, values in _by_key(city, own.columns, shard, roads).items():
                samples[key].append(values[rows])
    fitted = {key: _fit(key, np.concatenate(parts)) for key, parts in samples.items()}
    kept = {key: values for key, values in fitted.items() if values is not None}
    if not any(key.startswith(("road/", "vector/")) for key in kept):
        raise GarnerError(f"All the roads of {stage.city.name} have the same inputs, so there is nothing to learn.")
    return Receipt(tables={"basis": [stage.write_arrays("basis", **kept)]})


@dataclass(frozen=True)
class Scaling:
    """The fitted scaling of each input column, under keys that start with the column's form."""

    fitted: dict[str, Array]

    def keys(self, *forms: str) -> list[str]:
        return sorted(key for key in self.fitted if key.partition("/")[0] in forms)

    def _width(self, key: str) -> int:
        form = key.partition("/")[0]
        return int({"vector": len(self.fitted[key]) - 1, "place": 2 * self.fitted[key].shape[-1]}.get(form, 1))

    def dims(self) -> dict[str, int]:
        groups = {"road_dim": ("road", "vector"), "area_dim": ("area",), "place_dim": ("place",)}
        return {name: sum(map(self._width, self.keys(*forms))) for name, forms in groups.items()}

    def _scaled(self, key: str, values: Array) -> Array:
        fitted = self.fitted[key]
        if key.startswith("place/"):
            phases = to_ecef(values) @ fitted
            return np.asarray(_FOURIER_AMPLITUDE * np.hstack([np.cos(phases), np.sin(phases)]))
        if key.startswith("vector/"):
            if values.shape[1] != fitted.shape[1]:
                raise GarnerError(
                    f"{key.partition('/')[2]} has {values.shape[1]} values a road, and the model was fitted to "
                    f"{fitted.shape[1]}. Give the same kind of vector, or train a new model."
                )
            return np.asarray(np.nan_to_num(values - fitted[0].astype(np.float32)) @ fitted[1:].T.astype(np.float32))
        unit, mean, deviation = fitted
        return asinh.standardised(values, unit, mean, deviation)[:, None]

    def rows(self, city: CityStore, inputs: CityInputs, shard: int, *forms: str) -> Array:
        """Return a shard's scaled inputs of the given forms. A missing value or column is 0, the training mean."""
        roads = inputs.roads[shard].rows
        found = _by_key(city, [part for part in inputs.columns if part.form in forms], shard, roads)
        keys = self.keys(*forms)
        parts = [self._scaled(key, found[key]) if key in found else np.zeros((roads, self._width(key))) for key in keys]
        rows = np.hstack([np.empty((roads, 0)), *parts], dtype=np.float32, casting="same_kind")
        return np.asarray(np.nan_to_num(rows, copy=False).clip(-_MAX_DEVIATIONS, _MAX_DEVIATIONS))
