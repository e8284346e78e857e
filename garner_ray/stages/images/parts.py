"""How the city's photos are split, so that no task holds more than a part of them.

They are split by id to find what is known of each, and by place to be encoded and stored.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TypeVar

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from garner_ray.arrays import Array
from garner_ray.geo.cells import cells_at
from garner_ray.runtime.cluster import map_parts
from garner_ray.stages.images.names import IN_TAR, VIEW
from garner_ray.store import exchange
from garner_ray.store.city import StageStore
from garner_ray.store.manifest import Receipt, StoredFile, combine
from garner_ray.store.receipts import Tasks
from garner_ray.tables.columns import whole_numbers

T = TypeVar("T")

PART_ROWS = 131_072
"""About how many photos' ids, paths and positions a task holds."""
PACK_PHOTOS = 16_384
"""How many photos' vectors share a file."""
# H3 leaves these bits of a cell unused, up to resolution 9.
_SPARE_BITS = (1 << 18) - 1


def part_count(*tables: Sequence[StoredFile], part_rows: int | None = None) -> int:
    """Enough parts for the largest of the tables."""
    rows = max(sum(file.rows for file in table) for table in tables)
    return max(1, -(-rows // (part_rows or PART_ROWS)))


def in_runs(items: Iterable[T], rows_of: Callable[[T], int]) -> list[list[T]]:
    """Joins small items, in order, up to a part's rows."""
    runs: list[list[T]] = []
    room = 0
    for item in items:
        if not runs or rows_of(item) > room:
            runs.append([])
            room = PART_ROWS
        runs[-1].append(item)
        room -= rows_of(item)
    return runs


def file_runs(files: Iterable[StoredFile]) -> list[list[StoredFile]]:
    return in_runs(files, lambda file: file.rows)


def resized(tables: Iterable[pa.Table], rows: int) -> Iterator[pa.Table]:
    """The same rows, in tables of `rows` and one of what is left."""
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
    return table.to_pandas(types_mapper={pa.bool_(): pd.BooleanDtype(), pa.int32(): pd.Int32Dtype()}.get)


def as_table(frame: pd.DataFrame, schema: dict[str, pa.DataType]) -> pa.Table:
    return pa.Table.from_pandas(frame, pa.schema(schema), preserve_index=False).replace_schema_metadata()


def _hashes(values: pa.ChunkedArray) -> Array:
    return np.asarray(pd.util.hash_array(values.to_numpy(), categorize=False) >> np.uint64(1), dtype=np.int64)


def send_by_id(stage: StageStore, name: str, table: pa.Table, ids: pa.ChunkedArray, count: int) -> Receipt:
    """Ids that can name the same file go to the same part: `7`, `7.0` and its view `7_90`."""
    points = whole_numbers(pc.replace_substring_regex(ids, f"({VIEW}|{IN_TAR})+$", ""))
    return Receipt(tables={"sent": [exchange.send(stage.scratch, name, table, _hashes(points) % count, count)]})


def all_sent(receipts: Iterable[Receipt]) -> list[StoredFile]:
    return combine(receipts).tables.get("sent", [])


def with_cells(photos: pa.Table, resolution: int) -> pa.Table:
    cells = cells_at(lon=photos["lon"].to_numpy(), lat=photos["lat"].to_numpy(), resolution=resolution)
    return photos.append_column("cell", pa.array(cells))


def _place_keys(photos: pa.Table) -> Array:
    """In H3 order. The position's hash lets a cell with millions of photos be split, but never parts two copies."""
    positions = pc.add(photos["lon"], pc.multiply(photos["lat"], 360))
    keys: Array = (photos["cell"].to_numpy() & ~_SPARE_BITS) | (_hashes(positions) & _SPARE_BITS)
    return keys


def _sample_places(stage: StageStore, part: StoredFile, *, resolution: int, count: int) -> Receipt:
    keys = np.sort(_place_keys(with_cells(stage.city.read_table(part), resolution)))
    return Receipt(facts={"bounds": keys[np.arange(1, count) * len(keys) // count].tolist()})


def place_bounds(tasks: Tasks, parts: Sequence[StoredFile], resolution: int, count: int) -> list[int]:
    """What cuts the city into `count` areas with about as many photos. A part by id is a fair sample of them all."""
    if count == 1:
        return []
    largest = max(parts, key=lambda file: file.rows)
    (sampled,) = map_parts(tasks, "sampling places", _sample_places, [largest], resolution=resolution, count=count)
    return list(sampled.facts["bounds"])


def send_by_place(stage: StageStore, photos: pa.Table, resolution: int, bounds: list[int]) -> StoredFile:
    photos = with_cells(photos, resolution)
    areas = np.searchsorted(np.array(bounds, dtype=np.int64), _place_keys(photos), side="right")
    return exchange.send(stage.scratch, "by-place", photos, areas, len(bounds) + 1)


def _send_to_areas(stage: StageStore, run: list[StoredFile], *, resolution: int, bounds: list[int]) -> Receipt:
    return Receipt(tables={"sent": [send_by_place(stage, stage.city.read_tables(run), resolution, bounds)]})


def send_to_areas(tasks: Tasks, parts: Sequence[StoredFile], resolution: int, bounds: list[int]) -> list[StoredFile]:
    sent = map_parts(tasks, "sorting by place", _send_to_areas, file_runs(parts), resolution=resolution, bounds=bounds)
    return all_sent(sent)


def split_by_place(tasks: Tasks, parts: Sequence[StoredFile], resolution: int) -> tuple[list[StoredFile], range]:
    """From parts by id: the files to receive from, and the areas."""
    areas = range(part_count(parts))
    bounds = place_bounds(tasks, parts, resolution, len(areas))
    return send_to_areas(tasks, parts, resolution, bounds), areas


def receive_area(stage: StageStore, sent: Sequence[StoredFile], area: int) -> pa.Table:
    """In H3 order, so that any run of rows covers a small area."""
    return exchange.receive(stage.city, sent, area).sort_by([("cell", "ascending"), ("image_id", "ascending")])
