"""Garner with a loss that spreads the roads' vectors over the sphere."""

from torch import Tensor
from torch.nn import functional

from garner_ray import nn

_COMPARED_ROADS = 512


class UniformGarner(nn.Garner):
    """The paper's model, whose loss also penalises pairs of roads with like vectors."""

    class Settings(nn.Settings):
        uniformity: float = 0.1
        """The weight of the new term."""

    def loss(self, encodings: dict[str, nn.Encoding]) -> Tensor:
        roads = encodings["topology"].positives
        some = functional.normalize(roads[:: 1 + len(roads) // _COMPARED_ROADS])
        squared_distances = 2 - 2 * some @ some.T
        crowding = (-2 * squared_distances).exp().mean().log()
        weight: float = self.settings.uniformity
        return super().loss(encodings) + weight * crowding
