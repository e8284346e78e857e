"""Runs the pipeline on what a notebook holds in memory, by keeping that in the city's folder as a file."""

import io
import os
from collections.abc import Mapping

import geopandas as gpd
import networkx as nx
import pandas as pd
import pyarrow as pa

from garner_ray.errors import GarnerError
from garner_ray.pipeline.moves import GIVEN
from garner_ray.settings import Choices
from garner_ray.stages.declaration import AnyStage
from garner_ray.store import files
from garner_ray.store.city import CityStore
from garner_ray.store.manifest import Manifest, checksum
from garner_ray.tables import columns


def _storable(column: pd.Series) -> pd.Series:
    """OSMnx mixes values and lists of them in one column, which only text can hold."""
    try:
        pa.array(column, from_pandas=True)
    except (pa.ArrowException, OverflowError):
        return column.map(str, na_action="ignore")
    return column


def _parquet(frame: pd.DataFrame) -> bytes:
    levels = [name for name in frame.index.names if name is not None and name not in frame]
    frame = (frame.reset_index(levels) if levels else frame).reset_index(drop=True).rename(columns=str)
    if frame.columns.has_duplicates:
        raise GarnerError(f"The frame has two columns named {frame.columns[frame.columns.duplicated()][0]!r}.")
    file = io.BytesIO()
    frame.assign(**{name: _storable(frame[name]) for name in frame if frame[name].dtype == object}).to_parquet(file)
    return file.getvalue()


def _graphml(graph: nx.Graph) -> bytes:
    """As OSMnx saves one: every value is text."""
    plain, file = nx.MultiDiGraph() if graph.is_directed() else nx.MultiGraph(), io.BytesIO()
    plain.graph |= {"crs": str(graph.graph["crs"])} if graph.graph.get("crs") else {}
    plain.add_nodes_from((node, {k: str(facts[k]) for k in "xy" if k in facts}) for node, facts in graph.nodes.items())
    for u, v, facts in graph.edges(data=True):
        plain.add_edges_from([(u, v, {k: x if type(x) in (int, float, bool) else str(x) for k, x in facts.items()})])
    nx.write_graphml(plain, file)
    return file.getvalue()


def _with_whole_paths(photos: pd.DataFrame) -> pd.DataFrame:
    """In a file, they would start from its folder."""
    names = {columns.plain_name(name): name for name in photos}
    if found := columns.find(names, columns.PHOTO_PATH):
        photos = photos.copy()
        photos[names[found]] = photos[names[found]].map(lambda path: files.absolute(str(path)), na_action="ignore")
    if "embedding" in names and isinstance(photos, gpd.GeoDataFrame):
        points = photos.geometry.to_crs(4326) if photos.crs else photos.geometry
        photos = pd.DataFrame(photos).drop(columns=photos.geometry.name).assign(lon=points.x, lat=points.y)
    return photos


def as_file(city: CityStore, name: str, given: object) -> str:
    """The file is named by its content, so the same frame again is no change."""
    if isinstance(given, str | os.PathLike):
        return os.fspath(given)
    if name == "roads" and isinstance(given, gpd.GeoSeries):
        given = gpd.GeoDataFrame(geometry=given)
    elif name in ("function", "speeds") and isinstance(given, Mapping | pd.Series):
        given = pd.Series(given).rename(name.removesuffix("s")).rename_axis("road_id").reset_index()
    if name == "roads" and isinstance(given, nx.Graph):
        data, ending = _graphml(given), "graphml"
    elif isinstance(given, gpd.GeoDataFrame if name == "roads" else pd.DataFrame):
        data, ending = _parquet(_with_whole_paths(given) if name in ("images", "queries") else given), "parquet"
    else:
        kinds = "a GeoDataFrame, an OSMnx graph" if name == "roads" else "a frame"
        raise GarnerError(f"{name} is a {type(given).__name__}. It must be {kinds} or a path.")
    if not files.info(uri := city.uri(f"{GIVEN}/{name}-{checksum(data)}.{ending}")):
        files.write(uri, data)
    return uri


def run_up_to(city: CityStore, last: AnyStage, choices: Choices) -> Manifest:
    from garner_ray.pipeline.running import Pipeline

    with Pipeline() as pipeline:
        return pipeline.run(city, last, choices)[last].manifest
