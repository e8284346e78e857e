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

from garner_ray.errors import GarnerError
from garner_ray.probes import HEADLINE_METRICS, blend, poisson, uncertainty
from garner_ray.probes.calibration import BLEND
from garner_ray.probes.features import RoadFeatures
from garner_ray.probes.label_columns import EVENTS
from garner_ray.probes.labels import Labels
from garner_ray.recipes.pretrained import NETWORK_KINDS
from garner_ray.results import targets
from garner_ray.results.embedded import EmbeddedCity, with_columns
from garner_ray.results.estimate import INTERVAL_COLUMNS, Estimate, estimate
from garner_ray.results.road_features import NEARBY, gather_features, stack_cities, withhold
from garner_ray.results.targets import Kind

log = logging.getLogger(__name__)

DEFAULT_COVERAGE = 0.9
# A rate is taken over at least this length, since a road may have none.
_MIN_LENGTH_M = 0.1


@dataclass(frozen=True)
class Prediction:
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


def _from_other_city(
    source: RoadFeatures, given: pd.Series, target: RoadFeatures, kind: Kind, road_column: str
) -> Estimate:
    """Predict the `target` city from the `source` city's labels, without scores or intervals: none can be measured."""
    both = stack_cities(source.take(given.index.to_numpy(np.int64)), target)
    task = targets.task_of(both, given.reset_index(drop=True), kind)
    found = estimate(both, task, DEFAULT_COVERAGE, use_nearby=False, road_column=road_column)
    roads = found.roads[len(given) :].reset_index(drop=True).assign(gap="cities", outside=True)
    roads[roads.columns.intersection(INTERVAL_COLUMNS)] = np.nan
    leaks = [replace(leak, roads=leak.roads[len(given) :]) for leak in found.leaks]
    return replace(found, roads=roads, comparison=found.comparison[:0], importance={}, leaks=leaks)


def _with_transferred(
    source: RoadFeatures, given: pd.Series, target: RoadFeatures, local: pd.Series, kind: Kind, road_column: str
) -> RoadFeatures:
    """Return the `target` city's features, with the prediction from the `source` city's labels added to them."""
    # Where two cities overlap, the source's labels would give away the target's held-out ones.
    given = given[~np.isin(source.districts[given.index], target.districts[local.index])]
    if targets.count_streets(source, given.index.to_numpy()) < targets.MIN_LABELLED_STREETS or given.nunique() < 2:
        raise GarnerError(
            "The two cities' labels lie in the same districts, so the first city's add nothing. "
            "Predict the second city from its own labels, without --for-city."
        )
    predicted = _from_other_city(source, given, target, kind, road_column).roads["prediction"]
    if kind == "counts":  # A Poisson regression is linear in the log of the rate.
        return replace(target, transferred=np.log(predicted / poisson.exposure(target)).to_numpy(np.float32)[:, None])
    columns = pd.get_dummies(predicted) if kind == "classes" else (predicted.to_frame() - given.mean()) / given.std()
    return replace(target, transferred=columns.to_numpy(np.float32))


def _leak_warnings(city: EmbeddedCity, found: Estimate) -> Iterator[str]:
    train = f"garner train {city.store.options()}{' --recipe pretrained' * (city.inputs is None)}"
    for leak in found.leaks:
        roads = "Every road is" if leak.roads.all() else "The roads that lack it are"
        yield (
            f"The input {leak.name} {leak.reason}. {roads} predicted without it, and without the embedding, which "
            f"was made from it. To use the embedding too, run: {train} --without {leak.name}"
        )


def _reach_warnings(found: Estimate) -> Iterator[str]:
    auroc, top_column = found.shift.auroc, found.shift.top_column
    if auroc >= uncertainty.UNLIKE_AUROC:
        yield f"The labelled roads are unlike the rest (AUROC {auroc:.2f}), most of all in {top_column}."
    if outside := found.roads["outside"].sum():
        yield (
            f"{outside:,} roads are marked `outside`, and have no uncertainty: they are unlike the labelled roads, "
            "or too far from enough of them. Label some of them."
        )


def _scores(comparison: pd.DataFrame, kind: Kind) -> dict[str, float]:
    far = comparison[comparison["gap"] == "districts"].set_index("method").drop(columns=["gap", "roads", "margin"])
    if far.empty:
        return {}
    metric = HEADLINE_METRICS[kind]
    return {**far.loc[BLEND].to_dict(), f"baseline_{metric}": far[metric].to_dict()[blend.MEAN]}


def _vector_space(city: EmbeddedCity) -> str:
    """Return an id that cities with comparable vectors share. Photos and layers are fitted to each city alone."""
    card = city.trained.card
    reads_map_alone = set(card.get("kinds", ())) <= {*NETWORK_KINDS, "position"}
    return str(card["network"] if "network" in card and reads_map_alone else city.trained.model[0].path)


def _check_same_model(city: EmbeddedCity, other: EmbeddedCity) -> None:
    if _vector_space(other) != _vector_space(city):
        raise GarnerError(
            f"{other.store.name} and {city.store.name} have different models, so their vectors cannot be compared. "
            f"Run: garner train {other.store.options()} --model {city.store.name}"
        )


@dataclass
class CityFeatures:
    """A city and its roads' features, which are gathered once for all of its predictions."""

    city: EmbeddedCity

    @cached_property
    def features(self) -> RoadFeatures:
        return gather_features(self.city)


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
    other: CityFeatures | None = None,
    other_labels: tuple[Labels, str] | None = None,
) -> Prediction:
    """Predict every road of `own`, or of `other`, which may have labels too. `source` names `labels` in messages."""
    warnings, kind = list[str](), targets.kind_of(labels, unknown) if kind == "auto" else kind
    road_column = labels.column if labels.is_road_column else ""
    if per_km and kind != "counts":
        raise GarnerError(
            f"--per-km is for counts of events, and {source} gives {kind}. Add --kind counts, or omit it."
        )
    if unknown and labels.column == EVENTS:
        raise GarnerError(f"--unknown is for a column of values, and {source} is read as events. Leave it out.")
    if other_labels and kind != "counts" and other_labels[0].column == EVENTS:
        raise GarnerError(f"{other_labels[1]} holds events, and {source} holds {kind}. Give labels of one kind.")
    if other_labels and labels.column == EVENTS != other_labels[0].column:
        raise GarnerError(f"{source} holds events, and {other_labels[1]} holds values. Give labels of one kind.")
    if coverage != DEFAULT_COVERAGE and (kind == "classes" or (other and not other_labels)):
        raise GarnerError("--coverage is for intervals, which take numbers as labels in the predicted city.")

    def values(of: CityFeatures, labels: Labels, source: str) -> pd.Series:
        if labels.unmatched:
            name = of.city.store.name
            warnings.append(f"{labels.unmatched:,} rows of {source} name no road of {name}, and are left out.")
        return targets.checked_values(of.features, of.city.lines, labels, source, kind, unknown)

    if other:
        _check_same_model(own.city, other.city)
    given, cities = values(own, labels, source), [own, other] if other else [own]
    first, *rest = withhold([one.features for one in cities], without)
    features, city = rest[0] if rest else first, cities[-1].city
    with threadpool_limits(1):  # NumPy's threads spin while they wait. The folds run in parallel instead.
        if other and not other_labels:
            why = f"no road of {city.store.name} has a label to measure on. Give some with --for-city-labels"
            found = replace(_from_other_city(first, given, features, kind, road_column), no_score_because=why)
            shown = given[:0]
            warnings += [*_leak_warnings(own.city, found), f"There is no score and no uncertainty: {why}."]
        else:
            if other and other_labels:
                local = values(other, *other_labels)
                features, given = _with_transferred(first, given, features, local, kind, road_column), local
            task, shown = targets.task_of(features, given, kind), given
            found = estimate(features, task, coverage, use_nearby=NEARBY not in without, road_column=road_column)
            warnings += [*_leak_warnings(city, found), *_reach_warnings(found)]

    roads = found.roads.copy()
    roads.insert(roads.shape[1] - 2, "label", shown)
    if per_km:
        counted = ["prediction", *INTERVAL_COLUMNS, "label"]
        roads[counted] = roads[counted].div(features.lengths_m.clip(_MIN_LENGTH_M) / 1000, axis=0)
    for warning in warnings:
        log.warning(warning)
    roads, scores = with_columns(city.roads, roads), _scores(found.comparison, kind)
    return Prediction(roads, scores, kind, found.comparison, found.importance, warnings, found.no_score_because)
