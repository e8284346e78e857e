"""Reads the shapes of an OSM file's features, such as shops and parks, and assembles its multipolygons."""

from collections.abc import Iterator
from functools import reduce
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
import osmium
import shapely

from garner_ray.arrays import Array
from garner_ray.geo.clipping import repaired
from garner_ray.stages.inputs.osm_features import FEATURE_TYPES, KEYS, classify
from garner_ray.tables.osm import node_locations

_FEATURES_PER_BATCH = 50_000


class Features(NamedTuple):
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


def _rings_as_polygons(shapes: Array) -> Array:
    shapes, is_ring = shapes.copy(), shapely.is_closed(shapes) & (shapely.get_num_points(shapes) > 3)
    corners, rings = shapely.get_coordinates(shapes[is_ring], return_index=True)
    if len(corners):
        shapes[is_ring] = shapely.polygons(shapely.linearrings(corners, indices=rings))
    return shapes


def _assemble(lines: Array, is_inner: Array) -> str | None:
    """Return a multipolygon's hex WKB: the ground within an odd number of its rings. A missing way's line is None."""
    # libosmium's own assembler refuses a file whose ids are out of order, as Overpass writes them.
    shapes, rings = _rings_as_polygons(lines), []
    is_ring = shapely.get_dimensions(shapes) == 2
    for has_role in (~is_inner, is_inner):
        joined = shapely.build_area(shapely.union_all(lines[has_role & ~is_ring]))
        rings.append([joined, *repaired(shapes[has_role & is_ring])])
    faces = shapely.get_parts(shapely.polygonize([shapely.union_all(lines)]))
    tree = shapely.STRtree(shapely.point_on_surface(faces))
    outer, inner = (np.bincount(tree.query(some, "contains")[1], minlength=len(faces)) for some in rings)
    is_covered = (outer + inner) % 2 == 1
    if shapely.is_missing(lines).any():
        is_covered &= outer > 0  # Otherwise the hole of an outer ring that is missing would be the area.
    elif not is_covered.any():
        return None if (area := shapely.build_area(shapely.union_all(lines))).is_empty else str(area.wkb_hex)
    return shapely.union_all(faces[is_covered]).wkb_hex if is_covered.any() else None


def _scan(file: osmium.io.File, entities: Any, *filters: Any) -> Iterator[Any]:
    return iter(reduce(osmium.FileProcessor.with_filter, filters, osmium.FileProcessor(file, entities)))


def _features(file: osmium.io.File) -> Iterator[_Feature]:
    """Yield the nodes, multipolygons and ways that are of any feature type. The file need not be sorted."""
    factory, locations = osmium.geom.WKBFactory(), node_locations(file)

    def line(way: osmium.osm.Way) -> str | None:
        try:
            return factory.create_linestring(way)
        except (RuntimeError, osmium.InvalidLocationError):
            return None

    for node in _scan(file, osmium.osm.NODE, osmium.filter.KeyFilter(*KEYS)):
        if (found := classify(node.tags))[0]:
            yield _Feature(*found, factory.create_point(node) if node.location.valid() else None)
    is_area = osmium.filter.TagFilter(("type", "multipolygon"), ("type", "boundary"))
    areas = [
        (found, {member.ref: member.role == "inner" for member in relation.members if member.type == "w"})
        for relation in _scan(file, osmium.osm.RELATION, is_area)
        if (found := classify(relation.tags))[0]
    ]
    is_member = osmium.filter.IdFilter(way for _, ways in areas for way in ways if way > 0)
    member_ways = _scan(file, osmium.osm.WAY, is_member, locations) if areas else ()
    members = {way.id: _Feature(*classify(way.tags), line(way)) for way in member_ways}
    # An outer way often repeats the tags of its multipolygon. Those types are then the multipolygon's alone.
    taken: dict[int, set[int]] = {}
    for (types, floors), is_inner in areas:
        lines = shapely.from_wkb(np.array([members[way].shape if way in members else None for way in is_inner], object))
        if shape := _assemble(lines, np.array([*is_inner.values()], bool)):
            outers = [way for way, inner in is_inner.items() if not inner and way in members]
            taken |= {way: taken.get(way, set()) | types for way in outers}
            floors = floors if floors > 1 else max((members[way].floors for way in outers), default=floors)
        yield _Feature(types, floors, shape)
    for way in _scan(file, osmium.osm.WAY, osmium.filter.KeyFilter(*KEYS), locations):
        types, floors = classify(way.tags)
        if types := types.difference(taken.get(way.id, ())):
            yield _Feature(types, floors, line(way))


def read_osm_features(file: osmium.io.File) -> tuple[Features, int]:
    """Return the file's features, and the number of those that are left out because their nodes are missing."""
    batches = [Features(np.empty(0, object), np.empty((0, len(FEATURE_TYPES)), bool), np.empty(0))]
    found, left_out = _features(file), 0
    while some := list(islice(found, _FEATURES_PER_BATCH)):
        whole = [feature for feature in some if feature.shape]
        left_out += len(some) - len(whole)
        is_type = np.zeros((len(whole), len(FEATURE_TYPES)), bool)
        is_type.flat[[row * len(FEATURE_TYPES) + n for row, feature in enumerate(whole) for n in feature.types]] = True
        shapes = _rings_as_polygons(shapely.from_wkb(np.array([feature.shape for feature in whole], object)))
        batches.append(Features(shapes, is_type, np.array([feature.floors for feature in whole])))
    return Features(*map(np.concatenate, zip(*batches, strict=True))), left_out
