"""What the paper's model has in common with a researcher's own: its widths, its batch, and how it embeds."""

from abc import abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any, ClassVar

from torch import Tensor

from garner_ray.recipes.loop import OptimiserSettings, RecipeModel
from garner_ray.recipes.parts import VIEWS
from garner_ray.recipes.products import Propagation

if TYPE_CHECKING:
    from garner_ray.recipes.paper import settings as paper


@dataclass(frozen=True)
class Shape:
    """The widths of X, of C (0 without photos), of their two parts of H and of Z, and the views that are in use."""

    attribute_dim: int
    image_dim: int
    attribute_hidden: int = 256
    image_hidden: int = 256
    embedding_dim: int = 512
    views: tuple[str, ...] = VIEWS


@dataclass(frozen=True)
class Batch:
    """A uniform sample of n roads, and each view's graph among them."""

    features: Tensor
    """`[X, C]`, as `[n, attribute_dim + image_dim]`."""
    graphs: dict[str, Propagation]
    """M_v for each view, `[n, n]`. `graph @ rows` sums each road's weighted neighbours."""
    shuffle: Tensor
    """A random permutation of the n roads, for negatives."""
    random_graph: Propagation | None
    """A random regular graph cut down to the sample, for spectral negatives. None if an ablation leaves those out."""


class _PaperSettings:
    """Gives the paper's `Settings` on first use, so that the model itself runs on a machine that has only torch."""

    def __get__(self, *_: object) -> "type[paper.Settings]":
        from garner_ray.recipes.paper.settings import Settings

        return Settings


class RoadModel(RecipeModel):
    """The base of a recipe that learns from X, C and the three graphs. A subclass writes `forward` and `embed`."""

    Settings: ClassVar[Any] = _PaperSettings()
    """The recipe's settings. Each field that a subclass adds becomes a `train` setting."""

    def __init__(self, shape: Shape, settings: "paper.Settings | None" = None) -> None:
        super().__init__()
        self.shape: Shape = shape
        if settings:
            self.settings = settings

    @cached_property
    def settings(self) -> Any:
        """The settings that the model was made with, or else its defaults."""
        return self.Settings()

    @abstractmethod
    def forward(self, batch: Batch) -> Tensor:
        """Return the loss on a sample of roads, as a scalar."""

    @abstractmethod
    def embed(self, features: Tensor, graphs: Mapping[str, Propagation]) -> Tensor:
        """Return `[n, embedding_dim]` vectors, given `[X, C]` and the graphs of all the city's n roads."""

    def optimiser_settings(self) -> OptimiserSettings:
        """Return plain Adam's settings, as in the paper."""
        return OptimiserSettings(weight_decay=0, learning_rate_scales={})
