"""Tells whether a predictor's score and intervals still hold on a later map, from how far its predictions moved."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy.spatial import KDTree

from garner_ray.analysis.predict.estimate import Model
from garner_ray.analysis.predict.features import RoadFeatures
from garner_ray.analysis.predict.targets import Kind
from garner_ray.arrays import Array
from garner_ray.probes.stored import StoredArray

# A road is found again if a road that runs the same way has its midpoint this near.
_SAME_ROAD_M = 15
_SAMPLED_ROADS = 5000
# If predictions move by this share of their error, the error grows by at most as much, whatever the truth is.
_MAX_MOVE = 0.25
# A road that moves by more half-widths than this has left its interval, and can do no more harm to the coverage.
_LOST_AT = 1.5
# Most of a count's error is chance, so a count's moves are measured against the count itself.
_MAX_MOVE_OF_COUNTS = 0.15
_HARMLESS_SHARE_OF_CLASSES = 0.005
# In units of `InputScale`, which are about natural logarithms.
_MAX_INPUT_SHIFT = 0.05


def positions(roads: RoadFeatures) -> Array:
    """Return a point for each road that is near to another's only if both lie in one place and run the same way."""
    return np.column_stack([roads.places, _SAME_ROAD_M * roads.headings])


def find_again(earlier: Array, features: RoadFeatures) -> Array:
    """Return the row in a later map of each road with these `positions`, or -1 if it is gone, split or joined."""
    distance_m, rows = KDTree(positions(features)).query(earlier)
    return np.where(distance_m < _SAME_ROAD_M, rows, -1)


def _outputs(roads: pd.DataFrame, features: RoadFeatures, portable: Model, rows: Array) -> Array:
    """Return some roads' predictions, and those from their inputs alone, which no nearby label holds in place."""
    from_inputs = portable.blend.predict(portable.inputs(features.take(rows)))["prediction"] * portable.unit
    return np.column_stack([roads["prediction"].to_numpy(float)[rows], from_inputs])


@dataclass(frozen=True)
class Witnesses:
    """A sample of roads, with what the predictor said of them when it was fitted."""

    positions: StoredArray
    outputs: StoredArray
    uncertainty: StoredArray

    @classmethod
    def of(cls, roads: pd.DataFrame, features: RoadFeatures, portable: Model) -> "Witnesses":
        """`roads` has every road's `uncertainty` and `prediction`: a number, a count or the index of a class."""
        rows = np.random.default_rng(0).permutation(len(roads))[:_SAMPLED_ROADS]
        outputs = _outputs(roads, features, portable, rows)
        return cls(positions(features.take(rows)), outputs, roads["uncertainty"].to_numpy(float)[rows])

    def have_moved(
        self, roads: pd.DataFrame, features: RoadFeatures, portable: Model, kind: Kind, scores: dict[str, float]
    ) -> bool:
        """Whether the predictions on a later map lie too far from these for the `scores` and intervals to hold."""
        rows = find_again(self.positions, features)
        is_found = rows >= 0
        if not is_found.any():
            return True
        then = self.outputs[is_found]
        now = _outputs(roads, features, portable, rows[is_found])
        uncertainty = self.uncertainty[is_found]
        is_claimed = uncertainty > 0
        if kind == "classes":
            errors = [1 - scores["micro_f1"] / 100] if scores else []
            errors += [uncertainty[is_claimed].mean()] if is_claimed.any() else []
            allowed = max(_MAX_MOVE * min(errors, default=1), _HARMLESS_SHARE_OF_CLASSES)
            return bool((then != now).mean(axis=0).max() > allowed)
        moves = np.abs(now - then)
        allowed = _MAX_MOVE_OF_COUNTS * then[:, 0].mean() if kind == "counts" else _MAX_MOVE * scores.get("mae", np.inf)
        if moves.mean(axis=0).max() > allowed:
            return True
        in_half_widths = (moves[is_claimed] / uncertainty[is_claimed, None]).clip(max=_LOST_AT)
        return bool(is_claimed.any() and np.square(in_half_widths).mean(axis=0).max() > _MAX_MOVE**2)


def shifted_input(model: Model, labelled: RoadFeatures) -> str | None:
    """Return the input whose mean on the labelled roads has moved most since the model was fitted, if any has."""
    shifts = np.abs(model.blend.ensemble.scale(model.inputs(labelled).columns).mean(axis=0))
    return model.names[shifts.argmax()] if shifts.max(initial=0) > _MAX_INPUT_SHIFT else None
