"""What fetch-svi asks of a service of street photos."""

import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from garner_ray.web import Client

Box = tuple[float, float, float, float]
"""West, south, east, north."""

NOT_YET_KNOWN = ""
"""The licence of a photo that has been listed but not described."""
SMALLEST_BOX_DEGREES = 1e-5
_OPEN_LICENCE = re.compile(r"(cc0|cc-by|cc-by-sa|etalab|odbl|odc-by|pddl)-[0-9]", re.IGNORECASE)


class Photo(NamedTuple):
    image_id: str
    lon: float
    lat: float
    is_pano: bool | None
    captured_at: str | None
    licence: str | None
    author: str | None
    link: str | None


class Service:
    name: str
    usual_requests_per_s: float
    client: Client

    def list_box(self, box: Box) -> list[Photo]:
        """All that lie in it."""
        raise NotImplementedError

    def describe(self, image_ids: Sequence[str]) -> list[Photo]:
        """For photos whose licence is `NOT_YET_KNOWN`. It leaves out any that have been withdrawn."""
        raise NotImplementedError

    def fresh_link(self, image_id: str, *, is_flat: bool = False) -> str | None:
        """A link to the smallest size that is large enough to store, or None if the photo has been withdrawn."""
        raise NotImplementedError


def is_open(licence: str | None) -> bool:
    return bool(_OPEN_LICENCE.match(licence or ""))


def as_bbox(box: Box) -> str:
    return ",".join(f"{side:.8f}" for side in box)


def as_text(value: object) -> str | None:
    return None if value is None else str(value)


def quarters(box: Box) -> list[Box]:
    west, south, east, north = box
    lon, lat = (west + east) / 2, (south + north) / 2
    return [(w, s, e, n) for w, e in ((west, lon), (lon, east)) for s, n in ((south, lat), (lat, north))]


def all_pages(client: Client, first: Any, read: Callable[[Any], tuple[list[Photo], str | None]]) -> list[Photo]:
    """Neither service promises a next page for a box, but one that is offered is followed."""
    page, link = read(first)
    photos, followed = list(page), set()
    while page and link and link not in followed:
        followed.add(link)
        page, link = read(client.json(link))
        photos += page
    return photos
