"""The `photos` kind of input: each road's number of photos, and their mean vector, both plain and weighted."""

import numpy as np

from garner_ray.columns.named import Columns
from garner_ray.execution.tasks import task
from garner_ray.stages.declaration import Run
from garner_ray.stages.graphs import GRAPHS
from garner_ray.stages.inputs.computed import Computed, write_columns
from garner_ray.stages.roads import ROADS
from garner_ray.store.city import StageStore
from garner_ray.store.manifest import Receipt, StoredFile, combine
from garner_ray.vision.phrases import quality_prompts


@task("write_photo_counts")
def write_photo_counts(stage: StageStore, shard: tuple[StoredFile, StoredFile]) -> Receipt:
    """Store the number of photos of each road of a shard."""
    roads_file, pooled_file = shard
    pooled = stage.city.read_table(pooled_file, ["row", "photos"])
    counts = np.zeros(roads_file.rows)
    counts[pooled["row"].to_numpy()] = pooled["photos"].to_numpy()
    return write_columns(stage, "photos", road={"count": counts})


def weighted_photos(run: Run) -> Receipt:
    """Return each road's `weighted` mean photo, for a city whose single photos were matched to its roads."""
    prompts = quality_prompts(run.result(GRAPHS).encoder_id)
    stored = None if prompts is None else run.executor.stage.write_arrays("prompts", vectors=prompts)
    return GRAPHS.pool_by_weight(run, stored)


def compute(run: Run) -> Computed:
    """Return the columns of each road's photo count and mean photo vector, or none for a city without photos."""
    graphs = run.result(GRAPHS)
    if graphs.pooled is None:
        return Computed()
    shards = zip(run.result(ROADS).roads, graphs.pooled, strict=True)
    counts = Computed.of("photos", run.executor.map("counting photos", write_photo_counts, shards))
    names = [f"photos.e{number}" for number in range(graphs.image_dim)]
    vectors = Columns(kind="photos", form="vector", names=names, shards=graphs.pooled)
    weighted = weighted_photos(run) if graphs.matches else Receipt()
    return Computed([*counts.columns, vectors], combine([counts.made, weighted]))
