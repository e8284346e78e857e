"""What a recipe must provide. The training loop, checkpoints and distributed training are shared by all recipes."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from importlib import import_module
from typing import TYPE_CHECKING, Any, Protocol, cast

if TYPE_CHECKING:
    import torch

    from garner_ray.arrays import Array
    from garner_ray.execution.executor import Executor
    from garner_ray.recipes.inputs import CityInputs
    from garner_ray.recipes.loop import RecipeModel
    from garner_ray.recipes.settings import RecipeSettings
    from garner_ray.store.city import CityStore
    from garner_ray.store.manifest import Receipt, StoredFile

BASIS_PREFIX = "basis."
"""Name prefix of the tensors in a model file that hold its basis: its fitted preprocessing."""


class Sampler(Protocol):
    """A source of training batches for one city."""

    def __call__(self, step: int, rank: int) -> Any:
        """Return a worker's batch for a step. It may depend on nothing but the seed, the step and the rank."""

    @property
    def held_out(self) -> Sequence[Any]:
        """Validation batches, whose loss chooses the weights to keep. If there are none, the training loss does."""


class Embedding(Protocol):
    """The functions of a recipe's `method.py` that embed a city with a finished model."""

    def prepare(self, executor: "Executor", inputs: "CityInputs", basis: bytes | None) -> "Receipt":
        """Store what training and embedding will read. The other functions get this receipt as `prepared`."""

    def embed(self, executor: "Executor", inputs: "CityInputs", prepared: "Receipt", fitted: "Receipt") -> "Receipt":
        """Embed every road with the model in `fitted`, and return a receipt with the `embeddings` table."""


class Method(Embedding, Protocol):
    """All the functions of the `method.py` of a recipe that trains. `settings` are of the recipe's own class.

    Training calls them in this order: `basis`, `prepare`, `new_model`, `new_sampler`, `after_training` and `embed`.
    `start` is the model file that the settings say to start from, if any.
    """

    def basis(
        self, executor: "Executor", cities: "dict[str, CityInputs]", settings: Any, start: bytes | None
    ) -> bytes | None:
        """Fit the preprocessing to the cities, and return it as safetensors. Return None if there is none."""

    def new_model(self, inputs: "CityInputs", prepared: "Receipt", settings: Any, start: bytes | None) -> "RecipeModel":
        """Return the model as it is before the first step."""

    def new_sampler(
        self, city: "CityStore", inputs: "CityInputs", prepared: "Receipt", settings: Any, device: "torch.device"
    ) -> Sampler:
        """Return the source of one city's batches, which it puts on `device`."""

    def after_training(
        self,
        executor: "Executor",
        model_file: "StoredFile",
        cities: "dict[str, tuple[CityInputs, Receipt]]",
        settings: Any,
    ) -> "dict[str, Array]":
        """Return any further tensors for the model file that are fitted to the trained weights."""

    def road_arrays(
        self, executor: "Executor", inputs: "CityInputs", prepared: "Receipt", model: "dict[str, Array]"
    ) -> "dict[str, Array]":
        """Return all that `new_module` needs of the city's roads, given the tensors of the model file."""

    def new_module(
        self, card: dict[str, Any], model: "dict[str, Array]", roads: "dict[str, Array]"
    ) -> "torch.nn.Module":
        """Return a module that maps a vector of road numbers to the embeddings that `embed` gives, with gradients."""


@dataclass(frozen=True)
class Recipe:
    """A recipe's description. Its modules are imported only when they are needed, since torch takes seconds to load."""

    name: str
    package: str
    """The package that has the recipe's `method.py`, `settings.py` and `example.py`."""
    defaults: Mapping[str, Any] = field(default_factory=dict)
    """The recipe's own defaults for the settings that all recipes share."""
    steps_for: Callable[[int, int], int] | None = None
    """Gives the number of steps from that of roads and of roads with photos. Required if `defaults` has none."""
    is_retired: bool = False
    """Whether it only embeds with the models that an earlier release trained. It then has a `method.py` alone."""
    reads_columns: bool = False
    """Whether it reads every kind of input, and not only the paper's road attributes X and photo vectors C."""
    weighs_photos: bool = False
    """Whether it reads each road's photos weighted by their distance and quality, in place of their plain mean."""
    makes_networks: bool = False
    """Whether its models hold a neural network that other models can start from, with `--pretrained`."""
    shared_kinds: frozenset[str] = frozenset()
    """Cities get comparable vectors if they have only these kinds of input, and use the same network untuned."""
    has_small_steps: bool = False
    """Whether its steps are so short that more CPU threads gain little, and all stall when one is preempted."""
    version: int = 1
    """Raise this whenever the same inputs would give another result, so that stored results are made again."""
    if_out_of_memory: str = ""
    """Advice to append to the error for a GPU that runs out of memory."""
    code_id: str | None = None
    """For a user's recipe, a checksum of its code. It takes the place of `version`."""
    why_absent: str = ""
    """If the recipe cannot be loaded here, the reason and what to do."""

    def card(self, settings: "RecipeSettings") -> dict[str, Any]:
        """Return any further entries for the card of a model that is trained with these settings."""
        return {}

    def load(self) -> Method:
        """Return the recipe's `method.py`."""
        return cast(Method, import_module(f"{self.package}.method"))

    @property
    def settings(self) -> "type[RecipeSettings]":
        """The class that declares the recipe's settings."""
        if self.is_retired:
            return cast("type[RecipeSettings]", import_module("garner_ray.recipes.settings").RecipeSettings)
        return cast("type[RecipeSettings]", import_module(f"{self.package}.settings").Settings)

    def example(self, device: "torch.device", *, full_size: bool = False) -> "tuple[RecipeModel, Sampler]":
        """Return a model and a sampler of synthetic data, to check a device with. They need only torch and NumPy."""
        model, sampler = import_module(f"{self.package}.example").example(device, full_size=full_size)
        return model, sampler
