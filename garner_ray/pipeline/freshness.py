"""Decides whether each stage's stored result is up to date with the city's sources and settings."""

import logging
from dataclasses import dataclass
from functools import partial
from typing import Any

from garner_ray.errors import DamagedFileError
from garner_ray.pipeline import GOAL, STAGES
from garner_ray.stages.declaration import AnyStage, Setup, Staleness
from garner_ray.stages.images import IMAGES
from garner_ray.stages.roads import ROADS
from garner_ray.store.manifest import Manifest

log = logging.getLogger(__name__)

_RESULT = " result"
SourceIds = dict[str, str | None]


@dataclass(frozen=True)
class State:
    """Whether a stage's stored result can be used, and why not if it cannot."""

    name: str
    """One of `done`, `not run`, `partial`, `out of date`, `damaged` and `skipped`."""
    why: str = ""
    manifest: Manifest | None = None
    missing: tuple[str, ...] = ()
    """The stage's sources that are not where the city remembers them."""
    staleness: Staleness | None = None


def is_usable(state: State, *, is_asked_for: bool) -> bool:
    """Whether a run uses the stage's stored result. One that is incomplete is added to if its stage is asked for."""
    is_stale = state.staleness and (state.staleness.kind == "unchecked" or is_asked_for)
    return state.name == "done" and not is_stale


def stages_for(last: AnyStage, setup: Setup) -> list[AnyStage]:
    """Return `last` and all the stages that must run before it, in order."""
    wanted = {last}
    for stage in reversed(STAGES):
        if stage in wanted:
            wanted.update(stage.needs(setup))
    # Roads help to notice photos with swapped coordinates, but photos can be encoded without them.
    if IMAGES in wanted and setup.settings.of(ROADS).is_chosen:
        wanted.add(ROADS)
    return [stage for stage in STAGES if stage in wanted and not (stage is IMAGES and IMAGES.is_turned_off(setup))]


def stored_inputs(stage: AnyStage, setup: Setup) -> dict[str, Any]:
    """Return what a result depends on apart from its sources: its settings, and the earlier results' content ids."""
    earlier = {need.name + _RESULT: setup.result(need).content_id for need in stage.needs(setup)}
    return dict(setup.settings.of(stage).inputs()) | earlier


def _is_same_place(setup: Setup, then: str | None, now: str) -> bool:
    """Whether two paths are the same. One inside the store, such as a downloaded map, is compared relative to it."""
    store = setup.city.store
    return then == now or (now.startswith(f"{store}/") and (then or "").endswith(now.removeprefix(store)))


def _id_of_missing(setup: Setup, manifest: Manifest, name: str, location: str, recorded: str | None) -> str:
    """Return a missing source's recorded id if its path is unchanged, so that a store can be copied without it."""
    is_unchanged = _is_same_place(setup, manifest.sources.get(name, location), location)
    return recorded if recorded and is_unchanged else location


def _missing(stage: AnyStage, setup: Setup, ids: SourceIds) -> dict[str, str]:
    return {name: location for name, location in stage.sources(setup).items() if location and ids[name] is None}


def _changes(stage: AnyStage, setup: Setup, manifest: Manifest, ids: SourceIds | None = None) -> str:
    """Describe what has changed since the manifest was written, if anything. Sources count only if `ids` is given."""
    missing = _missing(stage, setup, ids) if ids else {}
    if manifest.version != stage.code_version(setup):
        if not missing:
            return "garner-ray's method changed"
        # Without its source the result cannot be remade, and one from older code is better than none.
        lost = next(iter(missing.values()))
        log.warning(f"{stage.command}'s method has changed, but {lost} is gone, so its earlier result is kept")
    # A setting that did not exist when the result was made counts as having had its default.
    then = stage.settings().inputs() | manifest.inputs
    now = dict.fromkeys(name for name in then if name.endswith(_RESULT)) | stored_inputs(stage, setup)
    now |= ids or {}
    now |= {name: _id_of_missing(setup, manifest, name, path, then.get(name)) for name, path in missing.items()}
    changed = sorted(name for name, value in now.items() if value != then.get(name))
    return f"{', '.join(changed)} changed" if changed else ""


def stage_state(stage: AnyStage, setup: Setup, earlier: dict[AnyStage, State]) -> State:
    """Return the stage's state, given those of the `earlier` stages. If it is done, add its result to `setup`."""
    store = setup.city.stage(stage.name)
    manifest = store.manifest()
    if manifest is None:
        finished = store.finished_tasks()
        return State("partial", f"{finished:,} tasks finished") if finished else State("not run")
    waiting = [need for need in stage.needs(setup) if not setup.has(need)]
    if waiting:
        return State("out of date", f"{waiting[0].command} is {earlier[waiting[0]].name}", manifest)
    ids = stage.source_ids(setup)
    state = partial(State, manifest=manifest, missing=tuple(_missing(stage, setup, ids).values()))
    changes = _changes(stage, setup, manifest, ids)
    if changes:
        return state("out of date", changes)
    damaged = store.damaged_files(manifest)
    if damaged:
        return state("damaged", f"{damaged[0].path} is missing or has the wrong size")
    result = stage.result.of(manifest)
    try:
        staleness = stage.verify(setup, result)
    except DamagedFileError as error:
        return state("damaged", f"{error.uri} differs from its checksum")
    if staleness and staleness.kind == "changed":
        return state("out of date", staleness.reason)
    setup.results[stage.name] = result
    return state("done", staleness.reason if staleness else "", staleness=staleness)


def city_states(setup: Setup) -> dict[AnyStage, State]:
    """Return the state of each stage that `garner status` shows."""
    needed = stages_for(GOAL, setup)
    states = dict[AnyStage, State]()
    for stage in STAGES:
        if stage in needed or STAGES.index(stage) > STAGES.index(GOAL):
            states[stage] = stage_state(stage, setup, states)
        else:
            states[stage] = State("skipped", stage.unused_because, setup.city.stage(stage.name).manifest())
    idle = {stage for stage, state in states.items() if stage.is_optional and state.name in ("skipped", "not run")}
    return {stage: state for stage, state in states.items() if stage in needed or stage not in idle}


def why_outdated(stage: AnyStage, setup: Setup) -> str | None:
    """Return why the stage's result is out of date, or None. It reads manifests only, so it is quick for any city."""
    manifest = setup.city.stage(stage.name).manifest()
    if manifest is None:
        return f"{stage.command} has not finished"
    for need in stage.needs(setup):
        reason = None if setup.has(need) else why_outdated(need, setup)
        if reason:
            return reason
    setup.results[stage.name] = stage.result.of(manifest)
    changes = _changes(stage, setup, manifest)
    return f"{changes} since {stage.command} ran" if changes else None
