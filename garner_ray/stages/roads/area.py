"""Finds a city's area from a place name, a bounding box or a boundary file."""

import json
import logging
import math
from typing import Any

import shapely
import shapely.geometry

from garner_ray.errors import GarnerError
from garner_ray.stages.roads import RoadSettings
from garner_ray.stages.roads.cache import CACHE
from garner_ray.store import datasets, files
from garner_ray.store.manifest import fingerprint

log = logging.getLogger(__name__)

_POLYGONS = ("Polygon", "MultiPolygon")
_STRUCTURES = ("building", "railway", "public_transport", "highway", "man_made", "shop", "office")
_SMALLEST_KM2 = 0.1


def _is_area(found: dict[str, Any]) -> bool:
    """Whether a geocoding result is an area, and not a platform or a town hall that shares the town's name."""
    if found["geometry"]["type"] not in _POLYGONS:
        return False
    kind = found["properties"].get("category")
    if kind in _STRUCTURES:
        return False
    shape = shapely.geometry.shape(found["geometry"])
    if kind in ("boundary", "place"):
        return True
    area_km2 = shape.area * 111**2 * math.cos(math.radians(shape.centroid.y))
    return bool(area_km2 > _SMALLEST_KM2)


def _geocode(store: str, place: str) -> shapely.Geometry:
    """Return the outline of Nominatim's first result that is an area. Its usage policy asks us to cache answers."""
    from garner_ray.web import Client, RateLimiter, parsing_response, service_url

    client = Client(service_url("nominatim", "https://nominatim.openstreetmap.org"), RateLimiter(1), is_first=True)
    cached = f"{store}/{CACHE}/place-{fingerprint(place)}.geojson"
    with parsing_response("Nominatim"):
        found = json.loads(files.read(cached)) if files.info(cached) else None
        if not (found and _is_area(found)):
            results = client.json(f"{client.base}/search", {"q": place, "format": "geojson", "polygon_geojson": 1})
            found = next(filter(_is_area, results["features"]), None)
            if found is None:
                problem = "only as a point, a line or a building" if results["features"] else "by no such name"
                raise GarnerError(
                    f"OpenStreetMap knows {place!r} {problem}. Name a place with a boundary, as in "
                    "--place 'Lyon, France'; or use --bbox or --boundary."
                )
            files.write(cached, json.dumps(found).encode())
        log.info(f"{place} is taken to be {found['properties']['display_name']}")
        return shapely.make_valid(shapely.geometry.shape(found["geometry"]))


def _box(west: float, south: float, east: float, north: float) -> shapely.Geometry:
    spans = [(west, east)] if west < east else [(west, 180), (-180, east)]
    return shapely.union_all([shapely.box(left, south, right, north) for left, right in spans])


def _boundary(uri: str) -> shapely.Geometry:
    from garner_ray.readers.layers import read_layer

    with datasets.local_copy(uri) as path:
        shapes = read_layer(path, label=uri, shape="Polygon").geometry
    area = shapes[shapes.geom_type.isin(_POLYGONS)].force_2d().make_valid().union_all()
    if not area.area:
        raise GarnerError(f"--boundary {uri} holds no polygon. Save the city's outline as one, not as a line.")
    return area


def city_area(store: str, settings: RoadSettings) -> shapely.Geometry | None:
    """Return the polygon that the settings give as the city's area, or None if they give none."""
    if settings.place:
        return _geocode(store, settings.place)
    if settings.bbox:
        return _box(*map(float, settings.bbox.split(",")))
    return _boundary(settings.boundary) if settings.boundary else None
