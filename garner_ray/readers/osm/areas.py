"""Builds polygons from an OSM file's closed ways and multipolygons. The file need not be sorted."""

from collections.abc import Collection

import numpy as np
import osmium
import shapely

from garner_ray.arrays import Array
from garner_ray.geo.clipping import repaired
from garner_ray.readers.osm.objects import node_locations, ring_roles, scan, way_line

AREA_TYPES = (("type", "multipolygon"), ("type", "boundary"))


def rings_as_polygons(shapes: Array) -> Array:
    """Return the shapes with each closed line turned into a polygon."""
    shapes = shapes.copy()
    is_ring = shapely.is_closed(shapes) & (shapely.get_num_points(shapes) > 3)
    corners, rings = shapely.get_coordinates(shapes[is_ring], return_index=True)
    if len(corners):
        shapes[is_ring] = shapely.polygons(shapely.linearrings(corners, indices=rings))
    return shapes


def assemble(lines: Array, is_inner: Array) -> str | None:
    """Return a multipolygon's hex WKB: the ground within an odd number of its rings. A missing way's line is None."""
    # libosmium's own assembler refuses a file whose ids are out of order, as Overpass writes them.
    shapes = rings_as_polygons(lines)
    rings = []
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
        area = shapely.build_area(shapely.union_all(lines))
        return None if area.is_empty else str(area.wkb_hex)
    return shapely.union_all(faces[is_covered]).wkb_hex if is_covered.any() else None


def tagged_areas(file: osmium.io.File, key: str, values: Collection[str]) -> tuple[Array, Array]:
    """Return the polygons whose tag `key` has one of `values`, and the value of each."""
    factory = osmium.geom.WKBFactory()
    locations = node_locations(file)
    is_wanted = osmium.filter.TagFilter(*((key, value) for value in values))
    relations = scan(file, osmium.osm.RELATION, is_wanted, osmium.filter.TagFilter(*AREA_TYPES))
    areas = [(relation.tags[key], ring_roles(relation)) for relation in relations]
    is_member = osmium.filter.IdFilter(way for _, roles in areas for way in roles if way > 0)
    members = {way.id: way_line(factory, way) for way in scan(file, osmium.osm.WAY, is_member, locations)}
    found = [(way.tags[key], way_line(factory, way)) for way in scan(file, osmium.osm.WAY, is_wanted, locations)]
    for value, roles in areas:
        lines = shapely.from_wkb(np.array([members.get(way) for way in roles], object))
        found.append((value, assemble(lines, np.array([*roles.values()], bool))))
    names, shapes = np.array(found, object).reshape(-1, 2).T
    shapes = rings_as_polygons(shapely.from_wkb(shapes))
    is_area = shapely.get_dimensions(shapes) == 2
    return repaired(shapes[is_area]), names[is_area]
