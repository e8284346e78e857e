"""Reads the shapes of an OSM file's features, such as shops and parks, and assembles its multipolygons."""

from collections.abc import Iterator
from itertools import islice
from typing import NamedTuple

import numpy as np
import osmium
import shapely

from garner_ray.arrays import Array
from garner_ray.readers.osm.areas import AREA_TYPES, assemble, rings_as_polygons
from garner_ray.readers.osm.objects import node_locations, ring_roles, scan, way_line
from garner_ray.stages.inputs.osm.features import FEATURE_TYPES, KEYS, classify

_FEATURES_PER_BATCH = 50_000


class Features(NamedTuple):
    """An OSM file's features, each with its shape, its types and its number of floors."""

    shapes: Array
    """Points, lines and polygons in degrees. A closed way is a polygon, which may be invalid."""
    is_type: Array
    """A `[features, types]` mask of which `FEATURE_TYPES` each one has."""
    floors: Array


class _Feature(NamedTuple):
    types: set[int]
    floors: float
    shape: str | None
    """The geometry as hex WKB, or None if its nodes are missing from the file."""


def _features(file: osmium.io.File) -> Iterator[_Feature]:
    """Yield the nodes, multipolygons and ways that are of any feature type. The file need not be sorted."""
    factory = osmium.geom.WKBFactory()
    locations = node_locations(file)
    for node in scan(file, osmium.osm.NODE, osmium.filter.KeyFilter(*KEYS)):
        types, floors = classify(node.tags)
        if types:
            yield _Feature(types, floors, factory.create_point(node) if node.location.valid() else None)
    areas = []
    for relation in scan(file, osmium.osm.RELATION, osmium.filter.TagFilter(*AREA_TYPES)):
        types, floors = classify(relation.tags)
        if types:
            areas.append((types, floors, ring_roles(relation)))
    is_member = osmium.filter.IdFilter(way for _, _, ways in areas for way in ways if way > 0)
    member_ways = scan(file, osmium.osm.WAY, is_member, locations) if areas else ()
    members = {way.id: _Feature(*classify(way.tags), way_line(factory, way)) for way in member_ways}
    # An outer way often repeats the tags of its multipolygon. Those types are then the multipolygon's alone.
    taken: dict[int, set[int]] = {}
    for types, floors, is_inner in areas:
        lines = shapely.from_wkb(np.array([members[way].shape if way in members else None for way in is_inner], object))
        shape = assemble(lines, np.array([*is_inner.values()], bool))
        if shape:
            outers = [way for way, inner in is_inner.items() if not inner and way in members]
            taken |= {way: taken.get(way, set()) | types for way in outers}
            if floors <= 1:
                floors = max((members[way].floors for way in outers), default=floors)
        yield _Feature(types, floors, shape)
    for way in scan(file, osmium.osm.WAY, osmium.filter.KeyFilter(*KEYS), locations):
        types, floors = classify(way.tags)
        types = types.difference(taken.get(way.id, ()))
        if types:
            yield _Feature(types, floors, way_line(factory, way))


def read_osm_features(file: osmium.io.File) -> tuple[Features, int]:
    """Return the file's features, and the number of those that are left out because their nodes are missing."""
    batches = [Features(np.empty(0, object), np.empty((0, len(FEATURE_TYPES)), bool), np.empty(0))]
    found = _features(file)
    left_out = 0
    while some := list(islice(found, _FEATURES_PER_BATCH)):
        whole = [feature for feature in some if feature.shape]
        left_out += len(some) - len(whole)
        is_type = np.zeros((len(whole), len(FEATURE_TYPES)), bool)
        is_type.flat[[row * len(FEATURE_TYPES) + n for row, feature in enumerate(whole) for n in feature.types]] = True
        shapes = rings_as_polygons(shapely.from_wkb(np.array([feature.shape for feature in whole], object)))
        batches.append(Features(shapes, is_type, np.array([feature.floors for feature in whole])))
    return Features(*map(np.concatenate, zip(*batches, strict=True))), left_out
