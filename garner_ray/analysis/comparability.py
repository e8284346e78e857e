"""The one rule for whether two sets of vectors can be compared. `diff`, `types`, `predict` and predictors use it."""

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

    @property
    def why_not(self) -> str | None:
        """Why the vectors cannot be compared as they are, or None if they can."""
        names = f"{self.first.owner} and {self.second.owner}"
        if self.differences:
            return f"the inputs of {names} differ: {self.differences[0].text}"
        return None if self.shares_space else f"{names} have different models"

    def require_same_network(self) -> None:
        """Raise an error if the two sides differ in their kind of network, as one for walking and one for driving."""
        other_network = next((one for one in self.differences if not one.without), None)
        if other_network:
            raise GarnerError(
                f"{self.first.owner} and {self.second.owner} are different kinds of network, so their vectors cannot "
                f"be compared: {other_network.text}. Build both with one --network."
            )

    def require_same_kind_of_city(self, first: CityStore) -> None:
        """Raise an error if the two sides differ in their kind of network or in their vector space.

        Leaving out inputs can mend neither. `first` is the first side's city.
        """
        names = f"{self.first.owner} and {self.second.owner}"
        self.require_same_network()
        if not self.shares_space:
            raise GarnerError(
                f"{names} have different models, so their vectors cannot be compared. "
                f"Run: garner train {first.options()} --model {self.second.owner}"
            )


def compare(first: VectorSpace, second: VectorSpace, *, same_place: bool = False) -> Comparison:
    """Compare two sets of vectors. Those of the `same_place` are two versions of one city."""
    if first.inputs is None or second.inputs is None:
        return Comparison(first, second, [])
    return Comparison(first, second, differences(first.inputs, second.inputs, same_place=same_place))
