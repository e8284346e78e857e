"""Joins a table of GPS fixes into one line for each trace."""

import logging
import warnings
from functools import partial

import geopandas as gpd
import numpy as np
import pandas as pd
import shapely
from pandas.tseries.api import guess_datetime_format

from garner_ray.errors import GarnerError, did_you_mean
from garner_ray.readers import columns

log = logging.getLogger(__name__)

_TIME = ("timestamp", "time", "datetime", "timeutc", "recordedat", "ts", "t", "sequence", "seq", "shapeptsequence")


def _time_ranks(cells: pd.Series) -> pd.Series:
    """Return the order of times or sequence numbers. It must not depend on whether day or month comes first."""
    as_times = partial(pd.to_datetime, cells, errors="coerce", utc=True)
    readings = [pd.to_numeric(cells, errors="coerce"), as_times(format="ISO8601")]
    whole = [times for times in readings if times.notna().all() and cells.notna().all()][:1]
    if not whole:
        with warnings.catch_warnings(action="ignore"):  # pandas warns of each format that it tries in vain.
            formats = {guess_datetime_format(str(cells.iloc[0]), dayfirst=is_first) for is_first in (True, False)}
        readings = [as_times(format=one) for one in formats if one]
        whole = [times for times in readings if times.notna().all()]
    ranks = [times.rank(method="first") for times in whole]
    if not (ranks and ranks[0].equals(ranks[-1])):
        raise GarnerError(
            f"The times in the column {cells.name}, such as {cells.iloc[0]!r}, are incomplete, mixed or ambiguous. "
            "Write them all as 2027-01-31 08:15:00 or as numbers, or remove the column to keep the rows' order."
        )
    return ranks[0]


def as_traces(fixes: gpd.GeoDataFrame, column: str) -> gpd.GeoDataFrame:
    """Join points into one line for each value of `column`, in the order of their time if they have one."""
    names = {columns.plain_name(name): name for name in fixes if name != fixes.geometry.name}
    key = names.pop(columns.plain_name(column), None)
    if key is None:
        raise GarnerError(f"The table has no column {column!r}. {did_you_mean(column, map(str, names.values()))}")
    is_lost = fixes.geometry.isna() | fixes.geometry.is_empty
    if is_lost.all():
        raise GarnerError("No row has a position. Check the columns of longitude and latitude.")
    if is_lost.any():
        log.warning(f"{is_lost.sum():,} rows have no position, and are left out of their traces")
    fixes = fixes[~is_lost].reset_index(drop=True)
    if (fixes.geom_type != "Point").any():
        raise GarnerError("--trace-by joins points into traces, and these shapes are not all points. Leave it out.")
    if fixes[key].isna().any():
        raise GarnerError(
            f"{fixes[key].isna().sum():,} rows have no {key}. Give each the id of its trace, or remove it."
        )
    numbers, ids = pd.factorize(fixes[key])
    time = columns.find(names, _TIME)
    order = np.lexsort((_time_ranks(fixes[names[time]]) if time else fixes.index, numbers))
    order = order.repeat(1 + (np.bincount(numbers)[numbers[order]] == 1))  # A line takes two points.
    lines = shapely.linestrings(shapely.get_coordinates(fixes.geometry.values[order]), indices=numbers[order])
    return gpd.GeoDataFrame({key: ids}, geometry=lines, crs=4326)
