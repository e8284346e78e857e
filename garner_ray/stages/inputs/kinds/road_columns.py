"""The `columns` kind of input: the further columns of the user's map that `--road-column` names."""

import logging
from itertools import pairwise

import pandas as pd

from garner_ray.execution.tasks import task
from garner_ray.graphs.sharded import shard_starts
from garner_ray.readers.numbers import decimal_mark
from garner_ray.stages.declaration import Run
from garner_ray.stages.inputs import INPUTS, ROAD_COLUMNS_KIND
from garner_ray.stages.inputs.computed import Computed, write_columns
from garner_ray.stages.inputs.layers.own_values import ColumnReader, column_notes, model_columns
from garner_ray.stages.roads import ROADS
from garner_ray.store.city import StageStore
from garner_ray.store.manifest import Receipt, Shards, combine

log = logging.getLogger(__name__)


@task("write_road_columns")
def write_road_columns(stage: StageStore, shards: Shards, *, codes: dict[str, tuple[str, ...]]) -> Receipt:
    """Encode and store the columns of all shards in one task, so that every shard has the same classes."""
    frame = stage.city.read_tables(shards).to_pandas()
    reader = ColumnReader(frame, "the roads", ROAD_COLUMNS_KIND, codes, decimal_mark(frame))
    columns = [reader.read(name) for name in frame]
    values = pd.DataFrame(model_columns(columns, "the roads"), frame.index)
    parts = (values.iloc[start:end] for start, end in pairwise(shard_starts(shards)))
    written = [write_columns(stage, ROAD_COLUMNS_KIND, road=dict(part.items())) for part in parts]
    return combine([*written, Receipt(facts={"notes": column_notes(columns, ROAD_COLUMNS_KIND)})])


def compute(run: Run) -> Computed:
    """Return the model's columns for those that `--road-column` names, or none if it names none."""
    shards = run.result(ROADS).columns
    if not shards:
        return Computed()
    codes = run.settings.of(INPUTS).codes(ROAD_COLUMNS_KIND)
    made = run.executor.one("your columns", write_road_columns, shards, codes=codes)
    for note in made.facts["notes"]:
        log.info(note)
    return Computed.of(ROAD_COLUMNS_KIND, [made])
