"""The settings of the paper's recipe."""

from pydantic import Field

from garner_ray.recipes.paper import SAMPLE_SIZE, STEPS
from garner_ray.recipes.settings import SpectralNegatives


class Settings(SpectralNegatives):
    """The shared settings with the paper's defaults, and the degree of the graph that gives spectral negatives."""

    steps: int = Field(default=STEPS, ge=0)
    sample_size: int = Field(default=SAMPLE_SIZE, ge=2)
