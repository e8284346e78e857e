"""The `position` kind of input: the longitude and latitude of each road."""

from garner_ray.execution.tasks import task
from garner_ray.geo.lines import measure, road_lines
from garner_ray.stages.declaration import Run
from garner_ray.stages.inputs.computed import Computed, write_columns
from garner_ray.stages.roads import ROADS
from garner_ray.store.city import StageStore
from garner_ray.store.manifest import Receipt, StoredFile


@task("write_positions")
def write_positions(stage: StageStore, roads: StoredFile) -> Receipt:
    """Store the longitude and latitude of the midpoint of each road of a shard."""
    _, lon, lat = measure(road_lines(stage.city.read_table(roads, ["geometry"])))
    return write_columns(stage, "position", place={"lon": lon, "lat": lat})


def compute(run: Run) -> Computed:
    """Return the columns of each road's longitude and latitude."""
    return Computed.of("position", run.executor.map("positions", write_positions, run.result(ROADS).roads))
