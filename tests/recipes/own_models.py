"""Recipes as a researcher would write them. Tests copy this file out of the checkout, under a name of their own."""

import torch
from torch import nn as torch_nn

from garner_ray import nn


class Weighted(nn.Garner):
    class Settings(nn.Settings):
        steps: int = 6
        alignment: float = 0.5

    def loss(self, encodings):
        gap = encodings["topology"].positives - encodings["diffusion"].positives
        return super().loss(encodings) + self.settings.alignment * gap.square().mean()


class TwoLayers(torch_nn.Module):
    def __init__(self, hidden_dim, dim):
        super().__init__()
        self.first = torch_nn.Linear(hidden_dim, dim)
        self.between = torch_nn.Sequential(torch_nn.BatchNorm1d(dim), torch_nn.ReLU(), torch_nn.Dropout(0.2))
        self.second = torch_nn.Linear(dim, dim)

    def forward(self, graph, hidden):
        return graph @ self.second(self.between(graph @ self.first(hidden)))


class Deeper(nn.Garner):
    def new_encoder(self, hidden_dim):
        return TwoLayers(hidden_dim, self.shape.embedding_dim)


class Autoencoder(nn.RoadModel):
    def __init__(self, shape, settings):
        super().__init__(shape, settings)
        width = shape.attribute_dim + shape.image_dim
        self.encoder = torch_nn.Linear(width, shape.embedding_dim)
        self.decoder = torch_nn.Linear(shape.embedding_dim, width)
        self.never_used = torch_nn.Parameter(torch.ones(1))

    def embed(self, features, graphs):
        return graphs["diffusion"] @ self.encoder(features)

    def forward(self, batch):
        return (self.decoder(self.embed(batch.features, batch.graphs)) - batch.features).square().mean()


class IgnoresDim(Autoencoder):
    def embed(self, features, graphs):
        vectors = super().embed(features, graphs)
        return vectors if self.training else vectors[:, :3]


class Unfinished(nn.RoadModel):
    def forward(self, batch):
        return batch.features.sum()
