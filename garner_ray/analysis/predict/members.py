"""The members of the ensemble for numbers and classes: ridge regressions, boosted trees and nearby labels."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Literal, Self

import numpy as np

from garner_ray import asinh
from garner_ray.analysis.predict.features import RoadFeatures, neighbours
from garner_ray.arrays import Array
from garner_ray.probes.ridge import Probe, fit_probe, group_folds
from garner_ray.probes.stored import StoredArray, StoredTrees
from garner_ray.probes.trees import boost, contributions, predict_with

MEAN = "the mean"
NEARBY = "nearby labels"
PLAIN_TREES = "trees on attributes and position"
EMBEDDING = "ridge on the embedding"
INPUTS = "ridge on the inputs"
TREES = "trees on the inputs"
TRANSFERRED = "the other city's labels"
CORRECTED = ", corrected by its errors nearby "
FOLDS = 5
# Only this many of the commonest classes get trees. The rest use the ridge's score.
CLASSES_WITH_TREES = 8
ByMember = dict[str, float]


@dataclass(frozen=True)
class Predictions:
    members: dict[str, Array]
    """Each ensemble member's prediction, as `[roads, outputs]`."""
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

    @classmethod
    def fit(cls, train: Array) -> Self:
        unit = asinh.mean_magnitude(train).clip(1e-9)
        mean, _ = asinh.moments(train, unit)
        scaled = np.nan_to_num(asinh.standardised(train, unit, mean)).astype(np.float32)
        return cls(unit, mean, np.array([scaled.min(axis=0), scaled.max(axis=0)]))

    def __call__(self, columns: Array) -> Array:
        scaled = np.nan_to_num(asinh.standardised(columns, self.unit, self.mean)).astype(np.float32)
        return np.asarray(scaled.clip(*self.limits))

    def for_ridges(self, roads: RoadFeatures) -> dict[str, Array]:
        """Return the features of each ridge that has any."""
        features = {TRANSFERRED: roads.transferred, INPUTS: self(roads.columns), EMBEDDING: roads.vectors}
        return {name: values for name, values in features.items() if values.shape[1]}


def split_gains(trees: list[StoredTrees], names: list[str]) -> Counter[str]:
    """Return the trees' gain by kind of input. Columns past the `names` are those of the nearby labels."""
    gains = Counter[str]()
    for one in trees:
        for column, gain in enumerate(one.feature_importance("gain")):
            gains[names[column].partition(".")[0] if column < len(names) else NEARBY] += gain
    return gains


def _nearby_labels(query: RoadFeatures, train: RoadFeatures, targets: Array) -> tuple[Array, Array]:
    """Return each neighbourhood's mean label `[roads, outputs, kinds]` and distance `[roads, kinds]`, or NaN."""
    found = neighbours(query, train)
    distances = np.column_stack([np.where(np.isinf(metres), np.nan, metres) for _, metres in found])
    return np.stack([weights @ targets for weights, _ in found], axis=2) + 0 * distances[:, None], distances


def _nearby_labels_within(train: RoadFeatures, targets: Array, groups: Array) -> tuple[Array, Array]:
    """Return `_nearby_labels` for the training roads themselves, each without the labels of its own fold."""
    folds = group_folds(groups, FOLDS, np.random.default_rng(0))
    order = np.argsort(np.argsort(folds, kind="stable"))
    tests = (folds == fold for fold in np.unique(folds))
    parts = [_nearby_labels(train.take(test), train.take(~test), targets[~test]) for test in tests]
    means, distances = (np.concatenate(part)[order] for part in zip(*parts, strict=True))
    return means, distances


def _for_trees(roads: RoadFeatures, nearby: tuple[Array, Array] | None, output: int) -> Array:
    further = [nearby[0][:, output], nearby[1]] if nearby else []
    return np.hstack([roads.columns, *further], dtype=np.float32, casting="same_kind")


@dataclass(frozen=True)
class Ensemble:
    """The fitted members."""

    mean: StoredArray
    scale: InputScale
    ridges: dict[str, Probe]
    trees: dict[int, StoredTrees]
    """By output."""
    labelled: RoadFeatures | None
    """Where the labelled roads lie. Without nearby labels it is None, and `targets` and `residuals` are empty."""
    targets: StoredArray
    residuals: dict[str, StoredArray]
    trees_read_nearby: bool
    loss: Literal["squared"] = "squared"

    @classmethod
    def fit(cls, train: RoadFeatures, targets: Array, groups: Array, *, use_nearby: bool, penalties: ByMember) -> Self:
        scale = InputScale.fit(train.columns)
        mean = targets.mean(axis=0)
        features = scale.for_ridges(train)
        ridges = {name: fit_probe(values, targets, groups, penalties[name]) for name, values in features.items()}
        residuals = {MEAN: targets - mean} | {name: targets - ridges[name](features[name]) for name in ridges}
        nearby = _nearby_labels_within(train, targets, groups) if use_nearby and len(set(groups)) > 1 else None
        outputs = np.argsort(-mean)[:CLASSES_WITH_TREES].tolist() if train.names or nearby else []
        trees = {output: boost(_for_trees(train, nearby, output), targets[:, output]) for output in outputs}
        if not use_nearby:
            return cls(mean, scale, ridges, trees, None, targets[:0], {}, trees_read_nearby=False)
        return cls(mean, scale, ridges, trees, train.places_alone(), targets, residuals, nearby is not None)

    def _nearby(self, query: RoadFeatures) -> tuple[Array, Array] | None:
        return _nearby_labels(query, self.labelled, self.targets) if self.labelled and self.trees_read_nearby else None

    def __call__(self, query: RoadFeatures) -> Predictions:
        members = {MEAN: np.tile(self.mean, (len(query), 1))}
        members |= {name: self.ridges[name](values) for name, values in self.scale.for_ridges(query).items()}
        ridge = [*members.values()][-1]
        error_features = []
        nearby = self._nearby(query)
        if self.labelled:
            found = neighbours(query, self.labelled)
            for name in self.ridges:
                for number, (weights, _) in enumerate(found):
                    members[f"{name}{CORRECTED}{number}"] = members[name] + weights @ self.residuals[name]
            (on_way, way_m) = found[0]
            (close_by, close_m) = found[-2]
            (around, _) = found[-1]
            members[NEARBY] = np.where(np.isinf(way_m)[:, None], close_by @ self.targets, on_way @ self.targets)
            errors = np.abs([*self.residuals.values()][-1]).sum(axis=1)
            error_features = [np.log1p(close_m), around @ errors, close_by @ errors]
        members[TREES] = ridge.copy()
        for output, trees in self.trees.items():
            members[TREES][:, output] = predict_with(trees, _for_trees(query, nearby, output))
        disagreement = np.std([values for name, values in members.items() if name != MEAN], axis=0).sum(axis=1)
        gains = split_gains([*self.trees.values()], query.names)
        return Predictions(members, np.column_stack([*error_features, disagreement]), gains)

    def effects(self, member: str, query: RoadFeatures, output: int) -> Array:
        """Return what each column adds to an output of `INPUTS` or `TREES`. Further columns are nearby labels."""
        if member == INPUTS:
            return np.asarray(self.scale(query.columns) * self.ridges[INPUTS].weights[:, output])
        return contributions(self.trees[output], _for_trees(query, self._nearby(query), output))
