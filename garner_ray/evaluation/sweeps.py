"""Trains the points of a grid side by side, and keeps each as a named run. A run that is there already is skipped."""

import logging
import time
from dataclasses import dataclass
from functools import partial

from garner_ray.errors import DamagedFileError, GarnerError
from garner_ray.evaluation.apart import SECONDS_FOR_A_MODEL, train_apart, workers_for
from garner_ray.evaluation.grid import SWEPT_SECTIONS
from garner_ray.evaluation.studies import READ_FOR_A_RUN, StudyPipeline
from garner_ray.pipeline import config
from garner_ray.pipeline.freshness import stage_state, stages_for, stored_inputs
from garner_ray.pipeline.manifests import new_manifest
from garner_ray.pipeline.running import validate, with_repairs
from garner_ray.pipeline.unused import refuse_unused
from garner_ray.settings import RUNTIME, Choices
from garner_ray.stages.declaration import AnyStage, Setup
from garner_ray.stages.evaluate import EVALUATE
from garner_ray.stages.graphs import GRAPHS
from garner_ray.stages.train import TRAIN, with_record
from garner_ray.store import runs
from garner_ray.store.city import CityStore
from garner_ray.store.claim import claimed
from garner_ray.store.manifest import Manifest, Receipt, fingerprint

log = logging.getLogger(__name__)

# Each model of a sweep is new, and trains within one task.
_FIXED = {
    TRAIN.key("model"): None,
    TRAIN.key("with_cities"): None,
    TRAIN.key("workers"): None,
    TRAIN.key("retrain"): None,
}


@dataclass(frozen=True)
class _Point:
    """All that a worker needs to make one named run."""

    name: str
    setup: Setup
    manifest: Manifest
    """The run's manifest, without what training adds to it."""


def _make_run(point: _Point, *, use_gpu: bool) -> str | None:
    """Train, and keep the result as a named run. Return the error, if any, so that the other points go on."""
    store = point.setup.city.stage(TRAIN.name)
    started = time.monotonic()
    key = fingerprint(point.name, point.manifest.fingerprint, point.manifest.version)
    try:
        keep = ("model", "losses", "embeddings")
        made = train_apart(store, point.setup, key=key, version=point.manifest.version, use_gpu=use_gpu, keep=keep)
    except DamagedFileError:
        raise
    except GarnerError as error:
        return str(error)
    timed = point.manifest.finished(seconds=time.monotonic() - started)
    runs.write_run(store, point.name, timed.model_copy(update=dict(made)))
    return None


def _is_made(point: _Point) -> bool:
    """Whether the point's run is there. Raise an error if another result has its name."""
    store = point.setup.city.stage(TRAIN.name)
    if not runs.is_taken(store, point.name):
        return False
    kept = runs.read_run(store, point.name)
    changed = sorted(name for name, value in point.manifest.inputs.items() if kept.inputs.get(name) != value)
    if changed or kept.version != point.manifest.version:
        raise GarnerError(
            f"The run {point.name} is there already, and differs in {', '.join(changed) or 'its method'}. Give the "
            f"sweep another --name, or first free that one: garner runs {store.city.options()} --remove {point.name}"
        )
    return not store.damaged_files(kept)


class SweepPipeline(StudyPipeline):
    """A pipeline that also makes the named runs of a sweep."""

    def sweep(self, city: CityStore, points: dict[str, Choices], choices: Choices) -> dict[str, str]:
        """Make the run of each point that has none. Return the errors of those that failed, by name.

        The city remembers the `choices` of its map and photos. All the others apply to the sweep alone.
        """
        for_all = {name: value for name, value in choices.items() if not name.startswith(EVALUATE.key(""))}
        setups = {name: self._checked_setup(city, name, point, choices) for name, point in points.items()}
        of_sources = {name: value for name, value in for_all.items() if not name.startswith(SWEPT_SECTIONS)}
        for stage in dict.fromkeys(need for setup in setups.values() for need in GRAPHS.needs(setup)):
            self.run(city, stage, of_sources)
        with claimed(city, wait_s=next(iter(setups.values())).settings.of(RUNTIME).wait_s):
            TRAIN.record_earlier_runs(city)
            return with_repairs(lambda: self._make_runs(setups))

    def _checked_setup(self, city: CityStore, name: str, point: Choices, for_all: Choices) -> Setup:
        runs.check_new_name(city.stage(TRAIN.name), name)
        for setting in point:
            if for_all.get(setting) is not None:
                raise GarnerError(f"{config.display_name(setting)} is both set and swept. Give it only in the grid.")
        for setting in _FIXED:
            if (for_all | point).get(setting):
                raise GarnerError(
                    f"{config.display_name(setting)} has no effect on a sweep, which trains each new model of one "
                    "city on one worker. Leave it out, or use `garner train --run NAME`."
                )
        remembered = config.remembered(city)
        choices = config.with_implied(city, remembered, _FIXED | for_all | point)
        setup = Setup(city, config.resolve(remembered | choices))
        validate(setup, TRAIN, choices)
        refuse_unused(setup.settings, EVALUATE, config.starting_with(READ_FOR_A_RUN, choices))
        EVALUATE.check(setup, choices)
        return setup

    def _earlier_results(self, setup: Setup, made: dict[str, Manifest]) -> dict[AnyStage, Manifest]:
        """Add the earlier stages' results to `setup`, and return their manifests. `made` caches unpublished ones."""
        manifests: dict[AnyStage, Manifest] = {}
        for stage in stages_for(TRAIN, setup)[:-1]:
            key = fingerprint(stage.name, stored_inputs(stage, setup), stage.sources(setup))
            if key not in made:
                state = stage_state(stage, setup, {})
                if state.name == "done" and state.manifest:
                    made[key] = state.manifest
                else:
                    log.info(f"{stage.command}: {setup.city.name}, for the sweep")
                    made[key] = self.run_stage(stage, setup, stage.name, earlier=manifests)
            manifests[stage] = made[key]
            setup.results[stage.name] = stage.result.of(made[key])
        return manifests

    def _make_runs(self, setups: dict[str, Setup]) -> dict[str, str]:
        made: dict[str, Manifest] = {}
        points = []
        for name, setup in setups.items():
            earlier = self._earlier_results(setup, made)
            manifest = new_manifest(TRAIN, setup, TRAIN.source_ids(setup), Receipt(), earlier)
            points.append(_Point(name, setup, with_record(setup.city, manifest, earlier)))
        to_make = [point for point in points if not _is_made(point)]
        log.info(f"The sweep has {len(points):,} runs, of which {len(points) - len(to_make):,} are there already")
        if not to_make:
            return {}
        first = to_make[0].setup
        with self.working(EVALUATE, first, EVALUATE.name) as run:  # A mistake in the labels shows before training.
            if all("skipped" in truth.facts for truth in EVALUATE.ground_truths(run, None).values()):
                log.warning("The city has no labels to score the runs on. Give --labels, now or to `evaluate` later")
        with self.working(TRAIN, first, TRAIN.name) as run:
            workers = workers_for(len(to_make), run.executor.capacity)
            make_run = partial(_make_run, use_gpu=workers.use_cuda)
            errors = run.executor.call("training runs", make_run, to_make, workers=workers, seconds=SECONDS_FOR_A_MODEL)
        return {point.name: error for point, error in zip(to_make, errors, strict=True) if error}
