"""The protocol for an ensemble's loss, which `squared.py` and `poisson.py` implement, and the data that it takes."""

from dataclasses import dataclass
from typing import Protocol

from garner_ray.analysis.predict.features import Neighbourhoods, RoadFeatures
from garner_ray.analysis.predict.members import ByMember, Members
from garner_ray.arrays import Array
from garner_ray.probes.stored import StoredTrees


@dataclass(frozen=True)
class Examples:
    """Labelled roads to learn from."""

    roads: RoadFeatures
    targets: Array
    """`[roads, outputs]`: the labels, with classes one-hot."""
    groups: Array
    """Roads of one group are held out together."""

    def take(self, rows: Array) -> "Examples":
        """Return the examples at these rows, or under this mask."""
        return Examples(self.roads.take(rows), self.targets[rows], self.groups[rows])


@dataclass(frozen=True)
class KnownLabels:
    """The training labels, which an ensemble keeps so that they can inform the roads near them."""

    roads: RoadFeatures
    """Where the labelled roads lie, without their embedding and inputs."""
    targets: Array
    fits: Members
    """How the mean and each ridge fit these labels, in the form of `Loss.record_fit`."""


class Ridge(Protocol):
    """A fitted linear model with a ridge penalty."""

    @property
    def weights(self) -> Array:
        """The coefficients, with a row for each feature."""

    def __call__(self, features: Array) -> Array:
        """Return `[roads, outputs]` rates."""

    def terms(self, features: Array, output: int) -> Array:
        """Return `[roads, features]`: what each feature adds to an output, before the inverse link is applied."""


class Loss(Protocol):
    """The loss, link and exposure of an ensemble's members.

    A member gives a rate, and its prediction for a road is that rate times the road's exposure.
    """

    trees_read_nearby: bool
    """Whether the trees get the nearby labels as further columns."""

    def exposure(self, roads: RoadFeatures) -> Array:
        """Return `[roads, 1]`: the factor from each road's rate to its prediction."""

    def mean_rate(self, train: Examples) -> Array:
        """Return the best constant rate for each output."""

    def best_penalty(self, features: Array, train: Examples) -> float:
        """Return the ridge penalty that cross-validates best."""

    def fit_ridge(self, features: Array, train: Examples, penalty: float) -> Ridge:
        """Fit a linear model of the rates."""

    def fit_trees(self, columns: Array, train: Examples, output: int, min_share: float = 0) -> StoredTrees | None:
        """Fit trees that each see at least `min_share` of the columns. Return None if there is nothing to learn."""

    def tree_rates(self, predicted: dict[int, Array], rates: Members) -> Array:
        """Turn the trees' predictions, by output, into rates. One of the `rates` fills in for missing trees."""

    def record_fit(self, targets: Array, predicted: Array) -> Array:
        """Return what `with_nearby` must know of a member's predictions for the training roads."""

    def with_nearby(self, rates: Members, near: Neighbourhoods, known: KnownLabels) -> Members:
        """Return the mean's and the ridges' `rates`, with those of `NEARBY` and of each ridge's corrections added."""

    def error_features(self, members: Members, near: Neighbourhoods | None, known: KnownLabels | None) -> Array:
        """Return `[roads, features]` that predict the size of each road's error."""

    def effects(self, terms: Array, predicted: Array) -> Array:
        """Turn a member's additive `[roads, columns]` terms into effects in the unit of its prediction."""

    def blend_weights(self, members: Members, targets: Array) -> ByMember:
        """Return the members' weights that minimise the loss. They are non-negative, and add up to 1."""
