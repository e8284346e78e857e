"""Removes the working files and earlier results that a city no longer needs."""

from dataclasses import dataclass

from garner_ray.analysis.export.protection import resolved, sources_of_store
from garner_ray.maintenance.status import stage_states
from garner_ray.pipeline import STAGES, config
from garner_ray.settings import RUNTIME, Choices
from garner_ray.stages.train import TRAIN
from garner_ray.store import files
from garner_ray.store.city import CityStore
from garner_ray.store.claim import claimed
from garner_ray.store.cleaning import Unused, unused_files


@dataclass(frozen=True)
class Cleaned:
    """The unused files of a city, as sizes in bytes by path below its folder."""

    removed: dict[str, int]
    """After a dry run, those that would have been removed."""
    kept_vectors: dict[str, int]
    kept_models: dict[str, int]


def _unused(city: CityStore, choices: Choices) -> Unused:
    folders = [*(stage.name for stage in STAGES), TRAIN.pretraining_folder]
    unfinished = [stage.name for stage, state in stage_states(city, choices).items() if state.name != "done"]
    if TRAIN.has_unfinished_pretraining(city):
        unfinished.append(TRAIN.pretraining_folder)
    return unused_files(city, folders, unfinished)


def clean_city(city: CityStore, choices: Choices, *, dry_run: bool, drop_vectors: bool, drop_models: bool) -> Cleaned:
    """Remove the files that no result needs. Unused image vectors and models are costly, and go only on request."""
    wait_s = config.setup_of(city, choices).settings.of(RUNTIME).wait_s
    with claimed(city, wait_s=wait_s):
        unused = _unused(city, choices)
        unneeded = dict(unused.leftovers)
        if drop_vectors:
            unneeded |= unused.vectors
        if drop_models:
            unneeded |= unused.models
        # Keep any file of the store that a city uses as a source, such as an earlier model.
        sources = {resolved(source) for _, source in sources_of_store(city.store)}
        unneeded = {path: size for path, size in unneeded.items() if resolved(city.uri(path)) not in sources}
        if not dry_run:
            for path in unneeded:
                files.remove(city.uri(path))
    return Cleaned(
        removed=unneeded,
        kept_vectors={} if drop_vectors else unused.vectors,
        kept_models={} if drop_models else unused.models,
    )
