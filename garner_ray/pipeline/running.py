"""Brings a city up to date: runs each stage that is missing or stale, and nothing else."""

import gc
import logging
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from dataclasses import replace
from typing import TypeVar

from garner_ray.errors import DamagedFileError, GarnerError
from garner_ray.execution.capacity import Capacity
from garner_ray.execution.executor import Executor, LostWorkError
from garner_ray.execution.ray.connection import connect
from garner_ray.execution.ray.executor import executor_for, find_capacity
from garner_ray.pipeline import GOAL, STAGES, config
from garner_ray.pipeline.freshness import State, is_usable, stage_state, stages_for
from garner_ray.pipeline.lists import log_list_changes
from garner_ray.pipeline.manifests import new_manifest, this_machine
from garner_ray.pipeline.moves import is_reachable, paths_in
from garner_ray.pipeline.outcomes import Outcome, Outcomes
from garner_ray.pipeline.unused import refuse_unused
from garner_ray.settings import RUNTIME, Choices, Settings
from garner_ray.stages.declaration import AnyStage, Run, Setup, published, require_file
from garner_ray.stages.images import IMAGES
from garner_ray.stages.train import TRAIN, with_record
from garner_ray.store import files, runs
from garner_ray.store.city import CityStore, discard_if_damaged
from garner_ray.store.claim import all_claimed, claimed, holder
from garner_ray.store.failures import cause_of, forget_failure, record_failure
from garner_ray.store.manifest import Manifest, Receipt

log = logging.getLogger(__name__)

_MAX_REPAIRS = 20
T = TypeVar("T")


def validate(setup: Setup, last: AnyStage, choices: Choices) -> list[AnyStage]:
    """Validate the choices. Return the stages that the user asked for: `last`, and those whose files were named."""
    refuse_unused(setup.settings, last, choices)
    asked_for = [last]
    for stage in STAGES:
        for name, uri in setup.settings.of(stage).files().items():
            if choices.get(stage.key(name)):
                require_file(stage, name, uri)
                asked_for.append(stage)
    for stage in stages_for(last, setup):
        stage.check(setup, choices)
    return asked_for


def _settings_to_forget(setup: Setup, failed: AnyStage, before: Choices) -> set[str]:
    """Return the settings that may have caused a failure. Restoring them lets a run without options work as before."""
    sections = {failed.name}
    to_goal = STAGES[: STAGES.index(GOAL) + 1]
    if failed in to_goal and any(setup.city.stage(stage.name).manifest() for stage in to_goal[to_goal.index(failed) :]):
        # Any new choice may be the cause. But a stage whose earlier source is gone cannot go back to its old ones.
        for stage in STAGES:
            earlier = paths_in([value for name, value in before.items() if name.startswith(stage.key(""))])
            if STAGES.index(stage) > STAGES.index(failed) or all(map(is_reachable, earlier)):
                sections.add(stage.name)
    elif not failed.applies_to(setup):  # It lacks a source, which is no fault of its other settings.
        return set()
    names = {name for name in config.options() if name.partition(".")[0] in sections} | set(failed.also_reads)
    for stage in STAGES:
        # Mutually exclusive settings are restored together, or the old and the new could contradict each other.
        linked = {name for group in stage.alternatives for name in group}
        if linked & names and any(map(before.get, linked)):
            names |= linked
    return names


def _forget_failed(setup: Setup, failed: AnyStage, before: Choices, choices: Choices) -> None:
    """Restore the remembered settings that may have made a stage fail to their values `before` this run."""
    with suppress(GarnerError), files.without_retries():
        forgotten = _settings_to_forget(setup, failed, before)
        config.remember(setup.city, before | {name: one for name, one in choices.items() if name not in forgotten})
        new = config.to_remember(choices)
        changed = [name for name, value in new.items() if name in forgotten and value != before.get(name)]
        if changed:
            log.warning(f"{failed.command} failed, so these choices are not remembered: {', '.join(changed)}")


def _record_move(city: CityStore) -> None:
    """Record any move of the city, unless the store is read-only or busy. Sources are found without the record too."""
    if config.has_unrecorded_move(city) and not holder(city):
        with suppress(GarnerError), claimed(city, wait_s=1):
            config.record_move(city)


def with_repairs(work: Callable[[], T]) -> T:
    """Call `work` again whenever it loses a machine or meets a damaged file. It resumes from what is stored."""
    for _ in range(_MAX_REPAIRS):
        try:
            return work()
        except LostWorkError:
            log.warning("Work was lost with a machine; going on from what is stored")
        except DamagedFileError as error:
            if not error.uri or not discard_if_damaged(error.uri):
                raise
            log.warning(f"{error.uri} is damaged; making it again")
        gc.collect()  # Ray ends the attempt's actors only once its traceback is gone.
    return work()


class Pipeline(ExitStack):
    """Runs stages. As a context manager, it keeps one connection to Ray for any number of cities."""

    _current_stage: AnyStage
    """The stage to blame if an error is raised now."""
    _own_gpus = 0
    """How many GPUs this process itself holds."""

    def run(self, city: CityStore, last: AnyStage, given: Choices, *, keep_as: str | None = None) -> Outcomes:
        """Bring `last` and the stages that it needs up to date. The city adds `given` to its remembered choices.

        `keep_as` makes the trained result a named run. A name that another result has is refused before any work.
        """
        trained = city.stage(TRAIN.name)
        if keep_as is not None:
            runs.check_new_name(trained, keep_as)
        _record_move(city)
        before = config.remembered(city)
        choices = config.with_implied(city, before, given)
        setup = Setup(city, config.resolve(before | choices))
        asked_for = validate(setup, last, choices)
        machines = setup.settings.of(RUNTIME)
        states: dict[AnyStage, State] = {}
        outcomes: Outcomes = {}
        other_cities = []
        for stage in stages_for(last, setup):
            if stage is TRAIN:
                other_cities = self._prepare_other_cities(setup)
            states[stage] = stage_state(stage, setup, states)
            manifest = self._usable_manifest(stage, states[stage], asked_for)
            if manifest:
                outcomes[stage] = Outcome(manifest, ran=False, missing=states[stage].missing)
        if keep_as is not None:
            runs.refuse_if_taken(trained, keep_as, outcomes[TRAIN].manifest if TRAIN in outcomes else None)
        has_its_name = keep_as is None or runs.is_taken(trained, keep_as)
        if len(outcomes) == len(states) and config.to_remember(before | choices) == before and has_its_name:
            forget_failure(city, [stage.name for stage in outcomes])
            return outcomes
        # Training on other cities writes its working files into their folders.
        with all_claimed([city, *other_cities], wait_s=machines.wait_s):
            # Read the record again: another run may have changed it while this one waited.
            if config.has_unrecorded_move(city):
                config.record_move(city)
            TRAIN.record_earlier_runs(city)
            before = config.remembered(city)
            outcomes = {}
            self._current_stage = last
            choices = config.with_implied(city, before, given)
            setup = Setup(city, config.resolve(before | choices))
            log_list_changes(before, before | choices)
            config.remember(city, before | choices)
            try:
                with_repairs(lambda: self._run_stale(Setup(city, setup.settings), last, asked_for, outcomes, keep_as))
            except Exception as error:  # Ctrl-C keeps the choices, so that a run without options resumes.
                _forget_failed(setup, self._current_stage, before, choices)
                record_failure(city, self._current_stage.name, cause_of(error))
                raise
            forget_failure(city, [stage.name for stage in outcomes])
        return outcomes

    def run_apart(self, stage: AnyStage, setup: Setup, folder: str) -> Manifest:
        """Run one stage on the results in `setup`, with its files in the city's `folder`, and return its manifest.

        The manifest is not published and no setting is remembered, so the city stays as it was.
        """
        other_cities = self._prepare_other_cities(setup) if stage is TRAIN else []
        with all_claimed([setup.city, *other_cities], wait_s=setup.settings.of(RUNTIME).wait_s):
            if stage is TRAIN:
                self._check_workers(setup, before=stage)
            return with_repairs(lambda: self.run_stage(stage, setup, folder))

    def _prepare_other_cities(self, setup: Setup) -> list[CityStore]:
        """Bring the inputs of the other cities that the model is trained on up to date, and return those cities."""
        machines = {RUNTIME.key(name): value for name, value in setup.settings.of(RUNTIME)}
        cities = TRAIN.other_cities(setup)
        for city in cities:
            self.run(city, TRAIN.needs(setup)[-1], machines)
        return cities

    def _usable_manifest(self, stage: AnyStage, state: State, asked_for: list[AnyStage]) -> Manifest | None:
        """Return the stage's manifest if its stored result can be used, or None if the stage has to run."""
        return state.manifest if is_usable(state, is_asked_for=stage in asked_for) else None

    @staticmethod
    def work(stage: AnyStage, run: Run) -> Receipt:
        """Do a stage's work, and return its files. A subclass may add to the work, as a study does."""
        return stage.run(run)

    def _connect(self) -> None:
        """Connect to Ray until the pipeline closes. Later calls reuse the connection."""
        self.enter_context(connect())

    def _run_stale(
        self, setup: Setup, last: AnyStage, asked_for: list[AnyStage], outcomes: Outcomes, keep_as: str | None
    ) -> None:
        """Run and publish each stage whose stored result cannot be used, and add every stage to `outcomes`."""
        stages = stages_for(last, setup)
        for place, stage in enumerate(stages):
            self._current_stage = stage
            state = stage_state(stage, setup, {})
            store = setup.city.stage(stage.name)
            manifest = self._usable_manifest(stage, state, asked_for)
            if stage is TRAIN and keep_as is not None:
                runs.refuse_if_taken(store, keep_as, manifest)
            if manifest:
                outcomes.setdefault(stage, Outcome(manifest, ran=False, missing=state.missing))
                sources = stage.sources(setup)
                if manifest.sources != sources:  # The sources have moved.
                    store.publish(manifest.model_copy(update={"sources": sources}))
            else:
                self._before_stage(stage, setup, state.why, stages[place + 1 :])
                manifest = self.run_stage(stage, setup, stage.name)
                if stage is TRAIN:
                    manifest = TRAIN.publish(setup.city, manifest, stages_for(TRAIN, setup)[:-1])
                else:
                    store.publish(manifest)
                outcomes[stage] = Outcome(manifest, ran=True)
                setup.results[stage.name] = stage.result.of(manifest)
            if stage is TRAIN and keep_as is not None:
                earlier = published(setup.city, stages_for(TRAIN, setup)[:-1])
                runs.write_run(store, keep_as, with_record(setup.city, manifest, earlier))
                log.info(f"Kept the result as the run {keep_as}")

    def _before_stage(self, stage: AnyStage, setup: Setup, why: str, later: list[AnyStage]) -> None:
        """Announce a stage, and check what the later ones need: better now than after this one has taken hours."""
        log.info(f"{stage.command}: {setup.city.name}{f' ({why})' if why else ''}")
        if IMAGES in later:
            self._check_weights(setup, before=stage)
        if TRAIN in (stage, *later):
            self._check_workers(setup, before=stage)

    def capacity(self, settings: Settings) -> Capacity:
        """Return the machines that work can run on. That may start Ray."""
        return find_capacity(settings.of(RUNTIME), self._connect)

    def executor(self, setup: Setup, folder: str, shared_files: list[str]) -> AbstractContextManager[Executor]:
        """Give an executor for work in one of the city's folders. Its workers must all see the `shared_files`."""
        capacity = self.capacity(setup.settings)
        return executor_for(setup.city.stage(folder), capacity, setup.settings.of(RUNTIME), self._connect, shared_files)

    def _check_weights(self, setup: Setup, *, before: AnyStage) -> None:
        self._current_stage = IMAGES
        IMAGES.check_weights(setup)
        self._current_stage = before

    def _check_workers(self, setup: Setup, *, before: AnyStage) -> None:
        before.files_for_workers(setup)  # A missing file is reported without starting Ray.
        capacity = self.capacity(setup.settings)
        self._current_stage = TRAIN
        TRAIN.check_workers(setup, capacity)
        self._current_stage = before

    @contextmanager
    def working(self, stage: AnyStage, setup: Setup, folder: str) -> Iterator[Run]:
        """Give the `Run` with which a stage works in one of the city's folders."""
        shared_files = stage.files_for_workers(setup)
        source_ids = stage.source_ids(setup)
        version = stage.code_version(setup)
        with self.executor(setup, folder, shared_files) as executor:
            yield Run(**vars(setup), executor=replace(executor, version=version), source_ids=source_ids)

    def run_stage(
        self, stage: AnyStage, setup: Setup, folder: str, earlier: Mapping[AnyStage, Manifest] | None = None
    ) -> Manifest:
        """Run one stage, and return its unpublished manifest. By default, the `earlier` results are the city's own."""
        store = setup.city.stage(folder)
        with self.working(stage, setup, folder) as run:
            bytes_before = store.size_bytes()
            started = time.monotonic()
            with run.executor.usage.of_this_process(gpus=self._own_gpus):
                made = self.work(stage, run)
        manifest = new_manifest(
            stage, setup, run.source_ids, made, earlier or published(setup.city, stage.needs(setup))
        )
        stored_bytes = max(0, store.size_bytes() - bytes_before)
        manifest.usage = vars(run.executor.usage) | {"stored_bytes": stored_bytes}
        if not bytes_before:  # Only a run that had nothing to reuse tells how fast the machine is.
            manifest.usage["whole_run_on"] = this_machine()
        return manifest.finished(seconds=time.monotonic() - started, tasks=run.executor.summary())
