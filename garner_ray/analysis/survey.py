"""Chooses the streets to survey next."""

import logging
from collections.abc import Collection
from typing import Literal

import geopandas as gpd
import numpy as np
import pandas as pd

from garner_ray.analysis.embedded import EmbeddedCity, with_columns
from garner_ray.analysis.survey_design import most_informative
from garner_ray.arrays import Array
from garner_ray.errors import GarnerError
from garner_ray.labels.assignment import Labels
from garner_ray.labels.kinds import Kind, kind_of, known_values
from garner_ray.labels.values import NoKnownLabelError

log = logging.getLogger(__name__)

MAX_STREETS = 2000
_SAMPLE_STREETS = 4000


def labelled_rows(
    lines: Array, labels: Labels, source: str, kind: Literal["auto"] | Kind, unknown: Collection[str]
) -> Array:
    """Return the roads that `predict` would take as labelled. A value that means "unknown" labels none."""
    if labels.unmatched:
        log.warning(f"{labels.unmatched:,} rows of {source} name no road of the city, and are left out.")
    try:
        known = known_values(lines, labels, source, kind_of(labels, unknown) if kind == "auto" else kind, unknown)
    except NoKnownLabelError:  # A survey sheet that is still empty.
        log.info(f"No road has a value in {source} yet")
        return np.arange(0)
    return np.asarray(known.index, np.int64)


def _one_for_each_street(city: EmbeddedCity, rows: Array) -> Array:
    """Return the first of the rows on each street, so that a two-way street counts once."""
    _, firsts = np.unique(city.streets[rows], return_index=True)
    return rows[firsts]


def streets_to_survey(
    city: EmbeddedCity, count: int, labelled: Array, among: Array | None, seed: int
) -> gpd.GeoDataFrame:
    """Return one road of each chosen street, best first. `among` are the rows to choose from, and to predict."""
    rows = np.arange(len(city.table)) if among is None else np.unique(among)
    rows = np.random.default_rng(seed).permutation(_one_for_each_street(city, rows))
    free = rows[~np.isin(city.streets[rows], city.streets[labelled])]
    if not len(free):
        raise GarnerError("Every street to choose from has a label already, so there is none to survey.")
    most = min(MAX_STREETS, len(free))
    if not 1 <= count <= most:
        raise GarnerError(f"The budget is {count:,} streets, and {len(free):,} have no label. Ask for 1 to {most:,}.")
    vectors = city.vectors
    candidates = free[: max(_SAMPLE_STREETS, 4 * count)]
    known = _one_for_each_street(city, labelled)
    picks, left = most_informative(vectors[candidates], vectors[rows[:_SAMPLE_STREETS]], vectors[known], count)
    found = pd.DataFrame({"rank": np.arange(1, count + 1), "variance_left": left})
    return with_columns(city.roads.take(candidates[picks]).reset_index(drop=True), found)
