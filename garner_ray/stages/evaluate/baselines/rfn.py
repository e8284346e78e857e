"""Relational Fusion Network (Jepsen et al., SIGSPATIAL 2019): attention over features of pairs of linked roads."""

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from garner_ray.arrays import Array
from garner_ray.graphs.matrices import with_self_loops
from garner_ray.stages.evaluate.baselines.network import DIM, Network, attend, minimise

HIDDEN = 32
EPOCHS = 60
_LINKS_PER_STEP = 4096


class _Fusion(nn.Module):
    """One RFN layer: its paper's interactional fusion, followed by its attentional aggregator."""

    def __init__(self, road_dim: int, between_dim: int, output_dim: int) -> None:
        super().__init__()
        width = 2 * road_dim + between_dim
        self.interaction = nn.Linear(width, width, bias=False)
        self.score = nn.Linear(width, 1, bias=False)
        self.output = nn.Linear(width, output_dim)

    def forward(self, roads: Tensor, between: Tensor, targets: Tensor, sources: Tensor) -> Tensor:
        relations = torch.cat([roads.index_select(0, targets), roads.index_select(0, sources), between], dim=1)
        fused = functional.elu(self.output(self.interaction(relations) * relations))
        return attend(functional.leaky_relu(self.score(relations)), fused[:, None], targets, len(roads))


def rfn(network: Network, rng: np.random.Generator) -> Array:
    """Train two RFN layers to tell linked roads from random pairs, and return each road's vector."""
    relations = with_self_loops(network.neighbours).tocoo()
    links = network.links.tocoo()
    targets = torch.tensor(relations.row).long()
    sources = torch.tensor(relations.col).long()
    # The features of a pair of roads: the turn angle, which road leads into which, and their junction's degree.
    turn = network.bearings[relations.row] - network.bearings[relations.col]
    ends = [(relations.row, relations.col), (relations.col, relations.row)]
    follows = [network.links[target, source] for target, source in ends]
    junction = np.log1p(np.diff(network.links.indptr))[np.where(follows[0] > 0, relations.row, relations.col)]
    between = torch.tensor(np.column_stack([np.sin(turn), np.cos(turn), *follows, junction]), dtype=torch.float32)
    features = torch.tensor(network.attributes)
    first = _Fusion(features.shape[1], between.shape[1], HIDDEN)
    second = _Fusion(HIDDEN, between.shape[1], 2 * HIDDEN)
    head = nn.Sequential(nn.Linear(2 * HIDDEN, DIM), nn.ELU())

    def encode() -> Tensor:
        hidden = functional.normalize(first(features, between, targets, sources))
        encoded: Tensor = head(second(hidden, between, targets, sources))
        return encoded

    def loss() -> Tensor:
        chosen = rng.integers(links.nnz, size=_LINKS_PER_STEP)
        encoded = encode()
        road, linked, other = (
            (encoded - encoded.mean(dim=0)).index_select(0, torch.tensor(rows).long())
            for rows in (links.row[chosen], links.col[chosen], rng.integers(len(network), size=_LINKS_PER_STEP))
        )
        positive = (road * linked).sum(dim=1)
        negative = (road * other).sum(dim=1)
        return (functional.softplus(-positive) + functional.softplus(negative)).mean()

    minimise([*first.parameters(), *second.parameters(), *head.parameters()], loss, steps=EPOCHS, rate=0.01)
    return encode().detach().numpy()
