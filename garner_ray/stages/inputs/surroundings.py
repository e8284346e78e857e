"""The `surroundings` kind of input: an OSM file's buildings, shops, signals, water and more, at several radii."""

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
from garner_ray.stages.inputs.osm_features import FEATURE_TYPES, read_osm_features
from garner_ray.stages.inputs.points import RADII_M, WeightedPoints, bounds_around, one_hot, write_points
from garner_ray.stages.roads import ROADS
from garner_ray.store import files
from garner_ray.store.city import StageStore
from garner_ray.store.manifest import Receipt, Shards, StoredFile
from garner_ray.tables.formats import is_osm, sniff
from garner_ray.tables.osm import crop_osm, reading_osm
from garner_ray.tables.overpass import as_plain_osm

log = logging.getLogger(__name__)


@task("read_surroundings")
def read_surroundings(stage: StageStore, source: str, *, source_id: str, around: Shards | None) -> Receipt:
    """Store an OSM file's features as weighted points, cropped to any roads in `around`. Other formats give none."""
    counts = Counter[str]()
    with files.local_copy(source) as path, tempfile.TemporaryDirectory(prefix="garner-crop-") as folder:
        if not (path.is_file() and is_osm(file_format := sniff(path, source))):
            return Receipt()
        with reading_osm(source), as_plain_osm(path, file_format, source) as (path, file_format):
            if around and (bounds := bounds_around(stage.city, around)):
                path, file_format = crop_osm(path, file_format, bounds, Path(folder), relations=True), "pbf"
            found = read_osm_features(osmium.io.File(path, file_format), counts)
            batches = [(points, one_hot(types, sizes, len(FEATURE_TYPES))) for points, types, sizes in found]
    return write_points(stage, batches).model_copy(update={"counts": dict(counts)})


@task("write_surroundings")
def write_surroundings(stage: StageStore, roads: StoredFile, *, things: WeightedPoints) -> Receipt:
    near = things.near(stage.city, road_lines(stage.city.read_table(roads, ["geometry"])), RADII_M)
    return write_columns(stage, "surroundings", area={f"{n}_{r}m": near[r][n] for n in FEATURE_TYPES for r in RADII_M})


def compute(run: Run) -> Computed:
    source, roads, is_explicit = INPUTS.sources(run)["osm"], run.result(ROADS).roads, bool(run.settings.of(INPUTS).osm)
    assert source is not None
    read = Receipt()
    if source_id := run.source_ids["osm"]:
        around = roads if is_explicit or run.settings.of(ROADS).has_area else None
        read = run.executor.one("reading surroundings", read_surroundings, source, source_id=source_id, around=around)
    elif {".osm", ".pbf"} & set(Path(source).suffixes):
        advice = "Put it back, or add --without surroundings."
        raise GarnerError(f"{source} is gone, and the surroundings come from it. {advice}")
    if is_explicit and not read.tables:
        raise GarnerError(f"--surroundings {source} is not an OSM file. Give a .pbf or .osm, or use --layer NAME=FILE.")
    if is_explicit and not read.tables["things"]:
        raise GarnerError(f"--surroundings {source} holds nothing near the roads. Check that it is of the same place.")
    if not read.tables.get("things"):
        log.info("The map has no buildings, shops or the like. For a better model, add --surroundings FILE.osm.pbf.")
        return Computed()
    points = WeightedPoints.of(FEATURE_TYPES, [read])
    shards = run.executor.map("measuring surroundings", write_surroundings, roads, things=points)
    return Computed.of("surroundings", shards, read.counts)
