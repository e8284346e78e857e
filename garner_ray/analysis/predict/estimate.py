"""Predicts each road from the inputs that do not leak labels, and scores that on similar held-out roads."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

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


@dataclass(frozen=True)
class Model:
    """A blend, with the gap that it was calibrated for and the inputs that it reads."""

    gap: str
    names: list[str]
    reads_vectors: bool
    reads_classes: bool
    blend: Blend
    unit: float
    """What the blend's numbers are multiplied by, to give the labels' own unit."""

    def inputs(self, features: RoadFeatures) -> RoadFeatures:
        vectors = features.vectors if self.reads_vectors else features.vectors[:, :0]
        return replace(
            features.keeping(self.names), vectors=vectors, road_classes=features.road_classes * self.reads_classes
        )


@dataclass(frozen=True)
class Estimate:
    roads: pd.DataFrame
    """Every road's `prediction`, `gap` and `outside`, and the `INTERVAL_COLUMNS`, which are NaN where it is outside."""
    comparison: pd.DataFrame
    importance: dict[str, float]
    no_score_because: str | None
    """Why `comparison` has no rows for held-out districts."""
    leaks: list[Leak]
    shift: CovariateShift
    models: list[Model]
    """Those that read the most inputs come first."""
    model_of_road: Array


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


def _comparison(by_gap: list[tuple[str, int, GapResult]], gaps: dict[str, Gap]) -> pd.DataFrame:
    """Return a row of scores for each gap and method, averaged over sets of inputs by the roads that each serves."""
    rows = []
    for gap in (name for name, gap in gaps.items() if not gap.no_score_because):
        parts = [(count, found) for name, count, found in by_gap if name == gap]
        parts = [(count, found) for count, found in parts if count] or parts[-1:]
        counts = [count for count, _ in parts]
        weights = [max(count, 1) for count, _ in parts]
        for method in parts[-1][1].scores:
            scores = pd.DataFrame([found.scores[method] | {"margin": found.margin} for _, found in parts])
            means = dict(zip(scores, np.average(scores, axis=0, weights=weights), strict=True))
            rows.append({"gap": gap, "roads": sum(counts), "method": method, **means})
    return pd.DataFrame(rows)


def _importance(by_gap: list[tuple[str, int, GapResult]]) -> dict[str, float]:
    shares = Counter[str]()
    is_any_scored = any(count for _, count, _ in by_gap)
    for _, count, found in by_gap:
        shares.update({name: share * (count if is_any_scored else 1) for name, share in found.shares.items()})
    return {name: float(share / shares.total()) for name, share in shares.most_common() if share > 0}


def _in_unit(frame: pd.DataFrame, unit: float) -> pd.DataFrame:
    return frame.assign(**{name: frame[name] * unit for name in _IN_LABEL_UNITS if name in frame})


def as_labels(parts: list[pd.DataFrame], unit: float, classes: Sequence[str]) -> pd.DataFrame:
    """Join the blends' predictions, in the labels' own terms. A road that is `outside` has no uncertainty."""
    roads = _in_unit(pd.concat(parts).sort_index(), unit)
    roads.loc[roads["outside"], roads.columns.intersection(INTERVAL_COLUMNS)] = np.nan
    return (
        roads.assign(prediction=np.array(classes, dtype=object)[roads["prediction"].astype(int)]) if classes else roads
    )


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
            basis = Calibration(rows, gap.groups[rows], weights[rows], is_scored, coverage, (low / unit, high / unit))
            found = calibrate(scaled, cv, basis)
            by_gap.append((name, int(is_scored.sum()), found))
            parts.append(found.roads.set_axis(query).assign(gap=name, outside=is_outside))
            model_of_road[query] = len(models)
            reads = (bool(inputs.vectors.shape[1]), bool(inputs.road_classes.any()))
            models.append(Model(name, inputs.names, *reads, found.blend, float(unit)))
    roads = as_labels(parts, unit, task.classes)
    comparison = _comparison(by_gap, gaps)
    why = gaps["districts"].no_score_because
    if not is_labelled.all() and not comparison["roads"].any():
        comparison = comparison[:0]
        why = why or "no labelled road is like those that have no label"
    shift = max(shifts, key=lambda one: one.auroc)
    return Estimate(roads, _in_unit(comparison, unit), _importance(by_gap), why, leaks, shift, models, model_of_road)
