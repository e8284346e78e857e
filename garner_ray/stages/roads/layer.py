"""Opens a GraphML file or a GIS layer, and passes its lines to the GIS reader or the Overture reader."""

import ast
import warnings
from functools import partial
from pathlib import Path
from typing import Any
from xml.etree.ElementTree import ParseError

import geopandas as gpd
import networkx as nx
import numpy as np
import pandas as pd
import shapely
from pyproj.exceptions import CRSError
from shapely.errors import ShapelyError

from garner_ray.errors import GarnerError, first_line
from garner_ray.readers.formats import refuse_huge_document
from garner_ray.readers.layers import in_degrees, read_layer, scan_layer
from garner_ray.stages.roads import RoadSettings
from garner_ray.stages.roads.field_mapping import FieldDetector, normalise_name
from garner_ray.stages.roads.gis import read_gis, split_lines
from garner_ray.stages.roads.lines import DirectedLines, bounds_to_read, outside_error
from garner_ray.stages.roads.overture import is_overture, read_overture

_GRAPHML_ERRORS = (ParseError, nx.NetworkXError, ShapelyError, CRSError, SyntaxError, ValueError, KeyError)


def _edges(graph: nx.MultiGraph, label: str) -> gpd.GeoDataFrame:
    """Return a graph's edges as lines from `u` to `v`, with their attributes and the graph's CRS."""
    frame = pd.DataFrame([facts | {"u": u, "v": v} for u, v, facts in graph.edges(data=True)])
    points = {node: (facts.get("x", np.nan), facts.get("y", np.nan)) for node, facts in graph.nodes(data=True)}
    if not graph.is_directed() and {"from", "to"} <= set(frame):
        frame["u"] = frame["from"].astype(str)
        frame["v"] = frame["to"].astype(str)
    ends = np.array([(points[u], points[v]) for u, v in zip(frame["u"], frame["v"], strict=True)], dtype=float)
    # OSMnx writes no geometry for a straight edge.
    lines = shapely.from_wkt([text if isinstance(text, str) else None for text in frame.get("geometry", ends)])
    straight = shapely.is_missing(lines)
    lost = np.isnan(ends[straight]).any(axis=(1, 2)).sum()
    if lost:
        raise GarnerError(
            f"{label} has no coordinates for {lost:,} of its {len(frame):,} edges: their nodes lack x and y. "
            "Save the graph again with its nodes' attributes, as osmnx.save_graphml does."
        )
    lines[straight] = shapely.linestrings(ends[straight])
    # An undirected edge's line may run either way.
    first_points = shapely.get_coordinates(shapely.get_point(lines, 0))
    to_u, to_v = np.linalg.norm(ends - first_points[:, None], axis=2).T
    lines = np.where(to_v < to_u, shapely.reverse(lines), lines)
    attributes = frame.drop(columns=["geometry", "from", "to"], errors="ignore")
    crs = graph.graph.get("crs")
    if str(crs).startswith("{'"):  # Early versions of OSMnx wrote `{'init': 'epsg:4326'}`.
        crs = ast.literal_eval(crs)
    return gpd.GeoDataFrame(attributes, geometry=lines, crs=crs)


def _read_graph(path: Path, label: str) -> tuple[gpd.GeoDataFrame, bool]:
    """Return a GraphML file's edges in WGS 84, and whether they are directed."""
    refuse_huge_document(path, label, "a GeoPackage")
    try:
        with path.open("rb") as file:
            graph = nx.read_graphml(file, force_multigraph=True)
        if not graph.number_of_edges():
            raise GarnerError(f"{label} holds no roads: its graph has no edges.")
        with warnings.catch_warnings(action="ignore", category=FutureWarning):  # pyproj warns of old CRS syntax.
            return in_degrees(_edges(graph, label), label), graph.is_directed()
    except RecursionError:
        raise GarnerError(f"{label} is nested too deeply. Save it as one flat graph.") from None
    except _GRAPHML_ERRORS as error:
        raise GarnerError(f"{label} is not whole GraphML ({first_line(error)}). Save it again.") from None


def _detector(features: gpd.GeoDataFrame, settings: RoadSettings, label: str) -> FieldDetector:
    if settings.network == "bike":
        settings.refuse_unless_default(("network",), f"{label} is not from OSM or Overture, and is taken whole")
    frame, _, rows = split_lines(features)
    detector = FieldDetector(frame, settings, label)
    detector.add(frame, rows)
    return detector


def read_graphml(path: Path, label: str, settings: RoadSettings) -> DirectedLines:
    """Read the edges of a GraphML file, such as one that OSMnx saved, as directed roads."""
    frame, is_directed = _read_graph(path, label)
    return read_gis(frame, _detector(frame, settings, label).mapping(), settings, label=label, is_directed=is_directed)


def read_road_layer(path: Path, label: str, settings: RoadSettings, area: shapely.Geometry | None) -> DirectedLines:
    """Read the roads in and around `area` from a GIS layer, which may hold Overture segments."""
    layer_options: dict[str, Any] = {"label": label, "shape": "LineString", "layer": settings.layer}
    layer_options["encoding"] = settings.encoding
    read = partial(read_layer, path, setting="--set roads.layer=NAME", **layer_options)
    frame = read(bounds=None if area is None else bounds_to_read(area))
    if area is not None and frame.empty:
        raise outside_error(label, area)
    if is_overture(frame):
        settings.refuse_gis_settings(label)
        return read_overture(frame, label=label, network=settings.network, area=area)
    if area is not None:
        inside = frame.geometry[frame.intersects(area)]
        if inside.empty:
            raise outside_error(label, area)
        # A road's id depends on the other roads between its two junctions, so read as far as those junctions lie.
        reach = shapely.box(*inside.total_bounds)
        if not shapely.box(*bounds_to_read(area)).covers(reach):
            frame = read(bounds=bounds_to_read(reach))
    detector = _detector(frame, settings, label)
    to_scan = detector.columns_to_scan
    if area is not None and to_scan:
        detector.forget_road_ids()
        for part in scan_layer(path, is_wanted=lambda name: normalise_name(name) in to_scan, **layer_options):
            rest, _, rows = split_lines(part)
            detector.add(rest, rows)
    return read_gis(frame, detector.mapping(), settings, label=label, is_directed=None)
