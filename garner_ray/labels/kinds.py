"""Decides whether labels are classes, numbers or counts, and gives each labelled road one value."""

import logging
from collections.abc import Collection
from dataclasses import replace
from typing import Literal

import numpy as np
import pandas as pd

from garner_ray.arrays import Array
from garner_ray.errors import GarnerError
from garner_ray.labels import assignment
from garner_ray.labels import values as label_values
from garner_ray.labels.events import covered_roads
from garner_ray.labels.value_column import EVENTS

log = logging.getLogger(__name__)

Kind = Literal["classes", "numbers", "counts"]


def column_spellings(wanted: str | None, kind: str) -> list[str]:
    """Return the names to look for the labels' column by, in order of preference."""
    if wanted:
        return [wanted]
    if kind == "counts":
        return [EVENTS]
    usual = ["label", *assignment.FUNCTION_COLUMNS, *assignment.SPEED_COLUMNS]
    return [*usual, EVENTS] if kind == "auto" else usual


def kind_of(labels: assignment.Labels, unknown: Collection[str] = ()) -> Kind:
    """Infer the labels' kind. Events are counts, and numeric values are numbers unless they code a road's function."""
    if labels.column == EVENTS:
        return "counts"
    values = labels.values[~labels.values.isin(list(unknown))]
    is_code = labels.column in set(assignment.FUNCTION_COLUMNS) - {"label"}
    if is_code and values.str.fullmatch(r"[0-9]+").all():
        return "classes"
    return "numbers" if label_values.are_numbers(labels, unknown) else "classes"


def _counts(labels: assignment.Labels, source: str, lines: Array, unknown: Collection[str]) -> pd.Series:
    """Return each road's sum of events. For points, it is zero on the other roads of the area that they cover."""
    by_row = replace(labels, values=labels.values.reset_index(drop=True))
    numbers = label_values.as_numbers(by_row, source, unknown=unknown)
    if numbers.min() < 0:
        raise GarnerError(
            f"{source}, column {labels.column}, has the count {numbers.min():g}. If that stands for no data, add "
            f"--unknown={numbers.min():g}. If the values are not counts of events, use --kind numbers."
        )
    shares = 1 if labels.shares is None else labels.shares[numbers.index]
    counts = (numbers * shares).groupby(labels.values.index[numbers.index]).sum()
    if labels.lon_lat is None:
        return counts
    rows = np.flatnonzero(covered_roads(lines, *labels.lon_lat, counts.index.to_numpy(np.int64)))
    # A road whose only rows have an unknown count is not known to have had none.
    rows = np.setdiff1d(rows, labels.values.index.difference(counts.index))
    covered = counts.reindex(rows, fill_value=0.0)
    each = "one event" if labels.column == EVENTS else f"as many events as its {labels.column}"
    log.info(
        f"Each row of {source} is taken as {each}. {covered.sum():,.0f} events cover an area with {len(rows):,} of the "
        f"{len(lines):,} roads, and {(covered == 0).sum():,} of those have a count of zero. "
        "If the rows are measurements instead, give their --column and --kind numbers or classes."
    )
    strays = round(counts.sum() - covered.sum())
    if strays:
        log.warning(f"{strays:,} events of {source} lie apart from the area that the others cover, and are left out.")
    return covered


def _values(labels: assignment.Labels, source: str, kind: Kind, unknown: Collection[str]) -> pd.Series:
    if labels.lon_lat is not None:
        log.info(
            f"The points of {source} have their values in {labels.column}. If each is an event, add --kind counts."
        )
    if kind == "classes":
        return label_values.as_classes(labels, source, unknown=unknown)
    try:
        above = 0 if labels.column in assignment.SPEED_COLUMNS else -np.inf
        return label_values.as_numbers(labels, source, above=above, unknown=unknown)
    except label_values.NotANumberError as error:
        raise GarnerError(f"{error} If the values are names, or bands such as 0-10, add --kind classes.") from None


def known_values(
    lines: Array, labels: assignment.Labels, source: str, kind: Kind, unknown: Collection[str]
) -> pd.Series:
    """Return one label for each road that has a known one, indexed by its row."""
    return _counts(labels, source, lines, unknown) if kind == "counts" else _values(labels, source, kind, unknown)
