"""Reads any supported map file into a table of directed roads with stable ids."""

from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import shapely

from garner_ray.arrays import rank_within
from garner_ray.readers.formats import is_osm, sniff
from garner_ray.stages.roads import RoadSettings
from garner_ray.stages.roads.lines import DirectedLines, bounds_to_read, end_points, outside_error, position_keys
from garner_ray.stages.roads.osm import read_osm
from garner_ray.stages.roads.ways import join_ways
from garner_ray.store import datasets


def _read_lines(path: Path, label: str, settings: RoadSettings, area: shapely.Geometry | None) -> DirectedLines:
    file_format = sniff(path, label) if path.is_file() else "folder"
    network = settings.network
    if is_osm(file_format):
        settings.refuse_gis_settings(label, is_osm=True)
        settings.refuse_unless_default(("layer", "repair"), f"{label} is an OSM file")
        bounds = None if area is None else bounds_to_read(area)
        ways = read_osm(path, file_format, label=label, network=network, bounds=bounds, keys=settings.columns)
        return join_ways(ways, label=label, network=network, area=area)
    if file_format in ("graphml", "parquet"):
        settings.refuse_unless_default(("layer", "encoding"), f"{label} holds one layer, and names its own encoding")
    # GeoPandas and GDAL take a second to import, which an OSM file need not wait for.
    from garner_ray.stages.roads.layer import read_graphml, read_road_layer

    if file_format == "graphml":
        return read_graphml(path, label, settings)
    return read_road_layer(path, label, settings, area)


def _road_ids(start: pa.Array, end: pa.Array, geometry: pa.Array) -> pa.Array:
    """Return the ids `<u>_<v>_<k>`, where k orders parallel roads by geometry, so that file order does not matter."""
    stem = pc.binary_join_element_wise(start.cast(pa.string()), end.cast(pa.string()), "_")
    by = [("stem", "ascending"), ("geometry", "ascending")]
    order = pc.sort_indices(pa.table({"stem": stem, "geometry": geometry}), by).to_numpy()
    parallel = np.empty(len(order), dtype=np.int64)
    parallel[order] = rank_within(stem.dictionary_encode().indices.to_numpy()[order])
    return pc.binary_join_element_wise(stem, pa.array(parallel).cast(pa.string()), "_")


class RoadTable(NamedTuple):
    """The roads of a map, with what the log and the summary say of how it was read."""

    roads: pa.Table
    """The directed roads, with their tags still as text."""
    counts: dict[str, int]
    """How many features were cut, repaired or left out, by reason."""
    notes: list[str]


def read_roads(settings: RoadSettings, area: shapely.Geometry | None = None) -> RoadTable:
    """Read the map `settings.source` into directed roads. With `area`, keep the whole of each road that touches it."""
    assert settings.source is not None
    with datasets.local_copy(settings.source) as path:
        roads = _read_lines(path, settings.source, settings, area)
    if roads.u is None or roads.v is None:
        keys = np.column_stack([position_keys(points) for points in end_points(roads.lines)])
        if roads.end_levels is not None:  # Ends above or below the ground get keys of their own, which are negative.
            keys = np.where(roads.end_levels == 0, keys, -keys - roads.end_levels)
        start, end = map(pa.array, keys.T.copy())
        u = v = pa.nulls(len(start), pa.int64())
    else:
        start = u = pa.array(roads.u)
        end = v = pa.array(roads.v)
    geometry = pa.array(shapely.to_wkb(roads.lines), pa.binary())
    ids = _road_ids(start, end, geometry) if roads.ids is None else roads.ids
    columns = {"road_id": ids, "u": u, "v": v, "start": start, "end": end}
    columns |= dict(zip(roads.columns.column_names, roads.columns.columns, strict=True))
    table = pa.table(columns | {"geometry": geometry})
    if area is not None:
        shapely.prepare(area)
        table = table.filter(shapely.intersects(area, roads.lines))
        if not len(table):
            raise outside_error(settings.source, area)
    return RoadTable(table, roads.counts, roads.notes)
