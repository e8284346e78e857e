"""Surroundings, from an OSM file: buildings, shops, signals, paths, water and more, at several radii."""

import logging
import tempfile
from collections import Counter
from pathlib import Path

import osmium

from garner_ray.errors import GarnerError
from garner_ray.execution.tasks import task
from garner_ray.geo.lines import road_lines
from garner_ray.stages.declaration import Run
from garner_ray.stages.inputs import INPUTS
from garner_ray.stages.inputs.kind import Computed, write_columns
from garner_ray.stages.inputs.osm_things import KINDS, osm_things
from garner_ray.stages.inputs.things import RADII_M, Things, bounds_around, one_amount_each, write_things
from garner_ray.stages.roads import ROADS
from garner_ray.store import files
from garner_ray.store.city import StageStore
from garner_ray.store.manifest import Receipt, StoredFile
from garner_ray.tables.formats import is_osm, sniff
from garner_ray.tables.osm import crop_osm, reading_osm
from garner_ray.tables.overpass import as_plain_osm

log = logging.getLogger(__name__)


@task("read_surroundings")
def read_surroundings(stage: StageStore, source: str, *, source_id: str, around: list[StoredFile] | None) -> Receipt:
    """`around` holds the roads, where the file may cover more than they do. Empty for a file that is not OSM."""
    counts = Counter[str]()
    with files.local_copy(source) as path, tempfile.TemporaryDirectory(prefix="garner-crop-") as folder:
        if not (path.is_file() and is_osm(file_format := sniff(path, source))):
            return Receipt()
        with reading_osm(source), as_plain_osm(path, file_format, source) as (path, file_format):
            if around and (bounds := bounds_around(stage.city, around)):
                path, file_format = crop_osm(path, file_format, bounds, Path(folder), relations=True), "pbf"
            found = osm_things(osmium.io.File(path, file_format), counts)
            made = write_things(stage, [(at, one_amount_each(kinds, of, len(KINDS))) for at, kinds, of in found])
    return made.model_copy(update={"counts": dict(counts)})


@task("write_surroundings")
def write_surroundings(stage: StageStore, roads: StoredFile, *, things: Things) -> Receipt:
    near = things.near(stage.city, road_lines(stage.city.read_table(roads, ["geometry"])), RADII_M)
    return write_columns(stage, "surroundings", area={f"{n}_{r}m": near[r][n] for n in KINDS for r in RADII_M})


def compute(run: Run) -> Computed:
    source, roads, matches_name = INPUTS.sources(run)["osm"], run.result(ROADS).roads, bool(run.settings.of(INPUTS).osm)
    assert source is not None
    read = Receipt()
    if source_id := run.source_ids["osm"]:
        around = roads if matches_name or run.settings.of(ROADS).has_area else None
        read = run.executor.one("reading surroundings", read_surroundings, source, source_id=source_id, around=around)
    elif {".osm", ".pbf"} & set(Path(source).suffixes):
        raise GarnerError(
            f"{source} is gone, and the surroundings come from it. Put it back, or add --without surroundings."
        )
    if matches_name and not read.tables:
        raise GarnerError(f"--surroundings {source} is not an OSM file. Give a .pbf or .osm, or use --layer NAME=FILE.")
    if matches_name and not read.tables["things"]:
        raise GarnerError(f"--surroundings {source} holds nothing near the roads. Check that it is of the same place.")
    if not read.tables.get("things"):
        log.info("The map has no buildings, shops or the like. For a better model, add --surroundings FILE.osm.pbf.")
        return Computed()
    shards = run.executor.map("measuring surroundings", write_surroundings, roads, things=Things.of(KINDS, [read]))
    return Computed.of("surroundings", shards, read.counts)
