"""The approximate kNN against exact FAISS, in one process."""

import time
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from benchmarks.synthetic import clustered_vectors
from benchmarks.timing import Result, faster
from garner_ray.graphs.nearest import IndexShard, nearest_lists, train_centroids
from garner_ray.stages.graphs import knn as approximate
from garner_ray.stages.graphs.similarity import k_nearest

COUNT = 500_000
K = 6


def measure() -> Iterator[Result]:
    """Time the approximate search of synthetic vectors against the exact one, and measure its recall."""
    rng = np.random.default_rng(0)
    ids = np.arange(COUNT)
    vectors = np.concatenate([clustered_vectors(rng.integers(2000, size=10_000), rng) for _ in range(COUNT // 10_000)])
    checked = ids[: approximate.CHECKED_QUERIES]

    exact = IndexShard(vectors, ids)
    started = time.perf_counter()
    true, _ = k_nearest(*exact.search(vectors[checked], K + 1), checked, K)
    # Exact search takes the same time for every query, so all of them need not be waited for.
    exact_s = (time.perf_counter() - started) * COUNT / len(checked)
    del exact

    list_count = approximate.list_count(COUNT)
    centroids = train_centroids(vectors[-approximate.TRAINING_VECTORS_PER_LIST * list_count :], list_count)
    lists = nearest_lists(vectors, centroids, approximate.MAX_PROBES)
    probes = approximate.lists_needed(lists[checked[::2]], lists[true[::2], 0])
    index = IndexShard(vectors, ids, centroids=centroids, lists=lists[:, 0])
    found, _ = k_nearest(*index.search(vectors, K + 1, lists[:, :probes]), ids, K)
    # Ours includes the exact search of the sample, which the pipeline needs too.
    ours_s = time.perf_counter() - started
    recall = approximate.recall(found[checked[1::2]], true[1::2])
    result = faster(f"kNN over 500,000 × 768, against exact FAISS; recall@6 {recall:.3f}", ours_s, exact_s, 10)
    yield replace(result, is_met=result.is_met and recall >= 0.95)
