"""Samples a raster layer along each road and around it: means of numbers, and shares of classes."""

import logging
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import product
from typing import Any

import numpy as np
import pandas as pd

from garner_ray.arrays import Array
from garner_ray.errors import GarnerError
from garner_ray.execution.tasks import task
from garner_ray.geo.lines import EARTH, measure, road_lines
from garner_ray.geo.nearby import points_along, to_lon_lat
from garner_ray.printing import Summary
from garner_ray.stages.declaration import Run
from garner_ray.stages.inputs import Layer
from garner_ray.stages.inputs.computed import Computed, write_columns, write_vectors
from garner_ray.stages.inputs.points import RADII_M
from garner_ray.stages.inputs.rasters.bands import (
    MAX_CLASS_COLUMNS,
    Band,
    choose_bands,
    histogram,
    interpret_band,
    is_vector,
)
from garner_ray.stages.inputs.rasters.opening import is_raster, open_raster
from garner_ray.stages.inputs.rasters.pixels import PixelReader
from garner_ray.stages.roads import ROADS
from garner_ray.store.city import StageStore
from garner_ray.store.manifest import Receipt, StoredFile, combine

__all__ = ["compute", "describe_raster", "is_raster"]

log = logging.getLogger(__name__)

_POINTS_AROUND = 24
_GOLDEN_ANGLE = 137.508
_PATCH_REACH_PIXELS = 128
_BATCH_ROADS = 16_000

Survey = dict[str, Any]
"""What some pixels of a raster hold: `histograms` and the number of `masked` points by band, and of `points` in all."""


def _reader(raster: Any, layer: Layer) -> PixelReader:
    return PixelReader(raster, list(choose_bands(raster, layer).values()), layer.file)


def _sample_points(lines: Array, band_count: int) -> Iterator[tuple[int, Array, Array, Array]]:
    """Yield each radius with its points' roads, longitudes and latitudes. Radius 0 has the points along the roads."""
    points, roads, _ = points_along(lines, 15, most=64)
    _, lon, lat = measure(lines)
    along = to_lon_lat(points)
    yield 0, roads, along[:, 0], along[:, 1]
    if is_vector(band_count):  # The recipes take a vector's means over the roads around.
        return
    # Points on a golden-angle spiral cover a disc evenly.
    roads, turns = np.divmod(np.arange(len(lines) * _POINTS_AROUND), _POINTS_AROUND)
    for radius in RADII_M:
        distance_m = radius * np.sqrt((turns + 0.5) / _POINTS_AROUND)
        yield radius, roads, *EARTH.fwd(lon[roads], lat[roads], turns * _GOLDEN_ANGLE, distance_m)[:2]


def _survey_of(sampled: Array, nearby: Array) -> Survey:
    """Count the `[bands, points]` values in `sampled`. Those in `nearby` are listed too, but not counted."""
    counts = np.repeat([1, 0], [sampled.shape[1], nearby.shape[1]])
    histograms = [histogram(values, counts) for values in np.hstack([sampled, nearby])]
    return {
        "histograms": histograms,
        "masked": (~np.isfinite(sampled)).sum(axis=1).tolist(),
        "points": sampled.shape[1],
    }


def _survey(reader: PixelReader, lines: Array) -> Survey:
    points = _sample_points(lines, len(reader.bands))
    rows, columns = np.hstack([reader.locate(lon, lat)[1:] for _, _, lon, lat in points])
    sampled = reader.at(rows, columns)
    # A village covers few pixels. Those around it show whether the raster has few distinct values, or many.
    return _survey_of(sampled, reader.around(rows[0], columns[0], _PATCH_REACH_PIXELS) if len(rows) else sampled)


def _interpret(reader: PixelReader, surveys: Sequence[Survey], layer: Layer) -> list[Band]:
    """Decide how to read each band, once for the whole city, so that all shards have the same columns."""
    bands = []
    if is_vector(len(reader.bands)):
        layer = layer.model_copy(update={"classes": False})
    points = sum(survey["points"] for survey in surveys)
    for place, number in enumerate(reader.bands):
        pairs = np.array([pair for survey in surveys for pair in survey["histograms"][place]]).reshape(-1, 2)
        band = interpret_band(reader.raster, number, histogram(*pairs.T), layer)
        bands.append(band)
        masked = sum(survey["masked"][place] for survey in surveys)
        if masked:
            band.notes.append(f"{masked:,} of {points:,} sampled points have no data")
        if not reader.raster.crs and not place:
            band.notes.append("the file names no CRS, and is taken to be in degrees of longitude and latitude")
    count = sum(len(band.classes or ()) for band in bands)
    if count > MAX_CLASS_COLUMNS:
        raise GarnerError(
            f"The bands of {layer.file} have {count:,} classes in all, and the limit is {MAX_CLASS_COLUMNS}. "
            "Name fewer bands with `columns`."
        )
    return bands


def _measure(reader: PixelReader, bands: Sequence[Band], lines: Array) -> tuple[dict[str, Array], dict[str, Array]]:
    """Return the columns that describe each road itself, and those that describe the area around it."""
    road = dict[str, Array]()
    area = dict[str, Array]()
    for radius, roads, lon, lat in _sample_points(lines, len(bands)):
        inside, rows, columns = reader.locate(lon, lat)
        for band, stored in zip(bands, reader.at(rows, columns), strict=True):
            stored = band.known(stored)
            is_known = ~np.isnan(stored)
            values = stored[is_known]
            owners = roads[inside][is_known]
            if band.classes is None:
                found = {band.name: values * band.scale + band.offset}
            else:
                found = {f"{band.name}={code:.0f}": values == code for code in band.classes}
            by_road = pd.DataFrame(found).groupby(owners)
            for name, mean in by_road.mean().reindex(range(len(lines))).items():
                if radius:
                    area[f"{name}_mean_{radius}m"] = mean.to_numpy()
                else:
                    road[str(name)] = mean.to_numpy()
            if band.classes is None and not radius and not is_vector(len(bands)):
                spread = by_road[band.name].max() - by_road[band.name].min()
                road[f"{band.name}_range"] = spread.reindex(range(len(lines))).to_numpy()
    return road, area


def _roads_with_a_value(road: dict[str, Array]) -> int:
    return int(np.any([~np.isnan(column) for column in road.values()], axis=0).sum())


@task("survey_raster")
def survey_raster(stage: StageStore, roads: StoredFile, *, layer: Layer, source_id: str) -> Receipt:
    """Count the values of each band at the points that are sampled for a shard of roads."""
    with open_raster(layer) as raster:
        return Receipt(facts=_survey(_reader(raster, layer), road_lines(stage.city.read_table(roads, ["geometry"]))))


@task("interpret_raster")
def interpret_raster(stage: StageStore, surveys: list[Survey], *, layer: Layer, source_id: str) -> Receipt:
    """Decide how to read each band, from the surveys of all the shards."""
    with open_raster(layer) as raster:
        bands = _interpret(_reader(raster, layer), surveys, layer)
    return Receipt(facts={band.name: band.model_dump() for band in bands})


@task("write_raster")
def write_raster(stage: StageStore, roads: StoredFile, *, layer: Layer, source_id: str, bands: list[Band]) -> Receipt:
    """Store a raster's means, or its classes' shares, along and around each road of a shard."""
    lines = road_lines(stage.city.read_table(roads, ["geometry"]))
    with open_raster(layer) as raster:
        road, area = _measure(_reader(raster, layer), bands, lines)
    if is_vector(len(bands)):
        made = write_vectors(stage, layer.name, {"bands": np.column_stack(list(road.values()))})
    else:
        made = write_columns(stage, layer.name, road=road, area=area)
    return made.model_copy(update={"counts": {"roads_with_a_value": _roads_with_a_value(road)}})


def compute(layer: Layer, run: Run) -> Computed:
    """Return the columns that a raster layer gives. Raise an error if no road lies on a known pixel."""
    executor = run.executor
    roads = run.result(ROADS)
    shared: dict[str, Any] = {"layer": layer, "source_id": run.source_ids[f"layer {layer.name}"]}
    surveys = [one.facts for one in executor.map(f"reading {layer.name}", survey_raster, roads.roads, **shared)]
    found = executor.one(f"reading {layer.name}", interpret_raster, surveys, **shared)
    bands = [Band(**band) for band in found.facts.values()]
    bands_by_note = defaultdict(list)
    for band in bands:
        for note in band.notes:
            bands_by_note[note].append(band.name)
    for note, alike in bands_by_note.items():
        for name in [f"bands ({len(alike):,} of them)"] if is_vector(len(alike)) else alike:
            log.info(f"{layer.name}.{name}: {note}")
    shards = executor.map(f"measuring {layer.name}", write_raster, roads.roads, bands=bands, **shared)
    covered = combine(shards).counts["roads_with_a_value"]
    if not covered:
        raise GarnerError(
            f"No pixel of {layer.file} with a known value lies on a road. Check its CRS, and that it is of this place."
        )
    names = f"{len(bands):,} bands as one vector" if is_vector(len(bands)) else ", ".join(found.facts)
    log.info(f"{layer.name}: taking {names}, with a value on {covered:,} of {len(roads):,} roads")
    return Computed.of(layer.name, shards)


def describe_raster(layer: Layer, lines: Array | None) -> Summary:
    """Say how `compute` would read a raster for the roads `lines`. Without roads, 16 patches of it stand for all."""
    batches = [] if lines is None else np.split(lines, range(_BATCH_ROADS, len(lines), _BATCH_ROADS))
    with open_raster(layer) as raster:
        reader = _reader(raster, layer)
        surveys = [_survey(reader, batch) for batch in batches]
        if lines is None:
            rows, columns = (np.unique(np.arange(1, 8, 2) * size // 8) for size in raster.shape)
            patches = np.hstack([reader.around(*pixel, _PATCH_REACH_PIXELS) for pixel in product(rows, columns)])
            surveys = [_survey_of(patches, patches[:, :0])]
        bands = _interpret(reader, surveys, layer)
        covered = sum(_roads_with_a_value(_measure(reader, bands, batch)[0]) for batch in batches)
        data = {"format": raster.driver, "width": raster.width, "height": raster.height}
    text = ["A raster of {width:,} × {height:,} pixels ({format})".format(**data)]
    if is_vector(len(bands)):
        text.append(f"Its {len(bands):,} bands are read as one vector")
    data["bands"] = {}
    for place, band in enumerate(bands):
        values = band.known(np.array([value for one in surveys for value, count in one["histograms"][place] if count]))
        values = values[~np.isnan(values)] * band.scale + band.offset
        span = [float(values.min()), float(values.max())] if len(values) and band.classes is None else None
        kind = "numbers" if band.classes is None else "classes"
        facts = band.model_dump(include={"classes", "unknown", "notes"})
        data["bands"][band.name] = {"kind": kind, "range": span} | facts
        shown_range = f" from {span[0]:.6g} to {span[1]:.6g}" if span else ""
        text.append(f"{band.name}: {kind}{shown_range}")
        text += [f"  {note}" for note in band.notes]
    if lines is not None:
        data |= {"roads": len(lines), "roads_with_a_value": covered}
        text.append(f"{covered:,} of {len(lines):,} roads have a value")
    return Summary(data, "\n".join(text))
