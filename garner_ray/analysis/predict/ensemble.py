"""Fits the members of the ensemble, for any loss: the mean, ridge regressions, boosted trees and nearby labels."""

from collections import Counter
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

from garner_ray.analysis.predict.features import Neighbourhoods, RoadFeatures, neighbourhoods
from garner_ray.analysis.predict.loss import Examples, KnownLabels, Loss, Ridge
from garner_ray.analysis.predict.members import (
    FOLDS,
    INPUTS,
    MEAN,
    NEARBY,
    TREES,
    ByMember,
    InputScale,
    Members,
    Predictions,
)
from garner_ray.arrays import Array
from garner_ray.probes.ridge import group_folds, held_out_masks, in_row_order
from garner_ray.probes.stored import StoredTrees
from garner_ray.probes.trees import MIN_BASELINE_SHARE, contributions, predict_with

# Only this many of the commonest classes get trees. The rest use the ridge's score.
_CLASSES_WITH_TREES = 8


class _NearbyColumns(NamedTuple):
    """The nearby labels as columns for the trees. Both arrays are NaN where a neighbourhood has no label."""

    means: Array
    """`[roads, outputs, neighbourhoods]`: the weighted mean of the labels."""
    distances_m: Array
    """`[roads, neighbourhoods]`: the distance to the nearest label."""


def _nearby_columns(near: Neighbourhoods, targets: Array) -> _NearbyColumns:
    means = np.stack([neighbours.mean(targets) for neighbours in near], axis=2)
    distances_m = np.column_stack([neighbours.distance_m for neighbours in near])
    is_empty = np.isinf(distances_m)
    return _NearbyColumns(np.where(is_empty[:, None], np.nan, means), np.where(is_empty, np.nan, distances_m))


def _held_out_nearby_columns(train: Examples) -> _NearbyColumns:
    """Return the columns for the training roads themselves, each without the labels of its own fold."""
    folds = group_folds(train.groups, FOLDS, np.random.default_rng(0))
    parts = []
    for test in held_out_masks(folds):
        near = neighbourhoods(train.roads.take(test), train.roads.take(~test))
        parts.append(_nearby_columns(near, train.targets[~test]))
    return _NearbyColumns(
        means=in_row_order([part.means for part in parts], folds),
        distances_m=in_row_order([part.distances_m for part in parts], folds),
    )


def _tree_columns(roads: RoadFeatures, nearby: _NearbyColumns | None, output: int) -> Array:
    further = [nearby.means[:, output], nearby.distances_m] if nearby else []
    return np.hstack([roads.columns, *further], dtype=np.float32, casting="same_kind")


def _fit_trees(
    loss: Loss, train: Examples, nearby: _NearbyColumns | None, min_share: float = 0
) -> dict[int, StoredTrees]:
    """Return the trees by output, for the commonest outputs that have anything to learn."""
    if not train.roads.names and nearby is None:
        return {}
    found = {}
    for output in np.argsort(-loss.mean_rate(train))[:_CLASSES_WITH_TREES].tolist():
        trees = loss.fit_trees(_tree_columns(train.roads, nearby, output), train, output, min_share)
        if trees is not None:
            found[output] = trees
    return found


def _run_trees(trees: dict[int, StoredTrees], query: RoadFeatures, nearby: _NearbyColumns | None) -> dict[int, Array]:
    return {output: predict_with(one, _tree_columns(query, nearby, output)) for output, one in trees.items()}


def _split_gains(trees: dict[int, StoredTrees], names: list[str]) -> Counter[str]:
    """Return the trees' gain by kind of input. Columns past the `names` are those of the nearby labels."""
    gains = Counter[str]()
    for one in trees.values():
        for column, gain in enumerate(one.feature_importance("gain")):
            kind = names[column].partition(".")[0] if column < len(names) else NEARBY
            gains[kind] += gain
    return gains


def _linear_rates(mean: Array, ridges: dict[str, Ridge], features: dict[str, Array], road_count: int) -> Members:
    """Return the rates of the mean, and then of each ridge."""
    rates = {name: ridges[name](values) for name, values in features.items()}
    return {MEAN: np.tile(mean, (road_count, 1))} | rates


def plain_trees(loss: Loss, train: Examples, query: RoadFeatures) -> Array:
    """Predict with the baseline that an analyst would try first: boosted trees on attributes and position."""
    train = Examples(train.roads.of_kinds("attributes", "position"), train.targets, train.groups)
    trees = _fit_trees(loss, train, nearby=None, min_share=MIN_BASELINE_SHARE)
    predicted = _run_trees(trees, query.keeping(train.roads.names), nearby=None)
    mean = np.tile(loss.mean_rate(train), (len(query), 1))
    return np.asarray(loss.tree_rates(predicted, {MEAN: mean}) * loss.exposure(query))


@dataclass(frozen=True, kw_only=True)
class Ensemble:
    """The fitted members. Calling it gives each member's prediction for some roads."""

    loss: Loss
    mean: Array
    """The mean rate of each output."""
    scale: InputScale
    ridges: dict[str, Ridge]
    trees: dict[int, StoredTrees]
    """The boosted trees of each output that has any."""
    known: KnownLabels | None
    """The training labels, or None if nearby labels are not used."""
    trees_read_nearby: bool

    @classmethod
    def fit(cls, loss: Loss, train: Examples, *, use_nearby: bool, penalties: ByMember) -> Self:
        """Fit every member, each ridge with its own of the `penalties`."""
        mean = loss.mean_rate(train)
        scale = InputScale.fit(train.roads.columns)
        features = scale.for_ridges(train.roads)
        ridges = {name: loss.fit_ridge(values, train, penalties[name]) for name, values in features.items()}

        known = None
        if use_nearby:
            exposure = loss.exposure(train.roads)
            rates = _linear_rates(mean, ridges, features, len(train.roads))
            fits = {name: loss.record_fit(train.targets, values * exposure) for name, values in rates.items()}
            known = KnownLabels(train.roads.without_inputs(), train.targets, fits)

        reads_nearby = use_nearby and loss.trees_read_nearby and len(set(train.groups)) > 1
        trees = _fit_trees(loss, train, _held_out_nearby_columns(train) if reads_nearby else None)
        return cls(
            loss=loss, mean=mean, scale=scale, ridges=ridges, trees=trees, known=known, trees_read_nearby=reads_nearby
        )

    def __call__(self, query: RoadFeatures) -> Predictions:
        linear = _linear_rates(self.mean, self.ridges, self.scale.for_ridges(query), len(query))
        rates = dict(linear)
        near = None
        nearby = None
        if self.known:
            near = neighbourhoods(query, self.known.roads)
            rates = self.loss.with_nearby(linear, near, self.known)
            if self.trees_read_nearby:
                nearby = _nearby_columns(near, self.known.targets)
        rates[TREES] = self.loss.tree_rates(_run_trees(self.trees, query, nearby), linear)

        exposure = self.loss.exposure(query)
        members = {name: values * exposure for name, values in rates.items()}
        error_features = self.loss.error_features(members, near, self.known)
        return Predictions(members, error_features, _split_gains(self.trees, query.names))

    def effects(self, member: str, query: RoadFeatures, output: int, predicted: Array) -> Array:
        """Return what each column adds to an output of `INPUTS` or `TREES`, whose value for each road is `predicted`.

        Columns past those of the `query` are the nearby labels.
        """
        if member == INPUTS:
            terms = self.ridges[INPUTS].terms(self.scale(query.columns), output)
        else:
            nearby = None
            if self.known and self.trees_read_nearby:
                nearby = _nearby_columns(neighbourhoods(query, self.known.roads), self.known.targets)
            terms = contributions(self.trees[output], _tree_columns(query, nearby, output))
        return self.loss.effects(terms, predicted)
