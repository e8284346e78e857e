"""Detects label leakage: inputs that make held-out labels easier to predict than the unlabelled roads are."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy.spatial import KDTree

from garner_ray.analysis.predict.features import RoadFeatures
from garner_ray.analysis.predict.gaps import Gap
from garner_ray.analysis.predict.poisson import CountTask
from garner_ray.analysis.predict.uncertainty import measure_shift
from garner_ray.arrays import Array
from garner_ray.probes.ridge import group_folds, held_out_masks
from garner_ray.probes.scoring import LabelTask
from garner_ray.probes.trees import boost, predict_with
from garner_ray.readers.columns import plain_name

# garner-ray computes these kinds of input for every road alike, so no label can leak into them.
_COMPUTED_KINDS = ("structure", "surroundings", "position")
# Two columns of classes are the same if Goodman and Kruskal's lambda reaches this in both directions.
_MIN_LAMBDA = 0.95
_MIN_COMPARED = 10
_MIN_INFORMATIVE = 5
_MIN_QUERIES = 50
# If an input is missing this many times more often on unlabelled roads, held-out scores do not apply to those.
_MISSING_RATIO = 5
# An input matters if the RMSE grows by this factor when its values are swapped for those of unlabelled roads.
_RMSE_GROWTH = 1.1
_MAX_ROWS = 5000
_MAX_OUTPUTS = 4
# A layer holds the events if it is empty this many times less often on roads with an event than on other roads.
_EMPTY_RATIO = 20
_NEAREST_COUNTS = (1, 2, 4, 8, 16, 32)


@dataclass(frozen=True)
class Leak:
    """An input that gives the labels away, and the roads that cannot be predicted from it."""

    name: str
    """The leaking input's name, as `--without` takes it."""
    columns: list[str]
    reason: str
    """Why it is a leak, as a clause that follows the input's name in a warning."""
    roads: Array
    """True for each road that must be predicted without it."""


def _inputs(names: list[str]) -> dict[str, list[str]]:
    """Return the columns of each input that could leak. A layer is one input, since it comes from one file."""
    found = defaultdict(list)
    for name in names:
        kind = name.partition(".")[0]
        if kind not in _COMPUTED_KINDS:
            stem = name.partition("=")[0] if kind in ("attributes", "columns") else kind
            found["photos" if kind == "phrases" else stem].append(name)  # Phrases are read from the photos.
    return found


def _predicts(pairs: pd.DataFrame, known: str, guessed: str) -> bool:
    """Whether one column of classes removes nearly all the errors in guessing the other."""
    errors_with = len(pairs) - pairs.value_counts().groupby(level=known).max().sum()
    errors_without = len(pairs) - pairs[guessed].value_counts().max()
    return bool(errors_with <= (1 - _MIN_LAMBDA) * errors_without)


def _is_same(values: Array, labels: Array, *, are_classes: bool) -> bool:
    """Whether the values and the labels determine each other, in whatever unit or code."""
    is_known = ~np.isnan(values)
    pairs = pd.DataFrame({"value": values[is_known], "label": labels[is_known]})
    if is_known.mean() < 0.5 or len(pairs) < _MIN_COMPARED or (pairs.nunique() < 2).any():
        return False
    # Any two columns that are mostly zero agree on most roads, so only the other roads are informative.
    informative = pairs[(pairs != pairs.mode().iloc[0]).any(axis=1)]
    if len(informative) < _MIN_INFORMATIVE:
        return False
    if not are_classes:
        ratios = (informative["value"] / informative["label"]).replace([0, np.inf, -np.inf], np.nan).dropna()
        proportional = np.isclose(ratios, ratios.median() if len(ratios) else 1, rtol=1e-6, atol=0).sum()
        return bool(abs(pairs.corr("spearman").iloc[0, 1]) > 0.98 or proportional > 0.9 * len(informative))
    return _predicts(pairs, "value", "label") and _predicts(pairs, "label", "value")


def _is_the_label(labelled: RoadFeatures, task: LabelTask) -> bool:
    """Whether one of the columns, or the class that the one-hot columns encode, is a copy of the labels."""
    candidates = list(labelled.columns.T)
    one_hot = labelled.columns[:, ["=" in name for name in labelled.names]]
    if task.classes and one_hot.shape[1]:
        candidates.append(np.where(one_hot.max(axis=1) > 0, one_hot.argmax(axis=1), -1).astype(float))
    return any(_is_same(values, task.labels, are_classes=bool(task.classes)) for values in candidates)


def _holds_the_events(labelled: RoadFeatures, task: LabelTask) -> bool:
    """Whether a layer has a point beside nearly every road with an event, as one of the same events would."""
    has_event = task.labels > 0
    if not isinstance(task, CountTask) or has_event.all():
        return False
    is_empty = labelled.columns[:, [".count_" in name for name in labelled.names]] == 0
    by_chance = is_empty[~has_event].mean(axis=0) * has_event.sum()
    return bool((_EMPTY_RATIO * (is_empty[has_event].sum(axis=0) + 1) < by_chance).any())


def _sample(rows: Array) -> Array:
    return np.random.default_rng(0).permutation(rows)[:_MAX_ROWS]


def _quick_cv(columns: Array, task: LabelTask, groups: Array, others: Array) -> tuple[Array, Array, Array]:
    """Return the targets of the commonest outputs, and small trees' predictions from `columns` and from `others`.

    Each has a row for each labelled road. The trees are fitted on `columns`, without that road's group.
    """
    targets = task.targets[:, np.argsort(-task.targets.mean(axis=0))[:_MAX_OUTPUTS]]
    folds = group_folds(groups, 3, np.random.default_rng(0))
    found = np.zeros((2, *targets.shape))
    for test in held_out_masks(folds):
        train = _sample(np.flatnonzero(~test))
        for output, target in enumerate(targets.T):
            trees = boost(columns[train], target[train], rounds=30, leaves=8, min_share=0.8)
            found[:, test, output] = [predict_with(trees, part[test]) for part in (columns, others)]
    return targets, found[0], found[1]


def _is_important(features: RoadFeatures, task: LabelTask, columns: list[str], donors: Array) -> bool:
    """Whether held-out labels are predicted worse when their `columns` come from `donors`: a permutation test."""
    own = features.columns[task.rows]
    is_swapped = np.isin(features.names, columns)
    swapped = np.where(is_swapped, features.columns[np.resize(_sample(donors), len(own))], own)
    targets, before, after = _quick_cv(own, task, features.segments[task.rows], swapped)
    return bool(((after - targets) ** 2).mean() > _RMSE_GROWTH**2 * ((before - targets) ** 2).mean())


def _is_blank_elsewhere(columns: Array, rows: Array, query: Array) -> bool:
    """Whether a column is far more often missing, or one filler value, on the `query` roads than on the `rows`."""
    for values in np.nan_to_num(columns.T, nan=np.inf):
        distinct, counts = np.unique(values[query], return_counts=True)
        filler = distinct[counts.argmax()]
        share = counts.max() / len(query)
        is_flag = np.isfinite(filler) and np.isin(values, (0, 1, np.inf)).all()
        if not is_flag and (values[rows] == filler).mean() < min(share / 2, share - 0.1):
            return True
    return False


def _identifies_labelled(features: RoadFeatures, columns: list[str], rows: Array, query: Array) -> bool:
    """Whether `columns` tell labelled roads from the others in their districts, beyond what the map itself tells."""
    beside = query[np.isin(features.districts[query], features.districts[rows])]
    both = features.take(np.concatenate([rows, beside]))
    is_labelled = np.arange(len(both)) < len(rows)
    plain = both.of_kinds("attributes", "structure").names
    error_without = 1 - measure_shift(both.keeping(plain), is_labelled).auroc
    error_with = 1 - measure_shift(both.keeping(plain + columns), is_labelled).auroc
    return error_with < 0.7 * min(error_without, 0.5)


def _labels_around(places: Array, known_places: Array, targets: Array) -> Array:
    """Return `[places, means]`: the plain and inverse-distance means of the nearest 1, 2, 4 ... 32 labels."""
    distance_m, nearest = KDTree(known_places).query(places, _NEAREST_COUNTS[-1])
    near = targets[nearest.clip(max=len(targets) - 1)]
    means = [
        (weights[:, :, None] * near).cumsum(axis=1) / weights.cumsum(axis=1)[:, :, None]
        for weights in (1.0 * np.isfinite(distance_m), (distance_m + 1) ** -2.0)
    ]
    return np.hstack([mean[:, count - 1] for mean in means for count in _NEAREST_COUNTS])


def _residual_variance(values: Array, features: Array) -> float:
    """Return the variance of the `values` that a least-squares fit on the `features` leaves unexplained."""
    design = np.column_stack([np.ones(len(features)), features])
    weights, _, rank, _ = np.linalg.lstsq(design, values, rcond=None)
    return float(((values - design @ weights) ** 2).sum() / max(len(values) - int(rank), 1))


def _is_interpolated(own: RoadFeatures, task: LabelTask, gap: Gap, query: Array) -> bool:
    """Whether an input adds to what the nearby labels say on labelled roads, but far less on the others.

    That is the mark of a surface that was interpolated from the labels, even one that covers every road.
    """
    query = query[gap.is_query[query]]
    if len(query) < _MIN_QUERIES:
        return False
    drawn = own.take(np.resize(_sample(query), len(task.rows)))
    labelled = own.take(task.rows)
    targets, on_labelled, on_query = _quick_cv(labelled.columns, task, labelled.segments, drawn.columns)
    folds = group_folds(gap.groups, 10, np.random.default_rng(0))
    around = np.empty((len(folds), 2 * len(_NEAREST_COUNTS) * targets.shape[1]))
    for test in held_out_masks(folds):
        around[test] = _labels_around(labelled.places[test], labelled.places[~test], targets[~test])
    elsewhere = _residual_variance(on_query, _labels_around(drawn.places, labelled.places, targets))
    return elsewhere < 0.5 * _residual_variance(on_labelled, around)


def find_leaks(features: RoadFeatures, task: LabelTask, gaps: dict[str, Gap], road_column: str = "") -> Iterator[Leak]:
    """Yield the inputs that leak the labels. An input leaks if:

    1. It is the label itself: the `road_column` that the labels were taken from, a copy, or a layer of their events.
    2. It is known on the labelled roads, and unknown on some of the others, which must do without it.
    3. It is the user's own, and looks made from the labels. Then it misleads on every road.

    The last two count only if the prediction depends on the input.
    """
    every = np.ones(len(features), dtype=bool)
    query = np.setdiff1d(np.arange(len(features)), task.rows)
    for stem, columns in _inputs(features.names).items():
        name = stem.removeprefix("attributes.")
        kind = stem.partition(".")[0]
        own = features.keeping(columns)
        is_named = bool(road_column) and plain_name(stem.partition(".")[2]) == road_column
        labelled = own.take(task.rows)
        if is_named or (kind != "photos" and _is_the_label(labelled, task)) or _holds_the_events(labelled, task):
            yield Leak(name, columns, "is the label itself", every)
            continue
        having = query
        partial = None
        if kind in ("attributes", "columns", "photos") and len(query):
            lacks = np.isnan(own.columns).sum(axis=1) > 0
            having = query[~lacks[query]]
            lacking = query[lacks[query]]
            on_labelled = lacks[task.rows].mean()
            on_query = lacks[query].mean()
            if _MISSING_RATIO * on_labelled < on_query and _is_important(features, task, columns, lacking):
                reason = f"is unknown on {on_query:.0%} of the unlabelled roads and {on_labelled:.0%} of the labelled"
                partial = Leak(name, columns, reason, lacks)
        # Events label a whole area, and the few roads at its edge are too odd to compare with.
        min_roads = _MIN_QUERIES if isinstance(task, CountTask) else 1
        if kind not in ("attributes", "photos") and len(having) >= min_roads:
            is_suspect = (
                _is_blank_elsewhere(own.columns, task.rows, having)
                or _identifies_labelled(features, columns, task.rows, having)
                or any(_is_interpolated(own, task, gap, having) for gap in gaps.values())
            )
            if is_suspect and _is_important(features, task, columns, having):
                reason = "tells more about the labelled roads than about the rest, as if it were made from the labels"
                yield Leak(name, columns, reason, every)
                continue
        if partial:
            yield partial
