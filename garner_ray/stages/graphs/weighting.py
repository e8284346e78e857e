"""Averages each road's photos by weight: a photo counts most for the street that it was taken on, and if it is good."""

import numpy as np
import pyarrow as pa

from garner_ray.arrays import vector_column
from garner_ray.execution.executor import Executor
from garner_ray.execution.shuffle import Inbox, read_piece
from garner_ray.execution.tasks import task
from garner_ray.stages.graphs.pooling import add_vectors, pack_vectors, photos_by_shard, shard_matcher
from garner_ray.stages.images import Images
from garner_ray.stages.roads import Roads
from garner_ray.store.city import StageStore
from garner_ray.store.manifest import Receipt, StoredFile, combine
from garner_ray.vision.quality import is_usable

# A photo this far from a road counts half. It is about the error of a phone's position among buildings.
HALF_WEIGHT_M = 12


@task("weigh_photos")
def weigh_photos(
    stage: StageStore, shard: tuple[StoredFile, Inbox], *, radius_m: float, prompts: StoredFile | None
) -> Receipt:
    """Store a shard's weighted mean photos, with `photos` as the sum of the weights.

    `prompts` are the text vectors by which unusable photos are found. Those get no weight.
    """
    road_file, inbox = shard
    roads = stage.city.read_table(road_file, ["h3", "geometry"])
    matcher = shard_matcher(roads, radius_m)
    texts = stage.city.read_arrays(prompts)["vectors"] if prompts else None
    sums = np.zeros((len(roads), 1))
    totals = np.zeros(len(roads))
    unusable = 0
    for piece in inbox:
        near = read_piece(stage.city, piece)
        lon, lat, cells = (near[name].to_numpy() for name in ("lon", "lat", "cell"))
        photo, road, distance_m = matcher.match(lon=lon, lat=lat, cells=cells)
        for pack, some in near.select(["pack", "row"]).take(photo).to_pandas().groupby("pack")["row"]:
            vectors = pack_vectors(stage.city, pack)
            rows = some.to_numpy()
            weights = 1 / (1 + (distance_m[some.index] / HALF_WEIGHT_M) ** 2)
            if texts is not None:
                weights *= is_usable(vectors, texts)[rows]
            sums = add_vectors(vectors, rows, road[some.index], weights, sums)
            totals += np.bincount(road[some.index], weights, len(roads))
            unusable += int((weights == 0).sum())
    rows = np.flatnonzero(totals).astype(np.int32)
    means = vector_column(sums[rows] / totals[rows, None])
    table = pa.table({"row": rows, "photos": totals[rows].astype(np.float32), "embedding": means})
    return Receipt(tables=stage.write_tables(weighted=table), counts={"unusable_matches": unusable})


def pool_by_weight(
    executor: Executor, roads: Roads, images: Images, radius_m: float, prompts: StoredFile | None
) -> Receipt:
    """Store the weighted mean photo vector of every road that has a usable photo."""
    shards = zip(roads.roads, photos_by_shard(executor, roads, images, radius_m), strict=True)
    return combine(
        executor.map("weighing photos", weigh_photos, shards, seconds=1.5, radius_m=radius_m, prompts=prompts)
    )
