"""Tells whether a predictor's score and intervals still hold on a later map, from how far its predictions moved."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy.spatial import KDTree

from garner_ray.analysis.predict.estimate import Model
from garner_ray.analysis.predict.features import RoadFeatures
from garner_ray.arrays import Array
from garner_ray.labels.kinds import Kind
from garner_ray.probes.stored import StoredArray

# A road matches one of a later map that runs the same way, and has its midpoint this near.
_SAME_ROAD_M = 15
_SAMPLED_ROADS = 5000
# If predictions move by this share of their error, the error grows by at most as much, whatever the truth is.
_MAX_MOVE = 0.25
# A road that moves by more half-widths than this has left its interval, and can do no more harm to the coverage.
_MAX_HALF_WIDTHS = 1.5
# Most of a count's error is chance, so a count's moves are measured against the count itself.
_MAX_MOVE_OF_COUNTS = 0.15
# This share of the roads may always change their class, however accurate the predictor is.
_MIN_ALLOWED_CHANGES = 0.005
# An input has shifted if its mean moves by this much. `InputScale`'s units are about natural logarithms.
_MAX_INPUT_SHIFT = 0.05


def positions(roads: RoadFeatures) -> Array:
    """Return a point for each road that is near to another's only if both lie in one place and run the same way."""
    return np.column_stack([roads.places, _SAME_ROAD_M * roads.headings])


def match_roads(earlier: Array, features: RoadFeatures) -> Array:
    """Return the row in a later map of each road with these `positions`, or -1 if it is gone, split or joined."""
    distance_m, rows = KDTree(positions(features)).query(earlier)
    return np.where(distance_m < _SAME_ROAD_M, rows, -1)


def _outputs(roads: pd.DataFrame, features: RoadFeatures, portable: Model, rows: Array) -> Array:
    """Return some roads' predictions, and those from their inputs alone, which no nearby label holds in place."""
    from_inputs = portable.blend.predict(portable.inputs(features.take(rows)))["prediction"] * portable.unit
    return np.column_stack([roads["prediction"].to_numpy(float)[rows], from_inputs])


@dataclass(frozen=True)
class ReferenceSample:
    """A reference for detecting drift: some roads, and the predictions for them when the predictor was fitted."""

    positions: StoredArray
    outputs: StoredArray
    uncertainty: StoredArray

    @classmethod
    def of(cls, roads: pd.DataFrame, features: RoadFeatures, portable: Model) -> "ReferenceSample":
        """Sample from `roads`, which has each road's `uncertainty` and `prediction`. A class is given by its index."""
        rows = np.random.default_rng(0).permutation(len(roads))[:_SAMPLED_ROADS]
        outputs = _outputs(roads, features, portable, rows)
        return cls(positions(features.take(rows)), outputs, roads["uncertainty"].to_numpy(float)[rows])

    def has_drifted(
        self, roads: pd.DataFrame, features: RoadFeatures, portable: Model, kind: Kind, scores: dict[str, float]
    ) -> bool:
        """Whether the predictions on a later map lie too far from these for the `scores` and intervals to hold."""
        rows = match_roads(self.positions, features)
        is_found = rows >= 0
        if not is_found.any():
            return True
        before = self.outputs[is_found]
        after = _outputs(roads, features, portable, rows[is_found])
        uncertainty = self.uncertainty[is_found]
        has_uncertainty = uncertainty > 0
        if kind == "classes":
            error_rates = []
            if scores:
                error_rates.append(1 - scores["micro_f1"] / 100)
            if has_uncertainty.any():
                error_rates.append(uncertainty[has_uncertainty].mean())
            allowed = max(_MAX_MOVE * min(error_rates, default=1), _MIN_ALLOWED_CHANGES)
            return bool((before != after).mean(axis=0).max() > allowed)

        moves = np.abs(after - before)
        if kind == "counts":
            allowed = _MAX_MOVE_OF_COUNTS * before[:, 0].mean()
        else:
            allowed = _MAX_MOVE * scores.get("mae", np.inf)
        if moves.mean(axis=0).max() > allowed:
            return True
        if not has_uncertainty.any():
            return False
        in_half_widths = (moves[has_uncertainty] / uncertainty[has_uncertainty, None]).clip(max=_MAX_HALF_WIDTHS)
        return bool(np.square(in_half_widths).mean(axis=0).max() > _MAX_MOVE**2)


def shifted_input(model: Model, labelled: RoadFeatures) -> str | None:
    """Return the input whose mean on the labelled roads has moved most since the model was fitted, if any has."""
    shifts = np.abs(model.blend.ensemble.scale(model.inputs(labelled).columns).mean(axis=0))
    return model.names[shifts.argmax()] if shifts.max(initial=0) > _MAX_INPUT_SHIFT else None
