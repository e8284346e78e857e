"""Version 4 of Mapillary's API. Links expire, so each is asked for just before it is used."""

import json
import logging
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from typing import Any
from urllib.parse import quote

from garner_ray.errors import GarnerError
from garner_ray.stages.fetch.reducing import FLAT_PX, PANORAMA_PX
from garner_ray.stages.fetch.services import (
    SMALLEST_BOX_DEGREES,
    Box,
    Photo,
    Service,
    all_pages,
    as_bbox,
    as_text,
    quarters,
)
from garner_ray.web import (
    Client,
    RateLimiter,
    RefusedError,
    TransientError,
    UnreachableError,
    expecting,
    parsed,
    service_url,
)

log = logging.getLogger(__name__)

TOKEN_VARIABLE = "MAPILLARY_TOKEN"
_TOO_MUCH = 413
_ATTEMPTS_BEFORE_SPLITTING = 4
# A box this small is not too heavy, so the server must be busy.
_LIGHT_BOX_DEGREES = 0.003


def _graph_status(status: int, body: bytes) -> int:
    """Meta's Graph API tells these apart in the body alone, and may send them with HTTP 200."""
    with suppress(ValueError, LookupError, TypeError, AttributeError, RecursionError):
        error = json.loads(body)["error"]
        if "reduce the amount of data" in error.get("message", ""):
            return _TOO_MUCH
        return {1: 500, 2: 500, 4: 429, 17: 429, 100: 404, 190: 401}.get(error.get("code"), max(status, 400))
    return status


def _is_panorama(image: dict[str, Any]) -> bool | None:
    """Either of two fields can say so. None if both are missing."""
    camera, flag = image.get("camera_type"), image.get("is_pano")
    if not camera and flag is None:
        return None
    return bool(flag) or camera in ("spherical", "equirectangular")


class Mapillary(Service):
    name, usual_requests_per_s = "Mapillary", 100
    PAGE = 2000
    _FIELDS = "id,geometry,computed_geometry,camera_type,is_pano,captured_at,creator"

    def __init__(self, access: Mapping[str, str], turns: RateLimiter) -> None:
        self.client = Client(access["url"], turns, {"Authorization": f"OAuth {access['token']}"}, _graph_status)

    @staticmethod
    def credentials() -> dict[str, str]:
        if not re.fullmatch(r"[!-~]+", token := os.environ.get(TOKEN_VARIABLE, "").strip()):
            raise GarnerError(
                f"Mapillary needs a client token in {TOKEN_VARIABLE}. Register an application at "
                "mapillary.com/dashboard/developers to get one, or choose another --source."
            )
        return {"url": service_url("mapillary", "https://graph.mapillary.com"), "token": token}

    @contextmanager
    def _asking(self) -> Iterator[None]:
        try:
            with expecting(self.name):
                yield
        except RefusedError as error:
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
            str(image["id"]),
            float(lon),
            float(lat),
            is_pano=_is_panorama(image),
            captured_at=captured_at,
            licence="CC-BY-SA-4.0",  # Mapillary's terms give it to every photo.
            author=as_text((image.get("creator") or {}).get("username")),
            link=None,
        )

    def _page(self, page: dict[str, Any]) -> tuple[list[Photo], str | None]:
        return [self._photo(image) for image in page["data"]], (page.get("paging") or {}).get("next")

    def _ask(self, box: Box) -> tuple[list[Photo], bool]:
        """Some photos, and whether they are few enough to be all. When told to reduce, it waits and asks for fewer."""
        url, limits = f"{self.client.base}/images", [self.PAGE]

        def attempt() -> bytes:
            try:
                query = {"bbox": as_bbox(box), "fields": self._FIELDS, "limit": limits[-1]}
                return self.client.once(url, self.client.whole, query)
            except RefusedError as error:
                if error.status != _TOO_MUCH:
                    raise
                limits.append(max(limits[-1] // 2, self.PAGE // 16, 1))
                raise TransientError("it is overloaded") from None

        may_split = box[2] - box[0] > _LIGHT_BOX_DEGREES
        try:
            first = self.client.retrying(url, attempt, attempts=_ATTEMPTS_BEFORE_SPLITTING if may_split else None)
        except UnreachableError:
            if may_split and not self.client.stopping.is_set():
                return [], False
            raise
        photos = all_pages(self.client, parsed(first, url), self._page)
        return photos, len(photos) <= limits[-1] // 8

    def _list(self, boxes: list[Box], known: dict[str, Photo], had_new: bool = False) -> None:
        """A list can fall short with no sign of it. So a box is split until two splits in a row show nothing new."""
        answers, before = [self._ask(box) for box in boxes], len(known)
        known.update((photo.image_id, photo) for photos, _ in answers for photo in photos)
        has_new = len(known) > before
        for box, (photos, are_few) in zip(boxes, answers, strict=True):
            if box[2] - box[0] > SMALLEST_BOX_DEGREES and (not are_few or (photos and (has_new or had_new))):
                self._list(quarters(box), known, has_new)
            elif not are_few:
                log.warning(f"Mapillary may list only some of the photos at lon {box[0]:.5f}, lat {box[1]:.5f}")

    def list_box(self, box: Box) -> list[Photo]:
        known: dict[str, Photo] = {}
        with self._asking():
            self._list([box], known)
        return list(known.values())

    def fresh_link(self, image_id: str, *, is_flat: bool = False) -> str | None:
        sizes = [f"thumb_{px}_url" for px in ([FLAT_PX, PANORAMA_PX] if is_flat else [PANORAMA_PX])]
        with self._asking():
            try:
                image = self.client.json(f"{self.client.base}/{quote(image_id, safe='')}", {"fields": ",".join(sizes)})
            except RefusedError as error:
                if error.status == 404:
                    return None
                raise
            return next((str(image[size]) for size in sizes if image.get(size)), None)


SERVICE = Mapillary
