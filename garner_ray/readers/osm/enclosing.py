"""Finds the parks, lakes and railways in a PBF file that may enclose or cross a box without having a node in it.

Each node gets a Cohen–Sutherland outcode, with a bit for each side of the box that it lies beyond. If no bit is common
to all the nodes of a way, its bounds meet the box. libosmium would need gigabytes to look up a country's nodes, so this
uses the decoder behind pyrosm's cropping, which gives a block of the file at a time as arrays.
"""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from garner_ray.arrays import Array
from garner_ray.readers.formats import Bounds

KEYS = ("leisure", "natural", "amenity", "waterway", "railway")
"""The OSM keys of features that can be kilometres from their nearest node."""

_WAY_MEMBER = 1
# Beside the outcode's four bits, every node outside the box has this one, so it shows that a way has none inside.
_OUTSIDE = 16


def _blocks(path: Path) -> Iterator[tuple[Any, Any, Any]]:
    """Yield each block's nodes, ways and relations, or None for a kind that it lacks, as dictionaries of arrays.

    Nodes have `lon` and `lat` in degrees. Ways and relations have `is_wanted`: whether they have one of `KEYS`.
    """
    from pyrosm.pbf_export import _iter_block_data
    from pyrosm.primitive_block_decoder import decode_primitive_block

    keys = {key.encode() for key in KEYS}
    for data in _iter_block_data(str(path)):
        strings, header, nodes, ways, relations = decode_primitive_block(np.frombuffer(data, np.uint8), False)
        for axis in ("lon", "lat") if nodes else ():
            nodes[axis] = (nodes[axis] * header["granularity"] + header[f"{axis}_offset"]) / 1e9
        for objects in filter(None, (ways, relations)):
            is_key = np.isin(objects["keys"], [number for number, text in enumerate(strings) if text in keys])
            objects["is_wanted"] = np.diff(np.append(0, np.cumsum(is_key))[objects["tags_off"]]) > 0
        yield nodes if nodes and len(nodes["id"]) else None, ways, relations


def _read_outcodes(path: Path, bounds: Bounds, *, is_sorted: bool = True) -> tuple[Array, Array, list[Array]]:
    """Return sorted node ids, the outcode from each id up to the next, and the member ways of each wanted relation."""
    (west, south, east, north) = bounds
    last_id = np.iinfo(np.int64).min
    ids = [np.array([last_id])]
    codes = [np.zeros(1, np.uint8)]
    members = []
    for nodes, _, relations in _blocks(path):
        if nodes:
            if is_sorted and (nodes["id"][0] < last_id or (np.diff(nodes["id"]) < 0).any()):
                return _read_outcodes(path, bounds, is_sorted=False)
            lon = nodes["lon"]
            lat = nodes["lat"]
            last_id = nodes["id"][-1]
            code = (lon < west) + 2 * (lon > east) + 4 * (lat < south) + 8 * (lat > north)
            # Nodes with neighbouring ids mostly lie together, so a sorted file needs only the changes of outcode.
            is_kept = (np.diff(code, prepend=-1) != 0) | (not is_sorted)
            ids.append(nodes["id"][is_kept])
            codes.append((code + _OUTSIDE * (code > 0))[is_kept].astype(np.uint8))
        for number in np.flatnonzero(relations["is_wanted"]) if relations else ():
            own = slice(*relations["members_off"][number : number + 2])
            members.append(relations["memids"][own][relations["types"][own] == _WAY_MEMBER])
    all_ids = np.concatenate(ids)
    order = np.argsort(all_ids, kind="stable")
    return all_ids[order], np.concatenate(codes)[order], members


def enclosing_nodes(path: Path, bounds: Bounds) -> Array:
    """Return the positions of nodes of the wanted features whose bounds meet the box but that have none in it."""
    node_ids, node_codes, relations = _read_outcodes(path, bounds)
    member_ids = np.unique(np.concatenate([[0], *relations]))
    found = []
    members: dict[int, tuple[int, int]] = {}  # Each member way's outcode and first node.
    for ways in (ways for _, ways, _ in _blocks(path) if ways):
        has_nodes = np.diff(ways["refs_off"]) > 0
        starts = ways["refs_off"][:-1][has_nodes]
        ids = ways["id"][has_nodes]
        codes = np.bitwise_and.reduceat(node_codes[np.searchsorted(node_ids, ways["refs"], "right") - 1], starts)
        first_nodes = ways["refs"][starts]
        found += first_nodes[ways["is_wanted"][has_nodes] & (codes == _OUTSIDE)].tolist()
        is_member = member_ids[np.searchsorted(member_ids, ids, "right") - 1] == ids
        members |= {way: (code, node) for way, code, node in np.column_stack([ids, codes, first_nodes])[is_member]}
    for relation in relations:
        present = [members[way] for way in relation.tolist() if way in members]
        if present and np.bitwise_and.reduce([code for code, _ in present]) == _OUTSIDE:
            found += [node for _, node in present]
    positions = [np.empty((0, 2))]
    for nodes in (nodes for nodes, _, _ in _blocks(path) if nodes) if found else ():
        positions.append(np.column_stack([nodes["lon"], nodes["lat"]])[np.isin(nodes["id"], found)])
    return np.vstack(positions)
