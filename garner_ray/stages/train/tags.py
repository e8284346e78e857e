"""Reads pretraining's further targets from an OSM file: tags, routes and land use. None of them is an input."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace
from itertools import pairwise

import numpy as np
import osmium
import pandas as pd
import pyarrow as pa

from garner_ray.columns.named import Columns
from garner_ray.execution.executor import Executor
from garner_ray.execution.tasks import task
from garner_ray.graphs.sharded import shard_starts
from garner_ray.labels.reading import osm_labels
from garner_ray.readers.formats import is_osm, sniff
from garner_ray.readers.osm.objects import reading_osm
from garner_ray.readers.osm.overpass import as_plain_osm
from garner_ray.recipes.inputs import TAG_TARGETS, CityInputs
from garner_ray.stages.inputs import INPUTS
from garner_ray.store import datasets
from garner_ray.store.city import StageStore
from garner_ray.store.manifest import Receipt, Shards

_LAND_USES = {
    "commercial": ("commercial", "retail"),
    "industrial": ("industrial",),
    "residential": ("residential",),
    "institutional": ("education", "institutional"),
}


def _has(tags: Mapping[str, str], key: str) -> bool | None:
    """Whether a way has a thing on any side, by `key` and by such keys as `key:left`. None if no tag says."""
    values = [value for name, value in tags.items() if name.partition(":")[0] == key and "condition" not in name]
    return any(not value.startswith("no") for value in values) if values else None


def way_targets(tags: Mapping[str, str], routes: list[str]) -> dict[str, float | None]:
    """Return a way's targets. Mappers tag some things only where they exist, and others only where they surveyed."""
    surface = tags.get("surface")
    return {
        "sidewalk": _has(tags, "sidewalk"),
        "lit": _has(tags, "lit"),
        "parking": _has(tags, "parking"),
        "paved": surface in ("asphalt", "concrete", "paved") if surface else None,
        "cobbled": surface in ("sett", "cobblestone", "paving_stones", "unhewn_cobblestone") if surface else None,
        "cycleway": bool(_has(tags, "cycleway")),
        "turn_lanes": bool(_has(tags, "turn")),
        "lorry_route": tags.get("hgv") in ("designated", "local", "destination", "yes"),
        **{key: key in tags for key in ("name", "ref", "wikidata")},
        **{f"{kind}_route": kind in routes for kind in ("bus", "road", "bicycle")},
        "bus_lines": float(np.log1p(routes.count("bus"))) / 2,
    }


def _read_ways(file: osmium.io.File, wanted: set[int]) -> pd.DataFrame:
    routes = defaultdict(list)
    found = {}
    for relation in osmium.FileProcessor(file, osmium.osm.RELATION).with_filter(osmium.filter.KeyFilter("route")):
        assert isinstance(relation, osmium.osm.Relation)
        for way_id in {member.ref for member in relation.members if member.type == "w"} & wanted:
            routes[way_id].append(relation.tags["route"])
    for way in osmium.FileProcessor(file, osmium.osm.WAY).with_filter(osmium.filter.KeyFilter("highway")):
        if way.id in wanted:
            found[way.id] = way_targets(dict(way.tags), routes[way.id])
    return pd.DataFrame.from_dict(found, orient="index", dtype=float)


@task("read_tags")
def read_tags(stage: StageStore, source: str, *, source_id: str | None, roads: Shards) -> Receipt:
    """Store the `TAG_TARGETS` of each road, from its first way. It stores nothing unless `source` is an OSM file."""
    table = stage.city.read_tables(roads, ["osm_way_ids", "geometry"])
    way_ids = [ids[0] if ids else 0 for ids in table["osm_way_ids"].to_pylist()]
    with datasets.local_copy(source) as path:
        if not path.is_file():
            return Receipt()
        file_format = sniff(path, source)
        if not is_osm(file_format):
            return Receipt()
        with reading_osm(source), as_plain_osm(path, file_format, source) as (path, file_format):
            targets = _read_ways(osmium.io.File(path, file_format), set(way_ids)).reindex(way_ids)
    targets = targets.reset_index(drop=True)
    land_use = osm_labels(source, table)
    if land_use:
        targets = targets.assign(**{name: 1.0 * land_use.values.isin(uses) for name, uses in _LAND_USES.items()})
    targets = targets.reindex(columns=TAG_TARGETS).astype(np.float32)
    parts = (
        pa.table({name: targets[name].to_numpy()[start:end] for name in targets})
        for start, end in pairwise(shard_starts(roads))
    )
    return Receipt(tables={"tags": [stage.write_table("tags", part) for part in parts]})


def with_tags(executor: Executor, inputs: CityInputs) -> CityInputs:
    """Return the inputs of the executor's city with the tags of its OSM map, for the network to predict."""
    city = executor.stage.city
    manifest = city.stage(INPUTS.name).manifest()
    source = manifest.sources.get("osm") if manifest else None
    source_id = datasets.source_id(source) if source else None
    if source_id:
        read = executor.one("reading tags", read_tags, source, source_id=source_id, roads=inputs.roads)
        shards = read.tables.get("tags")
        if shards:
            return replace(inputs, tags=Columns(kind="tags", form="label", names=list(TAG_TARGETS), shards=shards))
    return inputs
