"""The `surroundings` kind of input: an OSM file's buildings, shops, signals, water and more, at several radii."""

import logging
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import osmium

from garner_ray.errors import GarnerError
from garner_ray.execution.tasks import task
from garner_ray.geo.clipping import simple_parts, without_overlaps
from garner_ray.geo.lines import road_lines
from garner_ray.readers.formats import is_osm, sniff
from garner_ray.readers.osm.cropping import crop_osm
from garner_ray.readers.osm.objects import reading_osm
from garner_ray.readers.osm.overpass import as_plain_osm
from garner_ray.stages.declaration import Run
from garner_ray.stages.inputs import INPUTS
from garner_ray.stages.inputs.computed import Computed, write_columns
from garner_ray.stages.inputs.osm.amounts import ground_pieces, weighted_points
from garner_ray.stages.inputs.osm.features import BUILT, FEATURE_TYPES, UPPER_FLOORS
from garner_ray.stages.inputs.osm.reading import read_osm_features
from garner_ray.stages.inputs.pieces import read_pieces, sizes_near, write_pieces
from garner_ray.stages.inputs.points import (
    RADII_M,
    RoadPlaces,
    WeightedPoints,
    bounds_around,
    window_around,
    write_points,
)
from garner_ray.stages.roads import ROADS
from garner_ray.store import datasets
from garner_ray.store.city import StageStore
from garner_ray.store.manifest import Receipt, Shards, combine

log = logging.getLogger(__name__)


@task("read_surroundings")
def read_surroundings(stage: StageStore, source: str, *, source_id: str, roads: Shards, crop: bool) -> Receipt:
    """Store an OSM file's features near the roads, as weighted points and polygons. Other formats give none."""
    with datasets.local_copy(source) as path, tempfile.TemporaryDirectory(prefix="garner-crop-") as folder:
        file_format = sniff(path, source) if path.is_file() else "folder"
        if not is_osm(file_format):
            return Receipt()
        with reading_osm(source), as_plain_osm(path, file_format, source) as (path, file_format):
            bounds = bounds_around(stage.city, roads) if crop else None
            if bounds:
                path = crop_osm(path, file_format, bounds, Path(folder), relations=True)
                file_format = "pbf"
            features, left_out = read_osm_features(osmium.io.File(path, file_format))
    window = window_around(stage.city, roads)
    points = write_points(stage, weighted_points(features, window))
    tables = {"polygons": write_pieces(stage, roads, window, *ground_pieces(features, window))}
    counts: dict[str, float] = {"shapes_without_nodes": left_out}
    return combine([points, Receipt(tables=tables, counts=counts, facts={"window": window})])


@task("write_surroundings")
def write_surroundings(stage: StageStore, shard: int, *, roads: Shards, read: Receipt) -> Receipt:
    """Store the amount of each type of OSM feature around each road of a shard, at each radius."""
    places = RoadPlaces(road_lines(stage.city.read_table(roads[shard], ["geometry"])))
    sums = WeightedPoints.of(FEATURE_TYPES, [read]).sums(stage.city, places, RADII_M)
    pieces, values = read_pieces(stage.city, read.tables["polygons"][shard])
    types, floors = values.T
    present = np.unique(types).astype(int)
    for type_id in present:
        pieces[types == type_id] = without_overlaps(pieces[types == type_id])
    pieces, rows = simple_parts(pieces, 2)
    upper_floors = np.where(types == BUILT, (floors - 1).clip(0), 0)
    amounts = np.column_stack([types[:, None] == present, upper_floors])[rows]
    sums[..., [*present, UPPER_FLOORS]] = sizes_near(places, read.facts["window"], pieces, 2, amounts)
    area = {}
    for type_id, name in enumerate(FEATURE_TYPES):
        for radius_m, within_radius in zip(RADII_M, sums, strict=True):
            area[f"{name}_{radius_m}m"] = within_radius[:, type_id]
    return write_columns(stage, "surroundings", area=area)


def compute(run: Run) -> Computed:
    """Return the columns of the roads' surroundings, or none if the map holds nothing but roads."""
    source = INPUTS.sources(run)["osm"]
    roads = run.result(ROADS).roads
    is_explicit = bool(run.settings.of(INPUTS).osm)
    assert source is not None
    read = Receipt()
    source_id = run.source_ids["osm"]
    if source_id:
        crop = is_explicit or run.settings.of(ROADS).has_area
        shared: dict[str, Any] = {"source_id": source_id, "roads": roads, "crop": crop}
        read = run.executor.one("reading surroundings", read_surroundings, source, **shared)
    elif {".osm", ".pbf"} & set(Path(source).suffixes):
        advice = "Put it back, or add --without surroundings."
        raise GarnerError(f"{source} is gone, and the surroundings come from it. {advice}")
    if is_explicit and not read.tables:
        raise GarnerError(f"--surroundings {source} is not an OSM file. Give a .pbf or .osm, or use --layer NAME=FILE.")
    is_empty = not any(file.rows for file in read.files())
    if is_explicit and is_empty:
        raise GarnerError(f"--surroundings {source} holds nothing near the roads. Check that it is of the same place.")
    if is_empty:
        log.info("The map has no buildings, shops or the like. For a better model, add --surroundings FILE.osm.pbf.")
        return Computed()
    shards = run.executor.map("measuring surroundings", write_surroundings, range(len(roads)), roads=roads, read=read)
    return Computed.of("surroundings", shards, read.counts)
