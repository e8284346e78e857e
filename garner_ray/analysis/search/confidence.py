"""The probability that a result of a search by photo is right, fitted to a user's photos whose places are known.

A city's own photos cannot calibrate it: they match each other far better than another camera's match them.
"""

from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy.optimize import minimize
from scipy.special import expit, log_expit

from garner_ray.arrays import Array

MIN_PHOTOS = 50
_PRIOR_VARIANCE = 10


def _features(found: pd.DataFrame) -> Array:
    """Return each result's lead, whether it is first, and a 1."""
    return np.column_stack([found["lead"], np.arange(len(found)) == 0, np.ones(len(found))])


@dataclass(frozen=True)
class Confidence:
    """A logistic regression from a result's lead over the runners-up to its being right."""

    weights: Array

    @classmethod
    def fit(cls, searches: list[pd.DataFrame]) -> "Confidence":
        """Fit to the results of some queries, best first, each with its `lead` and whether it `is_right`."""
        design = np.concatenate([_features(found) for found in searches])
        signs = np.where(np.concatenate([found["is_right"] for found in searches]), 1, -1)

        def loss(weights: Array) -> float:
            return float(weights @ weights / (2 * _PRIOR_VARIANCE) - log_expit(signs * (design @ weights)).sum())

        return cls(minimize(loss, np.zeros(design.shape[1])).x)

    def __call__(self, found: pd.DataFrame) -> Array:
        """Return the probability that each result is right. The results come best first, each with its `lead`."""
        return np.asarray(expit(_features(found) @ self.weights))
