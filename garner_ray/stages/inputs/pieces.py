"""Stores pieces of lines or polygons with the shards of roads that they are near, and measures them for each road."""

import numpy as np
import pyarrow as pa
import shapely

from garner_ray.arrays import Array
from garner_ray.geo.clipping import Window, window_longitudes
from garner_ray.geo.integrals import Shapes, place_batches
from garner_ray.geo.lines import road_lines
from garner_ray.geo.nearby import to_lon_lat
from garner_ray.stages.inputs.points import RADII_M, RoadPlaces
from garner_ray.store.city import CityStore, StageStore
from garner_ray.store.manifest import Shards, StoredFile


def write_pieces(stage: StageStore, roads: Shards, window: Window, pieces: Array, values: Array) -> Shards:
    """Store a file for each shard of roads, with the pieces near it and their rows of `values`, in the same order."""
    tree = shapely.STRtree(pieces)
    files = []
    for shard in stage.city.each_table(roads):
        places = window_longitudes(to_lon_lat(RoadPlaces(road_lines(shard)).all()), window)
        is_near = np.zeros(len(pieces), dtype=bool)
        for box in place_batches(places, max(RADII_M))[1]:
            is_near[tree.query(box)] = True
        columns = {str(number): column for number, column in enumerate(values[is_near].T)}
        geometry = pa.array(shapely.to_wkb(pieces[is_near]), pa.large_binary())
        files.append(stage.write_table("pieces", pa.table({"geometry": geometry} | columns)))
    return files


def read_pieces(city: CityStore, file: StoredFile) -> tuple[Array, Array]:
    """Return the pieces in a file that `write_pieces` stored, and their `[pieces, columns]` values."""
    table = city.read_table(file)
    values = np.array([column.to_numpy() for column in table.columns[1:]]).reshape(table.num_columns - 1, len(table))
    return shapely.from_wkb(table["geometry"].to_numpy()), values.T


def sizes_near(roads: RoadPlaces, window: Window, pieces: Array, dimension: int, amounts: Array) -> Array:
    """Return `[radii, roads, columns]` sums of the pieces' amounts, each times its distance-weighted length or area."""
    shapes = Shapes(pieces, dimension)

    def sums(places: Array, radius_m: float) -> Array:
        return shapes.sums_near(window_longitudes(to_lon_lat(places), window), amounts, radius_m)

    return roads.measure(sums, RADII_M)
