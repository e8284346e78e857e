"""The settings of the pretrained recipe, and of any other that starts from its network."""

from collections.abc import Iterator
from typing import Annotated, Any

from garner_ray.recipes.pretrained import SHIPPED_MODEL, TUNING_STEPS
from garner_ray.recipes.settings import RecipeSettings
from garner_ray.settings import Option, Unused

_HOW_TO_TRAIN = ("steps", "workers", "sample_size", "learning_rate", "patience")


class FromNetwork(RecipeSettings):
    """The settings of a recipe that starts from a pretrained network."""

    pretrained: Annotated[str | None, Option("--pretrained", "FILE|hf://OWNER/NAME", affects_result=False)] = None
    """The network to start from, in place of the one that comes with garner-ray: a file, or a Hugging Face model."""

    @property
    def start(self) -> str | None:
        return self.pretrained or SHIPPED_MODEL

    @property
    def own_start(self) -> str | None:
        return self.pretrained and self.start


class Settings(FromNetwork):
    """The shared settings, and whether to start from a pretrained network or from random weights."""

    from_scratch: bool = False
    """Whether to train a new network, which also learns the tags and land use of the maps, as `pretrain` does."""

    @property
    def start(self) -> str | None:
        if self.from_scratch or self.steps == 0:
            return None
        return super().start

    @property
    def _chosen(self) -> list[str]:
        """The names of the training settings that the user gave."""
        return [name for name in _HOW_TO_TRAIN if name in self.model_fields_set and getattr(self, name) is not None]

    @property
    def trains(self) -> bool:
        """Whether training runs. A pretrained network is tuned only if the user gave a training setting."""
        return not self.start or bool(self._chosen)

    @property
    def is_pretraining(self) -> bool:
        return self.from_scratch

    def implied_inputs(self) -> dict[str, Any]:
        """Record the tuning steps if settings were given at their defaults, which would look like no tuning."""
        defaults = Settings()
        has_defaults_alone = all(getattr(self, name) == getattr(defaults, name) for name in self._chosen)
        return {"steps": TUNING_STEPS} if self.start and self._chosen and has_defaults_alone else {}

    def unused(self) -> Iterator[Unused]:
        if not self.start:
            cause = "from_scratch" if self.from_scratch else "steps"
            yield Unused(["pretrained"], cause, f"train.{cause} asks for random weights. Leave out one of them")
