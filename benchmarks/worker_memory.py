"""A training worker's peak memory as the city grows. Every road has photos, and its stored views are random."""

import argparse
import multiprocessing
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import torch

from garner_ray.columns.named import Columns
from garner_ray.graphs.sharded import Features
from garner_ray.printing import markdown_table
from garner_ray.recipes.garner import GARNER
from garner_ray.recipes.garner.features import ENCODED_COMPONENTS
from garner_ray.recipes.garner.sampling import CHUNK_ROADS
from garner_ray.recipes.inputs import CityInputs
from garner_ray.recipes.parts import VIEWS
from garner_ray.stages.train import TrainSettings
from garner_ray.stages.train.checkpoints import Checkpoints
from garner_ray.stages.train.fit import Job, fit
from garner_ray.store.city import CityStore, StageStore
from garner_ray.store.manifest import Receipt, fingerprint


def _stored_job(stage: StageStore, roads: int) -> Job:
    rng = np.random.default_rng(0)
    chunks = []
    for _ in range(roads // CHUNK_ROADS):
        rows = rng.standard_normal((len(VIEWS) + 1, CHUNK_ROADS, ENCODED_COMPONENTS), np.float32).astype(np.float16)
        arrays = dict(zip((*VIEWS, "photos"), rows, strict=True))
        chunks.append(stage.write_arrays("chunk", **arrays, weights=np.ones(CHUNK_ROADS, np.float32)))
    # A worker reads only the numbers of rows of the city's other tables, so the chunks stand in for them.
    photos = Columns(kind="photos", form="vector", names=[], shards=chunks)
    graphs = dict.fromkeys(VIEWS, chunks)
    inputs = CityInputs(
        roads=chunks,
        features=Features(chunks, None, None),
        graphs=graphs,
        reversed_topology=chunks,
        vocabulary=[],
        image_dim=0,
        encoder=None,
        encoder_id=None,
        columns=[photos],
    )
    prepared = Receipt(tables={"chunks": chunks}, facts=dict.fromkeys(("map_dim", "photo_dim"), ENCODED_COMPONENTS))
    return Job(GARNER, inputs, prepared, TrainSettings())


def _train(stage: StageStore, job: Job) -> list[str]:
    torch.set_num_threads(1)
    made = fit(job, Checkpoints(stage, fingerprint(), job.steps), 0, torch.device("cpu"), lambda *_: None)
    assert made is not None
    # Linux's own figure, since that of `getrusage` starts at the parent's.
    peak_mib = int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]) / 1024
    return [f"{made.counts['steps']:,}", f"{made.facts['loop_seconds']:,.0f} s", f"{peak_mib:,.0f} MiB"]


def main() -> None:
    """Train in a new process for each size of city, and print its time and peak memory."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--roads", type=int, nargs="+", default=[120_000, 1_200_000])
    rows = [["Roads", "Steps", "Training", "Peak memory"]]
    for roads in parser.parse_args().roads:
        with (
            tempfile.TemporaryDirectory() as store,
            ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool,
        ):
            stage = CityStore(store, "city").stage("train")
            rows.append([f"{roads:,}", *pool.submit(_train, stage, _stored_job(stage, roads)).result()])
    print(markdown_table(rows))


if __name__ == "__main__":
    main()
