"""Uncertainty of predictions: conformal intervals, class probabilities, and out-of-distribution roads."""

from dataclasses import dataclass
from functools import partial
from typing import Self

import numpy as np
from scipy.optimize import minimize_scalar
from scipy.special import log_softmax

from garner_ray.analysis.predict.features import RoadFeatures
from garner_ray.analysis.predict.margins import margin_of_mean
from garner_ray.arrays import Array
from garner_ray.probes.ridge import Probe, fit_probe, group_folds, held_out_masks
from garner_ray.probes.scoring import classification, cross_val_predict
from garner_ray.probes.trees import boost, predict_with

# No road's expected error is put below this share of the mean error.
_MIN_SCALE = 0.25
WARNING_AUROC = 0.75
"""The AUROC of covariate shift from which the user is warned."""
# A road is `outside` (out of distribution) if its kind is this many times rarer among labelled roads than others.
OUTSIDE_RATIO = 5
# The AUROCs of covariate shift above which labelled roads get importance weights, and others may be outside.
_WEIGHTING_AUROC = 0.56
_OUTSIDE_AUROC = 0.6
# A road is outside only if it is also rarer than this share of the held-out labelled roads.
_OUTSIDE_QUANTILE = 0.98
_MIN_ROADS = 30
_MAX_ROADS = 5000
_FOLDS = 3


def _fit_errors(errors: Array, features: Array, groups: Array) -> tuple[Probe, Array]:
    """Fit a ridge to absolute errors. Return it, and each road's prediction from a fit without its own group."""
    probe = fit_probe(features, errors, groups)
    if len(np.unique(groups)) == 1:
        return probe, probe(features)
    return probe, cross_val_predict(features, errors, groups, fit=partial(fit_probe, penalty=probe.penalty))


@dataclass(frozen=True)
class ErrorModel:
    """Gives each road's expected absolute error, from the ensemble's `error_features` and the road's embedding."""

    from_vectors: Probe | None
    from_features: Probe
    floor: float

    @classmethod
    def fit(cls, errors: Array, features: Array, vectors: Array, groups: Array) -> tuple[Self, Array]:
        """Return the model, and the held-out roads' expected errors."""
        from_vectors = None
        held_out_of_vectors = vectors[:, :0]
        if vectors.shape[1]:
            from_vectors, held_out_of_vectors = _fit_errors(errors, vectors, groups)
        from_features, held_out = _fit_errors(errors, np.hstack([features, held_out_of_vectors]), groups)
        floor = max(_MIN_SCALE * float(errors.mean()), 1e-12)
        return cls(from_vectors, from_features, floor), held_out[:, 0].clip(floor)

    def __call__(self, features: Array, vectors: Array) -> Array:
        if self.from_vectors:
            features = np.hstack([features, self.from_vectors(vectors)])
        return self.from_features(features)[:, 0].clip(self.floor)


def conformal_factor(ratios: Array, groups: Array, weights: Array, coverage: float) -> float:
    """Return a conformal interval's half-width in expected errors, from held-out `ratios` of real to expected error.

    It reaches the `coverage` both for the held-out roads as they are, and under the importance `weights`.
    Roads of a group err together, so the level is raised by the sampling error of the coverage over the `groups`.
    """
    is_covered = ratios <= np.quantile(ratios, coverage)
    level = min(1, coverage * (1 + 1 / len(ratios)) + margin_of_mean(is_covered, groups))
    plain = np.quantile(ratios, level, method="inverted_cdf")
    weighted = np.quantile(ratios, level, weights=weights, method="inverted_cdf")
    return float(max(plain, weighted))


def inverse_temperature(held_out: Array, one_hot: Array, weights: Array) -> float:
    """Return the factor that turns class scores into the logits of calibrated probabilities (temperature scaling)."""
    # Laplace smoothing: no run of right answers makes the next one certain.
    smoothed = weights[:, None] * (one_hot * len(one_hot) + 1) / (len(one_hot) + one_hot.shape[1])
    fitted = minimize_scalar(lambda scale: -(log_softmax(scale * held_out, 1) * smoothed).sum(), bounds=(1e-3, 100))
    return float(fitted.x)


@dataclass(frozen=True)
class CovariateShift:
    """How the labelled roads differ from the unlabelled ones, as a classifier that separates the two sees it."""

    auroc: float
    """The classifier's AUROC, which is 0.5 if the two are alike."""
    rarity: Array
    """For each road, the density ratio: how many times rarer its kind is among labelled roads than among the rest."""
    top_column: str
    """The input column that separates the two best."""

    @property
    def weights(self) -> Array:
        """Importance weights, which make the labelled roads represent the unlabelled ones that are not outside."""
        # Where the two are alike, weights would only add noise.
        return self.rarity.clip(max=OUTSIDE_RATIO) if self.auroc > _WEIGHTING_AUROC else np.ones(len(self.rarity))

    def is_outside(self, is_labelled: Array) -> Array:
        """Mark the roads that are out of distribution: rare among the labels, and rarer than most held-out ones."""
        limit = max(OUTSIDE_RATIO, np.quantile(self.rarity[is_labelled], _OUTSIDE_QUANTILE))
        return np.asarray((self.rarity > limit) & (self.auroc > _OUTSIDE_AUROC))


def measure_shift(roads: RoadFeatures, is_labelled: Array) -> CovariateShift:
    """Fit trees to tell labelled roads from the rest. Districts are held out, so they cannot learn mere location."""
    columns = roads.columns
    odds = np.ones(len(roads))
    if not roads.names:
        return CovariateShift(auroc=0.5, rarity=odds, top_column="")
    rng = np.random.default_rng(0)
    groups = roads.districts if len(np.unique(roads.districts)) >= _FOLDS else np.arange(len(roads))
    gains = np.zeros(len(roads.names))
    for test in held_out_masks(group_folds(groups, _FOLDS, rng)):
        labelled = np.flatnonzero(~test & is_labelled)
        unlabelled = np.flatnonzero(~test & ~is_labelled)
        count = min(len(labelled), len(unlabelled), _MAX_ROADS)
        if count < _MIN_ROADS:
            continue
        rows = np.concatenate([rng.permutation(labelled)[:count], rng.permutation(unlabelled)[:count]])
        trees = boost(columns[rows], ~is_labelled[rows], objective="binary", rounds=50, leaves=6)
        probability = predict_with(trees, columns[test]).clip(1e-4, 1 - 1e-4)
        odds[test] = probability / (1 - probability)
        gains += trees.feature_importance("gain")
    auroc = classification(is_labelled.astype(int), np.column_stack([odds, -odds]))["auroc"] / 100
    top_column = roads.names[int(gains.argmax())]
    return CovariateShift(auroc=float(np.nan_to_num(auroc, nan=0.5)), rarity=odds, top_column=top_column)


def of_unlabelled_class(roads: RoadFeatures, is_labelled: Array) -> Array:
    """Mark the roads whose class, such as motorway, has almost no labels. The classifier misses rare classes."""
    classes = np.unique(roads.road_classes, return_inverse=True)[1]
    expected = np.bincount(classes) * is_labelled.mean()
    is_rare = OUTSIDE_RATIO * np.bincount(classes, is_labelled) < expected
    return np.asarray((is_rare & (expected > OUTSIDE_RATIO))[classes])
