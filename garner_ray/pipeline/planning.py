"""`--dry-run`: says what a run would do, on which machines, for how long and with how much storage."""

import statistics
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache

from garner_ray.errors import GarnerError
from garner_ray.execution.capacity import Capacity
from garner_ray.pipeline import STAGES, config
from garner_ray.pipeline.freshness import State, is_usable, stage_state, stages_for
from garner_ray.pipeline.manifests import this_machine
from garner_ray.pipeline.rates import Estimate, Size, estimate, side_by_side
from garner_ray.pipeline.running import Pipeline, validate
from garner_ray.settings import Choices
from garner_ray.stages.declaration import AnyStage, Setup
from garner_ray.stages.fetch import FETCH
from garner_ray.stages.images import IMAGES
from garner_ray.stages.roads import ROADS
from garner_ray.stages.train import TRAIN
from garner_ray.store.city import CityStore, list_cities
from garner_ray.store.manifest import Manifest

_COMPARED_CITIES = 20
# A run that is this many times smaller is mostly start-up, and says little about the rate.
_MOST_GROWTH = 5
# A service has photos of about half of a city's streets, and a street is two roads of 100 m.
_PHOTOGRAPHED_M_OF_A_ROAD = 25
_LEAST_SPACING_M = 5


@dataclass(frozen=True)
class PlannedStage:
    """What one stage of a run would do."""

    runs: bool
    why: str = ""
    estimate: Estimate | None = None
    """None if the stage does not run, or if the city's size is unknown until its map is downloaded."""
    measured_on: int = 0
    """How many earlier runs on this machine the time is scaled to. With none, it is assumed."""


Plan = dict[AnyStage, PlannedStage]


def joined(plans: Sequence[Plan]) -> Plan:
    """Return the plan of one command for all these cities. It leaves out the work whose size is unknown."""
    whole: Plan = {}
    for stage in STAGES:
        planned = [plan[stage] for plan in plans if stage in plan]
        estimates = [one.estimate for one in planned if one.estimate]
        if estimates:
            measured_on = min(one.measured_on for one in planned if one.estimate)
            whole[stage] = PlannedStage(True, estimate=side_by_side(estimates), measured_on=measured_on)
        elif planned:
            whole[stage] = PlannedStage(runs=any(one.runs for one in planned))
    return whole


def _size(setup: Setup, stages: list[AnyStage]) -> Size | None:
    """Return the city's size, for which a new map is read. None if that would have to be downloaded."""
    settings = setup.settings.of(ROADS)
    if setup.has(ROADS):
        roads = len(setup.result(ROADS))
    elif ROADS not in stages:
        roads = 0
    elif settings.source and not settings.place:
        roads = ROADS.preview(setup.city.store, settings).data["roads"]
    else:
        return None
    if IMAGES not in stages and FETCH not in stages:
        return Size(roads, 0)
    if setup.has(IMAGES):
        return Size(roads, len(setup.result(IMAGES)))
    if FETCH in stages and not setup.has(FETCH):
        spacing_m = max(setup.settings.of(FETCH).spacing_m, _LEAST_SPACING_M)
        return Size(roads, int(roads * _PHOTOGRAPHED_M_OF_A_ROAD / spacing_m))
    return Size(roads, IMAGES.count_photos(setup))


def _method(stage: AnyStage, setup: Setup) -> object:
    """Return what a stage's speed depends on, besides the machine and the city's size."""
    if stage is IMAGES:
        return IMAGES.sources(setup)["encoder"]
    train = setup.settings.of(TRAIN)
    return (train.recipe, bool(train.model)) if stage is TRAIN else None


class Planner(Pipeline):
    """Plans runs of a store's cities. It writes nothing, and downloads nothing."""

    def __init__(self, store: str) -> None:
        super().__init__()
        self._earlier_runs = cache(lambda: self._read_earlier_runs(store))

    @staticmethod
    def _read_earlier_runs(store: str) -> list[tuple[AnyStage, Setup, Size, Manifest]]:
        found = []
        for name in list_cities(store)[:_COMPARED_CITIES]:
            with suppress(GarnerError):  # Another city's damage is no obstacle to this one's plan.
                setup = config.setup_of(CityStore(store, name), {})
                manifests = {stage: setup.city.stage(stage.name).manifest() for stage in stages_for(TRAIN, setup)}
                counts = {stage: manifest.counts for stage, manifest in manifests.items() if manifest}
                size = Size(int(counts.get(ROADS, {}).get("roads", 0)), int(counts.get(IMAGES, {}).get("images", 0)))
                for stage, manifest in manifests.items():
                    if manifest and manifest.usage.get("whole_run_on") == this_machine():
                        found.append((stage, setup, size, manifest))
        return found

    def _planned(self, stage: AnyStage, setup: Setup, why: str, size: Size, capacity: Capacity) -> PlannedStage:
        """Return the stage's estimate, with its time scaled by how long like runs took here."""
        assumed = estimate(stage, setup, size, capacity)
        ratios = [
            manifest.seconds / estimate(stage, other, its_size, capacity).seconds
            for its_stage, other, its_size, manifest in self._earlier_runs()
            if its_stage is stage
            and _method(stage, other) == _method(stage, setup)
            and bool(manifest.usage["gpu_s"]) == bool(assumed.workers.gpus)
            and its_size.roads + its_size.photos >= (size.roads + size.photos) / _MOST_GROWTH
        ]
        ratio = statistics.median(ratios or [1])
        scaled = replace(assumed, start_s=ratio * assumed.start_s, work_s=ratio * assumed.work_s)
        return PlannedStage(True, why, scaled, measured_on=len(ratios))

    def plan(self, city: CityStore, last: AnyStage, given: Choices) -> Plan:
        """Return what bringing `last` up to date would do. It raises the errors that such a run would start with."""
        before = config.remembered(city)
        choices = config.with_implied(city, before, given)
        setup = Setup(city, config.resolve(before | choices))
        asked_for = validate(setup, last, choices)
        states: dict[AnyStage, State] = {}
        for stage in stages_for(last, setup):
            states[stage] = stage_state(stage, setup, states)
        plan = {stage: PlannedStage(runs=False) for stage in states}
        stale = [stage for stage, state in states.items() if not is_usable(state, is_asked_for=stage in asked_for)]
        if not stale:
            return plan
        for stage in stale:
            stage.files_for_workers(setup)
        capacity = self.capacity(setup.settings)
        size = _size(setup, list(states))
        for stage in stale:
            why = states[stage].why
            plan[stage] = self._planned(stage, setup, why, size, capacity) if size else PlannedStage(True, why)
        return plan
