"""Reads GraphML, as OSMnx writes it, into a layer with a row for each edge."""

from pathlib import Path
from xml.etree.ElementTree import ParseError

import geopandas as gpd
import networkx as nx
import numpy as np
import pandas as pd
import shapely
from pyproj.exceptions import CRSError

from garner_ray.errors import GarnerError, first_line
from garner_ray.tables.formats import refuse_huge_document
from garner_ray.tables.layers import in_degrees


def _edges(graph: nx.MultiGraph, label: str) -> gpd.GeoDataFrame:
    frame = pd.DataFrame([facts | {"u": u, "v": v} for u, v, facts in graph.edges(data=True)])
    points = {node: (facts.get("x", np.nan), facts.get("y", np.nan)) for node, facts in graph.nodes(data=True)}
    if not graph.is_directed() and {"from", "to"} <= set(frame):
        frame["u"], frame["v"] = frame["from"].astype(str), frame["to"].astype(str)
    ends = np.array([(points[u], points[v]) for u, v in zip(frame["u"], frame["v"], strict=True)], dtype=float)
    # OSMnx writes no geometry for a straight edge.
    lines = shapely.from_wkt([text if isinstance(text, str) else None for text in frame.get("geometry", ends)])
    straight = shapely.is_missing(lines)
    if lost := np.isnan(ends[straight]).any(axis=(1, 2)).sum():
        raise GarnerError(
            f"{label} has no coordinates for {lost:,} of its {len(frame):,} edges: their nodes lack x and y. "
            "Save the graph again with its nodes' attributes, as osmnx.save_graphml does."
        )
    lines[straight] = shapely.linestrings(ends[straight])
    # An undirected edge's line may run either way.
    to_u, to_v = np.linalg.norm(ends - shapely.get_coordinates(shapely.get_point(lines, 0))[:, None], axis=2).T
    lines = np.where(to_v < to_u, shapely.reverse(lines), lines)
    attributes = frame.drop(columns=["geometry", "from", "to"], errors="ignore")
    return gpd.GeoDataFrame(attributes, geometry=lines, crs=graph.graph.get("crs"))


def read_graphml(path: Path, label: str) -> tuple[gpd.GeoDataFrame, bool]:
    """The edges in WGS 84, and whether they are directed."""
    refuse_huge_document(path, label, "a GeoPackage")
    try:
        with path.open("rb") as file:
            graph = nx.read_graphml(file, force_multigraph=True)
        if not graph.number_of_edges():
            raise GarnerError(f"{label} holds no roads: its graph has no edges.")
        return in_degrees(_edges(graph, label), label), graph.is_directed()
    except RecursionError:
        raise GarnerError(f"{label} is nested too deeply. Save it as one flat graph.") from None
    except (ParseError, nx.NetworkXError, shapely.errors.ShapelyError, CRSError, ValueError, KeyError) as error:
        raise GarnerError(f"{label} is not whole GraphML ({first_line(error)}). Save it again.") from None
