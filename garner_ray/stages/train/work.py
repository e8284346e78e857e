"""train: prepares the recipe's inputs, fits the model, and embeds every shard."""

import logging
import shlex
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from garner_ray.errors import GarnerError
from garner_ray.execution.executor import Executor, Report
from garner_ray.execution.in_process import InProcessExecutor
from garner_ray.printing import Progress
from garner_ray.recipes import recipe_named
from garner_ray.recipes.inputs import CityInputs
from garner_ray.stages.declaration import Run
from garner_ray.stages.graphs import GRAPHS, Graphs
from garner_ray.stages.inputs import INPUTS
from garner_ray.stages.roads import ROADS, Roads
from garner_ray.stages.train import TRAIN, city_inputs
from garner_ray.stages.train.checkpoints import Checkpoints
from garner_ray.stages.train.fit import Job, fit, store_model
from garner_ray.stages.train.model_file import model_bytes, require_known_kinds, require_same_inputs
from garner_ray.stages.train.progress import forget_progress, tensorboard_folder
from garner_ray.stages.train.settings import TrainSettings
from garner_ray.stages.train.update import chosen_settings, model_to_keep, own_inputs_for_card, require_seen_columns
from garner_ray.store.city import StageStore
from garner_ray.store.manifest import Receipt, combine, fingerprint

log = logging.getLogger(__name__)

# A rule of thumb: if fewer roads than this have photos, most roads are too many links from a photo to benefit.
MIN_COVERAGE = 0.05

_MIN_ROADS = 3


def _report_coverage(roads: Roads, graphs: Graphs) -> None:
    if graphs.pooled is None:
        return
    covered = sum(file.rows for file in graphs.pooled)
    total = len(roads)
    unmatched = graphs.photos_unmatched
    share = covered / total
    log.info(f"{covered:,} of {total:,} roads have photos ({share:.1%}); {unmatched:,} photos matched no road")
    if covered < MIN_COVERAGE * total:
        log.warning(
            f"Warning: with under {MIN_COVERAGE:.0%} of the roads covered, the photos are too few to help most "
            "roads, and get a small share of the embedding. Add photos, or narrow the city with --bbox."
        )


def _fit(job: Job, checkpoints: Checkpoints, rank: int, device: torch.device, report: Report) -> Receipt | None:
    try:
        return fit(job, checkpoints, rank, device, report)
    except torch.OutOfMemoryError:  # A GarnerError is not retried. Restarted workers would only fail again.
        raise GarnerError(f"A GPU ran out of memory. Lower train.sample_size.{job.recipe.if_out_of_memory}") from None


def _say_if_starting_again(job: Job, checkpoints: Checkpoints) -> None:
    """Say why a run with more steps than the last one does not continue that."""
    last = checkpoints.stage.manifest()
    steps_before = sum(file.rows for file in last.tables.get("losses", [])) if last else 0
    if 0 < steps_before < job.steps and checkpoints.continues and checkpoints.latest() is None:
        log.info(
            f"It starts from the first step. The last {steps_before:,} steps had other data or settings, or left no "
            "checkpoint"
        )


def _fit_unless_stored(executor: Executor, job: Job) -> Receipt:
    stage = executor.stage
    settings = job.settings
    run_id = fingerprint(job.run_id(), executor.version)
    # With --retrain, the key includes the result to be replaced, so that no earlier fit is reused.
    replaced = stage.manifest() if settings.retrain else None
    key = f"fit/{fingerprint(run_id, job.steps, settings.workers, replaced)}"
    fitted = stage.receipt(key)
    if fitted:
        return fitted
    checkpoints = Checkpoints(stage, run_id, job.steps, continues=not settings.retrain)
    workers = TRAIN.workers_for(settings, job.roads, job.steps, executor.capacity)
    if job.steps:
        log.info(f"Training the {settings.recipe} recipe for up to {job.steps:,} steps on {workers}")
        _say_if_starting_again(job, checkpoints)
        log.info(f"To follow it: tensorboard --logdir {shlex.quote(tensorboard_folder(stage))}")
    with Progress("training", job.steps, "steps") as progress:
        fitted = executor.train(partial(_fit, job, checkpoints), workers, progress.set)
    assert fitted is not None
    resumed = fitted.counts["resumed_from_step"]
    if resumed:
        log.info(f"Training went on from the checkpoint at step {resumed:,}")
    fitted.counts["workers"] = workers.count
    stage.write_receipt(key, fitted)
    checkpoints.clear()
    forget_progress(stage)
    return fitted


def _prepared_job(executor: Executor, inputs: CityInputs, settings: TrainSettings, basis: bytes | None) -> Job:
    if settings.of_recipe.is_pretraining:
        from garner_ray.stages.train.tags import with_tags

        inputs = with_tags(executor, inputs)
    return Job(settings.chosen, inputs, settings.chosen.load().prepare(executor, inputs, basis), settings)


def _prepared_in_one_task(
    city: tuple[StageStore, CityInputs], *, version: int, settings: TrainSettings, basis: bytes | None
) -> Job:
    stage, inputs = city
    return _prepared_job(InProcessExecutor(stage, version), inputs, settings, basis)


def _prepared_jobs(
    executor: Executor, cities: dict[str, CityInputs], settings: TrainSettings, basis: bytes | None
) -> dict[str, Job]:
    """Prepare each city's data. Of several, those of one shard are prepared side by side, and the others in turn."""
    small = [name for name, inputs in cities.items() if len(inputs.roads) == 1 and len(cities) > 1]
    prepare = partial(_prepared_in_one_task, version=executor.version, settings=settings, basis=basis)
    items = [(executor.in_city(name).stage, cities[name]) for name in small]
    done = dict(zip(small, executor.call("preparing cities", prepare, items, seconds=2), strict=True))
    jobs = {}
    for name, inputs in cities.items():
        if name not in done and len(cities) > 1:
            log.info(f"Preparing {name}")
        jobs[name] = done.get(name) or _prepared_job(executor.in_city(name), inputs, settings, basis)
        if settings.of_recipe.is_pretraining and jobs[name].inputs.tags is None:
            log.warning(f"{name} has no OSM map at hand, so the network learns no tags from it")
    return jobs


def _new_job(run: Run, inputs: CityInputs) -> Job:
    executor = run.executor
    settings = run.settings.of(TRAIN)
    recipe = settings.chosen
    start = TRAIN.read_start(settings)
    cities = {run.city.name: inputs}
    for city in TRAIN.other_cities(run):
        columns = INPUTS.required(city) if recipe.reads_columns else None
        theirs = city_inputs(ROADS.required(city), GRAPHS.required(city), settings.ablation, columns, recipe)
        for name, other in cities.items():
            require_same_inputs(theirs.card(), other.card(), city.name, name)
        cities[city.name] = theirs
    if start:
        log.info(f"Starting from the pretrained network in {settings.of_recipe.own_start or 'the package'}")
    basis = recipe.load().basis(executor, cities, settings.of_recipe, start.data if start else None)
    jobs = _prepared_jobs(executor, cities, settings, basis)
    return replace(jobs.pop(run.city.name), others=jobs, start=start)


def _completed(executor: Executor, job: Job, fitted: Receipt, for_card: dict[str, Any]) -> Receipt:
    """Return `fitted` with the finished model file, which also holds whatever the recipe fits after training."""
    city = executor.stage.city
    model_file = fitted.file("model")
    cities = {name: (one.inputs, one.prepared) for name, one in ({city.name: job} | job.others).items()}
    further = job.recipe.load().after_training(executor, model_file, cities, job.settings.of_recipe)
    card = fitted.facts["model"] | for_card
    data = model_bytes(city.read_arrays(model_file) | further, card)
    tables = fitted.tables | {"model": [executor.stage.write_bytes("model", data, extension="safetensors")]}
    return fitted.model_copy(update={"tables": tables, "facts": fitted.facts | {"model": card}})


def _make_model(executor: Executor, job: Job, for_card: dict[str, Any]) -> Receipt:
    """Return the receipt of the job's model, which is trained unless it starts from a network that needs no tuning."""
    if job.settings.steps == 0:
        log.info("Making an untrained model, since it takes 0 steps: its weights are random")
    if job.settings.of_recipe.trains:
        fitted = _fit_unless_stored(executor, job)
    else:
        model = job.new_model()
        fitted = store_model(executor.stage, job, model, model.state_dict())
    return _completed(executor, job, fitted, for_card)


def train_network(run: Run) -> Receipt:
    """Train a network on the run's cities, without fitting anything to them or embedding them."""
    settings = run.settings.of(TRAIN)
    results = run.result(ROADS), run.result(GRAPHS)
    inputs = city_inputs(*results, settings.ablation, run.result(INPUTS), settings.chosen)
    return _fit_unless_stored(run.executor, _new_job(run, inputs))


def train(run: Run) -> Receipt:
    """Run the stage: take the given model, keep the city's own, or make a new one; then embed every road."""
    executor = run.executor
    settings = run.settings.of(TRAIN)
    roads = run.result(ROADS)
    graphs = run.result(GRAPHS)
    _report_coverage(roads, graphs)
    if len(roads) < _MIN_ROADS and not settings.model:
        raise GarnerError(
            f"A model needs {_MIN_ROADS} directed roads to tell any apart, and {run.city.name} has {len(roads)}. "
            "Widen its area, or embed it with another city's model: --model CITY."
        )
    columns = run.result(INPUTS) if INPUTS in TRAIN.needs(run) else None
    kept = None if settings.model else model_to_keep(run)
    given = None
    unchanged = Receipt()
    if settings.model:
        given = TRAIN.read_model(run.city.store, settings.model)
    elif kept:
        given, unchanged = kept
    if given:
        recipe = settings.chosen if kept else recipe_named(given.card["recipe"])
        inputs = city_inputs(roads, graphs, given.card["ablation"], columns, recipe)
        if settings.model:
            require_known_kinds(given.card, inputs.card(), f"The model {settings.model}", run.city.name)
            require_same_inputs(given.card, inputs.card(), f"The model {settings.model}", run.city.name)
            require_seen_columns(run, given.card, f"the model {settings.model}")
        log.info(f"Embedding with the model of {', '.join(given.card['cities'])}, without training")
        prepared = recipe.load().prepare(executor, inputs, given.basis)
        model_file = executor.stage.write_bytes("model", given.data, extension="safetensors")
        fitted = Receipt(tables={"model": [model_file]}, facts={"model": given.card})
    else:
        recipe = settings.chosen
        if recipe.is_retired:
            raise TRAIN.retired(run)
        inputs = city_inputs(roads, graphs, settings.ablation, columns, recipe)
        job = _new_job(run, inputs)
        prepared = job.prepared
        fitted = _make_model(executor, job, own_inputs_for_card(run))
    embedded = recipe.load().embed(executor, inputs, prepared, fitted)
    result = combine([fitted, unchanged, embedded])
    result.counts["embeddings"] = len(roads)
    result.counts["embedding_dim"] = fitted.facts["model"]["shape"]["embedding_dim"]
    result.facts |= {"encoder": graphs.encoder, "encoder_id": graphs.encoder_id, "settings": chosen_settings(run)}
    return result
