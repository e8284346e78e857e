"""The user's layers of points, lines, polygons or pixels. Each is a kind of input, under its own name."""

import logging
from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import shapely
from scipy import sparse

from garner_ray.arrays import Array
from garner_ray.execution.tasks import task
from garner_ray.geo.lines import road_lines
from garner_ray.geo.nearby import points_along, points_within, to_ecef
from garner_ray.stages.declaration import Run
from garner_ray.stages.inputs import Layer, rasters
from garner_ray.stages.inputs.kind import Computed, write_columns
from garner_ray.stages.inputs.layer_files import read_features
from garner_ray.stages.inputs.points import RADII_M, Batch, WeightedPoints, bounds_around, write_points
from garner_ray.stages.roads import ROADS
from garner_ray.store.city import StageStore
from garner_ray.store.manifest import Receipt, Shards, combine

log = logging.getLogger(__name__)

_SIZES = ("count", "length_m", "area_m2")
_SPACING_M = 25


def _as_weighted_points(shapes: Array, values: Array) -> Iterator[Batch]:
    """Yield points that cover the shapes, weighted by size, by size times each value, and by size where it is known."""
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
def read_shapes(stage: StageStore, layer: Layer, *, source_id: str, roads: Shards) -> Receipt:
    shapes, values = read_features(layer, bounds_around(stage.city, roads))
    matrix = np.array([*values.values()]).reshape(-1, len(shapes)).T
    dimensions, polygons = shapely.get_dimensions(shapes), []
    made = write_points(stage, _as_weighted_points(shapes, matrix))
    if (is_polygon := dimensions == 2).any():
        # A census tract may be far wider than any radius, so each road also takes the polygons that it touches.
        tree = shapely.STRtree(shapes[is_polygon])
        for shard in stage.city.each_table(roads):
            road, polygon = tree.query(road_lines(shard), "intersects")
            touched = pd.DataFrame(matrix[is_polygon][polygon], columns=list(values)).groupby(road).mean()
            touched = touched.reindex(range(len(shard))).assign(touches=np.isin(np.arange(len(shard)), road))
            polygons.append(stage.write_table("touched", pa.table(dict(touched.items()))))
    facts = {"values": list(values), "sizes": [_SIZES[dimension] for dimension in np.unique(dimensions)]}
    return combine([made, Receipt(tables={"touched": polygons}, facts=facts)])


@task("write_layer")
def write_layer(stage: StageStore, shard: int, *, kind: str, roads: Shards, read: Receipt) -> Receipt:
    values, road, area = read.facts["values"], {}, dict[str, Array]()
    names = [*_SIZES, *(f"{part} {name}" for part in ("total", "known") for name in values)]
    lines = road_lines(stage.city.read_table(roads[shard], ["geometry"]))
    for radius, near in WeightedPoints.of(names, [read]).near(stage.city, lines, RADII_M).items():
        area |= {f"{size}_{radius}m": near[size] for size in read.facts["sizes"]}
        for name in values:
            known = near[f"known {name}"]
            area[f"{name}_mean_{radius}m"] = near[f"total {name}"] / np.where(known > 0, known, np.nan)
    if read.tables["touched"]:
        touched = stage.city.read_table(read.tables["touched"][shard])
        road = {name: touched[name].to_numpy() for name in touched.column_names}
    return write_columns(stage, kind, road=road, area=area)


def compute(layer: Layer, run: Run) -> Computed:
    if rasters.is_raster(layer.file, layer.layer):
        return rasters.compute(layer, run)
    executor, roads, source_id = run.executor, run.result(ROADS).roads, run.source_ids[f"layer {layer.name}"]
    read = executor.one(f"reading {layer.name}", read_shapes, layer, source_id=source_id, roads=roads)
    log.info(f"{layer.name}: taking {', '.join([*read.facts['sizes'], *read.facts['values']])}")
    shared: dict[str, Any] = {"kind": layer.name, "roads": roads, "read": read}
    return Computed.of(layer.name, executor.map(f"measuring {layer.name}", write_layer, range(len(roads)), **shared))
