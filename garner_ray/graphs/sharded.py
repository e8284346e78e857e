"""Reads and writes sharded graphs and features. Each row is a road, numbered across the shards in order."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Protocol

import numpy as np
import pyarrow as pa
from scipy import sparse

from garner_ray.arrays import Array, vector_column, vector_matrix
from garner_ray.execution.executor import Executor
from garner_ray.execution.shuffle import Inbox, receive, send
from garner_ray.execution.tasks import task
from garner_ray.store.city import CityStore, StageStore
from garner_ray.store.manifest import Receipt, StoredFile

# With up to this many shards, reading each one whole is faster than two more rounds of tasks to exchange rows.
READ_WHOLE_UP_TO = 16


def graph_table(graph: sparse.csr_array) -> pa.Table:
    """Return a graph as a table with one row for each target road, which lists its sources and their weights."""
    offsets = pa.array(graph.indptr.astype(np.int32))
    sources = pa.ListArray.from_arrays(offsets, graph.indices.astype(np.int32))
    weights = pa.ListArray.from_arrays(offsets, graph.data.astype(np.float32))
    return pa.table({"sources": sources, "weights": weights})


def graph_matrix(table: pa.Table, road_count: int) -> sparse.csr_array:
    """Return the `[targets, road_count]` matrix of a table that `graph_table` made."""
    sources = table["sources"].combine_chunks()
    weights = table["weights"].combine_chunks()
    parts = (weights.values.to_numpy(), sources.values.to_numpy(), sources.offsets.to_numpy())
    return sparse.csr_array(parts, shape=(len(table), road_count), copy=True)


def shard_starts(shards: Sequence[StoredFile]) -> Array:
    """Return the number of each shard's first row, followed by the total number of rows."""
    return np.cumsum([0, *(file.rows for file in shards)])


def split_by_shard(rows: Array, starts: Array) -> Iterator[tuple[int, Array, Array]]:
    """Yield, for each shard that has some of `rows`, its number and their indices in `rows` and in the shard."""
    owners = np.searchsorted(starts, rows, side="right") - 1
    for shard in np.unique(owners):
        places = np.flatnonzero(owners == shard)
        yield int(shard), places, rows[places] - starts[shard]


def write_graph(stage: StageStore, name: str, graph: sparse.csr_array, starts: Array) -> list[StoredFile]:
    """Store a graph as one table for each shard of its targets. `starts` is as `shard_starts` gives it."""
    return [stage.write_table(name, graph_table(graph[start:stop])) for start, stop in pairwise(starts)]


class ShardedGraph:
    """A stored `[target, source]` matrix that loads only the shards that are asked for."""

    def __init__(self, city: CityStore, shards: Sequence[StoredFile]) -> None:
        self._city = city
        self._shards = shards
        self._loaded: dict[int, sparse.csr_array] = {}
        self.starts = shard_starts(shards)

    def shard(self, number: int) -> sparse.csr_array:
        """Return the rows of one shard's roads, with a column for every road of the city. They are cached."""
        if number not in self._loaded:
            self._loaded[number] = graph_matrix(self._city.read_table(self._shards[number]), self.starts[-1])
        return self._loaded[number]

    def __getitem__(self, rows: Array) -> sparse.csr_array:
        pieces = list(split_by_shard(rows, self.starts))
        stacked = sparse.vstack([self.shard(number)[local] for number, _, local in pieces], format="csr")
        return stacked[np.argsort(np.concatenate([places for _, places, _ in pieces]))]

    def whole(self) -> sparse.csr_array:
        """Read all the shards as one square matrix."""
        return graph_matrix(self._city.read_tables(self._shards), self.starts[-1])


def sources_of(graphs: Sequence[sparse.csr_array]) -> Array:
    """Return the sorted roads that have an edge into any row of these graphs."""
    return np.unique(np.concatenate([graph.indices for graph in graphs]))


def propagate(graphs: Sequence[sparse.csr_array], starts: Array, read: Callable[[int, Array], Array]) -> list[Array]:
    """Return each graph's product with a sharded matrix, whose rows are fetched by `read(shard, rows)`."""
    by_source = [graph.tocsc() for graph in graphs]
    totals: list[Array] = []
    for number, _, rows in split_by_shard(sources_of(graphs), starts):
        values = read(number, rows)
        if not totals:
            totals = [np.zeros((graph.shape[0], values.shape[1]), dtype=np.float32) for graph in graphs]
        for total, graph in zip(totals, by_source, strict=True):
            block = graph[:, starts[number] + rows].tocsr()
            touched = np.flatnonzero(np.diff(block.indptr))
            total[touched] += block[touched] @ values
    return totals


class ShardedMatrix(Protocol):
    """A stored matrix with a row for each road, which is read one shard at a time."""

    def rows(self, city: CityStore, shard: int) -> Array:
        """Return the rows of one shard's roads."""


@task("request_rows")
def request_rows(stage: StageStore, shard: int, *, graphs: list[list[StoredFile]], count: int) -> Receipt:
    """Send each other shard a list of its roads that are neighbours of this shard's."""
    views = [ShardedGraph(stage.city, shards) for shards in graphs]
    starts = views[0].starts
    wanted = sources_of([view.shard(shard) for view in views])
    owners = np.searchsorted(starts, wanted, side="right") - 1
    requests = pa.table({"asker": np.full(len(wanted), shard), "owner": owners, "row": wanted - starts[owners]})
    return send(stage, requests.filter(owners != shard), owners[owners != shard], count)


@task("answer_requests")
def answer_requests(stage: StageStore, inbox: Inbox, *, matrix: ShardedMatrix, count: int) -> Receipt:
    """Send the requested rows of one shard of `matrix` to the shards that asked for them."""
    requests = receive(stage.city, inbox)
    shard = requests["owner"][0].as_py()
    values = matrix.rows(stage.city, shard)[requests["row"].to_numpy()]
    answers = requests.append_column("embedding", vector_column(values))
    return send(stage, answers, requests["asker"].to_numpy(), count)


@dataclass(frozen=True)
class Neighbours:
    """Gives each shard the rows of a matrix that belong to its roads' neighbours.

    Similar roads lie all over the city, so a shard needs a few rows of nearly every other. Reading those shards whole
    would take quadratic work. So each shard requests the rows that it needs, and their owners send them.
    """

    matrix: ShardedMatrix
    inboxes: list[Inbox] | None

    @classmethod
    def of(cls, executor: Executor, graphs: list[list[StoredFile]], matrix: ShardedMatrix) -> "Neighbours":
        """Exchange the rows that each shard needs in any of `graphs`, unless the city has few shards."""
        count = len(graphs[0])
        if count <= READ_WHOLE_UP_TO:
            return cls(matrix, None)
        requests, _ = executor.shuffle("asking for neighbours", request_rows, range(count), count=count, graphs=graphs)
        asked = filter(None, requests)
        answers, _ = executor.shuffle("sending neighbours", answer_requests, asked, count=count, matrix=matrix)
        return cls(matrix, answers)

    def reader(self, city: CityStore, asker: int) -> Callable[[int, Array], Array]:
        """Return the function `read(shard, rows)` with which `propagate` fetches rows for the shard `asker`."""
        inbox = self.inboxes[asker] if self.inboxes else None
        sent = receive(city, inbox).sort_by("row") if inbox else None

        def read(shard: int, rows: Array) -> Array:
            if sent is None or shard == asker:
                return np.asarray(self.matrix.rows(city, shard)[rows])
            return vector_matrix(sent["embedding"].filter(sent["owner"].to_numpy() == shard))

        return read


@dataclass(frozen=True)
class Features:
    """The paper's inputs, road attributes X and pooled photo vectors C, read a shard at a time."""

    attributes: list[StoredFile]
    pooled: list[StoredFile] | None
    """The pooled photo vectors of the roads that have photos, or None for a city without photos."""
    pooled_mean: StoredFile | None

    def road_attributes(self, city: CityStore, shard: int) -> Array:
        """Return a shard's rows of X."""
        return vector_matrix(city.read_table(self.attributes[shard])["attributes"])

    def mean_vector(self, city: CityStore) -> Array:
        """Return the mean of the roads' photo vectors, which is empty in a city without photos."""
        return vector_matrix(city.read_table(self.pooled_mean)["embedding"])[0] if self.pooled_mean else np.empty(0)

    def appearance(self, city: CityStore, shard: int) -> tuple[Array, Array]:
        """Return the row numbers and vectors that the similarity graph compares: C, or X in a city without photos."""
        if self.pooled is None:
            return np.arange(self.attributes[shard].rows), self.road_attributes(city, shard)
        pooled = city.read_table(self.pooled[shard])
        return pooled["row"].to_numpy(), vector_matrix(pooled["embedding"])

    def rows(self, city: CityStore, shard: int) -> Array:
        """Return a shard's `[X, C]`. A road without photos gets the mean of the other roads' photo vectors."""
        attributes = self.road_attributes(city, shard)
        mean = self.mean_vector(city)
        features = np.empty((len(attributes), attributes.shape[1] + len(mean)), dtype=np.float32)
        features[:, : attributes.shape[1]] = attributes
        features[:, attributes.shape[1] :] = mean
        if self.pooled and self.pooled[shard].rows:
            rows, vectors = self.appearance(city, shard)
            features[rows, attributes.shape[1] :] = vectors
        return features

    def whole(self, city: CityStore) -> Array:
        """Return `[X, C]` of every road."""
        return np.concatenate([self.rows(city, shard) for shard in range(len(self.attributes))])
