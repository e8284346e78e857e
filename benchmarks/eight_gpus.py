"""A simulation: how busy eight make-believe GPUs stay, under Ray's real autoscaler and from no workers."""

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq

from benchmarks import simulated
from benchmarks.synthetic import photo_table
from benchmarks.timing import Result
from cluster.local import LocalCluster, NodeGroup
from garner_ray.arrays import Array

GPUS = 8
BUSY_S = 180
# For each GPU: its photos a second with ViT-L/14, and the CPUs of a machine that helps the GPUs' own 16 to decode.
# The V100's speed is a third of its peak arithmetic, and the RTX 4090's is from timm's tables.
SETUPS = {"V100": (260, 8), "RTX 4090": (785, 32)}

# One small machine stands for three, so it is spared Ray's metrics. Its workers start at the usual priority.
_LIGHT_RAY = {
    "RAY_enable_metrics_collection": "0",
    "RAY_task_events_report_interval_ms": "0",
    "RAY_worker_niceness": "0",
}


def _run_job(folder: Path, photos_per_s: int, decoding_cpus: int) -> None:
    (folder / "sources").mkdir()
    photos = photo_table(GPUS * BUSY_S * photos_per_s, lambda n: f"s3://photos/{n}.jpg")
    pq.write_table(photos, folder / "sources/photos.parquet")
    os.environ.update(
        _LIGHT_RAY | {simulated.FOLDER_VARIABLE: str(folder), simulated.SPEED_VARIABLE: str(photos_per_s)}
    )
    hook = json.dumps({"worker_process_setup_hook": "benchmarks.simulated.install"})
    job = ["python", "-m", "benchmarks.simulated", "embed-svi", "--store", "s3://store", "--city", "simulated"]
    submit = [str(Path(sys.executable).with_name("ray")), "job", "submit", "--runtime-env-json", hook, "--"]
    with LocalCluster(groups=[NodeGroup(1, cpus=16, gpus=GPUS), NodeGroup(1, cpus=decoding_cpus)]) as cluster:
        subprocess.run(
            [*submit, *job, "--images", "s3://sources/photos.parquet"],
            env=os.environ | cluster.client_environment,
            stdout=sys.stderr,
            check=True,
        )


def _busy_share(starts: Array, ends: Array, since: float) -> float:
    return float((ends.clip(since) - starts.clip(since)).sum() / GPUS / (ends.max() - since))


def _simulate(gpu: str) -> Iterator[Result]:
    with tempfile.TemporaryDirectory() as folder:
        _run_job(Path(folder), *SETUPS[gpu])
        actors, starts, ends = np.loadtxt(f"{folder}/busy.txt", unpack=True)
    # Its processes take minutes to start on a small machine, where a cluster's nodes start them side by side.
    started = float(np.quantile(starts, 0.5))
    busy = _busy_share(starts, ends, started)
    count = len(set(actors))
    work = f"Eight simulated {gpu}s"
    yield Result(f"{work}, busy in the second half of the photos", f"{busy:.1%}", "", "", "90%", busy >= 0.9)
    overall = _busy_share(starts, ends, starts.min())
    yield Result(f"{work}, busy from the first batch on", f"{overall:.1%}", "", "", "", True)
    yield Result(f"{work}, encoder actors", str(count), "", "", str(GPUS), count == GPUS)


def measure() -> Iterator[Result]:
    """Simulate each kind of GPU, and give the share of the time that its encoders were busy."""
    for gpu in SETUPS:
        yield from _simulate(gpu)
