"""A client for Panoramax, a STAC API. The default URL searches every instance of the federation."""

import logging
import math
import tempfile
from collections.abc import Mapping, Sequence
from functools import lru_cache
from itertools import product
from typing import Any

from garner_ray.stages.fetch import services
from garner_ray.stages.fetch.services import NOT_YET_KNOWN, SMALLEST_BOX_DEGREES, Box, Photo, Service, as_text
from garner_ray.web import Client, RateLimiter, RefusedError, parsing_response, service_url

log = logging.getLogger(__name__)

# The map shows single photos from this zoom on.
_ZOOM = 15
_IS_PANORAMA = {"equirectangular": True, "flat": False}


def _map_tile(lon: float, lat: float) -> tuple[int, int]:
    """Return the column and row of the Web Mercator tile that holds a position."""
    down = 0.5 - math.asinh(math.tan(math.radians(lat))) / (2 * math.pi)
    x, y = (min(max(int(share * 2**_ZOOM), 0), 2**_ZOOM - 1) for share in (lon / 360 + 0.5, down))
    return x, y


def _photos_in_tile(tile: bytes, x: int, y: int) -> list[Photo]:
    import pyogrio

    with tempfile.NamedTemporaryFile(suffix=".mvt") as file:
        file.write(tile)
        file.flush()
        try:
            if not tile or "pictures" not in pyogrio.list_layers(file.name)[:, 0]:
                return []
            found = pyogrio.read_dataframe(file.name, layer="pictures", X=x, Y=y, Z=_ZOOM, METADATA_FILE="")
        except RuntimeError as error:
            raise ValueError("not a vector tile") from error
    points = found.set_crs(3857, allow_override=True).to_crs(4326).representative_point()
    facts = found.reindex(columns=["ts", "type"]).astype(object).fillna("").to_numpy()
    return [
        Photo(
            image_id=str(name),
            lon=lon,
            lat=lat,
            is_pano=_IS_PANORAMA.get(kind),
            captured_at=as_text(taken) or None,
            licence=NOT_YET_KNOWN,
            author=None,
            link=None,
        )
        for name, lon, lat, (taken, kind) in zip(found["id"], points.x, points.y, facts, strict=True)
    ]


class Panoramax(Service):
    """Lists photos from map tiles, and searches only for the chosen ones: a search costs 100 times the bytes."""

    name = "Panoramax"
    usual_requests_per_s = 10
    PAGE = 10_000

    def __init__(self, credentials: Mapping[str, str], limiter: RateLimiter) -> None:
        self.client = Client(credentials["url"], limiter)
        self._has_map = True
        self._on_map = lru_cache(64)(self._read_map)

    @staticmethod
    def credentials() -> dict[str, str]:
        return {"url": service_url("panoramax", "https://api.panoramax.xyz/api")}

    @staticmethod
    def _photo(item: dict[str, Any]) -> Photo:
        facts = item["properties"]
        lon, lat, *_ = item["geometry"]["coordinates"]
        view_degrees = (facts.get("pers:interior_orientation") or {}).get("field_of_view")
        producers = [who["name"] for who in item.get("providers") or [] if "producer" in who.get("roles", [])]
        return Photo(
            str(item["id"]),
            float(lon),
            float(lat),
            is_pano=None if view_degrees is None else view_degrees == 360,
            captured_at=as_text(facts.get("datetime")),
            licence=as_text(facts.get("license")),
            author=", ".join(dict.fromkeys(producers)) or as_text(facts.get("geovisio:producer")),
            link=as_text((item["assets"].get("sd") or item["assets"].get("hd") or {}).get("href")),
        )

    def _page(self, page: dict[str, Any]) -> tuple[list[Photo], str | None]:
        link = next((link["href"] for link in page.get("links", []) if link["rel"] == "next"), None)
        return [self._photo(item) for item in page["features"]], link

    def _search(self, **query: Any) -> list[Photo]:
        return services.all_pages(self.client, self.client.json(f"{self.client.base}/search", query), self._page)

    def _search_box(self, box: Box) -> list[Photo]:
        photos = self._search(bbox=services.as_bbox(box), limit=self.PAGE)
        if len(photos) != self.PAGE:
            return photos
        if box[2] - box[0] < SMALLEST_BOX_DEGREES:
            log.warning(f"Panoramax lists only some of the photos at lon {box[0]:.5f}, lat {box[1]:.5f}")
            return photos
        return [photo for quarter in services.quarters(box) for photo in self._search_box(quarter)]

    def _read_map(self, x: int, y: int) -> list[Photo]:
        return _photos_in_tile(self.client.read(f"{self.client.base}/map/{_ZOOM}/{x}/{y}.mvt"), x, y)

    def list_box(self, box: Box) -> list[Photo]:
        west, south, east, north = box
        left, top = _map_tile(west, north)
        right, bottom = _map_tile(east, south)
        with parsing_response(self.name):
            try:
                tiles = product(range(left, right + 1), range(top, bottom + 1)) if self._has_map else ()
                photos = [photo for tile in tiles for photo in self._on_map(*tile)]
            except RefusedError:
                log.info("This Panoramax serves no map of its photos, so they are listed by search, which is slower")
                self._has_map = False
            if not self._has_map:
                return self._search_box(box)
        return [photo for photo in photos if west <= photo.lon <= east and south <= photo.lat <= north]

    def describe(self, image_ids: Sequence[str]) -> list[Photo]:
        with parsing_response(self.name):
            return self._search(ids=",".join(image_ids), limit=len(image_ids))

    def fresh_link(self, image_id: str, *, is_flat: bool = False) -> str | None:
        """Return the link to the 2,048-pixel `sd` picture. The only smaller one is a thumbnail of 500 pixels."""
        return next((photo.link for photo in self.describe([image_id])), None)


SERVICE = Panoramax
