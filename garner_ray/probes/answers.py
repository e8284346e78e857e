"""Turns one cross-validation into predictions, their uncertainty, and the scores that may be claimed for them."""

from collections import Counter
from dataclasses import dataclass

import numpy as np
import pandas as pd

from garner_ray.arrays import Array
from garner_ray.probes import blend, uncertainty
from garner_ray.probes.margins import margin_of_mean, margins
from garner_ray.probes.scoring import LabelTask, Scores

BLEND, NO_EMBEDDING = "predict", "predict without the embedding"
_RIVALS = (blend.EMBEDDING, blend.PLAIN_TREES, blend.NEARBY, blend.MEAN)
# The share of the labels that must sit on their least or greatest value for it to be the end of their scale.
_END_SHARE, _END_STREETS = 0.02, 5
# With a label nearer to zero than this share of the mean, a percentage error measures only that label.
_LEAST_FOR_MAPE = 0.01
# The share of the mean's squared error that a prediction must remove before any input is said to matter.
_LEAST_GAIN = 0.01


@dataclass(frozen=True)
class Answer:
    """The result for the roads across one gap."""

    roads: pd.DataFrame
    scores: dict[str, Scores]
    """By method. All include the same margins, so that their differences are as measured."""
    margin: float
    """The margin within the MAE, or within the Micro-F1."""
    shares: Counter[str]
    """Each kind of input's share in the prediction. Empty unless that clearly beats the mean."""


def label_range(labels: Array, segments: Array) -> tuple[float, float]:
    """The least and greatest values that such labels can take: 0 for counts, 0 and 1 for shares, 1 and 5 for stars."""

    def is_end(value: float) -> bool:
        is_there = labels == value
        return bool(is_there.mean() >= _END_SHARE and len(np.unique(segments[is_there])) >= _END_STREETS)

    low, high = float(labels.min()), float(labels.max())
    if low < 0:
        return (low, high) if len(np.unique(labels)) == 2 else (-np.inf, 0 if high <= 0 else np.inf)
    return low if is_end(low) else 0, high if is_end(high) else 1 if high <= 1 else np.inf


def _shares(weights: dict[str, float], gains: Counter[str]) -> Counter[str]:
    """The ridge on the inputs and the trees are divided as the trees' `gains` are. A corrected ridge counts half."""
    shares = Counter[str]()
    for member, weight in weights.items():
        name, is_corrected, _ = member.partition(blend.CORRECTED)
        shares.update({name: weight / 2, blend.NEARBY: weight / 2} if is_corrected else {name: weight})
    on_inputs = shares.pop(blend.INPUTS, 0) + shares.pop(blend.TREES)
    shares["embedding"], _ = shares.pop(blend.EMBEDDING, 0), shares.pop(blend.MEAN)
    shares.update({kind: on_inputs * gain / (gains.total() or 1) for kind, gain in gains.items()})
    return shares


def _beats_the_mean(predicted: Array, mean: Array, targets: Array, groups: Array) -> bool:
    ours, theirs = (((values - targets) ** 2).sum(axis=1) for values in (predicted, mean))
    return bool((theirs - ours).mean() > max(_LEAST_GAIN * theirs.mean(), margin_of_mean(theirs - ours, groups)))


@dataclass(frozen=True)
class Calibration:
    """Which held-out labels stand for the asked roads, and how."""

    rows: Array
    """The positions, among the labelled roads, of those that were held out across the gap."""
    groups: Array
    """For each of those, the group that was held out with it."""
    likeness_weights: Array
    """For each of those, its importance weight."""
    is_claimed: Array
    """For each asked road, whether the scores are claimed for it."""
    coverage: float
    label_range: tuple[float, float]


def _intervals(
    trial: blend.Trial, errors: Array, held_out: Array, middle: Array, calibration: Calibration
) -> tuple[dict[str, Array], float]:
    """The columns for numbers, and how many times larger the error is expected to be on the claimed roads."""
    rows, groups = calibration.rows, calibration.groups
    hints = np.column_stack([trial.held_out.hints[rows], held_out]), np.column_stack([trial.asked.hints, middle])
    vectors = trial.known.vectors[rows], trial.unknown.vectors
    theirs, ours = uncertainty.expected_errors(errors, hints, vectors, groups)
    ratios = errors[:, 0] / theirs
    reach = ours * uncertainty.conformal_factor(ratios, groups, calibration.likeness_weights, calibration.coverage)
    lower, upper = ((middle + side * reach).clip(*calibration.label_range) for side in (-1, 1))
    growth = ours[calibration.is_claimed].mean() / theirs.mean() if calibration.is_claimed.any() else 1.0
    return {"prediction": middle, "uncertainty": (upper - lower) / 2, "lower": lower, "upper": upper}, float(growth)


def answer(task: LabelTask, trial: blend.Trial, calibration: Calibration) -> Answer:
    rows, weights = calibration.rows, calibration.likeness_weights
    members = {name: values[rows] for name, values in trial.held_out.members.items()}
    targets, folds, ours = task.targets[rows], trial.folds[rows], {name: members[name] for name in trial.asked.members}
    mixture = blend.blend_weights(ours, targets)
    asked, methods = blend.blended(trial.asked.members, mixture), {BLEND: blend.cross_blended(ours, targets, folds)}
    if blend.EMBEDDING in members:
        rest = {name: values for name, values in ours.items() if not name.startswith(blend.EMBEDDING)}
        methods[NO_EMBEDDING] = blend.cross_blended(rest, targets, folds)
    if task.classes:
        chances, growth = uncertainty.chances(methods[BLEND], targets, weights, asked), 1.0
        found = {"prediction": chances.argmax(axis=1), "uncertainty": 1 - chances.max(axis=1)}
    else:
        methods = {name: values.clip(*calibration.label_range) for name, values in methods.items()}
        middle, errors = asked[:, 0].clip(*calibration.label_range), np.abs(methods[BLEND] - targets)
        found, growth = _intervals(trial, errors, methods[BLEND], middle, calibration)
    methods |= {name: members[name] for name in _RIVALS if name in members}

    added = margins(lambda some: task.measure(methods[BLEND][some], rows[some]), calibration.groups, weights, growth)
    if not task.classes and np.abs(task.labels).min() < _LEAST_FOR_MAPE * np.abs(task.labels).mean():
        del added["mape"]
    measured = {method: task.measure(values, rows) for method, values in methods.items()}
    if task.classes:
        # The rule of three: streets err whole, and no error on n of them leaves room for a rate of 3 / n.
        best = 100 * (1 - 3 / max(len(np.unique(trial.known.streets[rows])), len(np.unique(calibration.groups)), 10))
        added["micro_f1"] = min(added["micro_f1"], best - measured[BLEND]["micro_f1"])
    scores = {method: {name: max(of[name] + added[name], 0.0) for name in added} for method, of in measured.items()}
    has_skill = _beats_the_mean(methods[BLEND], members[blend.MEAN], targets, calibration.groups)
    shares = _shares(mixture, trial.asked.gains) if has_skill else Counter[str]()
    return Answer(pd.DataFrame(found), scores, added["micro_f1" if task.classes else "mae"], shares)
