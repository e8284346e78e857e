"""`evaluate` and `sweep`, which give one table for several cities and runs."""

from collections.abc import Collection, Mapping, Sequence
from typing import Annotated, Any, TypeAlias

from garner_ray.api.arguments import Expected, SettingsByName, Text, checked, listed
from garner_ray.api.building import Build
from garner_ray.api.opened import OpenedCity
from garner_ray.api.scores import evaluate_runs, run_sweep, score_table
from garner_ray.errors import GarnerError
from garner_ray.evaluation.score_table import ScoreTable
from garner_ray.pipeline import config
from garner_ray.stages.evaluate import EVALUATE
from garner_ray.store.city import CityStore

_Cities: TypeAlias = Annotated[OpenedCity | Sequence[OpenedCity], Expected("a City, or a list of them")]
_Grid: TypeAlias = Annotated[Mapping[str, Collection[Any]], Expected("a dict of lists of values", Mapping)]


def _stores_and_runs(cities: OpenedCity | Sequence[OpenedCity]) -> list[tuple[CityStore, str | None]]:
    embedded = [city._city for city in listed(cities)]
    if not embedded:
        raise GarnerError("The list of cities is empty. Give one from open_city.")
    return list(dict.fromkeys((CityStore(city.store.store, city.store.name), city.run) for city in embedded))


@checked
def evaluate(cities: _Cities, *, settings: SettingsByName | None = None) -> ScoreTable:
    """Score each city, at the run that it was opened at, and return one table. `settings` go by their dotted names."""
    build = Build(EVALUATE, config.checked(dict(settings or {})))
    return score_table(evaluate_runs(build, _stores_and_runs(cities)))


@checked
def sweep(
    cities: _Cities, grid: _Grid, *, name: Text | None = None, settings: SettingsByName | None = None
) -> ScoreTable:
    """Train and score a named run for each combination in `grid`, such as `{"train.dim": [64, 128]}`.

    The runs train side by side, and those that are there already are skipped. `name` starts each run's name, and
    `settings` apply to all of them.
    """
    stores = list(dict.fromkeys(store for store, _ in _stores_and_runs(cities)))
    values = {setting: listed(some) for setting, some in grid.items()}
    return run_sweep(stores, values, config.checked(dict(settings or {})), name)
