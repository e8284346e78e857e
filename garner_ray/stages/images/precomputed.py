"""Takes image vectors from a Parquet table with an `embedding` column, without any encoder.

A vector's hash is its photo's `version`, so a later table stores only the vectors that are new or changed.
"""

import hashlib
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from garner_ray.arrays import Array, vector_column
from garner_ray.errors import GarnerError, first_line
from garner_ray.execution.executor import Executor
from garner_ray.execution.shuffle import Inbox, batched_by_rows, receive, send
from garner_ray.execution.tasks import task
from garner_ray.geo.cells import HALO_RESOLUTION
from garner_ray.readers.text_tables import open_parquet
from garner_ray.stages.images import parts
from garner_ray.stages.images.cache import store_pack
from garner_ray.stages.images.sources import ENCODER_KEY, UNKNOWN_ENCODER, embedding_column, is_parquet
from garner_ray.store.city import StageStore
from garner_ray.store.manifest import Receipt, StoredFile, combine

IMPORTED = "encoded-elsewhere"
"""The group of receipts for vectors that came from a table."""
_UNUSABLE = "embedding is empty, not finite or of another length"
_BATCH_ROWS = 4096
_MAX_TASK_BYTES = 192 << 20


@dataclass(frozen=True)
class Span:
    """The rows of a table that one task reads."""

    first_line: int = 0
    row_groups: list[int] | None = None
    """The Parquet row groups to read, or None for a table that can be read only from its start."""


@dataclass(frozen=True)
class VectorColumn:
    """A Parquet table's column of vectors, with their length and the encoder that the table names."""

    uri: str
    name: str
    width: int
    encoder: str


def _embedding_lists(uri: str, name: str, span: Span) -> Iterator[pa.Array]:
    with open_parquet(uri, uri) as file:
        for batch in file.iter_batches(_BATCH_ROWS, span.row_groups, [name], use_threads=False):
            yield batch.column(0)


def _not_vectors(uri: str, name: str, error: Exception) -> GarnerError:
    return GarnerError(f"Cannot read the {name} column of {uri}: {first_line(error)}. It must hold lists of numbers.")


def _usual_width(uri: str, name: str) -> int:
    try:
        lengths = pc.list_value_length(next(_embedding_lists(uri, name, Span()), pa.array([]))).fill_null(0).to_numpy()
        if not lengths.any():
            raise ValueError("its first embeddings are all empty")
    except (pa.ArrowException, ValueError) as error:
        raise _not_vectors(uri, name, error) from None
    return int(np.bincount(lengths[lengths > 0]).argmax())


def describe_parquet(uri: str) -> tuple[list[Span], VectorColumn | None]:
    """Return the spans of a table that separate tasks can read, and its column of vectors if it has one."""
    if not is_parquet(uri):
        return [Span()], None
    with open_parquet(uri, uri) as file:
        metadata = file.schema_arrow.metadata or {}
        sizes = [file.metadata.row_group(number).num_rows for number in range(file.num_row_groups)]
    runs = batched_by_rows(np.flatnonzero(sizes).tolist(), sizes.__getitem__, parts.PART_ROWS)
    starts = np.cumsum([0, *sizes]).tolist()
    spans = [Span(starts[run[0]], run) for run in runs] if runs and b"geo" not in metadata else [Span()]
    name = embedding_column(uri) if runs else None
    if name is None:
        return spans, None
    encoder = metadata.get(ENCODER_KEY.encode(), UNKNOWN_ENCODER.encode()).decode()
    return spans, VectorColumn(uri, name, _usual_width(uri, name), encoder)


def _vector_batches(column: VectorColumn, span: Span) -> Iterator[Array]:
    """Yield a span's vectors in batches. An embedding that is null or has an unusual length becomes NaN."""
    try:
        for lists in _embedding_lists(column.uri, column.name, span):
            fits = pc.list_value_length(lists).fill_null(0).to_numpy() == column.width
            vectors = np.full((len(lists), column.width), np.nan, dtype=np.float32)
            values = (lists if fits.all() else lists.filter(fits)).flatten().to_numpy(zero_copy_only=False)
            vectors[fits] = values.reshape(-1, column.width)
            yield vectors
    except (pa.ArrowException, ValueError, TypeError) as error:
        raise _not_vectors(column.uri, column.name, error) from None


def _versions(vectors: Array) -> list[str | None]:
    rows = zip(vectors, np.isfinite(vectors.sum(axis=1)), strict=True)
    return [hashlib.sha256(row).hexdigest()[:32] if is_finite else None for row, is_finite in rows]


def with_vector_versions(chunks: Iterator[pa.Table], column: VectorColumn, span: Span) -> Iterator[pa.Table]:
    """Yield a span's rows with their vectors' hashes as `version`. Rows of unusable ones are rejected."""
    versions = (version for vectors in _vector_batches(column, span) for version in _versions(vectors))
    for rows in chunks:
        found = list(islice(versions, len(rows)))
        reasons = [None if version else _UNUSABLE for version in found]
        changed = {"path": [""] * len(rows), "version": found, "reason": reasons}
        yield pa.table({name: rows[name] for name in rows.column_names} | changed, rows.schema)


@task("send_to_spans", scratch=True)
def _send_to_spans(stage: StageStore, files: list[StoredFile], *, first_lines: list[int], count: int) -> Receipt:
    pending = stage.city.read_tables(files)
    spans = np.searchsorted(first_lines, pending["line"].to_numpy(), side="right") - 1
    return send(stage.scratch, pending, spans, count)


def _with_vectors(pending: pa.Table, column: VectorColumn, span: Span) -> Iterator[pa.Table]:
    lines = pending["line"].to_numpy()
    start = span.first_line
    for batch in _vector_batches(column, span):
        first, last = np.searchsorted(lines, [start, start + len(batch)])
        rows = pending[first:last]
        vectors = batch[lines[first:last] - start]
        if _versions(vectors) != rows["version"].to_pylist():
            raise GarnerError(f"{column.uri} changed while it was being read. Run the command again.")
        yield rows.append_column("embedding", vector_column(vectors))
        start += len(batch)


@task("carry_vectors", scratch=True)
def _send_vectors(
    stage: StageStore, job: tuple[Span, Inbox], *, column: VectorColumn, bounds: list[int], max_rows: int, count: int
) -> Receipt:
    """Read the vectors of a span's pending rows from the table, and send them to their areas."""
    span, inbox = job
    pending = receive(stage.city, inbox).sort_by("line")
    batches = parts.rebatched(_with_vectors(pending, column, span), max_rows)
    return combine(parts.send_by_place(stage, rows, HALO_RESOLUTION, bounds, count) for rows in batches)


@task("pack_area", scratch=True)
def _pack_area(stage: StageStore, area: Inbox, *, pack_photos: int, run: str) -> Receipt:
    for rows in parts.rebatched([parts.receive_area(stage, area)], pack_photos):
        no_text = pa.nulls(len(rows), pa.string())
        store_pack(stage, IMPORTED, [rows.append_column("checksum", no_text).append_column("reason", no_text)], run)
    return Receipt()


def import_vectors(
    executor: Executor, pending: list[StoredFile], column: VectorColumn, spans: list[Span], run: str
) -> None:
    """Fetch the vectors of the `pending` rows from the table, and store them by place."""
    max_rows = max(1, min(parts.PART_ROWS, _MAX_TASK_BYTES // (4 * column.width)))
    by_span: dict[str, Any] = {"count": len(spans), "first_lines": [span.first_line for span in spans]}
    inboxes, _ = executor.shuffle("sorting by row", _send_to_spans, parts.batched(pending), **by_span)
    bounds = parts.place_bounds(executor, pending, HALO_RESOLUTION, parts.part_count(pending, part_rows=max_rows))
    by_place: dict[str, Any] = {"count": len(bounds) + 1, "bounds": bounds, "column": column, "max_rows": max_rows}
    needed = filter(all, zip(spans, inboxes, strict=True))
    areas, _ = executor.shuffle("importing vectors", _send_vectors, needed, **by_place)
    executor.map("packing vectors", _pack_area, filter(None, areas), pack_photos=parts.PACK_PHOTOS, run=run)
