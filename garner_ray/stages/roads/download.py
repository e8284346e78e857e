"""Downloads the OSM extracts that cover an area, from Geofabrik."""

import hashlib
import json
import logging
import re
import tempfile
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import filelock
import numpy as np
import osmium
import platformdirs
import requests
import shapely
import shapely.geometry

from garner_ray import web
from garner_ray.errors import GarnerError
from garner_ray.printing import Progress
from garner_ray.readers.osm.cropping import crop_osm, reading_osm
from garner_ray.stages.roads.area import CACHE
from garner_ray.stages.roads.lines import bounds_to_read
from garner_ray.store import files
from garner_ray.store.manifest import checksum, fingerprint

log = logging.getLogger(__name__)

# The share of an area that an extract may miss: its outline is drawn by hand, and only roughly follows borders.
_UNCOVERED_SHARE = 0.001
# An extract this large is a continent. Germany's outline covers about 50 square degrees, and Europe's thousands.
_CONTINENT_SQUARE_DEGREES = 400
# Smaller extracts cover more of a grouping's outline than this. The rest is sea.
_GROUPING_SHARE = 0.6


class Extract(NamedTuple):
    name: str
    url: str
    outline: shapely.Geometry
    ancestors: tuple[str, ...]
    """The names of its parent in the index, of that one's parent, and so on."""

    @property
    def path(self) -> str:
        return f"{CACHE}/{re.sub(r'[^a-z0-9]+', '-', self.name.lower())[:100]}.osm.pbf"

    def may_lack(self, other: "Extract") -> bool:
        """Whether the outline encloses an extract that is no descendant, as that of Provence encloses Monaco."""
        is_related = self.name in (other.name, *other.ancestors)
        return not is_related and self.outline.intersection(other.outline).area > 0.9 * other.outline.area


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


def _extracts(index: Any) -> list[Extract]:
    """Return the index's extracts, smallest first."""
    parents = {one["properties"]["id"]: one["properties"].get("parent") for one in index["features"]}
    found = []
    for feature in index["features"]:
        outline = shapely.make_valid(shapely.geometry.shape(feature["geometry"]))
        facts = feature["properties"]
        lineage = [facts["id"]]
        while (parent := parents.get(lineage[-1])) and parent not in lineage:
            lineage.append(parent)
        found.append(Extract(str(facts["id"]), facts["urls"]["pbf"], outline, tuple(lineage[1:])))
    return sorted(found, key=lambda extract: (extract.outline.area, extract.name))


def _is_grouping(extract: Extract, extracts: list[Extract]) -> bool:
    """Whether smaller extracts make up most of this one, as for France or the Alps. They then hold all its land."""
    smaller = np.array([one.outline for one in extracts if one.outline.area < extract.outline.area], dtype=object)
    covered = shapely.union_all(smaller[shapely.intersects(extract.outline, smaller)]).intersection(extract.outline)
    return bool(covered.area > _GROUPING_SHARE * extract.outline.area)


def _greedy_cover(
    extracts: list[Extract], area: shapely.Geometry, is_too_large: Callable[[Extract], bool]
) -> tuple[list[Extract], float]:
    """Return small extracts that together cover the area's land, and the share of the area that they leave out."""
    chosen = list[Extract]()
    left = area

    def adds_only_sea(extract: Extract) -> bool:
        if any(extract.name in part.ancestors for part in chosen) or _is_grouping(extract, extracts):
            return True
        # An island may lie in the outline of another continent than its parent's, as Réunion does.
        return not extract.ancestors and extract.outline.area >= _CONTINENT_SQUARE_DEGREES and is_too_large(extract)

    for extract in extracts:
        # A small country counts, however large the area around it is.
        least = _UNCOVERED_SHARE * min(area.area, 100 * extract.outline.area)
        if extract.outline.intersection(left).area > least and not (chosen and adds_only_sea(extract)):
            chosen.append(extract)
            left = left.difference(extract.outline)
    return chosen, left.area / area.area


def _send(client: web.Client, url: str, *arguments: Any, **options: Any) -> Any:
    try:
        return client.once(url, *arguments, **options)
    except web.RefusedError as error:
        if error.status == 404:
            raise web.TransientError("HTTP 404, as during its nightly update") from None
        raise


def _size_gb(client: web.Client, store: str, extract: Extract) -> float:
    """Return how much must be downloaded for an extract, which is nothing if it is cached."""
    if files.info(f"{store}/{extract.path}"):
        return 0
    headers = client.retrying(extract.url, lambda: _send(client, extract.url, lambda r: r.headers, method="HEAD"))
    return int(headers.get("Content-Length", 0)) / 1e9


def _choose_extracts(
    extracts: list[Extract], area: shapely.Geometry, size_gb: Callable[[Extract], float], largest_gb: float
) -> list[Extract]:
    """Choose the extracts to download for the area: one that covers it all, or else several smaller ones."""
    chosen, left_out = _greedy_cover(extracts, area, lambda extract: size_gb(extract) > largest_gb)
    if not chosen:
        raise GarnerError(
            f"No OSM extract covers the area {shapely.bounds(area).round(4).tolist()}. Check that it is given as "
            "west, south, east, north; or give a map file with --roads."
        )
    covering = (one for one in extracts if area.difference(one.outline).area <= _UNCOVERED_SHARE * area.area)
    whole = next((one for one in covering if not any(map(one.may_lack, chosen))), None)
    is_better = whole and (left_out > _UNCOVERED_SHARE or whole.outline.area < sum(one.outline.area for one in chosen))
    if whole and is_better and whole.outline.area < _CONTINENT_SQUARE_DEGREES and size_gb(whole) <= largest_gb:
        return [whole]
    names = " and ".join(extract.name for extract in chosen)
    total_gb = sum(map(size_gb, chosen))
    if total_gb > largest_gb:
        raise GarnerError(
            f"The area needs {total_gb:.3g} GB of OSM extracts: {names}. Narrow it, give a map file with --roads, or "
            f"allow that with --set roads.largest_download_gb={int(total_gb) + 1}."
        )
    if left_out > _UNCOVERED_SHARE:
        log.warning(f"{left_out:.0%} of the area lies outside {names}, and is taken to be sea")
    return chosen


def _resume_download(client: web.Client, url: str, partial: Path) -> str:
    """Resume a download into `partial`, or restart it if the file has changed. Return the URL after redirects."""
    version = partial.with_suffix(".version")
    have = partial.stat().st_size if version.exists() else 0
    headers = {"Range": f"bytes={have}-", "If-Range": version.read_text()} if have and version.read_text() else {}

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
        return str(_send(client, url, append, headers=headers | {"Accept-Encoding": "identity"}))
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


def _verify_download(client: web.Client, url: str, partial: Path) -> None:
    with partial.open("rb") as file:
        is_whole = b"OSMHeader" in file.read(32)
        file.seek(0)
        digest = hashlib.file_digest(file, lambda: hashlib.md5(usedforsecurity=False)).hexdigest()
    try:
        is_whole &= client.read(f"{url}.md5").startswith(digest.encode())
    except web.RefusedError:
        log.info(f"{web.origin(url)} has no checksum for the extract")
    if not is_whole:
        partial.unlink()
        raise GarnerError(
            f"What {web.origin(url)} sent is not the whole OSM extract: it may have been replaced meanwhile. "
            "Run the command again."
        )


def _fetch(client: web.Client, store: str, extract: Extract) -> None:
    target = f"{store}/{extract.path}"
    if files.info(target):
        return
    # S3 cannot append to an object, so the partial download is kept on this machine's disk.
    folder = platformdirs.user_cache_path("garner-ray") if files.is_s3(store) else Path(store, CACHE)
    partial = folder / f"{checksum(extract.url.encode())}.partial"
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with filelock.FileLock(partial.with_suffix(".lock")):
            if not files.info(target):
                log.info(f"Downloading the OSM extract {extract.name!r} from {web.origin(extract.url)}")
                # A `-latest` URL redirects to a dated file. Only that file's own checksum is sure to match it.
                _verify_download(client, _download(client, extract.url, partial), partial)
                files.move_in(partial, target)
                partial.with_suffix(".version").unlink()
    except OSError as error:
        raise GarnerError(
            f"Cannot write in {folder}: {error.strerror}. Make room there, then run the command again: "
            "the download goes on from where it was."
        ) from None


def _merge_extracts(store: str, extracts: list[Extract], area: shapely.Geometry) -> str:
    """Merge extracts into one file, and return its path. Merging holds them in memory, so each is cropped first."""
    bounds = bounds_to_read(area)
    path = f"{CACHE}/joined-{fingerprint([extract.path for extract in extracts], bounds)}.osm.pbf"
    if not files.info(f"{store}/{path}"):
        with tempfile.TemporaryDirectory(prefix="garner-join-") as folder:
            joined = osmium.MergeInputReader()
            for extract in extracts:
                with files.local_copy(uri := f"{store}/{extract.path}") as whole, reading_osm(uri):
                    joined.add_file(str(crop_osm(whole, "pbf", bounds, Path(folder), relations=True)))
            with osmium.SimpleWriter(Path(folder, "joined.osm.pbf")) as writer:
                joined.apply(writer, simplify=True)
            files.move_in(Path(folder, "joined.osm.pbf"), f"{store}/{path}")
    return path


def fetch_extract(store: str, area: shapely.Geometry, largest_gb: float) -> str:
    """Download an OSM extract for the area, unless it is cached, and return its path relative to the store."""
    client = web.Client(web.service_url("geofabrik", "https://download.geofabrik.de"), web.RateLimiter(10))
    with web.parsing_response("Geofabrik"):
        listed = _extracts(_index(client, store))
    extracts = _choose_extracts(listed, area, cache(lambda extract: _size_gb(client, store, extract)), largest_gb)
    for extract in extracts:
        _fetch(client, store, extract)
    return extracts[0].path if len(extracts) == 1 else _merge_extracts(store, extracts, area)
