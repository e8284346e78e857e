"""Finds the vectors in a table: a column of lists, such lists as text, or a long run of numbered columns."""

import re
from collections import defaultdict

import numpy as np
import pandas as pd

from garner_ray.arrays import Array
from garner_ray.errors import GarnerError
from garner_ray.readers.columns import NO_VALUE

MOST_SEPARATE_VALUES = 16
"""More numbered columns or bands than this are one vector."""
MAX_WIDTH = 4096

_NUMBERED = re.compile(r"(.*?)[\s_.-]*([0-9]+)")
_LIST_OF_NUMBERS = re.compile(r"[\[({]\s*([-+.]?[0-9]|nan).*[\])}]", re.DOTALL | re.IGNORECASE)


def as_floats(column: pd.Series, label: str) -> Array:
    """Return a column of a vector's values as numbers. A comma marks decimals, since no vector groups thousands."""
    if pd.api.types.is_numeric_dtype(column):
        return np.asarray(column.to_numpy(float, na_value=np.nan))
    text = column.astype("string").str.replace(",", ".").str.replace("\u2212", "-")
    try:
        numbers = text.mask(text.str.fullmatch(NO_VALUE, case=False)).astype("Float64")
    except ValueError as error:
        raise GarnerError(f"{label}: the column {column.name} is part of a vector, and holds text: {error}.") from None
    return np.asarray(numbers.to_numpy(float, na_value=np.nan))


def _as_list(cell: object) -> object:
    return cell[1:-1].replace(",", " ").split() if isinstance(cell, str) else cell


def _holds_lists(column: pd.Series) -> bool:
    known = column.dropna()
    first = known.iloc[0] if len(known) else None
    if isinstance(first, str):
        return bool(known.astype("string").str.fullmatch(_LIST_OF_NUMBERS.pattern, flags=_LIST_OF_NUMBERS.flags).all())
    return isinstance(first, list | tuple | np.ndarray) and np.asarray(first).dtype.kind in "fiub"


def _stacked_lists(column: pd.Series, label: str) -> Array:
    is_known = column.notna().to_numpy()
    try:
        known = np.array([_as_list(cell) for cell in column[is_known]], dtype=np.float64)
    except ValueError:
        known = np.empty(0)
    if known.ndim != 2:
        raise GarnerError(
            f"{label}: the column {column.name} holds lists that are not all of numbers and of one length. A printed "
            "array may have lost its middle to '...'. Save the vectors as Parquet, or remove the column."
        )
    matrix = np.full((len(column), known.shape[1]), np.nan)
    matrix[is_known] = known
    return matrix


def split_vectors(frame: pd.DataFrame, label: str) -> tuple[pd.DataFrame, dict[str, Array]]:
    """Return the frame without its vectors, and those as `[rows, width]` matrices by name, with NaN for unknown."""
    vectors = {name: _stacked_lists(column, label) for name, column in frame.items() if _holds_lists(column)}
    used = list(vectors)
    runs: dict[str, dict[str, int]] = defaultdict(dict)
    for name in frame.columns.drop(used):
        numbered = _NUMBERED.fullmatch(name)
        if numbered:
            runs[numbered[1] or "values"][name] = int(numbered[2])
    for stem, numbers in runs.items():
        if len(numbers) > MOST_SEPARATE_VALUES:
            names = sorted(numbers, key=numbers.__getitem__)
            vectors[stem] = np.column_stack([as_floats(frame[name], label) for name in names])
            used += names
    for name, matrix in vectors.items():
        if not 0 < matrix.shape[1] <= MAX_WIDTH:
            raise GarnerError(f"{label}: {name} has {matrix.shape[1]:,} values, and a vector has 1 to {MAX_WIDTH:,}.")
        if (np.abs(matrix) > np.finfo(np.float32).max).any():
            raise GarnerError(f"{label}: {name} holds infinite or huge values. Leave unknown ones empty.")
    return frame.drop(columns=used), vectors
