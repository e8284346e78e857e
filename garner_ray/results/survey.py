"""Chooses the streets to survey next."""

import logging

import geopandas as gpd
import numpy as np
import pandas as pd

from garner_ray.arrays import Array
from garner_ray.errors import GarnerError
from garner_ray.probes.design import most_informative
from garner_ray.probes.events import covered_roads
from garner_ray.probes.label_columns import EVENTS
from garner_ray.probes.labels import Labels
from garner_ray.results.embedded import EmbeddedCity, with_columns

log = logging.getLogger(__name__)

MAX_STREETS = 2000
_SAMPLE_STREETS = 4000


def labelled_rows(lines: Array, labels: Labels, source: str) -> Array:
    """Return the roads that have a label. Events also label the roads without any, in the area that they cover."""
    rows = np.unique(labels.values.index.to_numpy(np.int64))
    if labels.unmatched:
        log.warning(f"{labels.unmatched:,} rows of {source} name no road of the city, and are left out.")
    return (
        np.flatnonzero(covered_roads(lines, *labels.lon_lat, rows))
        if labels.column == EVENTS and labels.lon_lat
        else rows
    )


def streets_to_survey(
    city: EmbeddedCity, count: int, labelled: Array, among: Array | None, seed: int
) -> gpd.GeoDataFrame:
    """Return one road of each chosen street, best first. `among` are the rows to choose from, and to predict."""
    rows = np.arange(len(city.table)) if among is None else np.unique(among)
    rows = np.random.default_rng(seed).permutation(rows[np.unique(city.streets[rows], return_index=True)[1]])
    free = rows[~np.isin(city.streets[rows], city.streets[labelled])]
    if not len(free):
        raise GarnerError("Every street to choose from has a label already, so there is none to survey.")
    most = min(MAX_STREETS, len(free))
    if not 1 <= count <= most:
        raise GarnerError(f"The budget is {count:,} streets, and {len(free):,} have no label. Ask for 1 to {most:,}.")
    vectors, candidates = city.vectors, free[: max(_SAMPLE_STREETS, 4 * count)]
    known = labelled[np.unique(city.streets[labelled], return_index=True)[1]]
    picks, left = most_informative(vectors[candidates], vectors[rows[:_SAMPLE_STREETS]], vectors[known], count)
    found = pd.DataFrame({"rank": np.arange(1, count + 1), "variance_left": left})
    return with_columns(city.roads.take(candidates[picks]).reset_index(drop=True), found)
