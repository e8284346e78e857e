"""What a recipe says about itself. The loop, the checkpoints and the distribution are common to all."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Protocol

if TYPE_CHECKING:
    import torch

    from garner_ray.recipes.inputs import CityInputs, Sampling
    from garner_ray.recipes.loop import RecipeModel
    from garner_ray.store.city import CityStore
    from garner_ray.store.manifest import Receipt
    from garner_ray.store.receipts import Tasks

BASIS_PREFIX = "basis."
"""Of the tensors in a model file that are its fitted preprocessing."""


class Sampler(Protocol):
    def __call__(self, step: int, rank: int) -> Any:
        """Return a worker's batch for a step. It may depend on nothing but the seed, the step and the rank."""

    @property
    def held_out(self) -> Sequence[Any]:
        """Validation batches, whose loss chooses the weights to keep. If there are none, the training loss does."""


class Method(Protocol):
    """A module. Each function gets what `prepare` returned as `prepared`."""

    def basis(self, tasks: "Tasks", inputs: "CityInputs", others: "dict[str, CityInputs]") -> bytes | None:
        """The preprocessing that is fitted to the cities that are trained on, as safetensors."""

    def prepare(self, tasks: "Tasks", inputs: "CityInputs", basis: bytes | None) -> "Receipt": ...

    def new_model(self, inputs: "CityInputs", prepared: "Receipt") -> "RecipeModel": ...

    def new_sampler(
        self, city: "CityStore", inputs: "CityInputs", prepared: "Receipt", sampling: "Sampling", device: "torch.device"
    ) -> Sampler: ...

    def embed(self, tasks: "Tasks", inputs: "CityInputs", prepared: "Receipt", fitted: "Receipt") -> "Receipt": ...


@dataclass(frozen=True)
class Recipe:
    name: str
    load: Callable[[], Method]
    """Imports the method, and with it torch."""
    defaults: Mapping[str, Any] = field(default_factory=dict)
    """For the training settings."""
    steps_for: Callable[[int], int] | None = None
    """From the number of roads, for a recipe whose `steps` have no default."""
    reads_columns: bool = False
    """Whether it takes every kind of input, or X and C alone."""
    has_small_steps: bool = False
    """More threads then gain little, and all stall whenever another program displaces one."""
    version: int = 1
    """Raise it whenever the same inputs would give another result."""
    if_out_of_memory: str = ""
