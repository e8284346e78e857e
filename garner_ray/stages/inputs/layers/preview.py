"""Summarises how a layer would be read, for `garner inspect`."""

from collections import Counter
from typing import Any

import numpy as np
import pyarrow as pa
import shapely

from garner_ray.arrays import Array
from garner_ray.errors import GarnerError
from garner_ray.geo.lines import local_plane, road_lines
from garner_ray.printing import Summary, markdown_table
from garner_ray.readers.formats import Bounds
from garner_ray.readers.unknown import describe_unknown
from garner_ray.stages.inputs import Layer
from garner_ray.stages.inputs.layers.by_road import read_by_road
from garner_ray.stages.inputs.layers.own_values import OwnColumn, model_columns
from garner_ray.stages.inputs.layers.vector_files import features_of
from garner_ray.stages.inputs.points import RADII_M, bounds_around
from garner_ray.stages.inputs.rasters import sampling as rasters
from garner_ray.stages.roads import ROADS
from garner_ray.store.city import CityStore


def _describe(column: OwnColumn) -> tuple[dict[str, Any], list[str]]:
    """Return a column's facts, and its row of the printed table."""
    values = next(iter(column.values.values()), np.array([]))
    known = values[~np.isnan(values)]
    facts: dict[str, Any] = {"kind": column.kind, "known": len(known), "unknown": dict(column.unknown)}
    shown = column.remark
    if column.kind == "numbers" and len(known):
        facts["range"] = [known.min().item(), known.max().item()]
        shown = f"{known.min():.7g} to {known.max():.7g}"
    elif column.kind == "classes":
        facts["classes"] = [name.removeprefix(f"{column.name}=") for name in column.values]
        shown = ", ".join(facts["classes"])[:60]
    row = [
        column.name,
        column.kind,
        shown,
        f"{len(known):,}" if column.values else "",
        describe_unknown(column.unknown),
    ]
    return facts | {"remark": column.remark}, row


def _roads_within(shapes: Array, lines: Array, bounds: Bounds | None) -> dict[int, int]:
    """Return, for each radius in metres, the number of roads that have a feature within it. 0 counts touching."""
    shapes = shapely.make_valid(shapes)
    if bounds:
        shapes = shapely.intersection(shapes, shapely.box(*bounds))
    # A long edge, which is straight in degrees, bends in the plane.
    shapes = shapely.segmentize(shapes, 0.01)
    plane = local_plane(lines)
    shapes, lines = (shapely.transform(some, plane, interleaved=False) for some in (shapes, lines))
    _, distances_m = shapely.STRtree(shapes).query_nearest(lines, max(RADII_M), return_distance=True, all_matches=False)
    return {radius: int((distances_m <= radius).sum()) for radius in (0, *RADII_M)}


def preview_layer(layer: Layer, city: CityStore | None) -> Summary:
    """Summarise a layer's shapes and columns and, given a city, how many of its roads lie near them."""
    lines = None
    bounds = None
    if city:
        shards = ROADS.required(city).roads
        lines = road_lines(city.read_tables(shards, ["geometry"]))
        bounds = bounds_around(city, shards)
    if rasters.is_raster(layer.file, layer.layer):
        return rasters.describe_raster(layer, lines)

    def read_roads() -> pa.Table:
        if city is None:
            raise GarnerError(f"{layer.file} names roads by their ids. Add --city to see how it is read.")
        return city.read_tables(ROADS.required(city).roads)

    by_road = read_by_road(layer, read_roads)
    if by_road:
        widths = {name: rows.shape[1] for name, rows in by_road.vectors.items()}
        data = {"columns": list(by_road.columns), "vectors": widths, "notes": by_road.notes}
        return Summary(data, "\n".join(by_road.notes))
    features = features_of(layer, bounds)
    model_columns(features.columns, layer.file)  # It raises an error if they are too many.
    shapes = Counter(np.array(["points", "lines", "polygons"])[shapely.get_dimensions(features.shapes)].tolist())
    described = {column.name: _describe(column) for column in features.columns}
    data = {"shapes": dict(shapes), "columns": {name: facts for name, (facts, _) in described.items()}}
    text = [", ".join(f"{count:,} {name}" for name, count in shapes.items()) + (" near the roads" if bounds else "")]
    if described:
        header = ["Column", "Read as", "Values", "Known", "Taken for unknown"]
        text.append(markdown_table([header, *(row for _, row in described.values())]))
    text += features.notes
    if lines is None:
        return Summary(data | {"notes": features.notes}, "\n".join([*text, "Add --city to see which roads it covers"]))
    within = _roads_within(features.shapes, lines, bounds)
    near = ", ".join(f"{within[radius]:,} within {radius} m" for radius in RADII_M)
    text.append(f"Of {len(lines):,} roads, {within[0]:,} touch a feature. Roads with one nearby: {near}")
    coverage = {"roads": len(lines), "roads_within_m": {str(radius): count for radius, count in within.items()}}
    return Summary(data | coverage | {"notes": features.notes}, "\n".join(text))
