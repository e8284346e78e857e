"""The pretrained recipe's network on synthetic inputs."""

import numpy as np
import torch

from garner_ray.recipes.pretrained.network import GROUPS, ChunkSampler, NetworkShape, RoadNetwork

_ROADS = 1024
_CAUSES = 8


def example(device: torch.device, *, full_size: bool) -> tuple[RoadNetwork, ChunkSampler]:
    road_dim, area_dim, sample_size = (80, 155, 256) if full_size else (16, 16, 128)
    groups = [number % len(GROUPS) for number in range(road_dim + area_dim)]
    shape = NetworkShape(groups[:road_dim], groups[road_dim:], groups, [1 / len(groups)] * len(groups))
    rng = np.random.default_rng(0)
    targets = rng.standard_normal((_ROADS, _CAUSES)) @ rng.standard_normal((_CAUSES, len(groups))) / 3
    targets = targets.astype(np.float16)
    chunks = [{"inputs": targets[:, shape.input_columns], "targets": targets, "is_held_out": np.zeros(_ROADS, bool)}]
    present = np.ones(len(GROUPS), bool)
    sampler = ChunkSampler(shape, chunks.__getitem__, np.array([_ROADS]), present, sample_size, 0, device)
    torch.manual_seed(0)
    return RoadNetwork(shape), sampler
