"""Scores a matrix of road vectors on a task: predicting labels, or retrieving the road of a photo."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Literal

import numpy as np
import pyarrow as pa
from scipy import sparse
from scipy.stats import rankdata

from garner_ray.arrays import Array, unit_rows
from garner_ray.geo.cells import cell_numbers, parents
from garner_ray.probes.ridge import fit_probe, group_folds, held_out_masks

Scores = dict[str, float]
Fit = Callable[[Array, Array, Array], Callable[[Array], Array]]
"""A function that takes features, targets and groups, and returns a fitted predictor."""

Split = Literal["random", "spatial"]
DISTRICT_RESOLUTION = 8
SPATIAL_FOLDS = 5
_QUERY_BATCH = 256


def classification(truth: Array, scores: Array) -> Scores:
    """Return F1 and AUROC in percent, from a column of `scores` for each class. AUROC skips classes not in `truth`."""
    predicted = scores.argmax(axis=1)
    f1 = []
    auroc = []
    for label in np.union1d(truth, predicted):
        is_true = truth == label
        is_predicted = predicted == label
        f1.append(2 * (is_true & is_predicted).sum() / (is_true.sum() + is_predicted.sum()))
        positives = is_true.sum()
        if 0 < positives < len(truth):
            wins = rankdata(scores[:, label])[is_true].sum() - positives * (positives + 1) / 2
            auroc.append(wins / positives / (len(truth) - positives))
    found = {"micro_f1": (truth == predicted).mean(), "macro_f1": np.mean(f1), "auroc": np.mean(auroc or np.nan)}
    return {name: 100 * float(value) for name, value in found.items()}


def regression(truth: Array, predicted: Array) -> Scores:
    """Return the MAE, the RMSE and the MAPE. The MAPE is a fraction, not a percentage."""
    error = np.abs(predicted - truth)
    relative = error / np.abs(truth).clip(1e-12)
    return {"mae": float(error.mean()), "rmse": float(np.sqrt((error**2).mean())), "mape": float(relative.mean())}


def first_right_ranks(similarity: Array, is_right: Array) -> Array:
    """Return each query's rank, from 1, of its best correct road. Ties get their expected rank when shuffled."""
    best = np.where(is_right, similarity, -np.inf).max(axis=1, keepdims=True)
    tied = similarity == best
    ranks: Array = (similarity > best).sum(axis=1) + (tied.sum(axis=1) + 1) / ((tied & is_right).sum(axis=1) + 1)
    return ranks


def retrieval(ranks: Array) -> Scores:
    """Return Recall@10 and the mean reciprocal rank, from each query's rank of its best correct road."""
    return {"recall_at_10": float((ranks <= 10).mean()), "mrr": float((1 / ranks).mean())}


def spatial_folds(districts: Array, repeat: int) -> Iterator[Array]:
    """Yield test masks that cover every row once. Both directions of a street share a district, and so a fold."""
    return held_out_masks(group_folds(districts, SPATIAL_FOLDS, np.random.default_rng(repeat)))


def cross_val_predict(features: Array, targets: Array, groups: Array, repeat: int = 0, fit: Fit = fit_probe) -> Array:
    """Return out-of-fold predictions: each row's comes from a model that saw nothing of its group."""
    predicted = np.empty(targets.shape)
    for test in spatial_folds(groups, repeat):
        predicted[test] = fit(features[~test], targets[~test], groups[~test])(features[test])
    return predicted


@dataclass(frozen=True)
class LabelTask:
    """Labels to predict for some roads: classes such as road function if `classes` is set, or else numbers."""

    rows: Array
    labels: Array
    districts: Array
    classes: tuple[str, ...] = ()
    fit: Fit = fit_probe
    units: Array | None = None
    """An id that is shared by the roads which no split may part. If None, a random split takes each road alone."""

    @property
    def targets(self) -> Array:
        """The labels as `[rows, outputs]`, with classes one-hot."""
        return np.eye(len(self.classes))[self.labels] if self.classes else self.labels[:, None]

    def losses(self, predicted: Array, test: Array | slice = slice(None)) -> Array:
        """Return each row's loss, of the kind that the models minimise."""
        return np.asarray(((predicted - self.targets[test]) ** 2).sum(axis=1))

    def measure(self, predicted: Array, test: Array | slice = slice(None)) -> Scores:
        """Return the scores of `[rows, outputs]` predictions for the `test` rows."""
        if self.classes:
            return classification(self.labels[test], predicted)
        return regression(self.labels[test], predicted[:, 0])

    def score(self, vectors: Array, split: Split, repeat: int) -> Scores:
        """Score a probe on the `vectors`, over held-out districts or one random 80/20 split. `repeat` is the seed."""
        features = vectors[self.rows]
        if split == "spatial":
            return self.measure(cross_val_predict(features, self.targets, self.districts, repeat, self.fit))
        units = np.arange(len(features)) if self.units is None else self.units
        folds = group_folds(units, 5, np.random.default_rng(repeat))
        test = folds == folds.min()
        probe = self.fit(features[~test], self.targets[~test], units[~test])
        return self.measure(probe(features[test]), test)


@dataclass(frozen=True)
class Photos:
    """Some photos' image vectors, with the roads that each shows and the district that it lies in."""

    vectors: Array
    roads: sparse.csr_array
    """`[photo, candidate]`: 1 where the photo lies within the radius. Every photo has at least one."""
    districts: Array


@dataclass(frozen=True)
class RetrievalTask:
    """Finding each query photo's road, by a linear map from image vectors that is fitted on the training photos."""

    candidates: Array
    """The rows of the roads that have training photos."""
    training: Photos
    queries: Photos

    def _ranks(self, gallery: Array, fitted_on: Array, is_query: Array, among: Array) -> Array:
        """Fit the map on the `fitted_on` training photos, and rank the gallery's rows `among` for each query."""
        roads = self.training.roads[np.flatnonzero(fitted_on)]
        targets = roads @ gallery / roads.sum(axis=1)[:, None]
        # One group for each photo: a map that is tuned on whole districts shrinks until it tells none apart.
        probe = fit_probe(self.training.vectors[fitted_on], targets, np.arange(len(targets)))
        centre = targets.mean(axis=0)
        # Equal vectors must get equal scores, which a matrix product does not promise.
        distinct, inverse = np.unique(gallery[among], axis=0, return_inverse=True)
        distinct = unit_rows(distinct - centre)
        ranks = []
        for queries in np.array_split(np.flatnonzero(is_query), math.ceil(is_query.sum() / _QUERY_BATCH)):
            similarity = ((probe(self.queries.vectors[queries]) - centre) @ distinct.T)[:, inverse]
            ranks.append(first_right_ranks(similarity, self.queries.roads[queries].toarray()[:, among] > 0))
        return np.concatenate(ranks)

    def score(self, vectors: Array, split: Split, repeat: int) -> Scores:
        """Score road `vectors`, over held-out districts or with 80% of the training photos. `repeat` is the seed."""
        gallery = vectors[self.candidates]
        count = len(self.training.vectors)
        all_queries = np.ones(len(self.queries.vectors), dtype=bool)
        if split == "random":
            fitted_on = np.random.default_rng(repeat).permutation(count) >= count // 5
            return retrieval(self._ranks(gallery, fitted_on, all_queries, np.arange(len(gallery))))
        roads = sparse.vstack([self.training.roads, self.queries.roads], format="csr")
        ranks = []
        for test in spatial_folds(np.concatenate([self.training.districts, self.queries.districts]), repeat):
            # Among the held-out districts' roads alone: a fitted map pulls every photo towards the roads that
            # it was fitted on, and that pull would be measured instead of the vectors.
            among = np.unique(roads[np.flatnonzero(test)].indices)
            if test[count:].any() and not test[:count].all():
                ranks.append(self._ranks(gallery, ~test[:count], test[count:], among))
        return retrieval(np.concatenate(ranks))


Task = LabelTask | RetrievalTask


def road_districts(roads: pa.Table) -> Array:
    """Return each road's district: the H3 cell at `DISTRICT_RESOLUTION` that holds its own cell."""
    return parents(cell_numbers(roads["h3"].to_pylist()), DISTRICT_RESOLUTION)
