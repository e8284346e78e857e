"""Scores one method on every task of an evaluation."""

from dataclasses import replace
from itertools import chain

import numpy as np

from garner_ray.arrays import Array, vector_matrix
from garner_ray.execution.in_process import InProcessExecutor
from garner_ray.execution.tasks import task
from garner_ray.probes.scoring import LabelTask, Split
from garner_ray.probes.trees import fit_trees
from garner_ray.recipes.input_views import read_views, store_views
from garner_ray.recipes.inputs import CityInputs
from garner_ray.recipes.scaling import fit_scaling
from garner_ray.stages.evaluate import Method
from garner_ray.stages.evaluate.baselines import compute_baseline
from garner_ray.stages.evaluate.baselines.network import read_network
from garner_ray.stages.evaluate.ground_truth import load_task
from garner_ray.stages.graphs import Graphs
from garner_ray.stages.inputs import Inputs
from garner_ray.stages.roads import Roads
from garner_ray.stages.train import city_inputs
from garner_ray.store.city import StageStore
from garner_ray.store.manifest import Receipt, fingerprint

ALL_INPUTS = "all inputs, ridge"
ALL_INPUTS_IN_TREES = "all inputs, trees"
# Trees take a hundred times as long to fit as a ridge regression.
_MAX_TREE_SPLITS = 3


def _all_inputs(stage: StageStore, inputs: CityInputs, name: str) -> Array:
    """Return a matrix of every input of the city, scaled, with its means over other roads and the position."""
    city = stage.city
    executor = InProcessExecutor(city.stage(f"{stage.scratch.name}/{fingerprint(inputs, name)}"))
    scaling = executor.one("fitting scales", fit_scaling, inputs, others={}).file("basis")
    stored = store_views(executor, inputs, scaling)
    vectors = np.vstack([np.hstack(read_views(city, inputs, stored, shard)) for shard in inputs.shards])
    executor.stage.remove_own_files("")
    return vectors


@task("score_method")
def score_method(
    stage: StageStore,
    method: Method,
    *,
    roads: Roads,
    graphs: Graphs,
    inputs: Inputs | None,
    truths: dict[str, Receipt],
    repeats: dict[Split, int],
) -> Receipt:
    """Score one method. The receipt's facts hold the scores of every repeat, by task and then by split."""
    city = stage.city
    if method.baseline is None:
        shards = city.each_table(method.embeddings or [])
        vectors = np.concatenate([vector_matrix(shard["embedding"]) for shard in shards])
    elif method.baseline in (ALL_INPUTS, ALL_INPUTS_IN_TREES):
        vectors = _all_inputs(stage, city_inputs(roads, graphs, "none", inputs), method.baseline)
    else:
        vectors = compute_baseline(method.baseline, read_network(city, roads, graphs), method.seed)
    scores = {}
    for name, truth in truths.items():
        task = load_task(city, truth)
        if method.baseline == ALL_INPUTS_IN_TREES:
            if not isinstance(task, LabelTask):
                continue
            task = replace(task, fit=fit_trees)
            repeats = {split: min(count, _MAX_TREE_SPLITS) for split, count in repeats.items()}
        scores[name] = {split: [task.score(vectors, split, n) for n in range(repeats[split])] for split in repeats}
        if isinstance(task, LabelTask) and not task.classes and task.labels.min() <= 0:
            for one in chain.from_iterable(scores[name].values()):
                del one["mape"]  # An error relative to 0 has no meaning.
    return Receipt(facts=scores)
