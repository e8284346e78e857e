"""Safety margins: how much worse than its held-out score a prediction may do on the unlabelled roads."""

from collections.abc import Callable

import numpy as np
from scipy import stats

from garner_ray.arrays import Array
from garner_ray.probes.ridge import group_folds
from garner_ray.probes.scoring import Scores

ERROR_METRICS = ("mae", "rmse", "mape")
"""The metrics for which lower is better."""
_CONFIDENCE = 0.95
_JACKKNIFE_BLOCKS = 20


def margin_of_mean(values: Array, groups: Array) -> float:
    """Return the distance from the mean to its one-sided confidence bound, with errors clustered by `groups`."""
    sums = np.bincount(np.unique(groups, return_inverse=True)[1], values - values.mean())
    count = len(sums)
    if count < 2:
        return np.inf
    return float(stats.t.ppf(_CONFIDENCE, count - 1) * np.sqrt((sums**2).sum() * count / (count - 1)) / len(values))


def _jackknife_margin(replicates: list[float]) -> float:
    """Return a score's one-sided confidence margin, from its values with each block left out in turn."""
    degrees_of_freedom = len(replicates) - 1
    if degrees_of_freedom < 1:
        return 0
    return float(stats.t.ppf(_CONFIDENCE, degrees_of_freedom) * np.sqrt(degrees_of_freedom * np.var(replicates)))


def margins(measure: Callable[[Array], Scores], groups: Array, weights: Array, growth: float) -> Scores:
    """Return the margin to add to each score that `measure` computes from rows. It is negative if higher is better.

    1. The unlabelled roads may be harder. Take the worst of the plain score, the score under the importance
       `weights`, and an error times the `growth` that the model of errors expects there.
    2. The labelled `groups` are only a sample. Add a one-sided confidence margin, from a jackknife over them.
    """
    rows = np.arange(len(groups))
    blocks = group_folds(groups, _JACKKNIFE_BLOCKS, np.random.default_rng(0))
    resampled = np.searchsorted(np.cumsum(weights), (rows + 0.5) * weights.mean())
    plain = measure(rows)
    weighted = measure(resampled)
    found = {}
    left_out = [measure(rows[blocks != block]) for block in np.unique(blocks) if (blocks != block).any()]
    for name, score in plain.items():
        replicates = [scores[name] for scores in left_out if np.isfinite(scores[name])]
        sampling = _jackknife_margin(replicates)
        if name in ERROR_METRICS:
            found[name] = float(max(score, weighted[name], growth * score) + sampling - score)
        elif name == "deviance_explained":  # It is negative where a prediction is worse than the mean.
            found[name] = float(np.fmin(score, weighted[name]) - sampling - score)
        else:
            found[name] = float(np.maximum(np.fmin(score, weighted[name]) - sampling, 0) - score)
    return found
