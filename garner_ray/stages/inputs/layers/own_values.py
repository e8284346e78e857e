"""Turns the columns of a user's layer or map into the model's columns: numbers, or one column for each class."""

from collections import Counter
from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Literal

import numpy as np
import pandas as pd

from garner_ray.arrays import Array
from garner_ray.errors import GarnerError, did_you_mean
from garner_ray.readers.columns import plain_name
from garner_ray.readers.numbers import DecimalMark, ParsedColumn, parse_column, read_classes
from garner_ray.readers.unknown import REAL_PREFIX, describe_unknown
from garner_ray.stages.inputs import ALL_COLUMNS

MAX_COLUMNS = 64
MAX_CLASSES = 16


@dataclass(frozen=True)
class OwnColumn:
    """One column of a user's file, as it was read: as numbers, as classes, or not at all."""

    name: str
    kind: Literal["numbers", "classes", "left out"]
    values: dict[str, Array] = field(default_factory=dict)
    """The model's columns by name, with NaN for unknown values."""
    unknown: Counter[str] = field(default_factory=Counter)
    """The values that were taken for unknown, with their counts."""
    remark: str = ""
    """Why the column is left out, or what was left out of it."""


def find_column(name: str, names: Iterable[Hashable], label: str) -> str:
    """Return the column that the user means by `name`, which may differ from it in case, spaces and punctuation."""
    known = list(map(str, names))
    alike = [name] if name in known else [one for one in known if plain_name(one) == plain_name(name)]
    if len(alike) != 1:
        raise GarnerError(f"{label} has no column {name!r}. {did_you_mean(name, known)}")
    return alike[0]


def _is_measurement(parsed: ParsedColumn) -> bool:
    """Whether a column is of numbers, though words may spoil it. A few small whole numbers and words are classes."""
    distinct = np.unique(parsed.values[~np.isnan(parsed.values)])
    if not parsed.words:
        return bool(len(distinct) or not parsed.unknown.keys() & {"N", "X"})
    are_codes = ((distinct % 1 == 0) & (abs(distinct) < 1000)).all()
    return bool(len(distinct) > MAX_CLASSES or (len(distinct) > len(parsed.words) and not are_codes))


class ColumnReader:
    """Reads the columns of one file. `kind` is its layer's name, and `codes` are the user's by column name."""

    def __init__(
        self, frame: pd.DataFrame, label: str, kind: str, codes: Mapping[str, Iterable[str]], mark: DecimalMark
    ) -> None:
        self._frame = frame
        self._label = label
        self._kind = kind
        self._mark = mark
        self._codes = {name: list(codes.get(ALL_COLUMNS, ())) for name in frame}
        for name in codes.keys() - {ALL_COLUMNS}:
            self._codes[find_column(name, frame, label)] += codes[name]

    def parse(self, name: str) -> ParsedColumn:
        """Split a column's cells into numbers, other words, and codes for unknown."""
        return parse_column(self._frame[name], self._codes[name], self._mark)

    def numbers(self, name: str, parsed: ParsedColumn) -> OwnColumn:
        """Read a parsed column as numbers. Raise an error if it holds words that are no codes for unknown."""
        option = f"--unknown {self._kind}.{name if name.isidentifier() else plain_name(name)}="
        values, unknown = parsed.numbers(f"The column {name!r} of {self._label}", option)
        return OwnColumn(name, "numbers", {name: values}, unknown)

    def classes(self, name: str) -> OwnColumn:
        """One-hot encode a column by its commonest values."""
        text, unknown = read_classes(self._frame[name], self._codes[name])
        counts = text.value_counts().sort_index().sort_values(ascending=False, kind="stable")
        taken = counts.index[:MAX_CLASSES]
        values = {f"{name}={value}": (text == value).to_numpy(float, na_value=np.nan) for value in taken}
        remark = f"has {len(counts):,} values: the {MAX_CLASSES} commonest are used" if len(counts) > len(taken) else ""
        return OwnColumn(name, "classes", values, unknown, remark)

    def read(self, name: str) -> OwnColumn:
        """Read a column as numbers if it holds measurements, and otherwise as classes."""
        parsed = self.parse(name)
        return self.numbers(name, parsed) if _is_measurement(parsed) else self.classes(name)


def model_columns(columns: list[OwnColumn], label: str) -> dict[str, Array]:
    """Return the values of all the columns by name. Raise an error if they are too many for the model."""
    found = {name: values for column in columns for name, values in column.values.items()}
    if len(found) > MAX_COLUMNS:
        raise GarnerError(f"{label} would give {len(found):,} columns, and the limit is {MAX_COLUMNS}. Name fewer.")
    return found


def column_notes(columns: list[OwnColumn], kind: str) -> list[str]:
    """Return the log's lines on what was taken for unknown, and on classes that were left out."""
    notes = [f"{kind}.{one.name} {one.remark}" for one in columns if one.remark and one.values]
    notes += [
        f"{kind}.{one.name}: taken for unknown: {describe_unknown(one.unknown)}" for one in columns if one.unknown
    ]
    if any(value.lstrip("-")[:1].isdigit() for one in columns for value in one.unknown):
        notes.append(f"To keep such a number as a real value, add --unknown {kind}.COLUMN={REAL_PREFIX}NUMBER")
    return notes
