"""Leaves out the rows of a table that are not data: units, totals, repeated headers and ruled lines."""

import re
from collections.abc import Iterator
from itertools import chain, islice, pairwise

import pyarrow as pa

from garner_ray.readers import columns
from garner_ray.readers.rows import Reading
from garner_ray.readers.unknown import NO_NUMBER

Row = list[str | None]

_RULE = re.compile(r":?-{3,}:?")
_TOTAL = re.compile(
    r"((grand|sub) ?-?)?(totals?|totale|totaal|totalt|sum|summe|summa|suma|gesamt\w*|insgesamt|razem|celkem|yhteensä|"
    r"toplam|итого|всего|合计|合計|总计|합계|average|mean)( (général|general|geral))?:?",
    re.IGNORECASE,
)
_ROWS_COMPARED = 20


def _has_number(cell: str | None) -> bool:
    """Whether a cell has digits, other than those of a unit such as m2 or veh/24h, or of the name of a datum."""
    return bool(re.search(r"[0-9]", re.sub(r"(?i)(?<=m)\^?[23]\b|(?<=[a-z])(/| per )[0-9,]+|wgs ?84", "", cell or "")))


def _is_units(row: Row, below: list[Row]) -> bool:
    """Whether the first row has words, and no number, in the columns in which the rows below it have numbers."""
    filled = ([cell for cell in column if cell] for column in zip(*below, strict=True))
    above = [cell for cell, cells in zip(row, filled, strict=False) if cells and all(map(_has_number, cells))]
    has_word = any(cell and not re.fullmatch(NO_NUMBER, cell.lower()) for cell in above)
    has_file = any(re.search(r"\.\w{3,4}$", cell or "") for cell in row)  # It is a photo that lacks its position.
    return len(above) > 1 and has_word and not has_file and not any(map(_has_number, above))


def _is_on_earth(row: Row, header: Row) -> bool:
    cells = {columns.plain_name(name): cell for name, cell in zip(header, row, strict=True)}
    position = [cells.get(columns.find(cells, spellings) or "") for spellings in (columns.LON, columns.LAT)]
    lon, lat = columns.degrees(pa.chunked_array([position], pa.string()))
    return bool(-180 <= lon <= 360 and abs(lat) <= 90)


def _is_total(row: Row, above: Row, header: Row, reading: Reading) -> bool:
    """Whether a row that starts with a word such as "Total" lacks a place. A petrol station of that name has one."""
    _, *rest = ((columns.plain_name(name), cell) for name, cell in zip(header, row, strict=True) if cell)
    names = {name for name, _ in rest}
    if columns.find(names, columns.LON) and columns.find(names, columns.LAT):  # They may have been summed too.
        return _is_on_earth(above, header) and not _is_on_earth(row, header)
    return bool(rest) and not (reading.is_header(names) or any(map(columns.is_geometry, row)))


def data_rows(header: Row, rows: Iterator[Row], reading: Reading) -> Iterator[Row]:
    """Yield the rows below `header` that hold data, and warn of those that held units or totals."""

    def leave_out(row: Row, what: str) -> None:
        reading.warn(f"{reading.label}: a row of {what} is left out: {', '.join(filter(None, row))[:100]}")

    def without_extras() -> Iterator[Row]:
        for above, row in pairwise(chain([header], rows)):
            first = next(filter(None, row), None)
            # Concatenated files repeat the header.
            if first is None or row == header:
                continue
            if _RULE.fullmatch(first) and all(map(_RULE.fullmatch, filter(None, row))):
                continue
            if _TOTAL.fullmatch(first) and _is_total(row, above, header, reading):
                leave_out(row, "totals")
            else:
                yield row

    data = without_extras()
    head = list(islice(data, _ROWS_COMPARED))
    if head and _is_units(head[0], head[1:]):
        leave_out(head.pop(0), "units")
    return chain(head, data)
