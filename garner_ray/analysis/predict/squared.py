"""The ensemble's loss for numbers and classes: the squared error, with no link and no exposure."""

import numpy as np
from scipy.optimize import nnls

from garner_ray.analysis.predict.features import Neighbourhoods, RoadFeatures
from garner_ray.analysis.predict.loss import Examples, KnownLabels, Loss
from garner_ray.analysis.predict.members import CORRECTED, MEAN, NEARBY, PRIOR_MEMBERS, ByMember, Members
from garner_ray.arrays import Array
from garner_ray.probes.ridge import Probe, fit_probe
from garner_ray.probes.stored import StoredTrees
from garner_ray.probes.trees import boost

# The prior that the ridge and the trees weigh equally is as strong as this many labels.
_PRIOR_LABELS = 10


def _best_informed(members: Members) -> Array:
    """Return the last ridge's values, or the mean's if there is no ridge. Other members must not be among them."""
    return list(members.values())[-1]


class SquaredLoss(Loss):
    """Least squares. A class is an output that is 1 on its roads and 0 on the others."""

    trees_read_nearby = True

    def exposure(self, roads: RoadFeatures) -> Array:
        return np.ones((len(roads), 1))

    def mean_rate(self, train: Examples) -> Array:
        return np.asarray(train.targets.mean(axis=0))

    def best_penalty(self, features: Array, train: Examples) -> float:
        return fit_probe(features, train.targets, train.groups).penalty

    def fit_ridge(self, features: Array, train: Examples, penalty: float) -> Probe:
        return fit_probe(features, train.targets, train.groups, penalty)

    def fit_trees(self, columns: Array, train: Examples, output: int, min_share: float = 0) -> StoredTrees:
        return boost(columns, train.targets[:, output], min_share=min_share)

    def tree_rates(self, predicted: dict[int, Array], rates: Members) -> Array:
        found = _best_informed(rates).copy()
        for output, values in predicted.items():
            found[:, output] = values
        return found

    def record_fit(self, targets: Array, predicted: Array) -> Array:
        """Return the residuals."""
        return np.asarray(targets - predicted)

    def with_nearby(self, rates: Members, near: Neighbourhoods, known: KnownLabels) -> Members:
        """Add the mean residual nearby to each ridge. `NEARBY` is the mean label on the way, or else close by."""
        found = dict(rates)
        for name in rates:
            if name != MEAN:
                for number, neighbours in enumerate(near):
                    found[f"{name}{CORRECTED}{number}"] = rates[name] + neighbours.mean(known.fits[name])
        has_label_on_way = np.isfinite(near.way.distance_m)[:, None]
        found[NEARBY] = np.where(has_label_on_way, near.way.mean(known.targets), near.close.mean(known.targets))
        return found

    def error_features(self, members: Members, near: Neighbourhoods | None, known: KnownLabels | None) -> Array:
        """Return the distance to a label, the size of the residuals nearby, and how much the members disagree."""
        features = []
        if near and known:
            errors = np.abs(_best_informed(known.fits)).sum(axis=1)
            features = [np.log1p(near.close.distance_m), near.area.mean(errors), near.close.mean(errors)]
        disagreement = np.std([values for name, values in members.items() if name != MEAN], axis=0).sum(axis=1)
        return np.column_stack([*features, disagreement])

    def effects(self, terms: Array, predicted: Array) -> Array:
        return terms

    def blend_weights(self, members: Members, targets: Array) -> ByMember:
        # The weights add up to 1, so the blend's error is the weighted sum of the members' errors.
        errors = np.column_stack([(values - targets).ravel() for values in members.values()])
        best_rmse = np.sqrt((errors**2).mean(axis=0).min() * targets.shape[1])
        errors /= max(best_rmse, 1e-9 * np.abs(errors).max(), 1e-30)
        has_prior = np.array([name in PRIOR_MEMBERS for name in members], dtype=float)
        prior_weights = has_prior / max(has_prior.sum(), 1)
        prior = np.sqrt(_PRIOR_LABELS) * (np.eye(len(members)) - prior_weights[:, None])
        # Scaling a solution scales every error alike, so a last row that asks for a sum of 1 only sets that scale.
        emphasis = np.sqrt(len(errors))
        rows = np.vstack([errors, prior, np.full(len(members), emphasis)])
        weights, _ = nnls(rows, np.append(np.zeros(len(rows) - 1), emphasis))
        return dict(zip(members, weights / weights.sum(), strict=True))
