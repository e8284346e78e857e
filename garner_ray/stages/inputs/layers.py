"""The user's layers of points, lines, polygons or pixels. Each is a kind of input, under its own name."""

import logging
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import shapely
from scipy import sparse

from garner_ray.arrays import Array
from garner_ray.execution.tasks import task
from garner_ray.geo.clipping import Window, clipped_parts, cut_lines, cut_polygons, nearest_longitudes, simple_parts
from garner_ray.geo.lines import road_lines
from garner_ray.geo.nearby import to_ecef
from garner_ray.stages.declaration import Run
from garner_ray.stages.inputs import Layer, rasters
from garner_ray.stages.inputs.kind import Computed, write_columns
from garner_ray.stages.inputs.layer_files import read_features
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
from garner_ray.store.city import StageStore
from garner_ray.store.manifest import Receipt, Shards, combine

log = logging.getLogger(__name__)

_SIZES = ("count", "length_m", "area_m2")


def _amounts(values: Array, dimension: int) -> Array:
    """Return the amounts to sum for each unit of a shape's size: the size itself, each value, and 1 if it is known."""
    is_known = np.isfinite(values)
    return np.hstack([np.tile(np.eye(3)[dimension], (len(values), 1)), np.where(is_known, values, 0), is_known])


def _touched(lines: Array, window: Window, tree: shapely.STRtree, features: Array, values: pd.DataFrame) -> pa.Table:
    """Return each road's mean of the features that it touches. `features` has the one of each polygon in the tree."""
    lines = shapely.transform(lines, lambda lon_lat: nearest_longitudes(lon_lat, (window[0] + window[2]) / 2))
    near = tree.query(shapely.box(*shapely.total_bounds(lines)))
    # Shapely prepares the shapes that it is queried with, which pays for polygons of many vertices.
    polygon, road = shapely.STRtree(lines).query(tree.geometries[near], "intersects")
    road, feature = np.unique([road, features[near][polygon]], axis=1)
    means = values.iloc[feature].groupby(road).mean().reindex(range(len(lines)))
    return pa.table(dict(means.assign(touches=np.isin(np.arange(len(lines)), road)).items()))


@task("read_shapes")
def read_shapes(stage: StageStore, layer: Layer, *, source_id: str, roads: Shards) -> Receipt:
    """Store a layer's points, and for each shard of roads the pieces of its lines and polygons that are near."""
    shapes, columns = read_features(layer, bounds_around(stage.city, roads))
    values, window = np.array([*columns.values()], float).reshape(-1, len(shapes)).T, window_around(stage.city, roads)
    points, feature = simple_parts(shapes, 0)
    amounts = sparse.csr_array(_amounts(values[feature].astype(np.float32), 0))
    made = write_points(stage, [(to_ecef(shapely.get_coordinates(points)), amounts)])
    sizes, tables = [size for dimension, size in enumerate(_SIZES) if len(simple_parts(shapes, dimension)[0])], {}
    if "length_m" in sizes:
        lines, feature = clipped_parts(shapes, 1, window)
        pieces, line = cut_lines(lines)
        tables["lines"] = write_pieces(stage, roads, window, pieces, values[feature[line]])
    if "area_m2" in sizes:
        polygons, feature = clipped_parts(shapes, 2, window)
        pieces, polygon = cut_polygons(polygons)
        tables["polygons"] = write_pieces(stage, roads, window, pieces, values[feature[polygon]])
        # A census tract may be far wider than any radius, so each road also takes the polygons that it touches.
        tree, frame = shapely.STRtree(polygons), pd.DataFrame(values, columns=list(columns))
        touched = (_touched(road_lines(shard), window, tree, feature, frame) for shard in stage.city.each_table(roads))
        tables["touched"] = [stage.write_table("touched", table) for table in touched]
    return combine([made, Receipt(tables=tables, facts={"values": list(columns), "sizes": sizes, "window": window})])


@task("write_layer")
def write_layer(stage: StageStore, shard: int, *, kind: str, roads: Shards, read: Receipt) -> Receipt:
    city, columns, window = stage.city, read.facts["values"], read.facts["window"]
    places, road, area = RoadPlaces(road_lines(city.read_table(roads[shard], ["geometry"]))), {}, dict[str, Array]()
    names = [*_SIZES, *(f"{part} {name}" for part in ("total", "known") for name in columns)]
    sums = WeightedPoints.of(names, [read]).sums(city, places, RADII_M)
    if "lines" in read.tables:
        pieces, values = read_pieces(city, read.tables["lines"][shard])
        sums += sizes_near(places, window, pieces, 1, _amounts(values, 1))
    if "polygons" in read.tables:
        pieces, values = read_pieces(city, read.tables["polygons"][shard])
        if columns:
            sums += sizes_near(places, window, pieces, 2, _amounts(values, 2))
        # Overlapping polygons all enter the means, but the area counts their ground once.
        ground, _ = cut_polygons(np.array([shapely.disjoint_subset_union_all(pieces)]))
        sums[..., [names.index("area_m2")]] = sizes_near(places, window, ground, 2, np.ones((len(ground), 1)))
        touched = city.read_table(read.tables["touched"][shard])
        road = {name: touched[name].to_numpy() for name in touched.column_names}
    for radius, amounts in zip(RADII_M, sums, strict=True):
        near = dict(zip(names, amounts.T, strict=True))
        area |= {f"{size}_{radius}m": near[size] for size in read.facts["sizes"]}
        for name in columns:
            known = near[f"known {name}"]
            area[f"{name}_mean_{radius}m"] = near[f"total {name}"] / np.where(known > 0, known, np.nan)
    return write_columns(stage, kind, road=road, area=area)


def compute(layer: Layer, run: Run) -> Computed:
    if rasters.is_raster(layer.file, layer.layer):
        return rasters.compute(layer, run)
    executor, roads, source_id = run.executor, run.result(ROADS).roads, run.source_ids[f"layer {layer.name}"]
    read = executor.one(f"reading {layer.name}", read_shapes, layer, source_id=source_id, roads=roads)
    log.info(f"{layer.name}: taking {', '.join([*read.facts['sizes'], *read.facts['values']])}")
    shared: dict[str, Any] = {"kind": layer.name, "roads": roads, "read": read}
    return Computed.of(layer.name, executor.map(f"measuring {layer.name}", write_layer, range(len(roads)), **shared))
