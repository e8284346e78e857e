"""The tasks that build the similarity graph, without letting ties between roads create hubs.

Roads with equal vectors form a group. Only its first road, the leader, is searched; its members share the edges.
"""

import hashlib
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import pyarrow as pa
from scipy import sparse

from garner_ray.arrays import Array
from garner_ray.execution.tasks import task
from garner_ray.graphs.matrices import normalise, with_self_loops
from garner_ray.graphs.sharded import Features, shard_starts, write_graph
from garner_ray.stages.graphs import Distance
from garner_ray.store.city import CityStore, StageStore
from garner_ray.store.manifest import Receipt, Shards, StoredFile


def vector_keys(vectors: Array) -> Array:
    """Return a 64-bit hash of each vector, so that equal ones can be found across shards without moving them."""
    # Adding 0 turns -0.0 into 0.0, and makes the row contiguous.
    digests = b"".join(hashlib.blake2b(row + 0, digest_size=8).digest() for row in vectors)
    return np.frombuffer(digests, dtype=np.int64)


def k_nearest(ids: Array, distances: Array, queries: Array, k: int) -> tuple[Array, Array]:
    """Return each query's k nearest candidates other than itself, and their distances. An id of -1 means none."""
    distances = np.where((ids < 0) | (ids == queries[:, None]), np.inf, distances)
    order = np.lexsort((ids, distances), axis=1)[:, :k]
    ids = np.take_along_axis(ids, order, 1)
    distances = np.take_along_axis(distances, order, 1)
    return np.where(np.isfinite(distances), ids, -1), distances


def deal_edges(groups: Array, nearest_groups: Array, k: int) -> sparse.csr_array:
    """Return a graph with up to k edges into each road, given its group and each group's nearest ones (-1 for none).

    1. A road first receives from the roads that follow it in its own group, which lie near it in H3 order.
    2. It takes the rest from the nearest groups, whose members are used round-robin.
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
    roads = roads[by_group]
    columns = columns[by_group]
    from_others = taken[roads, columns]

    # For each pair of a road and a group: how many edges the road takes, and the member at which it starts.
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
    """If `similarity` is None, it is chosen to give each distinct vector this many neighbours on average."""
    most_neighbours: int = 64
    """A cap on each road's neighbours. Equal vectors pass any threshold, so the graph could otherwise be dense."""


def threshold_edges(
    groups: Array, nearest_groups: Array, squared_distances: Array, k: int, threshold: Threshold
) -> tuple[sparse.csr_array, float]:
    """Return the graph that `deal_edges` builds from the groups that are similar enough, and the threshold used."""
    similarity = 1 / (1 + np.sqrt(squared_distances.clip(0)))
    kept_share = min(1, threshold.mean_neighbours / similarity.shape[1])
    least = threshold.similarity or float(np.quantile(similarity, 1 - kept_share))
    near_enough = nearest_groups.copy()
    near_enough[: len(similarity)][similarity < least] = -1
    return deal_edges(groups, near_enough, k), least


@dataclass(frozen=True)
class RoadShard:
    """The features of a single shard, so that its tasks need not run again when another shard changes."""

    features: Features
    first_row: int

    @classmethod
    def all_of(cls, city: Features) -> list["RoadShard"]:
        """Split a city's features into one `RoadShard` for each shard."""
        shards = []
        for number, first_row in enumerate(shard_starts(city.attributes)[:-1].tolist()):
            pooled = city.pooled and [city.pooled[number]]
            shards.append(cls(Features([city.attributes[number]], pooled, pooled_mean=None), first_row))
        return shards


@task("hash_vectors")
def hash_vectors(stage: StageStore, shard: RoadShard) -> Receipt:
    """Store a hash of each road's vector, by which roads with equal vectors are grouped."""
    rows, vectors = shard.features.appearance(stage.city, 0)
    keys = pa.table({"row": rows.astype(np.int64) + shard.first_row, "key": vector_keys(vectors)})
    return Receipt(tables=stage.write_tables(keys=keys))


@task("group_roads")
def group_roads(stage: StageStore, keys: Shards, *, features: Features) -> Receipt:
    """Store each road's leader: the first road with the same vector, or -1 for a road that has no vector."""
    table = stage.city.read_tables(keys)
    starts = shard_starts(features.attributes)
    rows = table["row"].to_numpy()
    _, firsts, groups = np.unique(table["key"].to_numpy(), return_index=True, return_inverse=True)
    leaders = np.full(starts[-1], -1, dtype=np.int32)
    leaders[rows] = rows[firsts][groups]
    shards = [stage.write_table("leaders", pa.table({"leader": leaders[a:b]})) for a, b in pairwise(starts)]
    return Receipt(tables={"leaders": shards})


@task("write_block")
def write_block(stage: StageStore, leaders: tuple[RoadShard, StoredFile], *, distance: Distance) -> Receipt:
    """Store a shard's leaders as a block, which holds their city-wide `rows` and their `vectors`."""
    shard, file = leaders
    rows, vectors = shard.features.appearance(stage.city, 0)
    start = np.int64(shard.first_row)
    leads = stage.city.read_table(file)["leader"].to_numpy()[rows] == rows + start
    vectors = vectors[leads]
    if distance == "cosine":
        vectors /= np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1e-30)
    blocks = [stage.write_arrays("block", rows=rows[leads] + start, vectors=vectors)] if leads.any() else []
    return Receipt(tables={"blocks": blocks})


@dataclass(frozen=True)
class IndexPart:
    """The blocks of vectors that one worker indexes at a time."""

    blocks: Shards
    lists: Shards | None = None
    """Each block's nearest inverted lists, by vector. None for an exact search."""

    def read(self, city: CityStore, probes: int) -> tuple[Array, Array, Array | None]:
        """Return the part's rows, their vectors, and the `probes` nearest inverted lists of each."""
        blocks = [city.read_arrays(file) for file in self.blocks]
        lists = [city.read_arrays(file)["lists"][:, :probes] for file in self.lists or []]
        rows, vectors = (np.concatenate([block[name] for block in blocks]) for name in ("rows", "vectors"))
        return rows, vectors, np.concatenate(lists) if lists else None


Search = tuple[IndexPart, list[IndexPart]]  # The part whose vectors are the queries, and the parts to search in.


def plan_parts(blocks: Shards, index_mib: float) -> list[IndexPart]:
    """Group consecutive blocks into parts of similar size, about `index_mib` at most, and aim for at least two."""
    sizes = np.array([block.size for block in blocks])
    part_count = max(2, int(np.ceil(sizes.sum() / (index_mib * 2**20))))
    parts = ((np.cumsum(sizes) - sizes / 2) * part_count / sizes.sum()).astype(int)
    return [IndexPart([blocks[number] for number in np.flatnonzero(parts == part)]) for part in np.unique(parts)]


@task("search_part")
def search_part(
    stage: StageStore, parts: Search, *, k: int, centroids: StoredFile | None, probes: int, use_gpu: bool
) -> Receipt:
    """Search each indexed part in turn for one part's vectors, and store the k nearest candidates of each."""
    from garner_ray.graphs.nearest import IndexShard

    city = stage.city
    queried, indexed = parts
    rows, queries, nearest_lists = queried.read(city, probes)
    means = city.read_arrays(centroids)["vectors"] if centroids else None

    def search(part: IndexPart) -> tuple[Array, Array]:
        ids, vectors, lists = part.read(city, 1)
        index = IndexShard(vectors, ids, centroids=means, lists=None if lists is None else lists[:, 0], use_gpu=use_gpu)
        # One more than k, since a road may find itself.
        return index.search(queries, k + 1, nearest_lists)

    hits = np.empty((len(rows), 0), np.int64)
    distances = np.empty((len(rows), 0), np.float32)
    for more_hits, more_distances in map(search, indexed):
        hits, distances = k_nearest(np.hstack([hits, more_hits]), np.hstack([distances, more_distances]), rows, k)
    candidates = stage.write_arrays("candidates", rows=rows, hits=hits.astype(np.int32), distances=distances)
    return Receipt(tables={"candidates": [candidates]})


def merge_candidates(city: CityStore, candidates: Shards, k: int) -> tuple[Array, Array, Array]:
    """Merge several searches for the same queries. Return the rows, their k nearest, and the squared distances."""
    found = [city.read_arrays(file) for file in candidates]
    hits, distances = (np.hstack([part[name] for part in found]) for name in ("hits", "distances"))
    return found[0]["rows"], *k_nearest(hits, distances, found[0]["rows"], k)


@task("link_similar")
def write_edges(
    stage: StageStore, candidates: list[Shards], *, leaders: Shards, k: int, threshold: Threshold | None
) -> Receipt:
    """Build and store the similarity graph. `candidates` has the search results' files for each queried part."""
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
    counts = {"distinct_vectors": len(rows), "similarity_edges": graph.nnz}
    counts["similarity_max_out_degree"] = int(np.bincount(graph.indices, minlength=1).max())
    return Receipt(tables={"similarity": shards}, counts=counts, facts=facts)
