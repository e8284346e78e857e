"""Reports what is done, partial and out of date in a city, and how far a run in progress has come."""

from dataclasses import dataclass

from garner_ray.pipeline import STAGES, config
from garner_ray.pipeline.freshness import State, city_states
from garner_ray.printing import Summary
from garner_ray.settings import Choices
from garner_ray.stages.declaration import AnyStage
from garner_ray.store.city import CityStore
from garner_ray.store.claim import holder
from garner_ray.store.failures import Failure, last_failure


@dataclass(frozen=True)
class Status:
    """The state of each of a city's stages, and the run that is working on it, if any."""

    states: dict[AnyStage, State]
    running: str | None
    """A description of the process that holds the city's claim."""
    progress: list[Summary]
    failure: Failure | None


def stage_states(city: CityStore, choices: Choices) -> dict[AnyStage, State]:
    """Return the state that each stage would be in for a run with these choices."""
    # Take one-run settings, such as an evaluation's studies, from the manifest, so they do not count as changed.
    one_run_settings = Choices()
    for stage in STAGES:
        names = [name for name, option in stage.settings.options().items() if not option.is_remembered]
        manifest = city.stage(stage.name).manifest() if names else None
        if manifest:
            one_run_settings |= {stage.key(name): manifest.inputs.get(name) for name in names}
    return city_states(config.setup_of(city, choices, base=one_run_settings))


def city_status(city: CityStore, choices: Choices) -> Status:
    """Return the city's status, as it would be for a run with these choices. Nothing is written."""
    states = stage_states(city, choices)
    running = holder(city)
    reports = [stage.progress(city) for stage in states] if running else []
    return Status(states, running, progress=[report for report in reports if report], failure=last_failure(city))
