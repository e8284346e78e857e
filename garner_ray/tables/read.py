"""Reads a user's table in any supported format. Every cell is returned as text, so no id is ever altered."""

import math
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import islice
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from garner_ray.errors import GarnerError, first_line
from garner_ray.store import files
from garner_ray.tables import rows
from garner_ray.tables.columns import plain_name
from garner_ray.tables.formats import refuse_huge_document, sniff
from garner_ray.tables.rows import Reading

_LAYER_ENDINGS = (".geojson", ".gpkg", ".shp", ".fgb", ".kml", ".gpx", ".geojsonl")
_CHUNK_ROWS = 16_384


def cell_text(cell: object) -> str | None:
    if isinstance(cell, float):
        if abs(cell) >= 1e15:  # A float this large has lost digits, which `refuse_rounded_ids` sees by this form.
            return f"{cell:.15e}"
        return None if math.isnan(cell) else str(int(cell)) if cell.is_integer() else str(cell)
    if cell is None or isinstance(cell, list | dict):
        return None
    text = str(cell).strip().strip("\u200b")
    # Drop the apostrophe that `garner export` and others add to keep a spreadsheet from running a cell as a formula.
    return (text[1:] if text.startswith(("'=", "'+", "'-", "'@")) else text) or None


def refuse_rounded_ids(ids: pa.ChunkedArray, label: str) -> None:
    rounded = ids.filter(pc.match_substring_regex(ids, r"^[0-9][.,][0-9]+[eE]\+[0-9]{2}$"))
    if len(rounded):
        raise GarnerError(
            f"{label} has the id {rounded[0].as_py()}: a spreadsheet has rounded a long number, and its digits "
            "are lost. Use the original file, or import that column as text."
        )


def _wanted_positions(header: Sequence[object], reading: Reading) -> dict[str, int]:
    positions: dict[str, int] = {}
    for position, name in enumerate(map(plain_name, header)):
        if header[position] is None or not name or not reading.wants(name):
            continue
        if name in positions:
            raise GarnerError(f"{reading.label} has two columns named {header[position]!r}. Rename or remove one.")
        positions[name] = position
    return positions


def _from_rows(cells: rows.Rows, reading: Reading) -> Iterator[pa.Table]:
    header = next(cells)
    positions, width = _wanted_positions(header, reading), len(header)
    header_text = [cell_text(cell) for cell in header]
    schema = pa.schema(dict.fromkeys(positions, pa.string()))
    yield schema.empty_table()
    while chunk := list(islice(cells, _CHUNK_ROWS)):
        kept = []
        for row in chunk:
            texts = [cell_text(cell) for cell in row]
            if any(texts[width:]):
                raise GarnerError(
                    f"{reading.label} has a row with more cells than its header: {','.join(map(str, row))[:200]}. "
                    "Quote the cells that hold the delimiter, such as numbers with a decimal comma."
                )
            # Concatenated files repeat the header.
            if any(texts) and texts != header_text:
                kept.append(texts + [None] * (width - len(texts)))
        yield pa.table({name: [row[position] for row in kept] for name, position in positions.items()}, schema)


def _from_arrow(table: pa.Table, reading: Reading) -> pa.Table:
    columns = {}
    for name, position in _wanted_positions(table.column_names, reading).items():
        column = table.column(position)
        if pa.types.is_integer(column.type):
            columns[name] = column.cast(pa.string())
        else:
            chunks = [pa.array(map(cell_text, chunk.to_pylist()), pa.string()) for chunk in column.chunks]
            columns[name] = pa.chunked_array(chunks, pa.string())
    return pa.table(columns)


def frame_as_text(frame: Any, reading: Reading) -> pa.Table:
    """Return the wanted columns of a pandas frame as text, under their plain names."""
    cells = frame.astype(object).where(frame.notna(), None)
    columns = [pa.array(map(cell_text, column), pa.string()) for _, column in cells.items()]
    (table,) = _checked(iter([_from_arrow(pa.table(columns, list(map(str, frame))), reading)]), reading)
    return table


@contextmanager
def open_parquet(uri: str, label: str) -> Iterator[pq.ParquetFile]:
    """Open a Parquet file so that it can be read a batch at a time, however large its row groups are."""
    try:
        with files.open_seekable(uri) as file:
            yield pq.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)
    except (pa.ArrowException, OSError) as error:
        raise GarnerError(f"{label} is not a whole Parquet file ({first_line(error)}). Write it again.") from None


def _from_parquet(uri: str, reading: Reading, row_groups: Sequence[int] | None = None) -> Iterator[pa.Table]:
    with open_parquet(uri, reading.label) as file:
        flat = [field for field in file.schema_arrow if not pa.types.is_nested(field.type)]
        schema = pa.schema(field for field in flat if reading.wants(plain_name(field.name)))
        yield _from_arrow(schema.empty_table(), reading)
        for batch in file.iter_batches(_CHUNK_ROWS, row_groups, schema.names, use_threads=False):
            yield _from_arrow(pa.table(batch), reading)


def is_layer(path: Path, label: str) -> bool:
    """Whether the file is a GIS layer, with geometry, rather than a plain table."""
    file_format = sniff(path, label)
    if file_format == "parquet":
        with suppress(pa.ArrowException, OSError):
            return b"geo" in (pq.read_schema(path).metadata or {})
        return False
    if path.suffix.lower() in _LAYER_ENDINGS:
        return True
    start = files.read(str(path), limit=4096)
    return file_format == "other" and bool(re.search(rb'"type"\s*:\s*"Feature(Collection)?"', start))


def _checked(chunks: Iterator[pa.Table], reading: Reading, text: str = "") -> Iterator[pa.Table]:
    has_rows = False
    for chunk in chunks:
        if not reading.is_header(chunk.column_names):
            start = f" It starts with {head.splitlines()[0][:150]!r}." if (head := text[:4096].strip()) else ""
            raise GarnerError(
                f"{reading.label} needs a header row with {reading.needs}.{start} Rename its columns to these."
            )
        if len(chunk):
            has_rows = True
            yield chunk
    if not has_rows:
        raise GarnerError(f"{reading.label} has a header but no rows. Export it again.")


def local_chunks(path: Path, reading: Reading) -> Iterator[pa.Table]:
    """Yield the wanted columns in batches, under their plain names. A point layer gets `lon` and `lat`."""
    file_format, text = sniff(path, reading.label), ""
    if is_layer(path, reading.label):
        from garner_ray.tables.layers import read_layer, with_lon_lat

        return iter([frame_as_text(with_lon_lat(read_layer(path, label=reading.label, shape="Point")), reading)])
    if file_format == "parquet":
        return _checked(_from_parquet(str(path), reading), reading)
    if file_format == "zip":
        cells = rows.sheet_rows(path, reading)
    elif re.match(r"\s*\[?\s*\{", text := rows.read_text(path, reading)):
        if text[:4096].lstrip().startswith("["):
            refuse_huge_document(path, reading.label, "JSON Lines")
        cells = rows.json_rows(text, reading)
    else:
        cells = rows.delimited_rows(text, reading)
    return _checked(_from_rows(cells, reading) if cells else iter([pa.table({})]), reading, text)


def read_chunks(uri: str, reading: Reading, row_groups: Sequence[int] | None = None) -> Iterator[pa.Table]:
    """Yield batches of a local or S3 table, as `local_chunks` does. `row_groups` selects parts of a Parquet file."""
    if row_groups is not None:
        yield from _checked(_from_parquet(uri, reading, row_groups), reading)
        return
    with files.local_copy(uri) as path:
        yield from local_chunks(path, reading)
