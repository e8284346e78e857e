"""Puts the outcomes and states of a city's stages into words and JSON."""

from collections.abc import Iterable
from contextlib import suppress
from typing import Any

from garner_ray.cli.costs import bill_of, duration_text, summary_of_bill, total_bill
from garner_ray.errors import GarnerError
from garner_ray.maintenance.status import Status
from garner_ray.pipeline.freshness import State
from garner_ray.pipeline.many_cities import ByCity
from garner_ray.pipeline.outcomes import Outcome, Outcomes
from garner_ray.printing import Summary, markdown_table
from garner_ray.stages.declaration import AnyStage
from garner_ray.stages.evaluate import EVALUATE
from garner_ray.stages.images import IMAGES
from garner_ray.stages.roads import ROADS
from garner_ray.stages.train import TRAIN
from garner_ray.store.city import CityStore
from garner_ray.store.manifest import Manifest


def _headline(stage: AnyStage, manifest: Manifest | None) -> str:
    counts = manifest.counts | stage.facts_to_show(manifest) if manifest else {}
    parts = []
    for template in stage.headline:
        with suppress(KeyError):
            parts.append(template.format(**counts))
    parts += [f"{counts[name]:,} {words}" for name, words in stage.remarks.items() if counts.get(name)]
    return ", ".join(parts)


def _statistics(stage: AnyStage, manifest: Manifest | None) -> dict[str, Any]:
    if manifest is None:
        return {}
    return stage.facts_to_show(manifest) | manifest.model_dump(include={"counts", "seconds", "tasks", "fingerprint"})


def _time_taken(outcome: Outcome) -> str:
    if outcome.ran:
        return f"{outcome.manifest.seconds:,.0f} s"
    return "kept" if outcome.missing else "up to date"


def _summary_of_city(city: CityStore, stages: dict[str, Any], lines: list[str], more: list[Summary]) -> Summary:
    data = {"city": city.name, "store": city.store, "stages": stages}
    text = "\n".join([city.name, *(f"  {line}".rstrip() for line in lines)])
    data |= {name: value for part in more for name, value in part.data.items()}
    return Summary(data, "\n\n".join([text, *(part.text for part in more if part.text)]))


def _missing_sources(found: Iterable[Outcome | State]) -> Summary:
    missing = list(dict.fromkeys(location for one in found for location in one.missing))
    lines = [f"Missing: {location}" for location in missing]
    advice = "What was made from a missing source is kept, and no change to it is seen. If it has moved, name it again."
    return Summary({"missing": missing}, "\n".join([*lines, advice]) if missing else "")


def summary_of_run(city: CityStore, outcomes: Outcomes) -> Summary:
    """Return a line for each stage of a run, with its time and main counts, and then the stages' further reports."""
    stages = {}
    lines = []
    details = []
    for stage, outcome in outcomes.items():
        stages[stage.command] = {"ran": outcome.ran} | _statistics(stage, outcome.manifest)
        lines.append(f"{stage.command:<15}{_time_taken(outcome):>10}  {_headline(stage, outcome.manifest)}")
        details.append(stage.details(stage.result.of(outcome.manifest), ran=outcome.ran))
    more = [_missing_sources(outcomes.values()), *filter(None, details)]
    return _summary_of_city(city, stages, lines, [*more, summary_of_bill(bill_of(outcomes))])


def _shown_states(status: Status) -> dict[AnyStage, tuple[str, str]]:
    """Return each stage's state and the reason for it. One that is not done because it failed says so."""
    shown = {stage: (state.name, state.why) for stage, state in status.states.items()}
    for stage, state in status.states.items():
        if status.failure and status.failure.stage == stage.name and state.name != "done" and not status.running:
            shown[stage] = "failed", status.failure.cause.partition("\n")[0]
    return shown


def summary_of_status(city: CityStore, status: Status) -> Summary:
    """Return a line for each stage, with its state and the reason for it, and then the progress of any run."""
    stages = {}
    lines = []
    for stage, (name, why) in _shown_states(status).items():
        manifest = status.states[stage].manifest
        stages[stage.command] = {"state": name, "why": why} | _statistics(stage, manifest)
        lines.append(f"{stage.command:<15}{name:<13}{why or _headline(stage, manifest)}")
    running = Summary({"running": status.running}, f"running now: {status.running}" if status.running else "")
    failure = Summary({"failure": None}, "")
    if status.failure:
        text = f"The last run failed at {status.failure.failed_at}: {status.failure.cause}"
        failure = Summary({"failure": status.failure.model_dump()}, text)
    more = [_missing_sources(status.states.values()), failure, running, *status.progress]
    return _summary_of_city(city, stages, lines, more)


def _count_text(data: dict[str, Any], stage: AnyStage, name: str) -> str:
    count = data["stages"].get(stage.command, {}).get("counts", {}).get(name)
    return "" if count is None else f"{count:,}"


def _row(data: dict[str, Any], state: str, note: str) -> list[str]:
    recipe = data["stages"].get(TRAIN.command, {}).get("recipe", "")
    return [data["city"], state, _count_text(data, ROADS, "roads"), _count_text(data, IMAGES, "images"), recipe, note]


def _table_of_cities(rows: Iterable[list[str]]) -> str:
    """Return the rows with their notes after them, since one long note would widen every row."""
    every = [["city", "state", "roads", "photos", "recipe", ""], *rows]
    lines = markdown_table([row[:-1] for row in every]).splitlines()
    notes = ["", *(row[-1] for row in every)]
    return "\n".join(f"{line} {note}".rstrip() for line, note in zip(lines, notes, strict=True))


def _row_of_status(data: dict[str, Any]) -> list[str]:
    if data["running"]:
        return _row(data, "running", data["running"])
    stages = {name: stage for name, stage in data["stages"].items() if name != EVALUATE.command}
    undone = [(name, stage) for name, stage in stages.items() if stage["state"] not in ("done", "skipped")]
    if undone:
        name, stage = min(undone, key=lambda one: one[1]["state"] != "failed")
        return _row(data, stage["state"], f"{name}: {stage['why']}" if stage["why"] else name)
    cause = data["failure"]["cause"].partition("\n")[0] if data["failure"] else ""
    return _row(data, "done", cause and f"a later run failed: {cause}")


def summary_of_statuses(store: str, results: ByCity[Summary]) -> Summary:
    """Return a row for each city, with the first thing that it lacks."""
    text = _table_of_cities(_row_of_status(summary.data) for summary in results.done.values())
    return summary_of_cities(store, results, text=text if len(results.done) > 1 else None)


def _row_of_run(data: dict[str, Any]) -> list[str]:
    ran = [name for name, stage in data["stages"].items() if stage["ran"]]
    notes = [f"{duration_text(data['bill']['seconds'])} for {', '.join(ran)}"] if ran else []
    notes += [f"missing: {path}" for path in data["missing"]]
    return _row(data, "done" if ran else "up to date", "; ".join(notes))


def summary_of_runs(store: str, results: ByCity[Summary]) -> Summary:
    """Return a row for each city, and the bill for them all. Scores, and a city that is alone, are given in full."""
    cities = [summary.data for summary in results.done.values()]
    bill = summary_of_bill(total_bill(city["bill"] for city in cities) | {"seconds": results.seconds})
    if len(cities) < 2 or any(EVALUATE.command in city["stages"] for city in cities):
        return summary_of_cities(store, results, Summary(bill.data, ""))
    return summary_of_cities(store, results, bill, text=_table_of_cities(map(_row_of_run, cities)))


def summary_of_cities(
    store: str, results: ByCity[Summary], total: Summary | None = None, *, text: str | None = None
) -> Summary:
    """Join the summaries of many cities, or give `text` for them. If some failed, raise an error with it all."""
    total = total or Summary({}, "")
    text = "\n".join(summary.text for summary in results.done.values()) if text is None else text
    text = "\n\n".join(filter(None, [text, total.text]))
    if results.failed:
        failures = [f"{city.name}: {error}" for city, error in results.failed.items()]
        raise GarnerError("\n".join([f"{len(failures)} of {results.count} cities failed.", *failures, text]).rstrip())
    data = {"store": store, "cities": [summary.data for summary in results.done.values()]} | total.data
    return Summary(data, text or f"The store {store} has no city to work on.")
