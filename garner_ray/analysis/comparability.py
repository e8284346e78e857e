"""The one rule for whether two sets of vectors can be compared. `diff`, `types`, `predict` and predictors use it."""

import shlex
from dataclasses import dataclass

from garner_ray.columns.profile import Difference, InputProfile, differences, names_to_withhold
from garner_ray.errors import GarnerError
from garner_ray.store.city import CityStore


@dataclass(frozen=True)
class VectorSpace:
    """What gives a set of vectors their meaning."""

    owner: str
    """The name of their city."""
    model: str
    """The file of the model that made them."""
    shared_id: str
    """The pretrained network's id if they lie in its space, which cities share. Otherwise the `model` again."""
    inputs: InputProfile | None
    """A summary of the inputs that they were made from, or None if that is not on record."""


@dataclass(frozen=True)
class Comparison:
    """Two sets of vectors compare if they share a space, and their inputs have no differences."""

    first: VectorSpace
    second: VectorSpace
    differences: list[Difference]

    @property
    def has_same_model(self) -> bool:
        """Whether the same inputs give the very same vector. In a shared space they only give a close one."""
        return self.first.model == self.second.model

    @property
    def shares_space(self) -> bool:
        """Whether the vectors come from one model, or from one pretrained network that no city has tuned."""
        return self.has_same_model or self.first.shared_id == self.second.shared_id

    @property
    def unshared(self) -> list[str]:
        """The inputs that only one side has, or that mean something else in each, as `--without` names them."""
        return names_to_withhold(self.differences)

    @property
    def differences_text(self) -> str:
        """The differences between the inputs, as one line for a message."""
        return "; ".join(difference.text for difference in self.differences)

    def require_same_kind_of_city(self, first: CityStore) -> None:
        """Raise an error if the two sides differ in their kind of network or in their vector space.

        Leaving out inputs can mend neither. `first` is the first side's city.
        """
        names = f"{self.first.owner} and {self.second.owner}"
        other_network = next((one for one in self.differences if not one.without), None)
        if other_network:
            raise GarnerError(
                f"{names} are different kinds of network, so their vectors cannot be compared: {other_network.text}. "
                "Build both with one --network."
            )
        if not self.shares_space:
            raise GarnerError(
                f"{names} have different models, so their vectors cannot be compared. "
                f"Run: garner train {first.options()} --model {self.second.owner}"
            )

    def require_comparable(self, first: CityStore) -> None:
        """Raise an error unless the vectors can be compared as they are. `first` is the first side's city."""
        self.require_same_kind_of_city(first)
        if self.differences:
            raise GarnerError(
                f"The vectors of {self.first.owner} and {self.second.owner} cannot be compared, since their inputs "
                f"differ: {self.differences_text}. To compare the inputs that they share, run each city that has "
                f"those with: --without {shlex.quote(','.join(self.unshared))}"
            )


def compare(first: VectorSpace, second: VectorSpace, *, same_place: bool = False) -> Comparison:
    """Compare two sets of vectors. Those of the `same_place` are two versions of one city."""
    if first.inputs is None or second.inputs is None:
        return Comparison(first, second, [])
    return Comparison(first, second, differences(first.inputs, second.inputs, same_place=same_place))
