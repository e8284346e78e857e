"""The commands that finish an analysis: `diff`, `runs`, `compare`, `types`, `survey` and `embed`."""

import json
from argparse import Namespace
from typing import TYPE_CHECKING, Any

from garner_ray.cli.parser import stored_city
from garner_ray.cli.results import checked_out, embedded_city, page_options, printable, write_table_or_map
from garner_ray.errors import GarnerError
from garner_ray.printing import Summary, markdown_table
from garner_ray.stages.train import TRAIN
from garner_ray.store import files, runs

if TYPE_CHECKING:
    import pandas as pd


def _records(frame: "pd.DataFrame") -> list[dict[str, Any]]:
    return list(json.loads(frame.drop(columns="geometry", errors="ignore").to_json(orient="records")))


def _table(frame: "pd.DataFrame", formats: dict[str, str]) -> str:
    """Return the frame's columns that `formats` names, each formatted by its template."""
    shown = {name: template for name, template in formats.items() if name in frame}
    rows = [
        [printable(row[name], template) for name, template in shown.items()] for row in _records(frame[list(shown)])
    ]
    return markdown_table([list(shown), *rows])


def _changed_streets(found: "pd.DataFrame") -> "pd.DataFrame":
    """Return a row for each change to a named street, or to a road without a name. Longer ones come first."""
    from garner_ray.results.changes import CHANGES

    edited = found[found["change"] != CHANGES[-1]]
    edited = edited.assign(road_id=edited["road_id"].fillna(edited["earlier_road_id"])).drop_duplicates(
        ["road_id", "change"]
    )
    keys = [
        edited["change"].map(CHANGES.index).rename("order"),
        edited["name"].fillna(edited["road_id"]).rename("street"),
    ]
    firsts = {name: (name, "first") for name in ("change", "name", "road_id", "edits")}
    streets = edited.groupby(keys).agg(**firsts, roads=("change", "size"), length_m=("length_m", "sum"))
    return streets.sort_values(["order", "length_m"], ascending=[True, False]).reset_index(drop=True)


def diff(arguments: Namespace) -> Summary:
    from garner_ray.report.views import of_changes
    from garner_ray.results.changes import CHANGES, changes
    from garner_ray.results.embedded import EmbeddedCity

    city, top = embedded_city(arguments), arguments.top
    out, options = page_options(arguments, city)
    if top < 1:
        raise GarnerError(f"--top is {top}. Ask for at least one street.")
    if arguments.since == runs.PREVIOUS and runs.PREVIOUS not in runs.run_names(city.store.stage(TRAIN.name)):
        raise GarnerError(
            f"{city.store.name} has no previous run: it was built once, or `clean` has removed that. Name another with "
            "--since RUN, or run it on a newer map first."
        )
    found = changes(city, EmbeddedCity(city.store, run=arguments.since))
    if out:
        write_table_or_map(city, found, "changes", lambda: of_changes(found, city, arguments.since), out, options)
    streets, kept = _changed_streets(found), found.dropna(subset="input_shift").drop_duplicates("road_id")
    moved = kept[(kept["cosine"] < 0.9995) | (kept["inputs_moved"] != "")]
    moved = moved.sort_values(["cosine", "input_shift"], ascending=[True, False])
    moved = moved[~moved["name"].fillna(moved["road_id"]).duplicated()][:top]
    counts = streets.groupby("change")["roads"].sum().reindex(CHANGES[:-1], fill_value=0).to_dict()
    counts["unchanged"] = int((found["change"] == "unchanged").sum())
    lines = [
        f"{city.store.name}, since the run {arguments.since}: "
        + ", ".join(f"{n:,} {change}" for change, n in counts.items() if n)
    ]
    if len(streets):
        lines.append(
            _table(
                streets[:top],
                {"change": "{}", "name": "{}", "roads": "{:,}", "length_m": "{:,.0f}", "road_id": "{}", "edits": "{}"},
            )
        )
    steady = float((kept["cosine"] > 0.99).mean()) if kept["cosine"].notna().any() else None
    lines += [] if steady is None else [f"{steady:.1%} of the roads that remain keep a cosine over 0.99."]
    if len(moved):
        lines += [
            "These moved most:",
            _table(moved, {"name": "{}", "road_id": "{}", "cosine": "{:.3f}", "inputs_moved": "{}"}),
        ]
    data = {"city": city.store.name, "since": arguments.since, "counts": counts, "share_over_0.99": steady, "out": out}
    return Summary(data | {"changes": _records(streets[:top]), "moved": _records(moved)}, "\n\n".join(lines))


def list_runs(arguments: Namespace) -> Summary:
    from garner_ray.api import City
    from garner_ray.probes import METRIC_NAMES
    from garner_ray.results.embedded import EmbeddedCity
    from garner_ray.results.run_table import write_tensorboard

    city, lines = stored_city(arguments), []
    options = {name: value for name in ("column", "kind", "encoding", "unknown") if (value := vars(arguments)[name])}
    if arguments.remove is not None:
        runs.remove_run(city.stage(TRAIN.name), arguments.remove)
        lines.append(f"Removed the run {arguments.remove}. `garner clean` frees its files.")
    if arguments.tensorboard:
        names = write_tensorboard(city, folder := files.absolute(arguments.tensorboard))
        lines.append(f"Wrote the losses of {', '.join(names)} to {folder}, for TensorBoard's --logdir.")
    table = City(EmbeddedCity(city)).runs(arguments.labels, **options)
    formats = {"run": "{}", "finished_at": "{:.16}", "recipe": "{}", "model": "{}", "roads": "{:,}", "steps": "{:,}"}
    formats |= {"best_loss": "{:.4f}", "predict": "{:.4g}", "ridge": "{:.4g}", "settings": "{}"}
    if "metric" in table:
        metric, gaps = METRIC_NAMES[table["metric"].dropna().iloc[0]], " or ".join(table["held_out"].dropna().unique())
        lines.append(
            f"`predict`, and a ridge on the embedding alone, are scored by {metric} on held-out {gaps}, with no margin."
        )
    return Summary({"city": city.name, "runs": _records(table)}, "\n\n".join([_table(table, formats), *lines]))


def compare(arguments: Namespace) -> Summary:
    from garner_ray.api import City

    city = embedded_city(arguments)
    found = City(city).compare(arguments.first, arguments.second, top=arguments.top)
    text = _table(found, {"verdict": "{}", "description": "{}", "first": "{:.6g}", "second": "{:.6g}", "input": "{}"})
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
    shares = dict.fromkeys(found.types.filter(like="share"), "{:.0%}")
    text = _table(
        found.types.assign(typical=found.types["typical"].str.join("; ")),
        {"type": "{}", **shares, "description": "{}", "typical": "{}"},
    )
    return Summary(
        {"city": city.store.name, "types": _records(found.types), "out": out}, text + f"\n\nWrote {out}" * bool(out)
    )


def survey(arguments: Namespace) -> Summary:
    from garner_ray.api import City
    from garner_ray.report.views import of_survey

    city = embedded_city(arguments)
    out, options = page_options(arguments, city)
    given = {name: vars(arguments)[name] for name in ("column", "among", "encoding", "seed")}
    found = City(city).survey(arguments.budget, arguments.labels, **given)
    if out:
        write_table_or_map(city, found, "survey", lambda: of_survey(found, city), out, options)
    formats = {
        "rank": "{}",
        "road_id": "{}",
        "name": "{}",
        "highway": "{}",
        "length_m": "{:,.0f}",
        "variance_left": "{:.1%}",
    }
    data = {"city": city.store.name, "streets": _records(found[list(formats)]), "out": out}
    return Summary(data, _table(found, formats) + f"\n\nWrote {out}" * bool(out))


def embed(arguments: Namespace) -> Summary:
    from garner_ray.api import City
    from garner_ray.results.export import TABLE_ENDINGS, write_frame

    city, out = embedded_city(arguments), checked_out(arguments, (*TABLE_ENDINGS, ".npy"))
    given = {name: vars(arguments)[name] for name in ("trace_by", "radius_m", "layer", "encoding")}
    found = City(city).embed(arguments.shapes, **given)
    rows, lost = write_frame(found, out, "vectors"), int((found["roads"] == 0).sum())
    text = f"Wrote {rows:,} rows with their vectors to {out}" + f". {lost:,} have no road, and so no vector" * bool(
        lost
    )
    return Summary({"city": city.store.name, "rows": rows, "without_a_road": lost, "out": out}, text)
