"""The garner recipe's model on synthetic roads, whose views and photos have common causes."""

import numpy as np
import torch

from garner_ray.recipes.garner.model import CityGarner, Shape
from garner_ray.recipes.garner.sampling import CHUNK_ROADS, RoadSampler
from garner_ray.recipes.parts import VIEWS

_CAUSES = 8
_NEGATIVE_DEGREE = 23


def example(device: torch.device, *, full_size: bool) -> tuple[CityGarner, RoadSampler]:
    """Return an untrained model and a sampler of synthetic roads. `full_size` gives a real city's sizes."""
    width = 96 if full_size else 32
    sample_size = 256 if full_size else 128
    rng = np.random.default_rng(0)
    causes = rng.standard_normal((CHUNK_ROADS, _CAUSES))
    chunk = {name: causes @ rng.standard_normal((_CAUSES, width)) / 3 for name in (*VIEWS, "photos")}
    chunks = [chunk | {"weights": np.ones(CHUNK_ROADS)}]
    shape = Shape(width, width, dict.fromkeys(VIEWS, 1.0))
    sampler = RoadSampler(
        shape,
        chunks.__getitem__,
        chunk_roads=np.array([CHUNK_ROADS]),
        negative_graph=rng.integers(sample_size, size=(sample_size, _NEGATIVE_DEGREE)),
        has_photos=True,
        sample_size=sample_size,
        seed=0,
        device=device,
    )
    torch.manual_seed(0)
    return CityGarner(shape), sampler
