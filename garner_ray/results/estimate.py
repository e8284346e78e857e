"""Predicts each road with the inputs that it really has, and scores that on held-out labels like it."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from garner_ray.arrays import Array
from garner_ray.probes import blend, uncertainty
from garner_ray.probes.answers import Answer, Calibration, answer, label_range
from garner_ray.probes.evidence import Evidence
from garner_ray.probes.gaps import Gap, find_gaps, labelled_districts
from garner_ray.probes.leaks import Leak, find_leaks
from garner_ray.probes.scoring import LabelTask
from garner_ray.results import known

CLAIMS = ["uncertainty", "lower", "upper"]
_IN_LABEL_UNITS = ["prediction", *CLAIMS, "mae", "rmse", "margin"]
# These kinds say where a road is, which the gaps deal with, and not what kind of road it is.
_PLACE_KINDS = ("surroundings", "position", "photos")


@dataclass(frozen=True)
class Estimate:
    roads: pd.DataFrame
    """Every road's `prediction`, `gap` and `outside`, and the `CLAIMS`, which are NaN for a road that is outside."""
    comparison: pd.DataFrame
    importance: dict[str, float]
    no_score_because: str | None
    """Why `comparison` has no rows for held-out districts."""
    leaks: list[Leak]
    likeness: uncertainty.Likeness


def _views(evidence: Evidence, leaks: list[Leak], is_labelled: Array) -> Iterator[tuple[Evidence, Array]]:
    """The inputs that may be used, and the roads that they serve: first those that lack no input, then the rest."""
    evidence = known.without(evidence, [column for leak in leaks if leak.roads.all() for column in leak.columns])
    partial = [leak for leak in leaks if not leak.roads.all()]
    lacks = np.any([np.zeros_like(is_labelled), *(leak.roads for leak in partial)], axis=0)
    if partial and (lacks | is_labelled).all():
        lacks[:] = True
    if not lacks.all():
        yield evidence, ~lacks
    if partial:
        yield known.without(evidence, [column for leak in partial for column in leak.columns]), lacks


def _likeness(evidence: Evidence, is_labelled: Array, is_served: Array) -> tuple[uncertainty.Likeness, Array]:
    """How the served roads differ from the labelled ones, and which of them no labelled road stands for."""
    rows = np.flatnonzero(is_labelled | is_served)
    names = [name for name in evidence.names if name.partition(".")[0] not in _PLACE_KINDS]
    roads, is_outside = evidence.keeping(names).take(rows), np.zeros(len(evidence), dtype=bool)
    likeness = uncertainty.likeness(roads, is_labelled[rows])
    is_outside[rows] = likeness.is_outside(is_labelled[rows]) | uncertainty.of_unlabelled_class(
        roads, is_labelled[rows]
    )
    rarity = np.ones(len(evidence))
    rarity[rows] = likeness.rarity
    return replace(likeness, rarity=rarity), is_outside & ~is_labelled


def _held_across(name: str, folds: Array, ways: Array) -> Array:
    """A held-out segment stands for the gap of segments only if another fold has part of its way."""
    if name == "segments":
        return np.flatnonzero(pd.Series(folds).groupby(ways).transform("nunique") > 1)
    return np.arange(len(folds))


def _comparison(answers: list[tuple[str, int, Answer]], gaps: dict[str, Gap]) -> pd.DataFrame:
    """A row for each gap and method. Where views share a gap, their scores are averaged by the roads served."""
    rows = []
    for gap in (name for name, gap in gaps.items() if not gap.no_score_because):
        parts = [(count, found) for name, count, found in answers if name == gap]
        parts = [(count, found) for count, found in parts if count] or parts[-1:]
        counts, weights = [count for count, _ in parts], [max(count, 1) for count, _ in parts]
        for method in parts[-1][1].scores:
            scores = pd.DataFrame([found.scores[method] | {"margin": found.margin} for _, found in parts])
            means = dict(zip(scores, np.average(scores, axis=0, weights=weights), strict=True))
            rows.append({"gap": gap, "roads": sum(counts), "method": method, **means})
    return pd.DataFrame(rows)


def _importance(answers: list[tuple[str, int, Answer]]) -> dict[str, float]:
    shares, is_any_claimed = Counter[str](), any(count for _, count, _ in answers)
    for _, count, found in answers:
        shares.update({name: share * (count if is_any_claimed else 1) for name, share in found.shares.items()})
    return {name: float(share / shares.total()) for name, share in shares.most_common() if share > 0}


def _in_unit(frame: pd.DataFrame, unit: float) -> pd.DataFrame:
    return frame.assign(**{name: frame[name] * unit for name in _IN_LABEL_UNITS if name in frame})


def estimate(evidence: Evidence, task: LabelTask, coverage: float, *, use_nearby: bool) -> Estimate:
    gaps = find_gaps(evidence, task.rows, use_nearby=use_nearby)
    is_labelled = np.isin(np.arange(len(evidence)), task.rows)
    low, high = label_range(task.labels, evidence.segments[task.rows])
    # The models' tolerances assume values near 1. Dividing by a power of two loses no precision.
    unit = 1 if task.classes else 2.0 ** np.round(np.log2(task.labels.std()))
    scaled = task if task.classes else replace(task, labels=task.labels / unit)
    leaks, answers, parts, likenesses = list(find_leaks(evidence, scaled, gaps)), [], [], []
    districts = evidence.districts.copy()
    districts[task.rows] = labelled_districts(evidence, task.rows)
    views = list(_views(evidence, leaks, is_labelled))
    for view, is_served in views:
        likeness, is_unlike = _likeness(replace(view, districts=districts), is_labelled, is_served)
        likenesses.append(likeness)
        labelled, weights = view.take(task.rows), likeness.weights[task.rows]
        for name, gap in gaps.items():
            asked = np.flatnonzero(gap.is_asked & is_served)
            # A gap that no road lies across is still scored, but only once, and with the fewest inputs.
            if not len(asked) and (gap.no_score_because or view is not views[-1][0]):
                continue
            is_outside = (is_unlike | gap.is_remote)[asked]
            is_claimed = ~is_outside & ~is_labelled[asked]
            trial = blend.cross_validate(view.take(asked), labelled, scaled.targets, gap.groups, use_nearby=use_nearby)
            rows = _held_across(name, trial.folds, labelled.ways)
            bounds = low / unit, high / unit
            found = answer(
                scaled, trial, Calibration(rows, gap.groups[rows], weights[rows], is_claimed, coverage, bounds)
            )
            answers.append((name, int(is_claimed.sum()), found))
            parts.append(found.roads.set_axis(asked).assign(gap=name, outside=is_outside))
    roads, comparison = pd.concat(parts).sort_index(), _comparison(answers, gaps)
    roads.loc[roads["outside"], roads.columns.intersection(CLAIMS)] = np.nan
    why = gaps["districts"].no_score_because
    if not is_labelled.all() and not comparison["roads"].any():
        comparison, why = comparison[:0], why or "no labelled road is like those that have no label"
    likeness = max(likenesses, key=lambda one: one.auroc)
    roads = _in_unit(roads, unit)
    if task.classes:
        roads["prediction"] = np.array(task.classes, dtype=object)[roads["prediction"]]
    return Estimate(roads, _in_unit(comparison, unit), _importance(answers), why, leaks, likeness)
