"""Draws the paper's training batch: a uniform sample of roads, and the subgraph of each view among them."""

from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import torch

from garner_ray.arrays import Array
from garner_ray.recipes.paper.base import Batch
from garner_ray.recipes.parts import DIFFUSION, step_rng
from garner_ray.recipes.products import Propagation, to_device_together

if TYPE_CHECKING:
    from scipy import sparse

_BLOCK = 8


class Edges(NamedTuple):
    """A graph's weighted edges, sorted by target."""

    targets: Array
    sources: Array
    weights: Array

    def offsets(self, row_count: int) -> Array:
        """Return the index of each row's first edge, as in a CSR matrix."""
        counts = np.bincount(self.targets, minlength=row_count)
        return np.cumsum(counts) - counts


class BlockedGraph:
    """A graph whose adjacency lists are padded to whole blocks, so that a subgraph is gathered block by block.

    SciPy's slicing runs much Python between its kernels, and so holds the GIL, which the thread that feeds a GPU needs.
    """

    def __init__(self, graph: "sparse.csr_array", *, keep_weights: bool) -> None:
        """Unless `keep_weights` is set, each subgraph is normalised as by `graphs.matrices.normalise`."""
        degrees = np.diff(graph.indptr)
        counts = -(-degrees // _BLOCK)
        self._first_blocks = np.concatenate([[0], np.cumsum(counts)])
        edges_and_padding = np.column_stack([degrees, counts * _BLOCK - degrees]).ravel()
        is_edge = np.repeat(np.tile([True, False], len(degrees)), edges_and_padding)
        # The padding is a road beyond the last, which is in no sample.
        self._sources = np.full((self._first_blocks[-1], _BLOCK), graph.shape[1], dtype=np.int32)
        self._sources.ravel()[is_edge] = graph.indices
        self._weights = None
        if keep_weights:
            self._weights = np.zeros(len(is_edge), dtype=np.float32)
            self._weights[is_edge] = graph.data

    def subgraph(self, sample: Array, places: Array) -> Edges:
        """Return `graph[sample][:, sample]`. `places` has each road's index in the sample or -1, and a final -1."""
        firsts = self._first_blocks.take(sample)
        counts = self._first_blocks.take(sample + 1) - firsts
        # The sampled roads' blocks, one after another, and for each the index in the sample of its road.
        owners = np.repeat(np.arange(len(sample)), counts)
        blocks = (firsts + counts - np.cumsum(counts)).take(owners) + np.arange(len(owners))
        found = places.take(self._sources.take(blocks, axis=0).ravel())
        kept = np.flatnonzero(found >= 0)
        in_block = kept // _BLOCK
        targets = owners.take(in_block)
        sources = found.take(kept).astype(np.int64)
        if self._weights is not None:
            edge_numbers = (blocks.take(in_block) - in_block) * _BLOCK + kept
            return Edges(targets, sources, self._weights.take(edge_numbers))
        degrees = np.bincount(targets).take(targets) * np.bincount(sources).take(sources)
        return Edges(targets, sources, (degrees**-0.5).astype(np.float32))


class SubgraphSampler:
    """Draws roads uniformly from the whole city, and cuts each view's graph down to them."""

    held_out = ()

    def __init__(
        self,
        features: torch.Tensor,
        graphs: dict[str, "sparse.csr_array"],
        negative_graph: "sparse.csr_array | None",
        sample_size: int,
        seed: int,
    ) -> None:
        """`features` is `[X, C]` of every road, on the training device.

        `negative_graph` has self-loops. With None, the `-sns` ablation, similarity's negatives are shuffled rows.
        """
        self._features = features
        self._size = min(sample_size, len(features))
        self._seed = seed
        self._graphs = {view: BlockedGraph(graph, keep_weights=view == DIFFUSION) for view, graph in graphs.items()}
        self._negative_graph = None if negative_graph is None else BlockedGraph(negative_graph, keep_weights=False)

    def __call__(self, step: int, rank: int) -> Batch:
        rng = step_rng(self._seed, step, rank)
        sample = np.sort(rng.choice(len(self._features), self._size, replace=False))
        return self.batch(sample, rng.permutation(self._size))

    def batch(self, sample: Array, shuffle: Array) -> Batch:
        """Return the batch of the roads in `sample`. `shuffle` is the permutation of them that gives negatives."""
        size = len(sample)
        device = self._features.device
        places = np.full(len(self._features) + 1, -1, dtype=np.min_scalar_type(-size))
        places[sample] = np.arange(size)
        blocked = [*self._graphs.values(), *([self._negative_graph] if self._negative_graph else [])]
        cut = [graph.subgraph(sample, places) for graph in blocked]
        indices = [sample, shuffle, *(edges.offsets(size) for edges in cut), *(edges.sources for edges in cut)]
        roads, order, *offsets_and_sources = to_device_together(indices, device)
        weights = to_device_together([edges.weights for edges in cut], device)
        graphs = list(map(Propagation, offsets_and_sources[: len(cut)], offsets_and_sources[len(cut) :], weights))
        random_graph = graphs.pop() if self._negative_graph else None
        by_view = dict(zip(self._graphs, graphs, strict=True))
        return Batch(self._features.index_select(0, roads), by_view, order, random_graph)
