"""The settings of the garner recipe."""

from collections.abc import Iterator

from pydantic import Field

from garner_ray.recipes.pretrained.settings import FromNetwork
from garner_ray.recipes.settings import SpectralNegatives
from garner_ray.settings import Unused


class Settings(FromNetwork, SpectralNegatives):
    """The shared settings, the network to start from, and the weights of the views."""

    diffusion_weight: float = Field(default=0.5, ge=0)
    """The weight of the diffusion view, the First Law, in the loss and the embedding. The topology view has 1."""
    similarity_weight: float = Field(default=0.5, ge=0)
    """The weight of the similarity view, the Third Law, in the loss and the embedding."""

    def unused(self) -> Iterator[Unused]:
        yield from super().unused()
        if "aug" in self.ablation:
            reason = f"the ablation {self.ablation} has no similarity view. Leave it out"
            yield Unused(["similarity_weight"], "ablation", reason)
        if not self.similarity_weight:
            yield Unused(["negative_degree"], "similarity_weight", "the similarity view has no weight. Leave it out")
