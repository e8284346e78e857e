"""The `columns` kind of input: the further columns of the user's map that `--road-column` names."""

import logging
from itertools import pairwise

import numpy as np
import pandas as pd

from garner_ray.arrays import Array
from garner_ray.errors import GarnerError
from garner_ray.execution.tasks import task
from garner_ray.network.sharded import shard_starts
from garner_ray.stages.declaration import Run
from garner_ray.stages.inputs.kind import Computed, write_columns
from garner_ray.stages.roads import ROADS
from garner_ray.store.city import StageStore
from garner_ray.store.manifest import Receipt, Shards, combine

log = logging.getLogger(__name__)

MAX_COLUMNS, MAX_CLASSES = 64, 16


def as_numbers(frame: pd.DataFrame, label: str) -> dict[str, Array]:
    """Return the columns as floats, with NaN for unknown values. Text is one-hot encoded by its commonest values."""
    found = {}
    for name, column in frame.items():
        text = column.astype("string").str.strip().replace("", None)
        numbers = pd.to_numeric(text, errors="coerce").astype(float).replace([np.inf, -np.inf], np.nan)
        words = text[numbers.isna()].dropna()
        if words.empty:
            found[str(name)] = numbers.to_numpy()
        elif numbers.nunique() > MAX_CLASSES or words.str.fullmatch(r"-?[\d. ]*\d,\d+").any():
            raise GarnerError(
                f"The column {name!r} of {label} holds numbers, and also {words.iloc[0]!r}. Leave unknown values "
                "empty, and write numbers with a decimal point and no unit."
            )
        else:
            counts = text.value_counts().sort_index().sort_values(ascending=False, kind="stable")
            if len(counts) > MAX_CLASSES:
                log.warning(f"{name!r} of {label} has {len(counts):,} values: the {MAX_CLASSES} commonest are used")
            for value in counts.index[:MAX_CLASSES]:
                found[f"{name}={value}"] = (text == value).astype(float).to_numpy()
    if len(found) > MAX_COLUMNS:
        raise GarnerError(f"{label} would give {len(found):,} columns, and the limit is {MAX_COLUMNS}. Name fewer.")
    return found


@task("write_road_columns")
def write_road_columns(stage: StageStore, shards: Shards) -> Receipt:
    """Encode and store the columns of all shards in one task, so that every shard has the same classes."""
    values = pd.DataFrame(as_numbers(stage.city.read_tables(shards).to_pandas(), "the roads"))
    parts = (values.iloc[start:end] for start, end in pairwise(shard_starts(shards)))
    return combine(write_columns(stage, "columns", road=dict(part.items())) for part in parts)


def compute(run: Run) -> Computed:
    if not (shards := run.result(ROADS).columns):
        return Computed()
    return Computed.of("columns", [run.executor.one("your columns", write_road_columns, shards)])
