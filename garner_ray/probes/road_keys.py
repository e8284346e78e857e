"""Joins the rows of a label table to roads: by road id, junction ids, OSM way id or position, in that order."""

from collections import defaultdict
from collections.abc import Collection
from contextlib import suppress
from itertools import pairwise

import networkx as nx
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import shapely

from garner_ray.geo.lines import local_plane, road_lines
from garner_ray.tables import columns
from garner_ray.tables.read import refuse_rounded_ids

_WAY = ("osmwayid", "wayid", "osmid", "osmwayids")
_ENDS = (
    ("u", "v"), ("osmstartnodeid", "osmendnodeid"), ("fromnodeid", "tonodeid"), ("fromnode", "tonode"),
    ("startnodeid", "endnodeid"), ("startnode", "endnode"), ("source", "target"),
)  # fmt: skip
KEYS = {"roadid", "key", *_WAY, *(name for pair in _ENDS[:-1] for name in pair), *columns.LON, *columns.LAT}
NEEDS = "road_id; or u and v; or osm_way_id; or lon and lat"
_POINT_REACH_M = 30


def has_ids(names: Collection[str]) -> bool:
    return "roadid" in names or any(set(pair) <= set(names) for pair in _ENDS[:2]) or bool(columns.find(names, _WAY))


def keys_of(names: Collection[str]) -> list[tuple[str, ...]]:
    """Return the join keys that these column names provide, the most specific first."""
    way, lon, lat = (columns.find(names, spellings) or "" for spellings in (_WAY, columns.LON, columns.LAT))
    return [key for key in (("roadid",), *_ENDS, (way,), (lon, lat)) if set(key) <= set(names)]


def _table_keys(table: pa.Table, label: str, **names: str) -> pd.DataFrame:
    for name in names.values():
        refuse_rounded_ids(table[name], label)
    ids = pa.table({keys: columns.whole_numbers(table[name]) for keys, name in names.items()})
    frame = ids.to_pandas().dropna().rename_axis("entry").reset_index()
    if "way" in names:  # OSMnx writes `[1, 2]` for merged ways.
        frame = frame.assign(way=frame["way"].str.strip("[](){} '").str.split(r"[,;|\s']+", regex=True)).explode("way")
    return frame


def _road_keys(roads: pa.Table, *names: str) -> pd.DataFrame:
    keys = pa.table({name: roads[name].cast(pa.string()) for name in names} | {"row": np.arange(len(roads))})
    return keys.to_pandas()


def _road_ways(roads: pa.Table) -> pd.DataFrame:
    ways = roads["osm_way_ids"].combine_chunks()
    return pa.table({"way": pc.list_flatten(ways).cast(pa.string()), "row": pc.list_parent_indices(ways)}).to_pandas()


def _follow_to_junction(stretches: nx.DiGraph, before: str, node: str, junctions: Collection[str]) -> str:
    """Follow the table's own rows from a node in the middle of a road, and return the junction that they reach."""
    for _ in range(len(stretches)):
        onward = [other for other in stretches[node] if other != before]
        if node in junctions or len(onward) != 1:
            break
        before, node = node, onward[0]
    return node


def _along_ways(entries: pd.DataFrame, keys: pd.DataFrame) -> pd.DataFrame:
    """Join rows that name two nodes of a way, which may lie several roads apart or both within one road."""
    roads: dict[str, nx.DiGraph] = defaultdict(nx.DiGraph)
    stretches: dict[str, nx.DiGraph] = defaultdict(nx.DiGraph)
    for way, u, v, row in keys.loc[keys["way"].isin(entries["way"]), ["way", "u", "v", "row"]].to_numpy():
        roads[way].add_edge(u, v, row=row)
    distinct = entries[["way", "u", "v"]].drop_duplicates().to_numpy()
    for way, u, v in distinct:
        stretches[way].add_edge(u, v)
    found = []
    for way, u, v in distinct:
        graph, rows = roads[way], []
        start = _follow_to_junction(stretches[way].reverse(copy=False), v, u, graph)
        end = _follow_to_junction(stretches[way], u, v, graph)
        if start in graph and end in graph:
            with suppress(nx.NetworkXNoPath):
                rows = [graph.edges[step]["row"] for step in pairwise(nx.shortest_path(graph, start, end))]
        else:
            edges = [(b, row) for a, b, row in graph.edges(data="row") if a == start or start not in graph]
            fitting = [row for b, row in edges if b == end or end not in graph]
            rows = fitting if len(fitting) == 1 else []
        found += [(way, u, v, row) for row in rows]
    return entries.merge(pd.DataFrame(found, columns=["way", "u", "v", "row"], dtype=object))


def _by_junctions(table: pa.Table, roads: pa.Table, u: str, v: str, label: str) -> pd.DataFrame:
    ends = _road_keys(roads, "u", "v")
    pairs = _table_keys(table, label, u=u, v=v).merge(ends)
    if (way := columns.find(table.column_names, _WAY)) and (len(pairs) or u.startswith("osm")):
        entries, keys = _table_keys(table, label, u=u, v=v, way=way), _road_ways(roads).merge(ends)
        # The way tells parallel roads apart.
        on_way = entries.merge(keys)
        others = _along_ways(entries[~entries["entry"].isin(pairs["entry"])], keys)
        pairs = pd.concat([on_way, pairs[~pairs["entry"].isin(on_way["entry"])], others])
    return pairs


def _by_position(table: pa.Table, roads: pa.Table, key: tuple[str, ...]) -> pd.DataFrame:
    lon, lat = (columns.degrees(table[name]) for name in key)
    entries = np.flatnonzero((np.abs(lon) <= 180) & (np.abs(lat) <= 90))
    lines = road_lines(roads)
    plane = local_plane(lines)
    # In one orientation, so that both directions of a street are equally near and both get the label.
    tree = shapely.STRtree(shapely.transform(shapely.normalize(lines), plane, interleaved=False))
    points = shapely.points(np.column_stack(plane(lon[entries], lat[entries])))
    entry, row = tree.query_nearest(points, max_distance=_POINT_REACH_M)
    return pd.DataFrame({"entry": entries[entry], "row": row})


def join_to_roads(table: pa.Table, roads: pa.Table, label: str) -> pd.DataFrame:
    """Return the matching pairs of a table row (`entry`) and a road (`row`), by the most specific key that works."""
    for key in keys_of(table.column_names):
        if key == ("roadid",):
            pairs = _table_keys(table, label, road_id="roadid").merge(_road_keys(roads, "road_id"))
        elif key[0] in _WAY:
            pairs = _table_keys(table, label, way=key[0]).merge(_road_ways(roads))
        elif key in _ENDS:
            pairs = _by_junctions(table, roads, key[0], key[1], label)
        else:
            pairs = _by_position(table, roads, key)
        # Under these generic column names, the junction ids may be the table's own, so try the next key.
        if len(pairs) or key not in _ENDS[2:]:
            break
    return pairs[["entry", "row"]].astype(np.int64).drop_duplicates().sort_values("entry", kind="stable")
