"""The names of the ensemble's members, what they predict, and the scaling of the inputs for their ridges."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Self

import numpy as np

from garner_ray import asinh
from garner_ray.analysis.predict.features import RoadFeatures
from garner_ray.arrays import Array
from garner_ray.probes.stored import StoredArray

MEAN = "the mean"
NEARBY = "nearby labels"
PLAIN_TREES = "trees on attributes and position"
EMBEDDING = "ridge on the embedding"
INPUTS = "ridge on the inputs"
TREES = "trees on the inputs"
TRANSFERRED = "the other city's labels"
CORRECTED = ", corrected by its errors nearby "
"""Joins a ridge's name to the number of a neighbourhood, to name the member that corrects that ridge there."""
PRIOR_MEMBERS = (EMBEDDING, TREES, TRANSFERRED)
"""The members that share the blend's weight equally under its prior."""
FOLDS = 5
ByMember = dict[str, float]
Members = dict[str, Array]
"""Each member's prediction, as `[roads, outputs]`. There is an output for each class, or else only one."""


@dataclass(frozen=True)
class Predictions:
    """Each member's predictions for some roads, before they are blended."""

    members: Members
    error_features: Array
    """`[roads, features]` from which the size of each road's error is predicted."""
    gains: Counter[str] = field(default_factory=Counter)
    """The trees' total split gain from each kind of column."""


@dataclass(frozen=True)
class InputScale:
    """Scales the inputs for a ridge: asinh compresses long tails, and the mean fills missing values."""

    unit: StoredArray
    mean: StoredArray
    limits: StoredArray
    """The training roads' lowest and highest scaled values, to which those of other roads are clipped."""

    @classmethod
    def fit(cls, train: Array) -> Self:
        """Fit to the training roads' `[roads, columns]`."""
        unit = asinh.mean_magnitude(train).clip(1e-9)
        mean, _ = asinh.moments(train, unit)
        scaled = np.nan_to_num(asinh.standardised(train, unit, mean)).astype(np.float32)
        return cls(unit, mean, np.array([scaled.min(axis=0), scaled.max(axis=0)]))

    def __call__(self, columns: Array) -> Array:
        scaled = np.nan_to_num(asinh.standardised(columns, self.unit, self.mean)).astype(np.float32)
        return np.asarray(scaled.clip(*self.limits))

    def for_ridges(self, roads: RoadFeatures) -> dict[str, Array]:
        """Return the features of each ridge that has any, by its name. The best informed ridge comes last."""
        features = {TRANSFERRED: roads.transferred, INPUTS: self(roads.columns), EMBEDDING: roads.vectors}
        return {name: values for name, values in features.items() if values.shape[1]}
