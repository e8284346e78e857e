"""fetch-svi. The driver lists the photos. On a cluster, its workers download them within one rate limit."""

import logging
import re
from collections import Counter
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial
from typing import Any, TypeVar

import pandas as pd
import pyarrow as pa

from garner_ray.errors import GarnerError
from garner_ray.geo.lines import road_lines
from garner_ray.printing import Progress
from garner_ray.runtime.cluster import Cluster
from garner_ray.stages.fetch import FetchSettings
from garner_ray.stages.fetch.access import Access, access_to
from garner_ray.stages.fetch.reducing import as_stored
from garner_ray.stages.fetch.services import NOT_YET_KNOWN, Photo, Service, is_open
from garner_ray.stages.fetch.thinning import Streets, tile_box
from garner_ray.store import files
from garner_ray.store.city import StageStore
from garner_ray.store.manifest import Receipt, Shards, checksum, fingerprint
from garner_ray.vision.pictures import BadPictureError
from garner_ray.web import Pace, RefusedError, Turns, UnreachableError

log = logging.getLogger(__name__)
T = TypeVar("T")

_LISTED = pa.schema(
    dict.fromkeys(Photo._fields, pa.string()) | {"lon": pa.float64(), "lat": pa.float64(), "is_pano": pa.bool_()}
)
_DESCRIBED = ["licence", "author", "link"]
_THREADS = 8
_AT_ONCE = 256
# As many ids as fit an address.
_DESCRIBED_AT_ONCE = 50
_ATTEMPTS_FOR_A_PHOTO = 4
# So many failures in a row mean that the connection is gone, not the photos.
_MOST_FAILURES_IN_A_ROW = 64
_STORED, _WITHDRAWN, _UNAVAILABLE = "photos", "photos_withdrawn", "photos_unavailable"


Question = Callable[[Any], list[Photo]]
Wanted = tuple[str, str | None, bool | None, str]
"""A photo's id, its link and whether it is a panorama if those are known, and its path below the city."""


def _in_threads(service: Service, work: Callable[[Any], T], items: Sequence[Any]) -> Generator[T, None, None]:
    with ThreadPoolExecutor(_THREADS) as pool:
        try:
            for start in range(0, len(items), _AT_ONCE):
                yield from pool.map(work, items[start : start + _AT_ONCE])
        except BaseException:
            service.client.stopping.set()
            raise


def _asked_once(stage: StageStore, service: Service, group: str, ask: Question, about: Any) -> pa.Table:
    key = f"{group}/{fingerprint(service.client.base, about)}"
    if (receipt := stage.receipt(key)) is None:
        photos = [photo._asdict() for photo in ask(about)]
        receipt = Receipt(tables=stage.write_tables(listed=pa.Table.from_pylist(photos, _LISTED)))
        stage.write_receipt(key, receipt)
    return stage.city.read_table(receipt.file("listed"))


def _ask_all(
    stage: StageStore, service: Service, label: str, group: str, ask: Question, items: list[Any]
) -> pd.DataFrame:
    found = []
    with Progress(label, len(items), "requests") as progress:
        for photos in _in_threads(service, partial(_asked_once, stage, service, group, ask), items):
            found.append(photos)
            progress.advance()
    return pa.concat_tables(found).to_pandas().drop_duplicates("image_id")


class _Descriptions:
    """Licences, authors and links. What an earlier run was told is not asked again, whatever it was asked with."""

    def __init__(self, stage: StageStore, service: Service) -> None:
        self._stage, self._service = stage, service
        self._group = f"describe/{fingerprint(service.client.base)}"
        tables = stage.city.each_table([receipt.file("listed") for receipt in stage.receipts(self._group)])
        earlier = pa.concat_tables([_LISTED.empty_table(), *tables]).to_pandas()
        self._earlier = earlier.drop_duplicates("image_id").set_index("image_id", drop=False).rename_axis(None)

    def of(self, image_ids: list[str]) -> pd.DataFrame:
        rows = self._earlier.index.get_indexer(pd.Index(image_ids))
        found = [self._earlier.iloc[rows[rows >= 0]]]
        if new := [image_id for image_id, row in zip(image_ids, rows, strict=True) if row < 0]:
            runs = [new[start : start + _DESCRIBED_AT_ONCE] for start in range(0, len(new), _DESCRIBED_AT_ONCE)]
            ask = self._service.describe
            found.append(_ask_all(self._stage, self._service, "describing photos", self._group, ask, runs))
        return pd.concat(found)[["image_id", "is_pano", *_DESCRIBED]]


def _choose(
    stage: StageStore, service: Service, descriptions: _Descriptions, streets: Streets, spacing_m: float
) -> tuple[pd.DataFrame, set[str]]:
    """The photos to download, and the ids of those without an open licence."""
    boxes = list(map(tile_box, streets.tiles()))
    found = _ask_all(stage, service, "listing photos", "list_box", service.list_box, boxes)
    while True:
        is_usable = found["licence"].fillna("").map(is_open).astype(bool) | (found["licence"] == NOT_YET_KNOWN)
        chosen = streets.thin(found[is_usable], spacing_m)
        if not (unknown := sorted(chosen["image_id"][chosen["licence"] == NOT_YET_KNOWN])):
            return chosen, set(found["image_id"][~is_usable])
        # As they were listed, or a more exact position or time would change which are chosen, round after round.
        listed = found[found["image_id"].isin(unknown)].drop(columns=_DESCRIBED)
        described = listed.merge(descriptions.of(unknown), on="image_id", suffixes=("", "_described"))
        described["is_pano"] = described["is_pano"].astype("boolean").fillna(described.pop("is_pano_described"))
        found = pd.concat([found[~found["image_id"].isin(unknown)], described]).reset_index(drop=True)


def _path(source: str, image_id: str) -> str:
    """Below the city. An id comes from a server, so only a plain one may name a file."""
    digest = checksum(image_id.encode())
    return f"photos/{source}/{digest[:2]}/{image_id if re.fullmatch(r'[0-9a-z-]{1,64}', image_id) else digest}.jpg"


def _download(stage: StageStore, service: Service, photo: Wanted) -> str:
    image_id, link, is_pano, path = photo
    if files.info(target := stage.city.uri(path)):
        return _STORED
    for _ in range(2):
        if not (link := link or service.fresh_link(image_id, is_flat=is_pano is False)):
            return _WITHDRAWN
        try:
            data = as_stored(service.client.read(link, attempts=_ATTEMPTS_FOR_A_PHOTO), is_pano)
        except (RefusedError, BadPictureError):
            link = None  # It may have expired.
            continue
        except UnreachableError:
            break
        files.write(target, data)
        return _STORED
    return _UNAVAILABLE


def _download_some(stage: StageStore, access: Access, turns: Turns, wanted: list[Wanted]) -> list[str]:
    service = access.open(turns)
    return list(_in_threads(service, partial(_download, stage, service), wanted))


def _download_on_workers(
    stage: StageStore, access: Access, requests_per_s: float, wanted: list[Wanted]
) -> Generator[str, None, None]:
    from garner_ray.runtime.tasks import SharedObject, in_order

    runs = [wanted[start : start + _AT_ONCE] for start in range(0, len(wanted), _AT_ONCE)]
    with SharedObject(Pace, requests_per_s) as turns:
        # A thread makes about two requests a second, and more threads would only wait for their turn.
        useful = 1 + int(requests_per_s / _THREADS / 2)
        for outcomes in in_order(partial(_download_some, stage, access, turns), runs, useful):
            yield from outcomes


def _outcomes(downloads: Generator[str, None, None], count: int, service: str) -> list[str]:
    outcomes = []
    with closing(downloads), Progress("downloading", count, "photos") as progress:
        for outcome in downloads:
            outcomes.append(outcome)
            progress.advance()
            if outcomes[-_MOST_FAILURES_IN_A_ROW:].count(_UNAVAILABLE) == _MOST_FAILURES_IN_A_ROW:
                raise GarnerError(
                    f"{_MOST_FAILURES_IN_A_ROW} photos in a row could not be downloaded from {service}. "
                    "Check the connection, then run the command again: finished work is kept."
                )
    return outcomes


def fetch_svi(stage: StageStore, settings: FetchSettings, shards: Shards, cluster: Cluster) -> Receipt:
    assert settings.source is not None
    access = access_to(settings.source)
    requests_per_s = settings.requests_per_s or access.kind.usual_requests_per_s
    service, chosen, closed = access.open(Pace(requests_per_s)), [], set()
    descriptions = _Descriptions(stage, service)
    for shard in shards:
        streets = Streets(road_lines(stage.city.read_table(shard, ["geometry"])), settings.reach_m)
        photos, unusable = _choose(stage, service, descriptions, streets, settings.spacing_m)
        chosen.append(photos)
        closed |= unusable
    # In an order that mixes the servers, so that one which is down does not look like a lost connection.
    photos = pd.concat(chosen).drop_duplicates("image_id")
    photos = photos.assign(path=photos["image_id"].map(partial(_path, settings.source))).sort_values("path")
    if not len(photos):
        raise GarnerError(
            f"{service.name} has no openly licensed photo within {settings.reach_m:g} m of these roads. "
            "Try the other --source, give your own --images, or use --no-images."
        )
    links, are_panos = (photos[name].astype(object).where(photos[name].notna(), None) for name in ("link", "is_pano"))
    wanted = list(zip(photos["image_id"], links, are_panos, photos["path"], strict=True))
    if cluster.may_work_here:
        downloads = _in_threads(service, partial(_download, stage, service), wanted)
    else:
        downloads = _download_on_workers(stage, access, requests_per_s, wanted)
    outcomes = _outcomes(downloads, len(wanted), service.name)
    counts = Counter(outcomes)
    if counts[_STORED] < counts[_UNAVAILABLE] or not counts[_STORED]:
        raise GarnerError(
            f"Only {counts[_STORED]:,} of {len(photos):,} photos could be downloaded from {service.name}. "
            "Run the command again later: finished work is kept."
        )
    if counts[_UNAVAILABLE]:
        log.warning(f"{counts[_UNAVAILABLE]:,} photos could not be downloaded. `garner fetch-svi` tries them again.")
    photos = photos[[outcome == _STORED for outcome in outcomes]]
    table = pa.Table.from_pandas(photos, _LISTED, preserve_index=False).drop_columns("link").replace_schema_metadata()
    table = table.append_column("source", pa.repeat(service.name, len(table)))
    return Receipt(
        tables=stage.write_tables(photos=table.append_column("path", pa.array("../" + photos["path"], pa.string()))),
        counts={**counts, "photos_without_open_licence": len(closed)},
        facts={"service": service.name, "licences": photos["licence"].value_counts().to_dict()},
    )
