"""Parses search queries: roads by id or along a route, and batches of queries from a folder or a table."""

import logging
import os
from collections.abc import Collection
from typing import Any

import geopandas as gpd
import numpy as np
import pandas as pd
import pyarrow as pa
import shapely

from garner_ray.analysis.embedded import EmbeddedCity
from garner_ray.arrays import Array
from garner_ray.errors import GarnerError
from garner_ray.geo.line_matching import lines_on_plane, metres_travelled
from garner_ray.readers import columns
from garner_ray.readers.tables import read_columns, read_ids, read_shapes
from garner_ray.readers.text_tables import cell_text
from garner_ray.stages.images import list_photos
from garner_ray.store import files

log = logging.getLogger(__name__)

Query = dict[str, Any]
"""One keyword argument of `City.search`: a `road`, a `photo` or a `text`."""

_KINDS = {"photo": columns.PHOTO_PATH, "road": ("roadid",), "text": ("text",)}
_NAME = ("query", "route", *columns.PHOTO_ID)
_NEEDS = "path, road_id or text"


def rows_of_roads(city: EmbeddedCity, road: object) -> Array:
    """Return the sorted rows of the roads that a `road_id`, a list of them, or a frame with that column names."""
    given: Any = road["road_id"] if isinstance(road, pd.DataFrame) and "road_id" in road else road
    is_listed = isinstance(given, Collection) and not isinstance(given, str | pd.DataFrame)
    ids = list(given) if is_listed else [given]
    if not (ids and all(isinstance(one, str) for one in ids)):
        raise GarnerError(f"road is {road!r:.60}. Give a road_id, a list of them, or a frame with that column.")
    return np.unique(city.rows_of(ids))


def metres_of_route(city: EmbeddedCity, route: object) -> pd.Series:
    """Return the metres that a route travels on each road, indexed by the road's row.

    The route is lines in memory, or a file of lines or of `road_id`s. A road that is named by its id counts whole.
    """
    is_file = isinstance(route, str | os.PathLike)
    ids = read_ids(route, "road_id") if is_file else None
    if ids is not None:
        return city.roads["length_m"].take(rows_of_roads(city, ids))
    if is_file or isinstance(route, gpd.GeoDataFrame | gpd.GeoSeries):
        frame = read_shapes(route, shape="LineString", setting="", label="The route")
        route = shapely.GeometryCollection(list(frame.geometry.dropna()))
    if not isinstance(route, shapely.Geometry):
        raise GarnerError(f"route is {route!r:.60}. Give a line in longitude and latitude, a GeoDataFrame or a file.")
    lines, _ = lines_on_plane(np.array([route]), city.plane)
    travelled = metres_travelled(lines, city.network)
    if travelled.empty:
        raise GarnerError(f"No road of {city.store.name} runs along the route. Check its CRS.")
    return travelled.groupby("row")["metres"].sum()


def rows_among(city: EmbeddedCity, given: object) -> Array:
    """Return the rows of some roads, given by `road_id` in a list, a frame or a file, or as polygons around them."""
    ids = read_ids(given, "road_id")
    if ids is not None:
        return rows_of_roads(city, ids)
    if not isinstance(given, str | os.PathLike | pd.DataFrame | gpd.GeoSeries | shapely.Geometry):
        return rows_of_roads(city, given)
    shapes = np.asarray(read_shapes(given).geometry.values)
    middles = shapely.line_interpolate_point(city.lines, 0.5, normalized=True)
    rows = np.unique(shapely.STRtree(shapes[shapely.area(shapes) > 0]).query(middles, "intersects")[0])
    if not len(rows):
        raise GarnerError(f"No road of {city.store.name} lies in that area. Give polygons, or a column road_id.")
    return rows


def _query_table(given: object) -> tuple[pd.DataFrame, str]:
    """Return the rows of a folder, a table or a frame of queries, and the folder that their paths start from."""
    folder = "."
    if isinstance(given, str | os.PathLike):
        uri = files.absolute(os.fspath(given))
        if files.is_folder(uri):
            paths = sorted(path for path, _ in list_photos(uri))
            return pd.DataFrame({"path": paths, "query": [path.removeprefix(f"{uri}/") for path in paths]}), folder
        folder = files.parent(uri)
    table = read_columns(given, [name for names in _KINDS.values() for name in names], _NEEDS)
    if table is None:
        raise GarnerError(f"queries is {given!r:.60}. Give a folder of photos, or a table with {_NEEDS}.")
    return table.astype(object), folder


def _photo_path(written: str, folder: str) -> str:
    return files.absolute(written.replace("\\", "/"), folder)


def read_located_photos(given: object) -> pd.DataFrame:
    """Return the `path`, `lon` and `lat` of each photo in a table or a frame."""
    table, folder = _query_table(given)
    path, lon, lat = (columns.find(table.columns, names) for names in (columns.PHOTO_PATH, columns.LON, columns.LAT))
    if not (path and lon and lat):
        raise GarnerError(f"--calibrate takes a table with path, lon and lat, and this has {', '.join(table.columns)}.")
    text = table[[path, lon, lat]].dropna(subset=path).map(cell_text, na_action="ignore")
    photos = pd.DataFrame({"path": [_photo_path(written, folder) for written in text[path]]})
    for name, column in (("lon", lon), ("lat", lat)):
        photos[name] = columns.degrees(pa.chunked_array([pa.array(text[column], pa.string(), from_pandas=True)]))
    lacking = photos.isna().any(axis=1).sum()
    if lacking:
        log.warning(f"{lacking:,} photos have no position, and are left out of the calibration")
    return photos.dropna()


def read_queries(given: object) -> list[tuple[str, Query]]:
    """Return the named queries in a folder, table or frame. Rows of roads that share a name form one query."""
    table, folder = _query_table(given)
    found = {kind: columns.find(table.columns, spellings) for kind, spellings in _KINDS.items()}
    kinds = {kind: column for kind, column in found.items() if column}
    if len(kinds) != 1:
        raise GarnerError(f"The queries need exactly one of the columns {_NEEDS}, and have {', '.join(table.columns)}.")
    ((kind, column),) = kinds.items()
    values = table[column].dropna().map(cell_text).dropna()
    if values.empty:
        raise GarnerError("There is no query: the folder holds no photo, or the table no row.")
    name_column = columns.find(table.columns, _NAME) or column
    names = table[name_column].reindex(values.index).fillna(values).map(cell_text)
    if kind == "road":
        return [(name, {kind: list(ids)}) for name, ids in values.groupby(names, sort=False)]
    if kind == "photo":
        values = values.map(lambda path: _photo_path(path, folder))
    return [(name, {kind: value}) for name, value in zip(names, values, strict=True)]
