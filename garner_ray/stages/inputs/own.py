"""The user's own data: columns on the roads, and layers of points, lines, polygons or pixels."""

import logging
import re
from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import shapely
from scipy import sparse

from garner_ray.arrays import Array
from garner_ray.errors import GarnerError, did_you_mean
from garner_ray.execution.tasks import task
from garner_ray.geo.lines import road_lines
from garner_ray.geo.nearby import points_along, points_within, to_ecef
from garner_ray.stages.declaration import Run
from garner_ray.stages.inputs import Layer, rasters
from garner_ray.stages.inputs.kind import Computed, write_columns
from garner_ray.stages.inputs.things import RADII_M, Batch, Things, bounds_around, write_things
from garner_ray.stages.roads import ROADS
from garner_ray.store import files
from garner_ray.store.city import StageStore
from garner_ray.store.manifest import Receipt, StoredFile, combine
from garner_ray.tables.layers import read_layer

log = logging.getLogger(__name__)

MOST_COLUMNS, MOST_CLASSES = 64, 16
_ID = re.compile(r"(.*[_ ])?(f|g|geo|object|osm)?id\d*|index|shape_(area|len\w*)", re.IGNORECASE)
_AMOUNTS = ("count", "length_m", "area_m2")
_SPACING_M = 25


def as_numbers(frame: pd.DataFrame, label: str) -> dict[str, Array]:
    """A column of text becomes one of 0 and 1 for each of its commonest values. What is unknown is NaN."""
    found = {}
    for name, column in frame.items():
        text = column.astype("string").str.strip().replace("", None)
        numbers = pd.to_numeric(text, errors="coerce").astype(float).replace([np.inf, -np.inf], np.nan)
        words = text[numbers.isna()].dropna()
        if words.empty:
            found[str(name)] = numbers.to_numpy()
        elif numbers.nunique() > MOST_CLASSES or words.str.fullmatch(r"-?[\d. ]*\d,\d+").any():
            raise GarnerError(
                f"The column {name!r} of {label} holds numbers, and also {words.iloc[0]!r}. Leave unknown values "
                "empty, and write numbers with a decimal point and no unit."
            )
        else:
            counts = text.value_counts().sort_index().sort_values(ascending=False, kind="stable")
            if len(counts) > MOST_CLASSES:
                log.warning(f"{name!r} of {label} has {len(counts):,} values: the {MOST_CLASSES} commonest are used")
            found |= {
                f"{name}={value}": (text == value).astype(float).to_numpy() for value in counts.index[:MOST_CLASSES]
            }
    if len(found) > MOST_COLUMNS:
        raise GarnerError(f"{label} would give {len(found):,} columns, and the limit is {MOST_COLUMNS}. Name fewer.")
    return found


@task("write_road_columns")
def write_road_columns(stage: StageStore, shards: list[StoredFile]) -> Receipt:
    """In one task, since every shard must have the same classes."""
    values, start, made = as_numbers(stage.city.read_tables(shards).to_pandas(), "the roads"), 0, []
    for file in shards:
        made.append(
            write_columns(stage, "columns", road={n: of[start : start + file.rows] for n, of in values.items()})
        )
        start += file.rows
    return combine(made)


def road_columns(run: Run) -> Computed:
    shards = run.result(ROADS).columns
    return (
        Computed.of("columns", [run.executor.one("your columns", write_road_columns, shards)]) if shards else Computed()
    )


def _chosen_columns(frame: pd.DataFrame, layer: Layer) -> pd.DataFrame:
    if layer.columns is None:
        return frame[[name for name in frame.select_dtypes(["number", "bool"]) if not _ID.fullmatch(str(name))]]
    for name in set(layer.columns) - set(frame):
        raise GarnerError(f"{layer.file} has no column {name!r}. {did_you_mean(name, map(str, frame))}")
    return frame[list(layer.columns)]


def _spread(shapes: Array, values: Array) -> Iterator[Batch]:
    """A thing's amounts are its size, its size times each value, and its size where each value is known."""
    parts, feature = shapely.get_parts(shapes, return_index=True)
    dimensions = np.where(shapely.is_empty(parts), -1, shapely.get_dimensions(parts))
    for dimension in np.unique(dimensions[dimensions >= 0]):
        some = parts[dimensions == dimension]
        if dimension:
            points, part, size = (points_along, points_within)[dimension - 1](some, _SPACING_M)
        else:
            points, part, size = to_ecef(shapely.get_coordinates(some)), np.arange(len(some)), np.ones(len(some))
        own = values[feature[dimensions == dimension]]
        each = np.hstack([np.tile(np.eye(3)[dimension], (len(own), 1)), np.nan_to_num(own), ~np.isnan(own)])
        yield points, sparse.csr_array(sparse.csr_array(each.astype(np.float32))[part].multiply(size[:, None]))


@task("read_shapes")
def read_shapes(stage: StageStore, layer: Layer, *, source_id: str, roads: list[StoredFile]) -> Receipt:
    bounds = bounds_around(stage.city, roads)
    setting = f'`{layer.name} = {{ file = "…", layer = "NAME" }}` under [inputs.layers] in a --config file'
    with files.local_copy(layer.file) as path:
        frame = read_layer(path, label=layer.file, shape=None, layer=layer.layer, setting=setting, bounds=bounds)
    frame = frame[frame.intersects(shapely.box(*bounds))] if bounds else frame[frame.geometry.notna()]
    if frame.empty:
        raise GarnerError(f"Nothing of {layer.file} lies near the roads. Check its CRS, and that it is of this place.")
    values = as_numbers(_chosen_columns(pd.DataFrame(frame).drop(columns=frame.geometry.name), layer), layer.file)
    shapes, matrix = shapely.force_2d(frame.geometry.to_numpy()), np.array([*values.values()]).reshape(-1, len(frame)).T
    dimensions, polygons = shapely.get_dimensions(shapes), []
    made = write_things(stage, _spread(shapes, matrix))
    if (is_polygon := dimensions == 2).any():
        # A census tract may be far wider than any radius, so each road also takes the polygons that it touches.
        tree = shapely.STRtree(shapes[is_polygon])
        for shard in stage.city.each_table(roads):
            road, polygon = tree.query(road_lines(shard), "intersects")
            touched = pd.DataFrame(matrix[is_polygon][polygon], columns=list(values)).groupby(road).mean()
            touched = touched.reindex(range(len(shard))).assign(touches=np.isin(np.arange(len(shard)), road))
            polygons.append(stage.write_table("touched", pa.table(dict(touched.items()))))
    facts = {"values": list(values), "sizes": [_AMOUNTS[dimension] for dimension in np.unique(dimensions)]}
    return combine([made, Receipt(tables={"touched": polygons}, facts=facts)])


@task("write_layer")
def write_layer(stage: StageStore, shard: int, *, kind: str, roads: list[StoredFile], read: Receipt) -> Receipt:
    values, road, area = read.facts["values"], {}, dict[str, Array]()
    names = [*_AMOUNTS, *(f"{part} {name}" for part in ("total", "known") for name in values)]
    lines = road_lines(stage.city.read_table(roads[shard], ["geometry"]))
    for radius, near in Things.of(names, [read]).near(stage.city, lines, RADII_M).items():
        area |= {f"{size}_{radius}m": near[size] for size in read.facts["sizes"]}
        for name in values:
            known = near[f"known {name}"]
            area[f"{name}_mean_{radius}m"] = near[f"total {name}"] / np.where(known > 0, known, np.nan)
    if read.tables["touched"]:
        touched = stage.city.read_table(read.tables["touched"][shard])
        road = {name: touched[name].to_numpy() for name in touched.column_names}
    return write_columns(stage, kind, road=road, area=area)


def layer(layer: Layer, run: Run) -> Computed:
    executor, roads, source_id = run.executor, run.result(ROADS).roads, run.source_ids[f"layer {layer.name}"]
    if rasters.is_raster(layer.file):
        shards = executor.map(f"measuring {layer.name}", rasters.write_raster, roads, layer=layer, source_id=source_id)
        if not combine(shards).counts["shards_on_pixels"]:
            raise GarnerError(f"No pixel of {layer.file} lies on a road. Check its CRS, and that it is of this place.")
        return Computed.of(layer.name, shards)
    read = executor.one(f"reading {layer.name}", read_shapes, layer, source_id=source_id, roads=roads)
    log.info(f"{layer.name}: taking {', '.join([*read.facts['sizes'], *read.facts['values']])}")
    shared: dict[str, Any] = {"kind": layer.name, "roads": roads, "read": read}
    return Computed.of(layer.name, executor.map(f"measuring {layer.name}", write_layer, range(len(roads)), **shared))
