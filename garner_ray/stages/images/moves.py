"""Keeps photos and their vectors together when a folder moves, or when files come back under other names."""

import logging
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from itertools import islice

import pandas as pd

from garner_ray.execution.executor import Executor
from garner_ray.execution.shuffle import Inbox
from garner_ray.execution.tasks import task
from garner_ray.geo.cells import ROAD_RESOLUTION
from garner_ray.stages.images import parts
from garner_ray.stages.images.batches import PHOTO_SCHEMA
from garner_ray.stages.images.ledger import is_old, read_checksum, store_pack
from garner_ray.stages.images.reading import Source
from garner_ray.stages.images.sources import REVISION, list_photos
from garner_ray.store import files
from garner_ray.store.city import StageStore
from garner_ray.store.manifest import Receipt, StoredFile, fingerprint

log = logging.getLogger(__name__)

FOLDER_RECEIPTS = "folders"
"""The group of receipts that say where each folder of photos was before."""
_FILES_COMPARED = 20
_THREADS = 16
_SAME_PLACE = ["lon", "lat", "is_panorama"]


def _has_become(old: str, new: str) -> bool:
    """Whether the old folder is gone or empty, as after a move, or has its files in the new one, as after a copy."""
    sample = [(path, version.partition("-")[0]) for path, version in islice(list_photos(old), _FILES_COMPARED)]
    twins = [files.info(new + path.removeprefix(old)) for path, _ in sample]
    alike = sum(twin is not None and str(twin.size) == size for twin, (_, size) in zip(twins, sample, strict=True))
    return 2 * alike > len(sample) or not sample


def with_earlier_folders(stage: StageStore, source: Source) -> Source:
    """A photo that was deleted from its folder is known only by its path, so the folder's moves are recorded."""

    def key(folder: str) -> str:
        return f"{FOLDER_RECEIPTS}/{fingerprint(folder)}"

    def earlier(folder: str) -> list[str]:
        return list((stage.receipt(key(folder)) or Receipt()).facts.get("earlier", []))

    if source.folder is None or source.kind == "ids":  # A table says which photos there are, wherever they lie.
        return source
    folders, last = earlier(source.folder), stage.manifest()
    old = last.facts.get("listed_folder") if last else None
    if old and old != source.folder and _has_become(old, source.folder):
        log.info(f"The photos of {old} are taken to have moved to {source.folder}")
        folders = sorted({*folders, old, *earlier(old)} - {source.folder})
        stage.write_receipt(key(source.folder), Receipt(facts={"earlier": folders}))
    return replace(source, earlier_folders=folders)


def moved_paths(paths: pd.Series, source: Source) -> pd.Series:
    """Each path as it is now. One folder may lie within another, so the longest that a path starts with counts."""
    if not (source.folder and source.earlier_folders):
        return paths
    moved = paths
    for folder in sorted([source.folder, *source.earlier_folders], key=len):
        moved = moved.mask(paths.str.startswith(f"{folder}/"), source.folder + paths.str[len(folder) :])
    return moved


@task("copy_vectors", scratch=True)
def _copy_vectors(stage: StageStore, area: list[Inbox], *, ledger: list[Receipt], group: str, run: str) -> Receipt:
    new, departed = (parts.as_frame(parts.receive_area(stage, inbox)) for inbox in area)
    new = new.merge(departed[_SAME_PLACE].drop_duplicates())
    with ThreadPoolExecutor(_THREADS) as pool:
        new["checksum"] = pd.array(
            list(pool.map(lambda path: read_checksum(path)[0], new["path"])), departed["checksum"].dtype
        )
    same = [*_SAME_PLACE, "checksum"]
    renamed = new.merge(departed.sort_values("pack").drop_duplicates(same, keep="last")[[*same, "pack", "row"]])
    for pack, photos in renamed.assign(reason=None).groupby("pack"):
        vectors = stage.city.read_table(ledger[pack].file("vectors"))["embedding"].take(photos["row"].to_numpy(int))
        batch = parts.as_table(photos, PHOTO_SCHEMA).append_column("embedding", vectors)
        store_pack(stage, group, [batch], f"before {run}", 1 if is_old(ledger[pack]) else REVISION)
    return Receipt()


def reuse_renamed(
    executor: Executor,
    pending: Sequence[StoredFile],
    departed: Sequence[StoredFile],
    ledger: list[Receipt],
    *,
    group: str,
    run: str,
) -> None:
    """Gives a `pending` photo the vector of a `departed` one with the same position and content."""
    bounds = parts.place_bounds(executor, departed, ROAD_RESOLUTION, parts.part_count(pending, departed))
    inboxes = (parts.send_to_areas(executor, table, ROAD_RESOLUTION, bounds) for table in (pending, departed))
    areas = filter(all, zip(*inboxes, strict=True))
    executor.map("following renamed photos", _copy_vectors, areas, ledger=ledger, group=group, run=run)
