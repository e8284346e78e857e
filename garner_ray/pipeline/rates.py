"""How long each stage takes, and how much it stores, for a city of a given size."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from garner_ray.execution.capacity import ANY_CPUS, Capacity, Workers
from garner_ray.stages.declaration import AnyStage, Setup
from garner_ray.stages.evaluate import EVALUATE
from garner_ray.stages.fetch import FETCH
from garner_ray.stages.graphs import GRAPHS
from garner_ray.stages.images import CORE_S_FOR_A_PHOTO, IMAGES, PAPER_ENCODER
from garner_ray.stages.inputs import INPUTS
from garner_ray.stages.roads import ROADS
from garner_ray.stages.train import TRAIN


class Size(NamedTuple):
    """A city's roads, and its photos or their vectors."""

    roads: int
    photos: int


class _Rate(NamedTuple):
    """What a stage costs on a core of the machine in docs/performance.md, in seconds and in bytes."""

    start_s: float
    """Importing libraries, which many cities in one command do once."""
    fixed_s: float = 0
    road_s: float = 0
    photo_s: float = 0
    fixed_bytes: float = 0
    road_bytes: float = 0
    photo_bytes: float = 0


_RATES: dict[AnyStage, _Rate] = {
    ROADS: _Rate(0.3, road_s=0.9e-4, road_bytes=330),
    FETCH: _Rate(5, photo_bytes=60_000),
    IMAGES: _Rate(1, photo_s=0.5e-4, photo_bytes=2200),
    GRAPHS: _Rate(0.1, road_s=1.2e-4, photo_s=0.3e-4, road_bytes=200, photo_bytes=2000),
    INPUTS: _Rate(0.5, 0.7, road_s=2.5e-4, fixed_bytes=2e6, road_bytes=650, photo_bytes=2000),
    TRAIN: _Rate(2, road_s=6e-4, fixed_bytes=14e6, road_bytes=7000),
    EVALUATE: _Rate(5, road_s=50e-4),
}
_ENCODER_START_S = 5
_GPU_START_S = 60
_CORES_OF_A_GPU = 300
"""A V100 computes about as fast as this many cores."""
_CORE_S_FOR_A_SAMPLED_ROAD = 0.4e-4
_BYTES_OF_A_TRAINED_ROAD = 8000
# The projection is fitted to a sample of at most this many roads, which is stored.
_SAMPLED_ROADS = 12_000
_SAMPLED_ROAD = _Rate(0, road_s=4e-4, road_bytes=10_000)


@dataclass(frozen=True)
class Estimate:
    """A stage's work in words, the workers that it asks for, and its time and storage at the assumed rates."""

    work: str
    workers: Workers
    start_s: float
    work_s: float
    stored_bytes: float
    at_once: int
    """How many cities like this one the machines take side by side."""

    @property
    def seconds(self) -> float:
        """The whole time."""
        return self.start_s + self.work_s


def _cores_for(setup: Setup, size: Size, capacity: Capacity) -> Workers:
    """Return a worker for each shard of roads, or for each core if those are fewer."""
    shards = math.ceil(size.roads / setup.settings.of(ROADS).shard_roads)
    return Workers(max(1, min(shards, ANY_CPUS.room_on(capacity.machines))), cpus=1, threads=1)


def _core_power(workers: Workers) -> float:
    return workers.count * (_CORES_OF_A_GPU if workers.gpus else workers.threads)


def estimate(stage: AnyStage, setup: Setup, size: Size, capacity: Capacity) -> Estimate:
    """Return what the stage costs if it has to do all of its work."""
    rate = _RATES[stage]
    workers = _cores_for(setup, size, capacity)
    start_s = rate.start_s
    seconds = rate.fixed_s + (rate.road_s * size.roads + rate.photo_s * size.photos) / workers.count
    stored = rate.fixed_bytes + rate.road_bytes * size.roads + rate.photo_bytes * size.photos
    work = f"{size.photos:,} photos" if stage in (FETCH, IMAGES) else f"{size.roads:,} roads"
    if stage is FETCH:
        fetch = setup.settings.of(FETCH)
        seconds += size.photos / (fetch.requests_per_s or fetch.service().usual_requests_per_s)
    elif stage is IMAGES and (encoder := IMAGES.sources(setup)["encoder"]):
        workers = IMAGES.workers_for(setup.settings.of(IMAGES), size.photos, capacity)
        photo_s = CORE_S_FOR_A_PHOTO.get(encoder, CORE_S_FOR_A_PHOTO[PAPER_ENCODER])
        start_s += _ENCODER_START_S + _GPU_START_S * workers.gpus
        seconds += size.photos * photo_s / _core_power(workers)
    elif stage is TRAIN:
        settings = setup.settings.of(TRAIN)
        stored += 4 * size.roads * (settings.dim - TRAIN.settings().dim)
        if not settings.model:
            seconds += _SAMPLED_ROAD.road_s * min(size.roads, _SAMPLED_ROADS)
            stored += _SAMPLED_ROAD.road_bytes * min(size.roads, _SAMPLED_ROADS)
        if not settings.model and settings.of_recipe.trains:
            steps = settings.steps
            if steps is None:
                steps_for = settings.chosen.steps_for
                steps = steps_for(size.roads, min(size.photos, size.roads)) if steps_for else 0
            workers = TRAIN.workers_for(settings, size.roads, steps, capacity)
            sampled = steps * min(settings.sample_size, size.roads)
            seconds += sampled * _CORE_S_FOR_A_SAMPLED_ROAD * workers.count / _core_power(workers)
            stored += _BYTES_OF_A_TRAINED_ROAD * size.roads
            work += f", up to {steps:,} steps"
    room = replace(workers, cpus=max(workers.cpus, workers.threads)).room_on(capacity.machines)
    # A service's rate limit is for the whole run.
    at_once = 1 if stage is FETCH else max(1, room // workers.count)
    return Estimate(work, workers, start_s, seconds, stored, at_once)


def side_by_side(estimates: Sequence[Estimate]) -> Estimate:
    """Return what one stage costs for many cities in one command."""
    widest = max(estimates, key=lambda one: (one.workers.gpus, one.workers.count * one.at_once))
    count = min(sum(one.workers.count for one in estimates), widest.workers.count * widest.at_once)
    return Estimate(
        work="1 city" if len(estimates) == 1 else f"{len(estimates):,} cities",
        workers=replace(widest.workers, count=count),
        start_s=max(one.start_s for one in estimates),
        work_s=max(sum(one.work_s / one.at_once for one in estimates), *(one.work_s for one in estimates)),
        stored_bytes=sum(one.stored_bytes for one in estimates),
        at_once=1,
    )
