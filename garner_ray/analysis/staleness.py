"""Warns when a command reads a result that `garner status` would call out of date."""

import logging

from garner_ray.errors import GarnerError, first_line
from garner_ray.pipeline.freshness import State, stage_state, stages_for, why_outdated
from garner_ray.stages.declaration import AnyStage, Setup
from garner_ray.stages.images import IMAGES
from garner_ray.store import files

log = logging.getLogger(__name__)


def _first_change(last: AnyStage, setup: Setup) -> str | None:
    """Return why the first stage that `last` depends on is not done, or None if all are."""
    stages = stages_for(last, setup)
    states = dict[AnyStage, State]()
    # A stage that merely runs first, as roads do before photos, cannot put `last` out of date.
    needed = {last}.union(*(stage.needs(setup) for stage in stages))
    for stage in stages:
        state = stage_state(stage, setup, states)
        states[stage] = state
        if stage in needed and state.name != "done":
            why = f" ({state.why})" if state.why else ""
            return f"{stage.command} is {state.name}{why}"
    return None


def warn_if_outdated(stage: AnyStage, setup: Setup) -> str | None:
    """Log and return the reason, if the stage's result no longer follows from the city's settings and sources."""
    city = setup.city
    images = IMAGES.finished(setup.city)
    why = why_outdated(stage, Setup(city, setup.settings))
    unchecked = ""
    if not why and images and not images.is_quick_to_check(city):
        unchecked = f"it has {len(images):,} photos"
    elif not why:
        try:
            with files.without_retries():
                why = _first_change(stage, Setup(city, setup.settings))
        except GarnerError as error:  # A finished result stays usable while its sources are out of reach.
            unchecked = first_line(error)
    if why:
        log.warning(f"This is the last finished result, and it is out of date: {why}. Run: garner run {city.options()}")
    elif unchecked:
        log.warning(f"The city's sources were not checked for changes ({unchecked}). `garner run` checks them.")
    return why
