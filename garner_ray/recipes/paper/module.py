"""The paper's model together with a city's features and graphs, as a torch module that embeds any of its roads."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from garner_ray.arrays import Array
from garner_ray.recipes.paper.base import Shape
from garner_ray.recipes.paper.model import Garner
from garner_ray.recipes.parts import Constants
from garner_ray.recipes.products import Propagation


def shape_in(card: dict[str, Any]) -> Shape:
    """Return the shape that a model card records."""
    shape = Shape(**card["shape"])
    return replace(shape, views=tuple(shape.views))


class CityGraphs(Constants):
    """A city's `[X, C]` and its graphs, from the arrays of `method.whole_city`."""

    def __init__(self, arrays: dict[str, Array], views: Iterable[str]) -> None:
        super().__init__(arrays)
        self.views = list(views)

    @property
    def features(self) -> Tensor:
        """`[X, C]` of every road."""
        return self["features"]

    def graphs(self) -> dict[str, Propagation]:
        """Return each view's whole graph."""
        return {
            view: Propagation(self[f"{view}.starts"][:-1], self[f"{view}.sources"], self[f"{view}.weights"])
            for view in self.views
        }

    def edges_into(self, view: str, roads: Tensor) -> Propagation:
        """Return the rows of a view's graph that belong to `roads`."""
        starts = self[f"{view}.starts"]
        counts = starts[roads + 1] - starts[roads]
        offsets = counts.cumsum(0) - counts
        edges = (starts[roads] - offsets).repeat_interleave(counts)
        edges = edges + torch.arange(len(edges), device=edges.device)
        return Propagation(offsets, self[f"{view}.sources"][edges], self[f"{view}.weights"][edges])


class PaperModule(nn.Module):
    """Embeds some roads from their neighbours alone, which is all that the one-layer encoders read."""

    def __init__(self, model: Garner, city: CityGraphs) -> None:
        super().__init__()
        self.model = model
        self.city = city
        # The critics serve only the paper's loss, and data-parallel training would wait for their gradients.
        for critic in model.critics.values():
            critic.requires_grad_(False)

    def forward(self, roads: Tensor) -> Tensor:
        graphs = {view: self.city.edges_into(view, roads) for view in self.city.views}
        sources = [graph.sources for graph in graphs.values()]
        neighbours, renumbered = torch.cat(sources).unique(return_inverse=True)
        for view, numbers in zip(self.city.views, renumbered.split(list(map(len, sources))), strict=True):
            graphs[view] = replace(graphs[view], sources=numbers)
        return self.model.embed(self.city.features[neighbours], graphs)
