"""A fitted and calibrated blend: it predicts any roads, and says what each input adds to each prediction."""

from collections import Counter
from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy.special import softmax

from garner_ray.analysis.predict.blend import blended
from garner_ray.analysis.predict.features import RoadFeatures
from garner_ray.analysis.predict.members import CORRECTED, INPUTS, MEAN, NEARBY, TREES, ByMember, Predictions
from garner_ray.analysis.predict.stored_ensemble import StoredEnsemble
from garner_ray.analysis.predict.uncertainty import ErrorModel
from garner_ray.arrays import Array
from garner_ray.probes.stored import StoredFloat

# A member of less weight than this is not worth the time that explaining it takes.
_MIN_WEIGHT = 1e-6


@dataclass(frozen=True)
class Intervals:
    """Conformal intervals, whose width is in proportion to each road's expected error."""

    errors: ErrorModel
    factor: float
    """An interval's half-width, in expected errors."""
    label_range: tuple[StoredFloat, StoredFloat]


@dataclass(frozen=True)
class Effects:
    """The terms that add up to some roads' predictions, before those are cut to the labels' range."""

    baseline: Array
    of_columns: Array
    """`[roads, columns]`: what each column adds."""
    of_members: dict[str, Array]
    """What no column accounts for, by the member that adds it, such as the ridge on the embedding."""
    covered: float
    """The share of the blend's weight that lies on members which read the named columns."""


@dataclass(frozen=True)
class Blend:
    """An ensemble, with its members' stacking weights and the calibration of its uncertainty."""

    ensemble: StoredEnsemble
    weights: ByMember
    calibration: Intervals | float
    """The intervals of numbers and counts, or the inverse temperature of classes."""

    def predict(self, query: RoadFeatures, found: Predictions | None = None) -> pd.DataFrame:
        """Return each road's prediction and uncertainty. `found` is the ensemble's output, if that is at hand."""
        found = found or self.ensemble(query)
        calibration = self.calibration
        scores = blended(found.members, self.weights)
        if not isinstance(calibration, Intervals):
            probabilities = softmax(calibration * scores, axis=1)
            likeliest = probabilities.argmax(axis=1)
            return pd.DataFrame({"prediction": likeliest, "uncertainty": 1 - probabilities.max(axis=1)})
        predicted = scores[:, 0].clip(*calibration.label_range)
        expected_error = calibration.errors(np.column_stack([found.error_features, predicted]), query.vectors)
        half_width = calibration.factor * expected_error
        lower = (predicted - half_width).clip(*calibration.label_range)
        upper = (predicted + half_width).clip(*calibration.label_range)
        uncertainty = (upper - lower) / 2
        return pd.DataFrame({"prediction": predicted, "uncertainty": uncertainty, "lower": lower, "upper": upper})

    def effects(self, query: RoadFeatures, output: int) -> Effects:
        """Explain one output: a class's score, or for numbers and counts the only one, 0."""
        members = {name: values[:, output] for name, values in self.ensemble(query).members.items()}
        weights = Counter[str]()
        of_members = {NEARBY: np.zeros(len(query))}
        for name, weight in self.weights.items():
            plain = name.partition(CORRECTED)[0]
            if plain == TREES and output not in self.ensemble.trees:  # Another member stands in for them.
                plain = next(other for other in members if np.array_equal(members[other], members[TREES]))
            else:
                of_members[NEARBY] += weight * (members[name] - members[plain])
            weights.update({plain: weight})
        of_columns = np.zeros(query.columns.shape, np.float32)
        for name, weight in weights.items():
            if name not in (INPUTS, TREES):
                of_members[name] = of_members.get(name, 0) + weight * (members[name] - members[MEAN])
            elif weight > _MIN_WEIGHT:
                effects = weight * self.ensemble.effects(name, query, output, members[name])
                own, nearby = np.hsplit(effects, [len(query.names)])
                of_columns += own
                of_members[NEARBY] += nearby.sum(axis=1)
        del of_members[MEAN]
        baseline = blended(members, self.weights) - of_columns.sum(axis=1) - sum(of_members.values())
        return Effects(baseline, of_columns, of_members, weights[INPUTS] + weights[TREES])
