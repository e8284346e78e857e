"""evaluate: reads each downstream task's labels, and scores every method on them, in parallel by method."""

import logging
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from garner_ray.arrays import Array
from garner_ray.columns.profile import BUILT_IN_KINDS
from garner_ray.errors import GarnerError
from garner_ray.execution.tasks import Task
from garner_ray.readers.columns import plain_name
from garner_ray.stages.declaration import Run
from garner_ray.stages.evaluate import EVALUATE, OWN_METHOD, Method, ground_truth
from garner_ray.stages.evaluate.ground_truth import skipped
from garner_ray.stages.evaluate.own_vectors import store_vectors
from garner_ray.stages.evaluate.scoring import ALL_INPUTS, ALL_INPUTS_IN_TREES, score_method
from garner_ray.stages.graphs import GRAPHS
from garner_ray.stages.images import IMAGES, UNKNOWN_ENCODER, Images
from garner_ray.stages.inputs import INPUTS
from garner_ray.stages.roads import ROADS
from garner_ray.stages.train import TRAIN
from garner_ray.store.manifest import Receipt, fingerprint

log = logging.getLogger(__name__)

_ROADS_SCORED_PER_SECOND = 16_000


def _retrieval_truth(run: Run, queries: Images | None) -> Receipt:
    if IMAGES not in GRAPHS.needs(run):
        return skipped("the city has no photos")
    if run.settings.of(EVALUATE).queries is None:
        return skipped("there are no --queries, photos that training never saw")
    images = run.result(IMAGES)
    if queries is None:
        return skipped(f"the city's vectors are from {images.encoder}, so --queries must have an embedding column too")
    if queries.encoder_id != images.encoder_id:
        if UNKNOWN_ENCODER not in (queries.encoder_id, images.encoder_id):
            return skipped(f"the queries' vectors are from {queries.encoder}, and the city's from {images.encoder}")
        log.warning(
            "A table of vectors does not name its encoder. Retrieval is right only if both sides have the same."
        )
    queries, images = (side.model_copy(update={"encoding": None}) for side in (queries, images))
    shared = {"images": images, "matches": run.result(GRAPHS).matches, "roads": run.result(ROADS).roads}
    radius_m = run.settings.of(GRAPHS).radius_m
    return run.executor.one("preparing retrieval", ground_truth.retrieval_truth, queries, radius_m=radius_m, **shared)


def ground_truths(run: Run, queries: Images | None) -> dict[str, Receipt]:
    """Return the stored labels of each task, or the reason why it is skipped."""
    chosen = run.settings.of(EVALUATE)
    sources = EVALUATE.sources(run)

    def labelled(label: str, truth: Task, name: str, **more: Any) -> Receipt:
        given: dict[str, Any] = {
            "source_id": run.source_ids[name],
            "encoding": chosen.encoding,
            "roads": run.result(ROADS).roads,
            "unknown": chosen.unknown,
            "whole_labels": chosen.whole_labels,
        }
        return run.executor.one(label, truth, sources[name], **given, **more)

    name = "function" if chosen.function else "map"
    function = labelled("labelling road function", ground_truth.function_truth, name, is_map=not chosen.function)
    speed = skipped("there are no --speeds")
    if chosen.speeds:
        speed = labelled("reading speeds", ground_truth.speed_truth, "speeds")
    truths = {"function": function, "speed": speed, "retrieval": _retrieval_truth(run, queries)}
    for one in chosen.labels:
        truths[one.name] = labelled(f"reading {one.name}", ground_truth.label_truth, f"labels {one.name}", given=one)
    for task, truth in truths.items():
        if "column" in truth.facts and (task != "function" or chosen.function):
            _refuse_label_among_inputs(run, task, truth.facts["column"])
    return truths


def _refuse_label_among_inputs(run: Run, task: str, column: str) -> None:
    """Raise an error if a column of the user's own inputs has the name of a task's labels."""
    parts = run.result(INPUTS).columns if run.has(INPUTS) else []
    own = (name.partition("=")[0] for part in parts if part.kind not in BUILT_IN_KINDS for name in part.names)
    for name in own:
        if plain_name(name.partition(".")[2]) == column:
            raise GarnerError(
                f"The labels of {task} seem to be the input {name}, so their scores would mean nothing. Train with "
                f"--without {name}. If they are different things, rename one of the columns."
            )


def _methods_from_elsewhere(run: Run) -> list[Method]:
    """Return a method for each file of `--vectors`. Its name says so if the file lacks some roads."""
    settings = run.settings.of(EVALUATE)
    roads = run.result(ROADS)
    methods = []
    for one in settings.vectors:
        shared: dict[str, Any] = {"source_id": run.source_ids[f"vectors {one.name}"], "encoding": settings.encoding}
        stored = run.executor.one(f"reading {one.name}", store_vectors, one.file, roads=roads.roads, **shared)
        log.info(f"{one.name}: {stored.facts['note']}")
        lacking = stored.counts["roads_without"]
        name = f"{one.name} (lacks {lacking:,} roads)" if lacking else one.name
        methods.append(Method(name, "vectors", embeddings=stored.tables["embeddings"]))
    return methods


def _default_methods(run: Run) -> list[Method]:
    baselines = ["attributes"]
    if run.result(GRAPHS).pooled:
        baselines.append("pooled photos")
    baselines.append("smoothed inputs")
    if TRAIN.recipe(run).reads_columns:
        baselines += [ALL_INPUTS, ALL_INPUTS_IN_TREES]
    trained = run.result(TRAIN)
    own = Method(OWN_METHOD, embeddings=trained.embeddings, is_untrained=trained.is_untrained)
    return [own, *(Method(name, baseline=name) for name in baselines)]


def _values_by_metric(seeds: list[dict[str, Any]]) -> Iterator[tuple[str, str, str, Array]]:
    """Yield each task, split and metric of one method, with a value for each seed or, given one seed, each repeat."""
    for task, splits in seeds[0].items():
        for split, repeats in splits.items():
            for metric in repeats[0]:
                values = np.array([[scores[metric] for scores in seed[task][split]] for seed in seeds], dtype=float)
                yield task, split, metric, np.nanmean(values, axis=1) if len(seeds) > 1 else values[0]


def _aggregate_scores(scored: list[tuple[Method, Receipt]]) -> list[dict[str, Any]]:
    """Return each metric's mean and standard deviation, over seeds if there are several and otherwise over splits."""
    by_method: dict[tuple[str, str, int | None], list[dict[str, Any]]] = {}
    for method, receipt in scored:
        by_method.setdefault((method.study, method.name, method.swept), []).append(receipt.facts)
    untrained = Counter((method.study, method.name) for method, _ in scored if method.is_untrained)
    results = []
    for (study, name, swept), seeds in by_method.items():
        for task, split, metric, values in _values_by_metric(seeds):
            where = {"study": study, "method": name, "swept": swept, "task": task, "split": split, "metric": metric}
            found = {"mean": float(np.nanmean(values)), "sd": float(np.nanstd(values)), "seeds": len(seeds)}
            results.append(where | found | {"untrained_seeds": untrained[study, name]})
    return results


def score_methods(run: Run, truths: dict[str, Receipt], more: list[Method]) -> Receipt:
    """Score the embeddings, the default baselines and `more` methods, one task of the executor for each."""
    settings = run.settings.of(EVALUATE)
    roads = run.result(ROADS)
    usable = {name: truth for name, truth in truths.items() if "skipped" not in truth.facts}
    chosen = _default_methods(run) + _methods_from_elsewhere(run) + more if usable else []
    # Drop the names from the tasks' keys, so that a method that is in two studies is scored once.
    unnamed = [replace(method, name="", study="", swept=None) for method in chosen]
    distinct = {fingerprint(method): method for method in unnamed}
    repeats = {"spatial": settings.spatial_splits, "random": settings.random_splits}
    receipts = run.executor.map(
        "scoring methods",
        score_method,
        distinct.values(),
        seconds=60 if settings.studies else len(roads) / _ROADS_SCORED_PER_SECOND,
        roads=roads,
        graphs=run.result(GRAPHS),
        inputs=run.result(INPUTS) if TRAIN.recipe(run).reads_columns else None,
        truths=usable,
        repeats={split: count for split, count in repeats.items() if count},
    )
    by_key = dict(zip(distinct, receipts, strict=True))
    scored = [(method, by_key[fingerprint(key)]) for method, key in zip(chosen, unnamed, strict=True)]
    methods = {(method.study, method.name) for method in chosen}
    facts = {"tasks": {name: truth.facts for name, truth in truths.items()}, "results": _aggregate_scores(scored)}
    return Receipt(counts={"tasks": len(usable), "methods": len(methods)}, facts=facts)
