"""The ensemble of `members.py` for counts of events: every member has a Poisson loss, with road length as exposure."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Literal, Self

import numpy as np
from scipy.optimize import minimize
from scipy.special import exprel, kl_div

from garner_ray.analysis.predict import blend
from garner_ray.analysis.predict.features import RoadFeatures, neighbours
from garner_ray.analysis.predict.members import (
    CORRECTED,
    EMBEDDING,
    INPUTS,
    MEAN,
    NEARBY,
    TRANSFERRED,
    TREES,
    ByMember,
    InputScale,
    Predictions,
    split_gains,
)
from garner_ray.arrays import Array
from garner_ray.probes.ridge import group_folds
from garner_ray.probes.scoring import LabelTask, Scores
from garner_ray.probes.stored import StoredArray, StoredTrees
from garner_ray.probes.trees import MAX_ROWS, MIN_BASELINE_SHARE, boost, contributions, predict_with

# A shorter road still collects the events at its two junctions.
_MIN_EXPOSURE_M = 10
_PENALTIES = np.logspace(2, -3, 11)
_INNER_FOLDS = 3
# The prior that the ridge and the trees weigh equally is as strong as this many events.
_PRIOR_EVENTS = 10
_MIN_RATE = 1e-9


def exposure(roads: RoadFeatures) -> Array:
    """Return each road's length in km, by which its rate is multiplied to give its expected count."""
    return np.asarray(roads.lengths_m.clip(_MIN_EXPOSURE_M) / 1000)


def deviances(counts: Array, predicted: Array) -> Array:
    return np.asarray(2 * kl_div(counts, predicted.clip(_MIN_RATE)))


def _mean_rate(counts: Array, km: Array) -> float:
    return max(float(counts.sum() / km.sum()), _MIN_RATE)


@dataclass(frozen=True, kw_only=True)
class CountTask(LabelTask):
    """Counts of events on some roads. A count may be a fraction, since roads share an event that is equally near."""

    km: Array

    def losses(self, predicted: Array, test: Array | slice = slice(None)) -> Array:
        return deviances(self.labels[test], predicted[:, 0])

    def measure(self, predicted: Array, test: Array | slice = slice(None)) -> Scores:
        """Return the share of Poisson deviance explained (D²), where one rate for every kilometre explains none."""
        counts = self.labels[test]
        km = self.km[test]
        null = deviances(counts, km * _mean_rate(counts, km)).sum()
        return {"deviance_explained": 1 - self.losses(predicted, test).sum() / null if counts.any() else np.nan}


@dataclass(frozen=True)
class RateProbe:
    """A fitted Poisson regression, which gives events for each kilometre."""

    centre: StoredArray
    weights: StoredArray
    limits: tuple[float, float]
    """The training roads' lowest and highest sums. An exponential runs away on unusual roads, so none goes beyond."""
    highest_rate: float

    def __call__(self, features: Array) -> Array:
        logs = ((features - self.centre) @ self.weights).clip(*self.limits)
        return np.asarray(self.highest_rate * np.exp(logs - self.limits[1]))


def ridge_path(features: Array, counts: Array, km: Array, penalties: Array) -> Iterator[RateProbe]:
    """Yield a predictor of rates for each penalty: a Poisson regression with a ridge penalty on standardised values."""
    rows = np.random.default_rng(0).permutation(len(features))[:MAX_ROWS]
    features = features[rows]
    counts = counts[rows]
    km = km[rows]
    centre = features.mean(axis=0)
    spread = features.std(axis=0)
    rate = _mean_rate(counts, km)
    spread = np.maximum(spread, max(1e-2 * spread.mean(), 1e-12))
    scaled = ((features - centre) / spread).astype(np.float32)
    shares = counts / (rate * km.sum())

    def loss(weights: Array, penalty: float) -> tuple[float, Array]:
        # With the best intercept put in, the loss is that of spreading the events over the roads.
        logs = (scaled @ weights.astype(np.float32)).astype(float)
        expected = km * np.exp(logs - logs.max())
        value = shares.sum() * (np.log(expected.sum()) + logs.max()) - shares @ logs + penalty * weights @ weights / 2
        residuals = shares.sum() * expected / expected.sum() - shares
        return value, residuals.astype(np.float32) @ scaled + penalty * weights

    weights = np.zeros(len(centre))
    for penalty in penalties:
        weights = minimize(loss, weights, (penalty,), "L-BFGS-B", jac=True, options={"maxiter": 100, "ftol": 1e-6}).x
        logs = scaled @ weights.astype(np.float32)
        highest_rate = rate / float(np.average(np.exp(logs - logs.max()), weights=km))
        yield RateProbe(centre, (weights / spread).astype("f4"), (float(logs.min()), float(logs.max())), highest_rate)


def _best_penalty(features: Array, counts: Array, km: Array, groups: Array) -> float:
    """Lower the penalty for as long as the cross-validated deviance falls."""
    folds = group_folds(groups, _INNER_FOLDS, np.random.default_rng(0))
    tests = [folds == fold for fold in np.unique(folds) if (folds != fold).any()]
    paths = [ridge_path(features[~test], counts[~test], km[~test], _PENALTIES) for test in tests]
    best = _PENALTIES[0]
    least = np.inf
    for penalty, *fits in zip(_PENALTIES, *paths, strict=True):
        pairs = zip(tests, fits, strict=True)
        loss = sum(deviances(counts[test], km[test] * fit(features[test])).sum() for test, fit in pairs)
        if loss >= least:
            break
        best = penalty
        least = loss
    return float(best)


def _boost_rates(columns: Array, counts: Array, km: Array, min_share: float = 0) -> dict[int, StoredTrees]:
    """Return trees for the only output, which predict multiples of the mean rate, unless there is nothing to learn."""
    if not columns.shape[1] or not counts.any():
        return {}
    # Rates that are weighted by exposure have the same Poisson loss as counts with an offset.
    ratios = counts / km / _mean_rate(counts, km)
    return {0: boost(columns, ratios, objective="poisson", weights=km / km.mean(), min_share=min_share)}


def _tree_ratios(trees: dict[int, StoredTrees], columns: Array) -> Array:
    return predict_with(trees[0], columns) if trees else np.ones(len(columns))


def _nearby_ratios(query: RoadFeatures, train: RoadFeatures, counts: Array, expected: Array) -> Array:
    """Return `[roads, neighbourhoods]`: the ratio of real to expected events nearby, shrunk towards 1."""
    prior = max(counts.mean() / 2, _MIN_RATE)
    found = neighbours(query, train)
    return np.column_stack([(weights @ counts + prior) / (weights @ expected + prior) for weights, _ in found])


@dataclass(frozen=True)
class RateEnsemble:
    """The fitted members."""

    mean: float
    scale: InputScale
    ridges: dict[str, RateProbe]
    trees: dict[int, StoredTrees]
    labelled: RoadFeatures | None
    """Where the labelled roads lie. None if nearby labels are not used, and `counts` and `expected` are empty then."""
    counts: StoredArray
    expected: dict[str, StoredArray]
    """The count that each ridge expects on each labelled road."""
    loss: Literal["poisson"] = "poisson"

    @classmethod
    def fit(cls, train: RoadFeatures, targets: Array, groups: Array, *, use_nearby: bool, penalties: ByMember) -> Self:
        counts = targets[:, 0]
        km = exposure(train)
        scale = InputScale.fit(train.columns)
        features = scale.for_ridges(train)
        ridges = {name: next(ridge_path(features[name], counts, km, np.array([penalties[name]]))) for name in features}
        expected = {name: km * ridges[name](features[name]) for name in ridges}
        labels = (train.places_alone(), counts, expected) if use_nearby else (None, counts[:0], {})
        return cls(_mean_rate(counts, km), scale, ridges, _boost_rates(train.columns, counts, km), *labels)

    def __call__(self, query: RoadFeatures) -> Predictions:
        rates = {MEAN: np.full(len(query), self.mean)}
        train = self.labelled
        if train:
            ratios = _nearby_ratios(query, train, self.counts, self.mean * exposure(train))
            rates[NEARBY] = self.mean * ratios.mean(axis=1)
        for name, features in self.scale.for_ridges(query).items():
            rates[name] = self.ridges[name](features)
            corrections = _nearby_ratios(query, train, self.counts, self.expected[name]).T if train else ()
            rates |= {f"{name}{CORRECTED}{number}": rates[name] * one for number, one in enumerate(corrections)}
        rates[TREES] = self.mean * _tree_ratios(self.trees, query.columns)
        members = {name: (values * exposure(query))[:, None] for name, values in rates.items()}
        # A Poisson count's spread is the root of its mean.
        spread = np.sqrt(np.mean(list(members.values()), axis=0))
        return Predictions(members, spread, split_gains([*self.trees.values()], query.names))

    def effects(self, member: str, query: RoadFeatures, output: int) -> Array:
        """Return the events that each column adds to `INPUTS` or `TREES`, in proportion to its log factor."""
        if member == INPUTS:
            features = self.scale(query.columns)
            ridge = self.ridges[INPUTS]
            logs = (features - ridge.centre) * ridge.weights
            rates = ridge(features)
        else:
            logs = contributions(self.trees[output], query.columns)
            rates = self.mean * _tree_ratios(self.trees, query.columns)
        return np.asarray(logs * (rates * exposure(query) * exprel(-logs.sum(axis=1).clip(-20)))[:, None])


def _plain_trees(query: RoadFeatures, train: RoadFeatures, targets: Array, groups: Array) -> Array:
    train_x, query_x = (part.of_kinds("attributes", "position").columns for part in (train, query))
    counts = targets[:, 0]
    km = exposure(train)
    ratios = _tree_ratios(_boost_rates(train_x, counts, km, MIN_BASELINE_SHARE), query_x)
    return np.asarray(_mean_rate(counts, km) * ratios * exposure(query))[:, None]


def cross_validate(
    query: RoadFeatures, train: RoadFeatures, targets: Array, groups: Array, *, use_nearby: bool
) -> blend.CrossValidation:
    ridges = InputScale.fit(train.columns).for_ridges(train)
    penalties = {name: _best_penalty(ridges[name], targets[:, 0], exposure(train), groups) for name in ridges}
    members = partial(RateEnsemble.fit, use_nearby=use_nearby, penalties=penalties)
    return blend.run_folds(query, train, targets, groups, members, _plain_trees)


def blend_weights(members: dict[str, Array], targets: Array) -> ByMember:
    """Return the members' weights that minimise the Poisson deviance. They are non-negative, and add up to 1."""
    expected = np.hstack(list(members.values())).clip(_MIN_RATE)
    counts = targets[:, 0]
    usual = np.array([name in (EMBEDDING, TREES, TRANSFERRED) for name in members], dtype=float)
    prior = _PRIOR_EVENTS * usual / usual.sum()

    def loss(weights: Array) -> tuple[float, Array]:
        mixed = expected @ weights
        scale = counts.sum() + _PRIOR_EVENTS
        value = kl_div(counts, mixed).sum() - prior @ np.log(weights)
        return value / scale, ((1 - counts / mixed) @ expected - prior / weights) / scale

    start = np.full(len(members), 1 / len(members))
    total = {"type": "eq", "fun": lambda weights: weights.sum() - 1}
    found = minimize(loss, start, method="SLSQP", jac=True, bounds=[(1e-9, 1)] * len(start), constraints=total).x
    return dict(zip(members, found / found.sum(), strict=True))
