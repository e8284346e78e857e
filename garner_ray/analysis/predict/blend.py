"""Cross-validates an ensemble, and weights its members by their held-out predictions (stacking)."""

import os
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np

from garner_ray.analysis.predict.ensemble import Ensemble, plain_trees
from garner_ray.analysis.predict.features import RoadFeatures
from garner_ray.analysis.predict.loss import Examples, Loss
from garner_ray.analysis.predict.members import FOLDS, PLAIN_TREES, ByMember, InputScale, Members, Predictions
from garner_ray.arrays import Array
from garner_ray.probes.ridge import group_folds, held_out_masks, in_row_order


def blended(members: Members, weights: ByMember) -> Array:
    """Return the weighted sum of the members' predictions."""
    return np.asarray(sum(weight * members[name] for name, weight in weights.items()))


def cross_blended(loss: Loss, members: Members, targets: Array, folds: Array) -> Array:
    """Blend each fold with weights fitted on the other folds, so that its score is not optimistic."""
    found = np.empty(targets.shape)
    for test in held_out_masks(folds):
        rest = test if test.all() else ~test  # A single fold has no others to be fitted on.
        weights = loss.blend_weights({name: values[rest] for name, values in members.items()}, targets[rest])
        found[test] = blended(members, weights)[test]
    return found


@dataclass(frozen=True, kw_only=True)
class CrossValidation:
    """Out-of-fold predictions for the labelled roads, and predictions from all the labels for the query roads."""

    train: RoadFeatures
    folds: Array
    """The fold of each road in `train`."""
    held_out: Predictions
    """The out-of-fold predictions for `train`. Its members include the baseline `PLAIN_TREES`."""
    ensemble: Ensemble
    """The members, fitted to all the labels."""
    query: RoadFeatures
    final: Predictions
    """The predictions of `ensemble` for `query`."""


def cross_validate(loss: Loss, train: Examples, query: RoadFeatures, *, use_nearby: bool) -> CrossValidation:
    """Predict each held-out fold with the ensemble and the baseline trees, and the query roads from all folds."""
    # Each ridge penalty is chosen once for all folds. A single number leaks almost nothing of the held-out labels.
    features = InputScale.fit(train.roads.columns).for_ridges(train.roads)
    penalties = {name: loss.best_penalty(values, train) for name, values in features.items()}
    folds = group_folds(train.groups, FOLDS, np.random.default_rng(0))

    def predict_fold(is_test: Array) -> Predictions:
        rest = train.take(~is_test)
        test = train.roads.take(is_test)
        found = Ensemble.fit(loss, rest, use_nearby=use_nearby, penalties=penalties)(test)
        return Predictions(found.members | {PLAIN_TREES: plain_trees(loss, rest, test)}, found.error_features)

    def predict_query() -> tuple[Ensemble, Predictions]:
        ensemble = Ensemble.fit(loss, train, use_nearby=use_nearby, penalties=penalties)
        return ensemble, ensemble(query)

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        from_all = pool.submit(predict_query)
        parts = list(pool.map(predict_fold, held_out_masks(folds)))
    ensemble, final = from_all.result()
    members = {name: in_row_order([part.members[name] for part in parts], folds) for name in parts[0].members}
    held_out = Predictions(members, in_row_order([part.error_features for part in parts], folds))
    return CrossValidation(
        train=train.roads, folds=folds, held_out=held_out, ensemble=ensemble, query=query, final=final
    )
