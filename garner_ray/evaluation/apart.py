"""Trains a model within one task, so that many train side by side. The city's own result stays as it is."""

from collections.abc import Collection
from pathlib import PurePosixPath

from garner_ray.execution.capacity import Capacity, Machines, Workers
from garner_ray.execution.in_process import InProcessExecutor
from garner_ray.stages.declaration import Run, Setup
from garner_ray.stages.train import TRAIN
from garner_ray.store.city import StageStore
from garner_ray.store.manifest import Receipt, StoredFile

# Most models train for under a minute, and a GPU node takes several to start.
_MODELS_PER_GPU = 8
SECONDS_FOR_A_MODEL = 60


def workers_for(models: int, capacity: Capacity) -> Workers:
    """Return the workers on which so many models train. Those of one machine cost nothing to start, so all are used."""
    useful_gpus = (
        models if capacity.is_one_machine else max(models / _MODELS_PER_GPU, min(models, capacity.running_gpus))
    )
    return capacity.gpus_or_cpus(useful_gpus)


def _copied(file: StoredFile, stage: StageStore) -> StoredFile:
    path = PurePosixPath(file.path)
    data = stage.city.read_bytes(file)
    return stage.write_bytes(path.stem.rpartition("-")[0], data, extension=path.suffix[1:], rows=file.rows)


def train_apart(
    stage: StageStore, setup: Setup, *, key: str, version: int, use_gpu: bool, keep: Collection[str]
) -> Receipt:
    """Run `train` in a working folder, and return its receipt. The tables to `keep` are moved to `stage`'s folder.

    Every attempt with the same `key` has the same folder, and so resumes from its checkpoint.
    """
    import torch

    folder = stage.city.stage(f"{stage.scratch.name}/{key}")
    capacity = Capacity([Machines(torch.get_num_threads(), use_gpu)], use_gpu, is_one_machine=True)
    made = TRAIN.run(Run(**vars(setup), executor=InProcessExecutor(folder, version, capacity)))
    tables = {name: [_copied(file, stage) for file in shards] for name, shards in made.tables.items() if name in keep}
    folder.remove_own_files("")
    return made.model_copy(update={"tables": tables})
