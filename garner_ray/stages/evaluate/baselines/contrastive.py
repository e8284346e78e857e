"""Self-supervised baselines that train a graph neural network on augmented copies of the road graph."""

import numpy as np
import torch
from scipy import sparse
from torch import Tensor, nn
from torch.nn import functional

from garner_ray.arrays import Array
from garner_ray.recipes.products import linear
from garner_ray.stages.evaluate.baselines.network import DIM, Network, convolution, minimise

EDGE_DROP = 0.3
FEATURE_MASK = 0.2
DECORRELATION = 1e-3
CCA_EPOCHS = 50

FEATURE_DROP = 0.1
POWER = 5
GGD_EPOCHS = 100


def cca_ssg(network: Network, rng: np.random.Generator) -> Array:
    """CCA-SSG (Zhang et al., NeurIPS 2021): make two augmented views agree, and decorrelate their dimensions."""
    features = torch.tensor(network.attributes)
    first = nn.Linear(features.shape[1], DIM)
    second = nn.Linear(DIM, DIM)

    def encode(edges: sparse.csr_array, rows: Tensor) -> Tensor:
        propagate = convolution(edges)
        return linear(propagate(first(propagate(rows)).relu()), second.weight, second.bias)

    def view() -> Tensor:
        edges = network.neighbours.copy()
        edges.data *= rng.random(edges.nnz) >= EDGE_DROP
        edges.eliminate_zeros()
        encoded = encode(edges, features * (torch.rand(features.shape[1]) >= FEATURE_MASK))
        centred = encoded - encoded.mean(dim=0)
        return centred / (centred.square().sum(dim=0) + 1e-12).sqrt()

    def loss() -> Tensor:
        views = view(), view()
        correlated = [(rows.T @ rows - torch.eye(DIM)).square().sum() for rows in views]
        return (views[0] - views[1]).square().sum() + DECORRELATION * (correlated[0] + correlated[1])

    minimise([*first.parameters(), *second.parameters()], loss, steps=CCA_EPOCHS, rate=1e-3)
    return encode(network.neighbours, features).detach().numpy()


def ggd(network: Network, rng: np.random.Generator) -> Array:
    """GGD (Zheng et al., NeurIPS 2022): tell the graph's nodes from those of a copy with shuffled features."""
    features = torch.tensor(network.attributes)
    propagate = convolution(network.neighbours)
    encoder = nn.Sequential(nn.Linear(features.shape[1], DIM), nn.PReLU())
    projector = nn.Linear(DIM, DIM)
    is_real = (torch.arange(2 * len(network)) < len(network)).float()

    def loss() -> Tensor:
        rows = features * (torch.rand(features.shape[1]) >= FEATURE_DROP)
        encoded = encoder(torch.cat([propagate(rows), propagate(rows[torch.randperm(len(rows))])]))
        # A logit is the sum of the projector's outputs, so summing its weights first gives the same result.
        logits = encoded @ projector.weight.sum(dim=0) + projector.bias.sum()
        return functional.binary_cross_entropy_with_logits(logits, is_real)

    minimise([*encoder.parameters(), *projector.parameters()], loss, steps=GGD_EPOCHS, rate=1e-3)
    far = near = encoder(propagate(features)).detach()
    for _ in range(POWER):
        far = propagate(far)
    vectors: Array = (near + far).numpy()
    return vectors
