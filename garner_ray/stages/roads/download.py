"""Downloads the OSM extracts that cover an area, from Geofabrik."""

import hashlib
import json
import logging
import tempfile
from collections.abc import Collection
from functools import cache
from pathlib import Path
from typing import IO, Any, NamedTuple, TypeVar

import filelock
import osmium
import platformdirs
import requests
import shapely

from garner_ray import web
from garner_ray.errors import GarnerError
from garner_ray.printing import Progress
from garner_ray.readers.osm.cropping import crop_osm
from garner_ray.readers.osm.objects import reading_osm
from garner_ray.stages.roads.cache import CACHE, next_version, remove_unless_used, stored_versions
from garner_ray.stages.roads.extracts import Extract, choose_extracts, parse_index
from garner_ray.stages.roads.lines import bounds_to_read
from garner_ray.store import datasets, files
from garner_ray.store.manifest import checksum, fingerprint

log = logging.getLogger(__name__)
T = TypeVar("T")


def _index(client: web.Client, store: str) -> Any:
    """Download Geofabrik's index of extracts. Its URLs change, so the cached copy is used only when offline."""
    cached = f"{store}/{CACHE}/geofabrik-{checksum(client.base.encode())[:8]}.json"
    try:
        index = client.json(f"{client.base}/index-v1.json", attempts=3 if files.info(cached) else None)
    except web.UnreachableError:
        if not files.info(cached):
            raise
        log.warning(f"Cannot reach {web.origin(client.base)}, so its last list of extracts is used")
        return json.loads(files.read(cached))
    files.write(cached, json.dumps({"features": index["features"]}).encode())
    return index


def _send(client: web.Client, url: str, read: web.Reader[T], **options: Any) -> T:
    """Make one attempt at a request for an extract. One that is not found is worth a retry."""
    try:
        return client.once(url, read, **options)
    except web.RefusedError as error:
        if error.status == 404:
            raise web.TransientError("HTTP 404, as during its nightly update") from None
        raise


def _resume_download(client: web.Client, url: str, partial: Path) -> str:
    """Resume a download into `partial`, or restart it if the file has changed. Return the URL after redirects."""
    version = partial.with_suffix(".version")
    have = partial.stat().st_size
    validator = version.read_text() if version.exists() else ""
    headers = {"Accept-Encoding": "identity"}
    if have and validator:
        headers |= {"Range": f"bytes={have}-", "If-Range": validator}

    def append(response: requests.Response) -> str:
        if response.status_code != 206:
            partial.write_bytes(b"")
            tag = response.headers.get("ETag", "W/")
            version.write_text(response.headers.get("Last-Modified", "") if tag.startswith("W/") else tag)
        total = partial.stat().st_size + int(response.headers.get("Content-Length", 0))
        with partial.open("ab", buffering=0) as file, Progress("downloading the map", total >> 20, "MiB") as progress:
            for chunk in web.chunks(response):
                file.write(chunk)
                progress.set(file.tell() >> 20)
        return response.url

    try:
        return _send(client, url, append, headers=headers)
    except web.RefusedError as error:
        if error.status != 416:
            raise
        partial.write_bytes(b"")
        raise web.TransientError("the part on disk is too long") from None


def _download(client: web.Client, url: str, partial: Path) -> str:
    """Download a URL into `partial`. A large file outlasts the retry deadline, so progress resets that deadline."""
    partial.touch()
    while True:
        had = partial.stat().st_size
        try:
            return client.retrying(url, lambda: _resume_download(client, url, partial))
        except web.UnreachableError:
            if partial.stat().st_size < had + (1 << 16):
                raise


def _md5(file: IO[bytes]) -> bytes:
    """Return the MD5 sum of a file in hex digits, as Geofabrik publishes it."""
    digest = hashlib.md5(usedforsecurity=False)
    while block := file.read(1 << 20):
        digest.update(block)
    return digest.hexdigest().encode()


def _published_md5(client: web.Client, url: str) -> bytes | None:
    """Return the server's MD5 sum of the file at `url`, or None if it has none."""
    try:
        return client.read(f"{url}.md5")[:32]
    except web.RefusedError:
        return None


def _verified_md5(client: web.Client, url: str, partial: Path) -> bytes:
    """Return the MD5 sum of a finished download. Remove the file and raise an error if it is not the whole extract."""
    with partial.open("rb") as file:
        is_osm = b"OSMHeader" in file.read(32)
        file.seek(0)
        digest = _md5(file)
    published = _published_md5(client, url)
    if published is None:
        log.info(f"{web.origin(url)} has no checksum for the extract")
    if not is_osm or published not in (None, digest):
        partial.unlink()
        raise GarnerError(
            f"What {web.origin(url)} sent is not the whole OSM extract: it may have been replaced meanwhile. "
            "Run the command again."
        )
    return digest


class _Offer(NamedTuple):
    """The file that the server has for an extract now."""

    url: str
    """Its address after redirects. A `-latest` URL leads to a dated file, and only that file's checksum matches it."""
    size_gb: float


class _Downloader:
    """Finds a usable version of each extract in the store's cache, or else downloads one."""

    def __init__(self, client: web.Client, store: str, in_use: Collection[str], *, refresh: bool) -> None:
        self._client = client
        self._store = store
        self._in_use = in_use
        self._refresh = refresh
        self._offer = cache(self._ask_for_offer)
        self._cached = cache(self._find_cached)
        self._stored_md5 = cache(self._hash_stored)

    def _ask_for_offer(self, extract: Extract) -> _Offer:
        def read(response: requests.Response) -> _Offer:
            return _Offer(response.url, int(response.headers.get("Content-Length", 0)) / 1e9)

        return self._client.retrying(extract.url, lambda: _send(self._client, extract.url, read, method="HEAD"))

    def _hash_stored(self, path: str) -> bytes:
        with files.open_seekable(f"{self._store}/{path}") as file:
            return _md5(file)

    def _find_cached(self, extract: Extract) -> str | None:
        """Return the path of the cached version to use, or None if the extract must be downloaded."""
        versions = stored_versions(self._store, extract.name)
        if not versions:
            return None
        newest = versions[-1]
        if not self._refresh:
            return next((path for path in versions if path in self._in_use), newest)
        if _published_md5(self._client, self._offer(extract).url) != self._stored_md5(newest):
            return None
        log.info(f"The stored OSM extract {extract.name!r} is the latest")
        return newest

    def size_gb(self, extract: Extract) -> float:
        """Return how much must be downloaded for an extract, which is nothing if a cached version will do."""
        return 0 if self._cached(extract) else self._offer(extract).size_gb

    def fetch(self, extract: Extract) -> str:
        """Return the path of an extract below the store, after downloading it if need be."""
        cached = self._cached(extract)
        if cached:
            return cached
        # S3 cannot append to an object, so the partial download is kept on this machine's disk.
        folder = platformdirs.user_cache_path("garner-ray") if files.is_s3(self._store) else Path(self._store, CACHE)
        partial = folder / f"{checksum(extract.url.encode())}.partial"
        try:
            folder.mkdir(parents=True, exist_ok=True)
            with filelock.FileLock(partial.with_suffix(".lock")):
                # Another run may have downloaded it while this one waited for the lock.
                return self._find_cached(extract) or self._add_version(extract, partial)
        except OSError as error:
            raise GarnerError(
                f"Cannot write in {folder}: {error.strerror}. Make room there, then run the command again: "
                "the download goes on from where it was."
            ) from None

    def _add_version(self, extract: Extract, partial: Path) -> str:
        """Download an extract, store it beside its earlier versions, and return its path below the store."""
        log.info(f"Downloading the OSM extract {extract.name!r} from {web.origin(extract.url)}")
        dated_url = _download(self._client, extract.url, partial)
        digest = _verified_md5(self._client, dated_url, partial)
        earlier = stored_versions(self._store, extract.name)
        if earlier and digest == self._stored_md5(earlier[-1]):  # A server without checksums could not say so before.
            path = earlier[-1]
            partial.unlink()
        else:
            path = next_version(self._store, extract.name)
            files.move_in(partial, f"{self._store}/{path}")
            # The version that was the newest until now stays, since a city's first run may be reading it.
            remove_unless_used(self._store, earlier[:-1])
        partial.with_suffix(".version").unlink()
        return path


def _merge_extracts(store: str, extracts: list[str], area: shapely.Geometry) -> str:
    """Merge extracts into one file, and return its path. Merging holds them in memory, so each is cropped first."""
    bounds = bounds_to_read(area)
    path = f"{CACHE}/joined-{fingerprint(extracts, bounds)}.osm.pbf"
    if not files.info(f"{store}/{path}"):
        with tempfile.TemporaryDirectory(prefix="garner-join-") as folder:
            joined = osmium.MergeInputReader()
            for extract in extracts:
                uri = f"{store}/{extract}"
                with datasets.local_copy(uri) as whole, reading_osm(uri):
                    joined.add_file(str(crop_osm(whole, "pbf", bounds, Path(folder), relations=True)))
            with osmium.SimpleWriter(Path(folder, "joined.osm.pbf")) as writer:
                joined.apply(writer, simplify=True)
            files.move_in(Path(folder, "joined.osm.pbf"), f"{store}/{path}")
    return path


class DownloadedMap(NamedTuple):
    """An OSM file that covers an area, and the extracts that it was made from. Paths are relative to the store."""

    path: str
    extracts: list[str]


def fetch_map(
    store: str, area: shapely.Geometry, largest_gb: float, *, in_use: Collection[str] = (), refresh: bool = False
) -> DownloadedMap:
    """Return an OSM file for the area, after downloading the extracts that the store's cache lacks.

    Of an extract's cached versions, one that is `in_use` is taken, or else the newest. With `refresh`, only the
    version that the server has now will do.
    """
    client = web.Client(
        web.service_url("geofabrik", "https://download.geofabrik.de"), web.RateLimiter(10), is_first=True
    )
    with web.parsing_response("Geofabrik"):
        listed = parse_index(_index(client, store))
    downloader = _Downloader(client, store, in_use, refresh=refresh)
    chosen = choose_extracts(listed, area, downloader.size_gb, largest_gb)
    extracts = [downloader.fetch(extract) for extract in chosen]
    path = extracts[0] if len(extracts) == 1 else _merge_extracts(store, extracts, area)
    return DownloadedMap(path, extracts)
