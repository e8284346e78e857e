"""`evaluate` and `sweep`, which may take several cities and runs, and write their scores as one table."""

from argparse import Namespace
from typing import TYPE_CHECKING

from garner_ray.cli.arguments import choices_of, destination, store_of
from garner_ray.cli.building import build_of
from garner_ray.cli.summaries import summary_of_cities, summary_of_run
from garner_ray.errors import GarnerError
from garner_ray.evaluation.plots import PLOT_ENDINGS, check_plot, plot_sweeps
from garner_ray.pipeline.outcomes import Outcomes
from garner_ray.printing import Summary
from garner_ray.stages.evaluate import EVALUATE
from garner_ray.stages.roads import ROADS
from garner_ray.store.city import CityStore, list_cities

if TYPE_CHECKING:
    from garner_ray.evaluation.score_table import ScoreTable


def _named_cities(arguments: Namespace) -> list[CityStore]:
    """Return the cities that `--city` names, or else the one that the choice of a map implies, if any."""
    names = arguments.cities or filter(None, [ROADS.city_name(choices_of(arguments))])
    return [CityStore(store_of(arguments), name) for name in dict.fromkeys(names)]


def _all_cities(arguments: Namespace) -> list[CityStore]:
    store = store_of(arguments)
    cities = [CityStore(store, name) for name in list_cities(store)]
    if not cities:
        raise GarnerError(f"Name the city with --city. The store {store} has none so far.")
    return cities


def _table_file(arguments: Namespace) -> str | None:
    from garner_ray.evaluation.score_table import TABLE_ENDINGS

    return destination(arguments).checked(TABLE_ENDINGS) if arguments.out else None


def _with_table(summary: Summary | None, table: "ScoreTable", out: str | None) -> Summary:
    """Write the table if that is asked for, and add it to the summary. Without a summary, it is printed."""
    summary = summary or Summary({"skipped": table.skipped}, repr(table))
    data = summary.data | {"table": table.records()}
    if out is None:
        return Summary(data, summary.text)
    table.save(out)
    return Summary(data | {"out": out}, f"{summary.text}\n\nWrote {out}")


def _with_evaluation(city: CityStore, outcomes: Outcomes) -> tuple[Summary, Outcomes]:
    return summary_of_run(city, outcomes), {EVALUATE: outcomes[EVALUATE]}


def evaluate(arguments: Namespace) -> Summary:
    """Score each run of each city. Write their table if `--out` is given, and plot one's studies if `--plot` is."""
    from garner_ray.api.scores import evaluate_runs, score_table

    cities = _named_cities(arguments)
    runs = list(dict.fromkeys(arguments.runs or [None]))
    is_single = len(cities) == len(runs) == 1
    plot = None
    if arguments.plot:
        check_plot(getattr(arguments, EVALUATE.key("studies"), []), cities[0].name if is_single else None)
        plot = destination(arguments, "plot").checked(PLOT_ENDINGS)
    out = _table_file(arguments)
    build = build_of(arguments)
    summary = None
    if cities or arguments.runs:
        evaluated = evaluate_runs(build, [(city, run) for city in cities or _all_cities(arguments) for run in runs])
        if is_single:
            summary = summary_of_run(cities[0], evaluated[0][2])
    else:
        results = build.of_cities(store_of(arguments), None, _with_evaluation)
        summary = summary_of_cities(store_of(arguments), results.map(lambda _, kept: kept[0]))
        evaluated = [(city, None, outcomes) for city, (_, outcomes) in results.done.items()]
    if plot and summary:
        plot_sweeps(cities[0].name, summary.data["results"], plot)
    return _with_table(summary, score_table(evaluated), out)


def sweep(arguments: Namespace) -> Summary:
    """Train a named run for each point of the grid, and score them all in one table."""
    from garner_ray.api.scores import run_sweep
    from garner_ray.evaluation.grid import parse_grid

    out = _table_file(arguments)
    cities = _named_cities(arguments) or _all_cities(arguments)
    return _with_table(None, run_sweep(cities, parse_grid(arguments.grid), choices_of(arguments), arguments.name), out)
