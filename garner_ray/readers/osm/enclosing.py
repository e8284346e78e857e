"""Finds the parks, lakes and railways in a PBF file that may enclose or cross a box without having a node in it.

Each node of such a feature gets a Cohen–Sutherland outcode, with a bit for each side of the box that it lies beyond.
If no bit is common to all the nodes of a way, its bounds meet the box.

A country's node positions take gigabytes, so libosmium indexes them in a temporary file, at 16 bytes a node.
"""

import tempfile
from collections.abc import Collection, Iterator
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import osmium
import shapely
from osmium.filter import EntityFilter, IdFilter, InvertFilter, KeyFilter

from garner_ray.arrays import Array
from garner_ray.errors import GarnerError
from garner_ray.readers.formats import Bounds
from garner_ray.readers.osm.objects import location_handler, ring_roles, scan, way_line

KEYS = ("leisure", "natural", "amenity", "waterway", "railway")
"""The OSM keys of features that can be kilometres from their nearest node."""

# Beside the outcode's four bits, every node outside the box has this one, so it shows that a way has none inside.
_OUTSIDE = 16
_BATCH_WAYS = 10_000


class _Way(NamedTuple):
    id: int
    has_key: bool
    """Whether the way itself has one of `KEYS`, and is not only a member of a relation that has."""
    nodes: str | None
    """The positions of those of its nodes that the file has, as the hex WKB of a line or of points."""


def _positions(factory: osmium.geom.WKBFactory, way: osmium.osm.Way) -> str | None:
    line = way_line(factory, way)
    if line:
        return line
    present = [(node.lon, node.lat) for node in way.nodes if node.location.valid()]
    return shapely.MultiPoint(present).wkb_hex if present else None


def _wanted_ways(file: osmium.io.File, member_ids: Collection[int], locations: Any) -> Iterator[_Way]:
    """Yield the ways that have one of `KEYS`, or that are among `member_ids`."""
    factory = osmium.geom.WKBFactory()
    has_no_key = InvertFilter(KeyFilter(*KEYS))
    is_no_member = InvertFilter(IdFilter(way for way in member_ids if way > 0))  # The filter takes no negative id.
    # Filters can only be joined by "and", so "or" is written as "not neither".
    for way in scan(file, osmium.osm.WAY, InvertFilter(has_no_key, is_no_member), locations):
        has_key = way.id not in member_ids or any(key in way.tags for key in KEYS)
        yield _Way(way.id, has_key, _positions(factory, way))


def _outcodes(ways: list[_Way], bounds: Bounds) -> tuple[Array, Array]:
    """Return, for each way, the bits that the outcodes of all its nodes share, and its first node's lon and lat."""
    west, south, east, north = bounds
    positions, owners = shapely.get_coordinates(shapely.from_wkb([way.nodes for way in ways]), return_index=True)
    lon, lat = positions.T
    codes = (lon < west) + 2 * (lon > east) + 4 * (lat < south) + 8 * (lat > north)
    codes[codes > 0] |= _OUTSIDE
    starts = np.searchsorted(owners, np.arange(len(ways)))
    return np.bitwise_and.reduceat(codes, starts), positions[starts]


def _enclosing_nodes(file: osmium.io.File, bounds: Bounds, index_file: Path) -> Array:
    locations = location_handler(f"sparse_file_array,{index_file}")
    # The pass that finds the relations also fills the index.
    kinds = osmium.osm.NODE | osmium.osm.RELATION
    wanted_relations = scan(file, kinds, locations, EntityFilter(osmium.osm.RELATION), KeyFilter(*KEYS))
    relations = [list(ring_roles(relation)) for relation in wanted_relations]
    member_ids = {way for ways in relations for way in ways}

    found = []
    members = {}  # Each member way's shared outcode and first node.
    ways = (way for way in _wanted_ways(file, member_ids, locations) if way.nodes)
    while batch := list(islice(ways, _BATCH_WAYS)):
        codes, first_nodes = _outcodes(batch, bounds)
        for way, code, node in zip(batch, codes.tolist(), first_nodes.tolist(), strict=True):
            if way.has_key and code == _OUTSIDE:
                found.append(node)
            if way.id in member_ids:
                members[way.id] = (code, node)

    for relation in relations:
        present = [members[way] for way in relation if way in members]
        if present and np.bitwise_and.reduce([code for code, _ in present]) == _OUTSIDE:
            found += [node for _, node in present]
    return np.unique(np.reshape(found, (-1, 2)), axis=0)


def enclosing_nodes(path: Path, bounds: Bounds) -> Array:
    """Return the lon and lat of a node of each wanted way whose feature's bounds meet the box, with no node in it."""
    with tempfile.NamedTemporaryFile(prefix="garner-nodes-") as index_file:
        try:
            return _enclosing_nodes(osmium.io.File(path, "pbf"), bounds, Path(index_file.name))
        except RuntimeError as error:
            if not str(error).startswith("Could not resize file"):
                raise
            raise GarnerError(
                f"{tempfile.gettempdir()} has no room for an index of the map's nodes, which takes 16 bytes a node. "
                "Free some space, or set TMPDIR to a folder on a larger disk."
            ) from None
        finally:
            index_file.truncate(0)  # libosmium never closes the file, so removing it would not free its space.
