"""The paper's model on a synthetic city."""

from types import SimpleNamespace
from typing import Any

import numpy as np
import torch

from garner_ray.recipes.paper.base import Shape
from garner_ray.recipes.paper.model import Garner
from garner_ray.recipes.paper.sampling import SubgraphSampler

_DEGREES = {"topology": 4, "diffusion": 17, "similarity": 7}
_NEGATIVE_DEGREE = 23
FULL_SIZE_ROADS = 45_000
FULL_SIZE_SAMPLE = 4000


def _random_graph(roads: int, degree: int, rng: np.random.Generator) -> Any:
    """Return a random graph with self-loops, as an object with the fields of a SciPy CSR matrix that samplers read."""
    sources = rng.integers(roads, size=(roads, degree))
    sources[:, 0] = np.arange(roads)
    weights = np.full(sources.size, 1 / degree, np.float32)
    starts = np.arange(roads + 1) * degree
    return SimpleNamespace(data=weights, indices=sources.ravel(), indptr=starts, shape=(roads, roads))


def example(device: torch.device, *, full_size: bool) -> tuple[Garner, SubgraphSampler]:
    """Return an untrained model and a sampler of random roads. `full_size` gives the paper's sizes."""
    if full_size:
        shape = Shape(attribute_dim=48, image_dim=768)
        roads = FULL_SIZE_ROADS
        sample_size = FULL_SIZE_SAMPLE
    else:
        shape = Shape(attribute_dim=16, image_dim=32, attribute_hidden=32, image_hidden=32, embedding_dim=64)
        roads = 1000
        sample_size = 256
    rng = np.random.default_rng(0)
    features = torch.from_numpy(rng.standard_normal((roads, shape.attribute_dim + shape.image_dim), np.float32))
    graphs = {view: _random_graph(roads, degree, rng) for view, degree in _DEGREES.items()}
    negative_graph = _random_graph(roads, _NEGATIVE_DEGREE, rng)
    sampler = SubgraphSampler(features.to(device), graphs, negative_graph, sample_size, seed=0)
    torch.manual_seed(0)
    return Garner(shape), sampler
