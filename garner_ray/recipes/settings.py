"""The settings that all recipes share, and the base classes with which a recipe declares its own."""

from collections.abc import Iterator
from typing import Annotated, Any, Literal

from pydantic import Field

from garner_ray.settings import Option, Section, Unused

DEFAULT_DIM = 512


class Training(Section):
    """The settings that every recipe reads."""

    steps: Annotated[int | None, Option("--steps")] = Field(default=None, ge=0)
    """The most training steps. Raising it continues the last training. 0 gives the untrained model."""
    workers: Annotated[int | None, Option("--workers")] = Field(default=None, ge=1)
    """The number of data-parallel training workers. By default, as many GPUs as are useful, or one CPU worker."""
    seed: Annotated[int, Option("--seed")] = Field(default=0, ge=0, lt=2**63)
    """Random seed for the initial weights and for sampling."""
    dim: Annotated[int, Option("--dim")] = Field(default=DEFAULT_DIM, ge=2, le=4096)
    """The width of the embeddings."""
    sample_size: int = Field(default=256, ge=2)
    """The number of roads that each worker samples in each step."""
    learning_rate: float = Field(default=0.001, gt=0)
    """The optimiser's learning rate."""
    patience: int = Field(default=999, ge=1)
    """Early stopping: training ends after this many steps without a lower loss."""
    ablation: Literal["none", "sns", "sns-aug", "sns-aug-svi"] = "none"
    """Parts of the paper's method to omit: spectral negatives (sns), the similarity view (aug) and photos (svi)."""


class RecipeSettings(Training):
    """The base of a recipe's `Settings`. Each field that it adds becomes a `train` setting that others refuse."""

    @property
    def start(self) -> str | None:
        """The model to start from, or None to start from random weights."""
        return None

    @property
    def own_start(self) -> str | None:
        """The model to start from if the user chose one, and None otherwise."""
        return None

    @property
    def trains(self) -> bool:
        """Whether training runs. If not, the model that it starts from is used as it is."""
        return True

    @property
    def is_pretraining(self) -> bool:
        """Whether this is a long run for other cities to start from. It learns the maps' tags, at a decaying rate."""
        return False

    def implied_inputs(self) -> dict[str, Any]:
        """Return settings to record with the result, where their values alone do not tell two results apart."""
        return {}

    def unused(self) -> Iterator[Unused]:
        """Yield the settings that the others leave without effect, by their names within `train`."""
        yield from ()


class SpectralNegatives(RecipeSettings):
    """The settings of a recipe that uses spectral negative sampling."""

    negative_degree: int = Field(default=22, ge=2, le=256, multiple_of=2)
    """The degree of the random regular graph that gives spectral negatives."""

    @property
    def has_spectral_negatives(self) -> bool:
        """Whether spectral negatives are in use. Every ablation leaves them out."""
        return self.ablation == "none"

    def unused(self) -> Iterator[Unused]:
        yield from super().unused()
        if not self.has_spectral_negatives:
            reason = f"the ablation {self.ablation} has no spectral negatives. Leave it out"
            yield Unused(["negative_degree"], "ablation", reason)
