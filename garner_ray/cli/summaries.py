"""Puts the outcomes and states of a city's stages into words and JSON."""

from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any, TypeVar

from garner_ray.errors import GarnerError
from garner_ray.maintenance.status import Status
from garner_ray.pipeline.freshness import State
from garner_ray.pipeline.many_cities import ByCity
from garner_ray.pipeline.outcomes import Outcome, Outcomes
from garner_ray.printing import Summary
from garner_ray.stages.declaration import AnyStage
from garner_ray.store.city import CityStore
from garner_ray.store.manifest import Manifest

T = TypeVar("T")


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
    return _summary_of_city(city, stages, lines, [_missing_sources(outcomes.values()), *filter(None, details)])


def summary_of_status(city: CityStore, status: Status) -> Summary:
    """Return a line for each stage, with its state and the reason for it, and then the progress of any run."""
    stages = {}
    lines = []
    for stage, state in status.states.items():
        stages[stage.command] = {"state": state.name, "why": state.why} | _statistics(stage, state.manifest)
        lines.append(f"{stage.command:<15}{state.name:<13}{state.why or _headline(stage, state.manifest)}")
    running = Summary({"running": status.running}, f"running now: {status.running}" if status.running else "")
    return _summary_of_city(city, stages, lines, [_missing_sources(status.states.values()), running, *status.progress])


def summary_of_cities(store: str, results: ByCity[T], summarise: Callable[[CityStore, T], Summary]) -> Summary:
    """Join the summaries of a store's cities. If some failed, raise an error that lists those and then the rest."""
    summaries = [summarise(city, result) for city, result in results.done.items()]
    texts = [summary.text for summary in summaries]
    if results.failed:
        failures = [f"{city.name}: {error}" for city, error in results.failed.items()]
        raise GarnerError("\n".join([f"{len(failures)} of {results.count} cities failed.", *failures, *texts]))
    text = "\n".join(texts) or f"The store {store} has no city to work on."
    return Summary({"store": store, "cities": [summary.data for summary in summaries]}, text)
