"""The paper's training batch: a uniform sample of roads, with every graph cut down to it."""

from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import torch

from garner_ray.arrays import Array
from garner_ray.recipes.paper.model import Batch
from garner_ray.recipes.parts import DIFFUSION, SIMILARITY, step_rng
from garner_ray.recipes.products import Propagation, SparseRows, to_device_together

if TYPE_CHECKING:
    from scipy import sparse


_BLOCK = 8


class Edges(NamedTuple):
    """In order of their targets."""

    targets: Array
    sources: Array
    weights: Array

    def above(self, other: "Edges", row_count: int) -> "Edges":
        return Edges(*map(np.concatenate, zip(self, other._replace(targets=other.targets + row_count), strict=True)))

    def transposed(self, column_count: int) -> "Edges":
        # NumPy sorts 16-bit numbers by radix.
        order = self.sources.astype(np.min_scalar_type(column_count)).argsort(kind="stable")
        return Edges(self.sources.take(order), self.targets.take(order), self.weights.take(order))

    def offsets(self, row_count: int) -> Array:
        """Each row's first edge."""
        counts = np.bincount(self.targets, minlength=row_count)
        return np.cumsum(counts) - counts


class BlockedGraph:
    """Each road's sources, padded to whole blocks, so that a sample's are gathered a block at a time.

    SciPy's slicing runs much Python between its kernels, and so holds the lock that the thread which feeds a GPU needs.
    """

    def __init__(self, graph: "sparse.csr_array", *, keep_weights: bool) -> None:
        """Without `keep_weights`, a cut is weighted as `graphs.matrices.normalise` would."""
        degrees = np.diff(graph.indptr)
        counts = -(-degrees // _BLOCK)
        self._firsts = np.concatenate([[0], np.cumsum(counts)])
        is_edge = np.repeat(
            np.tile([True, False], len(degrees)), np.column_stack([degrees, counts * _BLOCK - degrees]).ravel()
        )
        # The padding is a road beyond the last, which is in no sample.
        self._sources = np.full((self._firsts[-1], _BLOCK), graph.shape[1], dtype=np.int32)
        self._sources.ravel()[is_edge] = graph.indices
        self._weights = None
        if keep_weights:
            self._weights = np.zeros(len(is_edge), dtype=np.float32)
            self._weights[is_edge] = graph.data

    def cut(self, sample: Array, places: Array) -> Edges:
        """`graph[sample][:, sample]`. `places` has each road's place in the sample or -1, and then one more -1."""
        firsts = self._firsts.take(sample)
        counts = self._firsts.take(sample + 1) - firsts
        owners = np.repeat(np.arange(len(sample)), counts)
        blocks = (firsts + counts - np.cumsum(counts)).take(owners) + np.arange(len(owners))
        found = places.take(self._sources.take(blocks, axis=0).ravel())
        kept = np.flatnonzero(found >= 0)
        in_block = kept // _BLOCK
        targets, sources = owners.take(in_block), found.take(kept).astype(np.int64)
        if self._weights is not None:
            return Edges(targets, sources, self._weights.take((blocks.take(in_block) - in_block) * _BLOCK + kept))
        degrees = np.bincount(targets).take(targets) * np.bincount(sources).take(sources)
        return Edges(targets, sources, (degrees**-0.5).astype(np.float32))


class SubgraphSampler:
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

        `negative_graph` has self-loops. None is the `-sns` ablation: shuffled rows on the similarity graph.
        """
        self._features, self._size, self._seed = features, min(sample_size, len(features)), seed
        self._graphs = {view: BlockedGraph(graph, keep_weights=view == DIFFUSION) for view, graph in graphs.items()}
        self._negative_graph = None if negative_graph is None else BlockedGraph(negative_graph, keep_weights=False)

    def __call__(self, step: int, rank: int) -> Batch:
        rng = step_rng(self._seed, step, rank)
        sample = np.sort(rng.choice(len(self._features), self._size, replace=False))
        return self.batch(sample, rng.permutation(self._size))

    def _stacked(self, view: str, sample: Array, places: Array, shuffle: Array) -> Edges:
        positive = self._graphs[view].cut(sample, places)
        if view == SIMILARITY and self._negative_graph:
            return positive.above(self._negative_graph.cut(sample, places), len(sample))
        # M·H[shuffle] is M, with its columns renamed, times H.
        return positive.above(positive._replace(sources=shuffle.take(positive.sources)), len(sample))

    def batch(self, sample: Array, shuffle: Array) -> Batch:
        size, device = len(sample), self._features.device
        places = np.full(len(self._features) + 1, -1, dtype=np.min_scalar_type(-size))
        places[sample] = np.arange(size)
        stacked = [self._stacked(view, sample, places, shuffle) for view in self._graphs]
        turned = [edges.transposed(size) for edges in stacked]
        offsets = [edges.offsets(2 * size) for edges in stacked] + [edges.offsets(size) for edges in turned]
        roads, *parts = to_device_together([sample, *offsets, *(edges.sources for edges in stacked + turned)], device)
        weights = to_device_together([edges.weights for edges in stacked + turned], device)
        matrices = list(map(SparseRows, parts[: len(offsets)], parts[len(offsets) :], weights))
        graphs = map(Propagation, matrices[: len(stacked)], matrices[len(stacked) :])
        return Batch(self._features.index_select(0, roads), dict(zip(self._graphs, graphs, strict=True)))
