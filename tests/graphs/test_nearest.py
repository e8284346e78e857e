"""Tests the kNN indexes. FAISS runs in a process of its own here, as it does in the pipeline."""

from concurrent.futures import ProcessPoolExecutor
from importlib import metadata
from multiprocessing import get_context

import numpy as np
import pytest
import torch
from scipy.spatial.distance import cdist

from garner_ray.stages.graphs.knn import lists_needed, recall

has_gpu = torch.cuda.is_available() and any(metadata.distributions(name="faiss-gpu"))


def searches(vectors, use_gpu):
    from garner_ray.graphs.nearest import IndexShard, nearest_lists, train_centroids

    ids, centroids = np.arange(len(vectors)) + 100, train_centroids(vectors, 12)
    lists = nearest_lists(vectors, centroids, 3)
    inverted = IndexShard(vectors, ids, centroids=centroids, lists=lists[:, 0], use_gpu=use_gpu)
    return IndexShard(vectors, ids, use_gpu=use_gpu).search(vectors, 5)[0], inverted.search(vectors, 5, lists)[0], lists


def searches_with_the_gpus_indexes_left_on_the_cpu(vectors, use_gpu):
    from garner_ray.graphs import nearest as index

    index._to_gpu = lambda built: built
    return searches(np.asfortranarray(vectors), use_gpu)


@pytest.mark.parametrize(
    ("search", "use_gpu"),
    [
        (searches, False),
        (searches_with_the_gpus_indexes_left_on_the_cpu, True),
        pytest.param(searches, True, marks=pytest.mark.skipif(not has_gpu, reason="needs a GPU and faiss-gpu")),
    ],
)
@pytest.mark.quick(1)
def test_both_indexes_equal_brute_force_over_what_they_look_at(search, use_gpu):
    vectors = np.random.default_rng(0).normal(size=(400, 8)).astype(np.float32)
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        exact, approximate, lists = pool.submit(search, vectors, use_gpu).result()
    distances = cdist(vectors, vectors)
    np.testing.assert_array_equal(exact, distances.argsort(axis=1)[:, :5] + 100)
    looked_at = (lists[:, None, :] == lists[None, :, :1]).any(axis=2)
    np.testing.assert_array_equal(approximate, np.where(looked_at, distances, np.inf).argsort(axis=1)[:, :5] + 100)


def test_recall_and_the_lists_that_it_takes():
    assert recall(np.array([[1, 2], [3, -1]]), np.array([[2, 9], [3, -1]])) == pytest.approx(2 / 3)
    query_lists = np.tile([7, 3, 5, 1], (50, 1))
    assert lists_needed(query_lists, np.array([[7, 3]] * 49 + [[7, 1]])) == 2
    assert lists_needed(query_lists, np.array([[7, 3]] * 40 + [[7, 5]] * 10)) == 3
    assert lists_needed(query_lists, np.array([[7, 8]] * 50)) == 4
