"""Makes the variants that an evaluation compares. Each model is one task, so a study is parallel and resumable."""

from dataclasses import dataclass, replace
from typing import Any

from garner_ray.evaluation.apart import SECONDS_FOR_A_MODEL, train_apart, workers_for
from garner_ray.evaluation.plan import Variant, plan_variants
from garner_ray.execution.capacity import ANY_CPUS
from garner_ray.execution.tasks import task
from garner_ray.settings import Settings
from garner_ray.stages.declaration import R, Result, Run, Setup, Stage
from garner_ray.stages.evaluate import EVALUATE, Method
from garner_ray.stages.fetch import FETCH
from garner_ray.stages.graphs import GRAPHS
from garner_ray.stages.images import IMAGES, Images
from garner_ray.stages.train import TRAIN, TrainSettings, is_untrained
from garner_ray.store.city import StageStore
from garner_ray.store.manifest import Receipt, fingerprint


@dataclass(frozen=True)
class _ModelSpec:
    """Everything that determines a model's embeddings. It has no name, so that two studies can share one training."""

    settings: TrainSettings
    version: int
    code_id: str | None
    earlier: dict[str, Result]


def _run_variant(stage: Stage[Any, R], run: Run, settings: Settings) -> R:
    """Run a stage with other settings, under its own version. It writes to `run`'s folder, so its own result stays."""
    other = replace(run, settings=settings)
    executor = replace(run.executor, version=stage.code_version(other))
    return stage.result.of(stage.run(replace(other, executor=executor, source_ids=stage.source_ids(other))))


@task("train_variant")
def _train(stage: StageStore, model: _ModelSpec, *, use_gpu: bool) -> Receipt:
    setup = Setup(stage.city, Settings({TRAIN.name: model.settings}), model.earlier)
    made = train_apart(
        stage, setup, key=fingerprint(model), version=model.version, use_gpu=use_gpu, keep=["embeddings"]
    )
    return Receipt(tables=made.tables, facts={"is_untrained": is_untrained(made)})


def _model_spec(run: Run, variant: Variant) -> _ModelSpec:
    assert variant.train is not None
    earlier = {stage.name: run.results[stage.name] for stage in EVALUATE.needs(run) if stage is not TRAIN}
    varied = run.settings.changed(GRAPHS, **variant.graphs)
    if varied != run.settings:
        earlier[GRAPHS.name] = _run_variant(GRAPHS, run, varied)
    trained = replace(run, settings=Settings(run.settings | {TRAIN.name: variant.train}))
    return _ModelSpec(variant.train, TRAIN.code_version(trained), variant.train.chosen.code_id, earlier)


def _train_variants(run: Run) -> list[Method]:
    variants = plan_variants(run)
    has_studies = bool(run.settings.of(EVALUATE).studies)
    models = {number: _model_spec(run, variant) for number, variant in enumerate(variants) if variant.train}
    distinct = {fingerprint(model): model for model in models.values()}
    workers = workers_for(len(distinct), run.executor.capacity) if has_studies else ANY_CPUS
    # Each model's key includes its own version. Leave out evaluate's, so that a change to scoring retrains nothing.
    how: dict[str, Any] = {"workers": workers, "seconds": SECONDS_FOR_A_MODEL, "use_gpu": workers.use_cuda}
    receipts = replace(run.executor, version=0).map("training variants", _train, distinct.values(), **how)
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
