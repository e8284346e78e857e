"""What a user sees: progress on stderr, and summaries and tables on stdout."""

import logging
import re
import sys
import time
from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from tqdm import tqdm

if TYPE_CHECKING:
    import pyarrow as pa

log = logging.getLogger(__name__)

_LOG_EVERY_S = 15
_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def escape_controls(text: str) -> str:
    """Return `text` with its control characters escaped, so that text from a file cannot command the terminal."""
    return _CONTROLS.sub(lambda found: ascii(found[0])[1:-1], text)


def escape_formulas(cells: "Sequence[str] | pa.ChunkedArray") -> "pa.ChunkedArray":
    """Put an apostrophe before any cell that a spreadsheet would run as a formula, which quotes do not prevent."""
    import pyarrow.compute as pc

    return pc.replace_substring_regex(cells, r"^(\s*[=+\-@]|[\t\r])", r"'\1")


@dataclass(frozen=True)
class Summary:
    """What a command prints when it ends, as JSON and as text."""

    data: dict[str, Any]
    text: str


class Progress(AbstractContextManager["Progress"]):
    """Shows progress as a bar in a terminal, and otherwise as an occasional line in the log."""

    def __init__(self, label: str, total: int, unit: str) -> None:
        self._label = label
        self._total = total
        self._unit = unit
        self._done = 0
        self._logged_at = time.monotonic()
        self._bar = tqdm(desc=label, total=total, unit=f" {unit}", leave=False, disable=not sys.stderr.isatty())

    def __exit__(self, *_: object) -> None:
        self._bar.close()

    def advance(self, count: int = 1) -> None:
        """Count `count` more units as done."""
        self.set(self._done + count)

    def set(self, done: int, note: str = "") -> None:
        """Set how many units are done in all, and show `note` beside that."""
        self._bar.set_postfix_str(note, refresh=False)
        self._bar.update(done - self._done)
        self._done = done
        if self._bar.disable and time.monotonic() - self._logged_at >= _LOG_EVERY_S:
            self._logged_at = time.monotonic()
            log.info(f"  {self._label}: {done:,} of {self._total:,} {self._unit} {note}".rstrip())


def markdown_table(rows: Sequence[Sequence[str]]) -> str:
    """Return rows as a Markdown table with aligned columns. The first row is the header."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = [rows[0], ["-" * width for width in widths], *rows[1:]]
    return "\n".join("| " + " | ".join(map(str.ljust, line, widths)) + " |" for line in lines)
