"""Reads rows of cells from delimited text, spreadsheets and JSON, and skips any title rows above the header."""

import csv
import json
import logging
import re
import zipfile
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, islice, zip_longest
from pathlib import Path

import ftfy

from garner_ray.errors import GarnerError, did_you_mean, first_line
from garner_ray.readers.columns import GEOMETRY, is_geometry, plain_name
from garner_ray.readers.formats import refuse_zip_bomb
from garner_ray.readers.unknown import NO_NUMBER

Rows = Iterator[Sequence[object]]

log = logging.getLogger(__name__)

MAX_TITLE_ROWS = 50
MAX_LINE_CHARACTERS = 50_000_000  # A coastline in WKT takes millions.
_FENCE = re.compile(r"^(```|~~~)\w*(?=\r|$)", re.MULTILINE)  # Markdown's, around a table copied from a page.
ENCODING_ADVICE = (
    "name its encoding: --set roads.encoding=NAME, images.encoding or evaluate.encoding; a layer's `encoding`; or "
    "`predict --encoding NAME`"
)


@dataclass(frozen=True)
class Reading:
    """How to read one table: how to recognise its header, which columns to keep, and its text encoding."""

    label: str
    """The file's name in error messages."""
    is_header: Callable[[Collection[str]], bool]
    """Whether a row is the header, given its cells as `plain_name` spells them."""
    needs: str
    """The columns that `is_header` requires, in words, for error messages."""
    wanted: Collection[str] | None = None
    encoding: str | None = None
    sheet: str | None = None
    """The sheet to read, if the table is a workbook."""
    keeps_names: bool = False
    """Whether columns keep the names that the file gives them, in place of their plain spellings."""
    warn: Callable[[str], None] = log.warning
    """Takes a sentence about anything that was guessed or left out."""

    def wants(self, name: str) -> bool:
        """Whether to keep the column with this plain name. A column of shapes is always kept."""
        return self.wanted is None or name in self.wanted or name in GEOMETRY


def _names_shapes(row: Sequence[object], below: Sequence[object]) -> bool:
    """Whether a row names a column of shapes: by a usual name, or by any name that stands directly above a shape."""
    above = [str(name or "").lower() for name, cell in zip(row, below, strict=False) if is_geometry(cell)]
    is_named = any(name and not is_geometry(name) and not re.fullmatch(NO_NUMBER, name) for name in above)
    return (is_named and not any(below[len(row) :])) or any(plain_name(cell) in GEOMETRY for cell in row)


def _from_header(rows: Rows, reading: Reading) -> Rows | None:
    head = list(islice(rows, MAX_TITLE_ROWS + 1))
    for number, (row, below) in enumerate(zip_longest(head, head[1:], fillvalue=())):
        position = {"lon", "lat"} if _names_shapes(row, below) else set()
        if reading.is_header({plain_name(cell) for cell in row if cell} - {""} | position):
            return chain(head[number:], rows)
    return None


def read_text(path: Path, reading: Reading) -> str:
    """Return the file's text, decoded with the encoding that the user named, or else the one that ftfy guesses."""
    data = path.read_bytes()
    label = reading.label
    named = reading.encoding
    advice = f"Save it as UTF-8, or {ENCODING_ADVICE}."
    try:
        text, encoding = (data.decode(named), named) if named else ftfy.guess_bytes(data)
    except (UnicodeError, LookupError):  # Without a name, only a broken file with UTF-16's BOM fails.
        raise GarnerError(f"{label} is not text in {named or 'UTF-16'}. {advice}") from None
    if "\0" in text:
        raise GarnerError(f"{label} has NUL characters, as UTF-16 without a BOM does. {advice}")
    if not (named or encoding.startswith("utf")):
        reading.warn(f"{label} is read as {encoding.removeprefix('sloppy-')}. If that is wrong, {ENCODING_ADVICE}.")
    text = text.replace("\x1a", "").replace("\ufeff", "")  # DOS's end-of-file mark, and the BOM of each joined file.
    return _FENCE.sub("", text) if _FENCE.search(text[:4096]) else text


def _lines(text: str, label: str) -> Iterator[str]:
    for number, line in enumerate(re.finditer(r"[^\r\n]+\r?\n?|\r\n?|\n", text), start=1):
        if len(line[0]) >= MAX_LINE_CHARACTERS:
            raise GarnerError(
                f"{label}, line {number}: longer than {MAX_LINE_CHARACTERS:,} characters. "
                "Save the table with one row to a line."
            )
        yield line[0]


def _cells(lines: Iterator[str], label: str, delimiter: str) -> Rows:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE_CHARACTERS))
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    last_line = 0
    try:
        for row in reader:
            # An unclosed quote would otherwise silently swallow the rows after it.
            if reader.line_num - last_line > 1 and any(_holds_rows(cell, delimiter, len(row)) for cell in row):
                raise csv.Error("a quote is never closed")
            last_line = reader.line_num
            yield row
    except csv.Error as error:
        raise GarnerError(f"{label}, line {last_line + 1}: {error}. Check the quotes on that line.") from None


def _holds_rows(cell: str, delimiter: str, width: int) -> bool:
    return any(line.count(delimiter) >= max(width - 1, 2) for line in cell.splitlines()[1:])


def delimited_rows(text: str, reading: Reading) -> tuple[Rows | None, str]:
    """Return the rows from the header on, and their delimiter: the first that reveals a header, if any does."""
    head = [line[:100_000] for line in islice(_lines(text, reading.label), MAX_TITLE_ROWS + 1)]
    for delimiter in ",;\t| ":
        cells = (next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), []) for line in head)
        # A quoted name may run over several lines, and a shortened line may leave a quote open.
        whole = csv.reader((line for line in head if len(line) < 100_000), delimiter=delimiter)
        if _from_header(cells, reading) or _from_header(whole, reading):
            return _from_header(_cells(_lines(text, reading.label), reading.label, delimiter), reading), delimiter
    return None, ""


def sheet_rows(path: Path, reading: Reading) -> Rows | None:
    """Return the rows of the one visible xlsx sheet that has the header, or None if no sheet has it."""
    import openpyxl

    label = reading.label
    refuse_zip_bomb(path, label)
    try:
        with path.open("rb") as file:
            found = []
            book = openpyxl.load_workbook(file, read_only=True, data_only=True)
            if reading.sheet not in (None, *book.sheetnames):
                raise GarnerError(f"{label} has no such sheet. {did_you_mean(str(reading.sheet), book.sheetnames)}")
            for sheet in book.worksheets:
                sheet.reset_dimensions()
                is_chosen = sheet.title == reading.sheet if reading.sheet else sheet.sheet_state == "visible"
                rows = _from_header(sheet.values, reading) if is_chosen else None
                if rows:
                    found.append((sheet.title, list(rows)))
    except (zipfile.BadZipFile, KeyError, ValueError, SyntaxError, OSError) as error:
        raise GarnerError(f"{label} is not a whole xlsx workbook ({first_line(error)}). Save it again.") from None
    if len(found) > 1:
        names = ", ".join(repr(title) for title, _ in found)
        raise GarnerError(f"{label} has several sheets that fit: {names}. Keep one, or put them on one sheet.")
    return iter(found[0][1]) if found else None


def _shape_as_text(record: dict[str, object]) -> object:
    """Return a GeoJSON geometry as the text that a CSV cell would hold, and any other JSON object unchanged."""
    if set(record) != {"type", "coordinates"}:
        return record
    coordinates = json.dumps(record["coordinates"]).replace('"', "")  # Its integers were kept as text.
    return f'{{"type": {json.dumps(record["type"])}, "coordinates": {coordinates}}}'


def _json_objects(document: str, label: str) -> Iterator[dict[str, object]]:
    is_array = re.match(r"\s*\[", document)
    for number, text in enumerate([document] if is_array else _lines(document, label), start=1):
        try:
            # Integers stay text, as ids must.
            parsed = json.loads(text, parse_int=str, object_hook=_shape_as_text) if text.strip() else []
            objects = parsed if isinstance(parsed, list) else [parsed]
            if not all(isinstance(value, dict) for value in objects):
                raise ValueError("not an object")
        except (ValueError, RecursionError) as error:
            problem = "nested too deeply" if isinstance(error, RecursionError) else first_line(error)
            raise GarnerError(f"{label}, line {number}: {problem}. Write one JSON object to a line.") from None
        yield from objects


def json_rows(text: str, reading: Reading) -> Rows | None:
    """Return a header of all keys and a row for each object of a JSON array or JSON Lines, or None if no keys fit."""
    header = list({key: None for record in _json_objects(text, reading.label) for key in record})
    rows = ([record.get(key) for key in header] for record in _json_objects(text, reading.label))
    return _from_header(chain([header], rows), reading)
