"""fetch-svi: chooses photos along each shard of roads, and downloads them. All tasks share one rate limit."""

import logging
import re
import tempfile
from collections import Counter
from contextlib import closing
from datetime import UTC, datetime
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from garner_ray.errors import GarnerError
from garner_ray.execution.capacity import Workers
from garner_ray.execution.executor import Executor
from garner_ray.execution.shuffle import Inbox, receive, send
from garner_ray.execution.tasks import task
from garner_ray.stages.fetch import FETCH, Fetched, FetchSettings
from garner_ray.stages.fetch.choosing import PHOTO_SCHEMA, choose_photos
from garner_ray.stages.fetch.reducing import as_stored
from garner_ray.stages.fetch.services import THREADS, Access, Service, is_open
from garner_ray.store import files
from garner_ray.store.city import SCRATCH, StageStore
from garner_ray.store.manifest import Receipt, Shards, StoredFile, checksum, combine, fingerprint
from garner_ray.vision.pictures import BadPictureError
from garner_ray.web import RateLimiter, RefusedError, UnreachableError, require_reachable

log = logging.getLogger(__name__)

_PHOTOS_IN_A_TASK = 256
_MOST_TASKS = 16**3
_ATTEMPTS_FOR_A_PHOTO = 4
# So many failures in a row mean that the connection is gone, not the photos.
_MOST_FAILURES_IN_A_ROW = 64
# What can become of a chosen photo. All but the first are also the names of the stage's counts.
_DOWNLOADED = "downloaded"
_STORED = "photos"
_WITHDRAWN = "photos_withdrawn"
_UNAVAILABLE = "photos_unavailable"


def _path(source: str, image_id: str) -> str:
    """Return a photo's path below the city. An id comes from a server, so an unusual one is replaced by its hash."""
    digest = checksum(image_id.encode())
    name = image_id if re.fullmatch(r"[0-9a-z-]{1,64}", image_id) else digest
    return f"photos/{source}/{digest[:2]}/{name}.jpg"


@task("send_chosen", scratch=True)
def _send_chosen(stage: StageStore, chosen: StoredFile, *, count: int) -> Receipt:
    """Send photos to download tasks by a hash of their id, which brings together a photo that two shards chose."""
    photos = stage.city.read_table(chosen)
    # Hashing also mixes the servers, so that one which is down does not look like a lost connection.
    hashes = np.array([int(checksum(name.encode())[:3], 16) for name in photos["image_id"].to_pylist()], dtype=int)
    return send(stage.scratch, photos, hashes * count // _MOST_TASKS, count)


def _download(stage: StageStore, service: Service, photo: tuple[str, str | None, bool | None, str]) -> str:
    """Download a photo unless it is stored already, and return what became of it."""
    image_id, link, is_pano, path = photo
    target = stage.city.uri(path)
    if files.info(target):
        return _STORED
    for _ in range(2):
        link = link or service.fresh_link(image_id, is_flat=is_pano is False)
        if not link:
            return _WITHDRAWN
        try:
            data = as_stored(service.client.read(link, attempts=_ATTEMPTS_FOR_A_PHOTO), is_pano)
        except (RefusedError, BadPictureError):
            link = None  # It may have expired.
            continue
        except UnreachableError:
            break
        files.write(target, data)
        return _DOWNLOADED
    return _UNAVAILABLE


def _download_batch(stage: StageStore, access: Access, inbox: Inbox) -> Receipt:
    """Download the openly licensed photos that are not in the store yet. The receipt has their rows of the result."""
    listed = receive(stage.city, inbox).to_pandas().drop_duplicates("image_id")
    service = access.open()
    outcomes = []
    photos = listed[listed["licence"].fillna("").map(is_open).astype(bool)]
    photos = photos.assign(path=[_path(service.name.lower(), name) for name in photos["image_id"]]).sort_values("path")
    wanted = photos[["image_id", "link", "is_pano", "path"]].astype(object).where(pd.notna, None)
    with closing(service.in_threads(partial(_download, stage, service), wanted.to_numpy())) as downloads:
        for outcome in downloads:
            outcomes.append(outcome)
            if outcomes[-_MOST_FAILURES_IN_A_ROW:].count(_UNAVAILABLE) == _MOST_FAILURES_IN_A_ROW:
                raise GarnerError(
                    f"{_MOST_FAILURES_IN_A_ROW} photos in a row could not be downloaded from {service.name}. "
                    "Check the connection, then run the command again: finished work is kept."
                )
    photos = photos.loc[[outcome in (_STORED, _DOWNLOADED) for outcome in outcomes]]
    table = pa.Table.from_pandas(photos, PHOTO_SCHEMA, preserve_index=False).drop_columns("link")
    table = table.append_column("source", pa.repeat(service.name, len(table))).replace_schema_metadata()
    table = table.append_column("path", pa.array([f"../{path}" for path in photos["path"]], pa.string()))
    counts: dict[str, float] = {**Counter(outcomes), "photos_without_open_licence": len(listed) - len(outcomes)}
    return Receipt(tables=stage.scratch.write_tables(photos=table), counts=counts)


@task("join_photos", scratch=True)
def _join_photos(stage: StageStore, batches: Shards) -> Receipt:
    """Write all the photos into one table, a batch at a time, since `embed-svi` takes one file."""
    licences = Counter[str]()
    schema = stage.city.read_table(batches[0]).schema
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "photos.parquet")
        with pq.ParquetWriter(path, schema, compression="zstd") as writer:
            for photos in stage.city.each_table(batches):
                writer.write_table(photos)
                licences.update(photos["licence"].to_pylist())
        joined = stage.write_bytes("photos", path.read_bytes(), extension="parquet", rows=licences.total())
    return Receipt(tables={"photos": [joined]}, facts={"licences": dict(licences.most_common())})


def _listing_id(last: Fetched | None, *, refresh: bool) -> str | None:
    """Return the id under which to cache the service's answers: the last result's, unless this is a refresh.

    A refresh that was stopped resumes on the same day. After that, its answers would no longer be the latest.
    """
    last_id = last.listing_id if last else None
    return fingerprint(last_id, datetime.now(UTC).date()) if refresh else last_id


def _require_photos(counts: Counter[str], service: str, reach_m: float) -> None:
    """Raise an error if the service has no photo to offer, or if most of the chosen ones are unavailable."""
    wanted = counts[_STORED] + counts[_WITHDRAWN] + counts[_UNAVAILABLE]
    if not wanted:
        raise GarnerError(
            f"{service} has no openly licensed photo within {reach_m:g} m of these roads. "
            "Try the other --source, give your own --images, or use --no-images."
        )
    if counts[_STORED] < counts[_UNAVAILABLE] or not counts[_STORED]:
        raise GarnerError(
            f"Only {counts[_STORED]:,} of {wanted:,} photos could be downloaded from {service}. "
            "Run the command again later: finished work is kept."
        )


def _require_new_photos(downloaded: int, failed: int, service: str) -> None:
    """Raise an error if most of a refresh's downloads failed. The city would lose the photos that those replace."""
    if failed > downloaded:
        raise GarnerError(
            f"Only {downloaded:,} of {downloaded + failed:,} new photos could be downloaded from {service}, so the "
            "city keeps the photos that it had. Run the command again later: finished work is kept."
        )


def fetch_svi(executor: Executor, settings: FetchSettings, roads: Shards) -> Receipt:
    """Choose photos along the roads, download those that are not stored yet, and store a table of them all."""
    stage = executor.stage
    last = FETCH.finished(stage.city)
    listing_id = _listing_id(last, refresh=settings.refresh)
    kind = settings.service()
    require_reachable(kind.credentials()["url"])
    requests_per_s = settings.requests_per_s or kind.usual_requests_per_s
    # A thread makes about two requests a second, and more threads would only wait for the rate limit.
    workers = Workers(count=1 + int(requests_per_s / THREADS / 2), cpus=1, threads=THREADS)
    with executor.share(RateLimiter, requests_per_s) as limiter:
        access = Access(kind, kind.credentials(), limiter)
        choose = partial(choose_photos, stage, access, settings, listing_id)
        chosen = executor.call("listing photos", choose, roads, workers=workers, seconds=0)
        count = min(1 + sum(file.rows for file in chosen) // _PHOTOS_IN_A_TASK, _MOST_TASKS)
        batches, _ = executor.shuffle("sorting photos", _send_chosen, chosen, count=count, seconds=0.1)
        download = partial(_download_batch, stage, access)
        fetched = combine(executor.call("downloading", download, filter(None, batches), workers=workers, seconds=0))
    counts = Counter({name: int(count) for name, count in fetched.counts.items()})
    downloaded = counts.pop(_DOWNLOADED, 0)
    counts[_STORED] += downloaded
    _require_photos(counts, kind.name, settings.reach_m)
    if settings.refresh and last:
        _require_new_photos(downloaded, counts[_UNAVAILABLE] - last.photos_unavailable, kind.name)
        log.info(f"Downloaded {downloaded:,} new photos")
    if counts[_UNAVAILABLE]:
        log.warning(f"{counts[_UNAVAILABLE]:,} photos could not be downloaded. `garner fetch-svi` tries them again.")
    joined = executor.one("writing the table of photos", _join_photos, fetched.tables["photos"])
    stage.remove_own_files(SCRATCH)
    facts = {"service": kind.name}
    if listing_id:
        facts["listing_id"] = listing_id
    return combine([joined, Receipt(counts=dict(counts), facts=facts)])
