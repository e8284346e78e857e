"""Checks a stored result before it is used, and exports one. Neither needs the city's roads in memory."""

import logging
from collections.abc import Sequence
from typing import NamedTuple

from garner_ray.analysis.export import exported_tables
from garner_ray.analysis.staleness import warn_if_outdated
from garner_ray.api.destinations import Destination
from garner_ray.errors import GarnerError
from garner_ray.pipeline import config
from garner_ray.recipes import chosen_recipe
from garner_ray.settings import Choices
from garner_ray.stages.declaration import AnyStage
from garner_ray.stages.train import TRAIN
from garner_ray.store import runs
from garner_ray.store.city import CityStore

log = logging.getLogger(__name__)


class Exported(NamedTuple):
    """The file that an export wrote."""

    out: str
    rows: int
    out_of_date: str | None
    """Why the exported result no longer follows from the city's sources and settings, if it does not."""
    cities: Sequence[str] = ()


def check_finished(city: CityStore, stage: AnyStage, choices: Choices, run: str | None) -> str | None:
    """Raise an error if the stage has no result. If that is out of date, log and return the reason."""
    if runs.is_named(run):  # A named run is meant to stay as it was.
        return None
    stage.required(city)
    return warn_if_outdated(stage, config.setup_of(city, choices))


def exportable_tables() -> list[str]:
    """Return the names of all that `export_table` can write."""
    return list(exported_tables())


def import_recipe_for_export(city: CityStore, table: str, recipe: str, run: str | None) -> None:
    """Import the user's recipe, after checking that the export needs it and that the run was trained by it."""
    if table != "module":
        raise GarnerError(f"Only --table module needs --recipe. Leave it out for --table {table}.")
    trained_by = TRAIN.named(city, run).card["recipe"]
    if recipe != trained_by:
        raise GarnerError(f"The run was trained by the recipe {trained_by}, not {recipe}. Choose another --run.")
    chosen_recipe(recipe)


def export_table(
    city: CityStore, table: str, to: Destination, *, choices: Choices, resolution: int | None, run: str | None
) -> Exported:
    """Write one of the city's tables, or its cells, graph or model, as one file."""
    from garner_ray.analysis.export.city import export

    out_of_date = check_finished(city, exported_tables()[table], choices, run)
    out = to.checked()
    return Exported(out, export(city, table, out, resolution, run), out_of_date)


def with_results(cities: Sequence[CityStore], stage: AnyStage) -> list[CityStore]:
    """Return the cities that have a result of the stage, and name the others in the log."""
    lacking = [city.name for city in cities if not city.stage(stage.name).manifest()]
    if lacking:
        log.warning(f"Left out for having no result of {stage.command}: {', '.join(lacking)}")
    return [city for city in cities if city.name not in lacking]


def export_cities(
    cities: Sequence[CityStore],
    table: str,
    to: Destination,
    *,
    choices: Choices,
    resolution: int | None,
    run: str | None,
    skips_unfinished: bool,
) -> Exported:
    """Write a table of several cities as one file. One that has no result is an error, unless `skips_unfinished`."""
    from garner_ray.analysis.export.city import export_joined

    stage = exported_tables()[table]
    if skips_unfinished:
        cities = with_results(cities, stage) or cities
    reasons = {city.name: check_finished(city, stage, choices, run) for city in cities}
    out_of_date = "; ".join(f"{name}: {why}" for name, why in reasons.items() if why) or None
    out = to.checked()
    return Exported(out, export_joined(cities, table, out, resolution, run), out_of_date, list(reasons))
