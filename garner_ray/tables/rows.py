"""Rows of cells from delimited text, spreadsheets and JSON Lines. Titles and blank rows are passed over."""

import codecs
import csv
import json
import re
import zipfile
from collections.abc import Callable, Collection, Iterator, Sequence
from itertools import chain, islice
from pathlib import Path

from garner_ray.errors import GarnerError, first_line
from garner_ray.tables.columns import plain_name
from garner_ray.tables.formats import refuse_huge_document, refuse_zip_bomb

Rows = Iterator[Sequence[object]]
IsHeader = Callable[[Collection[str]], bool]

MAX_TITLE_ROWS = 50
MAX_LINE_CHARACTERS = 1_000_000


def _from_header(rows: Rows, is_header: IsHeader) -> Rows | None:
    for row in islice(rows, MAX_TITLE_ROWS + 1):
        if is_header({plain_name(cell) for cell in row}):
            return chain([row], rows)
    return None


def text_encoding(path: Path) -> str:
    with path.open("rb") as file:
        head = file.read(4096)
        if head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
            return "utf-16"
        if head.count(0) > len(head) // 4:
            return "utf-16-le" if head[1::2].count(0) > head[::2].count(0) else "utf-16-be"
        decoder = codecs.getincrementaldecoder("utf-8")()
        try:
            for block in chain([head], iter(lambda: file.read(1 << 20), b"")):
                decoder.decode(block)
        except UnicodeDecodeError:
            return "cp1252"  # What Excel on Windows calls "CSV" in western Europe and the Americas.
    return "utf-8-sig"


def _lines(path: Path, label: str, encoding: str) -> Iterator[str]:
    with path.open(encoding=encoding, errors="replace", newline="") as file:
        for number, line in enumerate(iter(lambda: file.readline(MAX_LINE_CHARACTERS), ""), start=1):
            if len(line) == MAX_LINE_CHARACTERS:
                raise GarnerError(
                    f"{label}, line {number}: longer than {MAX_LINE_CHARACTERS:,} characters. "
                    "Save the table with one row to a line."
                )
            yield line.replace("\x1a", "").replace("\ufeff", "")


def _cells(lines: Iterator[str], label: str, delimiter: str) -> Rows:
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    last_line = 0
    try:
        for row in reader:
            # An unclosed quote would otherwise swallow the rows after it without a word.
            if reader.line_num - last_line > 1 and any(_holds_rows(cell, delimiter, len(row)) for cell in row):
                raise csv.Error("a quote is never closed")
            last_line = reader.line_num
            yield row
    except csv.Error as error:
        raise GarnerError(f"{label}, line {last_line + 1}: {error}. Check the quotes on that line.") from None


def _holds_rows(cell: str, delimiter: str, width: int) -> bool:
    return any(line.count(delimiter) >= max(width - 1, 2) for line in cell.splitlines()[1:])


def delimited_rows(path: Path, label: str, is_header: IsHeader) -> Rows | None:
    """The delimiter is the one under which some early row is a header."""
    encoding = text_encoding(path)
    head = list(islice(_lines(path, label, encoding), MAX_TITLE_ROWS + 1))
    for delimiter in ",;\t| ":
        if _from_header(csv.reader((line[:100_000] for line in head), delimiter=delimiter), is_header):
            return _from_header(_cells(_lines(path, label, encoding), label, delimiter), is_header)
    return None


def sheet_rows(path: Path, label: str, is_header: IsHeader) -> Rows | None:
    """The first sheet that has the header."""
    import openpyxl

    refuse_zip_bomb(path, label)
    try:
        with path.open("rb") as file:
            found = []
            for sheet in openpyxl.load_workbook(file, read_only=True, data_only=True).worksheets:
                sheet.reset_dimensions()
                if sheet.sheet_state == "visible" and (rows := _from_header(sheet.values, is_header)):
                    found.append((sheet.title, list(rows)))
    except (zipfile.BadZipFile, KeyError, ValueError, SyntaxError, OSError) as error:
        raise GarnerError(f"{label} is not a whole xlsx workbook ({first_line(error)}). Save it again.") from None
    if len(found) > 1:
        names = ", ".join(repr(title) for title, _ in found)
        raise GarnerError(f"{label} has several sheets that fit: {names}. Keep one, or put them on one sheet.")
    return iter(found[0][1]) if found else None


def _json_objects(path: Path, label: str) -> Iterator[dict[str, object]]:
    encoding = text_encoding(path)
    with path.open(encoding=encoding, errors="replace") as file:
        is_array = re.match(r"\s*\[", file.read(4096))
    if is_array:
        refuse_huge_document(path, label, "JSON Lines")
    texts = [path.read_text(encoding, errors="replace")] if is_array else _lines(path, label, encoding)
    for number, text in enumerate(texts, start=1):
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


def json_rows(path: Path, label: str, is_header: IsHeader) -> Rows | None:
    header = list({key: None for record in _json_objects(path, label) for key in record})
    rows = ([record.get(key) for key in header] for record in _json_objects(path, label))
    return chain([header], rows) if is_header({plain_name(key) for key in header}) else None
