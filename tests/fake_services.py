"""Loopback stand-ins for Nominatim, Geofabrik, Panoramax and Mapillary, after each one's API documentation.

Panoramax's search gives at most `limit` items and no next page, though STAC allows one. Mapillary's gives at most
2,000, takes boxes under 0.01 degrees, reports errors as Meta's Graph API does, and signs links that expire.
"""

import hashlib
import io
import json
import threading
import time
from collections import Counter, defaultdict
from urllib.parse import quote, urlencode

import shapely
from werkzeug import Request, Response
from werkzeug.serving import make_server

from tests.made_up import picture

TOKEN = "MLY|1234|made-up-secret"


def answer(value, status=200, **headers):
    return Response(json.dumps(value), status, headers, content_type="application/json")


def graph_error(status, code, message):
    return answer({"error": {"message": message, "type": "OAuthException", "code": code}}, status)


def jpeg(image_id):
    encoded = io.BytesIO()
    picture(list(image_id.encode())).save(encoded, "JPEG")
    return encoded.getvalue()


class FakeServices:
    """The APIs on one port, and the pictures on another, as on a CDN."""

    def __init__(self):
        self.places, self.extracts, self.photos = {}, {}, {}
        self.requests = []
        self.faults = defaultdict(list)
        """For each kind of request, functions that get the next right answers and give what is sent instead."""
        self.has_next_pages, self.most_at_once, self.signature = False, 10**6, 0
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

    def add_photo(self, image_id, lon, lat, *, year=2020, is_pano=False, licence="CC-BY-SA-4.0", author="ann"):
        self.photos[image_id] = {"id": image_id, "lon": lon, "lat": lat, "year": year, "is_pano": is_pano}
        self.photos[image_id] |= {"licence": licence, "author": author}

    def counts(self):
        return Counter(kind for kind, _, _ in self.requests)

    def _serve(self, environ, start_response):
        request = Request(environ)
        kind, _, rest = request.path[1:].partition("/")
        response = getattr(self, f"_{kind}")(request, rest)
        kind = "extract" if rest.endswith(".pbf") else kind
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
                "properties": {"display_name": f"{request.args['q']}, Nowhere"},
                "geometry": (shape if request.args.get("polygon_geojson") == "1" else shape.centroid).__geo_interface__,
            }
            for shape in self.places.get(request.args["q"], [])
        ]
        return answer({"type": "FeatureCollection", "features": features})

    def _geofabrik(self, request, rest):
        if rest == "index-v1.json":
            features = [
                {
                    "type": "Feature",
                    "properties": {"id": name, "urls": {"pbf": f"{self.api}/geofabrik/{name}-latest.osm.pbf"}},
                    "geometry": outline.__geo_interface__,
                }
                for name, (outline, _) in self.extracts.items()
            ]
            return answer({"type": "FeatureCollection", "features": features})
        data = self.extracts[rest.partition("-latest")[0]][1]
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

    def _link(self, image_id):
        return f"{self.cdn}/picture/?{urlencode({'id': image_id, 'signature': self.signature})}"

    def _panoramax(self, request, rest):
        by_id = [self.photos[name] for name in request.args.getlist("ids") if name in self.photos]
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
                    "pers:interior_orientation": {"field_of_view": 360 if photo["is_pano"] else 70},
                },
                "assets": {"sd": {"href": self._link(photo["id"]), "roles": ["visual"], "type": "image/jpeg"}},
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
            "thumb_2048_url": self._link(photo["id"]),
        }
        return {"id": photo["id"]} | {name: known[name] for name in request.args["fields"].split(",") if name in known}

    def _mapillary(self, request, rest):
        if request.headers.get("Authorization") != f"OAuth {TOKEN}":
            return graph_error(400, 190, f"Invalid OAuth access token {request.headers.get('Authorization')}")
        if rest != "images":
            if rest not in self.photos:
                return graph_error(400, 100, f"Unsupported get request. Object with ID '{quote(rest)}' does not exist")
            return answer(self._image(request, self.photos[rest]))
        west, south, east, north = map(float, request.args["bbox"].split(","))
        if max(east - west, north - south) >= 0.01:
            return graph_error(400, -1, "Bounding box area is too large")
        if len(found := self._within(request)) > self.most_at_once:
            return graph_error(500, 1, "Please reduce the amount of data you're asking for, then retry your request")
        page, following = self._page(request, found, 2000)
        paging = {"paging": {"next": following}} if following else {}
        return answer({"data": [self._image(request, photo) for photo in page]} | paging)

    def _picture(self, request, rest):
        if request.args["signature"] != str(self.signature):
            return Response("URL signature expired", 403)
        return Response(jpeg(request.args["id"]), content_type="image/jpeg")


def cut_off(response):
    """Promises the whole body, and hangs up halfway."""
    data = response.get_data()
    return Response(iter([data[: len(data) // 2]]), response.status, response.headers)


def status(code, **headers):
    return lambda _: Response("", code, headers)
