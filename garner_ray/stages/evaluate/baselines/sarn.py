"""SARN (Chang et al., EDBT 2023): momentum contrast on a graph with spatial edges, against negatives from a grid."""

import copy

import numpy as np
import shapely
import torch
from scipy.spatial import KDTree
from torch import Tensor, nn
from torch.nn import functional

from garner_ray.arrays import Array
from garner_ray.stages.evaluate.baselines.network import DIM, Network, attend, minimise

NEAR_M = 200
PARALLEL_RADIANS = np.pi / 8
CELL_M = 1200
EDGE_DROP = 0.4
TEMPERATURE = 0.05
LOCAL_SHARE = 0.4
MOMENTUM = 0.95
STEPS = 60
_HEADS = 4
_HIDDEN = 64
_BATCH = 2048
# The importance of a road class. A link's weight is the mean importance of its two roads.
_IMPORTANCE = {"motorway": 6, "trunk": 5, "primary": 4, "secondary": 3, "tertiary": 2}


class _GraphAttention(nn.Module):
    def __init__(self, input_dim: int) -> None:
        super().__init__()
        self.project = nn.Linear(input_dim, _HIDDEN)
        self.score = nn.Linear(_HIDDEN, 2 * _HEADS, bias=False)

    def forward(self, rows: Tensor, edges: Tensor) -> Tensor:
        projected = self.project(rows)
        as_target, as_source = self.score(projected).chunk(2, dim=1)
        scores = functional.leaky_relu(as_target.index_select(0, edges[0]) + as_source.index_select(0, edges[1]), 0.2)
        messages = projected.index_select(0, edges[1]).unflatten(1, (_HEADS, -1))
        return functional.elu(attend(scores, messages, edges[0], len(rows)))


class _Encoder(nn.Module):
    def __init__(self, input_dim: int) -> None:
        super().__init__()
        self.first = _GraphAttention(input_dim)
        self.second = _GraphAttention(_HIDDEN)
        self.widen = nn.Linear(_HIDDEN, DIM)
        self.head = nn.Linear(DIM, 32)

    def forward(self, features: Tensor, edges: Tensor, rows: Tensor) -> Tensor:
        return functional.elu(self.widen(self.second(self.first(features, edges), edges)[rows]))


def _edges(network: Network, middles: Array) -> tuple[Array, Array]:
    """Return the edges (links, and pairs of nearby parallel roads), and each edge's probability of being dropped."""
    links = network.links.tocoo()
    importance = np.array([_IMPORTANCE.get(kind.removesuffix("_link"), 1) for kind in network.highway])
    one, other = KDTree(middles).query_pairs(NEAR_M, output_type="ndarray").T
    angle = np.abs((network.bearings[one] - network.bearings[other] + np.pi) % (2 * np.pi) - np.pi)
    one, other, angle = (values[angle < PARALLEL_RADIANS] for values in (one, other, angle))
    distance = np.linalg.norm(middles[one] - middles[other], axis=1)
    similarity = (np.cos(np.pi * distance / (2 * NEAR_M)) + np.cos(np.pi * angle / (2 * PARALLEL_RADIANS))) / 2
    weights = [(importance[links.row] + importance[links.col]) / 12, np.tile(similarity, 2)]
    drop = [EDGE_DROP * (1.01 - kind) / (1.01 - kind).mean() for kind in weights if len(kind)]
    return np.hstack([[links.row, links.col], [one, other], [other, one]]), np.concatenate(drop).clip(0, 0.9)


def sarn(network: Network, rng: np.random.Generator) -> Array:
    """Train SARN's graph attention encoder on graphs with edges dropped, and return each road's vector."""
    middles = shapely.get_coordinates(shapely.line_interpolate_point(network.lines, 0.5, normalized=True))
    edges, drop = _edges(network, middles)
    cells = torch.tensor(np.unique(middles // CELL_M, axis=0, return_inverse=True)[1])
    position = (middles - middles.mean(0)) / middles.std()
    place = np.column_stack([np.sin(network.bearings), np.cos(network.bearings), position])
    features = torch.tensor(np.hstack([network.attributes, place]), dtype=torch.float32)
    loops = np.tile(np.arange(len(network)), (2, 1))
    encoder = _Encoder(features.shape[1])
    momentum_encoder = copy.deepcopy(encoder).requires_grad_(False)

    def project(model: _Encoder, rows: Tensor) -> Tensor:
        kept = torch.tensor(np.hstack([edges[:, rng.random(len(drop)) >= drop], loops])).long()
        return functional.normalize(model.head(model(features, kept, rows)))

    def loss() -> Tensor:
        for slow, fast in zip(momentum_encoder.parameters(), encoder.parameters(), strict=True):
            slow.lerp_(fast.detach(), 1 - MOMENTUM)
        rows = torch.randperm(len(network))[:_BATCH]
        queries = project(encoder, rows)
        keys = project(momentum_encoder, rows)
        _, cell = cells[rows].unique(return_inverse=True)
        local = (queries @ keys.T / TEMPERATURE).masked_fill(cell[:, None] != cell, -torch.inf)
        members = functional.one_hot(cell).float()
        whole_cells = queries @ (keys.T @ members / members.sum(dim=0)) / TEMPERATURE
        local_loss = functional.cross_entropy(local, torch.arange(len(rows)))
        return LOCAL_SHARE * local_loss + (1 - LOCAL_SHARE) * functional.cross_entropy(whole_cells, cell)

    minimise(encoder.parameters(), loss, steps=STEPS, rate=0.005)
    all_edges = torch.tensor(np.hstack([edges, loops])).long()
    vectors: Array = encoder(features, all_edges, torch.arange(len(network))).detach().numpy()
    return vectors
