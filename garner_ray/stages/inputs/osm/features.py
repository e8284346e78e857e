"""The types of OSM feature that describe a road's surroundings, such as shops and parks, and their tags.

The key `landuse` is never read, since it is the label of the road function task.
"""

from collections.abc import Sequence

import osmium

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
BUILDINGS = (*(f"buildings_under_{size}m2" for size in BUILDING_SIZES_M2), "buildings_larger")
FEATURE_TYPES = (*COUNTED, *LINES, *AREAS, *BUILDINGS, "built_m2", "upper_floors_m2")
BUILT = FEATURE_TYPES.index("built_m2")
UPPER_FLOORS = FEATURE_TYPES.index("upper_floors_m2")

_MAX_FLOORS = 200


def _types_by_tag() -> dict[tuple[str, str | None], list[int]]:
    found: dict[tuple[str, str | None], list[int]] = {("building", ANY): [BUILT]}
    for name, rule in (COUNTED | LINES | AREAS).items():
        for key, values in rule.items():
            accepted: Sequence[str | None] = values.split() if values else [ANY]
            for value in accepted:
                found.setdefault((key, value), []).append(FEATURE_TYPES.index(name))
    return found


_TYPES_BY_TAG = _types_by_tag()
KEYS = sorted({key for key, _ in _TYPES_BY_TAG})


def classify(tags: osmium.osm.TagList) -> tuple[set[int], float]:
    """Return the indices in `FEATURE_TYPES` of the types that an object's tags give it, and its number of floors."""
    types: set[int] = set()
    floors = 1.0
    for key, value in tags:
        if value != "no":
            types.update(_TYPES_BY_TAG.get((key, value), ()), _TYPES_BY_TAG.get((key, ANY), ()))
        if key == "building:levels" and value.isdecimal():
            floors = min(float(value), _MAX_FLOORS)
    return types, floors
