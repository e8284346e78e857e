"""Turns labels, which are read as text, into classes or numbers."""

from collections.abc import Collection

import numpy as np
import pandas as pd
import pyarrow as pa

from garner_ray.errors import GarnerError
from garner_ray.probes.labels import Labels
from garner_ray.tables import columns

# The models work in float32, where the square of a much larger label overflows.
_LARGEST = 1e15


class NotANumberError(GarnerError):
    """A label is text where a number was expected."""


def _with_a_value(labels: Labels, label: str, no_value: str) -> pd.Series:
    given = labels.values[~labels.values.str.fullmatch(no_value, case=False)]
    if given.empty:
        raise GarnerError(
            f"{label}: the column {labels.column} has no value for any road, only {labels.values.iloc[0]!r} and the "
            "like. Fill it in, or choose another column."
        )
    return given


def as_classes(labels: Labels, label: str = "the labels", *, unknown: Collection[str] = ()) -> pd.Series:
    """Return each road's commonest class. Spellings that differ only in case, width or a full stop are one class."""
    # `none` may be a class, as it is of OSM's sidewalks.
    given = _with_a_value(labels, label, r"#?n/a|nan|null")
    votes = given.rename("value").rename_axis("row").reset_index()
    plain = votes["value"].str.normalize("NFKC").str.casefold().str.rstrip(".")
    spelling = votes["value"].groupby(plain).transform("min")
    counts = votes.assign(value=spelling).groupby(["row", "value"]).size().sort_values(ascending=False, kind="stable")
    return counts.reset_index().drop_duplicates("row").set_index("row")["value"].sort_index()


def as_numbers(labels: Labels, label: str, *, above: float = -np.inf, unknown: Collection[str] = ()) -> pd.Series:
    """Return each road's mean value. Values that are not greater than `above` count as missing."""
    text, where = _with_a_value(labels, label, columns.NO_VALUE), f"{label}, column {labels.column}"
    try:
        numbers = columns.quantities(pa.chunked_array([pa.array(text, pa.string())]), where)
    except GarnerError as error:
        raise NotANumberError(str(error)) from None
    if np.abs(numbers).max() > _LARGEST:
        raise GarnerError(
            f"{where}: {text.iloc[int(np.abs(numbers).argmax())]} is beyond ±{_LARGEST:g}. "
            "If it stands for no data, leave the cell empty. Otherwise use a larger unit."
        )
    if numbers.max() <= above:
        raise GarnerError(f"{label}: the column {labels.column} has no value above {above:g}. Check the column.")
    return pd.Series(numbers, text.index)[numbers > above].groupby(level=0).mean()
