"""Formats the rows of a frame as JSON records, and as a table for the terminal."""

import json
from typing import TYPE_CHECKING, Any

from garner_ray.printing import markdown_table

if TYPE_CHECKING:
    import pandas as pd


def records(frame: "pd.DataFrame") -> list[dict[str, Any]]:
    """Return the frame's rows as JSON objects, without their geometry."""
    return list(json.loads(frame.drop(columns="geometry", errors="ignore").to_json(orient="records")))


def _printable(value: Any, template: str) -> str:
    """Format a value without control characters, so that a street's name cannot move the terminal's cursor."""
    if value is None:
        return ""
    return "".join(letter if letter.isprintable() else " " for letter in template.format(value))


def records_table(rows: list[dict[str, Any]], formats: dict[str, str]) -> str:
    """Return a Markdown table with a column for each of the `formats`, which are format strings by column name."""
    cells = [[_printable(row[name], template) for name, template in formats.items()] for row in rows]
    return markdown_table([list(formats), *cells])
