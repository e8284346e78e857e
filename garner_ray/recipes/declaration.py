"""What a recipe must provide. The training loop, checkpoints and distributed training are shared by all recipes."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Protocol

if TYPE_CHECKING:
    import torch

    from garner_ray.execution.executor import Executor
    from garner_ray.recipes.inputs import CityInputs, Sampling
    from garner_ray.recipes.loop import RecipeModel
    from garner_ray.store.city import CityStore
    from garner_ray.store.manifest import Receipt

BASIS_PREFIX = "basis."
"""Name prefix of the tensors in a model file that hold its basis: its fitted preprocessing."""


class Sampler(Protocol):
    def __call__(self, step: int, rank: int) -> Any:
        """Return a worker's batch for a step. It may depend on nothing but the seed, the step and the rank."""

    @property
    def held_out(self) -> Sequence[Any]:
        """Validation batches, whose loss chooses the weights to keep. If there are none, the training loss does."""


class Method(Protocol):
    """The functions that a recipe's `method.py` module must have, in the order in which they are called."""

    def basis(self, executor: "Executor", inputs: "CityInputs", others: "dict[str, CityInputs]") -> bytes | None:
        """Fit the preprocessing to this city and `others`, and return it as safetensors; None if there is none."""

    def prepare(self, executor: "Executor", inputs: "CityInputs", basis: bytes | None) -> "Receipt":
        """Store what training and embedding will read. The other functions get this receipt as `prepared`."""

    def new_model(self, inputs: "CityInputs", prepared: "Receipt") -> "RecipeModel": ...

    def new_sampler(
        self, city: "CityStore", inputs: "CityInputs", prepared: "Receipt", sampling: "Sampling", device: "torch.device"
    ) -> Sampler: ...

    def embed(self, executor: "Executor", inputs: "CityInputs", prepared: "Receipt", fitted: "Receipt") -> "Receipt":
        """Embed every road with the model in `fitted`, and return a receipt with the `embeddings` table."""


@dataclass(frozen=True)
class Recipe:
    name: str
    load: Callable[[], Method]
    """Imports and returns the recipe's `method.py`. It is put off until needed, since it imports torch."""
    defaults: Mapping[str, Any] = field(default_factory=dict)
    """The recipe's own defaults for the `train` settings."""
    steps_for: Callable[[int], int] | None = None
    """Gives the number of steps for a number of roads. Required if `defaults` has no `steps`."""
    reads_columns: bool = False
    """Whether it reads every kind of input, and not only the paper's road attributes X and photo vectors C."""
    has_small_steps: bool = False
    """Whether its steps are so short that more CPU threads gain little, and all stall when one is preempted."""
    version: int = 1
    """Raise this whenever the same inputs would give another result, so that stored results are made again."""
    if_out_of_memory: str = ""
    """Advice to append to the error for a GPU that runs out of memory."""
