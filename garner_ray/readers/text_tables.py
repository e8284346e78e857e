"""Reads a plain table, such as CSV, xlsx, JSON or Parquet, with every cell as text, so that no id is ever altered."""

import math
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from garner_ray.errors import GarnerError, first_line
from garner_ray.readers import columns, rows
from garner_ray.readers.columns import is_geometry, plain_name
from garner_ray.readers.extra_rows import data_rows
from garner_ray.readers.formats import refuse_huge_document, sniff
from garner_ray.readers.rows import Reading
from garner_ray.store import files

_CHUNK_ROWS = 16_384
_JSON_START = re.compile(r"\s*\[?\s*\{")


class NoHeaderError(GarnerError):
    """No row of a table names the columns that are needed."""


def cell_text(cell: object) -> str | None:
    """Return a cell of any type as trimmed text, or None if it is blank or nested. `3.0` becomes `3`."""
    if isinstance(cell, float):
        if abs(cell) >= 1e15:  # A float this large has lost digits, which `refuse_rounded_ids` sees by this form.
            return f"{cell:.15e}"
        if math.isnan(cell):
            return None
        return str(int(cell)) if cell.is_integer() else str(cell)
    if isinstance(cell, bytes):  # Such as a shape in WKB.
        return cell.hex() or None
    if cell is None or isinstance(cell, list | dict):
        return None
    text = str(cell).strip().strip("\u200b")
    # Drop the apostrophe that `garner export` and others add to keep a spreadsheet from running a cell as a formula.
    if text.startswith(("'=", "'+", "'-", "'@")):
        return text[1:]
    return text or None


def refuse_rounded_ids(ids: pa.ChunkedArray, label: str) -> None:
    """Raise an error if an id is in scientific notation, such as `1.23E+15`, which means that it has lost digits."""
    rounded = ids.filter(pc.match_substring_regex(ids, r"^[0-9][.,][0-9]+[eE]\+[0-9]{2}$"))
    if len(rounded):
        raise GarnerError(
            f"{label} has the id {rounded[0].as_py()}: a spreadsheet has rounded a long number, and its digits "
            "are lost. Use the original file, or import that column as text."
        )


def _wanted_positions(header: Sequence[object], reading: Reading) -> dict[str, int]:
    """Return the position in the header of each column to keep, by the name that it will have."""
    positions: dict[str, int] = {}
    for position, name in enumerate(map(plain_name, header)):
        if header[position] is None or not name or not reading.wants(name):
            continue
        name = str(header[position]).strip() if reading.keeps_names else name
        if name in positions:
            raise GarnerError(f"{reading.label} has two columns named {header[position]!r}. Rename or remove one.")
        positions[name] = position
    return positions


def _padded_texts(cells: rows.Rows, width: int, label: str) -> Iterator[list[str | None]]:
    for row in cells:
        texts = [cell_text(cell) for cell in row]
        if any(texts[width:]):
            raise GarnerError(
                f"{label} has a row with more cells than its header: {','.join(map(str, row))[:200]}. "
                "Quote the cells that hold the delimiter, such as numbers with a decimal comma."
            )
        yield texts[:width] + [None] * (width - len(texts))


def _from_rows(cells: rows.Rows, reading: Reading, delimiter: str) -> Iterator[pa.Table]:
    header = next(cells)
    data = data_rows([cell_text(cell) for cell in header], _padded_texts(cells, len(header), reading.label), reading)
    kept = list(islice(data, _CHUNK_ROWS))
    if kept and reading.wanted:  # A column of shapes is kept whatever its name, since it may give the positions.
        shape_columns = [plain_name(name) for name, cell in zip(header, kept[0], strict=True) if is_geometry(cell)]
        reading = replace(reading, wanted={*reading.wanted, *shape_columns})
    positions = _wanted_positions(header, reading)
    schema = pa.schema(dict.fromkeys(positions, pa.string()), {"delimiter": delimiter})
    while kept:
        yield pa.table({name: [row[position] for row in kept] for name, position in positions.items()}, schema)
        kept = list(islice(data, _CHUNK_ROWS))


def _from_arrow(table: pa.Table, reading: Reading) -> pa.Table:
    texts = {}
    for name, position in _wanted_positions(table.column_names, reading).items():
        column = table.column(position)
        if pa.types.is_integer(column.type):
            texts[name] = column.cast(pa.string())
        else:
            chunks = [pa.array(map(cell_text, chunk.to_pylist()), pa.string()) for chunk in column.chunks]
            texts[name] = pa.chunked_array(chunks, pa.string())
    return pa.table(texts)


def as_frame(table: pa.Table) -> Any:
    """Return a table of text as a pandas frame, with the delimiter of its file among the `attrs`."""
    frame = table.to_pandas()
    frame.attrs["delimiter"] = (table.schema.metadata or {}).get(b"delimiter", b"").decode()
    return frame


def frame_as_text(frame: Any, reading: Reading) -> pa.Table:
    """Return the wanted columns of a pandas frame as text, under their plain names."""
    cells = frame.astype(object).where(frame.notna(), None)
    texts = [pa.array(map(cell_text, column), pa.string()) for _, column in cells.items()]
    table = _from_arrow(pa.table(texts, list(map(str, frame))), reading)
    if not reading.is_header(table.column_names):
        raise _no_header(reading)
    (table,) = _not_empty(iter([table]), reading)
    return table


@contextmanager
def open_parquet(uri: str, label: str) -> Iterator[pq.ParquetFile]:
    """Open a Parquet file so that it can be read a batch at a time, however large its row groups are."""
    try:
        with files.open_seekable(uri) as file:
            yield pq.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)
    except (pa.ArrowException, OSError) as error:
        raise GarnerError(f"{label} is not a whole Parquet file ({first_line(error)}). Write it again.") from None


def _from_parquet(uri: str, reading: Reading, row_groups: Sequence[int] | None) -> Iterator[pa.Table]:
    with open_parquet(uri, reading.label) as file:
        flat = [field for field in file.schema_arrow if not pa.types.is_nested(field.type)]
        schema = pa.schema(field for field in flat if reading.wants(plain_name(field.name)))
        names = set(map(plain_name, schema.names))
        if columns.find(names, columns.GEOMETRY):
            names |= {"lon", "lat"}
        if not reading.is_header(names):
            raise _no_header(reading)
        for batch in file.iter_batches(_CHUNK_ROWS, row_groups, schema.names, use_threads=False):
            yield _from_arrow(pa.table(batch), reading)


def _no_header(reading: Reading, text: str = "") -> GarnerError:
    head = text[:4096].strip()
    start = f" It starts with {head.splitlines()[0][:150]!r}." if head else ""
    return NoHeaderError(
        f"{reading.label} needs a header row with {reading.needs}.{start} Rename its columns to these."
    )


def _not_empty(chunks: Iterator[pa.Table], reading: Reading) -> Iterator[pa.Table]:
    has_rows = False
    for chunk in filter(len, chunks):
        has_rows = True
        yield chunk
    if not has_rows:
        raise GarnerError(f"{reading.label} has a header but no rows. Export it again.")


def parquet_chunks(uri: str, reading: Reading, row_groups: Sequence[int] | None = None) -> Iterator[pa.Table]:
    """Yield the wanted columns of a local or S3 Parquet file as text, in batches: from `row_groups`, or from all."""
    return _not_empty(_from_parquet(uri, reading, row_groups), reading)


def table_chunks(path: Path, reading: Reading) -> Iterator[pa.Table]:
    """Yield the wanted columns of a plain table that is not in an archive, in batches. Shapes stay text."""
    file_format = sniff(path, reading.label)
    if file_format == "parquet":
        return parquet_chunks(str(path), reading)
    text = ""
    delimiter = ""
    if file_format == "zip":
        cells = rows.sheet_rows(path, reading)
    else:
        text = rows.read_text(path, reading)
        if _JSON_START.match(text):
            if text[:4096].lstrip().startswith("["):
                refuse_huge_document(path, reading.label, "JSON Lines")
            cells = rows.json_rows(text, reading)
        else:
            cells, delimiter = rows.delimited_rows(text, reading)
    if cells is None:
        raise _no_header(reading, text)
    return _not_empty(_from_rows(cells, reading, delimiter), reading)
