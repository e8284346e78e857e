"""Estimates closeness and betweenness centrality from the shortest-path trees of a sample of roads."""

import numpy as np
from scipy.sparse import csgraph, csr_array, vstack

from garner_ray.arrays import Array
from garner_ray.graphs.sharded import ShardedGraph

# SciPy returns a dense row for each source, so the size of a batch is limited in matrix entries too.
_BATCH_ENTRIES = 2_000_000
_BATCH_SOURCES = 64


def _subtree_sizes(parents: Array) -> Array:
    """Return each node's subtree size in a forest, by pointer jumping. A root's parent is -1."""
    sizes = np.ones(len(parents))
    nodes = np.flatnonzero(parents >= 0)
    above = parents.copy()
    while len(nodes):
        ancestors = above[nodes]
        sizes += np.bincount(ancestors, sizes[nodes], len(sizes))
        above[nodes] = above[ancestors]
        nodes = nodes[above[nodes] >= 0]
    return sizes


def _sums_of_trees(costs: csr_array, sources: Array, limit: float) -> Array:
    """Return what `path_sums` does, for one batch of sources, from their shortest-path trees."""
    count = costs.shape[0]
    cost, predecessors = csgraph.dijkstra(costs, indices=sources, limit=limit, return_predecessors=True)
    # A source has no predecessor, so it is left out of its own tree.
    reached = np.flatnonzero(predecessors >= 0)
    numbers = np.full(predecessors.size, -1, dtype=np.int32)
    numbers[reached] = np.arange(len(reached))
    roads = reached % count
    parents = numbers[reached - roads + predecessors.ravel()[reached]]
    source_counts = np.bincount(roads, minlength=count)
    total_costs = np.bincount(roads, cost.ravel()[reached], count)
    paths_through = np.bincount(roads, _subtree_sizes(parents) - 1, count)
    return np.column_stack([source_counts, total_costs, paths_through])


def path_sums(costs: csr_array, sources: Array, limit: float) -> Array:
    """Return `[roads, 3]`: how many `sources` reach a road within `limit`, their total cost, and the paths through it.

    `costs` is a `[from, to]` matrix. This is fastest when consecutive sources lie near each other.
    """
    sums = np.zeros((costs.shape[0], 3))
    for start in range(0, len(sources), _BATCH_SOURCES):
        batch = sources[start : start + _BATCH_SOURCES]
        near = np.flatnonzero(np.isfinite(csgraph.dijkstra(costs, indices=batch, limit=limit, min_only=True)))
        local = costs[near][:, near]
        batch_size = max(1, _BATCH_ENTRIES // len(near))
        for first in range(0, len(batch), batch_size):
            sums[near] += _sums_of_trees(local, np.searchsorted(near, batch[first : first + batch_size]), limit)
    return sums


def within_reach(costs: ShardedGraph, shards: list[int], sources: Array, limit: float) -> tuple[Array, csr_array]:
    """Load shards until no path within `limit` leaves them. Return their roads and neighbours, and the subgraph."""
    loaded = set(shards)
    starts = costs.starts
    while True:
        rows = np.concatenate([np.arange(starts[shard], starts[shard + 1]) for shard in sorted(loaded)])
        links = vstack([costs.shard(shard) for shard in sorted(loaded)], format="coo")
        halo = np.union1d(rows, links.col)
        places = np.searchsorted(halo, rows[links.row]), np.searchsorted(halo, links.col)
        graph = csr_array((links.data.astype(np.float64), places), shape=(len(halo),) * 2)
        cost = csgraph.dijkstra(graph, indices=np.searchsorted(halo, sources), limit=limit, min_only=True)
        reached = set(np.searchsorted(starts, halo[np.isfinite(cost)], side="right") - 1)
        if reached <= loaded:
            return halo, graph
        loaded |= reached
