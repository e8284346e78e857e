"""Spreads values over the road network, and builds the diffusion graph (personalised PageRank) with no n × n matrix.

Twenty rounds carry a road's mass twenty hops at most. So a few neighbouring roads at a time are diffused as a
small dense block over the roads within their reach.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np
from scipy import sparse

from garner_ray.arrays import Array
from garner_ray.graphs.matrices import row_means

ROUNDS = 20
RESTART = 0.2
THRESHOLD = 0.01
_BLOCK_ROADS = 96


class GraphRows(Protocol):
    """A graph whose rows can be read by index, such as a SciPy matrix or a `ShardedGraph`."""

    def __getitem__(self, rows: Array, /) -> sparse.csr_array: ...


def neighbourhood(graph: GraphRows, seeds: Array, hops: int) -> tuple[Array, sparse.csr_array, list[int]]:
    """Return the roads within `hops` of `seeds`, nearest first; their subgraph; and how many are within each hop."""
    rings = [seeds]
    pieces = [graph[seeds]]
    places = np.full(pieces[0].shape[1], -1, dtype=np.int32)
    places[seeds] = np.arange(len(seeds))
    reach = [len(seeds)]
    for _ in range(hops):
        ring = np.unique(pieces[-1].indices[places[pieces[-1].indices] < 0])
        places[ring] = reach[-1] + np.arange(len(ring))
        reach.append(reach[-1] + len(ring))
        if len(ring):
            rings.append(ring)
            pieces.append(graph[ring])
    rows = sparse.vstack(pieces, format="csr")
    columns = places[rows.indices]  # -1 for a road beyond the last ring. Its edges are dropped.
    local = sparse.csr_array((rows.data * (columns >= 0), columns.clip(0), rows.indptr), shape=(reach[-1],) * 2)
    local.eliminate_zeros()
    return np.concatenate(rings), local, reach


def _diffuse_block(reversed_topology: sparse.csr_array, seeds: Array, road_count: int) -> sparse.csr_array:
    """Return the diffusion rows of a few `seeds`: their PageRank mass, thresholded and min-max scaled."""
    roads, local, reach = neighbourhood(reversed_topology, seeds, ROUNDS)
    local.data *= 1 - RESTART
    mass = np.eye(len(seeds), dtype=np.float32)  # [roads reached, seeds]
    diagonal = np.arange(len(seeds))
    for hop in range(ROUNDS):
        end = local.indptr[reach[hop]]
        parts = (local.data[:end], local.indices[:end], local.indptr[: reach[hop] + 1])
        mass = sparse.csc_array(parts, shape=(reach[hop + 1], reach[hop])) @ mass
        mass[diagonal, diagonal] += RESTART

    reached, seed = np.nonzero(mass >= THRESHOLD)
    # A column's minimum is 0 unless the road reaches the whole of a tiny network.
    is_dense = np.bincount(seed, minlength=len(seeds)) == road_count
    lowest = mass.min(axis=0) * is_dense if is_dense.any() else np.zeros(len(seeds), np.float32)
    span = np.maximum(mass.max(axis=0) - lowest, 1e-12)
    weights = (mass[reached, seed] - lowest[seed]) / span[seed]
    return sparse.csr_array((weights, (seed, roads[reached])), shape=(len(seeds), reversed_topology.shape[1]))


def diffuse(reversed_topology: GraphRows, rows: Array) -> sparse.csr_array:
    """Return the given rows of the diffusion graph. `reversed_topology` is the transpose of `norm(A)`."""
    road_count = reversed_topology[rows[:1]].shape[1]
    halo, local, _ = neighbourhood(reversed_topology, rows, ROUNDS)
    blocks = np.array_split(np.arange(len(rows)), -(-len(rows) // _BLOCK_ROADS))
    found = sparse.vstack([_diffuse_block(local, block, road_count) for block in blocks], format="csr")
    found.eliminate_zeros()
    return sparse.csr_array((found.data, halo[found.indices], found.indptr), (len(rows), road_count)).sorted_indices()


@dataclass(frozen=True)
class UndirectedTopology:
    """The undirected topology, whose rows average each road with the roads that it links to or from."""

    topology: GraphRows
    reversed_topology: GraphRows

    def __getitem__(self, rows: Array) -> sparse.csr_array:
        return row_means(((self.topology[rows] + self.reversed_topology[rows]) > 0).astype(np.float32))


def smooth(graph: sparse.csr_array, values: Array, hops: Sequence[int], reach: Sequence[int] | None = None) -> Array:
    """Return `values` multiplied by `graph` each number of `hops` times, with the results side by side.

    Given the `reach` from `neighbourhood`, it returns only the seeds' rows, and computes only what they depend on.
    """
    reach = reach or [len(values)] * (max(hops) + 1)
    found = []
    for hop in range(max(hops) + 1):
        if hop:
            count = reach[max(hops) - hop]
            end = graph.indptr[count]
            parts = (graph.data[:end], graph.indices[:end], graph.indptr[: count + 1])
            values = sparse.csr_array(parts, shape=(count, len(values))) @ values
        if hop in hops:
            found.append(values[: reach[0]])
    return np.hstack(found)
