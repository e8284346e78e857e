"""What differs between recipes. The loop, the checkpoints and the distribution are common to all."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Protocol

from garner_ray.store.city import CityStore
from garner_ray.store.manifest import Receipt
from garner_ray.training.inputs import CityInputs
from garner_ray.training.settings import TrainSettings

if TYPE_CHECKING:
    import torch

    from garner_ray.runtime.tasks import Tasks


class Recipe(Protocol):
    """A module. Each function gets what `prepare` returned as `prepared`."""

    def basis(self, tasks: "Tasks", inputs: CityInputs, others: dict[str, CityInputs]) -> bytes | None:
        """The preprocessing that is fitted to the cities that are trained on, as safetensors."""

    def prepare(self, tasks: "Tasks", inputs: CityInputs, basis: bytes | None) -> Receipt: ...

    def new_model(self, inputs: CityInputs) -> Any: ...

    def new_sampler(
        self, city: CityStore, inputs: CityInputs, prepared: Receipt, settings: TrainSettings, device: "torch.device"
    ) -> Callable[[int, int], Any]: ...

    def embed(self, tasks: "Tasks", inputs: CityInputs, prepared: Receipt, fitted: Receipt) -> Receipt: ...


def recipe_named(name: str) -> Recipe:
    from garner_ray.training import multiscale, paper

    if name == "paper":
        return paper
    return multiscale
