"""prepare-roads: reads the map, describes and shards the roads, and links them."""

import logging
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import shapely

from garner_ray.arrays import vector_column, vector_matrix
from garner_ray.execution.executor import Executor
from garner_ray.execution.shuffle import Inbox, receive, send
from garner_ray.execution.tasks import task
from garner_ray.geo.cells import cell_names, first_cells_of_shards, parents
from garner_ray.graphs.matrices import link_roads, normalise, with_self_loops
from garner_ray.graphs.sharded import shard_starts, write_graph
from garner_ray.stages.roads import ROAD_COLUMNS, ROADS, RoadSettings
from garner_ray.stages.roads.area import city_area
from garner_ray.stages.roads.attributes import VOCABULARY, attribute_matrix, parse_attributes
from garner_ray.stages.roads.lines import MODEL_COLUMN_PREFIX, PASSTHROUGH_PREFIX
from garner_ray.stages.roads.read import read_roads
from garner_ray.store import files
from garner_ray.store.city import CityStore, StageStore
from garner_ray.store.manifest import Receipt, Shards, StoredFile, combine

log = logging.getLogger(__name__)

_BLOCK_ROADS = 32_000
_ROADS_PER_SECOND = 50_000
_AREA_RESOLUTION = 5
_PROBLEM_COUNTS = ["unreadable_lanes", "unreadable_maxspeed"]


@task("write_blocks")
def write_blocks(stage: StageStore, settings: dict[str, Any], *, source_id: str, area_wkb: str | None) -> Receipt:
    """Read the map and store its roads in blocks. `source_id` is in the task's key, so a changed map is read again."""
    roads, counts, notes = read_roads(RoadSettings(**settings), shapely.from_wkb(area_wkb))
    starts = range(0, len(roads), _BLOCK_ROADS)
    blocks = [stage.write_table("block", roads.slice(start, _BLOCK_ROADS)) for start in starts]
    return Receipt(tables={"blocks": blocks}, counts=dict(counts), facts={"notes": notes})


@task("describe_block")
def describe_block(stage: StageStore, block: StoredFile) -> Receipt:
    """Parse the roads' attributes, and count the roads in each H3 cell."""
    roads = parse_attributes(stage.city.read_table(block))
    cells = pa.table(np.unique(roads["cell"].to_numpy(), return_counts=True), names=["cell", "roads"])
    return Receipt(tables=stage.write_tables(described=roads, cells=cells))


@task("plan_shards")
def plan_shards(stage: StageStore, cells: Shards, *, shard_roads: int) -> Receipt:
    """Choose the H3 cell at which each shard starts, so that it holds about `shard_roads` roads."""
    counts = stage.city.read_tables(cells)
    first_cells = first_cells_of_shards(counts["cell"].to_numpy(), counts["roads"].to_numpy(), shard_roads)
    return Receipt(facts={"first_cells": first_cells.tolist()})


@task("send_to_shards")
def send_to_shards(stage: StageStore, described: StoredFile, *, first_cells: list[int], count: int) -> Receipt:
    """Send each road of a block to the shard that holds its H3 cell."""
    roads = stage.city.read_table(described)
    return send(stage, roads, np.searchsorted(first_cells, roads["cell"].to_numpy(), side="right") - 1, count)


def _columns_with_prefix(table: pa.Table, prefix: str) -> dict[str, pa.ChunkedArray]:
    return {name.removeprefix(prefix): table[name] for name in table.column_names if name.startswith(prefix)}


@task("write_road_shard")
def write_road_shard(stage: StageStore, inbox: Inbox) -> Receipt:
    """Sort one shard's roads, and store them with their attribute vectors, junctions and own columns."""
    order = [("cell", "ascending"), ("road_id", "ascending")]
    described = receive(stage.city, inbox).sort_by(order).replace_schema_metadata()
    model_columns = _columns_with_prefix(described, MODEL_COLUMN_PREFIX)
    passthrough = _columns_with_prefix(described, PASSTHROUGH_PREFIX)
    built_in = {name: described[name] for name in ROAD_COLUMNS[: ROAD_COLUMNS.index("h3")]}
    cells = pa.array(cell_names(described["cell"].to_numpy()))
    roads = pa.table(built_in | {"h3": cells} | passthrough | {"geometry": described["geometry"]})
    if "attributes" in described.column_names:  # The map brings its own vectors.
        attributes = vector_matrix(described["attributes"])
        vocabulary = [f"given_{number}" for number in range(attributes.shape[1])]
    else:
        attributes = attribute_matrix(roads)
        vocabulary = list(VOCABULARY)
    tables = stage.write_tables(roads=roads, attributes=pa.table({"attributes": vector_column(attributes)}))
    tables |= stage.write_tables(junctions=described.select(["start", "end"]))
    if model_columns:
        tables |= stage.write_tables(columns=pa.table(model_columns))
    counts = {"roads": len(roads), "shards": 1, "length_km": pc.sum(roads["length_m"]).as_py() / 1000}
    counts |= {problem: pc.sum(described[problem]).as_py() for problem in _PROBLEM_COUNTS}
    area = sorted(set(parents(described["cell"].to_numpy(), _AREA_RESOLUTION).tolist()))
    return Receipt(tables=tables, counts=counts, facts={"vocabulary": vocabulary, "area": area})


@task("write_topology")
def write_topology(stage: StageStore, junction_shards: Shards) -> Receipt:
    """Link the roads in one task. The whole city's junction ids take only 16 bytes a road, so it needs no halos."""
    junctions = stage.city.read_tables(junction_shards)
    links = link_roads(*(junctions[end].to_numpy(zero_copy_only=False) for end in ("start", "end")))
    topology = normalise(with_self_loops(links))
    starts = shard_starts(junction_shards)
    graphs = {"topology": topology, "topology_reversed": topology.T.tocsr()}
    tables = {name: write_graph(stage, name, graph, starts) for name, graph in graphs.items()}
    return Receipt(tables=tables, counts={"links": links.nnz})


def _shard_by_cell(executor: Executor, blocks: Shards, shard_roads: int) -> list[Receipt]:
    parsed = executor.map("parsing attributes", describe_block, blocks, seconds=_BLOCK_ROADS / _ROADS_PER_SECOND)
    tables = combine(parsed).tables
    cuts = executor.one("planning shards", plan_shards, tables["cells"], shard_roads=shard_roads).facts
    label = "sharding by H3 cell"
    count = len(cuts["first_cells"])
    inboxes, _ = executor.shuffle(label, send_to_shards, tables["described"], count=count, seconds=0.1, **cuts)
    return executor.map(label, write_road_shard, inboxes, seconds=shard_roads / _ROADS_PER_SECOND)


def _extracts_in_use(city: CityStore) -> list[str]:
    """Return the extracts that the city's last result was made from. Only `--refresh-roads` moves it on from them."""
    last = ROADS.finished(city)
    if last is None or last.extract is None:
        return []
    return last.extracts or [last.extract]


def prepare_roads(executor: Executor, settings: RoadSettings, source_id: str | None) -> Receipt:
    """Read the map, after downloading it if it is not the user's, and store its roads and their links in shards."""
    city = executor.stage.city
    area = city_area(city.store, settings)
    map_facts: dict[str, Any] = {"extract": None}
    if settings.source is None:
        from garner_ray.stages.roads.download import fetch_map

        in_use = _extracts_in_use(city)
        downloaded = fetch_map(city.store, area, settings.largest_download_gb, in_use=in_use, refresh=settings.refresh)
        map_facts = {"extract": downloaded.path, "extracts": downloaded.extracts}
        source = f"{city.store}/{downloaded.path}"
        settings = settings.model_copy(update={"source": source})
        source_id = files.content_id(source)
    area_wkb = shapely.to_wkb(area, hex=True)
    # These are part of the task's key, so a refresh that finds the same map does not read it again.
    how_to_read = settings.model_dump(mode="json", exclude={"refresh"})
    read = executor.one("reading the map", write_blocks, how_to_read, source_id=source_id, area_wkb=area_wkb)
    for note in read.facts["notes"]:
        log.info(note)
    shards = _shard_by_cell(executor, read.tables["blocks"], settings.shard_roads)
    topology = executor.one("linking roads", write_topology, combine(shards).tables["junctions"])
    result = combine([*shards, topology, Receipt(counts=read.counts)])
    result.counts["length_km"] = round(result.counts["length_km"], 1)
    result.facts["area"] = sorted({cell for shard in shards for cell in shard.facts["area"]})
    result.facts |= map_facts
    return result
