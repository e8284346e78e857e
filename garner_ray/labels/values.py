"""Turns labels, which are read as text, into classes or numbers."""

import logging
import re
from collections import Counter
from collections.abc import Collection

import numpy as np
import pandas as pd

from garner_ray.errors import GarnerError
from garner_ray.labels.assignment import Labels
from garner_ray.readers.numbers import NotANumberError, ParsedColumn, parse_column, read_classes
from garner_ray.readers.unknown import REAL_PREFIX, describe_unknown

__all__ = ["NoKnownLabelError", "NotANumberError", "are_numbers", "as_classes", "as_numbers"]

log = logging.getLogger(__name__)

_OPTION = "--unknown="


class NoKnownLabelError(GarnerError):
    """Every label stands for "unknown"."""


def _parsed(labels: Labels, unknown: Collection[str]) -> ParsedColumn:
    return parse_column(labels.values, unknown, labels.values.attrs.get("decimal_mark", ""))


def _known(values: pd.Series, left_out: Counter[str], labels: Labels, label: str, option: str) -> pd.Series:
    """Return the values that are not NA, and log the counts of the others, which are `left_out`."""
    known = values.dropna()
    if known.empty:
        raise NoKnownLabelError(
            f"{label}: the column {labels.column} has no value for any road, only {labels.values.iloc[0]!r} and the "
            "like. Fill it in, or choose another column."
        )
    if left_out:
        has_number = any(re.match("-?[0-9]", value) for value in left_out)
        advice = f". To keep such a number as a real value, add {option}{REAL_PREFIX}NUMBER" if has_number else ""
        log.info(f"{label}, column {labels.column}: labels taken for unknown: {describe_unknown(left_out)}{advice}")
    return known


def are_numbers(labels: Labels, unknown: Collection[str] = ()) -> bool:
    """Whether most of the known labels are numbers, or start as numbers do."""
    parsed = _parsed(labels, unknown)
    alike = sum(count for word, count in parsed.words.items() if re.match(r"[-+(<>$£€\u2212]?[.,]?\d", word))
    return parsed.count + alike > parsed.words.total() - alike


def as_classes(
    labels: Labels, label: str = "the labels", *, unknown: Collection[str] = (), option: str = _OPTION
) -> pd.Series:
    """Return each road's commonest class. Spellings that differ only in case, width or a full stop are one class.

    `unknown` are the user's codes for an unknown value, and `option` is how they declare one, for messages.
    """
    given = _known(*read_classes(labels.values, unknown), labels, label, option).astype(labels.values.dtype)
    votes = given.rename("value").rename_axis("row").reset_index()
    plain = votes["value"].str.normalize("NFKC").str.casefold().str.rstrip(".")
    spelling = votes["value"].groupby(plain).transform("min")
    counts = votes.assign(value=spelling).groupby(["row", "value"]).size().sort_values(ascending=False, kind="stable")
    return counts.reset_index().drop_duplicates("row").set_index("row")["value"].sort_index()


def as_numbers(
    labels: Labels, label: str, *, above: float = -np.inf, unknown: Collection[str] = (), option: str = _OPTION
) -> pd.Series:
    """Return each road's mean value. Values that are not greater than `above` count as missing."""
    values, left_out = _parsed(labels, unknown).numbers(f"{label}, column {labels.column}", option, above=above)
    numbers = _known(pd.Series(values, labels.values.index), left_out, labels, label, option)
    if numbers.max() <= above:
        raise GarnerError(f"{label}: the column {labels.column} has no value above {above:g}. Check the column.")
    return numbers[numbers > above].groupby(level=0).mean()
