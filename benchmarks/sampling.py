"""The host's share of a step of the paper's recipe, and a simulation of how long it leaves a GPU waiting."""

import time
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import dataclass

import numpy as np
import torch
from scipy import sparse

from benchmarks.timing import Result, faster, seconds, within
from garner_ray.devices import keep_freed_memory
from garner_ray.graphs.matrices import normalise, with_self_loops
from garner_ray.recipes.loop import STEPS_BETWEEN_LOSS_READS, prefetched
from garner_ray.recipes.paper.base import Batch
from garner_ray.recipes.paper.sampling import SubgraphSampler
from garner_ray.recipes.parts import DIFFUSION, random_regular_graph
from garner_ray.recipes.products import Propagation, to_device

# A city of Singapore's size, with the edges that each of its roads has.
ROADS = 45_000
SAMPLE = 4000
DEGREES = {"topology": 3, "diffusion": 16, "similarity": 6}
SLEEPING_STEP_S = 0.005
STEPS = 100


@dataclass
class PlainSampler:
    """Draws the same batches as the paper recipe's sampler, by SciPy's own slicing."""

    features: torch.Tensor
    graphs: dict[str, sparse.csr_array]
    negative_graph: sparse.csr_array | None
    sample_size: int
    seed: int

    def __call__(self, step: int, rank: int) -> Batch:
        rng = np.random.default_rng([self.seed, step, rank])
        size = min(self.sample_size, len(self.features))
        sample = np.sort(rng.choice(len(self.features), size, replace=False))
        shuffle = rng.permutation(size)
        device = self.features.device
        graphs = {}
        for view, graph in self.graphs.items():
            cut = graph[sample][:, sample]
            graphs[view] = Propagation.of(cut if view == DIFFUSION else normalise(cut), device)
        random_graph = None
        if self.negative_graph is not None:
            random_graph = Propagation.of(normalise(self.negative_graph[sample][:, sample]), device)
        features = self.features.index_select(0, to_device(sample, device))
        return Batch(features, graphs, to_device(shuffle, device), random_graph)


def random_graphs(road_count: int) -> dict[str, sparse.csr_array]:
    """Return a random weighted graph for each view, with as many edges per road as a real city's."""
    rng = np.random.default_rng(0)
    graphs = {}
    for view, degree in DEGREES.items():
        edges = rng.integers(road_count, size=(2, degree * road_count), dtype=np.int32)
        weights = rng.random(edges.shape[1], dtype=np.float32)
        graphs[view] = with_self_loops(sparse.csr_array((weights, tuple(edges)), shape=(road_count, road_count)))
    return graphs


def _simulated_step_s(draw: Callable[[int], object], ahead: int) -> float:
    started = time.perf_counter()
    with closing(prefetched(draw, range(STEPS), ahead, torch.device("cpu"))) as batches:
        for _ in batches:
            time.sleep(SLEEPING_STEP_S)
    return (time.perf_counter() - started) / STEPS


def measure() -> Iterator[Result]:
    """Time drawing a sample against SciPy's slicing, alone and beside a simulated training step."""
    keep_freed_memory()
    # One column of features: a GPU gathers those itself.
    city = (torch.zeros(ROADS, 1), random_graphs(ROADS), with_self_loops(random_regular_graph(ROADS, 22, 0)))
    ours = SubgraphSampler(*city, SAMPLE, 0)
    plain = PlainSampler(*city, SAMPLE, 0)
    # In turns, so that a slow moment of the machine weighs on both.
    draws = [[seconds(lambda: ours(0, 0)), seconds(lambda: plain(0, 0))] for _ in range(101)]
    ours_s, plain_s = np.median(draws, axis=0)
    yield faster("Drawing the paper's sample, against SciPy's slicing", ours_s, plain_s, 1.25)

    ways = [
        (lambda step: ours(step, 0), STEPS_BETWEEN_LOSS_READS),
        (lambda step: plain(step, 0), 0),
        (lambda step: None, 0),
    ]
    ahead_s, in_turn_s, bare_s = np.median([[_simulated_step_s(*way) for way in ways] for _ in range(3)], axis=0)
    work = "Simulation: a step that sleeps 5 ms, with samples drawn ahead, against no sampling"
    yield within(work, ahead_s, bare_s, 1.1)
    yield faster("Simulation: samples drawn ahead, against SciPy's slicing between steps", ahead_s, in_turn_s, 1.8)
