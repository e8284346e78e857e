"""Checks without a GPU that each recipe keeps its tensors on one device and never reads them back."""

import numpy as np
import pytest
import torch
from scipy import sparse
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from benchmarks.sampling import random_graphs
from garner_ray.recipes.masked.model import MaskedGarner, MaskedShape, RowSampler
from garner_ray.recipes.multiscale.model import MultiscaleGarner, MultiscaleShape, ShardRows, ShardStream, Tower
from garner_ray.recipes.paper.model import Garner, Shape
from garner_ray.recipes.paper.sampling import SubgraphSampler
from garner_ray.recipes.parts import OWN, VIEWS
from garner_ray.recipes.products import SparseRows

# Meta tensors have no values, so reading one back, which would make the host wait for a GPU, is an error.
META = torch.device("meta")


class OneDevice(TorchDispatchMode):
    """Enforces CUDA's rule that only scalars may come from another device, which some meta kernels do not check."""

    def __torch_dispatch__(self, function, types, arguments=(), options=None):
        tensors = [leaf for leaf in tree_leaves((arguments, options)) if isinstance(leaf, torch.Tensor)]
        assert len({tensor.device for tensor in tensors if tensor.dim()}) <= 1, function
        return function(*arguments, **options or {})


def paper(image_dim):
    graphs = random_graphs(50)
    sampler = SubgraphSampler(torch.empty(50, 4 + image_dim, device=META), graphs, graphs["topology"], 20, 0)
    return Garner(Shape(4, image_dim, 8, 8, 16)), sampler(0, 0)


def multiscale(image_dim):
    links = sparse.eye_array(20, format="csr")
    shard = ShardRows(dict.fromkeys((OWN, *VIEWS), np.ones((20, 4), np.float32)), np.arange(20), links)
    stream = ShardStream(lambda number: shard, np.array([20]), SparseRows.of(links, META), 20, 0, META)
    model = MultiscaleGarner(MultiscaleShape(4, image_dim))
    return model, {tower: stream.draw(0, 0, np.random.default_rng(0)) for tower in model.towers}


def masked(image_dim):
    shape, rows = MaskedShape(4, image_dim), np.ones((20, 16 + image_dim), np.float16)
    negatives = SparseRows.of(sparse.eye_array(20, format="csr"), META)
    return MaskedGarner(shape), RowSampler(shape, rows, rows, negatives, 20, 0, META)(0, 0)


@pytest.mark.parametrize("recipe", [paper, multiscale, masked])
@pytest.mark.parametrize("image_dim", [0, 4])
def test_a_batch_its_loss_and_its_gradients_stay_on_the_device(recipe, image_dim, monkeypatch):
    autocast = torch.autocast
    # The meta device has no autocast.
    monkeypatch.setattr(torch, "autocast", lambda _, **options: autocast("cpu", **options))
    with OneDevice():
        model, batch = recipe(image_dim)
        model.to(META)(batch).backward()
    assert {value.grad.device for value in model.parameters()} == {META}


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_under_mixed_precision_a_tower_is_centred_in_float32(dtype):
    with torch.autocast("cpu", dtype):
        assert Tower(4, 4, VIEWS, stay_near_input=False).encode("topology", torch.ones(2, 4)).dtype == torch.float32
