"""Scores several cities and runs into one table, and makes the runs of a sweep."""

from collections.abc import Sequence
from dataclasses import replace

from garner_ray.api.building import Build
from garner_ray.errors import GarnerError
from garner_ray.evaluation.grid import Grid, grid_points
from garner_ray.evaluation.score_table import Scored, ScoreTable
from garner_ray.evaluation.studies import READ_FOR_A_RUN, StudyPipeline
from garner_ray.evaluation.sweeps import SweepPipeline
from garner_ray.pipeline import config
from garner_ray.pipeline.outcomes import Outcomes
from garner_ray.settings import Choices
from garner_ray.stages.evaluate import EVALUATE, Evaluation
from garner_ray.stages.train import TRAIN
from garner_ray.store import runs
from garner_ray.store.city import CityStore

Evaluated = tuple[CityStore, str | None, Outcomes]
"""A city, its named run or None for the latest, and the outcomes of evaluating that."""


def _row_name(city: CityStore, run: str | None) -> str:
    """Return a run's name. The latest goes by the name that it is kept under, or else by its recipe if that is free."""
    if runs.is_named(run):
        return run
    store = city.stage(TRAIN.name)
    names = next(names for names in runs.distinct_runs(store) if runs.CURRENT in names)
    recipe = TRAIN.required(city).card["recipe"]
    return str(recipe if names[0] == runs.CURRENT and recipe not in runs.run_names(store) else names[0])


def score_table(evaluated: Sequence[Evaluated]) -> ScoreTable:
    """Return one table of evaluations that are done."""
    return ScoreTable.of(
        [
            Scored(city.name, _row_name(city, run), Evaluation.of(outcomes[EVALUATE].manifest))
            for city, run, outcomes in evaluated
        ]
    )


def evaluate_runs(build: Build, cities_and_runs: Sequence[tuple[CityStore, str | None]]) -> list[Evaluated]:
    """Evaluate each city's run, after checking that all the named ones exist."""
    for city, run in cities_and_runs:
        if runs.is_named(run):
            runs.read_run(city.stage(TRAIN.name), run)
    with StudyPipeline() as pipeline:
        return [(city, run, replace(build, run=run).on(pipeline, city)) for city, run in cities_and_runs]


def run_sweep(cities: Sequence[CityStore], grid: Grid, choices: Choices, name: str | None) -> ScoreTable:
    """Make and score a named run of each city for each point of the grid. If some fail, raise an error at the end."""
    points = grid_points(grid, name)
    scoring = Build(EVALUATE, config.starting_with(READ_FOR_A_RUN, choices))
    evaluated: list[Evaluated] = []
    failures = []
    with SweepPipeline() as pipeline:
        for city in cities:
            errors = pipeline.sweep(city, points, choices)
            failures += [f"{city.name}, {run}: {error}" for run, error in errors.items()]
            made = [run for run in points if run not in errors]
            evaluated += [(city, run, replace(scoring, run=run).on(pipeline, city)) for run in made]
    table = score_table(evaluated)
    if failures:
        count = f"{len(failures)} of {len(points) * len(cities)} runs failed, and the others are kept."
        raise GarnerError("\n".join([count, *failures, "", repr(table)]).rstrip())
    return table
