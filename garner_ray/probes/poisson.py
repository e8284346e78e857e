"""The ensemble of `blend.py` for counts of events: every member has a Poisson loss, with road length as exposure."""

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np
from scipy.optimize import minimize
from scipy.special import kl_div

from garner_ray.arrays import Array
from garner_ray.probes import blend
from garner_ray.probes.blend import EMBEDDING, MEAN, NEARBY, TREES, ByMember, Predictions
from garner_ray.probes.features import RoadFeatures, neighbours
from garner_ray.probes.ridge import group_folds
from garner_ray.probes.scoring import LabelTask, Scores
from garner_ray.probes.trees import MAX_ROWS, MIN_BASELINE_SHARE, boost, predict_with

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
        counts, km = self.labels[test], self.km[test]
        null = deviances(counts, km * _mean_rate(counts, km)).sum()
        return {"deviance_explained": 1 - self.losses(predicted, test).sum() / null if counts.any() else np.nan}


def ridge_path(features: Array, counts: Array, km: Array, penalties: Array) -> Iterator[Callable[[Array], Array]]:
    """Yield a predictor of rates for each penalty: a Poisson regression with a ridge penalty on standardised values."""
    rows = np.random.default_rng(0).permutation(len(features))[:MAX_ROWS]
    features, counts, km = features[rows], counts[rows], km[rows]
    centre, spread, rate = features.mean(axis=0), features.std(axis=0), _mean_rate(counts, km)
    spread = np.maximum(spread, max(1e-2 * spread.mean(), 1e-12))
    scaled, shares = ((features - centre) / spread).astype(np.float32), counts / (rate * km.sum())

    def loss(weights: Array, penalty: float) -> tuple[float, Array]:
        # With the best intercept put in, the loss is that of spreading the events over the roads.
        logs = (scaled @ weights.astype(np.float32)).astype(float)
        expected = km * np.exp(logs - logs.max())
        value = shares.sum() * (np.log(expected.sum()) + logs.max()) - shares @ logs + penalty * weights @ weights / 2
        residuals = shares.sum() * expected / expected.sum() - shares
        return value, residuals.astype(np.float32) @ scaled + penalty * weights

    def rates(query: Array, weights: Array) -> Array:
        logs = scaled @ weights
        # An exponential runs away on unusual roads, so no rate lies beyond those of the training roads.
        found = (((query - centre) / spread) @ weights).clip(logs.min(), logs.max())
        return np.asarray(rate * np.exp(found - logs.max()) / np.average(np.exp(logs - logs.max()), weights=km))

    weights = np.zeros(len(centre))
    for penalty in penalties:
        weights = minimize(loss, weights, (penalty,), "L-BFGS-B", jac=True, options={"maxiter": 100, "ftol": 1e-6}).x
        yield partial(rates, weights=weights.astype(np.float32))


def _best_penalty(features: Array, counts: Array, km: Array, groups: Array) -> float:
    """Lower the penalty for as long as the cross-validated deviance falls."""
    folds = group_folds(groups, _INNER_FOLDS, np.random.default_rng(0))
    tests = [folds == fold for fold in np.unique(folds) if (folds != fold).any()]
    paths = [ridge_path(features[~test], counts[~test], km[~test], _PENALTIES) for test in tests]
    best, least = _PENALTIES[0], np.inf
    for penalty, *fits in zip(_PENALTIES, *paths, strict=True):
        pairs = zip(tests, fits, strict=True)
        if (loss := sum(deviances(counts[test], km[test] * fit(features[test])).sum() for test, fit in pairs)) >= least:
            break
        best, least = penalty, loss
    return float(best)


def _trees(train_x: Array, counts: Array, km: Array, query_x: Array, min_share: float = 0) -> tuple[Array, Array]:
    """Return the rates that boosted trees predict, and each column's gain."""
    rate = _mean_rate(counts, km)
    if not train_x.shape[1] or not counts.any():
        return np.full(len(query_x), rate), np.zeros(train_x.shape[1])
    # Rates that are weighted by exposure have the same Poisson loss as counts with an offset.
    trees = boost(train_x, counts / km / rate, objective="poisson", weights=km / km.mean(), min_share=min_share)
    return rate * predict_with(trees, query_x), trees.feature_importance("gain")


def _nearby_ratios(query: RoadFeatures, train: RoadFeatures, counts: Array, expected: Array) -> Array:
    """Return `[roads, neighbourhoods]`: the ratio of real to expected events nearby, shrunk towards 1."""
    prior = max(counts.mean() / 2, _MIN_RATE)
    found = neighbours(query, train)
    return np.column_stack([(weights @ counts + prior) / (weights @ expected + prior) for weights, _ in found])


def _predict_members(
    query: RoadFeatures, train: RoadFeatures, targets: Array, groups: Array, *, use_nearby: bool, penalties: ByMember
) -> Predictions:
    counts, km = targets[:, 0], exposure(train)
    rates = {MEAN: np.full(len(query), mean := _mean_rate(counts, km))}
    if use_nearby:
        rates[NEARBY] = mean * _nearby_ratios(query, train, counts, mean * km).mean(axis=1)
    for name, (train_x, query_x) in blend.for_ridges(train, query).items():
        (fit,) = ridge_path(train_x, counts, km, np.array([penalties[name]]))
        rates[name] = fit(query_x)
        for number, ratios in enumerate(
            _nearby_ratios(query, train, counts, km * fit(train_x)).T if use_nearby else ()
        ):
            rates[f"{name}{blend.CORRECTED}{number}"] = rates[name] * ratios
    rates[TREES], column_gains = _trees(train.columns, counts, km, query.columns)
    gains = Counter[str]()
    for name, gain in zip(train.names, column_gains, strict=True):
        gains[name.partition(".")[0]] += gain
    members = {name: (values * exposure(query))[:, None] for name, values in rates.items()}
    # A Poisson count's spread is the root of its mean.
    return Predictions(members, np.sqrt(np.mean(list(members.values()), axis=0)), gains)


def _plain_trees(query: RoadFeatures, train: RoadFeatures, targets: Array, groups: Array) -> Array:
    train_x, query_x = (part.of_kinds("attributes", "position").columns for part in (train, query))
    rates, _ = _trees(train_x, targets[:, 0], exposure(train), query_x, MIN_BASELINE_SHARE)
    return np.asarray(rates * exposure(query))[:, None]


def cross_validate(
    query: RoadFeatures, train: RoadFeatures, targets: Array, groups: Array, *, use_nearby: bool
) -> blend.CrossValidation:
    ridges = blend.for_ridges(train, train)
    penalties = {name: _best_penalty(ridges[name][0], targets[:, 0], exposure(train), groups) for name in ridges}
    members = partial(_predict_members, use_nearby=use_nearby, penalties=penalties)
    return blend.run_folds(query, train, targets, groups, members, _plain_trees)


def blend_weights(members: dict[str, Array], targets: Array) -> ByMember:
    """Return the members' weights that minimise the Poisson deviance. They are non-negative, and add up to 1."""
    expected, counts = np.hstack(list(members.values())).clip(_MIN_RATE), targets[:, 0]
    usual = np.array([name in (EMBEDDING, TREES, blend.TRANSFERRED) for name in members], dtype=float)
    prior = _PRIOR_EVENTS * usual / usual.sum()

    def loss(weights: Array) -> tuple[float, Array]:
        mixed, scale = expected @ weights, counts.sum() + _PRIOR_EVENTS
        value = kl_div(counts, mixed).sum() - prior @ np.log(weights)
        return value / scale, ((1 - counts / mixed) @ expected - prior / weights) / scale

    start, total = np.full(len(members), 1 / len(members)), {"type": "eq", "fun": lambda weights: weights.sum() - 1}
    found = minimize(loss, start, method="SLSQP", jac=True, bounds=[(1e-9, 1)] * len(start), constraints=total).x
    return dict(zip(members, found / found.sum(), strict=True))
