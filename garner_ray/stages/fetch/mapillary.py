"""A client for version 4 of Mapillary's API. Links expire, so each is requested just before it is used."""

import json
import logging
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from typing import Any
from urllib.parse import quote

from garner_ray import web
from garner_ray.errors import GarnerError
from garner_ray.stages.fetch import services
from garner_ray.stages.fetch.reducing import FLAT_PX, PANORAMA_PX
from garner_ray.stages.fetch.services import SMALLEST_BOX_DEGREES, Box, Photo, Service, as_text

log = logging.getLogger(__name__)

TOKEN_VARIABLE = "MAPILLARY_TOKEN"
_LICENCE = "CC-BY-SA-4.0"  # Mapillary's terms give it to every photo.
_TOO_MUCH_DATA = 413
_STATUS_OF_GRAPH_CODE = {1: 500, 2: 500, 4: 429, 17: 429, 100: 404, 190: 401}
_ATTEMPTS_BEFORE_SPLITTING = 4
# If a box this small fails, the server is busy, and splitting the box would not help.
_SMALL_BOX_DEGREES = 0.003


def _graph_status(status: int, body: bytes) -> int:
    """Return a response's real HTTP status. Meta's Graph API puts errors in the body, even with HTTP 200."""
    with suppress(ValueError, LookupError, TypeError, AttributeError, RecursionError):
        error = json.loads(body)["error"]
        if "reduce the amount of data" in error.get("message", ""):
            return _TOO_MUCH_DATA
        return _STATUS_OF_GRAPH_CODE.get(error.get("code"), max(status, 400))
    return status


def _is_panorama(image: dict[str, Any]) -> bool | None:
    """Whether either of a photo's two fields marks it as a panorama, or None if both are missing."""
    camera = image.get("camera_type")
    flag = image.get("is_pano")
    if not camera and flag is None:
        return None
    return bool(flag) or camera in ("spherical", "equirectangular")


class Mapillary(Service):
    """Lists photos by searching boxes, which it splits until their lists look complete."""

    name = "Mapillary"
    usual_requests_per_s = 100
    PAGE = 2000
    _FIELDS = "id,geometry,computed_geometry,camera_type,is_pano,captured_at,creator"

    def __init__(self, credentials: Mapping[str, str], limiter: web.RateLimiter) -> None:
        headers = {"Authorization": f"OAuth {credentials['token']}"}
        self.client = web.Client(credentials["url"], limiter, headers, _graph_status)

    @staticmethod
    def credentials() -> dict[str, str]:
        token = os.environ.get(TOKEN_VARIABLE, "").strip()
        if not re.fullmatch(r"[!-~]+", token):
            raise GarnerError(
                f"Mapillary needs a client token in {TOKEN_VARIABLE}. Register an application at "
                "mapillary.com/dashboard/developers to get one, or choose another --source."
            )
        return {"url": web.service_url("mapillary", "https://graph.mapillary.com"), "token": token}

    @contextmanager
    def _translating_errors(self) -> Iterator[None]:
        try:
            with web.parsing_response(self.name):
                yield
        except web.RefusedError as error:
            if error.status in (401, 403):
                raise GarnerError(f"Mapillary refused the token in {TOKEN_VARIABLE}. Check it, or renew it.") from None
            raise

    @staticmethod
    def _photo(image: dict[str, Any]) -> Photo:
        lon, lat, *_ = (image.get("computed_geometry") or image["geometry"])["coordinates"]
        captured_at = None
        with suppress(KeyError, TypeError, ValueError, OverflowError):
            captured_at = datetime.fromtimestamp(image["captured_at"] / 1000, UTC).isoformat(timespec="seconds")
        return Photo(
            image_id=str(image["id"]),
            lon=float(lon),
            lat=float(lat),
            is_pano=_is_panorama(image),
            captured_at=captured_at,
            licence=_LICENCE,
            author=as_text((image.get("creator") or {}).get("username")),
            link=None,
        )

    def _page(self, page: dict[str, Any]) -> tuple[list[Photo], str | None]:
        return [self._photo(image) for image in page["data"]], (page.get("paging") or {}).get("next")

    def _search(self, box: Box) -> tuple[list[Photo], bool]:
        """Return a box's photos, and whether they are few enough to be complete. Retry with lower limits if told to."""
        url = f"{self.client.base}/images"
        limits = [self.PAGE]

        def attempt() -> bytes:
            try:
                query = {"bbox": services.as_bbox(box), "fields": self._FIELDS, "limit": limits[-1]}
                return self.client.once(url, self.client.checked_body, query)
            except web.RefusedError as error:
                if error.status != _TOO_MUCH_DATA:
                    raise
                limits.append(max(limits[-1] // 2, self.PAGE // 16, 1))
                raise web.TransientError("it is overloaded") from None

        may_split = box[2] - box[0] > _SMALL_BOX_DEGREES
        try:
            first = self.client.retrying(url, attempt, attempts=_ATTEMPTS_BEFORE_SPLITTING if may_split else None)
        except web.UnreachableError:
            if may_split and not self.client.stopping.is_set():
                return [], False
            raise
        photos = services.all_pages(self.client, web.parse_json(first, url), self._page)
        return photos, len(photos) <= limits[-1] // 8

    def _list(self, boxes: list[Box], known: dict[str, Photo], had_new: bool = False) -> None:
        """Add the boxes' photos to `known`. A list may silently fall short, so split until two splits add none."""
        answers = [self._search(box) for box in boxes]
        before = len(known)
        known.update((photo.image_id, photo) for photos, _ in answers for photo in photos)
        has_new = len(known) > before
        for box, (photos, are_few) in zip(boxes, answers, strict=True):
            may_have_more = not are_few or (photos and (has_new or had_new))
            if may_have_more and box[2] - box[0] > SMALLEST_BOX_DEGREES:
                self._list(services.quarters(box), known, has_new)
            elif not are_few:
                log.warning(f"Mapillary may list only some of the photos at lon {box[0]:.5f}, lat {box[1]:.5f}")

    def list_box(self, box: Box) -> list[Photo]:
        known: dict[str, Photo] = {}
        with self._translating_errors():
            self._list([box], known)
        return list(known.values())

    def fresh_link(self, image_id: str, *, is_flat: bool = False) -> str | None:
        widths_px = [FLAT_PX, PANORAMA_PX] if is_flat else [PANORAMA_PX]
        sizes = [f"thumb_{width}_url" for width in widths_px]
        with self._translating_errors():
            try:
                image = self.client.json(f"{self.client.base}/{quote(image_id, safe='')}", {"fields": ",".join(sizes)})
            except web.RefusedError as error:
                if error.status == 404:
                    return None
                raise
            return next((str(image[size]) for size in sizes if image.get(size)), None)


SERVICE = Mapillary
