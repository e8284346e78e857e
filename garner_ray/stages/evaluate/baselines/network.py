"""A city's whole road network in memory, and the layers and training loop that the baselines share."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np
import shapely
import torch
from scipy import sparse
from torch import Tensor

from garner_ray.arrays import Array
from garner_ray.geo.lines import local_plane, road_lines
from garner_ray.graphs.matrices import normalise, with_self_loops
from garner_ray.graphs.sharded import ShardedGraph
from garner_ray.recipes.products import Propagation
from garner_ray.stages.graphs import Graphs
from garner_ray.stages.roads import Roads
from garner_ray.store.city import CityStore

DIM = 512


@dataclass(frozen=True)
class Network:
    """A city's roads, with their attributes, photos, links and geometry. Row i of each is road i."""

    attributes: Array
    photos: Array
    """C: each road's mean photo vector. It has no columns in a city without photos."""
    topology: sparse.csr_array
    """The normalised adjacency matrix, `[target, source]`, with self-loops."""
    lines: Array
    """Each road's geometry, projected to metres."""
    highway: Array

    def __len__(self) -> int:
        return len(self.attributes)

    @cached_property
    def links(self) -> sparse.csr_array:
        """The directed `[target, source]` adjacency matrix, with weights of 1 and no self-loops."""
        links = (self.topology > 0).astype(np.float32)
        return (sparse.triu(links, 1) + sparse.tril(links, -1)).tocsr()

    @cached_property
    def neighbours(self) -> sparse.csr_array:
        """The symmetric adjacency matrix: every link in both directions, without self-loops."""
        return self.links.maximum(self.links.T).tocsr()

    @cached_property
    def bearings(self) -> Array:
        """Each road's direction from its start to its end, in radians clockwise from north."""
        start, end = (shapely.get_coordinates(shapely.get_point(self.lines, place)) for place in (0, -1))
        bearings: Array = np.arctan2(*(end - start).T)
        return bearings


def read_network(city: CityStore, roads: Roads, graphs: Graphs) -> Network:
    """Read all of a city's shards into one `Network`."""
    features = graphs.features(roads)
    split = len(roads.vocabulary)
    rows = np.concatenate([features.rows(city, shard) for shard in range(len(features.attributes))])
    table = city.read_tables(roads.roads, ["highway", "geometry"])
    lines = road_lines(table)
    return Network(
        attributes=rows[:, :split].copy(),
        photos=rows[:, split:],
        topology=ShardedGraph(city, roads.topology).whole(),
        lines=shapely.transform(lines, local_plane(lines), interleaved=False),
        highway=table["highway"].fill_null("").to_numpy(zero_copy_only=False),
    )


class _Convolve(torch.autograd.Function):
    """`M @ rows` for a constant M, with the gradient `Mᵀ @ gradient`: twice as fast as autograd, which sorts M's edges.

    It saves no activation and its backward pass is itself, so it may be used again and differentiated to any order.
    """

    @staticmethod
    def forward(context: Any, matrix: Propagation, transposed: Propagation, rows: Tensor) -> Tensor:
        context.matrix = matrix
        context.transposed = transposed
        return matrix @ rows.detach()

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> Any:
        return None, None, _Convolve.apply(context.transposed, context.matrix, gradient.contiguous())  # type: ignore[no-untyped-call]


def convolution(edges: sparse.csr_array) -> Callable[[Tensor], Tensor]:
    """Return a differentiable function that propagates rows over these edges, as a GCN layer does."""
    normalised = normalise(with_self_loops(edges))
    matrix = Propagation.of(normalised, torch.device("cpu"))
    transposed = Propagation.of(normalised.T.tocsr(), torch.device("cpu"))
    return partial(_Convolve.apply, matrix, transposed)


def minimise(
    parameters: Iterable[Tensor], loss: Callable[[], Tensor], *, steps: int, rate: float, is_sparse: bool = False
) -> None:
    """Minimise `loss` with Adam. Set `is_sparse` for embedding tables, whose gradients are sparse."""
    adam = torch.optim.SparseAdam if is_sparse else torch.optim.Adam
    optimiser: torch.optim.Optimizer = adam(list(parameters), lr=rate)
    for _ in range(steps):
        optimiser.zero_grad()
        loss().backward()
        optimiser.step()


def attend(scores: Tensor, messages: Tensor, targets: Tensor, count: int) -> Tensor:
    """Average each target's `[edges, heads, d]` messages by the softmax of their scores. Return `[count, heads·d]`."""
    empty = scores.new_zeros(count, scores.shape[1])
    highest = empty.scatter_reduce(0, targets[:, None].expand_as(scores), scores.detach(), "amax", include_self=False)
    weights = (scores - highest[targets]).exp()
    sums = messages.new_zeros(count, *messages.shape[1:]).index_add(0, targets, weights[..., None] * messages)
    return (sums / empty.index_add(0, targets, weights)[..., None]).flatten(1)
