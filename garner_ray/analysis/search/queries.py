"""Parses search queries: roads by id or along a route, and batches of queries from a folder or a table."""

import logging
import os
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import geopandas as gpd
import numpy as np
import pandas as pd
import pyarrow as pa
import shapely

from garner_ray.analysis.embedded import EmbeddedCity
from garner_ray.arrays import Array
from garner_ray.errors import GarnerError
from garner_ray.geo.along import REACH_M, roads_along
from garner_ray.readers import columns
from garner_ray.readers.layers import in_degrees, read_layer
from garner_ray.readers.rows import Reading
from garner_ray.readers.shapes import as_shapes, read_shapes
from garner_ray.readers.tables import cell_text, is_layer, read_chunks
from garner_ray.stages.images import list_photos
from garner_ray.store import files

log = logging.getLogger(__name__)

Query = dict[str, Any]
"""One keyword argument of `City.search`: a `road`, a `photo` or a `text`."""

_KINDS = {"photo": columns.PHOTO_PATH, "road": ("roadid",), "text": ("text",)}
_NAME = ("query", "route", *columns.PHOTO_ID)
_NEEDS = "path, road_id or text"


def rows_of_roads(city: EmbeddedCity, road: object) -> Array:
    given: Any = road["road_id"] if isinstance(road, pd.DataFrame) and "road_id" in road else road
    is_listed = isinstance(given, Collection) and not isinstance(given, str | pd.DataFrame)
    ids = list(given) if is_listed else [given]
    if not (ids and all(isinstance(one, str) for one in ids)):
        raise GarnerError(f"road is {road!r:.60}. Give a road_id, a list of them, or a frame with that column.")
    return np.unique(city.rows_of(ids))


def _table(uri: str, spellings: Collection[str], needs: str) -> pd.DataFrame:
    if not files.info(uri):
        raise GarnerError(f"{uri} does not exist. Check the path.")
    reading = Reading(uri, lambda names: bool(columns.find(names, spellings)), needs)
    return pa.concat_tables(read_chunks(uri, reading)).to_pandas()


@contextmanager
def _road_file(given: str | os.PathLike[str]) -> Iterator[tuple[Path, str, pd.DataFrame | None]]:
    """Yield a local copy of a file of roads, its URI, and its table if that has a column of `road_id`s."""
    uri = files.absolute(os.fspath(given))
    if not files.exists(uri):
        raise GarnerError(f"{uri} does not exist. Check the path.")
    with files.local_copy(uri) as path:
        table = None if is_layer(path, uri) else _table(uri, ["roadid", *columns.GEOMETRY], "road_id or geometry")
        yield path, uri, table if table is not None and "roadid" in table else None


def rows_of_route(city: EmbeddedCity, route: object) -> Array:
    """Return the rows of the roads along a route, given as lines or as a file of lines or of `road_id`s."""
    if isinstance(route, str | os.PathLike):
        with _road_file(route) as (path, uri, table):
            if table is not None:
                return rows_of_roads(city, table["roadid"].dropna())
            route = read_layer(path, label=uri, shape="LineString")
    if isinstance(route, gpd.GeoDataFrame | gpd.GeoSeries):
        frame = route.to_frame("geometry") if isinstance(route, gpd.GeoSeries) else route
        route = shapely.GeometryCollection(list(in_degrees(frame, "The route").geometry.explode().dropna()))
    if not isinstance(route, shapely.Geometry):
        raise GarnerError(f"route is {route!r:.60}. Give a line in longitude and latitude, a GeoDataFrame or a file.")
    rows = np.unique(roads_along(city.lines, np.array([route]))["row"])
    if not len(rows):
        raise GarnerError(f"No road of {city.store.name} runs within {REACH_M} m along the route. Check its CRS.")
    return rows


def rows_among(city: EmbeddedCity, given: object) -> Array:
    """Return the rows of some roads, given by `road_id` in a list, a frame or a file, or as polygons around them."""
    if isinstance(given, str | os.PathLike):
        with _road_file(given) as (path, uri, table):
            given = read_shapes(path, uri) if table is None else table
    if isinstance(given, pd.DataFrame) and "roadid" in (
        plain := pd.DataFrame(given).rename(columns=columns.plain_name)
    ):
        return rows_of_roads(city, plain["roadid"].dropna())
    if not isinstance(given, pd.DataFrame | gpd.GeoSeries | shapely.Geometry):
        return rows_of_roads(city, given)
    shapes = np.asarray(as_shapes(given).geometry.values)
    middles = shapely.line_interpolate_point(city.lines, 0.5, normalized=True)
    rows = np.unique(shapely.STRtree(shapes[shapely.area(shapes) > 0]).query(middles, "intersects")[0])
    if not len(rows):
        raise GarnerError(f"No road of {city.store.name} lies in that area. Give polygons, or a column road_id.")
    return rows


def _query_table(given: object) -> tuple[pd.DataFrame, str]:
    """Return the rows of a folder, a table or a frame of queries, and the folder that their paths start from."""
    if isinstance(given, pd.DataFrame):
        return pd.DataFrame(given).rename(columns=columns.plain_name).astype(object), "."
    if not isinstance(given, str | os.PathLike):
        raise GarnerError(f"queries is {given!r:.60}. Give a folder of photos, or a table with {_NEEDS}.")
    uri = files.absolute(os.fspath(given))
    if files.is_folder(uri):
        paths = sorted(path for path, _ in list_photos(uri))
        return pd.DataFrame({"path": paths, "query": [path.removeprefix(f"{uri}/") for path in paths]}), "."
    return _table(uri, [name for names in _KINDS.values() for name in names], _NEEDS), files.parent(uri)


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
    kinds = {kind: name for kind, names in _KINDS.items() if (name := columns.find(table.columns, names))}
    if len(kinds) != 1:
        raise GarnerError(f"The queries need exactly one of the columns {_NEEDS}, and have {', '.join(table.columns)}.")
    ((kind, column),) = kinds.items()
    values = table[column].dropna().map(cell_text).dropna()
    if values.empty:
        raise GarnerError("There is no query: the folder holds no photo, or the table no row.")
    names = table[columns.find(table.columns, _NAME) or column].reindex(values.index).fillna(values).map(cell_text)
    if kind == "road":
        return [(name, {kind: list(ids)}) for name, ids in values.groupby(names, sort=False)]
    values = values.map(lambda path: _photo_path(path, folder)) if kind == "photo" else values
    return [(name, {kind: value}) for name, value in zip(names, values, strict=True)]
