"""Reads the ways of an OSM file that belong to a network."""

import tempfile
from array import array
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import osmium
import pyarrow as pa

from garner_ray.arrays import Array
from garner_ray.errors import GarnerError, did_you_mean
from garner_ray.readers.formats import Bounds
from garner_ray.readers.osm.cropping import crop_osm
from garner_ray.readers.osm.objects import node_locations, reading_osm
from garner_ray.readers.osm.overpass import as_plain_osm
from garner_ray.stages.roads import Network
from garner_ray.stages.roads.lines import TAGS
from garner_ray.stages.roads.tag_columns import source_keys
from garner_ray.stages.roads.ways import Ways, is_for_driving, is_in_network, travel_direction

_UNITS_PER_DEGREE = 1e7


def _locate_new_nodes(file: osmium.io.File, nodes: Array) -> None:
    """Fill in the positions of nodes with negative ids, which JOSM gives to new nodes and libosmium does not index."""
    new = np.flatnonzero(nodes[:, 0] < 0)
    if not len(new):
        return
    places = {}
    for node in osmium.FileProcessor(file, osmium.osm.NODE):
        if isinstance(node, osmium.osm.Node) and node.id < 0:
            places[node.id] = node.location.x, node.location.y
    for row in new:
        nodes[row, 1:] = places.get(nodes[row, 0], nodes[row, 1:])


def _highways(file: osmium.io.File) -> osmium.FileProcessor:
    return osmium.FileProcessor(file, osmium.osm.WAY).with_filter(osmium.filter.KeyFilter("highway"))


def _read_ways(file: osmium.io.File, network: Network, keys: Sequence[str]) -> Ways:
    wanted = {source for key in keys for source in source_keys(key)}
    ids = []
    tags = []
    further_tags = []
    directions = []
    sizes = []
    nodes = array("q")
    unknown = 0
    for way in _highways(file).with_filter(node_locations(file)):
        assert isinstance(way, osmium.osm.Way)
        get = way.tags.get
        if not is_in_network(get, network):
            continue
        if network == "drive" and not is_for_driving(way.tags["highway"]):
            unknown += 1
            continue
        ids.append(way.id)
        if wanted:
            found = {key: (get(key) or "").strip() for key in wanted}
            further_tags.append({key: value for key, value in found.items() if value not in ("", "nan")})
        values = tuple(map(get, TAGS))
        # OSMnx writes `nan` for a tag that a way lacks.
        tags.append(tuple(None if value == "nan" else value for value in values) if "nan" in values else values)
        directions.append(0 if network == "walk" else travel_direction(get("oneway"), get("junction")))
        sizes.append(len(way.nodes))
        for node in way.nodes:
            place = node.location
            nodes.extend((node.ref, place.x, place.y))
    located = np.frombuffer(nodes, dtype=np.int64).reshape(-1, 3)
    _locate_new_nodes(file, located)
    node_ids, x, y = located.T
    return Ways(
        osm_ids=pa.ListArray.from_arrays(np.arange(len(ids) + 1, dtype=np.int32), pa.array(ids, pa.int64())),
        tags=tags,
        directions=np.array(directions),
        node_way=np.repeat(np.arange(len(ids)), sizes),
        node_ids=node_ids,
        lon=x / _UNITS_PER_DEGREE,
        lat=y / _UNITS_PER_DEGREE,
        further_keys=keys,
        further_tags=further_tags,
        of_unknown_class=unknown,
    )


def _refuse_absent_keys(file: osmium.io.File, ways: Ways, label: str, network: Network) -> None:
    """Raise an error if `--road-column` names a tag that no way has. A file without any way has its own error."""
    if not ways.tags:
        return
    present = set[str]().union(*ways.further_tags)
    for key in ways.further_keys:
        if present.isdisjoint(source_keys(key)):
            known = Counter(
                tag.k for way in _highways(file) if is_in_network(way.tags.get, network) for tag in way.tags
            )
            raise GarnerError(
                f"--road-column {key}: no way of the {network} network in {label} has that tag. "
                + did_you_mean(key.lower(), (name for name, _ in known.most_common()))
            )


def read_osm(
    path: Path,
    file_format: str,
    *,
    label: str,
    network: Network,
    bounds: Bounds | None = None,
    keys: Sequence[str] = (),
) -> Ways:
    """Read the network's ways, with the further tags in `keys`. With `bounds`, only ways with a node within them."""
    with (
        reading_osm(label),
        as_plain_osm(path, file_format, label) as (plain, plain_format),
        tempfile.TemporaryDirectory(prefix="garner-crop-") as folder,
    ):
        cropped = crop_osm(plain, plain_format, bounds, Path(folder)) if bounds else plain
        file = osmium.io.File(cropped, "pbf")
        ways = _read_ways(file, network, keys)
        _refuse_absent_keys(file, ways, label, network)
        return ways
