"""Chooses the roads whose labels would most reduce a ridge regression's error on all roads (I-optimal design)."""

import numpy as np

from garner_ray.arrays import Array

# The variance of a label's noise, where the features explain a variance of 1.
NOISE = 0.25


def most_informative(candidates: Array, population: Array, known: Array, count: int) -> tuple[Array, Array]:
    """Return the positions of `count` candidates, best first, and the share of the prior variance left after each.

    The model is a Bayesian linear regression with an intercept. Each pick is the one that most lowers its variance
    over the `population`, given labels on the `known` rows and on the earlier picks. No label's value matters.
    """
    centre = population.mean(axis=0, dtype=np.float64)
    size = max(float(np.sqrt(np.square(population - centre).sum(axis=1).mean())), 1e-12)

    def design_matrix(vectors: Array) -> Array:
        return np.column_stack([(vectors - centre) / size, np.ones(len(vectors))])

    candidates = design_matrix(candidates)
    population = design_matrix(population)
    known = design_matrix(known)
    moments = population.T @ population / len(population)
    covariance = np.linalg.inv(np.eye(len(moments)) + known.T @ known / NOISE)
    # For each candidate: its covariance with the weights, the variance of its label, and that which it would explain.
    with_weights = candidates @ covariance
    variances = (with_weights * candidates).sum(axis=1) + NOISE
    explained = (with_weights @ moments * with_weights).sum(axis=1)
    picks = list[int]()
    left = [float((covariance * moments).sum())]
    for _ in range(count):
        gains = explained / variances
        gains[picks] = -np.inf
        pick = int(gains.argmax())
        picks.append(pick)
        left.append(left[-1] - gains[pick])
        step = covariance @ candidates[pick] / np.sqrt(variances[pick])
        along, across = (candidates @ np.column_stack([step, covariance @ (moments @ step)])).T
        explained += along * (along * (step @ moments @ step) - 2 * across)
        variances -= np.square(along)
        covariance -= np.outer(step, step)
    return np.array(picks), np.array(left[1:]) / np.trace(moments)
