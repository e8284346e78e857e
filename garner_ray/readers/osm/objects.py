"""Reads an OSM file's nodes, ways and relations with libosmium, and explains a file that it cannot read."""

from collections.abc import Iterator
from contextlib import contextmanager
from gzip import BadGzipFile
from pathlib import Path
from typing import Any

import osmium

from garner_ray.errors import GarnerError, first_line


def scan(file: osmium.io.File, entities: Any, *filters: Any) -> Iterator[Any]:
    """Yield the objects of the types in `entities` that pass all `filters`. Each is valid only until the next."""
    processor = osmium.FileProcessor(file, entities)
    for object_filter in filters:
        processor.with_filter(object_filter)
    return iter(processor)


def copy_objects(source: osmium.io.File, target: osmium.io.File | Path) -> None:
    """Write a file's nodes, ways and relations to another file, which may be of another format."""
    kinds = osmium.osm.NODE | osmium.osm.WAY | osmium.osm.RELATION
    with osmium.io.Reader(source, kinds) as reader, osmium.SimpleWriter(target) as writer:
        osmium.apply(reader, writer)


def location_handler(index_type: str) -> osmium.NodeLocationsForWays:
    """Return a handler that stores the positions of the nodes that it sees, and adds them to the ways that it sees."""
    locations = osmium.NodeLocationsForWays(osmium.index.create_map(index_type))
    locations.ignore_errors()
    return locations


def node_locations(file: osmium.io.File) -> osmium.NodeLocationsForWays:
    """Return an osmium handler that adds node positions to the file's ways."""
    locations = location_handler("flex_mem")
    # Nodes are read in a separate pass, since some tools write them after the ways that use them.
    with osmium.io.Reader(file, osmium.osm.NODE) as reader:
        osmium.apply(reader, locations)
    return locations


@contextmanager
def reading_osm(label: str) -> Iterator[None]:
    """Turn the errors of reading a damaged OSM file into a `GarnerError` that names it as `label`."""
    try:
        yield
    except (RuntimeError, ValueError, EOFError, BadGzipFile, osmium.InvalidLocationError) as error:
        raise GarnerError(
            f"{label} is not a whole OSM file ({first_line(error)}). If it is truncated, remove it and download it "
            "again."
        ) from None


def way_line(factory: osmium.geom.WKBFactory, way: osmium.osm.Way) -> str | None:
    """Return a way's line as hex WKB, or None if the file lacks its nodes."""
    try:
        return factory.create_linestring(way)
    except (RuntimeError, osmium.InvalidLocationError):
        return None


def ring_roles(relation: osmium.osm.Relation) -> dict[int, bool]:
    """Return the ids of a multipolygon's ways, each with whether it is an inner one."""
    return {member.ref: member.role == "inner" for member in relation.members if member.type == "w"}
