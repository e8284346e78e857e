"""Baselines that learn an embedding table from the roads that occur together on random walks or shortest paths."""

import numpy as np
import shapely
import torch
from scipy.sparse.csgraph import dijkstra
from torch import Tensor, nn
from torch.nn import functional

from garner_ray.arrays import Array
from garner_ray.graphs.matrices import with_self_loops
from garner_ray.stages.evaluate.baselines.network import DIM, Network, minimise

WALKS_PER_ROAD = 5
WALK_LENGTH = 40
WINDOW = 10
NEGATIVES = 5
_WALKS_PER_STEP = 256
_SHARED_NEGATIVES = 64

NEAR_M = 500
PASSES = 3
_SOURCES_PER_STEP = 128
_PAIRS_PER_SOURCE = 16
_FAR_PER_NEAR = 2


def deepwalk(network: Network, rng: np.random.Generator) -> Array:
    """DeepWalk (Perozzi et al., KDD 2014): skip-gram on uniform random walks."""
    graph = with_self_loops(network.neighbours)
    roads, contexts = (nn.Embedding(len(network), DIM, sparse=True) for _ in range(2))
    nn.init.uniform_(roads.weight, -0.5 / DIM, 0.5 / DIM)
    nn.init.zeros_(contexts.weight)
    apart = (torch.arange(WALK_LENGTH)[:, None] - torch.arange(WALK_LENGTH)).abs()
    in_window = (apart > 0) & (apart <= WINDOW)

    def loss() -> Tensor:
        steps = [rng.integers(len(network), size=_WALKS_PER_STEP)]
        while len(steps) < WALK_LENGTH:
            steps.append(graph.indices[rng.integers(graph.indptr[steps[-1]], graph.indptr[steps[-1] + 1])])
        visited, walks = torch.tensor(np.column_stack(steps)).unique(return_inverse=True)
        centres = roads(visited)
        positives = functional.embedding(walks, centres) @ functional.embedding(walks, contexts(visited)).mT
        negatives = centres @ contexts(torch.randint(len(network), (_SHARED_NEGATIVES,))).T
        return functional.softplus(-positives[:, in_window]).mean() + NEGATIVES * functional.softplus(negatives).mean()

    steps = -(-WALKS_PER_ROAD * len(network) // _WALKS_PER_STEP)
    minimise([roads.weight, contexts.weight], loss, steps=steps, rate=0.01, is_sparse=True)
    return roads.weight.detach().numpy()


def srn2vec(network: Network, rng: np.random.Generator) -> Array:
    """SRN2Vec (Wang et al., TIST 2020): from two roads on a shortest path, predict nearness and a shared road type."""
    travel = network.links.T.multiply(shapely.length(network.lines) + 1e-3).tocsr()
    kinds = np.unique(network.highway, return_inverse=True)[1]
    roads = nn.Embedding(len(network), DIM, sparse=True)
    nn.init.normal_(roads.weight, std=DIM**-0.5)
    relations = nn.Embedding(2, DIM, sparse=True)
    nn.init.normal_(relations.weight, mean=1, std=0.5)

    def loss() -> Tensor:
        sources = rng.integers(len(network), size=_SOURCES_PER_STEP)
        is_near = np.isfinite(dijkstra(travel, indices=sources, limit=NEAR_M))
        on_paths = [rng.choice(np.flatnonzero(row), _PAIRS_PER_SOURCE) for row in is_near]
        far = rng.integers(len(network), size=(len(sources), _FAR_PER_NEAR * _PAIRS_PER_SOURCE))
        others = np.hstack([on_paths, far])
        truth = np.stack([np.take_along_axis(is_near, others, 1), kinds[sources, None] == kinds[others]], axis=2)
        asked = roads(torch.tensor(sources))[:, None] * relations(torch.arange(2))
        logits = roads(torch.tensor(others)) @ asked.mT
        return functional.binary_cross_entropy_with_logits(logits, torch.tensor(truth).float())

    steps = -(-PASSES * len(network) // _SOURCES_PER_STEP)
    minimise([roads.weight, relations.weight], loss, steps=steps, rate=0.01, is_sparse=True)
    return roads.weight.detach().numpy()
