"""Finds the files that garner-ray wrote into a city and no longer needs."""

from collections.abc import Collection
from dataclasses import dataclass

from garner_ray.store import files, runs
from garner_ray.store.city import LOOSE, SCRATCH, CityStore, StageStore
from garner_ray.store.manifest import Receipt
from garner_ray.store.ownership import is_own

_VECTOR_RECEIPTS = "encoded-"
_VECTOR_FILES = "images/vectors-"
_MODEL_FILES = "train/model-"


@dataclass(frozen=True)
class Unused:
    """The files that can be removed, as sizes in bytes by path below the city."""

    leftovers: dict[str, int]
    vectors: dict[str, int]
    """Packs of image vectors, with their receipts. Their photos or their encoder may be gone by now."""
    models: dict[str, int]
    """Finished models. A predictor that was saved anywhere may need one."""


def _receipted_files(stage: StageStore, named: set[str], *, unfinished: bool) -> tuple[set[str], set[str]]:
    """Return the paths of the receipts and files that can still save work, and those of unused packs of vectors."""
    needed = set()
    packs = set()
    manifest = stage.manifest()
    lookups = tuple(f"{group}/" for group in manifest.facts.get("lookups", [])) if manifest else ()
    for key in stage.receipt_keys(""):
        paths = {file.path for file in (stage.receipt(key) or Receipt()).files()}
        whole = {f"{stage.name}/receipts/{key}.json", *paths}
        # A pack's receipt is how a later run knows which photos those vectors belong to.
        if key.startswith(_VECTOR_RECEIPTS) and not paths & named:
            packs |= whole
        elif key.startswith((_VECTOR_RECEIPTS, *lookups)) or (paths and (unfinished or paths <= named)):
            needed |= whole
    return needed, packs


def unused_files(city: CityStore, stages: Collection[str], unfinished: Collection[str]) -> Unused:
    """Return the files that no manifest or named run needs. An `unfinished` stage keeps the tasks that it has done."""
    named = set()
    unused = Unused({}, {}, {})
    for stage in stages:
        store = city.stage(stage)
        kept = [runs.read_run(store, name) for name in runs.run_names(store) if name != runs.PREVIOUS]
        for manifest in filter(None, [store.manifest(), *kept]):
            named |= {file.path for file in manifest.needed_files()}
        path = runs.run_path(store, runs.PREVIOUS)
        previous = files.info(city.uri(path))
        if previous:
            unused.leftovers[path] = previous.size
    for stage in stages:
        needed, packs = _receipted_files(city.stage(stage), named, unfinished=stage in unfinished)
        working_folders = [LOOSE, SCRATCH] if stage in unfinished else [LOOSE]
        resumed_from = tuple(f"{stage}/{folder}/" for folder in working_folders)
        for name, found in files.walk(city.uri(stage)).items():
            path = f"{stage}/{name}"
            if is_own(path) and not (path in named or path in needed or path.startswith(resumed_from)):
                if path in packs or path.startswith(_VECTOR_FILES):
                    unused.vectors[path] = found.size
                elif path.startswith(_MODEL_FILES):
                    unused.models[path] = found.size
                else:
                    unused.leftovers[path] = found.size
    return unused
