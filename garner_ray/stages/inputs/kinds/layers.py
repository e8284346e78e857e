"""The user's layers of shapes, pixels or values by road. Each is a kind of input, under its own name."""

import logging
from itertools import pairwise
from typing import Any

import numpy as np
import pyarrow as pa
import shapely
from scipy import sparse

from garner_ray.arrays import Array
from garner_ray.execution.tasks import task
from garner_ray.geo.clipping import (
    clipped_parts,
    cut_lines,
    cut_polygons,
    simple_parts,
    window_longitudes,
)
from garner_ray.geo.integrals import holds_box, place_batches
from garner_ray.geo.lines import road_lines
from garner_ray.geo.nearby import to_ecef
from garner_ray.graphs.sharded import shard_starts
from garner_ray.stages.declaration import Run
from garner_ray.stages.inputs import Layer
from garner_ray.stages.inputs.computed import Computed, write_columns, write_vectors
from garner_ray.stages.inputs.layers.by_road import read_by_road
from garner_ray.stages.inputs.layers.own_values import model_columns
from garner_ray.stages.inputs.layers.vector_files import features_of
from garner_ray.stages.inputs.pieces import read_pieces, sizes_near, write_pieces
from garner_ray.stages.inputs.points import (
    RADII_M,
    RoadPlaces,
    WeightedPoints,
    bounds_around,
    window_around,
    write_points,
)
from garner_ray.stages.inputs.rasters import sampling as rasters
from garner_ray.stages.roads import ROADS
from garner_ray.store.city import StageStore
from garner_ray.store.manifest import Receipt, Shards, combine

log = logging.getLogger(__name__)

_SIZES = ("count", "length_m", "area_m2")


def _amounts(values: Array, dimension: int) -> Array:
    """Return the amounts to sum for each unit of a shape's size: the size itself, each value, and 1 if it is known."""
    is_known = np.isfinite(values)
    return np.hstack([np.tile(np.eye(3)[dimension], (len(values), 1)), np.where(is_known, values, 0), is_known])


def _means(sums: Array, columns: list[str]) -> dict[str, Array]:
    """Return each column's mean for each road, from its sums of `_amounts`. It is NaN where no value is known."""
    totals, known = np.split(sums[:, len(_SIZES) :].T, 2)
    return dict(zip(columns, totals / np.where(known > 0, known, np.nan), strict=True))


def _touched(lines: Array, tree: shapely.STRtree, features: Array, columns: dict[str, Array]) -> pa.Table:
    """Return each road's means over the features that it touches. `features` has that of each polygon, in order."""
    sums = np.zeros((len(lines), len(_SIZES) + 2 * len(columns)))
    for rows in place_batches(shapely.bounds(lines)[:, :2], 0)[0]:
        box = shapely.box(*shapely.total_bounds(lines[rows]) + np.array([-1e-6, -1e-6, 1e-6, 1e-6]))
        near = np.sort(tree.query(box))
        polygons = tree.geometries[near]
        touches = np.tile(holds_box(polygons, box), (len(rows), 1))
        others = np.flatnonzero(~touches[0])
        shapely.prepare(polygons[others])
        polygon, road = shapely.STRtree(lines[rows]).query(polygons[others], "intersects")
        touches[road, others[polygon]] = True
        distinct, firsts = np.unique(features[near], return_index=True)
        values = np.array([column[distinct] for column in columns.values()]).reshape(len(columns), len(distinct)).T
        sums[rows] = np.logical_or.reduceat(touches, firsts, axis=1) @ _amounts(values, 2)
    return pa.table(_means(sums, list(columns)) | {"touches": sums[:, _SIZES.index("area_m2")] > 0})


@task("read_shapes")
def read_shapes(stage: StageStore, layer: Layer, *, source_id: str, roads: Shards) -> Receipt:
    """Store a layer's points, and for each shard of roads the pieces of its lines and polygons that are near."""
    features = features_of(layer, bounds_around(stage.city, roads))
    shapes = features.shapes
    columns = model_columns(features.columns, layer.file)
    values = np.array([*columns.values()], float).reshape(-1, len(shapes)).T
    window = window_around(stage.city, roads)
    points, feature = clipped_parts(shapes, 0, window)
    amounts = sparse.csr_array(_amounts(values[feature].astype(np.float32), 0))
    made = write_points(stage, [(to_ecef(shapely.get_coordinates(points)), amounts)])
    sizes = [size for dimension, size in enumerate(_SIZES) if len(simple_parts(shapes, dimension)[0])]
    tables = {}
    if "length_m" in sizes:
        lines, feature = clipped_parts(shapes, 1, window)
        pieces, line = cut_lines(lines)
        tables["lines"] = write_pieces(stage, roads, window, pieces, values[feature[line]])
    if "area_m2" in sizes:
        polygons, feature = clipped_parts(shapes, 2, window)
        pieces, polygon = cut_polygons(polygons)
        tables["polygons"] = write_pieces(stage, roads, window, pieces, values[feature[polygon]])
        # A census tract may be far wider than any radius, so each road also takes the polygons that it touches.
        tree = shapely.STRtree(polygons)
        tables["touched"] = []
        for shard in stage.city.each_table(roads):
            lines = shapely.transform(road_lines(shard), lambda lon_lat: window_longitudes(lon_lat, window))
            tables["touched"].append(stage.write_table("touched", _touched(lines, tree, feature, columns)))
    facts = {"values": list(columns), "sizes": sizes, "window": window, "notes": features.notes}
    return combine([made, Receipt(tables=tables, facts=facts)])


@task("write_layer")
def write_layer(stage: StageStore, shard: int, *, kind: str, roads: Shards, read: Receipt) -> Receipt:
    """Store a layer's sizes and mean values around each road of a shard, and those of the polygons it touches."""
    city = stage.city
    columns = read.facts["values"]
    window = read.facts["window"]
    places = RoadPlaces(road_lines(city.read_table(roads[shard], ["geometry"])))
    road = {}
    area = dict[str, Array]()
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
        ground, _ = cut_polygons(np.array([shapely.union_all(pieces)]))
        sums[..., [names.index("area_m2")]] = sizes_near(places, window, ground, 2, np.ones((len(ground), 1)))
        touched = city.read_table(read.tables["touched"][shard])
        road = {name: touched[name].to_numpy() for name in touched.column_names}
    for radius, amounts in zip(RADII_M, sums, strict=True):
        area |= {f"{size}_{radius}m": amounts[:, names.index(size)] for size in read.facts["sizes"]}
        area |= {f"{name}_mean_{radius}m": mean for name, mean in _means(amounts, columns).items()}
    return write_columns(stage, kind, road=road, area=area)


@task("write_by_road")
def write_by_road(stage: StageStore, layer: Layer, *, source_id: str, roads: Shards) -> Receipt:
    """Store every shard's values of a layer that names its roads by ids. For a layer of shapes it stores nothing."""
    values = read_by_road(layer, lambda: stage.city.read_tables(roads))
    if values is None:
        return Receipt()
    written = [Receipt(facts={"notes": values.notes})]
    for start, end in pairwise(shard_starts(roads)):
        columns = {name: column[start:end] for name, column in values.columns.items()}
        if columns:
            written.append(write_columns(stage, layer.name, road=columns))
        written.append(
            write_vectors(stage, layer.name, {name: rows[start:end] for name, rows in values.vectors.items()})
        )
    return combine(written)


def compute(layer: Layer, run: Run) -> Computed:
    """Return the columns that one of the user's layers gives, whether it holds shapes, pixels or values by road."""
    if rasters.is_raster(layer.file, layer.layer):
        return rasters.compute(layer, run)
    executor = run.executor
    roads = run.result(ROADS).roads
    source_id = run.source_ids[f"layer {layer.name}"]
    by_road = executor.one(f"reading {layer.name}", write_by_road, layer, source_id=source_id, roads=roads)
    if by_road.tables:
        for note in by_road.facts["notes"]:
            log.info(note)
        return Computed.of(layer.name, [by_road])
    read = executor.one(f"reading {layer.name}", read_shapes, layer, source_id=source_id, roads=roads)
    for note in read.facts["notes"]:  # A worker's own log does not reach the user.
        log.info(note)
    log.info(f"{layer.name}: taking {', '.join([*read.facts['sizes'], *read.facts['values']])}")
    shared: dict[str, Any] = {"kind": layer.name, "roads": roads, "read": read}
    return Computed.of(layer.name, executor.map(f"measuring {layer.name}", write_layer, range(len(roads)), **shared))
