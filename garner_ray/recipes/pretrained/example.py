"""The pretrained recipe's network on synthetic inputs."""

import numpy as np
import torch

from garner_ray.recipes.pretrained.network import GROUPS, ChunkSampler, NetworkShape, RoadNetwork

_ROADS = 1024
_CAUSES = 8


def example(device: torch.device, *, full_size: bool) -> tuple[RoadNetwork, ChunkSampler]:
    """Return an untrained network and a sampler of synthetic roads. `full_size` gives a real city's sizes."""
    road_dim = 80 if full_size else 16
    area_dim = 155 if full_size else 16
    sample_size = 256 if full_size else 128
    groups = [number % len(GROUPS) for number in range(road_dim + area_dim)]
    shape = NetworkShape(groups[:road_dim], groups[road_dim:], groups, [1 / len(groups)] * len(groups))
    rng = np.random.default_rng(0)
    targets = rng.standard_normal((_ROADS, _CAUSES)) @ rng.standard_normal((_CAUSES, len(groups))) / 3
    targets = targets.astype(np.float16)
    chunks = [{"inputs": targets[:, shape.input_columns], "targets": targets, "is_held_out": np.zeros(_ROADS, bool)}]
    sampler = ChunkSampler(
        shape,
        chunks.__getitem__,
        chunk_roads=np.array([_ROADS]),
        present=np.ones(len(GROUPS), bool),
        sample_size=sample_size,
        seed=0,
        device=device,
    )
    torch.manual_seed(0)
    return RoadNetwork(shape), sampler
