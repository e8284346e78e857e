"""Reads the ways of an OSM file that belong to a network."""

import tempfile
from array import array
from pathlib import Path

import numpy as np
import osmium
import pyarrow as pa

from garner_ray.arrays import Array
from garner_ray.stages.roads import Network
from garner_ray.stages.roads.lines import TAGS
from garner_ray.stages.roads.ways import Ways, is_in_network, travel_direction
from garner_ray.tables.formats import Bounds
from garner_ray.tables.osm import crop_osm, node_locations, reading_osm
from garner_ray.tables.overpass import as_plain_osm

_UNITS_PER_DEGREE = 1e7


def _locate_new_nodes(file: osmium.io.File, nodes: Array) -> None:
    """Fill in the positions of nodes with negative ids, which JOSM gives to new nodes and libosmium does not index."""
    new = np.flatnonzero(nodes[:, 0] < 0)
    places = {}
    for node in osmium.FileProcessor(file, osmium.osm.NODE) if len(new) else ():
        if isinstance(node, osmium.osm.Node) and node.id < 0:
            places[node.id] = node.location.x, node.location.y
    for row in new:
        nodes[row, 1:] = places.get(nodes[row, 0], nodes[row, 1:])


def _read_ways(file: osmium.io.File, network: Network, latest: dict[int, int] | None = None) -> Ways:
    """Read a network's ways. If a file holds several versions of a way, a second pass takes only the `latest`."""
    locations = node_locations(file)
    ways = osmium.FileProcessor(file, osmium.osm.WAY).with_filter(osmium.filter.KeyFilter("highway"))
    ids: dict[int, None] = {}
    versions, has_older = latest or {}, False
    tags, directions, sizes, nodes = [], [], [], array("q")
    for way in ways.with_filter(locations):
        assert isinstance(way, osmium.osm.Way)
        get, version = way.tags.get, way.version
        if version > versions.setdefault(way.id, version):
            versions[way.id], has_older = version, True
        if way.id in ids or version < versions[way.id] or not is_in_network(get, network):
            continue
        ids[way.id] = None
        values = tuple(map(get, TAGS))
        # OSMnx writes `nan` for a tag that a way lacks.
        tags.append(tuple(None if value == "nan" else value for value in values) if "nan" in values else values)
        directions.append(0 if network == "walk" else travel_direction(get("oneway"), get("junction")))
        sizes.append(len(way.nodes))
        for node in way.nodes:
            place = node.location
            nodes.extend((node.ref, place.x, place.y))
    if has_older:
        return _read_ways(file, network, versions)
    located = np.frombuffer(nodes, dtype=np.int64).reshape(-1, 3)
    _locate_new_nodes(file, located)
    node_ids, x, y = located.T
    own_ids = pa.ListArray.from_arrays(np.arange(len(ids) + 1, dtype=np.int32), pa.array(ids, pa.int64()))
    node_way = np.repeat(np.arange(len(ids)), sizes)
    return Ways(own_ids, tags, np.array(directions), node_way, node_ids, x / _UNITS_PER_DEGREE, y / _UNITS_PER_DEGREE)


def read_osm(path: Path, file_format: str, *, label: str, network: Network, bounds: Bounds | None = None) -> Ways:
    """Read the network's ways from an OSM file: with `bounds`, only the ways that have a node within them."""
    with reading_osm(label), as_plain_osm(path, file_format, label) as (path, file_format):
        if bounds is None:
            return _read_ways(osmium.io.File(path, file_format), network)
        with tempfile.TemporaryDirectory(prefix="garner-crop-") as folder:
            return _read_ways(osmium.io.File(crop_osm(path, file_format, bounds, Path(folder))), network)
