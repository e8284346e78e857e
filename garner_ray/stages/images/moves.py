"""Keeps photos and their vectors together when a folder moves, or when files come back under other names."""

import logging
from dataclasses import replace
from itertools import islice

import pandas as pd

from garner_ray.execution.executor import Executor
from garner_ray.execution.shuffle import Inbox
from garner_ray.execution.tasks import task
from garner_ray.geo.cells import ROAD_RESOLUTION
from garner_ray.stages.images import parts
from garner_ray.stages.images.batches import PHOTO_SCHEMA
from garner_ray.stages.images.cache import is_old, read_checksum, store_pack
from garner_ray.stages.images.reading import Source
from garner_ray.stages.images.sources import REVISION, list_photos
from garner_ray.store import files
from garner_ray.store.city import StageStore
from garner_ray.store.manifest import Receipt, Shards, fingerprint
from garner_ray.store.moved_files import counterpart, has_moved_along

log = logging.getLogger(__name__)

FOLDER_RECEIPTS = "folders"
"""The group of receipts that say where each folder of photos was before."""
_FILES_COMPARED = 20
_SAME_PLACE = ["lon", "lat", "is_panorama"]


def _has_moved(old: str, new: str) -> bool:
    """Whether the folder `old` was moved or copied to `new`: it is empty, or most of its first files are in `new`."""
    sample = list(islice(list_photos(old), _FILES_COMPARED))
    moved = sum(has_moved_along(path, version, old, new) for path, version in sample)
    return 2 * moved > len(sample) or not sample


def with_earlier_folders(stage: StageStore, source: Source) -> Source:
    """Record whether the source's folder has moved, and add its earlier paths, by which deleted photos are known."""

    def key(folder: str) -> str:
        return f"{FOLDER_RECEIPTS}/{fingerprint(folder)}"

    def earlier(folder: str) -> list[str]:
        return list((stage.receipt(key(folder)) or Receipt()).facts.get("earlier", []))

    if source.folder is None or source.kind == "ids":  # A table says which photos there are, wherever they lie.
        return source
    folders = earlier(source.folder)
    last = stage.manifest()
    old = last.facts.get("listed_folder") if last else None
    if old and old != source.folder and _has_moved(old, source.folder):
        log.info(f"The photos of {old} are taken to have moved to {source.folder}")
        folders = sorted({*folders, old, *earlier(old)} - {source.folder})
        stage.write_receipt(key(source.folder), Receipt(facts={"earlier": folders}))
    return replace(source, earlier_folders=folders)


def moved_paths(paths: pd.Series, source: Source) -> pd.Series:
    """Rewrite paths in the source's earlier folders to its present one. Of nested folders, the innermost counts."""
    now = source.folder
    if not (now and source.earlier_folders):
        return paths
    innermost_first = sorted([now, *source.earlier_folders], key=len, reverse=True)

    def moved(path: str) -> str:
        for then in innermost_first:
            if path.startswith(f"{then}/"):
                return counterpart(path, then, now)
        return path

    return paths.map(moved, na_action="ignore").astype(paths.dtype)


@task("copy_vectors", scratch=True)
def _copy_vectors(stage: StageStore, area: list[Inbox], *, cache: list[Receipt], group: str, run: str) -> Receipt:
    """Store a pack for those of an area's new photos that have the position and the checksum of an orphaned one."""
    new, orphaned = (parts.as_frame(parts.receive_area(stage, inbox)) for inbox in area)
    new = new.merge(orphaned[_SAME_PLACE].drop_duplicates())
    checksums = [digest for digest, _ in files.in_threads(read_checksum, new["path"])]
    new["checksum"] = pd.array(checksums, orphaned["checksum"].dtype)
    same = [*_SAME_PLACE, "checksum"]
    latest = orphaned.sort_values("pack").drop_duplicates(same, keep="last")
    renamed = new.merge(latest[[*same, "pack", "row"]])
    for pack, photos in renamed.assign(reason=None).groupby("pack"):
        vectors = stage.city.read_table(cache[pack].file("vectors"))["embedding"].take(photos["row"].to_numpy(int))
        batch = parts.as_table(photos, PHOTO_SCHEMA).append_column("embedding", vectors)
        revision = 1 if is_old(cache[pack]) else REVISION
        store_pack(stage, group, [batch], f"before {run}", revision)
    return Receipt()


def reuse_renamed(
    executor: Executor, pending: Shards, orphaned: Shards, cache: list[Receipt], *, group: str, run: str
) -> None:
    """Give each `pending` photo the vector of any `orphaned` one with the same position and content."""
    bounds = parts.place_bounds(executor, orphaned, ROAD_RESOLUTION, parts.part_count(pending, orphaned))
    inboxes = (parts.send_to_areas(executor, table, ROAD_RESOLUTION, bounds) for table in (pending, orphaned))
    areas = filter(all, zip(*inboxes, strict=True))
    executor.map("following renamed photos", _copy_vectors, areas, cache=cache, group=group, run=run)
