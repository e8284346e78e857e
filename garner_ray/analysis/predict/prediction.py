"""Predicts every road of a city, or of a second city, with its uncertainty, from labels on a few roads."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Literal

import geopandas as gpd
import numpy as np
import pandas as pd
from threadpoolctl import threadpool_limits

from garner_ray.analysis.comparability import compare
from garner_ray.analysis.embedded import EmbeddedCity, with_columns
from garner_ray.analysis.predict import poisson, targets, uncertainty
from garner_ray.analysis.predict.calibration import BLEND
from garner_ray.analysis.predict.estimate import INTERVAL_COLUMNS, Estimate, Model, estimate
from garner_ray.analysis.predict.features import RoadFeatures
from garner_ray.analysis.predict.members import MEAN
from garner_ray.analysis.predict.road_features import (
    NEARBY,
    Axes,
    gather_features,
    stack_cities,
    withhold,
    without_unshared,
)
from garner_ray.analysis.traits import Traits, named_inputs
from garner_ray.arrays import Array
from garner_ray.errors import GarnerError
from garner_ray.labels.assignment import Labels
from garner_ray.labels.kinds import Kind, kind_of
from garner_ray.labels.units import label_units
from garner_ray.labels.value_column import EVENTS
from garner_ray.probes.metrics import HEADLINE_METRICS, METRIC_NAMES, score_text
from garner_ray.probes.scoring import LabelTask
from garner_ray.recipes import default_recipe

log = logging.getLogger(__name__)

DEFAULT_COVERAGE = 0.9
# A rate is taken over at least this length, since a road may have none.
_MIN_LENGTH_M = 0.1


@dataclass(frozen=True, kw_only=True)
class Fit:
    """The models behind a prediction, from which it is explained and saved."""

    of: "CityFeatures"
    """The predicted city."""
    features: RoadFeatures
    """The predicted roads' features, without those that are withheld."""
    models: list[Model]
    model_of_road: Array
    classes: tuple[str, ...]
    per_km: bool
    given: pd.Series
    """The labels on the predicted city, by row."""
    name: str
    """The labels' column."""
    task: LabelTask | None = None
    """The training labels. None if labels of another city took part, or the models come from a file."""


@dataclass(frozen=True)
class Predicted:
    """Every road's prediction, with its scores, its baselines and the warnings about it."""

    roads: gpd.GeoDataFrame
    """Every road with its `prediction`, its `uncertainty` and the `label` that it was given, if any."""
    scores: dict[str, float]
    """The scores to expect in districts without labels. Empty if they could not be measured."""
    kind: Kind
    comparison: pd.DataFrame = field(default_factory=pd.DataFrame)
    """The scores of this prediction and of the baselines, for each `gap` and `method`."""
    importance: dict[str, float] = field(default_factory=dict)
    """Each group of inputs' share in the prediction. Empty unless the prediction clearly beats the mean."""
    warnings: list[str] = field(default_factory=list)
    no_score_because: str | None = None
    """Why `scores` is empty."""
    fit: Fit = field(kw_only=True, repr=False)


def score_line(predicted: Predicted) -> str:
    """Return a sentence with the scores on held-out districts and the baseline's, or with why there are none."""
    scores = predicted.scores
    if not scores:
        return f"There is no score on held-out districts: {predicted.no_score_because}."
    found = ", ".join(f"{words} {score_text(scores[name])}" for name, words in METRIC_NAMES.items() if name in scores)
    guess = {"classes": "commonest class", "numbers": "mean", "counts": "mean rate"}[predicted.kind]
    metric = HEADLINE_METRICS[predicted.kind]
    baseline = f"{METRIC_NAMES[metric]} {score_text(scores[f'baseline_{metric}'])}"
    return f"On held-out districts: {found}. The {guess} alone has {baseline}."


def _from_other_city(
    source: RoadFeatures, given: pd.Series, target: RoadFeatures, kind: Kind, road_column: str, unshared: list[str]
) -> Estimate:
    """Predict the `target` city from the `source` city's labels, without scores or intervals: none can be measured."""
    both = without_unshared(stack_cities(source.take(given.index.to_numpy(np.int64)), target), unshared)
    task = targets.task_of(both, given.reset_index(drop=True), kind)
    found = estimate(both, task, DEFAULT_COVERAGE, use_nearby=False, road_column=road_column)
    roads = found.roads[len(given) :].reset_index(drop=True).assign(gap="cities", outside=True)
    roads[roads.columns.intersection(INTERVAL_COLUMNS)] = np.nan
    leaks = [replace(leak, roads=leak.roads[len(given) :]) for leak in found.leaks]
    return replace(
        found,
        roads=roads,
        comparison=found.comparison[:0],
        importance={},
        leaks=leaks,
        model_of_road=found.model_of_road[len(given) :],
    )


def _with_transferred(
    source: RoadFeatures,
    given: pd.Series,
    target: RoadFeatures,
    local: pd.Series,
    *,
    kind: Kind,
    road_column: str,
    unshared: list[str],
) -> RoadFeatures:
    """Return the `target` city's features, with the prediction from the `source` city's labels added to them."""
    # Where two cities overlap, the source's labels would give away the target's held-out ones.
    given = given[~np.isin(source.districts[given.index], target.districts[local.index])]
    if targets.count_streets(source, given.index.to_numpy()) < targets.MIN_LABELLED_STREETS or given.nunique() < 2:
        raise GarnerError(
            "The two cities' labels lie in the same districts, so the first city's add nothing. "
            "Predict the second city from its own labels, without --for-city."
        )
    predicted = _from_other_city(source, given, target, kind, road_column, unshared).roads["prediction"]
    if kind == "counts":  # A Poisson regression is linear in the log of the rate.
        return replace(target, transferred=np.log(predicted / poisson.exposure(target)).to_numpy(np.float32)[:, None])
    columns = pd.get_dummies(predicted) if kind == "classes" else (predicted.to_frame() - given.mean()) / given.std()
    return replace(target, transferred=columns.to_numpy(np.float32))


def _unshared_inputs(source: EmbeddedCity, target: EmbeddedCity, warnings: list[str]) -> list[str]:
    """Return the inputs that labels cannot be carried over by, and add a warning if there are any."""
    comparison = compare(target.vector_space, source.vector_space)
    comparison.require_same_kind_of_city(target.store)
    if comparison.differences:
        warnings.append(
            f"The inputs of {target.store.name} and {source.store.name} differ: {comparison.differences_text}. The "
            "labels are carried over by the inputs that they share, and without the embedding."
        )
    return comparison.unshared


def _leak_warnings(city: EmbeddedCity, found: Estimate) -> Iterator[str]:
    train = f"garner train {city.store.options()}"
    if city.inputs is None:  # The city's recipe cannot withhold an input.
        train += f" --recipe {default_recipe(has_photos=city.has_photos).name}"
    for leak in found.leaks:
        roads = "Every road is" if leak.roads.all() else "The roads that lack it are"
        yield (
            f"The input {leak.name} {leak.reason}. {roads} predicted without it, and without the embedding, which "
            f"was made from it. To use the embedding too, run: {train} --without {leak.name}"
        )


def _shift_warnings(found: Estimate) -> Iterator[str]:
    """Yield warnings of covariate shift, and of roads that are out of distribution."""
    auroc = found.shift.auroc
    top_column = found.shift.top_column
    if auroc >= uncertainty.WARNING_AUROC:
        yield f"The labelled roads are unlike the rest (AUROC {auroc:.2f}), most of all in {top_column}."
    outside = found.roads["outside"].sum()
    if outside:
        yield (
            f"{outside:,} roads are marked `outside`, and have no uncertainty: they are unlike the labelled roads, "
            "or too far from enough of them. Label some of them."
        )


def _scores(comparison: pd.DataFrame, kind: Kind) -> dict[str, float]:
    """Return the blend's scores on held-out districts, with the mean's headline score as the baseline."""
    far = comparison[comparison["gap"] == "districts"].set_index("method").drop(columns=["gap", "roads", "margin"])
    if far.empty:
        return {}
    metric = HEADLINE_METRICS[kind]
    return {**far.loc[BLEND].to_dict(), f"baseline_{metric}": far[metric].to_dict()[MEAN]}


@dataclass
class CityFeatures:
    """A city and its roads' features, which are gathered once for all of its predictions."""

    city: EmbeddedCity

    @cached_property
    def axes(self) -> Axes:
        """The city's own axes of position and of photos."""
        return Axes.of(self.city)

    @cached_property
    def features(self) -> RoadFeatures:
        """Every road's features, on the city's own axes."""
        return gather_features(self.city, self.axes)

    @cached_property
    def traits(self) -> Traits:
        """Every road's named inputs, as standard scores."""
        return Traits(named_inputs(self.city))


def lengths_km(features: RoadFeatures) -> Array:
    """Return the lengths by which counts are divided to give rates."""
    return np.asarray(features.lengths_m.clip(_MIN_LENGTH_M) / 1000)


def prediction_table(roads: pd.DataFrame, fit: Fit) -> gpd.GeoDataFrame:
    """Return the predictions with the labels and the roads' own columns, and as rates if those are asked for."""
    roads = roads.copy()
    roads.insert(roads.shape[1] - 2, "label", fit.given)
    if fit.per_km:
        counted = ["prediction", *INTERVAL_COLUMNS, "label"]
        roads[counted] = roads[counted].div(lengths_km(fit.features), axis=0)
    return with_columns(fit.of.city.roads, roads)


def predict(
    own: CityFeatures,
    labels: Labels,
    source: str,
    kind: Literal["auto"] | Kind,
    coverage: float,
    *,
    without: Sequence[str] = (),
    unknown: Sequence[str] = (),
    per_km: bool = False,
    title: str | None = None,
    other: CityFeatures | None = None,
    other_labels: tuple[Labels, str] | None = None,
) -> Predicted:
    """Predict every road of `own`, or of `other`, which may have labels too.

    `source` names `labels` in messages, and `title` their column on a map.
    """
    warnings = list[str]()
    kind = kind_of(labels, unknown) if kind == "auto" else kind
    road_column = labels.column if labels.is_road_column else ""
    if per_km and kind != "counts":
        raise GarnerError(
            f"--per-km is for counts of events, and {source} gives {kind}. Add --kind counts, or omit it."
        )
    if unknown and labels.column == EVENTS:
        raise GarnerError(f"--unknown is for a column of values, and {source} is read as events. Leave it out.")
    if other_labels and kind != "counts" and other_labels[0].column == EVENTS:
        raise GarnerError(f"{other_labels[1]} holds events, and {source} holds {kind}. Give labels of one kind.")
    if other_labels and labels.column == EVENTS and other_labels[0].column != EVENTS:
        raise GarnerError(f"{source} holds events, and {other_labels[1]} holds values. Give labels of one kind.")
    if coverage != DEFAULT_COVERAGE and (kind == "classes" or (other and not other_labels)):
        raise GarnerError("--coverage is for intervals, which take numbers as labels in the predicted city.")

    def values(of: CityFeatures, labels: Labels, source: str) -> pd.Series:
        if labels.unmatched:
            name = of.city.store.name
            warnings.append(f"{labels.unmatched:,} rows of {source} name no road of {name}, and are left out.")
        return targets.checked_values(of.features, of.city.lines, labels, source, kind, unknown)

    unshared = _unshared_inputs(own.city, other.city, warnings) if other else []
    given = values(own, labels, source)
    cities = [own, other] if other else [own]
    withheld = withhold([one.features for one in cities], without)
    own_features = withheld[0]
    features = withheld[-1]
    city = cities[-1].city
    with threadpool_limits(1):  # NumPy's threads spin while they wait. The folds run in parallel instead.
        if other and not other_labels:
            why = f"no road of {city.store.name} has a label to measure on. Give some with --for-city-labels"
            found = _from_other_city(own_features, given, features, kind, road_column, unshared)
            found = replace(found, no_score_because=why)
            task = targets.task_of(own_features, given, kind)
            shown = given[:0]
            warnings += [*_leak_warnings(own.city, found), f"There is no score and no uncertainty: {why}."]
        else:
            if other and other_labels:
                local = values(other, *other_labels)
                features = _with_transferred(
                    own_features, given, features, local, kind=kind, road_column=road_column, unshared=unshared
                )
                given = local
                labels = other_labels[0]
            names = pd.factorize(city.roads["name"])[0]
            units = label_units(city.lines, features.segments, features.ways, names, given, labels.entries)
            task = targets.task_of(features, given, kind, units)
            shown = given
            found = estimate(features, task, coverage, use_nearby=NEARBY not in without, road_column=road_column)
            warnings += [*_leak_warnings(city, found), *_shift_warnings(found)]

    for warning in warnings:
        log.warning(warning)
    fit = Fit(
        of=cities[-1],
        features=features,
        models=found.models,
        model_of_road=found.model_of_road,
        classes=task.classes,
        per_km=per_km,
        given=shown,
        name=title or labels.column,
        task=None if other else task,
    )
    return Predicted(
        roads=prediction_table(found.roads, fit),
        scores=_scores(found.comparison, kind),
        kind=kind,
        comparison=found.comparison,
        importance=found.importance,
        warnings=warnings,
        no_score_because=found.no_score_because,
        fit=fit,
    )
