"""Saves a notebook's in-memory frames and graphs as files in the city's folder, so the pipeline can read them."""

import io
import os
from collections.abc import Mapping

import geopandas as gpd
import networkx as nx
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from garner_ray.errors import GarnerError
from garner_ray.pipeline.moves import GIVEN_FOLDER
from garner_ray.readers import columns
from garner_ray.store import files
from garner_ray.store.city import CityStore
from garner_ray.store.manifest import checksum


def storable(column: pd.Series) -> pd.Series:
    """Return the column, converted to text if Parquet cannot hold its values or would read them back changed.

    OSMnx mixes values and lists of them in one column, and `pd.qcut` gives categories of intervals.
    """
    if column.dtype.name == "geometry":
        return column
    try:
        kind = pa.array(column, from_pandas=True).type
        kind = kind.value_type if pa.types.is_dictionary(kind) else kind
        if not isinstance(kind, pa.BaseExtensionType):
            pq.write_table(pa.schema({"column": kind}).empty_table(), pa.BufferOutputStream())
            return column
    except (pa.ArrowException, OverflowError, TypeError, ValueError):
        pass
    if isinstance(column.dtype, pd.SparseDtype):
        return storable(column.sparse.to_dense())
    return column.astype(object).map(str, na_action="ignore")


def _parquet(frame: pd.DataFrame, name: str) -> bytes:
    if not len(frame):
        raise GarnerError(f"The frame of {name} is empty: it has no rows. Check the filter or the query that made it.")
    if isinstance(frame, gpd.GeoDataFrame) and frame.active_geometry_name not in frame:
        raise GarnerError(f"The GeoDataFrame of {name} has no active geometry. Choose its column with set_geometry.")
    levels = [level for level in frame.index.names if level is not None and level not in frame]
    if levels:
        frame = frame.reset_index(levels)
    frame = frame.reset_index(drop=True)
    frame.columns = pd.Index([str(column) for column in frame.columns])
    if frame.columns.has_duplicates:
        raise GarnerError(f"The frame has two columns named {frame.columns[frame.columns.duplicated()][0]!r}.")
    for column in frame.columns:
        frame[column] = storable(frame[column])
    frame.attrs = {}  # pandas writes these as JSON, and fails on values that JSON cannot hold.
    file = io.BytesIO()
    frame.to_parquet(file)
    return file.getvalue()


def _graphml(graph: nx.Graph) -> bytes:
    """Serialise a graph as GraphML, with node positions and all but numeric and boolean edge values as text."""
    plain = nx.MultiDiGraph() if graph.is_directed() else nx.MultiGraph()
    if graph.graph.get("crs"):
        plain.graph["crs"] = str(graph.graph["crs"])
    for node, facts in graph.nodes.items():
        plain.add_node(node, **{axis: str(facts[axis]) for axis in ("x", "y") if axis in facts})
    for u, v, facts in graph.edges(data=True):
        values = {name: value if type(value) in (int, float, bool) else str(value) for name, value in facts.items()}
        plain.add_edges_from([(u, v, values)])  # add_edge would take a value named `key` for the edge's own key.
    file = io.BytesIO()
    nx.write_graphml(plain, file)
    return file.getvalue()


def _with_absolute_paths(photos: pd.DataFrame) -> pd.DataFrame:
    """Make photo paths absolute, since a saved table's start from its folder. Points of vectors become lon and lat."""
    names = {columns.plain_name(name): name for name in photos}
    found = columns.find(names, columns.PHOTO_PATH)
    if found:
        photos = photos.copy()
        photos[names[found]] = photos[names[found]].map(lambda path: files.absolute(str(path)), na_action="ignore")
    if "embedding" in names and isinstance(photos, gpd.GeoDataFrame):
        points = photos.geometry.to_crs(4326) if photos.crs else photos.geometry
        photos = pd.DataFrame(photos).drop(columns=photos.geometry.name).assign(lon=points.x, lat=points.y)
    return photos


def as_file(city: CityStore, name: str, given: object) -> str:
    """Return a path for `given`, saving it if it is in memory. The name is a checksum, so a repeat changes nothing."""
    if isinstance(given, str | os.PathLike):
        return os.fspath(given)
    if name == "roads" and isinstance(given, gpd.GeoSeries):
        given = gpd.GeoDataFrame(geometry=given)
    elif name in ("function", "speeds", "labels") and isinstance(given, Mapping | pd.Series):
        given = pd.Series(given).rename(name.removesuffix("s")).rename_axis("road_id").reset_index()
    if name == "roads" and isinstance(given, nx.Graph):
        data = _graphml(given)
        ending = "graphml"
    elif isinstance(given, gpd.GeoDataFrame if name == "roads" else pd.DataFrame):
        frame = _with_absolute_paths(given) if name in ("images", "queries") else given
        data = _parquet(frame, name)
        ending = "parquet"
    else:
        kinds = "a GeoDataFrame, an OSMnx graph" if name == "roads" else "a frame"
        raise GarnerError(f"{name} is a {type(given).__name__}. It must be {kinds} or a path.")
    uri = city.uri(f"{GIVEN_FOLDER}/{name}-{checksum(data)}.{ending}")
    if not files.info(uri):
        files.write(uri, data)
    return uri
