"""Reads rows of cells from delimited text, spreadsheets and JSON, and skips any title rows above the header."""

import csv
import json
import logging
import re
import zipfile
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path

import ftfy

from garner_ray.errors import GarnerError, first_line
from garner_ray.tables.columns import plain_name
from garner_ray.tables.formats import refuse_zip_bomb

Rows = Iterator[Sequence[object]]

log = logging.getLogger(__name__)

MAX_TITLE_ROWS = 50
MAX_LINE_CHARACTERS = 1_000_000
_ADVICE = "name its encoding: --set images.encoding=NAME, --set evaluate.encoding=NAME, or `predict --encoding NAME`"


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

    def wants(self, name: str) -> bool:
        return self.wanted is None or name in self.wanted


def _from_header(rows: Rows, reading: Reading) -> Rows | None:
    for row in islice(rows, MAX_TITLE_ROWS + 1):
        if reading.is_header({plain_name(cell) for cell in row}):
            return chain([row], rows)
    return None


def read_text(path: Path, reading: Reading) -> str:
    """Return the file's text, decoded with the encoding that the user named, or else the one that ftfy guesses."""
    data, label, named = path.read_bytes(), reading.label, reading.encoding
    try:
        text, encoding = (data.decode(named), named) if named else ftfy.guess_bytes(data)
    except (UnicodeError, LookupError):  # Without a name, only a broken file with UTF-16's BOM fails.
        raise GarnerError(f"{label} is not text in {named or 'UTF-16'}. Save it as UTF-8, or {_ADVICE}.") from None
    if "\0" in text:
        raise GarnerError(f"{label} has NUL characters, as UTF-16 without a BOM does. Save it as UTF-8, or {_ADVICE}.")
    if not (named or encoding.startswith("utf")):
        log.warning(f"{label} is read as {encoding.removeprefix('sloppy-')}. If that is wrong, {_ADVICE}.")
    return text.replace("\x1a", "").replace("\ufeff", "")  # DOS's end-of-file mark, and the BOM of each joined file.


def _lines(text: str, label: str) -> Iterator[str]:
    for number, line in enumerate(re.finditer(r"[^\r\n]+\r?\n?|\r\n?|\n", text), start=1):
        if len(line[0]) >= MAX_LINE_CHARACTERS:
            raise GarnerError(
                f"{label}, line {number}: longer than {MAX_LINE_CHARACTERS:,} characters. "
                "Save the table with one row to a line."
            )
        yield line[0]


def _cells(lines: Iterator[str], label: str, delimiter: str) -> Rows:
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


def delimited_rows(text: str, reading: Reading) -> Rows | None:
    """Return the rows from the header on, split by the first delimiter that reveals a header, or None."""
    head = list(islice(_lines(text, reading.label), MAX_TITLE_ROWS + 1))
    for delimiter in ",;\t| ":
        if _from_header(csv.reader((line[:100_000] for line in head), delimiter=delimiter), reading):
            return _from_header(_cells(_lines(text, reading.label), reading.label, delimiter), reading)
    return None


def sheet_rows(path: Path, reading: Reading) -> Rows | None:
    """Return the rows of the one visible xlsx sheet that has the header, or None if no sheet has it."""
    import openpyxl

    refuse_zip_bomb(path, label := reading.label)
    try:
        with path.open("rb") as file:
            found = []
            for sheet in openpyxl.load_workbook(file, read_only=True, data_only=True).worksheets:
                sheet.reset_dimensions()
                if sheet.sheet_state == "visible" and (rows := _from_header(sheet.values, reading)):
                    found.append((sheet.title, list(rows)))
    except (zipfile.BadZipFile, KeyError, ValueError, SyntaxError, OSError) as error:
        raise GarnerError(f"{label} is not a whole xlsx workbook ({first_line(error)}). Save it again.") from None
    if len(found) > 1:
        names = ", ".join(repr(title) for title, _ in found)
        raise GarnerError(f"{label} has several sheets that fit: {names}. Keep one, or put them on one sheet.")
    return iter(found[0][1]) if found else None


def _json_objects(document: str, label: str) -> Iterator[dict[str, object]]:
    is_array = re.match(r"\s*\[", document)
    for number, text in enumerate([document] if is_array else _lines(document, label), start=1):
        try:
            # Integers stay text, as ids must.
            parsed = json.loads(text, parse_int=str) if text.strip() else []
            objects = parsed if isinstance(parsed, list) else [parsed]
            if not all(isinstance(value, dict) for value in objects):
                raise ValueError("not an object")
        except (ValueError, RecursionError) as error:
            problem = "nested too deeply" if isinstance(error, RecursionError) else first_line(error)
            raise GarnerError(f"{label}, line {number}: {problem}. Write one JSON object to a line.") from None
        yield from objects


def json_rows(text: str, reading: Reading) -> Rows | None:
    header = list({key: None for record in _json_objects(text, reading.label) for key in record})
    rows = ([record.get(key) for key in header] for record in _json_objects(text, reading.label))
    return _from_header(chain([header], rows), reading)
