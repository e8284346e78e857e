"""The tasks that build the similarity graph, in which ties make no hubs.

Many roads share a vector. Only one of each group is searched for; its edges are then dealt out in turn.
"""

import hashlib
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import pyarrow as pa
from scipy import sparse

from garner_ray.arrays import Array
from garner_ray.execution.tasks import task
from garner_ray.network.matrices import normalise, with_self_loops
from garner_ray.network.sharded import Features, shard_starts, write_graph
from garner_ray.stages.graphs import Distance
from garner_ray.store.city import CityStore, StageStore
from garner_ray.store.manifest import Receipt, StoredFile


def vector_keys(vectors: Array) -> Array:
    """Equal for equal vectors, so that groups can be found across shards without the vectors."""
    digests = b"".join(hashlib.blake2b(row + 0, digest_size=8).digest() for row in vectors)
    return np.frombuffer(digests, dtype=np.int64)


def nearest_of(ids: Array, distances: Array, queries: Array, k: int) -> tuple[Array, Array]:
    """Merges the index shards' candidates, which stand side by side. An id of -1 stands for none."""
    distances = np.where((ids < 0) | (ids == queries[:, None]), np.inf, distances)
    order = np.lexsort((ids, distances), axis=1)[:, :k]
    ids, distances = np.take_along_axis(ids, order, 1), np.take_along_axis(distances, order, 1)
    return np.where(np.isfinite(distances), ids, -1), distances


def deal_edges(groups: Array, nearest_groups: Array, k: int) -> sparse.csr_array:
    """Each road's k sources, given its group and each group's nearest others (-1 for none).

    1. A road first receives from the roads that follow it in its own group, which lie near it in H3 order.
    2. It takes the rest from the nearest groups, whose members take turns.
    """
    count = len(groups)
    members = np.argsort(groups, kind="stable")
    sizes = np.bincount(groups, minlength=len(nearest_groups))
    firsts = np.cumsum(sizes) - sizes
    places = np.empty(count, dtype=np.int64)
    places[members] = np.arange(count) - firsts[groups[members]]

    from_own = np.minimum(sizes[groups] - 1, k)
    others = nearest_groups[groups]
    offered = np.where(others >= 0, sizes[others], 0)
    taken = np.clip((k - from_own)[:, None] - (np.cumsum(offered, axis=1) - offered), 0, offered)
    roads, columns = np.nonzero(taken)
    by_group = np.argsort(others[roads, columns], kind="stable")
    roads, columns = roads[by_group], columns[by_group]
    from_others = taken[roads, columns]

    # One request for each road and group: who asks, whom, for how many, and which member comes first.
    amounts = np.concatenate([from_own, from_others])
    targets = np.repeat(np.concatenate([np.arange(count), roads]), amounts)
    asked = np.repeat(np.concatenate([groups, others[roads, columns]]), amounts)
    turns = np.repeat(np.concatenate([places + 1, np.cumsum(from_others) - from_others]), amounts)
    turns += np.arange(len(targets)) - np.repeat(np.cumsum(amounts) - amounts, amounts)
    sources = members[firsts[asked] + turns % sizes[asked]]
    return sparse.csr_array((np.ones(len(targets), np.float32), (targets, sources)), shape=(count, count))


@dataclass(frozen=True)
class Threshold:
    """The paper's other similarity graph: all pairs whose similarity, `1 / (1 + distance)`, reaches a threshold."""

    similarity: float | None
    mean_neighbours: int
    """Without a threshold, the one is taken at which a distinct vector has this many others on average."""
    most_neighbours: int = 64
    """Roads with equal vectors pass any threshold, so the graph could otherwise be dense."""


def threshold_edges(
    groups: Array, nearest_groups: Array, squared_distances: Array, k: int, threshold: Threshold
) -> tuple[sparse.csr_array, float]:
    """Takes what `deal_edges` takes, and the distances to the nearest groups. Also gives the threshold."""
    similarity = 1 / (1 + np.sqrt(squared_distances.clip(0)))
    kept_share = min(1, threshold.mean_neighbours / similarity.shape[1])
    least = threshold.similarity or float(np.quantile(similarity, 1 - kept_share))
    near_enough = nearest_groups.copy()
    near_enough[: len(similarity)][similarity < least] = -1
    return deal_edges(groups, near_enough, k), least


@dataclass(frozen=True)
class RoadShard:
    """One shard's features alone, so that a task on them is not run again when another shard changes."""

    features: Features
    first_row: int

    @classmethod
    def all_of(cls, city: Features) -> list["RoadShard"]:
        return [
            cls(Features(city.attributes[n : n + 1], city.pooled and city.pooled[n : n + 1], None), first_row)
            for n, first_row in enumerate(shard_starts(city.attributes)[:-1].tolist())
        ]


@task("hash_vectors")
def hash_vectors(stage: StageStore, shard: RoadShard) -> Receipt:
    rows, vectors = shard.features.appearance(stage.city, 0)
    keys = pa.table({"row": rows.astype(np.int64) + shard.first_row, "key": vector_keys(vectors)})
    return Receipt(tables=stage.write_tables(keys=keys))


@task("group_roads")
def group_roads(stage: StageStore, keys: list[StoredFile], *, features: Features) -> Receipt:
    """Gives each road a leader: the first road with the same vector, or -1 if it has no photos."""
    table, starts = stage.city.read_tables(keys), shard_starts(features.attributes)
    rows = table["row"].to_numpy()
    _, firsts, groups = np.unique(table["key"].to_numpy(), return_index=True, return_inverse=True)
    leaders = np.full(starts[-1], -1, dtype=np.int32)
    leaders[rows] = rows[firsts][groups]
    shards = [stage.write_table("leaders", pa.table({"leader": leaders[a:b]})) for a, b in pairwise(starts)]
    return Receipt(tables={"leaders": shards})


@task("write_block")
def write_block(stage: StageStore, leaders: tuple[RoadShard, StoredFile], *, distance: Distance) -> Receipt:
    """A shard's leaders, as their city-wide `rows` and their `vectors`."""
    shard, file = leaders
    (rows, vectors), start = shard.features.appearance(stage.city, 0), np.int64(shard.first_row)
    leads = stage.city.read_table(file)["leader"].to_numpy()[rows] == rows + start
    vectors = vectors[leads]
    if distance == "cosine":
        vectors /= np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1e-30)
    blocks = [stage.write_arrays("block", rows=rows[leads] + start, vectors=vectors)] if leads.any() else []
    return Receipt(tables={"blocks": blocks})


@dataclass(frozen=True)
class Part:
    """What one worker indexes."""

    blocks: list[StoredFile]
    lists: list[StoredFile] | None = None
    """For an approximate search: each block's nearest inverted lists."""

    def read(self, city: CityStore, probes: int) -> tuple[Array, Array, Array | None]:
        """Its rows, their vectors and their nearest lists."""
        blocks = [city.read_arrays(file) for file in self.blocks]
        lists = [city.read_arrays(file)["lists"][:, :probes] for file in self.lists or []]
        rows, vectors = (np.concatenate([block[name] for block in blocks]) for name in ("rows", "vectors"))
        return rows, vectors, np.concatenate(lists) if lists else None


def plan_parts(blocks: list[StoredFile], index_mib: float) -> list[Part]:
    """Runs of blocks of similar size: at least two, wherever there are two blocks."""
    sizes = np.array([block.size for block in blocks])
    part_count = max(2, int(np.ceil(sizes.sum() / (index_mib * 2**20))))
    parts = ((np.cumsum(sizes) - sizes / 2) * part_count / sizes.sum()).astype(int)
    return [Part([blocks[number] for number in np.flatnonzero(parts == part)]) for part in np.unique(parts)]


@task("search_part")
def search_part(
    stage: StageStore,
    parts: tuple[Part, list[Part]],
    *,
    k: int,
    centroids: StoredFile | None,
    probes: int,
    use_gpu: bool,
) -> Receipt:
    """Looks up one part's vectors in each of the indexed parts in turn, and keeps the k nearest so far."""
    from garner_ray.network.nearest import IndexShard

    city, (queried, indexed) = stage.city, parts
    rows, queries, nearest_lists = queried.read(city, probes)
    means = city.read_arrays(centroids)["vectors"] if centroids else None

    def search(part: Part) -> tuple[Array, Array]:
        ids, vectors, lists = part.read(city, 1)
        index = IndexShard(vectors, ids, centroids=means, lists=None if lists is None else lists[:, 0], use_gpu=use_gpu)
        # One more than k, since a road may find itself.
        return index.search(queries, k + 1, nearest_lists)

    hits, distances = np.empty((len(rows), 0), np.int64), np.empty((len(rows), 0), np.float32)
    for more_hits, more_distances in map(search, indexed):
        hits, distances = nearest_of(np.hstack([hits, more_hits]), np.hstack([distances, more_distances]), rows, k)
    candidates = stage.write_arrays("candidates", rows=rows, hits=hits.astype(np.int32), distances=distances)
    return Receipt(tables={"candidates": [candidates]})


def merge_candidates(city: CityStore, candidates: list[StoredFile], k: int) -> tuple[Array, Array, Array]:
    """One part's rows, with their k nearest over all the index's parts, and the squared distances."""
    found = [city.read_arrays(file) for file in candidates]
    hits, distances = (np.hstack([part[name] for part in found]) for name in ("hits", "distances"))
    return found[0]["rows"], *nearest_of(hits, distances, found[0]["rows"], k)


@task("link_similar")
def link_similar(
    stage: StageStore,
    candidates: list[list[StoredFile]],
    *,
    leaders: list[StoredFile],
    k: int,
    threshold: Threshold | None,
) -> Receipt:
    """`candidates` has, for each queried part, the files of its searches."""
    merged = [merge_candidates(stage.city, files, k) for files in candidates]
    rows, nearest, squared_distances = map(np.concatenate, zip(*merged, strict=True))
    road_leaders = stage.city.read_tables(leaders)["leader"].to_numpy()
    # Roads without photos form a last group. Their stand-in is the city's mean, which lies near every
    # vector and would be everybody's neighbour, so they link only to each other.
    groups = np.where(road_leaders < 0, len(rows), np.searchsorted(rows, road_leaders))
    nearest_groups = np.vstack([np.where(nearest < 0, -1, np.searchsorted(rows, nearest)), np.full(k, -1)])
    facts = {}
    if threshold:
        graph, facts["threshold"] = threshold_edges(groups, nearest_groups, squared_distances, k, threshold)
    else:
        graph = deal_edges(groups, nearest_groups, k)
    shards = write_graph(stage, "similarity", normalise(with_self_loops(graph)), shard_starts(leaders))
    counts = {
        "distinct_vectors": len(rows),
        "similarity_edges": graph.nnz,
        "similarity_max_out_degree": int(np.bincount(graph.indices, minlength=1).max()),
    }
    return Receipt(tables={"similarity": shards}, counts=counts, facts=facts)
