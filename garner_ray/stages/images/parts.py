"""Partitions the city's photos, so that no task holds more than a part of them.

They are split by id to look them up in the cache, and by place to be encoded and stored.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from garner_ray.arrays import Array
from garner_ray.execution.executor import Executor
from garner_ray.execution.shuffle import Inbox, batched_by_rows, receive, send
from garner_ray.execution.tasks import task
from garner_ray.geo.cells import cells_at
from garner_ray.readers.columns import whole_numbers
from garner_ray.stages.images.names import IN_TAR, VIEW
from garner_ray.store.city import StageStore
from garner_ray.store.manifest import Receipt, StoredFile

PART_ROWS = 131_072
"""About how many photos' ids, paths and positions a task holds."""
PACK_PHOTOS = 16_384
"""How many photos' vectors share a file."""
# H3 leaves these bits of a cell unused, up to resolution 9.
_SPARE_BITS = (1 << 18) - 1
H3_ORDER = [("cell", "ascending"), ("image_id", "ascending")]


def row_count(files: Iterable[StoredFile]) -> int:
    """Return the total number of rows in some stored files."""
    return sum(file.rows for file in files)


def part_count(*tables: Sequence[StoredFile], part_rows: int | None = None) -> int:
    """Return the number of parts that the largest of the tables needs."""
    most_rows = max(map(row_count, tables))
    return max(1, math.ceil(most_rows / (part_rows or PART_ROWS)))


def batched(files: Iterable[StoredFile], most_rows: int | None = None) -> list[list[StoredFile]]:
    """Join small files, in order, into batches of up to a part's rows."""
    return batched_by_rows(files, lambda file: file.rows, most_rows or PART_ROWS)


def rebatched(tables: Iterable[pa.Table], rows: int) -> Iterator[pa.Table]:
    """Yield the same rows in tables of `rows` rows each. The last may be smaller."""
    held: list[pa.Table] = []
    for table in tables:
        held.append(table)
        while sum(map(len, held)) >= rows:
            joined = pa.concat_tables(held)
            held = [joined[rows:]]
            yield joined[:rows]
    if sum(map(len, held)):
        yield pa.concat_tables(held)


def as_frame(table: pa.Table) -> pd.DataFrame:
    """Convert a table to pandas, with nullable types for its flags and its 32-bit integers."""
    return table.to_pandas(types_mapper={pa.bool_(): pd.BooleanDtype(), pa.int32(): pd.Int32Dtype()}.get)


def as_table(frame: pd.DataFrame, schema: dict[str, pa.DataType]) -> pa.Table:
    """Convert the columns of a frame that `schema` names to Arrow, without pandas' index and metadata."""
    return pa.Table.from_pandas(frame, pa.schema(schema), preserve_index=False).replace_schema_metadata()


def _hashes(values: pa.ChunkedArray) -> Array:
    return np.asarray(pd.util.hash_array(values.to_numpy(), categorize=False) >> np.uint64(1), dtype=np.int64)


def id_hashes(ids: pa.ChunkedArray) -> Array:
    """Hash ids so that those which can name the same file are equal: `7`, `7.0` and its view `7_90`."""
    return _hashes(whole_numbers(pc.replace_substring_regex(ids, f"({VIEW}|{IN_TAR})+$", "")))


def position_hashes(photos: pa.Table) -> Array:
    """Return a hash of each photo's exact position."""
    return _hashes(pc.add(photos["lon"], pc.multiply(photos["lat"], 360)))


def send_by_id(stage: StageStore, table: pa.Table, ids: pa.ChunkedArray, count: int) -> Receipt:
    """Send each row to one of `count` parts, by the hash of its entry in `ids`."""
    return send(stage.scratch, table, id_hashes(ids) % count, count)


def _with_cells(photos: pa.Table, resolution: int) -> pa.Table:
    cells = cells_at(lon=photos["lon"].to_numpy(), lat=photos["lat"].to_numpy(), resolution=resolution)
    return photos.append_column("cell", pa.array(cells))


def _place_keys(photos: pa.Table) -> Array:
    """Return sort keys in H3 order. A hash of the position splits a crowded cell, but never separates two copies."""
    return np.asarray((photos["cell"].to_numpy() & ~_SPARE_BITS) | (position_hashes(photos) & _SPARE_BITS))


def bounds_at(cell_ranges: list[list[int]]) -> list[int]:
    """Return the sort keys at which areas must start in order to match these ranges of cells."""
    return [first & ~_SPARE_BITS for first, _ in cell_ranges]


@task("sample_places", scratch=True)
def _sample_places(stage: StageStore, part: StoredFile, *, resolution: int, count: int) -> Receipt:
    keys = np.sort(_place_keys(_with_cells(stage.city.read_table(part), resolution)))
    return Receipt(facts={"bounds": keys[np.arange(1, count) * len(keys) // count].tolist()})


def place_bounds(executor: Executor, parts: Sequence[StoredFile], resolution: int, count: int) -> list[int]:
    """Return sort keys that cut the city into `count` areas of about equal size, from one part as a random sample."""
    if count == 1:
        return []
    largest = max(parts, key=lambda file: file.rows)
    sampled = executor.one("sampling places", _sample_places, largest, resolution=resolution, count=count)
    return list(sampled.facts["bounds"])


def send_by_place(stage: StageStore, photos: pa.Table, resolution: int, bounds: list[int], count: int) -> Receipt:
    """Add each photo's H3 `cell`, and send it to its area among the `count` that `bounds` separate."""
    photos = _with_cells(photos, resolution)
    areas = np.searchsorted(np.array(bounds, dtype=np.int64), _place_keys(photos), side="right")
    return send(stage.scratch, photos, areas, count)


@task("send_to_areas", scratch=True)
def _send_to_areas(stage: StageStore, files: list[StoredFile], **areas: Any) -> Receipt:
    return send_by_place(stage, stage.city.read_tables(files), **areas)


def send_to_areas(executor: Executor, parts: Sequence[StoredFile], resolution: int, bounds: list[int]) -> list[Inbox]:
    """Shuffle photos into the areas that `bounds` separate, and return the areas' inboxes."""
    areas: dict[str, Any] = {"count": len(bounds) + 1, "resolution": resolution, "bounds": bounds}
    return executor.shuffle("sorting by place", _send_to_areas, batched(parts), **areas)[0]


def split_by_place(executor: Executor, parts: Sequence[StoredFile], resolution: int) -> list[Inbox]:
    """Shuffle photos that are partitioned by id into areas of about a part's size, and return the areas' inboxes."""
    return send_to_areas(executor, parts, resolution, place_bounds(executor, parts, resolution, part_count(parts)))


def receive_area(stage: StageStore, area: Inbox) -> pa.Table:
    """Read an area's photos in H3 order, so that consecutive rows lie close together."""
    return receive(stage.city, area).sort_by(H3_ORDER)
