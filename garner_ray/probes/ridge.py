"""The linear model that is fitted on frozen embeddings: ridge regression on standardised values."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import reduce
from operator import add

import numpy as np

from garner_ray.arrays import Array
from garner_ray.probes.stored import StoredArray

# The candidate penalties are multiplied by the number of training rows, so they mean the same in any city.
PENALTIES = np.logspace(-4, 2, 13)
_INNER_FOLDS = 4
# The penalty for rows of a single group, which cannot be cross-validated.
_DEFAULT_PENALTY = 1.0


@dataclass(frozen=True)
class Probe:
    """A fitted ridge regression. Calling it on `[rows, features]` gives `[rows, outputs]`."""

    weights: StoredArray
    intercept: StoredArray
    penalty: float

    def __call__(self, features: Array) -> Array:
        return np.asarray(features @ self.weights.astype(np.float32) + self.intercept)

    def terms(self, features: Array, output: int) -> Array:
        """Return `[rows, features]`: what each feature adds to one output."""
        return np.asarray(features * self.weights[:, output])


def group_folds(groups: Array, count: int, rng: np.random.Generator) -> Array:
    """Return a fold number for each row, with whole groups kept together and folds of similar size."""
    _, inverse, sizes = np.unique(groups, return_inverse=True, return_counts=True)
    order = rng.permutation(len(sizes))
    folds = np.empty(len(sizes), dtype=np.int64)
    folds[order] = (np.cumsum(sizes[order]) - sizes[order] / 2) * count // len(groups)
    return folds[inverse]


def held_out_masks(folds: Array) -> Iterator[Array]:
    """Yield a mask of each fold's rows, in the order of the folds' numbers."""
    return (folds == fold for fold in np.unique(folds))


def in_row_order(parts: list[Array], folds: Array) -> Array:
    """Join one array for each of the `held_out_masks`, and put the rows back in their original order."""
    order = np.argsort(np.argsort(folds, kind="stable"))
    return np.concatenate(parts)[order]


def floored_deviations(deviations: Array) -> Array:
    """Raise the smallest standard deviations to a floor, before features are divided by them.

    A feature that hardly varies in training may vary elsewhere, and standardising must not blow it up there.
    """
    return np.asarray(np.maximum(deviations, max(1e-2 * deviations.mean(), 1e-12)))


@dataclass(frozen=True)
class _Moments:
    """The sufficient statistics of some rows, from which a ridge fit and its squared error both follow."""

    count: int
    x: Array
    y: Array
    xx: Array
    xy: Array

    @classmethod
    def of(cls, x: Array, y: Array) -> "_Moments":
        return cls(len(x), x.sum(axis=0), y.sum(axis=0), x.T @ x, x.T @ y)

    def __add__(self, other: "_Moments") -> "_Moments":
        count = self.count + other.count
        return _Moments(count, self.x + other.x, self.y + other.y, self.xx + other.xx, self.xy + other.xy)

    def centred(self, x_mean: Array, y_mean: Array) -> tuple[Array, Array]:
        """Return `xx` and `xy` as if these means had been subtracted from the rows."""
        x_off = self.x - self.count * x_mean
        gram = self.xx - np.outer(self.x, x_mean) - np.outer(x_mean, x_off)
        return gram, self.xy - np.outer(x_off, y_mean) - np.outer(x_mean, self.y)


def _held_out_errors(train: _Moments, test: _Moments) -> Array:
    """Return the squared error on `test` for each of the `PENALTIES`, up to a constant that they all share."""
    x_mean = train.x / train.count
    y_mean = train.y / train.count
    gram, cross = train.centred(x_mean, y_mean)
    test_gram, test_cross = test.centred(x_mean, y_mean)
    # In the eigenbasis of the Gram matrix, each penalty's weights are `shrink * cross`, with no system to solve.
    eigenvalues, basis = np.linalg.eigh(gram)
    cross = basis.T @ cross
    shrink = 1 / (eigenvalues + train.count * PENALTIES[:, None])
    quadratic = (basis.T @ test_gram @ basis) * (cross @ cross.T)
    linear = (cross * (basis.T @ test_cross)).sum(axis=1)
    return np.asarray(((shrink @ quadratic) * shrink).sum(axis=1) - 2 * shrink @ linear)


def _best_penalty(folds: list[_Moments]) -> float:
    """Return the one of the `PENALTIES` with the least squared error when each fold is held out in turn."""
    errors = np.zeros(len(PENALTIES))
    for number, test in enumerate(folds):
        train = reduce(add, folds[:number] + folds[number + 1 :])
        errors += _held_out_errors(train, test)
    return float(PENALTIES[errors.argmin()])


def fit_probe(features: Array, targets: Array, groups: Array, penalty: float | None = None) -> Probe:
    """Fit a ridge to `targets` of `[rows, outputs]`. Unless given, the penalty is cross-validated by `groups`."""
    centre = features.mean(axis=0, dtype=np.float64)
    spread = floored_deviations(features.std(axis=0, dtype=np.float64))
    folds = group_folds(groups, _INNER_FOLDS, np.random.default_rng(0))
    # The weights lie in the span of the rows, which with few labels is a far smaller space to search.
    span = np.linalg.qr(((features - centre) / spread).T)[0] if len(features) < len(centre) else None
    parts = []
    for in_fold in held_out_masks(folds):
        scaled = (features[in_fold] - centre) / spread
        if span is not None:
            scaled = scaled @ span
        parts.append(_Moments.of(scaled, targets[in_fold].astype(np.float64)))
    if penalty is None:
        penalty = _best_penalty(parts) if len(parts) > 1 else _DEFAULT_PENALTY
    whole = reduce(add, parts)
    weights = np.linalg.solve(whole.xx + whole.count * penalty * np.eye(len(whole.xx)), whole.xy)
    if span is not None:
        weights = span @ weights
    weights = weights / spread[:, None]
    return Probe(weights, whole.y / whole.count - centre @ weights, float(penalty))
