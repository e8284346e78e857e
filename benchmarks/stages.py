"""The stages on real data, each beside its peer."""

import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from itertools import pairwise
from multiprocessing import get_context
from pathlib import Path

import numpy as np

from benchmarks.timing import Result, faster, seconds, within
from garner_ray.graphs.diffusion import diffuse
from garner_ray.graphs.sharded import ShardedGraph
from garner_ray.pipeline import config
from garner_ray.pipeline.running import Pipeline
from garner_ray.recipes.paper import PAPER
from garner_ray.stages.graphs import GRAPHS
from garner_ray.stages.roads import ROADS
from garner_ray.stages.train import TRAIN, city_inputs
from garner_ray.store.city import CityStore

STEPS = 400


def _diffusion_peak_gib(city: CityStore) -> float:
    graph = ShardedGraph(city, ROADS.required(city).topology_reversed)
    for start, stop in pairwise(graph.starts):
        diffuse(graph, np.arange(start, stop))
    return int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]) / 2**20


def _diffusion(porto: CityStore) -> Iterator[Result]:
    graph = ShardedGraph(porto, ROADS.required(porto).topology_reversed).whole()[60_000:65_000, 60_000:65_000]

    def dense() -> None:
        step = 0.8 * graph.T.toarray()
        spread = np.eye(5000, dtype=np.float32)
        for _ in range(20):
            spread = step @ spread
            spread[np.diag_indices(5000)] += 0.2

    ours = seconds(lambda: diffuse(graph, np.arange(5000)), 3)
    yield faster("Diffusion over 5,000 roads, against the dense form", ours, seconds(dense), 20)
    with ProcessPoolExecutor(1, get_context("spawn")) as fresh_process:
        peak = fresh_process.submit(_diffusion_peak_gib, porto).result()
    yield Result("Diffusion over Porto, peak memory", f"{peak:.2f} GiB", "", "", "under 1 GiB", peak < 1)


def _ray_train(city: CityStore, data: Path) -> Result:
    import torch

    from benchmarks.encoder import RESNET
    from garner_ray.recipes.loop import Trainer
    from garner_ray.stages.train.fit import Job
    from garner_ray.store.manifest import Receipt

    choices = {"train.recipe": "paper", "train.steps": STEPS, "train.workers": 1, "runtime.device": "cpu"}
    choices |= {"roads.source": str(data / "london/roads.gpkg"), "images.source": str(data / "london/photos.csv")}
    choices |= {"images.encoder": RESNET, "runtime.ray": "always"}
    with Pipeline() as pipeline:
        ours = pipeline.run(city, TRAIN, choices)[TRAIN].manifest.facts["loop_seconds"]
    inputs = city_inputs(ROADS.required(city), GRAPHS.required(city), "none")
    job = Job(PAPER, inputs, Receipt(), config.resolve(choices).of(TRAIN))
    cpu = torch.device("cpu")
    trainer = Trainer(job.new_model(), steps=STEPS, learning_rate=1e-3, patience=999, device=cpu)
    sampler = job.new_sampler(city, cpu)
    bare = seconds(lambda: list(trainer.run(sampler)))
    return within("The paper's step under Ray Train, against the bare loop", ours / STEPS, bare / STEPS, 1.25)


def _idle_commands(city: CityStore) -> Iterator[Result]:
    where = ["--store", city.store, "--city", city.name]
    for name, arguments in {
        "`--help`": ["--help"],
        "`status`": ["status", *where],
        "A run with nothing to do": ["run", *where],
    }.items():
        started = time.perf_counter()
        done = subprocess.run(
            [sys.executable, "-X", "importtime", "-m", "garner_ray", *arguments],
            capture_output=True,
            text=True,
            check=True,
        )
        heavy = {"ray", "torch"} & {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
        yield Result(name, f"{time.perf_counter() - started:.2f} s", "", "", "neither Ray nor torch", not heavy)


def measure(data: Path) -> Iterator[Result]:
    """Time diffusion on Porto, the overhead of Ray Train on London, and the commands that have no work to do."""
    with tempfile.TemporaryDirectory() as store:
        porto = CityStore(store, "porto")
        london = CityStore(store, "london")
        extract = data / "osm/porto.osm.pbf"
        with Pipeline() as pipeline:
            pipeline.run(porto, ROADS, {"roads.source": str(extract)})
        yield from _diffusion(porto)
        yield _ray_train(london, data)
        yield from _idle_commands(london)
