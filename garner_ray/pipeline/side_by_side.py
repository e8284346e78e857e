"""Brings many cities up to date at once. Small ones run side by side, and a large one takes the whole cluster."""

import logging
import time
from collections.abc import Mapping
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import pyarrow as pa

from garner_ray.errors import GarnerError
from garner_ray.execution import allocation
from garner_ray.execution.capacity import ANY_CPUS, Capacity, Workers
from garner_ray.execution.executor import Executor, Step, WorkerDiedError
from garner_ray.pipeline import config
from garner_ray.pipeline.legs import CityJob, Goal, LegPipeline, WorkerPipeline
from garner_ray.pipeline.many_cities import ByCity
from garner_ray.pipeline.placement import Place
from garner_ray.pipeline.running import with_repairs
from garner_ray.printing import Progress
from garner_ray.settings import RUNTIME, Choices, Settings
from garner_ray.stages.declaration import Setup
from garner_ray.stages.roads import ROADS
from garner_ray.stages.train import TRAIN
from garner_ray.store.city import CityStore

log = logging.getLogger(__name__)

_CITY_SECONDS = 5
_CITY_MEMORY_BYTES = 3 << 29
# A GPU node takes minutes to start, and a small city's photos under one.
_CITIES_FOR_A_GPU = 4


def _on_a_core(goal: Goal, job: CityJob, *, cluster_has_gpu: bool) -> CityJob:
    return WorkerPipeline(goal, "core", ANY_CPUS, cluster_has_gpu=cluster_has_gpu).advance(job)


class _ModelWorker:
    """A step of a stream whose items are cities. It loads an encoder once for all of them."""

    def __init__(self, goal: Goal, workers: Workers, mailbox: "_Mailbox") -> None:
        self._pipeline = WorkerPipeline(goal, "model", workers, cluster_has_gpu=bool(workers.gpus))
        self._mailbox = mailbox

    def __call__(self, item: pa.Table) -> pa.Table:
        self._mailbox.put(self._pipeline.advance(self._mailbox.get(item["city"][0].as_py())))
        return item


class _Mailbox:
    """The jobs of a stream by their cities' names, since its items can hold only Arrow's types."""

    def __init__(self, jobs: list[CityJob]) -> None:
        self._jobs = {job.city.name: job for job in jobs}

    def get(self, name: str) -> CityJob:
        return self._jobs[name]

    def put(self, job: CityJob) -> None:
        self._jobs[job.city.name] = job


class _Driver:
    """Sends each job to the place of its next stage, until all have ended."""

    def __init__(self, goal: Goal, machines: Settings, pipeline: LegPipeline, jobs: list[CityJob]) -> None:
        self._goal = goal
        self._machines = machines
        self._pipeline = pipeline
        self._ended = 0
        self.jobs = {job.city: job for job in jobs}

    @cached_property
    def capacity(self) -> Capacity:
        return self._pipeline.capacity(self._machines)

    def waiting_for(self, place: Place) -> list[CityJob]:
        return [job for job in self.jobs.values() if job.place == place]

    def _executor(self, jobs: list[CityJob]) -> AbstractContextManager[Executor]:
        return self._pipeline.executor(Setup(jobs[0].city, self._machines), ROADS.name, [])

    def take(self, job: CityJob) -> None:
        """Note a job's new state, and show what its worker has logged."""
        for level, text in job.messages:
            log.log(level, f"[{job.city.name}] {text}")
        self.jobs[job.city] = replace(job, messages=())
        if job.place is None:
            self._ended += 1
            count = f"{self._ended:,} of {len(self.jobs):,}"
            if job.error:
                log.warning(f"{job.city.name} failed ({count}): {job.error.splitlines()[0]}")
            elif job.ran:
                log.info(f"{job.city.name} is done ({count})")

    def on_cores(self) -> None:
        """Run every waiting job as one task. A city that kills its worker again and again fails alone."""
        while jobs := self.waiting_for("core"):
            workers = ANY_CPUS
            if self.capacity.is_one_machine:
                workers = replace(workers, count=max(1, allocation.memory_bytes() // _CITY_MEMORY_BYTES))
            advance = partial(_on_a_core, self._goal, cluster_has_gpu=self.capacity.use_gpu)
            try:
                with self._executor(jobs) as executor:
                    for _, job, _ in executor.run_each("city", advance, jobs, workers, _CITY_SECONDS):
                        self.take(job)
            except WorkerDiedError as error:
                job = jobs[error.index]
                self.take(job.failed(str(error), _first_unfinished(job.city)))

    def on_models(self) -> None:
        """Pass the waiting jobs through workers that each keep a model."""
        jobs = self.waiting_for("model")
        if not jobs:
            return
        workers = self.capacity.encoders(None, useful_gpus=len(jobs) / _CITIES_FOR_A_GPU)
        workers = replace(workers, count=min(workers.count, len(jobs)))
        log.info(f"{len(jobs):,} cities share {workers}" if len(jobs) > 1 else f"{jobs[0].city.name} takes {workers}")
        with self._executor(jobs) as executor, executor.share(_Mailbox, jobs) as mailbox:
            step = Step(_ModelWorker, (self._goal, workers, mailbox), workers)
            for item in executor.stream([{"city": job.city.name} for job in jobs], [step], item_bytes=64):
                self.take(mailbox.get(item["city"]))

    def look(self) -> None:
        """Find where each job's first stage runs. A city that is up to date ends here, with no call to Ray."""
        self._pipeline.place = None
        with Progress("looking at the cities", len(self.jobs), "cities") as progress:
            for job in list(self.jobs.values()):
                self.take(self._pipeline.advance(job))
                progress.advance()
        pending = [job for job in self.jobs.values() if job.place]
        log.info(f"{len(pending):,} of {len(self.jobs):,} cities have work to do")
        if len(pending) == 1:
            self._pipeline.is_alone = True
            self.take(replace(pending[0], place="cluster"))

    def on_the_cluster(self) -> None:
        """Give each waiting job all the machines in turn."""
        self._pipeline.place = "cluster"
        for job in self.waiting_for("cluster"):
            self.take(self._pipeline.advance(job))


def _first_unfinished(city: CityStore) -> str:
    return TRAIN.name if ROADS.finished(city) else ROADS.name


def run_cities(cities: Mapping[CityStore, Choices], goal: Goal, shared: Choices) -> ByCity[Any]:
    """Bring each city up to the goal with its own choices, and return its summary or its error, in the given order.

    Of the `shared` choices, only those of the machines are read.
    """
    started = time.monotonic()
    machines = config.starting_with(RUNTIME.key(""), shared)
    jobs = [CityJob(city, choices | machines) for city, choices in cities.items()]
    with LegPipeline(goal, None, lambda: driver.capacity.use_gpu) as pipeline:
        driver = _Driver(goal, config.resolve(machines), pipeline, jobs)
        driver.look()
        while any(job.place for job in driver.jobs.values()):
            with_repairs(driver.on_cores)
            driver.on_the_cluster()
            # The encoders start once, when no city is still on its way to them.
            if not (driver.waiting_for("core") or driver.waiting_for("cluster")):
                with_repairs(driver.on_models)
    results = ByCity[Any](len(jobs), seconds=time.monotonic() - started)
    for city, job in driver.jobs.items():
        if job.error:
            results.failed[city] = GarnerError(job.error)
        else:
            results.done[city] = job.summary
    return results
