"""The ensemble's loss for counts of events: the Poisson deviance, with a log link and road length as exposure."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from scipy.optimize import minimize
from scipy.special import exprel, kl_div

from garner_ray.analysis.predict.features import Neighbourhoods, RoadFeatures
from garner_ray.analysis.predict.loss import Examples, KnownLabels, Loss
from garner_ray.analysis.predict.members import CORRECTED, MEAN, NEARBY, PRIOR_MEMBERS, ByMember, Members
from garner_ray.arrays import Array
from garner_ray.probes.ridge import floored_deviations, group_folds, held_out_masks
from garner_ray.probes.scoring import LabelTask, Scores
from garner_ray.probes.stored import StoredArray, StoredTrees
from garner_ray.probes.trees import MAX_ROWS, boost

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
    """Return each road's Poisson deviance, which is 0 where the predicted count is exact."""
    return np.asarray(2 * kl_div(counts, predicted.clip(_MIN_RATE)))


def _mean_rate(counts: Array, km: Array) -> float:
    return max(float(counts.sum() / km.sum()), _MIN_RATE)


@dataclass(frozen=True, kw_only=True)
class CountTask(LabelTask):
    """Counts of events on some roads. A count may be a fraction, since roads share an event that is equally near."""

    km: Array
    """Each labelled road's exposure."""

    def losses(self, predicted: Array, test: Array | slice = slice(None)) -> Array:
        """Return each test road's Poisson deviance."""
        return deviances(self.labels[test], predicted[:, 0])

    def measure(self, predicted: Array, test: Array | slice = slice(None)) -> Scores:
        """Return the share of Poisson deviance explained (D²), where one rate for every kilometre explains none."""
        counts = self.labels[test]
        km = self.km[test]
        if not counts.any():
            return {"deviance_explained": np.nan}
        null = deviances(counts, km * _mean_rate(counts, km)).sum()
        return {"deviance_explained": 1 - self.losses(predicted, test).sum() / null}


@dataclass(frozen=True)
class RateProbe:
    """A fitted Poisson regression, which gives events for each kilometre."""

    centre: StoredArray
    weights: StoredArray
    limits: tuple[float, float]
    """The training roads' lowest and highest linear scores. Others are clipped, or an odd road's rate would explode."""
    highest_rate: float

    def __call__(self, features: Array) -> Array:
        logs = ((features - self.centre) @ self.weights).clip(*self.limits)
        return np.asarray(self.highest_rate * np.exp(logs - self.limits[1]))[:, None]

    def terms(self, features: Array, output: int) -> Array:
        """Return `[roads, features]`: what each feature adds to the log of the rate, which is the only output."""
        return np.asarray((features - self.centre) * self.weights)


def ridge_path(features: Array, counts: Array, km: Array, penalties: Array) -> Iterator[RateProbe]:
    """Yield a Poisson regression of the rates for each ridge penalty, each warm-started from the one before."""
    rows = np.random.default_rng(0).permutation(len(features))[:MAX_ROWS]
    features = features[rows]
    counts = counts[rows]
    km = km[rows]
    centre = features.mean(axis=0)
    spread = floored_deviations(features.std(axis=0))
    scaled = ((features - centre) / spread).astype(np.float32)
    rate = _mean_rate(counts, km)
    shares = counts / (rate * km.sum())

    def loss(weights: Array, penalty: float) -> tuple[float, Array]:
        # With the intercept profiled out, this is the multinomial loss of the events over the roads.
        logs = (scaled @ weights.astype(np.float32)).astype(float)
        expected = km * np.exp(logs - logs.max())
        value = shares.sum() * (np.log(expected.sum()) + logs.max()) - shares @ logs + penalty * weights @ weights / 2
        residuals = shares.sum() * expected / expected.sum() - shares
        gradient = residuals.astype(np.float32) @ scaled + penalty * weights
        return value, gradient

    weights = np.zeros(len(centre))
    for penalty in penalties:
        options = {"maxiter": 100, "ftol": 1e-6}
        weights = minimize(loss, weights, args=(penalty,), method="L-BFGS-B", jac=True, options=options).x
        logs = scaled @ weights.astype(np.float32)
        yield RateProbe(
            centre=centre,
            weights=(weights / spread).astype(np.float32),
            limits=(float(logs.min()), float(logs.max())),
            highest_rate=rate / float(np.average(np.exp(logs - logs.max()), weights=km)),
        )


def _counts_and_km(train: Examples) -> tuple[Array, Array]:
    return train.targets[:, 0], exposure(train.roads)


def _nearby_ratios(near: Neighbourhoods, known: KnownLabels, member: str) -> list[Array]:
    """Return, for each neighbourhood, the ratio of its events to those that a member expects, shrunk towards 1."""
    prior = max(known.targets.mean() / 2, _MIN_RATE)
    return [(one.mean(known.targets) + prior) / (one.mean(known.fits[member]) + prior) for one in near]


class PoissonLoss(Loss):
    """Poisson regression. There is one output, whose rate is in events for each kilometre."""

    trees_read_nearby = False

    def exposure(self, roads: RoadFeatures) -> Array:
        return exposure(roads)[:, None]

    def mean_rate(self, train: Examples) -> Array:
        return np.array([_mean_rate(*_counts_and_km(train))])

    def best_penalty(self, features: Array, train: Examples) -> float:
        """Lower the penalty for as long as the cross-validated deviance falls."""
        counts, km = _counts_and_km(train)
        folds = group_folds(train.groups, _INNER_FOLDS, np.random.default_rng(0))
        tests = [test for test in held_out_masks(folds) if not test.all()]
        paths = [ridge_path(features[~test], counts[~test], km[~test], _PENALTIES) for test in tests]
        best = _PENALTIES[0]
        least = np.inf
        for penalty in _PENALTIES:
            loss = 0.0
            for test, path in zip(tests, paths, strict=True):
                rates = next(path)(features[test])[:, 0]
                loss += deviances(counts[test], km[test] * rates).sum()
            if loss >= least:
                break
            best = penalty
            least = loss
        return float(best)

    def fit_ridge(self, features: Array, train: Examples, penalty: float) -> RateProbe:
        counts, km = _counts_and_km(train)
        return next(ridge_path(features, counts, km, np.array([penalty])))

    def fit_trees(self, columns: Array, train: Examples, output: int, min_share: float = 0) -> StoredTrees | None:
        """Fit trees that predict multiples of the mean rate."""
        counts, km = _counts_and_km(train)
        if not counts.any():
            return None
        # Rates that are weighted by exposure have the same Poisson loss as counts with an offset.
        ratios = counts / km / _mean_rate(counts, km)
        return boost(columns, ratios, objective="poisson", weights=km / km.mean(), min_share=min_share)

    def tree_rates(self, predicted: dict[int, Array], rates: Members) -> Array:
        return rates[MEAN] * predicted[0][:, None] if predicted else rates[MEAN]

    def record_fit(self, targets: Array, predicted: Array) -> Array:
        """Return the expected counts."""
        return predicted

    def with_nearby(self, rates: Members, near: Neighbourhoods, known: KnownLabels) -> Members:
        """Multiply each ridge by the ratio of real to expected events nearby. `NEARBY` does that to the mean."""
        found = {}
        for name, rate in rates.items():
            found[name] = rate
            ratios = _nearby_ratios(near, known, name)
            if name == MEAN:
                found[NEARBY] = rate * np.hstack(ratios).mean(axis=1, keepdims=True)
            else:
                found |= {f"{name}{CORRECTED}{number}": rate * ratio for number, ratio in enumerate(ratios)}
        return found

    def error_features(self, members: Members, near: Neighbourhoods | None, known: KnownLabels | None) -> Array:
        """Return the root of the members' mean, which is the standard deviation of a Poisson count."""
        return np.asarray(np.sqrt(np.mean(list(members.values()), axis=0)))

    def effects(self, terms: Array, predicted: Array) -> Array:
        """Share out the events that all the columns add, in proportion to each column's term in the log."""
        # Terms with the sum s add `predicted * (1 - exp(-s))` events, and `exprel(-s)` is `(1 - exp(-s)) / s`.
        events_per_term = predicted * exprel(-terms.sum(axis=1).clip(-20))
        return np.asarray(terms * events_per_term[:, None])

    def blend_weights(self, members: Members, targets: Array) -> ByMember:
        expected = np.hstack(list(members.values())).clip(_MIN_RATE)
        counts = targets[:, 0]
        has_prior = np.array([name in PRIOR_MEMBERS for name in members], dtype=float)
        prior = _PRIOR_EVENTS * has_prior / has_prior.sum()
        events = counts.sum() + _PRIOR_EVENTS

        def loss(weights: Array) -> tuple[float, Array]:
            mixed = expected @ weights
            value = kl_div(counts, mixed).sum() - prior @ np.log(weights)
            gradient = (1 - counts / mixed) @ expected - prior / weights
            return value / events, gradient / events

        start = np.full(len(members), 1 / len(members))
        bounds = [(1e-9, 1)] * len(members)
        sum_to_one = {"type": "eq", "fun": lambda weights: weights.sum() - 1}
        found = minimize(loss, start, method="SLSQP", jac=True, bounds=bounds, constraints=sum_to_one).x
        return dict(zip(members, found / found.sum(), strict=True))
