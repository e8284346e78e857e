"""Turns one cross-validation into predictions, calibrated uncertainties, and scores with a safety margin."""

from collections import Counter
from dataclasses import dataclass

import numpy as np
import pandas as pd

from garner_ray.analysis.predict import blend, poisson, uncertainty
from garner_ray.analysis.predict.fitted import Blend, Intervals
from garner_ray.analysis.predict.margins import margin_of_mean, margins
from garner_ray.analysis.predict.members import CORRECTED, EMBEDDING, INPUTS, MEAN, NEARBY, PLAIN_TREES, TREES
from garner_ray.arrays import Array
from garner_ray.probes.metrics import HEADLINE_METRICS
from garner_ray.probes.scoring import LabelTask, Scores

BLEND = "predict"
NO_EMBEDDING = "predict without the embedding"
_BASELINES = (EMBEDDING, PLAIN_TREES, NEARBY, MEAN)
# The smallest or largest label is the end of the scale if this share of labels, on this many streets, equal it.
_BOUND_SHARE = 0.02
_BOUND_STREETS = 5
# MAPE is left out if a label is nearer to zero than this share of the mean, since that label would dominate it.
_MIN_FOR_MAPE = 0.01
# Importances are reported only if the prediction removes this share of the mean baseline's loss.
_MIN_GAIN = 0.01


@dataclass(frozen=True)
class GapResult:
    """The predictions and scores for the roads that lie across one gap from the labels (see `gaps.py`)."""

    blend: Blend
    roads: pd.DataFrame
    scores: dict[str, Scores]
    """The scores of each method. All include the same margins, so their differences are as measured."""
    margin: float
    """The safety margin that is included in the MAE, in the Micro-F1 for classes, or in the D² for counts."""
    shares: Counter[str]
    """Each kind of input's share in the prediction. Empty unless the prediction clearly beats the mean."""


def label_range(labels: Array, segments: Array) -> tuple[float, float]:
    """Infer the range that the labels can take: from 0 for counts, 0 to 1 for shares, 1 to 5 for star ratings."""

    def is_bound(value: float) -> bool:
        is_equal = labels == value
        return bool(is_equal.mean() >= _BOUND_SHARE and len(np.unique(segments[is_equal])) >= _BOUND_STREETS)

    low = float(labels.min())
    high = float(labels.max())
    if low < 0:
        if len(np.unique(labels)) == 2:
            return low, high
        return -np.inf, (0 if high <= 0 else np.inf)
    if not is_bound(low):
        low = 0
    if not is_bound(high):
        high = 1 if high <= 1 else np.inf
    return low, high


def _shares(weights: dict[str, float], gains: Counter[str]) -> Counter[str]:
    """Turn blend weights into importances. Tree gains divide the inputs' share, and a correction takes half."""
    shares = Counter[str]()
    for member, weight in weights.items():
        name, is_corrected, _ = member.partition(CORRECTED)
        shares.update({name: weight / 2, NEARBY: weight / 2} if is_corrected else {name: weight})
    on_inputs = shares.pop(INPUTS, 0) + shares.pop(TREES)
    shares["embedding"] = shares.pop(EMBEDDING, 0)
    del shares[MEAN]
    shares.update({kind: on_inputs * gain / (gains.total() or 1) for kind, gain in gains.items()})
    return shares


def _beats_the_mean(task: LabelTask, predicted: Array, mean: Array, rows: Array, groups: Array) -> bool:
    """Whether the loss is lower than that of the mean, by a share that matters and by more than sampling error."""
    baseline = task.losses(mean, rows)
    gains = baseline - task.losses(predicted, rows)
    return bool(gains.mean() > max(_MIN_GAIN * baseline.mean(), margin_of_mean(gains, groups)))


@dataclass(frozen=True, kw_only=True)
class Calibration:
    """The held-out labels that calibrate one gap's predictions, and the settings for doing so."""

    rows: Array
    """The positions, among the labelled roads, of those that were held out across the gap."""
    groups: Array
    """For each of `rows`, the cross-validation group that it was held out with."""
    weights: Array
    """For each of `rows`, the importance weight that corrects for covariate shift."""
    is_scored: Array
    """For each query road, whether the scores apply to it: it is unlabelled and not out of distribution."""
    coverage: float
    label_range: tuple[float, float]


def _intervals(
    cv: blend.CrossValidation, errors: Array, held_out: Array, predicted: Array, calibration: Calibration
) -> tuple[Intervals, float]:
    """Return the conformal intervals, and the ratio of the expected error on query roads to that on held-out ones."""
    rows = calibration.rows
    groups = calibration.groups
    features = np.column_stack([cv.held_out.error_features[rows], held_out])
    model, expected = uncertainty.ErrorModel.fit(errors, features, cv.train.vectors[rows], groups)
    factor = uncertainty.conformal_factor(errors[:, 0] / expected, groups, calibration.weights, calibration.coverage)
    of_query = model(np.column_stack([cv.final.error_features, predicted]), cv.query.vectors)
    growth = of_query[calibration.is_scored].mean() / expected.mean() if calibration.is_scored.any() else 1.0
    return Intervals(model, factor, calibration.label_range), float(growth)


def _scores_with_margins(
    task: LabelTask, methods: dict[str, Array], calibration: Calibration, streets: Array, growth: float
) -> tuple[dict[str, Scores], Scores]:
    """Return each method's held-out scores with the blend's safety margins added, and those margins."""
    rows = calibration.rows

    def measure_blend(sample: Array) -> Scores:
        return task.measure(methods[BLEND][sample], rows[sample])

    added = margins(measure_blend, calibration.groups, calibration.weights, growth)
    if "mape" in added and np.abs(task.labels).min() < _MIN_FOR_MAPE * np.abs(task.labels).mean():
        del added["mape"]
    measured = {method: task.measure(values, rows) for method, values in methods.items()}
    if task.classes:
        # The rule of three: a street's roads err together, and no error on n streets still allows a rate of 3 / n.
        trials = max(len(np.unique(streets)), len(np.unique(calibration.groups)), 10)
        highest_f1 = 100 * (1 - 3 / trials)
        added["micro_f1"] = min(added["micro_f1"], highest_f1 - measured[BLEND]["micro_f1"])
    floor = -np.inf if isinstance(task, poisson.CountTask) else 0.0
    scores = {}
    for method, plain in measured.items():
        scores[method] = {name: max(plain[name] + margin, floor) for name, margin in added.items()}
    return scores, added


def calibrate(task: LabelTask, cv: blend.CrossValidation, calibration: Calibration) -> GapResult:
    """Blend the members, fit the uncertainty on the held-out labels, and score the blend and the baselines."""
    rows = calibration.rows
    weights = calibration.weights
    members = {name: values[rows] for name, values in cv.held_out.members.items()}
    targets = task.targets[rows]
    folds = cv.folds[rows]
    mixed = {name: members[name] for name in cv.final.members}
    loss = cv.ensemble.loss
    mixture = loss.blend_weights(mixed, targets)
    query = blend.blended(cv.final.members, mixture)
    methods = {BLEND: blend.cross_blended(loss, mixed, targets, folds)}
    if EMBEDDING in members:
        rest = {name: values for name, values in mixed.items() if not name.startswith(EMBEDDING)}
        methods[NO_EMBEDDING] = blend.cross_blended(loss, rest, targets, folds)
    if task.classes:
        sharpness = uncertainty.inverse_temperature(methods[BLEND], targets, weights)
        fitted = Blend(cv.ensemble, mixture, sharpness)
        growth = 1.0
    else:
        methods = {name: values.clip(*calibration.label_range) for name, values in methods.items()}
        predicted = query[:, 0].clip(*calibration.label_range)
        errors = np.abs(methods[BLEND] - targets)
        intervals, growth = _intervals(cv, errors, methods[BLEND], predicted, calibration)
        fitted = Blend(cv.ensemble, mixture, intervals)
    methods |= {name: members[name] for name in _BASELINES if name in members}

    scores, added = _scores_with_margins(task, methods, calibration, cv.train.streets[rows], growth)
    has_skill = _beats_the_mean(task, methods[BLEND], members[MEAN], rows, calibration.groups)
    shares = _shares(mixture, cv.final.gains) if has_skill else Counter[str]()
    if isinstance(task, poisson.CountTask):
        metric = HEADLINE_METRICS["counts"]
    else:
        metric = HEADLINE_METRICS["classes" if task.classes else "numbers"]
    roads = fitted.predict(cv.query, cv.final)
    return GapResult(blend=fitted, roads=roads, scores=scores, margin=added[metric], shares=shares)
