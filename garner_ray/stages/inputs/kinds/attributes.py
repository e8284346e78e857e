"""The `attributes` kind of input: the paper's road attributes X, such as class, length, lanes and speed limit."""

from garner_ray.arrays import vector_matrix
from garner_ray.execution.tasks import task
from garner_ray.stages.declaration import Run
from garner_ray.stages.inputs.computed import Computed, write_columns
from garner_ray.stages.roads import ROADS
from garner_ray.store.city import StageStore
from garner_ray.store.manifest import Receipt, StoredFile


@task("write_attributes")
def write_attributes(stage: StageStore, shard: tuple[StoredFile, StoredFile], *, vocabulary: list[str]) -> Receipt:
    """Store a shard's one-hot attributes as named columns, with its lengths, lanes and speed limits."""
    roads, attributes = map(stage.city.read_table, shard)
    matrix = vector_matrix(attributes["attributes"])
    columns = {name.replace("=None", "=unknown"): values for name, values in zip(vocabulary, matrix.T, strict=True)}
    columns.pop("log_length", None)
    columns |= {name: roads[name].to_numpy() for name in ("length_m", "lanes", "maxspeed_kph")}
    return write_columns(stage, "attributes", road=columns)


def compute(run: Run) -> Computed:
    """Return the columns of each road's own attributes."""
    roads = run.result(ROADS)
    shards = zip(roads.roads, roads.attributes, strict=True)
    written = run.executor.map("attributes", write_attributes, shards, vocabulary=roads.vocabulary)
    return Computed.of("attributes", written)
