"""Baselines: other methods that give each road a vector, for `garner evaluate` to compare Garner with."""

from collections.abc import Callable

import numpy as np
import torch

from garner_ray.arrays import Array
from garner_ray.graphs.diffusion import UndirectedTopology, smooth
from garner_ray.stages.evaluate.baselines.contrastive import cca_ssg, ggd
from garner_ray.stages.evaluate.baselines.network import Network
from garner_ray.stages.evaluate.baselines.rfn import rfn
from garner_ray.stages.evaluate.baselines.sarn import sarn
from garner_ray.stages.evaluate.baselines.walks import deepwalk, srn2vec


def smoothed_inputs(network: Network, rng: np.random.Generator) -> Array:
    """Return the attributes X averaged over 0, 1, 4, 12 and 32 hops, beside the photo vectors C over 0 and 12."""
    graph = UndirectedTopology(network.topology, network.topology.T.tocsr())[np.arange(len(network))]
    parts = [smooth(graph, network.attributes, (0, 1, 4, 12, 32))]
    if network.photos.size:
        parts.append(smooth(graph, network.photos, (0, 12)))
    return np.hstack(parts)


_BASELINES: dict[str, Callable[[Network, np.random.Generator], Array]] = {
    "attributes": lambda network, rng: network.attributes,
    "pooled photos": lambda network, rng: network.photos,
    "smoothed inputs": smoothed_inputs,
    "DeepWalk": deepwalk,
    "CCA-SSG": cca_ssg,
    "GGD": ggd,
    "RFN": rfn,
    "SRN2Vec": srn2vec,
    "SARN": sarn,
}


def compute_baseline(name: str, network: Network, seed: int) -> Array:
    """Return the `[roads, d]` vectors of the named baseline, which is trained first if it learns."""
    torch.manual_seed(seed)
    return _BASELINES[name](network, np.random.default_rng(seed))
