"""prepare-roads on Ray."""

from functools import partial

import ray.data
import shapely

from garner_ray.fetching.extracts import fetch_extract
from garner_ray.fetching.places import city_area
from garner_ray.roads.settings import RoadSettings
from garner_ray.roads.shards import describe_block, write_blocks, write_road_shard, write_topology
from garner_ray.runtime.data import configure_data
from garner_ray.runtime.sharding import shard_by_cell
from garner_ray.runtime.tasks import Tasks
from garner_ray.store import files
from garner_ray.store.manifest import Receipt, combine, fingerprint


def prepare_roads(tasks: Tasks, settings: RoadSettings, source_id: str | None) -> Receipt:
    store, extract = tasks.stage.city.store, None
    area = city_area(store, settings)
    if settings.source is None:
        extract = fetch_extract(store, area)
        settings = settings.model_copy(update={"source": f"{store}/{extract}"})
        source_id = files.content_id(f"{store}/{extract}")
    configure_data()
    area_wkb = shapely.to_wkb(area, hex=True)
    read = tasks.one("reading the map", write_blocks, settings, source_id=source_id, area_wkb=area_wkb)
    blocks = [block.model_dump() for block in read.tables["blocks"]]
    described = ray.data.from_items(blocks, override_num_blocks=len(blocks)).map_batches(
        partial(describe_block, city=tasks.stage.city), batch_size=None, batch_format="pyarrow"
    )
    key = fingerprint(blocks, settings.shard_roads)
    shards = shard_by_cell(described, tasks, write_road_shard, shard_rows=settings.shard_roads, key=key)
    topology = tasks.one("linking roads", write_topology, combine(shards).tables["junctions"])
    result = combine([*shards, topology, Receipt(counts=read.counts)])
    result.counts["length_km"] = round(result.counts["length_km"], 1)
    result.facts["area"] = sorted({cell for shard in shards for cell in shard.facts["area"]})
    result.facts["extract"] = extract
    return result
