"""The distributed kNN search. Each task takes one part of the vectors as queries, and searches every part in turn."""

import logging
from dataclasses import replace
from typing import Any

import numpy as np

from garner_ray.arrays import Array
from garner_ray.execution.capacity import ANY_CPUS, Capacity, Workers
from garner_ray.execution.executor import Executor
from garner_ray.execution.tasks import task
from garner_ray.graphs.faiss_build import NO_FAISS_GPU, has_faiss_gpu
from garner_ray.graphs.sharded import Features
from garner_ray.stages.graphs import EXACT_UP_TO, GraphSettings, similarity
from garner_ray.stages.graphs.similarity import IndexPart, Search, Threshold, merge_candidates, write_edges
from garner_ray.store.city import CityStore, StageStore
from garner_ray.store.manifest import Receipt, Shards, StoredFile, combine

TARGET_RECALL = 0.97
MAX_PROBES = 128
CHECKED_QUERIES = 2000
TRAINING_VECTORS_PER_LIST = 40

log = logging.getLogger(__name__)

# Two CPU cores search this many vectors in about two minutes, so fewer are not worth starting a GPU node.
_MIN_GPU_VECTORS = 150_000
_VECTORS_PER_GPU = 500_000


def list_count(vector_count: int) -> int:
    """Return the number of inverted lists for an IVF index of this many vectors."""
    return min(vector_count, int(1.5 * np.sqrt(vector_count)))


def lists_needed(query_lists: Array, neighbour_lists: Array) -> int:
    """Return how many inverted lists a query must probe to find `TARGET_RECALL` of its neighbours, on average."""
    found_at = (query_lists[:, None, :] == neighbour_lists[:, :, None]).mean(axis=(0, 1))
    needed = np.searchsorted(np.cumsum(found_at), TARGET_RECALL) + 1
    return int(min(needed, query_lists.shape[1]))


def recall(found: Array, true: Array) -> float:
    """Return the share of the `true` neighbours that were `found`. Both are `[queries, k]`, with -1 for none."""
    return float((found[:, :, None] == true[:, None, :]).any(axis=1)[true >= 0].mean())


@task("draw_sample")
def draw_sample(stage: StageStore, blocks: Shards) -> Receipt:
    """Sample the vectors. Store the IVF index's `centroids`, and the `checked` queries that tune and test it."""
    from garner_ray.graphs.nearest import train_centroids

    rng = np.random.default_rng(0)
    total = sum(block.rows for block in blocks)
    share = max(TRAINING_VECTORS_PER_LIST * list_count(total), CHECKED_QUERIES) / total
    drawn = []
    for file in blocks:
        block = stage.city.read_arrays(file)
        chosen = rng.random(file.rows) < share
        drawn.append((block["rows"][chosen], block["vectors"][chosen]))
    rows, vectors = map(np.concatenate, zip(*drawn, strict=True))
    checked = rng.permutation(len(rows))[:CHECKED_QUERIES]
    centroids = stage.write_arrays("centroids", vectors=train_centroids(vectors, list_count(total)))
    queries = stage.write_arrays("checked", rows=rows[checked], vectors=vectors[checked])
    return Receipt(tables={"centroids": [centroids], "checked": [queries]})


@task("assign_lists")
def assign_lists(stage: StageStore, file: StoredFile, *, centroids: StoredFile) -> Receipt:
    """Store the nearest inverted lists of each vector in a block, nearest first."""
    from garner_ray.graphs.nearest import nearest_lists

    block = stage.city.read_arrays(file)
    lists = nearest_lists(block["vectors"], stage.city.read_arrays(centroids)["vectors"], MAX_PROBES)
    return Receipt(tables={"lists": [stage.write_arrays("lists", rows=block["rows"], lists=lists.astype(np.int16))]})


def _lists_of(city: CityStore, lists: Shards, wanted: Array) -> Array:
    """Return the nearest inverted lists of each of the `wanted` rows."""
    kept = []
    for file in lists:
        block = city.read_arrays(file)
        is_wanted = np.isin(block["rows"], wanted)
        kept.append((block["rows"][is_wanted], block["lists"][is_wanted]))
    rows, found = map(np.concatenate, zip(*kept, strict=True))
    return np.asarray(found[np.searchsorted(rows, wanted)])


@task("choose_probes")
def choose_probes(stage: StageStore, exact: Shards, *, lists: Shards, k: int) -> Receipt:
    """Count how many inverted lists a query must probe, judged by the checked queries' `exact` neighbours."""
    rows, nearest, _ = merge_candidates(stage.city, exact, k)
    # Half of the checked queries choose the number of probes, and the other half measure the recall.
    rows = rows[::2]
    nearest = nearest[::2]
    nearest = np.where(nearest < 0, rows[:, None], nearest)
    found = _lists_of(stage.city, lists, np.column_stack([rows, nearest]))
    return Receipt(counts={"knn_probes": lists_needed(found[:, 0], found[:, 1:, 0])})


@task("measure_recall")
def measure_recall(stage: StageStore, candidates: list[Shards], *, exact: Shards, k: int) -> Receipt:
    """Measure the approximate search's recall, on the checked queries that did not choose the probes."""
    checked, true, _ = merge_candidates(stage.city, exact, k)
    merged = [merge_candidates(stage.city, part, k) for part in candidates]
    rows, found, _ = map(np.concatenate, zip(*merged, strict=True))
    found_for_checked = found[np.searchsorted(rows, checked[1::2])]
    return Receipt(counts={"knn_recall": round(recall(found_for_checked, true[1::2]), 4)})


def _search_workers(capacity: Capacity, vectors: int, parts: int) -> Workers:
    useful_gpus = min(parts, vectors / _VECTORS_PER_GPU)
    workers = capacity.gpus_or_cpus(useful_gpus, is_worth_a_machine=vectors > _MIN_GPU_VECTORS)
    if workers.use_cuda and not has_faiss_gpu():
        log.warning(NO_FAISS_GPU)
        return ANY_CPUS
    return workers


def _search(
    executor: Executor, workers: Workers, searches: list[Search], k: int, centroids: StoredFile | None, probes: int
) -> Shards:
    """Run each search as a task, and return a file of candidates for each. Without `centroids` they are exact."""
    shared: dict[str, Any] = {"k": k, "centroids": centroids, "probes": probes, "use_gpu": workers.use_cuda}
    searched = executor.map("searching with FAISS", similarity.search_part, searches, workers=workers, **shared)
    return combine(searched).tables["candidates"]


def _search_approximately(
    executor: Executor, workers: Workers, parts: list[IndexPart], k: int
) -> tuple[list[Shards], Receipt]:
    blocks = [block for part in parts for block in part.blocks]
    sample = executor.one("clustering", draw_sample, blocks)
    centroids = sample.file("centroids")
    lists = combine(executor.map("assigning lists", assign_lists, blocks, centroids=centroids)).tables["lists"]
    checked = IndexPart(sample.tables["checked"])
    exact = _search(executor, workers, [(checked, [part]) for part in parts], k, centroids=None, probes=0)
    chosen = executor.one("choosing lists", choose_probes, exact, lists=lists, k=k)
    lists_of = dict(zip(blocks, lists, strict=True))
    parts = [replace(part, lists=[lists_of[block] for block in part.blocks]) for part in parts]
    searches = [(part, parts) for part in parts]
    probes = int(chosen.counts["knn_probes"])
    candidates = [[file] for file in _search(executor, workers, searches, k, centroids, probes)]
    measured = executor.one("measuring recall", measure_recall, candidates, exact=exact, k=k)
    recall = measured.counts["knn_recall"]
    if recall < 0.95:
        log.warning(f"The approximate kNN finds only {recall:.0%} of the true neighbours. See graphs.search.")
    return candidates, combine([chosen, measured])


def link_similar(executor: Executor, features: Features, settings: GraphSettings) -> Receipt:
    """Find each road's most similar roads, and store the similarity graph."""
    has_faiss_gpu()  # Raises if both builds are installed, which would break a search on CPUs too.
    shards = similarity.RoadShard.all_of(features)
    keys = combine(executor.map("finding ties", similarity.hash_vectors, shards)).tables["keys"]
    leaders = executor.one("grouping ties", similarity.group_roads, keys, features=features).tables["leaders"]
    with_leaders = zip(shards, leaders, strict=True)
    written = executor.map("collecting vectors", similarity.write_block, with_leaders, distance=settings.distance)
    blocks = combine(written).tables["blocks"]
    parts = similarity.plan_parts(blocks, settings.index_mib)
    threshold = Threshold(settings.threshold, settings.neighbours) if settings.similarity_graph == "threshold" else None
    k = threshold.most_neighbours if threshold else settings.neighbours
    vectors = sum(block.rows for block in blocks)
    workers = _search_workers(executor.capacity, vectors, len(parts))
    if settings.search == "approximate" or (settings.search == "auto" and vectors > EXACT_UP_TO):
        candidates, measured = _search_approximately(executor, workers, parts, k)
    else:
        found = _search(executor, workers, [(part, parts) for part in parts], k, centroids=None, probes=0)
        candidates = [[file] for file in found]
        measured = Receipt()
    linked = executor.one("merging neighbours", write_edges, candidates, leaders=leaders, k=k, threshold=threshold)
    return combine([linked, measured, Receipt(counts={"index_shards": len(parts)})])
