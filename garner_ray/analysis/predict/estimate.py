"""Predicts each road from the inputs that do not leak labels, and scores that on similar held-out roads."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import pandas as pd

from garner_ray.analysis.predict import blend, poisson
from garner_ray.analysis.predict.calibration import Calibration, GapResult, calibrate, label_range
from garner_ray.analysis.predict.features import RoadFeatures
from garner_ray.analysis.predict.fitted import Blend
from garner_ray.analysis.predict.gaps import Gap, find_gaps, labelled_districts
from garner_ray.analysis.predict.leaks import Leak, find_leaks
from garner_ray.analysis.predict.loss import Examples
from garner_ray.analysis.predict.road_features import drop_columns
from garner_ray.analysis.predict.squared import SquaredLoss
from garner_ray.analysis.predict.uncertainty import CovariateShift, measure_shift, of_unlabelled_class
from garner_ray.arrays import Array
from garner_ray.probes.scoring import LabelTask

INTERVAL_COLUMNS = ["uncertainty", "lower", "upper"]
_IN_LABEL_UNITS = ["prediction", *INTERVAL_COLUMNS, "mae", "rmse", "margin"]
# These inputs say where a road is, not what it is like. The gaps handle location, so covariate shift ignores them.
_PLACE_KINDS = ("surroundings", "position", "photos")


@dataclass(frozen=True, kw_only=True)
class Model:
    """A blend, with the gap that it was calibrated for and the inputs that it reads."""

    gap: str
    names: list[str]
    reads_vectors: bool
    reads_classes: bool
    """Whether nearby labels are grouped by road class. They are not if that class is withheld."""
    blend: Blend
    unit: float
    """What the blend's numbers are multiplied by, to give the labels' own unit."""

    def inputs(self, features: RoadFeatures) -> RoadFeatures:
        """Return the features without those that this model does not read."""
        vectors = features.vectors if self.reads_vectors else features.vectors[:, :0]
        road_classes = features.road_classes if self.reads_classes else np.zeros_like(features.road_classes)
        return replace(features.keeping(self.names), vectors=vectors, road_classes=road_classes)


@dataclass(frozen=True, kw_only=True)
class Estimate:
    """Every road's prediction, with its scores, the checks on its inputs, and the models that made it."""

    roads: pd.DataFrame
    """Every road's `prediction`, `gap` and `outside`, and the `INTERVAL_COLUMNS`, which are NaN where it is outside."""
    comparison: pd.DataFrame
    importance: dict[str, float]
    no_score_because: str | None
    """Why `comparison` has no rows for held-out districts."""
    leaks: list[Leak]
    shift: CovariateShift
    models: list[Model]
    """A model for each gap and set of inputs. Those that read the most inputs come first."""
    model_of_road: Array
    """For each road, the index in `models` of the one that predicted it."""


class _ScoredGap(NamedTuple):
    """The result for one gap and one set of inputs, with the number of roads that its scores apply to."""

    gap: str
    roads: int
    result: GapResult


def _input_sets(features: RoadFeatures, leaks: list[Leak], is_labelled: Array) -> Iterator[tuple[RoadFeatures, Array]]:
    """Yield each set of leak-free inputs and the roads that it serves: those that lack no input, then the rest."""
    features = drop_columns(features, [column for leak in leaks if leak.roads.all() for column in leak.columns])
    partial = [leak for leak in leaks if not leak.roads.all()]
    lacks = np.any([np.zeros_like(is_labelled), *(leak.roads for leak in partial)], axis=0)
    if partial and (lacks | is_labelled).all():
        lacks[:] = True
    if not lacks.all():
        yield features, ~lacks
    if partial:
        yield drop_columns(features, [column for leak in partial for column in leak.columns]), lacks


def covariate_shift(features: RoadFeatures, is_labelled: Array, is_served: Array) -> tuple[CovariateShift, Array]:
    """Return how the served roads differ from the labelled ones, and a mask of those that are out of distribution."""
    rows = np.flatnonzero(is_labelled | is_served)
    names = [name for name in features.names if name.partition(".")[0] not in _PLACE_KINDS]
    roads = features.keeping(names).take(rows)
    is_outside = np.zeros(len(features), dtype=bool)
    shift = measure_shift(roads, is_labelled[rows])
    is_outside[rows] = shift.is_outside(is_labelled[rows]) | of_unlabelled_class(roads, is_labelled[rows])
    rarity = np.ones(len(features))
    rarity[rows] = shift.rarity
    return replace(shift, rarity=rarity), is_outside & ~is_labelled


def _test_rows(name: str, folds: Array, ways: Array) -> Array:
    """Return the labelled rows that test a gap. A segment tests its gap only if another fold has part of its way."""
    if name == "segments":
        return np.flatnonzero(pd.Series(folds).groupby(ways).transform("nunique") > 1)
    return np.arange(len(folds))


def _comparison(by_gap: list[_ScoredGap], gaps: dict[str, Gap]) -> pd.DataFrame:
    """Return a row of scores for each gap and method, averaged over sets of inputs by the roads that each serves."""
    rows = []
    for name, gap in gaps.items():
        if gap.no_score_because:
            continue
        parts = [part for part in by_gap if part.gap == name]
        parts = [part for part in parts if part.roads] or parts[-1:]
        roads = sum(part.roads for part in parts)
        weights = [max(part.roads, 1) for part in parts]
        for method in parts[-1].result.scores:
            scores = pd.DataFrame([part.result.scores[method] | {"margin": part.result.margin} for part in parts])
            means = dict(zip(scores, np.average(scores, axis=0, weights=weights), strict=True))
            rows.append({"gap": name, "roads": roads, "method": method, **means})
    return pd.DataFrame(rows)


def _importance(by_gap: list[_ScoredGap]) -> dict[str, float]:
    """Return each kind of input's share in the prediction, averaged over the gaps by their roads, largest first."""
    shares = Counter[str]()
    is_any_scored = any(part.roads for part in by_gap)
    for part in by_gap:
        weight = part.roads if is_any_scored else 1
        shares.update({name: share * weight for name, share in part.result.shares.items()})
    return {name: float(share / shares.total()) for name, share in shares.most_common() if share > 0}


def _in_unit(frame: pd.DataFrame, unit: float) -> pd.DataFrame:
    return frame.assign(**{name: frame[name] * unit for name in _IN_LABEL_UNITS if name in frame})


def as_labels(parts: list[pd.DataFrame], unit: float, classes: Sequence[str]) -> pd.DataFrame:
    """Join the blends' predictions, in the labels' own terms. A road that is `outside` has no uncertainty."""
    roads = _in_unit(pd.concat(parts).sort_index(), unit)
    roads.loc[roads["outside"], roads.columns.intersection(INTERVAL_COLUMNS)] = np.nan
    if classes:
        roads["prediction"] = np.array(classes, dtype=object)[roads["prediction"].astype(int)]
    return roads


def estimate(
    features: RoadFeatures, task: LabelTask, coverage: float, *, use_nearby: bool, road_column: str = ""
) -> Estimate:
    """Predict every road, with one cross-validation for each gap and each set of leak-free inputs.

    `road_column` is the plain name of the roads' own column that the labels were taken from, if they were.
    """
    are_counts = isinstance(task, poisson.CountTask)
    loss = poisson.PoissonLoss() if are_counts else SquaredLoss()
    gaps = find_gaps(features, task.rows, task.units, use_nearby=use_nearby)
    is_labelled = np.isin(np.arange(len(features)), task.rows)
    low, high = (0, np.inf) if are_counts else label_range(task.labels, features.segments[task.rows])
    # The models' tolerances assume values near 1. Dividing by a power of two loses no precision.
    unit = 1 if task.classes or are_counts else 2.0 ** np.round(np.log2(task.labels.std()))
    scaled = task if task.classes else replace(task, labels=task.labels / unit)
    leaks = list(find_leaks(features, scaled, gaps, road_column))

    by_gap = []
    parts = []
    shifts = []
    districts = features.districts.copy()
    districts[task.rows] = labelled_districts(features, task.rows)
    input_sets = list(_input_sets(features, leaks, is_labelled))
    models = list[Model]()
    model_of_road = np.zeros(len(features), dtype=np.int64)
    for inputs, is_served in input_sets:
        shift, is_unlike = covariate_shift(replace(inputs, districts=districts), is_labelled, is_served)
        shifts.append(shift)
        labelled = inputs.take(task.rows)
        weights = shift.weights[task.rows]
        for name, gap in gaps.items():
            query = np.flatnonzero(gap.is_query & is_served)
            # A gap that no road lies across is still scored, but only once, and with the fewest inputs.
            if not len(query) and (gap.no_score_because or inputs is not input_sets[-1][0]):
                continue
            is_outside = (is_unlike | gap.is_remote)[query]
            is_scored = ~is_outside & ~is_labelled[query]
            train = Examples(labelled, scaled.targets, gap.groups)
            cv = blend.cross_validate(loss, train, inputs.take(query), use_nearby=use_nearby)
            rows = _test_rows(name, cv.folds, labelled.ways)
            calibration = Calibration(
                rows=rows,
                groups=gap.groups[rows],
                weights=weights[rows],
                is_scored=is_scored,
                coverage=coverage,
                label_range=(low / unit, high / unit),
            )
            result = calibrate(scaled, cv, calibration)
            by_gap.append(_ScoredGap(name, int(is_scored.sum()), result))
            parts.append(result.roads.set_axis(query).assign(gap=name, outside=is_outside))
            model = Model(
                gap=name,
                names=inputs.names,
                reads_vectors=bool(inputs.vectors.shape[1]),
                reads_classes=bool(inputs.road_classes.any()),
                blend=result.blend,
                unit=float(unit),
            )
            model_of_road[query] = len(models)
            models.append(model)

    roads = as_labels(parts, unit, task.classes)
    comparison = _comparison(by_gap, gaps)
    why = gaps["districts"].no_score_because
    if not is_labelled.all() and not comparison["roads"].any():
        comparison = comparison[:0]
        why = why or "no labelled road is like those that have no label"
    return Estimate(
        roads=roads,
        comparison=_in_unit(comparison, unit),
        importance=_importance(by_gap),
        no_score_because=why,
        leaks=leaks,
        shift=max(shifts, key=lambda shift: shift.auroc),
        models=models,
        model_of_road=model_of_road,
    )
