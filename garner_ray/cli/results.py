"""The commands that use a finished city, and the plot of an evaluation. None of them starts Ray."""

import json
from argparse import Namespace
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from garner_ray.analysis.export import exported_tables
from garner_ray.analysis.export.protection import refuse_to_overwrite, written_through
from garner_ray.analysis.staleness import warn_if_outdated
from garner_ray.cli.parser import choices_of, setup_of, store_of, stored_city
from garner_ray.errors import GarnerError
from garner_ray.pipeline import GOAL, config
from garner_ray.printing import Summary, markdown_table
from garner_ray.probes.metrics import METRIC_NAMES
from garner_ray.stages.declaration import AnyStage
from garner_ray.stages.evaluate import TITLES
from garner_ray.store import files, runs
from garner_ray.store.city import CityStore

if TYPE_CHECKING:
    from garner_ray.analysis.embedded import EmbeddedCity
    from garner_ray.report.page import PageOptions
    from garner_ray.report.views import View

HEADLINE_METRICS = {"function": "auroc", "speed": "mae", "retrieval": "mrr"}
_SWEEP_AXIS_LABELS = {"neighbours": "k, similar roads", "negative-degree": "degree of the negative graph"}

_FILE_OPTIONS = (
    "config",
    "labels",
    "for_city_labels",
    "photo",
    "queries",
    "route",
    "predictor",
    "among",
    "shapes",
    "calibrate",
)
_PAGE_OPTIONS = ("colour_by", "credits", "own_photos", "photos_mb", "base_map")

_SEARCH_COLUMN_FORMATS = {
    "query": "{}", "road_id": "{}", "score": "{:.3f}", "confidence": "{:.2f}", "distance_m": "{:,.0f}", "name": "{}",
    "highway": "{}", "lon": "{:.5f}", "lat": "{:.5f}", "image_id": "{}", "agree": "{}", "differ": "{}",
}  # fmt: skip


def check_plot(out: str, studies: Sequence[str], city: str | None) -> None:
    if not city or not set(studies) & set(_SWEEP_AXIS_LABELS) or not out.endswith((".png", ".svg", ".pdf")):
        raise GarnerError("--plot takes a .png, .svg or .pdf, with --city and --study neighbours or negative-degree.")


def plot_sweeps(summary: dict[str, Any], out: str) -> None:
    from matplotlib.figure import Figure

    panels: dict[tuple[str, str], list[dict[str, Any]]] = {}
    for result in summary["results"]:
        if result["study"] in _SWEEP_AXIS_LABELS and result["metric"] == HEADLINE_METRICS[result["task"]]:
            panels.setdefault((result["task"], result["study"]), []).append(result)
    if not panels:
        raise GarnerError("There is nothing to plot: every task was skipped. Give --function, --speeds or --queries.")
    figure = Figure(figsize=(4 * len(panels), 3), layout="constrained")
    for number, ((task, study), results) in enumerate(panels.items(), start=1):
        axes = figure.add_subplot(1, len(panels), number)
        for split in dict.fromkeys(result["split"] for result in results):
            x, y, sd = zip(*((r["swept"], r["mean"], r["sd"]) for r in results if r["split"] == split), strict=True)
            axes.errorbar(x, y, sd, marker="o", capsize=3, label=f"{split} splits")
        title = f"{summary['city']}: {TITLES[task].lower()}"
        metric = METRIC_NAMES[HEADLINE_METRICS[task]]
        axes.set(title=title, xlabel=_SWEEP_AXIS_LABELS[study], ylabel=metric, xticks=x)
        axes.legend()
    with files.writing(out) as path:
        figure.savefig(path, dpi=110)


def _finished_city(arguments: Namespace, stage: AnyStage = GOAL) -> tuple[CityStore, str | None]:
    """Return the city, and the reason why the stage's result is out of date, or None if it is current."""
    city = stored_city(arguments)
    if runs.is_named(arguments.run):  # A named run is meant to stay as it was.
        return city, None
    stage.required(city)
    return city, warn_if_outdated(stage, setup_of(city, arguments))


def checked_out(arguments: Namespace, endings: Sequence[str] = (), option: str = "out") -> str:
    """Return the file that `--out` names, after checking that it may be written and has one of any `endings`."""
    out = files.absolute(vars(arguments)[option])
    given = vars(arguments)
    read_now = [(f"--{key}".replace("_", "-"), files.absolute(given[key])) for key in _FILE_OPTIONS if given.get(key)]
    read_now = [("the shapes" if name == "--shapes" else name, uri) for name, uri in read_now]
    settings = config.options()
    read_now += [(name, uri) for name, uri in choices_of(arguments).items() if uri and settings[name].is_file]
    refuse_to_overwrite(f"--{option}", out, store_of(arguments), read_now)
    if endings:
        from garner_ray.analysis.export.writing import ending_of

        ending_of(out, endings, option)
    return written_through(out)


def embedded_city(arguments: Namespace) -> "EmbeddedCity":
    from garner_ray.analysis.embedded import EmbeddedCity

    return EmbeddedCity(_finished_city(arguments)[0], choices_of(arguments), arguments.run)


def page_options(arguments: Namespace, city: "EmbeddedCity") -> tuple[str, "PageOptions | None"]:
    """Return the checked `--out`, or an empty text without one, and the options of its map if it is a page."""
    from garner_ray.analysis.export.writing import PAGE_ENDINGS, TABLE_ENDINGS
    from garner_ray.report.page import PageOptions, check_options

    endings = PAGE_ENDINGS if arguments.command == "report" else (*TABLE_ENDINGS, *PAGE_ENDINGS)
    out = checked_out(arguments, endings) if arguments.out else ""
    given = {name: value for name in _PAGE_OPTIONS if (value := vars(arguments)[name]) is not None}
    if arguments.out and arguments.out.lower().endswith(PAGE_ENDINGS):
        check_options(city, options := PageOptions(**given))
        return out, options
    for name in given:
        option = name.replace("credits", "credit").replace("_", "-")
        raise GarnerError(f"--{option} is for a map. Leave it out, or give --out FILE.html.")
    return out, None


def write_table_or_map(
    city: "EmbeddedCity", table: Any, name: str, view: "Callable[[], View]", out: str, options: "PageOptions | None"
) -> None:
    from garner_ray.analysis.export.writing import write_frame
    from garner_ray.report.page import render_page

    if options:
        files.write(out, render_page(city, view(), options).encode())
    else:
        write_frame(table, out, name)


def export(arguments: Namespace) -> Summary:
    from garner_ray.analysis.export.writing import export

    (city, outdated) = _finished_city(arguments, exported_tables()[arguments.table])
    out = checked_out(arguments)
    rows = export(city, arguments.table, out, arguments.resolution, arguments.run)
    what = "the model" if arguments.table == "model" else f"{rows:,} rows"
    data = {"city": city.name, "table": arguments.table, "rows": rows, "out": out, "out_of_date": outdated}
    return Summary(data, f"Wrote {what} to {out}")


def _printable(value: Any, template: str) -> str:
    """Format a value without control characters, so that a street's name cannot move the terminal's cursor."""
    return "" if value is None else "".join(c if c.isprintable() else " " for c in template.format(value))


def records_table(records: list[dict[str, Any]], formats: dict[str, str]) -> str:
    rows = [[_printable(record[name], template) for name, template in formats.items()] for record in records]
    return markdown_table([list(formats), *rows])


def search(arguments: Namespace) -> Summary:
    import shapely

    from garner_ray.analysis.export.writing import TABLE_ENDINGS, write_frame
    from garner_ray.api import City

    out = arguments.out and checked_out(arguments, TABLE_ENDINGS)
    city = embedded_city(arguments)
    found = City(city).search(
        road=arguments.road, route=arguments.route, photo=arguments.photo, text=arguments.text,
        queries=arguments.queries, top=arguments.top, min_distance_m=arguments.min_distance_m,
        distinct=arguments.distinct, why=arguments.why, calibrate=arguments.calibrate,
    )  # fmt: skip
    if out:
        write_frame(found, out, "search")
    lon, lat = shapely.get_coordinates(shapely.line_interpolate_point(found.geometry.values, 0.5, normalized=True)).T
    built_in = found.columns[: found.columns.get_loc("u")]  # The user's own columns may have any name.
    located = found[[*built_in, "name", "highway"]].assign(lon=lon, lat=lat)
    shown = {name: template for name, template in _SEARCH_COLUMN_FORMATS.items() if name in located}
    results = json.loads(located[list(shown)].to_json(orient="records"))
    if not arguments.calibrate:
        shown.pop("confidence", None)
    text = records_table(results, shown) if results else "No road lies that far away."
    return Summary({"city": city.store.name, "results": results}, text)


def report(arguments: Namespace) -> Summary:
    from garner_ray.api import City
    from garner_ray.report.page import render_page
    from garner_ray.report.views import View, of_changes

    city = embedded_city(arguments)
    since = arguments.since
    out, options = page_options(arguments, city)
    assert options is not None
    view = View() if since is None else of_changes(City(city).diff(since), city, since)
    files.write(out, render_page(city, view, options).encode())
    return Summary({"city": city.store.name, "out": out}, f"Wrote {out}")
