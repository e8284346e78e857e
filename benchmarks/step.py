"""One training step at the paper's sizes, on a GPU if there is one. It needs torch alone."""

import copy
import os
from collections.abc import Callable, Iterator
from importlib.util import find_spec
from typing import Any, cast

import torch
from torch import Tensor
from torch.nn import functional

from benchmarks.timing import Result, faster, seconds, within
from garner_ray.recipes.loop import Trainer
from garner_ray.recipes.paper.base import Batch, Shape
from garner_ray.recipes.paper.model import Garner, ViewEncoder
from garner_ray.recipes.parts import VIEWS
from garner_ray.recipes.products import Propagation

SAMPLE = 4000
SHAPE = Shape(attribute_dim=48, image_dim=768)
# Edges for each road that survive cutting a city of Singapore's size down to the sample.
_SURVIVING = {"topology": 0.27, "diffusion": 1.4, "similarity": 0.53, "negative": 1.95}


def _graph(name: str, device: torch.device) -> Tensor:
    """Return a random normalised graph with self-loops, with as many edges as the named one has in a sample."""
    edges = torch.cat(
        [torch.randint(SAMPLE, (2, int(_SURVIVING[name] * SAMPLE))), torch.arange(SAMPLE).expand(2, -1)], 1
    )
    edges = edges.unique(dim=1)
    weights = (edges[0].bincount()[edges[0]] * edges[1].bincount()[edges[1]]) ** -0.5
    return torch.sparse_coo_tensor(edges, weights, (SAMPLE, SAMPLE), check_invariants=True).coalesce().to(device)


def _propagation(matrix: Tensor) -> Propagation:
    matrix = matrix.coalesce()
    targets, sources = matrix.indices()
    offsets = torch.searchsorted(targets, torch.arange(len(matrix), device=matrix.device))
    return Propagation(offsets, sources, matrix.values())


def _batch(features: Tensor, graphs: dict[str, Tensor], shuffle: Tensor) -> Batch:
    """Return the model's batch of these graphs."""
    by_view = {view: _propagation(graphs[view]) for view in VIEWS}
    return Batch(features, by_view, shuffle, _propagation(graphs["negative"]))


def plain_loss(model: Garner, features: Tensor, graphs: dict[str, Tensor], shuffle: Tensor) -> Tensor:
    """Return the loss with every product in the order that the equations give, and none shared."""
    assert model.image_projection is not None
    attributes, images = features.split([SHAPE.attribute_dim, SHAPE.image_dim], dim=1)
    hidden = torch.cat([model.road_projection(attributes), model.image_projection(images)], dim=1)

    def encode(view: str, graph: str, rows: Tensor) -> Tensor:
        encoder = cast(ViewEncoder, model.encoders[view])
        return encoder.activate(torch.sparse.mm(graphs[graph], rows) @ encoder.weight)

    positive = {view: encode(view, view, hidden) for view in VIEWS}
    negative = {view: encode(view, view, hidden[shuffle]) for view in VIEWS[:2]}
    negative["similarity"] = encode("similarity", "negative", hidden)
    summary = {view: rows.mean(dim=0).sigmoid() for view, rows in positive.items()}
    logits = [
        (side[roads] @ critic.weight * summary[other]).sum(dim=1) + critic.bias
        for side in (positive, negative)
        for view, critic in model.critics.items()
        for roads, other in ((view, "topology"), ("topology", view))
    ]
    is_true = torch.arange(8 * SAMPLE, device=features.device) < 4 * SAMPLE
    return functional.binary_cross_entropy_with_logits(torch.cat(logits), is_true.float())


def _adam_step(model: torch.nn.Module, loss: Callable[[], Any]) -> Callable[[], None]:
    optimiser = torch.optim.Adam(model.parameters())

    def step() -> None:
        optimiser.zero_grad()
        loss().backward()
        optimiser.step()

    return step


def _dgl_step(model: Garner, features: Tensor, graphs: dict[str, Tensor], shuffle: Tensor) -> Callable[[], None]:
    os.environ.setdefault("DGLBACKEND", "pytorch")
    import dgl

    from tests.plain_dgl import PlainGarner

    cut = {name: dgl.graph(tuple(graph.indices().flip(0))) for name, graph in graphs.items()}
    cut["diffusion"].edata["weight"] = graphs["diffusion"].values()
    peer = PlainGarner(model)
    negative = cut.pop("negative")
    return _adam_step(peer, lambda: peer.loss(features, cut, negative, range(SAMPLE), shuffle))


def measure(*, with_dgl: bool = True) -> Iterator[Result]:
    """Time the model's step beside the unrearranged equations, its matrix products alone, and DGL."""
    torch.manual_seed(0)
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    features = torch.randn(SAMPLE, 48 + 768, device=device)
    shuffle = torch.randperm(SAMPLE, device=device)
    graphs = {name: _graph(name, device) for name in _SURVIVING}
    model = Garner(SHAPE).to(device)
    batch = _batch(features, graphs, shuffle)
    torch.testing.assert_close(model(batch), plain_loss(model, features, graphs, shuffle), atol=1e-3, rtol=0)
    peer = copy.deepcopy(model)
    trainer = Trainer(model, steps=100, learning_rate=1e-3, patience=100, device=device)

    def timed(work: Callable[[], object], repeats: int = 15) -> float:
        def finish() -> None:
            work()
            if device.type == "cuda":
                torch.cuda.synchronize()

        return seconds(finish, repeats, warm_up=True)

    # Forward and backward: the two projections twice each, and the three encoders three times each. 22 GFLOP.
    shapes = [(48, 256), (768, 256)] * 2 + [(512, 512)] * 9
    factors = [
        (torch.randn(SAMPLE, inner, device=device), torch.randn(inner, outer, device=device)) for inner, outer in shapes
    ]
    ours = timed(lambda: trainer.take_step(batch))
    plain = timed(_adam_step(peer, lambda: plain_loss(peer, features, graphs, shuffle)))
    yield faster(f"Training step on {device.type}, against the equations in plain torch", ours, plain, 2.5)
    yield within(
        "Training step, against its matrix products alone", ours, timed(lambda: [a @ b for a, b in factors]), 2.5
    )
    if with_dgl and device.type == "cpu" and find_spec("dgl"):
        yield faster(
            "Training step, against DGL with `nn.Bilinear`",
            ours,
            seconds(_dgl_step(peer, features, graphs, shuffle)),
            100,
        )
