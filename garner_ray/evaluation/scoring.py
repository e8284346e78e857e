"""One method's part in an evaluation: make its vectors, and score them on every task. It needs no cluster."""

import uuid
from dataclasses import dataclass

import numpy as np
import torch

from garner_ray.arrays import Array, vector_matrix
from garner_ray.baselines import compute_baseline
from garner_ray.baselines.network import read_network
from garner_ray.devices import require_usable_gpu
from garner_ray.evaluation.ground_truth import load_task
from garner_ray.evaluation.tasks import Split
from garner_ray.runtime.tasks import Tasks
from garner_ray.store import files
from garner_ray.store.city import CityStore, StageStore
from garner_ray.store.manifest import Receipt, StoredFile
from garner_ray.training.checkpoints import Checkpoints
from garner_ray.training.fit import Job, fit
from garner_ray.training.inputs import CityInputs
from garner_ray.training.recipe import recipe_named
from garner_ray.training.settings import TrainSettings


@dataclass(frozen=True)
class Candidate:
    """What determines a method's vectors, without its name, so that two studies share one run."""

    stored: list[StoredFile] | None
    baseline: str | None
    train: TrainSettings | None
    graphs: Receipt
    seed: int


def _read_vectors(city: CityStore, shards: list[StoredFile]) -> Array:
    return np.concatenate([vector_matrix(city.read_table(file)["embedding"]) for file in shards])


def _train_here(stage: StageStore, inputs: CityInputs, settings: TrainSettings, device: torch.device) -> Array:
    scratch = stage.city.stage(f"{stage.name}/scratch-{uuid.uuid4().hex}")
    tasks, recipe = Tasks(scratch, inline=True), recipe_named(settings.recipe)
    try:
        job = Job(inputs, recipe.prepare(tasks, inputs, recipe.basis(tasks, inputs, {})), settings)
        # Checkpoints outlive the scratch folder, so that a killed study goes on in mid-training.
        checkpoints = Checkpoints(stage, job.run_id())
        fitted = fit(job, checkpoints, device=device, into=scratch)
        assert fitted is not None
        vectors = _read_vectors(stage.city, recipe.embed(tasks, inputs, job.prepared, fitted).tables["embeddings"])
        checkpoints.clear()
        return vectors
    finally:
        files.remove_folder(stage.city.uri(scratch.name))


def score_candidate(
    stage: StageStore,
    candidate: Candidate,
    *,
    roads: Receipt,
    truths: dict[str, Receipt],
    repeats: dict[Split, int],
    use_gpu: bool,
) -> Receipt:
    """Its facts hold, for each task and split, the scores of every repeat."""
    city, device = stage.city, torch.device("cuda" if use_gpu else "cpu")
    if use_gpu:
        require_usable_gpu(device)
    if candidate.stored:
        vectors = _read_vectors(city, candidate.stored)
    elif candidate.train:
        inputs = CityInputs.of(roads, candidate.graphs, candidate.train.ablation)
        vectors = _train_here(stage, inputs, candidate.train, device)
    else:
        assert candidate.baseline is not None
        vectors = compute_baseline(candidate.baseline, read_network(city, roads, candidate.graphs), candidate.seed)
    scores = {}
    for name, truth in truths.items():
        task = load_task(city, truth)
        scores[name] = {
            split: [task.score(vectors, split, n) for n in range(count)] for split, count in repeats.items()
        }
    return Receipt(facts=scores)
