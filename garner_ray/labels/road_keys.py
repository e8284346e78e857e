"""Joins the rows of a label table to roads: by road id, junction ids, OSM way id or position, in that order."""

import logging
from collections import defaultdict
from collections.abc import Collection
from contextlib import suppress
from itertools import pairwise

import networkx as nx
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from garner_ray.labels.points import in_named_direction, match_points
from garner_ray.readers import columns
from garner_ray.readers.text_tables import refuse_rounded_ids

log = logging.getLogger(__name__)

_WAY = ("osmwayid", "wayid", "osmid", "osmwayids")
_ENDS = (
    ("u", "v"), ("osmstartnodeid", "osmendnodeid"), ("fromnodeid", "tonodeid"), ("fromnode", "tonode"),
    ("startnodeid", "endnodeid"), ("startnode", "endnode"), ("source", "target"),
)  # fmt: skip
ID_COLUMNS = {"roadid", "key", *_WAY, *(name for pair in _ENDS[:-1] for name in pair)}
KEYS = {*ID_COLUMNS, *columns.LON, *columns.LAT}
NEEDS = "road_id; or u and v; or osm_way_id; or lon and lat"


def has_ids(names: Collection[str]) -> bool:
    """Whether these plain column names include a road id, a pair of OSM junction ids or an OSM way id."""
    return "roadid" in names or any(set(pair) <= set(names) for pair in _ENDS[:2]) or bool(columns.find(names, _WAY))


def position_key(names: Collection[str]) -> tuple[str, ...]:
    """Return the columns of longitude and latitude, or nothing if one of them is missing."""
    lon = columns.find(names, columns.LON)
    lat = columns.find(names, columns.LAT)
    return (lon, lat) if lon and lat else ()


def keys_of(names: Collection[str]) -> list[tuple[str, ...]]:
    """Return the join keys that these column names provide, the most specific first."""
    keys = ("roadid",), *_ENDS, (columns.find(names, _WAY) or "",), position_key(names)
    return [key for key in keys if key and set(key) <= set(names)]


def _table_keys(table: pa.Table, label: str, **names: str) -> pd.DataFrame:
    for name in set(names.values()) - {"roadid"}:  # Ours are not numbers, so a rounded one is the publisher's own.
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
        before = node
        node = onward[0]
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
        graph = roads[way]
        rows = []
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
    way = columns.find(table.column_names, _WAY)
    if way and (len(pairs) or u.startswith("osm")):
        entries = _table_keys(table, label, u=u, v=v, way=way)
        keys = _road_ways(roads).merge(ends)
        # The way tells parallel roads apart.
        on_way = entries.merge(keys)
        others = _along_ways(entries[~entries["entry"].isin(pairs["entry"])], keys)
        pairs = pd.concat([on_way, pairs[~pairs["entry"].isin(on_way["entry"])], others])
    return pairs


def _by_ids(table: pa.Table, roads: pa.Table, key: tuple[str, ...], label: str) -> pd.DataFrame:
    if key == ("roadid",):
        return _table_keys(table, label, road_id="roadid").merge(_road_keys(roads, "road_id"))
    if key in _ENDS:
        return _by_junctions(table, roads, key[0], key[1], label)
    pairs = _table_keys(table, label, way=key[0]).merge(_road_ways(roads))
    return in_named_direction(pairs, table, roads, label) if len(pairs) else pairs


def ids_name_roads(table: pa.Table, roads: pa.Table, label: str) -> bool:
    """Whether any id in the table is one of this city's, rather than the publisher's own."""
    keys = (key for key in keys_of(table.column_names) if key != position_key(table.column_names))
    return any(len(_by_ids(table, roads, key, label)) for key in keys)


def join_to_roads(
    table: pa.Table, roads: pa.Table, label: str, *, are_events: bool = False
) -> tuple[pd.DataFrame, bool]:
    """Return the pairs of a table row (`entry`) and a road (`row`), and whether they were matched by position.

    The most specific key that names any road is used. Ids that name none are the publisher's own.
    """
    keys = keys_of(table.column_names)
    for key in keys:
        is_position = key == position_key(table.column_names)
        if is_position:
            lon, lat = (columns.degrees(table[name]) for name in key)
            pairs = match_points(table, lon, lat, roads, label, are_events=are_events)
        else:
            pairs = _by_ids(table, roads, key, label)
        if len(pairs) or key == keys[-1]:
            break
        log.info(f"No {' and '.join(key)} in {label} names a road of this city, so its rows are matched without that")
    return pairs[["entry", "row"]].astype(np.int64).drop_duplicates().sort_values(["entry", "row"]), is_position
