"""A stacked ensemble of ridge regressions, boosted trees on the inputs, and the labels of nearby roads."""

import os
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial

import numpy as np
from scipy.optimize import nnls

from garner_ray.arrays import Array
from garner_ray.probes.features import RoadFeatures, neighbours
from garner_ray.probes.ridge import fit_probe, group_folds
from garner_ray.probes.trees import boost, fit_trees, predict_with

MEAN, NEARBY, PLAIN_TREES = "the mean", "nearby labels", "trees on attributes and position"
EMBEDDING, INPUTS, TREES = "ridge on the embedding", "ridge on the inputs", "trees on the inputs"
TRANSFERRED = "the other city's labels"
CORRECTED = ", corrected by its errors nearby "
FOLDS = 5
# Only this many of the commonest classes get trees. The rest use the ridge's score.
CLASSES_WITH_TREES = 8
# The prior that the ridge and the trees weigh equally is as strong as this many labels.
_PRIOR_LABELS = 10
ByMember = dict[str, float]


@dataclass(frozen=True)
class Predictions:
    members: dict[str, Array]
    """Each ensemble member's prediction, as `[roads, outputs]`."""
    error_features: Array
    """`[roads, features]` from which the size of each road's error is predicted."""
    gains: Counter[str] = field(default_factory=Counter)
    """The trees' total split gain from each kind of column."""


def _scaled(train: Array, query: Array) -> tuple[Array, Array]:
    """Scale both sets of inputs for a ridge: asinh compresses long tails, and the mean fills missing values."""
    is_known = ~np.isnan(train)
    unit = (np.nansum(np.abs(train), axis=0) / (np.nan_to_num(train) != 0).sum(axis=0).clip(1)).clip(1e-9)
    mean = np.nansum(np.arcsinh(train / unit), axis=0) / is_known.sum(axis=0).clip(1)
    train, query = (np.nan_to_num(np.arcsinh(part / unit) - mean).astype(np.float32) for part in (train, query))
    return train, query.clip(train.min(axis=0), train.max(axis=0))


def for_ridges(train: RoadFeatures, query: RoadFeatures) -> dict[str, tuple[Array, Array]]:
    """Return each ridge's features for the training roads and for the query roads."""
    both = {
        TRANSFERRED: (train.transferred, query.transferred),
        INPUTS: _scaled(train.columns, query.columns),
        EMBEDDING: (train.vectors, query.vectors),
    }
    return {name: pair for name, pair in both.items() if pair[0].shape[1]}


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


def predict_members(
    query: RoadFeatures, train: RoadFeatures, targets: Array, groups: Array, *, use_nearby: bool, penalties: ByMember
) -> Predictions:
    """Fit every ensemble member on the `train` roads, and return their predictions for the `query` roads."""
    members = {MEAN: np.tile(targets.mean(axis=0), (len(query), 1))}
    residuals, ridge = {MEAN: targets - targets.mean(axis=0)}, members[MEAN]
    for name, (train_x, query_x) in for_ridges(train, query).items():
        probe = fit_probe(train_x, targets, groups, penalties[name])
        residuals[name], members[name] = targets - probe(train_x), (ridge := probe(query_x))

    kinds, error_features = [name.partition(".")[0] for name in train.names], []
    seen = [(np.empty((len(part), targets.shape[1], 0)), np.empty((len(part), 0))) for part in (train, query)]
    if use_nearby:
        found = neighbours(query, train)
        for name in list(residuals)[1:]:
            for number, (weights, _) in enumerate(found):
                members[f"{name}{CORRECTED}{number}"] = members[name] + weights @ residuals[name]
        (on_way, way_m), (close_by, close_m), (around, _) = found[0], found[-2], found[-1]
        members[NEARBY] = np.where(np.isinf(way_m)[:, None], close_by @ targets, on_way @ targets)
        errors = np.abs([*residuals.values()][-1]).sum(axis=1)
        error_features = [np.log1p(close_m), around @ errors, close_by @ errors]
        if len(np.unique(groups)) > 1:
            seen = [_nearby_labels_within(train, targets, groups), _nearby_labels(query, train, targets)]
            kinds += [NEARBY] * 2 * len(found)

    members[TREES], gains = ridge.copy(), Counter[str]()
    for output in np.argsort(-targets.mean(axis=0))[:CLASSES_WITH_TREES] if kinds else ():
        train_x, query_x = (
            np.hstack([part.columns, means[:, output], distances], dtype=np.float32, casting="same_kind")
            for part, (means, distances) in zip((train, query), seen, strict=True)
        )
        trees = boost(train_x, targets[:, output])
        members[TREES][:, output] = predict_with(trees, query_x)
        for kind, gain in zip(kinds, trees.feature_importance("gain"), strict=True):
            gains[kind] += gain
    disagreement = np.std([values for name, values in members.items() if name != MEAN] or [ridge], axis=0).sum(axis=1)
    return Predictions(members, np.column_stack([*error_features, disagreement]), gains)


def _plain_trees(query: RoadFeatures, train: RoadFeatures, targets: Array, groups: Array) -> Array:
    """Predict with the baseline that an analyst would try first: boosted trees on attributes and position."""
    train_x, query_x = (part.of_kinds("attributes", "position").columns for part in (train, query))
    predicted = np.tile(targets.mean(axis=0), (len(query), 1))
    if train_x.shape[1]:
        outputs = np.argsort(-targets.mean(axis=0))[:CLASSES_WITH_TREES]
        predicted[:, outputs] = fit_trees(train_x, targets[:, outputs], groups)(query_x)
    return predicted


def blend_weights(members: dict[str, Array], targets: Array) -> ByMember:
    """Return the members' weights that minimise the squared error. They are non-negative, and add up to 1."""
    errors = np.column_stack([(values - targets).ravel() for values in members.values()])
    errors /= max(np.sqrt((errors**2).mean(axis=0).min() * targets.shape[1]), 1e-9 * np.abs(errors).max(), 1e-30)
    usual = np.array([name in (EMBEDDING, TREES, TRANSFERRED) for name in members], dtype=float)
    prior = np.sqrt(_PRIOR_LABELS) * (np.eye(len(members)) - (usual / max(usual.sum(), 1))[:, None])
    # Scaling a solution scales every error alike, so a last row that asks for a sum of 1 only sets that scale.
    rows = np.vstack([errors, prior, np.full(len(members), np.sqrt(len(errors)))])
    weights = nnls(rows, np.append(np.zeros(len(rows) - 1), np.sqrt(len(errors))))[0]
    return dict(zip(members, weights / weights.sum(), strict=True))


def blended(members: dict[str, Array], weights: ByMember) -> Array:
    return np.asarray(sum(weight * members[name] for name, weight in weights.items()))


def cross_blended(
    members: dict[str, Array], targets: Array, folds: Array, fit_weights: Callable[[dict[str, Array], Array], ByMember]
) -> Array:
    """Blend each fold with weights fitted on the other folds, so that its score is not optimistic."""
    found = np.empty(targets.shape)
    for test in (folds == fold for fold in np.unique(folds)):
        rest = test if test.all() else ~test
        weights = fit_weights({name: values[rest] for name, values in members.items()}, targets[rest])
        found[test] = blended(members, weights)[test]
    return found


@dataclass(frozen=True)
class CrossValidation:
    """Out-of-fold predictions for the labelled roads, and predictions from all the labels for the query roads."""

    train: RoadFeatures
    query: RoadFeatures
    held_out: Predictions
    folds: Array
    final: Predictions


def cross_validate(
    query: RoadFeatures, train: RoadFeatures, targets: Array, groups: Array, *, use_nearby: bool
) -> CrossValidation:
    # Each ridge penalty is chosen once for all folds. A single number leaks almost nothing of the held-out labels.
    ridges = for_ridges(train, train)
    penalties = {name: fit_probe(ridges[name][0], targets, groups).penalty for name in ridges}
    members = partial(predict_members, use_nearby=use_nearby, penalties=penalties)
    return run_folds(query, train, targets, groups, members, _plain_trees)


def run_folds(
    query: RoadFeatures,
    train: RoadFeatures,
    targets: Array,
    groups: Array,
    ensemble: Callable[[RoadFeatures, RoadFeatures, Array, Array], Predictions],
    baseline: Callable[[RoadFeatures, RoadFeatures, Array, Array], Array],
) -> CrossValidation:
    """Predict each held-out fold with the `ensemble` and the `baseline` trees, and the query roads from all folds."""
    folds = group_folds(groups, FOLDS, np.random.default_rng(0))

    def held_out(fold: int) -> Predictions:
        rest = folds != fold
        arguments = train.take(~rest), train.take(rest), targets[rest], groups[rest]
        found = ensemble(*arguments)
        return Predictions(found.members | {PLAIN_TREES: baseline(*arguments)}, found.error_features)

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        final = pool.submit(ensemble, query, train, targets, groups)
        parts = list(pool.map(held_out, np.unique(folds)))
    order = np.argsort(np.argsort(folds, kind="stable"))
    members = {name: np.concatenate([part.members[name] for part in parts])[order] for name in parts[0].members}
    error_features = np.concatenate([part.error_features for part in parts])[order]
    return CrossValidation(train, query, Predictions(members, error_features), folds, final.result())
