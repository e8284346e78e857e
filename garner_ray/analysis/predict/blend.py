"""Cross-validates an ensemble, and weights its members by their held-out predictions (stacking)."""

import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from scipy.optimize import nnls

from garner_ray.analysis.predict.features import RoadFeatures
from garner_ray.analysis.predict.members import (
    CLASSES_WITH_TREES,
    EMBEDDING,
    FOLDS,
    PLAIN_TREES,
    TRANSFERRED,
    TREES,
    ByMember,
    Ensemble,
    InputScale,
    Predictions,
)
from garner_ray.arrays import Array
from garner_ray.probes.ridge import fit_probe, group_folds
from garner_ray.probes.trees import fit_trees

# The prior that the ridge and the trees weigh equally is as strong as this many labels.
_PRIOR_LABELS = 10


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
    ensemble: Any
    """The members, fitted to all the labels."""
    final: Predictions


def cross_validate(
    query: RoadFeatures, train: RoadFeatures, targets: Array, groups: Array, *, use_nearby: bool
) -> CrossValidation:
    # Each ridge penalty is chosen once for all folds. A single number leaks almost nothing of the held-out labels.
    ridges = InputScale.fit(train.columns).for_ridges(train)
    penalties = {name: fit_probe(features, targets, groups).penalty for name, features in ridges.items()}
    members = partial(Ensemble.fit, use_nearby=use_nearby, penalties=penalties)
    return run_folds(query, train, targets, groups, members, _plain_trees)


def run_folds(
    query: RoadFeatures,
    train: RoadFeatures,
    targets: Array,
    groups: Array,
    fit: Callable[[RoadFeatures, Array, Array], Callable[[RoadFeatures], Predictions]],
    baseline: Callable[[RoadFeatures, RoadFeatures, Array, Array], Array],
) -> CrossValidation:
    """Predict each held-out fold with the ensemble and the `baseline` trees, and the query roads from all folds."""
    folds = group_folds(groups, FOLDS, np.random.default_rng(0))

    def held_out(fold: int) -> Predictions:
        rest = folds != fold
        test = train.take(~rest)
        arguments = (train.take(rest), targets[rest], groups[rest])
        found = fit(*arguments)(test)
        return Predictions(found.members | {PLAIN_TREES: baseline(test, *arguments)}, found.error_features)

    def from_all() -> tuple[Any, Predictions]:
        return (ensemble := fit(train, targets, groups)), ensemble(query)

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        final = pool.submit(from_all)
        parts = list(pool.map(held_out, np.unique(folds)))
    order = np.argsort(np.argsort(folds, kind="stable"))
    members = {name: np.concatenate([part.members[name] for part in parts])[order] for name in parts[0].members}
    error_features = np.concatenate([part.error_features for part in parts])[order]
    return CrossValidation(train, query, Predictions(members, error_features), folds, *final.result())
