"""Reads and writes sharded graphs and features. Each row is a road, numbered across the shards in order."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Protocol

import numpy as np
import pyarrow as pa
from scipy import sparse

from garner_ray.arrays import Array, vector_column, vector_matrix
from garner_ray.store import exchange
from garner_ray.store.city import CityStore, StageStore
from garner_ray.store.manifest import Receipt, StoredFile, combine
from garner_ray.store.receipts import Tasks

# With up to this many shards, reading each one whole is faster than two more rounds of tasks to exchange rows.
READ_WHOLE_UP_TO = 16


def graph_table(graph: sparse.csr_array) -> pa.Table:
    """Return a graph as a table with one row for each target road, which lists its sources and their weights."""
    offsets = pa.array(graph.indptr.astype(np.int32))
    sources = pa.ListArray.from_arrays(offsets, graph.indices.astype(np.int32))
    weights = pa.ListArray.from_arrays(offsets, graph.data.astype(np.float32))
    return pa.table({"sources": sources, "weights": weights})


def graph_matrix(table: pa.Table, road_count: int) -> sparse.csr_array:
    sources, weights = table["sources"].combine_chunks(), table["weights"].combine_chunks()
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
    return [stage.write_table(name, graph_table(graph[start:stop])) for start, stop in pairwise(starts)]


class ShardedGraph:
    """A stored `[target, source]` matrix that loads only the shards that are asked for."""

    def __init__(self, city: CityStore, shards: Sequence[StoredFile]) -> None:
        self._city, self._shards = city, shards
        self._loaded: dict[int, sparse.csr_array] = {}
        self.starts = shard_starts(shards)

    def shard(self, number: int) -> sparse.csr_array:
        if number not in self._loaded:
            self._loaded[number] = graph_matrix(self._city.read_table(self._shards[number]), self.starts[-1])
        return self._loaded[number]

    def __getitem__(self, rows: Array) -> sparse.csr_array:
        pieces = list(split_by_shard(rows, self.starts))
        stacked = sparse.vstack([self.shard(number)[local] for number, _, local in pieces], format="csr")
        return stacked[np.argsort(np.concatenate([places for _, places, _ in pieces]))]

    def whole(self) -> sparse.csr_array:
        return graph_matrix(self._city.read_tables(self._shards), self.starts[-1])


def sources_of(graphs: Sequence[sparse.csr_array]) -> Array:
    return np.unique(np.concatenate([graph.indices for graph in graphs]))


def propagate(graphs: Sequence[sparse.csr_array], starts: Array, read: Callable[[int, Array], Array]) -> list[Array]:
    """Return each graph's product with a sharded matrix, whose rows are fetched by `read(shard, rows)`."""
    by_source = [graph.tocsc() for graph in graphs]
    totals: list[Array] = []
    for number, _, rows in split_by_shard(sources_of(graphs), starts):
        values = read(number, rows)
        totals = totals or [np.zeros((graph.shape[0], values.shape[1]), dtype=np.float32) for graph in graphs]
        for total, graph in zip(totals, by_source, strict=True):
            block = graph[:, starts[number] + rows].tocsr()
            touched = np.flatnonzero(np.diff(block.indptr))
            total[touched] += block[touched] @ values
    return totals


class ShardedMatrix(Protocol):
    def rows(self, city: CityStore, shard: int) -> Array: ...


def ask_for_rows(stage: StageStore, shard: int, *, graphs: list[list[StoredFile]]) -> Receipt:
    views = [ShardedGraph(stage.city, shards) for shards in graphs]
    starts, wanted = views[0].starts, sources_of([view.shard(shard) for view in views])
    owners = np.searchsorted(starts, wanted, side="right") - 1
    asked = pa.table({"asker": np.full(len(wanted), shard), "row": wanted - starts[owners]}).filter(owners != shard)
    return Receipt(tables={"asked": [exchange.send(stage, "asked", asked, owners[owners != shard], len(starts) - 1)]})


def send_rows(stage: StageStore, shard: int, *, asked: list[StoredFile], matrix: ShardedMatrix) -> Receipt:
    wanted = exchange.receive(stage.city, asked, shard)
    rows = pa.table({"embedding": vector_column(matrix.rows(stage.city, shard)[wanted["row"].to_numpy()])})
    return Receipt(tables={"sent": [exchange.send(stage, "sent", rows, wanted["asker"].to_numpy(), len(asked))]})


@dataclass(frozen=True)
class Neighbours:
    """Gives each shard the rows of a matrix that belong to its roads' neighbours.

    Similar roads lie all over the city, so a shard needs a few rows of nearly every other. Reading those shards whole
    would take quadratic work. So each shard requests the rows that it needs, and their owners send them.
    """

    matrix: ShardedMatrix
    sent: list[StoredFile] | None

    @classmethod
    def of(cls, tasks: Tasks, graphs: list[list[StoredFile]], matrix: ShardedMatrix) -> "Neighbours":
        shards = range(len(graphs[0]))
        if len(shards) <= READ_WHOLE_UP_TO:
            return cls(matrix, None)
        asked = combine(tasks.map("asking for neighbours", ask_for_rows, shards, graphs=graphs)).tables["asked"]
        sent = combine(tasks.map("sending neighbours", send_rows, shards, asked=asked, matrix=matrix)).tables["sent"]
        return cls(matrix, sent)

    def read(self, city: CityStore, asker: int, shard: int, rows: Array) -> Array:
        """Return `rows` of `shard`. They must be all the rows there that shard `asker` needs, in ascending order."""
        if self.sent is None or shard == asker:
            return np.asarray(self.matrix.rows(city, shard)[rows])
        return vector_matrix(exchange.receive_from(city, self.sent[shard], asker)["embedding"])


@dataclass(frozen=True)
class Features:
    """The paper's inputs, road attributes X and pooled photo vectors C, read a shard at a time."""

    attributes: list[StoredFile]
    pooled: list[StoredFile] | None
    """The pooled photo vectors of the roads that have photos, or None for a city without photos."""
    pooled_mean: StoredFile | None

    def road_attributes(self, city: CityStore, shard: int) -> Array:
        return vector_matrix(city.read_table(self.attributes[shard])["attributes"])

    def mean_vector(self, city: CityStore) -> Array:
        return vector_matrix(city.read_table(self.pooled_mean)["embedding"])[0] if self.pooled_mean else np.empty(0)

    def appearance(self, city: CityStore, shard: int) -> tuple[Array, Array]:
        """Return the row numbers and vectors that the similarity graph compares: C, or X in a city without photos."""
        if self.pooled is None:
            return np.arange(self.attributes[shard].rows), self.road_attributes(city, shard)
        pooled = city.read_table(self.pooled[shard])
        return pooled["row"].to_numpy(), vector_matrix(pooled["embedding"])

    def rows(self, city: CityStore, shard: int) -> Array:
        """Return a shard's `[X, C]`. A road without photos gets the mean of the other roads' photo vectors."""
        attributes, mean = self.road_attributes(city, shard), self.mean_vector(city)
        features = np.empty((len(attributes), attributes.shape[1] + len(mean)), dtype=np.float32)
        features[:, : attributes.shape[1]] = attributes
        features[:, attributes.shape[1] :] = mean
        if self.pooled and self.pooled[shard].rows:
            rows, vectors = self.appearance(city, shard)
            features[rows, attributes.shape[1] :] = vectors
        return features
