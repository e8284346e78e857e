"""Nearest-neighbour search with FAISS. Only kNN workers import this, since FAISS and torch clash on macOS."""

from functools import cache
from typing import Any

import faiss
import numpy as np
from faiss.contrib import ivf_tools

from garner_ray.arrays import Array
from garner_ray.errors import GarnerError

_BATCH_QUERIES = 4096


def train_centroids(sample: Array, count: int) -> Array:
    """Return `count` k-means centroids of `sample`, one for each list of an inverted file."""
    kmeans = faiss.Kmeans(sample.shape[1], count, niter=10, seed=0, min_points_per_centroid=1)
    kmeans.train(sample)
    return np.asarray(kmeans.centroids)


def nearest_lists(vectors: Array, centroids: Array, count: int) -> Array:
    """Return each vector's `count` nearest centroids. An inverted file stores it in the list of the first."""
    return np.asarray(faiss.knn(vectors, centroids, min(count, len(centroids)))[1])


def _indices_by_value(lists: Array) -> dict[int, Array]:
    """Return, for each distinct value in `lists`, the indices at which it occurs."""
    order = np.argsort(lists, kind="stable")
    names, firsts = np.unique(lists[order], return_index=True)
    return dict(zip(names.tolist(), np.split(order, firsts[1:]), strict=True))


def _search_list_by_list(queries: Array, probed: Array, vectors: Array, stored: Array, k: int) -> tuple[Array, Array]:
    """Search an inverted file with one matrix product for each list, and return the distances and the indices."""
    # FAISS's own scans for one query at a time, and so is bound by memory bandwidth.
    best = faiss.ResultHeap(len(queries), k)
    members = _indices_by_value(stored)
    for name, places in _indices_by_value(probed.ravel()).items():
        if name in members:
            query_rows = places // probed.shape[1]
            own = vectors[members[name]]
            for batch in np.split(query_rows, range(_BATCH_QUERIES, len(query_rows), _BATCH_QUERIES)):
                distances, found = faiss.knn(queries[batch], own, min(k, len(own)))
                best.add_result_subset(batch, distances, members[name][found])
    best.finalize()
    return best.D, best.I


def _faiss_index(vectors: Array, centroids: Array | None, lists: Array | None) -> Any:
    flat = faiss.IndexFlatL2(vectors.shape[1])
    if centroids is None or lists is None:
        flat.add(vectors)
        return flat
    flat.add(centroids)
    index = faiss.IndexIVFFlat(flat, vectors.shape[1], len(centroids))
    # Unlike the rest of FAISS, this reads the arrays' raw memory without converting them.
    ivf_tools.add_preassigned(index, np.ascontiguousarray(vectors, np.float32), np.ascontiguousarray(lists, np.int64))
    return index


@cache
def _gpu_resources() -> Any:
    """Return the process's FAISS GPU resources. The object reserves up to 1.5 GiB and must outlive its indexes."""
    return faiss.StandardGpuResources()


def _to_gpu(index: Any) -> Any:
    """Copy an index to the task's GPU, which Ray numbers 0. There, k and the lists to probe are limited to 2,048."""
    if not faiss.get_num_gpus():
        raise GarnerError(
            "This worker was given a GPU, but FAISS sees none. Run `make install-gpu` on its node and check the "
            "NVIDIA driver, or run with --set runtime.device=cpu."
        )
    return faiss.index_cpu_to_gpu(_gpu_resources(), 0, index)


class IndexShard:
    """One shard of a kNN index: exact, or an inverted file given the shared `centroids` and each vector's list."""

    def __init__(
        self,
        vectors: Array,
        ids: Array,
        *,
        centroids: Array | None = None,
        lists: Array | None = None,
        use_gpu: bool = False,
    ) -> None:
        self._vectors = vectors
        self._ids = ids
        self._lists = lists
        self._on_gpu = _to_gpu(_faiss_index(vectors, centroids, lists)) if use_gpu else None

    def search(self, queries: Array, k: int, lists: Array | None = None) -> tuple[Array, Array]:
        """Return the k nearest ids, padded with -1, and their squared distances. `lists` are the lists to probe."""
        if self._on_gpu is not None:
            if lists is not None:  # A GPU finds the nearest lists faster than they are copied to it.
                self._on_gpu.nprobe = lists.shape[1]
            distances, found = self._on_gpu.search(queries, k)
        elif lists is None or self._lists is None:
            distances, found = faiss.knn(queries, self._vectors, k)
        else:
            distances, found = _search_list_by_list(queries, lists, self._vectors, self._lists, k)
        return np.where(found < 0, -1, self._ids[found]), distances
