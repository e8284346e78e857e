"""The files of a shuffle, which regroups rows between tasks through the store, and so resumes after a crash.

A sender writes one file with a piece for each receiver that it has rows for. Reading a piece is one request, so
n senders and n receivers could need n² requests. A sender with many receivers therefore writes a piece for each
*group* of √n receivers, and a round of relay tasks splits those up: 2n√n requests in all.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import numpy as np
import pyarrow as pa
from pydantic import BaseModel, Field

from garner_ray.arrays import Array
from garner_ray.execution.tasks import task
from garner_ray.store import files
from garner_ray.store.city import CityStore, StageStore
from garner_ray.store.manifest import Receipt, StoredFile, checksum

T = TypeVar("T")

MOST_DIRECT_RECEIVERS = 16
_RECEIVER = "__receiver"
_THREADS = 16


class Piece(BaseModel, frozen=True):
    """Some rows in a sender's file. Their location is left out of task keys, so unchanged rows cause no new work."""

    checksum: str
    rows: int
    file: StoredFile = Field(exclude=True)
    start: int = Field(exclude=True)
    size: int = Field(exclude=True)


Inbox = list[Piece]
"""All that one receiver was sent."""


def to_bytes(table: pa.Table, compression: str | None = None) -> bytes:
    """Serialise a table as an Arrow IPC stream."""
    buffer = pa.BufferOutputStream()
    options = pa.ipc.IpcWriteOptions(compression=compression, use_threads=False)
    with pa.ipc.new_stream(buffer, table.schema, options=options) as writer:
        writer.write_table(table)
    return bytes(buffer.getvalue())


def from_bytes(data: bytes) -> pa.Table:
    """Read the table that `to_bytes` wrote."""
    return pa.ipc.open_stream(data).read_all()


def batched_by_rows(items: Iterable[T], rows_of: Callable[[T], int], most_rows: int) -> list[list[T]]:
    """Join consecutive items into batches of up to `most_rows` rows. A larger item is a batch by itself."""
    batches: list[list[T]] = []
    room = 0
    for item in items:
        if not batches or rows_of(item) > room:
            batches.append([])
            room = most_rows
        batches[-1].append(item)
        room -= rows_of(item)
    return batches


def _write_pieces(stage: StageStore, table: pa.Table, addresses: Array) -> Receipt:
    order = np.argsort(addresses, kind="stable")
    table = table.combine_chunks()
    compression = None if "embedding" in table.column_names else "zstd"
    distinct, firsts = np.unique(addresses[order], return_index=True)
    data = bytearray()
    index = []
    for address, rows in zip(distinct.tolist(), np.split(order, firsts)[1:], strict=True):
        piece = to_bytes(table.take(rows), compression)
        index.append([address, len(rows), len(data), len(piece), checksum(piece)])
        data += piece
    sent = [stage.write_bytes("sent", bytes(data), extension="pieces", rows=len(table))] if index else []
    return Receipt(tables={"sent": sent}, facts={file.path: index for file in sent})


def send(stage: StageStore, table: pa.Table, receivers: Array, count: int) -> Receipt:
    """Store each row for its receiver, a number below `count`. A sending task returns the receipt."""
    if len(np.unique(receivers)) <= MOST_DIRECT_RECEIVERS:
        return _write_pieces(stage, table, receivers)
    # A negative address is a group's.
    groups = -1 - receivers // math.ceil(math.sqrt(count))
    return _write_pieces(stage, table.append_column(_RECEIVER, pa.array(receivers)), groups)


@task("relay")
def relay(stage: StageStore, pieces: Inbox) -> Receipt:
    """Split several senders' pieces for one group into a piece for each of its receivers."""
    table = receive(stage.city, pieces)
    return _write_pieces(stage, table.drop_columns(_RECEIVER), table[_RECEIVER].to_numpy())


def pieces_by_address(sent: Receipt) -> dict[int, Inbox]:
    """Return the inbox of each receiver, or of each group, whose address is negative, from the senders' receipt."""
    addressed: dict[int, Inbox] = defaultdict(list)
    for file in sent.tables.get("sent", []):
        for address, rows, start, size, expected in sent.facts[file.path]:
            addressed[address].append(Piece(checksum=expected, rows=rows, file=file, start=start, size=size))
    return addressed


def relay_batches(sent: Receipt) -> list[Inbox]:
    """The pieces for groups, in batches that are no larger than what the largest sender held."""
    most_rows = max((file.rows for file in sent.tables.get("sent", [])), default=0)
    groups = [pieces for address, pieces in sorted(pieces_by_address(sent).items()) if address < 0]
    return [batch for pieces in groups for batch in batched_by_rows(pieces, lambda piece: piece.rows, most_rows)]


def read_piece(city: CityStore, piece: Piece) -> pa.Table:
    """Read one piece of a sender's file, and check it against its checksum."""
    try:
        data = files.read(city.uri(piece.file.path), start=piece.start, limit=piece.size)
    except FileNotFoundError:
        raise city.damage(piece.file, "missing") from None
    if checksum(data) != piece.checksum:
        raise city.damage(piece.file, "damaged")
    return from_bytes(data)


def receive(city: CityStore, inbox: Sequence[Piece], schema: pa.Schema | None = None) -> pa.Table:
    """Read an inbox, in an order that is repeatable but not the senders'. An empty inbox needs `schema`."""
    with ThreadPoolExecutor(_THREADS) as pool:
        tables = list(pool.map(lambda piece: read_piece(city, piece), inbox))
    return pa.concat_tables(tables) if tables or schema is None else schema.empty_table()
