"""A city's area: from a place name, a bounding box or a boundary file."""

import json
import logging

import shapely
import shapely.geometry

from garner_ray.errors import GarnerError
from garner_ray.fetching.extracts import CACHE
from garner_ray.fetching.web import Client, expecting, service_url
from garner_ray.roads.settings import RoadSettings
from garner_ray.store import files
from garner_ray.store.manifest import fingerprint

log = logging.getLogger(__name__)

_POLYGONS = ("Polygon", "MultiPolygon")


def _geocode(store: str, place: str) -> shapely.Geometry:
    """Nominatim's first result that is an area. Its usage policy asks for answers to be cached."""
    client = Client(service_url("nominatim", "https://nominatim.openstreetmap.org"), requests_per_s=1)
    cached = f"{store}/{CACHE}/place-{fingerprint(place)}.geojson"
    with expecting("Nominatim"):
        if files.info(cached):
            found = json.loads(files.read(cached))
        else:
            results = client.json(f"{client.base}/search", {"q": place, "format": "geojson", "polygon_geojson": 1})
            found = next((one for one in results["features"] if one["geometry"]["type"] in _POLYGONS), None)
            if found is None:
                problem = "only as a point or a line" if results["features"] else "by no such name"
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
    from garner_ray.tables.layers import read_layer

    if not (files.info(uri) or files.is_folder(uri)):
        raise GarnerError(f"--boundary {uri} does not exist. Check the path.")
    with files.local_copy(uri) as path:
        shapes = read_layer(path, label=uri, shape="Polygon").geometry
    area = shapes[shapes.geom_type.isin(_POLYGONS)].force_2d().make_valid().union_all()
    if not area.area:
        raise GarnerError(f"--boundary {uri} holds no polygon. Save the city's outline as one, not as a line.")
    return area


def city_area(store: str, settings: RoadSettings) -> shapely.Geometry | None:
    if settings.place:
        return _geocode(store, settings.place)
    if settings.bbox:
        return _box(*map(float, settings.bbox.split(",")))
    return _boundary(settings.boundary) if settings.boundary else None
