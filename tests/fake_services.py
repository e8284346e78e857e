"""Loopback stand-ins for Nominatim, Geofabrik, Panoramax and Mapillary, after each one's API documentation.

Geofabrik sends `-latest` on to a dated file. Panoramax has a map of vector tiles, and its search gives at most `limit`
items and no next page, though STAC allows one. Mapillary's search may fall short with no sign of it. It reports errors
as Meta's Graph API does, and signs links that expire. Its photos are progressive JPEGs, 256, 1,024 or 2,048 pixels
wide. Panoramax has the original, and copies that are 500 and 2,048 pixels wide.
"""

import hashlib
import io
import json
import re
import tempfile
import threading
import time
from collections import Counter, defaultdict
from pathlib import Path
from urllib.parse import quote, urlencode

import geopandas as gpd
import shapely
from werkzeug import Request, Response
from werkzeug.serving import make_server

from tests.made_up import picture

TOKEN = "MLY|1234|made-up-secret"


def answer(value, status=200, **headers):
    return Response(json.dumps(value), status, headers, content_type="application/json")


def graph_error(status, code, message):
    return answer({"error": {"message": message, "type": "OAuthException", "code": code}}, status)


def overloaded(_):
    return graph_error(500, 1, "Please reduce the amount of data you're asking for, then retry your request")


def jpeg(image_id, size=(64, 48), **options):
    encoded = io.BytesIO()
    picture(list(image_id.encode()), size).save(encoded, "JPEG", **options)
    return encoded.getvalue()


class FakeServices:
    """The APIs on one port, and the pictures on another, as on a CDN."""

    def __init__(self):
        self.places, self.extracts, self.parents, self.photos = {}, {}, {}, {}
        self.requests = []
        self.faults = defaultdict(list)
        """For each kind of request, functions that get the next right answers and give what is sent instead."""
        self.has_next_pages, self.most_at_once, self.signature = False, 10**6, 0
        self.has_map, self.listed_share, self.folder, self.day, self.claimed_bytes = True, 1, "", "260101", {}
        self._tiles, self._drawing = {}, threading.Lock()
        self._servers = [make_server("127.0.0.1", 0, self._serve, threaded=True) for _ in range(2)]
        self.api, self.cdn = (f"http://127.0.0.1:{server.port}" for server in self._servers)
        for server in self._servers:
            threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()

    def stop(self):
        for server in self._servers:
            server.shutdown()
            server.server_close()

    def environment(self):
        names = ("nominatim", "geofabrik", "panoramax", "mapillary")
        return {f"GARNER_{name.upper()}_URL": f"{self.api}/{name}" for name in names} | {"MAPILLARY_TOKEN": TOKEN}

    def add_photo(
        self, image_id, lon, lat, *, year=2020, is_pano=False, licence="CC-BY-SA-4.0", author="ann", size=None, omit=()
    ):
        """`size` is the original's. Without one, every link gives the same tiny baseline JPEG, which is quick to make.

        `omit` names fields that the services leave out of their answers.
        """
        self.photos[image_id] = {"id": image_id, "lon": lon, "lat": lat, "year": year, "is_pano": is_pano}
        self.photos[image_id] |= {"licence": licence, "author": author, "size": size, "omit": omit}

    def counts(self):
        return Counter(kind for kind, _, _ in self.requests)

    def _serve(self, environ, start_response):
        request = Request(environ)
        kind, _, rest = request.path[1:].partition("/")
        response = getattr(self, f"_{kind}")(request, rest)
        if rest.endswith(".pbf"):
            kind = "size" if request.method == "HEAD" else "latest" if "-latest" in rest else "extract"
        self.requests.append((kind, request, time.monotonic()))
        if self.faults[kind]:
            response = self.faults[kind].pop(0)(response)
        return response(environ, start_response)

    def _nominatim(self, request, rest):
        if not request.user_agent.string.startswith("garner-ray"):
            return Response("Access blocked", 403)
        features = [
            {
                "type": "Feature",
                "properties": {"display_name": f"{request.args['q']}, Nowhere", "category": category},
                "geometry": (shape if request.args.get("polygon_geojson") == "1" else shape.centroid).__geo_interface__,
            }
            for category, shape in self.places.get(request.args["q"], [])
        ]
        return answer({"type": "FeatureCollection", "features": features})

    def _geofabrik(self, request, rest):
        folder = f"{self.api}/geofabrik/{self.folder}"
        if rest == "index-v1.json":
            features = [
                {
                    "type": "Feature",
                    "properties": {"id": name, "urls": {"pbf": f"{folder}{name}-latest.osm.pbf"}}
                    | ({"parent": self.parents[name]} if name in self.parents else {}),
                    "geometry": outline.__geo_interface__,
                }
                for name, (outline, _) in self.extracts.items()
            ]
            return answer({"type": "FeatureCollection", "features": features})
        if not (found := re.fullmatch(rf"{self.folder}([\w-]+)-(latest|[0-9]+)(\.osm\.pbf.*)", rest)):
            return Response("", 404)
        name, day, ending = found.groups()
        if day == "latest":
            # The checksum beside `-latest` is of the day before.
            dated = {"Location": f"{folder}{name}-{self.day}{ending}"}
            return Response("0" * 32) if ending.endswith(".md5") else Response("", 307, dated)
        if request.method == "HEAD" and name in self.claimed_bytes:
            return Response(iter([]), headers={"Content-Length": self.claimed_bytes[name]})
        data = self.extracts[name][1]
        digest = hashlib.md5(data).hexdigest()
        if rest.endswith(".md5"):
            return Response(f"{digest}  {rest.removesuffix('.md5')}\n")
        response = Response(data)
        response.set_etag(digest)
        return response.make_conditional(request, accept_ranges=True, complete_length=len(data))

    def _within(self, request):
        box = shapely.box(*map(float, request.args["bbox"].split(",")))
        return [photo for photo in self.photos.values() if shapely.intersects_xy(box, photo["lon"], photo["lat"])]

    def _page(self, request, found, default_limit):
        start, limit = int(request.args.get("after", 0)), int(request.args.get("limit", default_limit))
        following = f"{request.base_url}?{urlencode({**request.args, 'after': start + limit})}"
        return found[start : start + limit], following if self.has_next_pages and found[start + limit :] else None

    def _link(self, image_id, **options):
        return f"{self.cdn}/picture/?{urlencode({'id': image_id, 'signature': self.signature} | options)}"

    def _drawn_map(self):
        rows = [
            {
                "id": one["id"],
                "ts": f"{one['year']}-01-01 00:00:00+00",
                "type": None if "type" in one["omit"] else "equirectangular" if one["is_pano"] else "flat",
            }
            for one in self.photos.values()
        ]
        points = [shapely.Point(one["lon"], one["lat"]) for one in self.photos.values()]
        with tempfile.TemporaryDirectory() as folder:
            options = {"MINZOOM": 15, "MAXZOOM": 15, "COMPRESS": "NO", "TILE_EXTENSION": "mvt"}
            pictures = gpd.GeoDataFrame(rows, geometry=points, crs=4326).to_crs(3857)
            pictures.to_file(f"{folder}/map", driver="MVT", layer="pictures", dataset_options=options)
            return {str(tile.relative_to(folder)): tile.read_bytes() for tile in Path(folder).rglob("*.mvt")}

    def _panoramax(self, request, rest):
        if rest.startswith("map/"):
            with self._drawing:
                if self.has_map and self.photos and tuple(self.photos) not in self._tiles:
                    self._tiles[tuple(self.photos)] = self._drawn_map()
            return Response(self._tiles.get(tuple(self.photos), {}).get(rest, b""), 200 if self.has_map else 404)
        by_id = [self.photos[name] for name in request.args.get("ids", "").split(",") if name in self.photos]
        page, following = self._page(request, by_id if "ids" in request.args else self._within(request), 10)
        items = [
            {
                "type": "Feature",
                "id": photo["id"],
                "geometry": {"type": "Point", "coordinates": [photo["lon"], photo["lat"]]},
                "providers": [{"name": photo["author"], "roles": ["producer"]}],
                "properties": {
                    "datetime": f"{photo['year']}-01-01T00:00:00+00:00",
                    "license": photo["licence"],
                    "pers:interior_orientation": {}
                    if "field_of_view" in photo["omit"]
                    else {"field_of_view": 360 if photo["is_pano"] else 70},
                },
                "assets": {
                    name: {"href": self._link(photo["id"], width=width), "roles": [role], "type": "image/jpeg"}
                    for name, role, width in (("hd", "data", 0), ("sd", "visual", 2048), ("thumb", "thumbnail", 500))
                    if name not in photo["omit"]
                },
            }
            for photo in page
        ]
        links = [{"rel": "root", "href": self.api}] + [{"rel": "next", "href": following}] * bool(following)
        return answer({"type": "FeatureCollection", "features": items, "links": links})

    def _image(self, request, photo):
        known = {
            "geometry": {"type": "Point", "coordinates": [photo["lon"], photo["lat"]]},
            "camera_type": "spherical" if photo["is_pano"] else "perspective",
            "captured_at": (photo["year"] - 1970) * 31_557_600_000,
            "creator": {"username": photo["author"], "id": "1"},
            "is_pano": photo["is_pano"],
        } | {f"thumb_{width}_url": self._link(photo["id"], width=width, progressive=1) for width in (256, 1024, 2048)}
        sent = set(request.args["fields"].split(",")) - set(photo["omit"])
        return {"id": photo["id"]} | {name: value for name, value in known.items() if name in sent}

    def _mapillary(self, request, rest):
        if request.headers.get("Authorization") != f"OAuth {TOKEN}":
            return graph_error(400, 190, f"Invalid OAuth access token {request.headers.get('Authorization')}")
        if rest != "images":
            if rest not in self.photos:
                return graph_error(400, 100, f"Unsupported get request. Object with ID '{quote(rest)}' does not exist")
            return answer(self._image(request, self.photos[rest]))
        west, south, east, north = map(float, request.args["bbox"].split(","))
        if (east - west) * (north - south) > 0.01:
            return graph_error(500, 1, "An unknown error occurred")
        if len(found := self._within(request)) > self.most_at_once:
            return overloaded(None)
        found = found[: max(3, int(self.listed_share * len(found)))]
        page, following = self._page(request, found, 2000)
        paging = {"paging": {"next": following}} if following else {}
        return answer({"data": [self._image(request, photo) for photo in page]} | paging)

    def _picture(self, request, rest):
        if request.args["signature"] != str(self.signature):
            return Response("URL signature expired", 403)
        image_id = request.args["id"]
        if not (size := self.photos.get(image_id, {}).get("size")):
            return Response(jpeg(image_id), content_type="image/jpeg")
        width = int(request.args["width"]) or size[0]
        data = jpeg(image_id, (width, round(size[1] * width / size[0])), progressive="progressive" in request.args)
        return Response(data, content_type="image/jpeg")


def cut_off(response):
    """Promises the whole body, and hangs up halfway."""
    data = response.get_data()
    return Response(iter([data[: len(data) // 2]]), response.status, response.headers)


def status(code, **headers):
    return lambda _: Response("", code, headers)


def trickle(response):
    def drops():
        for byte in response.get_data()[:600]:
            time.sleep(0.05)
            yield bytes([byte])

    return Response(drops(), response.status, response.headers)
