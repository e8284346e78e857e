"""The settings of the paper's recipe."""

from garner_ray.recipes.settings import SpectralNegatives


class Settings(SpectralNegatives):
    """The shared settings, and the degree of the graph that gives spectral negatives."""
