"""How far to trust a prediction: intervals, chances of classes, and which roads the labels do not cover."""

from dataclasses import dataclass
from functools import partial

import numpy as np
from scipy.optimize import minimize_scalar
from scipy.special import log_softmax, softmax

from garner_ray.arrays import Array
from garner_ray.probes.evidence import Evidence
from garner_ray.probes.margins import margin_of_mean
from garner_ray.probes.ridge import deal_folds, fit_probe
from garner_ray.probes.scoring import classification, held_out_predictions
from garner_ray.probes.trees import boost, predict_with

Pair = tuple[Array, Array]
"""One array for the held-out labelled roads, and one for the roads to predict."""

# No road's expected error is put below this share of the mean error.
_LEAST_SCALE = 0.25
UNLIKE_AUROC = 0.75
# A road is outside if roads like it are this many times rarer among the labelled ones than among the others.
OUTSIDE_RATIO = 5
# The least AUROC at which labelled roads are weighted, and at which other roads may be outside.
_ALIKE_AUROC, _OUTSIDE_AUROC = 0.56, 0.6
# A road is outside only if it is also rarer than this share of the held-out labelled roads.
_USUAL_SHARE = 0.98
_LEAST_ROADS = 30
_FOLDS = 3


def _expected(errors: Array, theirs: Array, ours: Array, groups: Array) -> Pair:
    """Errors as a ridge predicts them. A held-out road's comes from a fit without its own group."""
    probe = fit_probe(theirs, errors, groups)
    if len(np.unique(groups)) == 1:
        return probe(theirs), probe(ours)
    return held_out_predictions(theirs, errors, groups, fit=partial(fit_probe, penalty=probe.penalty)), probe(ours)


def expected_errors(errors: Array, hints: Pair, vectors: Pair, groups: Array) -> Pair:
    """Each road's absolute error, as predicted from the `hints` and from its embedding."""
    if vectors[0].shape[1]:
        theirs, ours = _expected(errors, *vectors, groups)
        hints = np.hstack([hints[0], theirs]), np.hstack([hints[1], ours])
    least = max(_LEAST_SCALE * errors.mean(), 1e-12)
    theirs, ours = (scale[:, 0].clip(least) for scale in _expected(errors, *hints, groups))
    return theirs, ours


def conformal_factor(ratios: Array, groups: Array, weights: Array, coverage: float) -> float:
    """How many expected errors an interval must reach to each side, from held-out `ratios` of real to expected.

    It must hold both for the held-out roads as they are, and under the `weights` that make them like the asked ones.
    Roads of a group err together, so the level is raised by the sampling error of the coverage over the `groups`.
    """
    is_held = ratios <= np.quantile(ratios, coverage)
    level = min(1, coverage * (1 + 1 / len(ratios)) + margin_of_mean(is_held, groups))
    return max(float(np.quantile(ratios, level, weights=each, method="inverted_cdf")) for each in (None, weights))


def chances(held_out: Array, one_hot: Array, weights: Array, asked: Array) -> Array:
    """A softmax, whose temperature makes the held-out labels most likely."""
    # The rule of succession: no run of right answers makes the next one certain.
    smoothed = weights[:, None] * (one_hot * len(one_hot) + 1) / (len(one_hot) + one_hot.shape[1])
    fitted = minimize_scalar(lambda scale: -(log_softmax(scale * held_out, 1) * smoothed).sum(), bounds=(1e-3, 100))
    return np.asarray(softmax(fitted.x * asked, axis=1))


@dataclass(frozen=True)
class Likeness:
    """How the labelled roads differ from the others."""

    auroc: float
    """Of a classifier that tells the two apart: 0.5 if they are alike."""
    rarity: Array
    """For each road, how many times rarer its kind is among the labelled ones than among the others."""
    telling_column: str
    """The input that tells them apart best."""

    @property
    def weights(self) -> Array:
        """Importance weights, which make the labelled roads stand for the others that are not outside."""
        # Where the two are alike, weights would only add noise.
        return self.rarity.clip(max=OUTSIDE_RATIO) if self.auroc > _ALIKE_AUROC else np.ones(len(self.rarity))

    def is_outside(self, is_labelled: Array) -> Array:
        """Held-out labelled roads look rare too when the labels lie in few districts, and stand for those that do."""
        limit = max(OUTSIDE_RATIO, np.quantile(self.rarity[is_labelled], _USUAL_SHARE))
        return np.asarray((self.rarity > limit) & (self.auroc > _OUTSIDE_AUROC))


def likeness(roads: Evidence, is_labelled: Array) -> Likeness:
    """Whole districts are held out, so that the trees learn kinds of roads, and not where the labels are."""
    rng, columns, districts = np.random.default_rng(0), roads.columns, roads.districts
    folds = deal_folds(districts if len(np.unique(districts)) >= _FOLDS else np.arange(len(districts)), _FOLDS, rng)
    odds, gains = np.ones(len(columns)), np.zeros(max(columns.shape[1], 1))
    for fold in np.unique(folds) if columns.shape[1] else ():
        sides = [np.flatnonzero((folds != fold) & (is_labelled == side)) for side in (True, False)]
        if (count := min(*map(len, sides), 5000)) >= _LEAST_ROADS:
            rows = np.concatenate([rng.permutation(side)[:count] for side in sides])
            trees = boost(columns[rows], ~is_labelled[rows], objective="binary", rounds=50, leaves=6)
            chance = predict_with(trees, columns[folds == fold]).clip(1e-4, 1 - 1e-4)
            odds[folds == fold], gains = chance / (1 - chance), gains + trees.feature_importance("gain")
    auroc = classification(is_labelled.astype(int), np.column_stack([odds, -odds]))["auroc"] / 100
    return Likeness(float(np.nan_to_num(auroc, nan=0.5)), odds, [*roads.names, ""][int(gains.argmax())])


def of_unlabelled_class(roads: Evidence, is_labelled: Array) -> Array:
    """True for the roads whose class, such as motorway, has next to no label. Trees miss a class that is rare."""
    classes = np.unique(roads.road_classes, return_inverse=True)[1]
    expected = np.bincount(classes) * is_labelled.mean()
    return np.asarray(
        ((OUTSIDE_RATIO * np.bincount(classes, is_labelled) < expected) & (expected > OUTSIDE_RATIO))[classes]
    )
