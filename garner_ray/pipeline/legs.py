"""Takes one city among many as far as it can go in one place, and says where it must go next."""

import logging
import os
import socket
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from typing import Any

from garner_ray.errors import GarnerError
from garner_ray.execution.capacity import Capacity, Machines, Workers
from garner_ray.execution.executor import Executor
from garner_ray.execution.in_process import InProcessExecutor
from garner_ray.pipeline import config
from garner_ray.pipeline.freshness import State
from garner_ray.pipeline.outcomes import Outcomes
from garner_ray.pipeline.placement import Place, place_of
from garner_ray.pipeline.running import Pipeline
from garner_ray.recipes import chosen_recipe
from garner_ray.settings import Choices
from garner_ray.stages.declaration import AnyStage, Run, Setup
from garner_ray.stages.images import IMAGES
from garner_ray.stages.roads import ROADS
from garner_ray.stages.train import TRAIN
from garner_ray.store import failures
from garner_ray.store.city import CityStore
from garner_ray.store.manifest import Manifest, Receipt

log = logging.getLogger(__name__)


def _this_process() -> tuple[str, int]:
    return socket.gethostname(), os.getpid()


@dataclass(frozen=True)
class Goal:
    """What is to be done for each of many cities."""

    last: AnyStage
    summarise: Callable[[CityStore, Outcomes], Any]
    """Returns what the driver keeps of a finished city. It runs wherever the city finishes."""
    work: Callable[[AnyStage, Run], Receipt] = Pipeline.work
    keep_as: str | None = None
    driver: tuple[str, int] = field(default_factory=_this_process)


@dataclass(frozen=True)
class CityJob:
    """One city on its way to the goal. It has ended when it has a `summary` or an `error`."""

    city: CityStore
    choices: Choices
    place: Place | None = None
    """Where its next stage runs."""
    ran: tuple[str, ...] = ()
    """The names of the stages that this command has run so far."""
    summary: Any = None
    error: str | None = None
    messages: tuple[tuple[int, str], ...] = ()
    """The level and the text of each line that a worker has logged, for the driver to show."""

    def failed(self, cause: str, stage: str = ROADS.name) -> "CityJob":
        """Return the job as one that has ended in an error, and have the city remember that, even if it is new."""
        try:
            config.remember(self.city, config.remembered(self.city))
        except GarnerError:
            log.warning(f"The failure of {self.city.name} cannot be recorded in the store")
        failures.record_failure(self.city, stage, cause)
        return replace(self, place=None, error=cause)


class _Paused(BaseException):
    """The next stage belongs in another place. As after Ctrl-C, the city keeps its choices."""

    def __init__(self, place: Place) -> None:
        self.place = place


class _Collector(logging.Handler):
    def __init__(self) -> None:
        super().__init__()
        self.messages: list[tuple[int, str]] = []

    def emit(self, record: logging.LogRecord) -> None:
        self.messages.append((record.levelno, record.getMessage()))


@contextmanager
def _collecting_log(goal: Goal) -> Iterator[list[tuple[int, str]]]:
    """Collect what a worker logs within the block, which nobody would see otherwise."""
    collector = _Collector()
    logger = logging.getLogger("garner_ray")
    if goal.driver != _this_process():
        logger.setLevel(logging.INFO)
        logger.addHandler(collector)
    try:
        yield collector.messages
    finally:
        logger.removeHandler(collector)


class LegPipeline(Pipeline):
    """Runs the stages that belong in its `place`, and stops before any other. With no place it only looks."""

    is_alone = False
    """Whether no other city has work to do, so that every stage of this one belongs on the cluster."""

    def __init__(self, goal: Goal, place: Place | None, has_gpu: Callable[[], bool]) -> None:
        super().__init__()
        self.place = place
        self._goal = goal
        self._has_gpu = has_gpu

    def advance(self, job: CityJob) -> CityJob:
        """Return the job after this leg. No error of one city leaves this method."""
        self._city = job.city
        self._ran = list(job.ran)
        self._current_stage = ROADS
        with _collecting_log(self._goal) as messages:
            try:
                if job.choices.get(TRAIN.key("recipe")):  # A worker has yet to import one that the user has named.
                    chosen_recipe(job.choices[TRAIN.key("recipe")])
                outcomes = self.run(job.city, self._goal.last, job.choices, keep_as=self._goal.keep_as)
                outcomes = {stage: replace(one, ran=stage.name in self._ran) for stage, one in outcomes.items()}
                job = replace(job, place=None, summary=self._goal.summarise(job.city, outcomes))
            except _Paused as paused:
                job = replace(job, place=paused.place)
            except Exception as error:
                job = job.failed(failures.cause_of(error), self._current_stage.name)
        return replace(job, ran=tuple(self._ran), messages=tuple(messages))

    def work(self, stage: AnyStage, run: Run) -> Receipt:  # type: ignore[override]
        return self._goal.work(stage, run)

    def _usable_manifest(self, stage: AnyStage, state: State, asked_for: list[AnyStage]) -> Manifest | None:
        # A stage that runs whenever it is asked to, as after --refresh-roads, runs in one leg only.
        if state.name == "done" and stage.name in self._ran:
            return state.manifest
        return super()._usable_manifest(stage, state, asked_for)

    def _prepare_other_cities(self, setup: Setup) -> list[CityStore]:
        if self.place != "cluster" and TRAIN.other_cities(setup):
            raise _Paused("cluster")
        return super()._prepare_other_cities(setup)

    def _before_stage(self, stage: AnyStage, setup: Setup, why: str, later: list[AnyStage]) -> None:
        if setup.city == self._city:
            place = "cluster" if self.is_alone else place_of(stage, setup, self._has_gpu)
            if self.place is None and IMAGES in later:
                self._check_weights(setup, before=stage)
            if place != self.place and stage.name not in self._ran:
                raise _Paused(place)
            self._ran.append(stage.name)
        super()._before_stage(stage, setup, why, later)


class WorkerPipeline(LegPipeline):
    """Runs a leg in this process, as one of the `workers`. It keeps the encoder's weights from one city to the next."""

    def __init__(self, goal: Goal, place: Place, workers: Workers, *, cluster_has_gpu: bool) -> None:
        super().__init__(goal, place, lambda: cluster_has_gpu)
        self._own_gpus = workers.gpus
        self._own_capacity = Capacity([Machines(workers.threads, workers.use_cuda)], workers.use_cuda, True)
        self._loaded: dict[str, Any] = {}

    def _check_weights(self, setup: Setup, *, before: AnyStage) -> None:
        """Check nothing: the driver has."""

    def _check_workers(self, setup: Setup, *, before: AnyStage) -> None:
        """Check nothing: training is placed, and its workers are checked, when its turn comes."""

    def executor(self, setup: Setup, folder: str, shared_files: list[str]) -> AbstractContextManager[Executor]:
        return nullcontext(InProcessExecutor(setup.city.stage(folder), 1, self._own_capacity, loaded=self._loaded))
