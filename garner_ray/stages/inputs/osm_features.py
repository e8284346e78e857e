"""Reads an OSM file's features other than roads, such as shops and parks, as weighted points.

The key `landuse` is never read, since it is the label of the road function task.
"""

from collections import Counter
from collections.abc import Iterator
from functools import reduce
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
import osmium
import shapely

from garner_ray.arrays import Array
from garner_ray.geo.nearby import areas_m2, points_along, points_within, to_ecef
from garner_ray.tables.osm import node_locations

ANY = None
Rules = dict[str, dict[str, str | None]]
"""For each type of feature, the OSM keys that mark one, each with its space-separated values or `ANY`."""

COUNTED: Rules = {
    "shops": {"shop": ANY},
    "groceries": {"shop": "supermarket convenience bakery butcher greengrocer"},
    "car_trade": {"shop": "car car_repair car_parts tyres", "amenity": "fuel car_wash car_rental"},
    "restaurants": {"amenity": "restaurant cafe fast_food ice_cream"},
    "bars": {"amenity": "bar pub nightclub"},
    "schools": {"amenity": "school kindergarten college university library"},
    "health": {"amenity": "hospital clinic doctors dentist pharmacy"},
    "worship": {"amenity": "place_of_worship"},
    "parking": {"amenity": "parking parking_entrance"},
    "street_furniture": {"amenity": "bench waste_basket bicycle_parking drinking_water post_box telephone"},
    "amenities": {"amenity": ANY},
    "offices": {"office": ANY, "craft": ANY, "amenity": "bank"},
    "tourism": {"tourism": ANY, "historic": ANY, "amenity": "theatre cinema arts_centre"},
    "leisure": {"leisure": ANY},
    "plants": {"man_made": "works storage_tank silo chimney wastewater_plant crane", "power": "substation plant"},
    "signals": {"highway": "traffic_signals", "crossing": "traffic_signals"},
    "stop_signs": {"highway": "stop give_way"},
    "crossings": {"highway": "crossing"},
    "calming": {"traffic_calming": ANY},
    "barriers": {"barrier": "gate lift_gate bollard"},
    "transit_stops": {"highway": "bus_stop", "public_transport": ANY, "railway": "station tram_stop subway_entrance"},
    "trees": {"natural": "tree"},
    "addresses": {"addr:housenumber": ANY},
    "homes": {"building": "house detached residential apartments terrace semidetached_house"},
    "workplaces": {"building": "commercial retail office industrial warehouse"},
}
LINES: Rules = {
    "footways_m": {"highway": "footway pedestrian steps"},
    "trails_m": {"highway": "path track"},
    "cycleways_m": {"highway": "cycleway"},
    "service_roads_m": {"highway": "service"},
    "railways_m": {"railway": "rail light_rail tram subway narrow_gauge"},
    "waterside_m": {"waterway": "river stream canal riverbank", "natural": "water coastline"},
}
AREAS: Rules = {
    "parks_m2": {"leisure": "park garden pitch playground golf_course", "natural": "wood scrub grassland"},
    "campuses_m2": {"amenity": "school college university hospital"},
    "car_parks_m2": {"amenity": "parking"},
}
BUILDING_SIZES_M2 = (80, 200, 600, 2000)
_BUILDINGS = (*(f"buildings_under_{size}m2" for size in BUILDING_SIZES_M2), "buildings_larger")
FEATURE_TYPES = (*COUNTED, *LINES, *AREAS, *_BUILDINGS, "built_m2", "upper_floors_m2")

_SPACING_M = 25
_MAX_FLOORS = 200
_FEATURES_PER_BATCH = 50_000
_BUILT = FEATURE_TYPES.index("built_m2")


def _types_by_tag() -> dict[tuple[str, str | None], list[int]]:
    found: dict[tuple[str, str | None], list[int]] = {("building", ANY): [_BUILT]}
    for name, rule in (COUNTED | LINES | AREAS).items():
        for key, values in rule.items():
            for value in values.split() if values else [ANY]:
                found.setdefault((key, value), []).append(FEATURE_TYPES.index(name))
    return found


_TYPES_BY_TAG = _types_by_tag()
KEYS = sorted({key for key, _ in _TYPES_BY_TAG})


class _Feature(NamedTuple):
    types: set[int]
    floors: float
    shape: str | None = None
    """The geometry as hex WKB, or None if its nodes are missing from the file."""


def _classify(tags: osmium.osm.TagList) -> _Feature:
    types: set[int] = set()
    floors = 1.0
    for key, value in tags:
        if value != "no":
            types.update(_TYPES_BY_TAG.get((key, value), ()), _TYPES_BY_TAG.get((key, ANY), ()))
        if key == "building:levels" and value.isdecimal():
            floors = min(float(value), _MAX_FLOORS)
    return _Feature(types, floors)


def _features(file: osmium.io.File) -> Iterator[_Feature]:
    """Yield the nodes, ways and multipolygons that are of any feature type. The file need not be sorted."""
    factory, locations = osmium.geom.WKBFactory(), node_locations(file)

    def scan(entities: Any, *filters: Any) -> Iterator[Any]:
        return iter(reduce(osmium.FileProcessor.with_filter, filters, osmium.FileProcessor(file, entities)))

    def line(way: osmium.osm.Way) -> str | None:
        try:
            return factory.create_linestring(way)
        except (RuntimeError, osmium.InvalidLocationError):
            return None

    for node in scan(osmium.osm.NODE, osmium.filter.KeyFilter(*KEYS)):
        if (found := _classify(node.tags)).types:
            yield found._replace(shape=factory.create_point(node) if node.location.valid() else None)
    for way in scan(osmium.osm.WAY, osmium.filter.KeyFilter(*KEYS), locations):
        if (found := _classify(way.tags)).types:
            yield found._replace(shape=line(way))
    # libosmium's own assembler refuses a file whose ids are out of order, as Overpass writes them.
    areas = [
        (found, [member.ref for member in relation.members if member.type == "w" and member.ref > 0])
        for relation in scan(osmium.osm.RELATION, osmium.filter.TagFilter(("type", "multipolygon")))
        if (found := _classify(relation.tags)).types
    ]
    members = osmium.filter.IdFilter(way for _, ways in areas for way in ways)
    lines = {way.id: line(way) for way in scan(osmium.osm.WAY, members, locations)} if areas else {}
    for found, ways in areas:
        area = shapely.build_area(shapely.union_all(shapely.from_wkb([None, *map(lines.get, ways)])))
        yield found._replace(shape=None if area.is_empty else area.wkb_hex)


def _as_weighted_points(features: list[_Feature]) -> Iterator[tuple[Array, Array, Array]]:
    shapes = shapely.from_wkb([found.shape for found in features])
    floors = np.array([found.floors for found in features])
    is_ring = shapely.is_closed(shapes) & (shapely.get_num_points(shapes) > 3)
    corners, rings = shapely.get_coordinates(shapes[is_ring], return_index=True)
    if len(corners):
        shapes[is_ring] = shapely.polygons(shapely.linearrings(corners, indices=rings))
    owner, type_id = np.array([(number, type_id) for number, found in enumerate(features) for type_id in found.types]).T
    centres = to_ecef(shapely.get_coordinates(shapely.centroid(shapes)))
    area, dimensions = areas_m2(shapes), shapely.get_dimensions(shapes)
    is_counted = type_id < len(COUNTED)
    yield centres[owner[is_counted]], type_id[is_counted], np.ones(is_counted.sum())

    is_line = ~is_counted & (type_id < len(COUNTED) + len(LINES)) & (dimensions[owner] > 0)
    outlines = np.where(dimensions == 2, shapely.boundary(shapes), shapes)[owner[is_line]]
    lines, whose = shapely.get_parts(outlines, return_index=True)
    points, line, length_m = points_along(lines, _SPACING_M)
    yield points, type_id[is_line][whose[line]], length_m

    is_area = np.isin(type_id, [FEATURE_TYPES.index(name) for name in AREAS]) & (area[owner] > 0)
    points, polygon, area_m2 = points_within(shapes[owner[is_area]], _SPACING_M)
    yield points, type_id[is_area][polygon], area_m2

    built = owner[(type_id == _BUILT) & (area[owner] > 0)]
    size_types = FEATURE_TYPES.index(_BUILDINGS[0]) + np.searchsorted(BUILDING_SIZES_M2, area[built], side="right")
    yield centres[built], size_types, np.ones(len(built))
    points, polygon, area_m2 = points_within(shapes[built], _SPACING_M)
    yield points, np.full(len(points), _BUILT), area_m2
    is_tall = floors[built][polygon] > 1
    yield points[is_tall], np.full(is_tall.sum(), _BUILT + 1), (area_m2 * (floors[built][polygon] - 1))[is_tall]


def read_osm_features(file: osmium.io.File, counts: Counter[str]) -> Iterator[tuple[Array, Array, Array]]:
    """Yield batches of Earth-centred points, their indices in `FEATURE_TYPES`, and their amounts."""
    features = _features(file)
    while some := list(islice(features, _FEATURES_PER_BATCH)):
        whole = [found for found in some if found.shape]
        counts["shapes_without_nodes"] += len(some) - len(whole)
        yield from _as_weighted_points(whole) if whole else ()
