"""From labels on a few roads to a prediction, with its uncertainty, for every road of the same city or another."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

import geopandas as gpd
import numpy as np
import pandas as pd
from threadpoolctl import threadpool_limits

from garner_ray.errors import GarnerError
from garner_ray.probes import blend, uncertainty
from garner_ray.probes.answers import BLEND
from garner_ray.probes.evidence import Evidence
from garner_ray.probes.labels import Labels
from garner_ray.results import known, targets
from garner_ray.results.embedded import EmbeddedCity, with_columns
from garner_ray.results.estimate import CLAIMS, Estimate, estimate
from garner_ray.results.targets import Kind

log = logging.getLogger(__name__)

DEFAULT_COVERAGE = 0.9


@dataclass(frozen=True)
class Prediction:
    roads: gpd.GeoDataFrame
    """Every road with its `prediction`, its `uncertainty` and the `label` that it was given, if any."""
    scores: dict[str, float]
    """What to expect in districts without labels. Empty if that could not be measured."""
    kind: Kind
    comparison: pd.DataFrame = field(default_factory=pd.DataFrame)
    """The scores of this prediction and of its rivals, for each `gap` and `method`."""
    importance: dict[str, float] = field(default_factory=dict)
    """Each group of inputs' share in the prediction. Empty unless that clearly beats the mean."""
    warnings: list[str] = field(default_factory=list)
    no_score_because: str | None = None
    """Why `scores` is empty."""


def _from_other_city(source: Evidence, given: pd.Series, target: Evidence, kind: Kind) -> Estimate:
    """The `target` city's roads, from the `source` city's labels. Nothing was measured there, so nothing is claimed."""
    both = known.side_by_side(source.take(given.index.to_numpy(np.int64)), target)
    task = targets.task_of(both, given.reset_index(drop=True), kind)
    found = estimate(both, task, DEFAULT_COVERAGE, use_nearby=False)
    roads = found.roads[len(given) :].reset_index(drop=True).assign(gap="cities", outside=True)
    roads[roads.columns.intersection(CLAIMS)] = np.nan
    leaks = [replace(leak, roads=leak.roads[len(given) :]) for leak in found.leaks]
    return replace(found, roads=roads, comparison=found.comparison[:0], importance={}, leaks=leaks)


def _with_transferred(source: Evidence, given: pd.Series, target: Evidence, local: pd.Series, kind: Kind) -> Evidence:
    """The `target` city's evidence, with what the `source` city's labels predict for it as one more member."""
    # Where two cities overlap, the source's labels would give away the target's held-out ones.
    given = given[~np.isin(source.districts[given.index], target.districts[local.index])]
    if targets.count_streets(source, given.index.to_numpy()) < targets.MIN_LABELLED_STREETS or given.nunique() < 2:
        raise GarnerError(
            "The two cities' labels lie in the same districts, so the first city's add nothing. "
            "Predict the second city from its own labels, without --for-city."
        )
    predicted = _from_other_city(source, given, target, kind).roads["prediction"]
    columns = pd.get_dummies(predicted) if kind == "classes" else (predicted.to_frame() - given.mean()) / given.std()
    return replace(target, transferred=columns.to_numpy(np.float32))


def _leak_warnings(city: EmbeddedCity, found: Estimate) -> Iterator[str]:
    train = f"garner train {city.store.options()}{' --recipe masked' * (city.inputs is None)}"
    for leak in found.leaks:
        roads = "Every road is" if leak.roads.all() else "The roads that lack it are"
        yield (
            f"The input {leak.name} {leak.reason}. {roads} predicted without it, and without the embedding, which "
            f"was made from it. To use the embedding too, run: {train} --without {leak.name}"
        )


def _reach_warnings(found: Estimate) -> Iterator[str]:
    if found.likeness.auroc >= uncertainty.UNLIKE_AUROC:
        yield (
            f"The labelled roads are unlike the rest (AUROC {found.likeness.auroc:.2f}), most of all in "
            f"{found.likeness.telling_column}."
        )
    if outside := found.roads["outside"].sum():
        yield (
            f"{outside:,} roads are marked `outside`, and have no uncertainty: they are unlike the labelled roads, "
            "or too far from enough of them. Label some of them."
        )


def _scores(comparison: pd.DataFrame, kind: Kind) -> dict[str, float]:
    far = comparison[comparison["gap"] == "districts"].set_index("method").drop(columns=["gap", "roads", "margin"])
    if far.empty:
        return {}
    metric = "mae" if kind == "numbers" else "micro_f1"
    return {**far.loc[BLEND].to_dict(), f"baseline_{metric}": far[metric].to_dict()[blend.MEAN]}


def _check_same_model(city: EmbeddedCity, other: EmbeddedCity) -> None:
    if other.trained.model[0].path != city.trained.model[0].path:
        raise GarnerError(
            f"{other.store.name} and {city.store.name} have different models, so their vectors cannot be compared. "
            f"Run: garner train {other.store.options()} --model {city.store.name}"
        )


def predict(
    city: EmbeddedCity,
    labels: Labels,
    source: str,
    kind: Literal["auto"] | Kind,
    coverage: float,
    *,
    without: Sequence[str] = (),
    other: EmbeddedCity | None = None,
    other_labels: tuple[Labels, str] | None = None,
) -> Prediction:
    """`source` names the `labels` in messages. With `other`, it predicts that city, which may have labels too."""
    warnings, kind = list[str](), targets.kind_of(labels) if kind == "auto" else kind
    if coverage != DEFAULT_COVERAGE and (kind == "classes" or (other and not other_labels)):
        raise GarnerError("--coverage is for intervals, which take numbers as labels in the predicted city.")

    def values(of: EmbeddedCity, labels: Labels, source: str) -> pd.Series:
        if labels.unmatched:
            warnings.append(f"{labels.unmatched:,} rows of {source} name no road of {of.store.name}, and are left out.")
        return targets.checked_values(of.evidence, labels, source, kind)

    if other:
        _check_same_model(city, other)
    given, cities = values(city, labels, source), [city, other] if other else [city]
    first, *rest = known.withheld([one.evidence for one in cities], without)
    evidence = rest[0] if rest else first
    with threadpool_limits(1):  # NumPy's threads spin while they wait. The folds run side by side instead.
        if other and not other_labels:
            why = f"no road of {other.store.name} has a label to measure on. Give some with --for-city-labels"
            found, shown = replace(_from_other_city(first, given, evidence, kind), no_score_because=why), given[:0]
            warnings += [*_leak_warnings(city, found), f"There is no score and no uncertainty: {why}."]
        else:
            if other and other_labels:
                local = values(other, *other_labels)
                evidence, given = _with_transferred(first, given, evidence, local, kind), local
            task, shown = targets.task_of(evidence, given, kind), given
            found = estimate(evidence, task, coverage, use_nearby=known.NEARBY not in without)
            warnings += [*_leak_warnings(cities[-1], found), *_reach_warnings(found)]

    roads = found.roads.copy()
    roads.insert(roads.shape[1] - 2, "label", shown)
    for warning in warnings:
        log.warning(warning)
    roads, scores = with_columns(cities[-1].roads, roads), _scores(found.comparison, kind)
    return Prediction(roads, scores, kind, found.comparison, found.importance, warnings, found.no_score_because)
