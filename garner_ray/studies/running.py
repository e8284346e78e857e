"""Makes the variants that an evaluation compares. Each model is one task, so a study spreads out and resumes."""

from dataclasses import dataclass, replace

import torch

from garner_ray.execution.capacity import ANY_CPUS, Capacity, Machines
from garner_ray.execution.in_process import InProcessExecutor
from garner_ray.execution.tasks import task
from garner_ray.pipeline.variants import run_variant
from garner_ray.settings import Settings
from garner_ray.stages.declaration import Result, Run
from garner_ray.stages.evaluate import EVALUATE, Method
from garner_ray.stages.fetch import FETCH
from garner_ray.stages.graphs import GRAPHS
from garner_ray.stages.images import IMAGES, Images
from garner_ray.stages.train import TRAIN, TrainSettings
from garner_ray.store.city import StageStore
from garner_ray.store.manifest import Receipt, fingerprint
from garner_ray.studies.plan import Variant, plan_variants

# Most models train for under a minute, and a GPU node takes several to start.
_MODELS_FOR_A_GPU = 8


@dataclass(frozen=True)
class _Model:
    """All that determines a model's embeddings. It has no name, so that two studies can share one training."""

    settings: TrainSettings
    version: int
    earlier: dict[str, Result]


@task("train_variant")
def _train(stage: StageStore, model: _Model, *, use_gpu: bool) -> Receipt:
    # The same folder on every try, so that a killed study goes on in mid-training.
    city, folder = stage.city, stage.city.stage(f"{stage.scratch.name}/{fingerprint(model)}")
    capacity = Capacity([Machines(torch.get_num_threads(), use_gpu)], use_gpu, is_one_machine=True)
    executor = InProcessExecutor(folder, model.version, capacity)
    made = TRAIN.run(Run(city, Settings({TRAIN.name: model.settings}), model.earlier, executor=executor))
    embeddings = [stage.write_table("embeddings", table) for table in city.each_table(made.tables["embeddings"])]
    folder.remove_own_files("")
    return Receipt(tables={"embeddings": embeddings})


def _model(run: Run, variant: Variant) -> _Model:
    assert variant.train is not None
    earlier = {stage.name: run.results[stage.name] for stage in EVALUATE.needs(run) if stage is not TRAIN}
    if (varied := run.settings.changed(GRAPHS, **variant.graphs)) != run.settings:
        earlier[GRAPHS.name] = run_variant(GRAPHS, run, varied)
    trained = replace(run, settings=Settings(run.settings | {TRAIN.name: variant.train}))
    return _Model(variant.train, TRAIN.code_version(trained), earlier)


def _methods(run: Run) -> list[Method]:
    variants, has_studies = plan_variants(run), bool(run.settings.of(EVALUATE).studies)
    models = {number: _model(run, variant) for number, variant in enumerate(variants) if variant.train}
    distinct = {fingerprint(model): model for model in models.values()}
    workers = run.executor.capacity.gpus_or_cpus(len(distinct) / _MODELS_FOR_A_GPU) if has_studies else ANY_CPUS
    # A model's key holds its own version, so a change to the scoring trains none again.
    receipts = replace(run.executor, version=0).map(
        "training variants", _train, distinct.values(), workers=workers, seconds=60, use_gpu=workers.use_cuda
    )
    made = {key: receipt.tables["embeddings"] for key, receipt in zip(distinct, receipts, strict=True)}
    return [
        replace(variant.method, embeddings=made[fingerprint(models[number])]) if variant.train else variant.method
        for number, variant in enumerate(variants)
    ]


def _encode_queries(run: Run) -> Images | None:
    """The query photos' vectors. None without queries, or if they are photos and the city's encoder is not known."""
    chosen = run.settings.of(EVALUATE)
    if chosen.queries is None or IMAGES not in GRAPHS.needs(run):
        return None
    settings = run.settings.changed(FETCH, source=None).changed(IMAGES, source=chosen.queries, encoding=chosen.encoding)
    encoder_id = IMAGES.source_ids(replace(run, settings=settings))["encoder"]
    return run_variant(IMAGES, run, settings) if encoder_id in (None, run.result(IMAGES).encoder_id) else None


def run_studies(run: Run) -> Receipt:
    """The result of `evaluate`. Labels are read first, so that a wrong one shows before hours of training."""
    truths = EVALUATE.ground_truths(run, _encode_queries(run))
    has_tasks = any("skipped" not in truth.facts for truth in truths.values())
    return EVALUATE.score(run, truths, _methods(run) if has_tasks else [])
