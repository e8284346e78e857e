"""Makes the variants that an evaluation compares. Each model is one task, so a study is parallel and resumable."""

from dataclasses import dataclass, replace
from typing import Any

import torch

from garner_ray.evaluation.plan import Variant, plan_variants
from garner_ray.execution.capacity import ANY_CPUS, Capacity, Machines
from garner_ray.execution.in_process import InProcessExecutor
from garner_ray.execution.tasks import task
from garner_ray.settings import Settings
from garner_ray.stages.declaration import R, Result, Run, Stage
from garner_ray.stages.evaluate import EVALUATE, Method
from garner_ray.stages.fetch import FETCH
from garner_ray.stages.graphs import GRAPHS
from garner_ray.stages.images import IMAGES, Images
from garner_ray.stages.train import TRAIN, TrainSettings, is_untrained
from garner_ray.store.city import StageStore
from garner_ray.store.manifest import Receipt, fingerprint

# Most models train for under a minute, and a GPU node takes several to start.
_MODELS_PER_GPU = 8


@dataclass(frozen=True)
class _ModelSpec:
    """Everything that determines a model's embeddings. It has no name, so that two studies can share one training."""

    settings: TrainSettings
    version: int
    earlier: dict[str, Result]


def _run_variant(stage: Stage[Any, R], run: Run, settings: Settings) -> R:
    """Run a stage with other settings, under its own version. It writes to `run`'s folder, so its own result stays."""
    other = replace(run, settings=settings)
    executor = replace(run.executor, version=stage.code_version(other))
    return stage.result.of(stage.run(replace(other, executor=executor, source_ids=stage.source_ids(other))))


@task("train_variant")
def _train(stage: StageStore, model: _ModelSpec, *, use_gpu: bool) -> Receipt:
    # Every attempt uses the same folder, so that an interrupted study resumes from its checkpoint.
    city = stage.city
    folder = stage.city.stage(f"{stage.scratch.name}/{fingerprint(model)}")
    capacity = Capacity([Machines(torch.get_num_threads(), use_gpu)], use_gpu, is_one_machine=True)
    executor = InProcessExecutor(folder, model.version, capacity)
    made = TRAIN.run(Run(city, Settings({TRAIN.name: model.settings}), model.earlier, executor=executor))
    embeddings = [stage.write_table("embeddings", table) for table in city.each_table(made.tables["embeddings"])]
    folder.remove_own_files("")
    return Receipt(tables={"embeddings": embeddings}, facts={"is_untrained": is_untrained(made)})


def _model_spec(run: Run, variant: Variant) -> _ModelSpec:
    assert variant.train is not None
    earlier = {stage.name: run.results[stage.name] for stage in EVALUATE.needs(run) if stage is not TRAIN}
    varied = run.settings.changed(GRAPHS, **variant.graphs)
    if varied != run.settings:
        earlier[GRAPHS.name] = _run_variant(GRAPHS, run, varied)
    trained = replace(run, settings=Settings(run.settings | {TRAIN.name: variant.train}))
    return _ModelSpec(variant.train, TRAIN.code_version(trained), earlier)


def _train_variants(run: Run) -> list[Method]:
    variants = plan_variants(run)
    has_studies = bool(run.settings.of(EVALUATE).studies)
    models = {number: _model_spec(run, variant) for number, variant in enumerate(variants) if variant.train}
    distinct = {fingerprint(model): model for model in models.values()}
    workers = run.executor.capacity.gpus_or_cpus(len(distinct) / _MODELS_PER_GPU) if has_studies else ANY_CPUS
    # Each model's key includes its own version. Leave out evaluate's, so that a change to scoring retrains nothing.
    receipts = replace(run.executor, version=0).map(
        "training variants", _train, distinct.values(), workers=workers, seconds=60, use_gpu=workers.use_cuda
    )
    made = dict(zip(distinct, receipts, strict=True))
    methods = [variant.method for variant in variants]
    for number, model in models.items():
        receipt = made[fingerprint(model)]
        methods[number] = replace(methods[number], embeddings=receipt.tables["embeddings"], **receipt.facts)
    return methods


def _encode_queries(run: Run) -> Images | None:
    """Return the query photos' vectors, or None if there are none or the city's encoder cannot be used on them."""
    chosen = run.settings.of(EVALUATE)
    if chosen.queries is None or IMAGES not in GRAPHS.needs(run):
        return None
    settings = run.settings.changed(FETCH, source=None).changed(IMAGES, source=chosen.queries, encoding=chosen.encoding)
    encoder_id = IMAGES.source_ids(replace(run, settings=settings))["encoder"]
    return _run_variant(IMAGES, run, settings) if encoder_id in (None, run.result(IMAGES).encoder_id) else None


def run_studies(run: Run) -> Receipt:
    """Run `evaluate` with its variants. Labels are read first, so that a mistake shows before hours of training."""
    truths = EVALUATE.ground_truths(run, _encode_queries(run))
    has_tasks = any("skipped" not in truth.facts for truth in truths.values())
    return EVALUATE.score(run, truths, _train_variants(run) if has_tasks else [])
