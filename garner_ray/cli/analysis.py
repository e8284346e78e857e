"""The commands that finish an analysis: `diff`, `runs`, `compare`, `types`, `survey` and `embed`."""

from argparse import Namespace
from typing import TYPE_CHECKING, Any

from garner_ray.cli.arguments import destination, given_options, stored_city
from garner_ray.cli.results import finished_city, other_cities, table_or_map_file
from garner_ray.cli.tables import records, records_table
from garner_ray.errors import GarnerError
from garner_ray.printing import Summary
from garner_ray.probes.metrics import METRIC_NAMES
from garner_ray.store import files

if TYPE_CHECKING:
    import pandas as pd

    from garner_ray.api.outputs import TableOrMapFile

_LABEL_OPTIONS = ("column", "kind", "encoding", "unknown")
_MOST_SHARES_SHOWN = 7
_FORMATS = {
    "roads": "{:,}", "steps": "{:,}", "length_m": "{:,.0f}", "cosine": "{:.3f}", "finished_at": "{:.16}",
    "best_loss": "{:.4f}", "predict": "{:.4g}", "ridge": "{:.4g}", "first": "{:.6g}", "second": "{:.6g}",
    "share": "{:.0%}", "variance_left": "{:.1%}",
}  # fmt: skip


def _table(frame: "pd.DataFrame", *names: str) -> str:
    """Return those of the named columns that the frame has, for the terminal."""
    formats = {name: _FORMATS.get(name.partition("_in_")[0], "{}") for name in names if name in frame}
    return records_table(records(frame[list(formats)]), formats)


def _summary(data: dict[str, Any], paragraphs: list[str], file: "TableOrMapFile | None") -> Summary:
    if file:
        paragraphs = [*paragraphs, f"Wrote {file.uri}"]
    return Summary(data | {"out": file.uri if file else None}, "\n\n".join(paragraphs))


def diff(arguments: Namespace) -> Summary:
    """List the streets that came, went, changed and moved since an earlier run."""
    from garner_ray.api.reports import STEADY_COSINE, change_report

    name, city = finished_city(arguments)
    file = table_or_map_file(arguments, city)
    if arguments.top < 1:
        raise GarnerError(f"--top is {arguments.top}. Ask for at least one street.")
    changes = city.diff(arguments.since)
    if file:
        file.write_changes(changes, arguments.since)
    report = change_report(changes, arguments.top)
    paragraphs = [f"{name}, since the run {arguments.since}: {report.counts_text}"]
    if len(report.changed_streets):
        paragraphs.append(_table(report.changed_streets, "change", "name", "roads", "length_m", "road_id", "edits"))
    if report.steady_share is not None:
        paragraphs.append(f"{report.steady_share:.1%} of the roads that remain keep a cosine over {STEADY_COSINE}.")
    if report.no_cosine_because:
        paragraphs.append(report.no_cosine_because)
    if len(report.moved_streets):
        paragraphs += ["These moved most:", _table(report.moved_streets, "name", "road_id", "cosine", "inputs_moved")]
    data = {
        "city": name,
        "since": arguments.since,
        "counts": report.counts,
        f"share_over_{STEADY_COSINE}": report.steady_share,
        "no_cosine_because": report.no_cosine_because,
        "changes": records(report.changed_streets),
        "moved": records(report.moved_streets),
    }
    return _summary(data, paragraphs, file)


def list_runs(arguments: Namespace) -> Summary:
    """Show a city's runs in one table, after removing one or writing their losses if that is asked for."""
    from garner_ray.api.runs import compare_runs, remove_named_run, write_tensorboard

    city = stored_city(arguments)
    notes = []
    if arguments.remove is not None:
        remove_named_run(city, arguments.remove)
        notes.append(f"Removed the run {arguments.remove}. `garner clean` frees its files.")
    if arguments.tensorboard:
        folder = files.absolute(arguments.tensorboard)
        names = write_tensorboard(city, folder)
        notes.append(f"Wrote the losses of {', '.join(names)} to {folder}, for TensorBoard's --logdir.")
    table = compare_runs(city, arguments.labels, **given_options(arguments, *_LABEL_OPTIONS))
    shown = ["run", "also", "finished_at", "recipe", "model", "roads", "steps", "best_loss"]
    shown += ["predict", "ridge", "settings"]
    if "metric" in table:
        metric = METRIC_NAMES[table["metric"].dropna().iloc[0]]
        gaps = " or ".join(table["held_out"].dropna().unique())
        notes.append(
            f"`predict`, and a ridge on the embedding alone, are scored by {metric} on held-out {gaps}, with no margin."
        )
    return Summary({"city": city.name, "runs": records(table)}, "\n\n".join([_table(table, *shown), *notes]))


def compare(arguments: Namespace) -> Summary:
    """List the inputs in which two roads agree, and those in which they differ."""
    name, city = finished_city(arguments)
    found = city.compare(arguments.first, arguments.second, top=arguments.top)
    text = _table(found, "verdict", "description", "first", "second", "input")
    return Summary({"city": name, "inputs": records(found)}, text)


def types(arguments: Namespace) -> Summary:
    """Group the streets into types, and describe each."""
    name, city = finished_city(arguments)
    file = table_or_map_file(arguments, city)
    others = other_cities(arguments, [other for other in arguments.with_city if other != name])
    found = city.street_types(arguments.count, with_cities=others, seed=arguments.seed)
    if file:
        file.write_street_types(found)
    shown = found.types.assign(typical=found.types["typical"].str.join("; "))
    shares = list(shown.filter(like="share"))
    text = _table(
        shown, "type", *(shares if len(shares) <= _MOST_SHARES_SHOWN else ["share"]), "description", "typical"
    )
    return _summary({"city": name, "types": records(found.types)}, [text], file)


def survey(arguments: Namespace) -> Summary:
    """List the streets whose labels would teach the most."""
    name, city = finished_city(arguments)
    file = table_or_map_file(arguments, city)
    found = city.survey(
        arguments.budget, arguments.labels, **given_options(arguments, *_LABEL_OPTIONS, "among", "seed")
    )
    if file:
        file.write_survey(found)
    shown = found[["rank", "road_id", "name", "highway", "length_m", "variance_left"]]
    return _summary({"city": name, "streets": records(shown)}, [_table(shown, *shown)], file)


def embed(arguments: Namespace) -> Summary:
    """Write a vector for each of the user's shapes, and count those that have no road."""
    from garner_ray.api.outputs import TableFile

    name, city = finished_city(arguments)
    file = TableFile(destination(arguments), has_vectors=True)
    found = city.embed(arguments.shapes, **given_options(arguments, "trace_by", "radius_m", "layer", "encoding"))
    rows = file.write(found, "vectors", city)
    without_a_road = int((found["roads"] == 0).sum())
    text = f"Wrote {rows:,} rows with their vectors to {file.uri}"
    if without_a_road:
        text += f". {without_a_road:,} have no road, and so no vector"
    return Summary({"city": name, "rows": rows, "without_a_road": without_a_road, "out": file.uri}, text)
