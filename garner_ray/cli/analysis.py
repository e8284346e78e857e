"""The commands that finish an analysis: `diff`, `runs`, `compare`, `types`, `survey` and `embed`."""

import json
from argparse import Namespace
from typing import TYPE_CHECKING, Any

from garner_ray.cli.parser import stored_city
from garner_ray.cli.results import checked_out, embedded_city, page_options, records_table, write_table_or_map
from garner_ray.errors import GarnerError
from garner_ray.printing import Summary
from garner_ray.stages.evaluate import EVALUATE
from garner_ray.stages.train import TRAIN
from garner_ray.store import files, runs

if TYPE_CHECKING:
    import pandas as pd

_FORMATS = {
    "roads": "{:,}", "steps": "{:,}", "length_m": "{:,.0f}", "cosine": "{:.3f}", "finished_at": "{:.16}",
    "best_loss": "{:.4f}", "predict": "{:.4g}", "ridge": "{:.4g}", "first": "{:.6g}", "second": "{:.6g}",
    "share": "{:.0%}", "variance_left": "{:.1%}",
}  # fmt: skip


def _records(frame: "pd.DataFrame") -> list[dict[str, Any]]:
    return list(json.loads(frame.drop(columns="geometry", errors="ignore").to_json(orient="records")))


def _table(frame: "pd.DataFrame", *names: str) -> str:
    """Return those of the named columns that the frame has, for the terminal."""
    formats = {name: _FORMATS.get(name.partition("_in_")[0], "{}") for name in names if name in frame}
    return records_table(_records(frame[list(formats)]), formats)


def _summary(data: dict[str, Any], paragraphs: list[str], out: str) -> Summary:
    return Summary(data | {"out": out or None}, "\n\n".join([*paragraphs, *[f"Wrote {out}"] * bool(out)]))


def diff(arguments: Namespace) -> Summary:
    from garner_ray.analysis.changes import changed_streets, changes, count_changes, counts_text, moved_streets
    from garner_ray.analysis.embedded import EmbeddedCity
    from garner_ray.report.views import of_changes

    city = embedded_city(arguments)
    top = arguments.top
    since = arguments.since
    out, options = page_options(arguments, city)
    if top < 1:
        raise GarnerError(f"--top is {top}. Ask for at least one street.")
    found = changes(city, EmbeddedCity(city.store, run=since))
    if out:
        write_table_or_map(city, found, "changes", lambda: of_changes(found, city, since), out, options)
    streets = changed_streets(found)[:top]
    moved = moved_streets(found)[:top]
    counts = count_changes(found)
    cosines = found.drop_duplicates("road_id")["cosine"].dropna()
    steady = float((cosines > 0.99).mean()) if len(cosines) else None
    lines = [f"{city.store.name}, since the run {since}: {counts_text(counts)}"]
    if len(streets):
        lines.append(_table(streets, "change", "name", "roads", "length_m", "road_id", "edits"))
    if steady is not None:
        lines.append(f"{steady:.1%} of the roads that remain keep a cosine over 0.99.")
    reason = found.attrs["no_cosine_because"]
    if reason:
        lines.append(reason)
    if len(moved):
        lines += ["These moved most:", _table(moved, "name", "road_id", "cosine", "inputs_moved")]
    data = {"city": city.store.name, "since": since, "counts": counts, "share_over_0.99": steady}
    data["no_cosine_because"] = reason
    return _summary(data | {"changes": _records(streets), "moved": _records(moved)}, lines, out)


def list_runs(arguments: Namespace) -> Summary:
    from garner_ray.analysis.embedded import EmbeddedCity
    from garner_ray.analysis.run_table import write_tensorboard
    from garner_ray.api import City
    from garner_ray.probes.metrics import METRIC_NAMES

    city = stored_city(arguments)
    lines = []
    options = {name: value for name in ("column", "kind", "encoding", "unknown") if (value := vars(arguments)[name])}
    if arguments.remove is not None:
        runs.remove_run(city.stage(TRAIN.name), arguments.remove)
        scores = city.stage(EVALUATE.name)
        if runs.is_taken(scores, arguments.remove):
            runs.remove_run(scores, arguments.remove)
        lines.append(f"Removed the run {arguments.remove}. `garner clean` frees its files.")
    if arguments.tensorboard:
        names = write_tensorboard(city, folder := files.absolute(arguments.tensorboard))
        lines.append(f"Wrote the losses of {', '.join(names)} to {folder}, for TensorBoard's --logdir.")
    table = City(EmbeddedCity(city)).runs(arguments.labels, **options)
    shown = ("run", "finished_at", "recipe", "model", "roads", "steps", "best_loss", "predict", "ridge", "settings")
    if "metric" in table:
        metric = METRIC_NAMES[table["metric"].dropna().iloc[0]]
        gaps = " or ".join(table["held_out"].dropna().unique())
        lines.append(
            f"`predict`, and a ridge on the embedding alone, are scored by {metric} on held-out {gaps}, with no margin."
        )
    return Summary({"city": city.name, "runs": _records(table)}, "\n\n".join([_table(table, *shown), *lines]))


def compare(arguments: Namespace) -> Summary:
    from garner_ray.api import City

    city = embedded_city(arguments)
    found = City(city).compare(arguments.first, arguments.second, top=arguments.top)
    text = _table(found, "verdict", "description", "first", "second", "input")
    return Summary({"city": city.store.name, "inputs": _records(found)}, text)


def types(arguments: Namespace) -> Summary:
    from garner_ray.api import City, open_city
    from garner_ray.report.views import of_types

    city = embedded_city(arguments)
    out, options = page_options(arguments, city)
    others = [
        open_city(name, city.store.store) for name in dict.fromkeys(arguments.with_city) if name != city.store.name
    ]
    found = City(city).street_types(arguments.count, with_cities=others, seed=arguments.seed)
    if out:
        write_table_or_map(city, found.roads, "types", lambda: of_types(found, city), out, options)
    shown = found.types.assign(typical=found.types["typical"].str.join("; "))
    text = _table(shown, "type", *shown.filter(like="share"), "description", "typical")
    return _summary({"city": city.store.name, "types": _records(found.types)}, [text], out)


def survey(arguments: Namespace) -> Summary:
    from garner_ray.api import City
    from garner_ray.report.views import of_survey

    city = embedded_city(arguments)
    out, options = page_options(arguments, city)
    given = {name: vars(arguments)[name] for name in ("column", "among", "encoding", "seed")}
    given |= {name: value for name in ("kind", "unknown") if (value := vars(arguments)[name])}
    found = City(city).survey(arguments.budget, arguments.labels, **given)
    if out:
        write_table_or_map(city, found, "survey", lambda: of_survey(found, city), out, options)
    shown = found[["rank", "road_id", "name", "highway", "length_m", "variance_left"]]
    return _summary({"city": city.store.name, "streets": _records(shown)}, [_table(shown, *shown)], out)


def embed(arguments: Namespace) -> Summary:
    from garner_ray.analysis.export.writing import TABLE_ENDINGS, write_frame
    from garner_ray.api import City

    city = embedded_city(arguments)
    out = checked_out(arguments, (*TABLE_ENDINGS, ".npy"))
    given = {name: vars(arguments)[name] for name in ("trace_by", "radius_m", "layer", "encoding")}
    found = City(city).embed(arguments.shapes, **given)
    rows = write_frame(found, out, "vectors")
    lost = int((found["roads"] == 0).sum())
    text = f"Wrote {rows:,} rows with their vectors to {out}"
    text += f". {lost:,} have no road, and so no vector" * bool(lost)
    return Summary({"city": city.store.name, "rows": rows, "without_a_road": lost, "out": out}, text)
