"""The interface that a service of street photos implements, and helpers for implementing it."""

import re
from collections.abc import Callable, Generator, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

from garner_ray.web import Client, RateLimiter

T = TypeVar("T")
Box = tuple[float, float, float, float]
"""A bounding box in degrees: west, south, east, north."""

NOT_YET_KNOWN = ""
"""The licence of a photo that has been listed but not described."""
SMALLEST_BOX_DEGREES = 1e-5
THREADS = 8
_OPEN_LICENCE = re.compile(r"(cc0|cc-by|cc-by-sa|etalab|odbl|odc-by|pddl)-[0-9]", re.IGNORECASE)


class Photo(NamedTuple):
    """What a service says of one photo. A field is None where it does not say."""

    image_id: str
    lon: float
    lat: float
    is_pano: bool | None
    captured_at: str | None
    licence: str | None
    author: str | None
    link: str | None


class Service:
    """The base class of the clients that list a service's photos and give links to them."""

    name: str
    usual_requests_per_s: float
    client: Client

    def __init__(self, credentials: Mapping[str, str], limiter: RateLimiter) -> None:
        raise NotImplementedError

    @staticmethod
    def credentials() -> dict[str, str]:
        """Return the service's URL and any token. They come from the driver's environment, and are never stored."""
        raise NotImplementedError

    def list_box(self, box: Box) -> list[Photo]:
        """Return all the photos that lie in the box."""
        raise NotImplementedError

    def describe(self, image_ids: Sequence[str]) -> list[Photo]:
        """Return the full records of photos whose licence is `NOT_YET_KNOWN`, except any that were withdrawn."""
        raise NotImplementedError

    def fresh_link(self, image_id: str, *, is_flat: bool = False) -> str | None:
        """Return a link to the smallest size that is large enough to store, or None if the photo was withdrawn."""
        raise NotImplementedError

    def in_threads(self, request: Callable[[Any], T], items: Iterable[Any]) -> Generator[T, None, None]:
        """Yield `request(item)` for each item, in order. An error or an interrupt stops every thread's retries."""
        with ThreadPoolExecutor(THREADS) as pool:
            try:
                yield from pool.map(request, items)
            except BaseException:
                self.client.stopping.set()
                raise


@dataclass(frozen=True)
class Access:
    """All that a task needs to open a service."""

    kind: type[Service]
    credentials: dict[str, str] = field(repr=False)
    limiter: RateLimiter

    def open(self) -> Service:
        """Return a new client of the service, which keeps to the shared rate limit."""
        return self.kind(self.credentials, self.limiter)


def is_open(licence: str | None) -> bool:
    """Whether a licence's name, such as `CC-BY-SA-4.0`, is that of one which allows any use with credit."""
    return bool(_OPEN_LICENCE.match(licence or ""))


def as_bbox(box: Box) -> str:
    """Return a box as the text `west,south,east,north`, for a query."""
    return ",".join(f"{side:.8f}" for side in box)


def as_text(value: object) -> str | None:
    """Return a value as a string, but leave None as it is."""
    return None if value is None else str(value)


def quarters(box: Box) -> list[Box]:
    """Split a box into four equal ones."""
    west, south, east, north = box
    lon = (west + east) / 2
    lat = (south + north) / 2
    return [(w, s, e, n) for w, e in ((west, lon), (lon, east)) for s, n in ((south, lat), (lat, north))]


def all_pages(client: Client, first: Any, read: Callable[[Any], tuple[list[Photo], str | None]]) -> list[Photo]:
    """Return the photos of the page `first` and of every next page. `read` gives a page's photos and next link."""
    page, link = read(first)
    photos = list(page)
    followed = set()
    while page and link and link not in followed:
        followed.add(link)
        page, link = read(client.json(link))
        photos += page
    return photos
