"""What each command does and prints. Heavy libraries are imported by the commands that use them."""

import logging
from argparse import Namespace
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any

from garner_ray.analysis.export.protection import resolved, sources_of_store
from garner_ray.cli import analysis, predicting, pretraining, results
from garner_ray.cli.parser import choices_of, setup_of, store_of, stored_cities
from garner_ray.errors import GarnerError
from garner_ray.evaluation.studies import READ_FOR_A_RUN, StudyPipeline
from garner_ray.pipeline import GOAL, STAGES, config
from garner_ray.pipeline.freshness import State, city_states
from garner_ray.pipeline.running import Outcome, Outcomes
from garner_ray.printing import Summary
from garner_ray.recipes import PAPER
from garner_ray.settings import RUNTIME, Choices
from garner_ray.stages.declaration import AnyStage
from garner_ray.stages.evaluate import EVALUATE
from garner_ray.stages.images import IMAGES
from garner_ray.stages.roads import ROADS
from garner_ray.stages.train import TRAIN
from garner_ray.store import files, runs
from garner_ray.store.city import CityStore
from garner_ray.store.claim import claimed, holder
from garner_ray.store.cleaning import unused_files
from garner_ray.store.manifest import Manifest

log = logging.getLogger(__name__)


def _headline(stage: AnyStage, manifest: Manifest | None) -> str:
    counts = manifest.counts | stage.facts_to_show(manifest) if manifest else {}
    parts = []
    for template in stage.headline:
        with suppress(KeyError):
            parts.append(template.format(**counts))
    parts += [f"{count:,} {words}" for name, words in stage.remarks.items() if (count := counts.get(name))]
    return ", ".join(parts)


def _statistics(stage: AnyStage, manifest: Manifest | None) -> dict[str, Any]:
    if manifest is None:
        return {}
    return stage.facts_to_show(manifest) | manifest.model_dump(include={"counts", "seconds", "tasks", "fingerprint"})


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


def _summary_of_run(city: CityStore, outcomes: Outcomes) -> Summary:
    stages = {}
    lines = []
    details = []
    for stage, outcome in outcomes.items():
        stages[stage.command] = {"ran": outcome.ran} | _statistics(stage, outcome.manifest)
        took = f"{outcome.manifest.seconds:,.0f} s" if outcome.ran else "kept" if outcome.missing else "up to date"
        lines.append(f"{stage.command:<15}{took:>10}  {_headline(stage, outcome.manifest)}")
        details.append(stage.details(stage.result.of(outcome.manifest), ran=outcome.ran))
    return _summary_of_city(city, stages, lines, [_missing_sources(outcomes.values()), *filter(None, details)])


def _summary_of_states(city: CityStore, states: dict[AnyStage, State], holder: str | None) -> Summary:
    stages = {}
    lines = []
    for stage, state in states.items():
        stages[stage.command] = {"state": state.name, "why": state.why} | _statistics(stage, state.manifest)
        lines.append(f"{stage.command:<15}{state.name:<13}{state.why or _headline(stage, state.manifest)}")
    running = Summary({"running": holder}, f"running now: {holder}" if holder else "")
    progress = filter(None, (stage.progress(city) for stage in states if holder))
    return _summary_of_city(city, stages, lines, [_missing_sources(states.values()), running, *progress])


def _summary_of_cities(summaries: list[Summary], store: str) -> Summary:
    text = "\n".join(summary.text for summary in summaries) or f"The store {store} has no city to work on."
    return Summary({"store": store, "cities": [summary.data for summary in summaries]}, text)


def _for_each_city(arguments: Namespace, work: Callable[[CityStore], Summary | None]) -> Summary:
    """Run `work` on the named city, or else on all, and join the summaries. A failure does not stop the others."""
    cities = stored_cities(arguments)
    done = list[Summary]()
    failures = []
    for city in cities:
        try:
            done += filter(None, [work(city)])
        except GarnerError as error:
            if arguments.city:
                raise
            failures.append(f"{city.name}: {error}")
    summary = done[0] if arguments.city else _summary_of_cities(done, store_of(arguments))
    if failures:
        lines = [f"{len(failures)} of {len(cities)} cities failed.", *failures, *(found.text for found in done)]
        raise GarnerError("\n".join(lines))
    return summary


def _run(arguments: Namespace) -> Summary:
    choices = choices_of(arguments)
    last = arguments.last
    run_name = vars(arguments).get("run")

    def run_city(city: CityStore) -> Summary:
        if last is not EVALUATE:
            return _summary_of_run(city, pipeline.run(city, last, choices, keep_as=run_name))
        if not runs.is_named(run_name):
            return _summary_of_run(city, pipeline.run(city, last, choices))
        # A config file serves all commands, so its settings of other stages are no mistake.
        own = {name: value for name, value in choices.items() if name.startswith(READ_FOR_A_RUN)}
        return _summary_of_run(city, {last: Outcome(pipeline.evaluate(city, own, run_name), ran=True)})

    def run_if_it_applies(city: CityStore) -> Summary | None:
        if last.applies_to(setup_of(city, arguments)):
            return run_city(city)
        log.info(f"{city.name} has nothing for {last.command}")
        return None

    with StudyPipeline() as pipeline:
        name = ROADS.city_name(choices) if arguments.city is None else arguments.city
        if name is not None:
            return run_city(CityStore(store_of(arguments), name))
        count = len(stored_cities(arguments))
        if not count or any(choices.get(name) for name, option in config.options().items() if option.of_one_city):
            raise GarnerError(f"Name the city with --city. The store {store_of(arguments)} has {count} so far.")
        return _for_each_city(arguments, run_if_it_applies)


def _demo(arguments: Namespace) -> Summary:
    from garner_ray.analysis.embedded import EmbeddedCity
    from garner_ray.cli import demo
    from garner_ray.report.page import PageOptions, render_page
    from garner_ray.report.views import View

    city = CityStore(store_of(arguments), arguments.city or demo.CITY)
    map_file = ROADS.key("source")
    if config.remembered(city) and not config.remembered(city).get(map_file, "").endswith("Helsinki.osm.pbf"):
        raise GarnerError(f"The store already has a city {city.name!r}. Give the demo another --city.")
    log.info(demo.NOTICE)
    choices = {map_file: demo.helsinki_extract(), IMAGES.key("encoder"): demo.ENCODER}
    choices |= choices_of(arguments)
    with StudyPipeline() as pipeline:
        roads = pipeline.run(city, ROADS, choices)
        outcomes = pipeline.run(city, GOAL, {IMAGES.key("source"): demo.draw_pictures(city)} | choices) | roads
    summary = _summary_of_run(city, outcomes)
    report = city.uri("report.html")
    options = PageOptions(credits=[demo.PICTURES_NOTICE], own_photos=IMAGES in outcomes)
    files.write(report, render_page(EmbeddedCity(city), View(), options).encode())
    text = f"{summary.text}\n{demo.NOTICE}\nOpen the map: {report}"
    return Summary(summary.data | {"notice": demo.NOTICE, "report": report}, text)


def _evaluate(arguments: Namespace) -> Summary:
    if arguments.plot:
        results.check_plot(arguments.plot, vars(arguments).get(EVALUATE.key("studies"), []), arguments.city)
    plot = arguments.plot and results.checked_out(arguments, option="plot")
    summary = _run(arguments)
    if plot:
        results.plot_sweeps(summary.data, plot)
    return summary


def _paper_tables(arguments: Namespace) -> Summary:
    from garner_ray.evaluation.release import import_release, release_cities

    done = []
    paper: Choices = {TRAIN.key("recipe"): PAPER.name, EVALUATE.key("studies"): ["baselines", "ablations"]}
    paper[EVALUATE.key("whole_labels")] = False  # The published figures are of splits by road.
    with StudyPipeline() as pipeline:
        for folder in release_cities(arguments.release, arguments.city):
            city = CityStore(store_of(arguments), f"{folder.name}-release")
            choices = import_release(folder, city) | paper | choices_of(arguments)
            done.append(_summary_of_run(city, pipeline.run(city, EVALUATE, choices)))
    return _summary_of_cities(done, store_of(arguments))


def _states(city: CityStore, arguments: Namespace) -> dict[AnyStage, State]:
    # Take one-run settings, such as an evaluation's studies, from the manifest, so they do not count as changed.
    one_run_settings = {
        stage.key(name): manifest.inputs.get(name)
        for stage in STAGES
        for name, option in stage.settings.options().items()
        if not option.is_remembered and (manifest := city.stage(stage.name).manifest())
    }
    return city_states(setup_of(city, arguments, one_run_settings))


def _status(arguments: Namespace) -> Summary:
    return _for_each_city(arguments, lambda city: _summary_of_states(city, _states(city, arguments), holder(city)))


def _size_text(sizes: dict[str, int]) -> str:
    return f"{len(sizes):,} files, {sum(sizes.values()) / 2**20:,.1f} MiB"


def _clean(arguments: Namespace) -> Summary:
    def clean(city: CityStore) -> Summary:
        with claimed(city, wait_s=setup_of(city, arguments).settings.of(RUNTIME).wait_s):
            unfinished = [stage.name for stage, state in _states(city, arguments).items() if state.name != "done"]
            unfinished += [TRAIN.pretraining_folder] if TRAIN.has_unfinished_pretraining(city) else []
            unused = unused_files(city, [*(stage.name for stage in STAGES), TRAIN.pretraining_folder], unfinished)
            unneeded = unused.leftovers | (unused.vectors if arguments.drop_vectors else {})
            unneeded |= unused.models if arguments.drop_models else {}
            # Keep any file of the store that a city uses as a source, such as an earlier model.
            chosen = {resolved(source) for _, source in sources_of_store(city.store)}
            unneeded = {path: size for path, size in unneeded.items() if resolved(city.uri(path)) not in chosen}
            for path in [] if arguments.dry_run else unneeded:
                files.remove(city.uri(path))
        lines = [f"{city.name}: {'would remove' if arguments.dry_run else 'removed'} {_size_text(unneeded)}"]
        lines += [f"  {city.uri(path)}" for path in unneeded if arguments.dry_run]
        if unused.vectors and not arguments.drop_vectors:
            size = _size_text(unused.vectors)
            lines.append(f"Image vectors that are not in use stay ({size}). --drop-vectors removes them.")
        if unused.models and not arguments.drop_models:
            size = _size_text(unused.models)
            lines.append(f"Earlier models stay ({size}), since a saved predictor may need one. See --drop-models.")
        totals = {"city": city.name, "files": len(unneeded), "bytes": sum(unneeded.values())}
        data = totals | {"removed": not arguments.dry_run, "paths": list(map(city.uri, unneeded))}
        return Summary(data, "\n".join(lines))

    return _for_each_city(arguments, clean)


def _doctor(arguments: Namespace) -> Summary:
    from garner_ray.doctor.findings import as_json, as_text, require_healthy
    from garner_ray.execution.ray.connection import connect

    remembered = config.remembered(stored_cities(arguments)[0]) if arguments.city else {}
    # Ignore the city's remembered number of workers, which would start all of its GPUs.
    settings = config.resolve(remembered | {TRAIN.key("workers"): None} | choices_of(arguments))
    with connect():
        from garner_ray.doctor.cluster import examine

        findings = examine(store_of(arguments), settings)
    require_healthy(findings)
    return Summary(as_json(findings), as_text(findings))


def _inspect(arguments: Namespace) -> Summary:
    from garner_ray.cli.inspection import inspect

    return inspect(arguments)


_COMMANDS = {
    EVALUATE.command: _evaluate,
    "paper-tables": _paper_tables,
    "pretrain": pretraining.pretrain,
    "demo": _demo,
    "doctor": _doctor,
    "inspect": _inspect,
    "status": _status,
    "clean": _clean,
    "export": results.export,
    "search": results.search,
    "predict": predicting.predict,
    "report": results.report,
    "diff": analysis.diff,
    "runs": analysis.list_runs,
    "compare": analysis.compare,
    "types": analysis.types,
    "survey": analysis.survey,
    "embed": analysis.embed,
}


def run_command(arguments: Namespace) -> Summary:
    """Run the parsed command. One without a handler of its own runs the pipeline up to its stage."""
    return _COMMANDS.get(arguments.command, _run)(arguments)
