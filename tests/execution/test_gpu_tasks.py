"""Tasks that take a GPU, on a real Ray whose two GPUs exist only in its scheduler."""

import os
import subprocess
import sys
import time
from functools import cache, partial
from pathlib import Path

import psutil
import pytest
import ray

from garner_ray.execution.capacity import ANY_CPUS, Workers
from garner_ray.execution.ray.connection import connect
from garner_ray.execution.ray.tasks import run_tasks


@cache
def first_gpu():
    """CUDA reads the variable once in a process's life."""
    return os.environ.get("CUDA_VISIBLE_DEVICES")


def note_worker(item):
    return {"pid": os.getpid(), "used": first_gpu(), "granted": ",".join(map(str, ray.get_gpu_ids()))}


def check_workers():
    ray.init = partial(ray.init, num_cpus=2, num_gpus=2)
    with connect():

        def run(items, workers):
            return [facts for _, facts, _ in run_tasks("noting", note_worker, items, workers)]

        on_gpus = run([0, 1, 2, 3], Workers(2, 0.5, 1, gpus=1))
        assert len({task["pid"] for task in on_gpus}) == 4, on_gpus
        assert all(task["used"] == task["granted"] != "" for task in on_gpus), on_gpus
        # Only its end gives back a worker's memory on the GPU.
        deadline = time.monotonic() + 30
        while any(psutil.pid_exists(task["pid"]) for task in on_gpus):
            assert time.monotonic() < deadline
            time.sleep(0.1)
        assert len({task["pid"] for task in run(list(range(10, 50)), ANY_CPUS)}) < 20


@pytest.mark.ray
def test_a_worker_that_was_given_a_gpu_ends_with_its_task_and_others_are_used_again():
    # In a process of its own, since the other tests share a Ray that has no GPUs.
    code = "from tests.execution.test_gpu_tasks import check_workers; check_workers()"
    root = Path(__file__).parents[2]
    subprocess.run([sys.executable, "-c", code], check=True, cwd=root, env=os.environ | {"PYTHONPATH": str(root)})
