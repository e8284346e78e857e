"""Builds the graph of links between roads, and normalises graphs that are held as `[target, source]` matrices."""

import numpy as np
from scipy import sparse

from garner_ray.arrays import Array
from garner_ray.errors import GarnerError

MAX_ROADS_AT_A_JUNCTION = 500


def with_self_loops(graph: sparse.csr_array) -> sparse.csr_array:
    """Return the graph with an edge of weight at least 1 from each road to itself."""
    return graph.maximum(sparse.eye_array(graph.shape[0], dtype=graph.dtype)).tocsr().sorted_indices()


def normalise(graph: sparse.csr_array) -> sparse.csr_array:
    """Return the symmetric normalisation `Din^-1/2 · M · Dout^-1/2` of the edges, ignoring their weights."""
    received = np.diff(graph.indptr)
    sent = np.bincount(graph.indices, minlength=graph.shape[1])
    weights = (np.repeat(received, received) * sent[graph.indices]) ** -0.5
    return sparse.csr_array((weights.astype(np.float32), graph.indices, graph.indptr), shape=graph.shape)


def row_means(graph: sparse.csr_array) -> sparse.csr_array:
    """Return the graph with each row scaled to sum to 1, so that multiplying by it takes weighted means."""
    weights = graph.data / np.repeat(graph.sum(axis=1), np.diff(graph.indptr))
    return sparse.csr_array((weights.astype(np.float32), graph.indices, graph.indptr), shape=graph.shape)


def connected_components(count: int, first: Array, second: Array) -> Array:
    """Return the component of each of `count` nodes, given undirected edges from `first[i]` to `second[i]`."""
    edges = sparse.coo_array((np.ones(len(first), dtype=bool), (first, second)), shape=(count, count))
    return np.asarray(sparse.csgraph.connected_components(edges, directed=False)[1])


def link_roads(start_ids: Array, end_ids: Array) -> sparse.csr_array:
    """Return a matrix with 1 at `[j, i]` where road i ends at the start of road j, U-turns included."""
    count = len(start_ids)
    junctions, numbers = np.unique(np.concatenate([start_ids, end_ids]), return_inverse=True)
    meeting = np.bincount(numbers)
    if meeting.max() > MAX_ROADS_AT_A_JUNCTION:
        raise GarnerError(
            f"{meeting.max():,} road ends have the junction id {junctions[meeting.argmax()]}, so it cannot be a "
            "real junction. Correct the file's u and v columns, or drop them to link lines where their ends meet."
        )
    starts_at, ends_at = (
        sparse.csr_array((np.ones(count, np.float32), (np.arange(count), half)), shape=(count, len(junctions)))
        for half in np.split(numbers, 2)
    )
    return (starts_at @ ends_at.T).tocsr().sorted_indices()
