"""Carries a map file's extra columns along with the roads, so that every export returns them."""

import re
from collections.abc import Collection

import pandas as pd
import pyarrow as pa

from garner_ray.stages.roads import OWN_SUFFIX, ROAD_COLUMNS
from garner_ray.stages.roads.lines import PASSTHROUGH_PREFIX

# The columns that `garner export` adds to the roads.
_EXPORTED = re.compile(r"embedding|attributes|e[0-9]+")
# A GeoPackage reserves `fid` and `geom`.
_RESERVED = {*ROAD_COLUMNS, "fid", "geom"}


def _exportable(column: pd.Series) -> pa.Array:
    """Convert a column to Arrow. It keeps its type if every export format can hold that, and else becomes text."""
    try:
        values = pa.array(column.astype(object) if column.dtype == "category" else column, from_pandas=True)
        is_number = pa.types.is_integer(values.type) or pa.types.is_floating(values.type)
        is_date = pa.types.is_timestamp(values.type) or pa.types.is_date(values.type)
        if is_number or is_date or pa.types.is_boolean(values.type):
            return values
    except (pa.ArrowException, OverflowError):
        pass
    return pa.array(column.astype(object).map(str, na_action="ignore"), pa.string(), from_pandas=True)


def passthrough_columns(features: pd.DataFrame, used: Collection[str], *, is_export: bool) -> dict[str, pa.Array]:
    """Return the extra columns, renamed where a name clashes. `used` names, in lower case, those read as fields."""
    kept = {}
    taken = set(_RESERVED)
    for header, column in features.items():
        name = str(header).strip()
        plain = name.lower()
        if not name or plain in used or column.dtype.name == "geometry":
            continue
        if is_export and (plain in ROAD_COLUMNS or _EXPORTED.fullmatch(plain)):
            continue
        while name.lower() in taken or _EXPORTED.fullmatch(name.lower()):
            name += OWN_SUFFIX
        taken.add(name.lower())
        kept[PASSTHROUGH_PREFIX + name] = _exportable(column)
    return kept
