"""The kinds of input that earlier stages have already found: a road's attributes, its photos and its position."""

import numpy as np

from garner_ray.arrays import vector_matrix
from garner_ray.execution.tasks import task
from garner_ray.geo.lines import measure, road_lines
from garner_ray.network.columns import Columns
from garner_ray.stages.declaration import Run
from garner_ray.stages.graphs import GRAPHS
from garner_ray.stages.inputs.kind import Computed, write_columns
from garner_ray.stages.roads import ROADS
from garner_ray.store.city import StageStore
from garner_ray.store.manifest import Receipt, StoredFile


@task("write_attributes")
def write_attributes(stage: StageStore, shard: tuple[StoredFile, StoredFile], *, vocabulary: list[str]) -> Receipt:
    roads, matrix = stage.city.read_table(shard[0]), vector_matrix(stage.city.read_table(shard[1])["attributes"])
    columns = {name.replace("=None", "=unknown"): values for name, values in zip(vocabulary, matrix.T, strict=True)}
    columns.pop("log_length", None)
    columns |= {name: roads[name].to_numpy() for name in ("length_m", "lanes", "maxspeed_kph")}
    return write_columns(stage, "attributes", road=columns)


def attributes(run: Run) -> Computed:
    roads = run.result(ROADS)
    shards = zip(roads.roads, roads.attributes, strict=True)
    return Computed.of(
        "attributes", run.executor.map("attributes", write_attributes, shards, vocabulary=roads.vocabulary)
    )


@task("write_photo_counts")
def write_photo_counts(stage: StageStore, shard: tuple[StoredFile, StoredFile]) -> Receipt:
    pooled, counts = stage.city.read_table(shard[1], ["row", "photos"]), np.zeros(shard[0].rows)
    counts[pooled["row"].to_numpy()] = pooled["photos"].to_numpy()
    return write_columns(stage, "photos", road={"count": counts})


def photos(run: Run) -> Computed:
    graphs = run.result(GRAPHS)
    if graphs.pooled is None:
        return Computed()
    shards = zip(run.result(ROADS).roads, graphs.pooled, strict=True)
    counts = Computed.of("photos", run.executor.map("counting photos", write_photo_counts, shards))
    names = [f"photos.e{number}" for number in range(graphs.image_dim)]
    vectors = Columns(kind="photos", form="vector", names=names, shards=graphs.pooled)
    return Computed([*counts.columns, vectors], counts.made)


@task("write_positions")
def write_positions(stage: StageStore, roads: StoredFile) -> Receipt:
    _, lon, lat = measure(road_lines(stage.city.read_table(roads, ["geometry"])))
    return write_columns(stage, "position", place={"lon": lon, "lat": lat})


def position(run: Run) -> Computed:
    return Computed.of("position", run.executor.map("positions", write_positions, run.result(ROADS).roads))
