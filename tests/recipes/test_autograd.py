"""Checks that gradients stay right when a model is used in ways that its own loss does not use it."""

from pathlib import Path

import numpy as np
import pytest
import torch
from scipy import sparse
from torch import nn

import garner_ray
from garner_ray.graphs.matrices import normalise, with_self_loops
from garner_ray.recipes import RECIPES
from garner_ray.recipes.paper.base import Shape
from garner_ray.recipes.paper.model import Garner, ViewEncoder
from garner_ray.recipes.paper.sampling import SubgraphSampler
from garner_ray.recipes.parts import VIEWS
from garner_ray.recipes.products import Propagation, linear
from garner_ray.stages.evaluate.baselines.network import convolution
from tests import plain

CPU = torch.device("cpu")
SHAPE = Shape(10, 12, 8, 6, 16)


def random_graph(count, rng):
    return with_self_loops(sparse.csr_array(np.float32(rng.random((count, count)) < 0.1)))


def compare_with_the_equations(model, expected_loss):
    """`expected_loss` gets the paper's loss and each view's positives and negatives, all from dense matrices."""
    rng = np.random.default_rng(0)
    graphs = {view: random_graph(60, rng) for view in VIEWS}
    features = torch.tensor(rng.normal(size=(60, 22)), dtype=torch.float32)
    sample = rng.permutation(60)[:40]
    shuffle = rng.permutation(40)
    torch.manual_seed(0)
    for value in model.parameters():
        nn.init.normal_(value, std=0.3)
    loss = model(SubgraphSampler(features, graphs, None, 40, 0).batch(sample, shuffle))
    loss.backward()

    weights = {name: value.detach().clone().requires_grad_() for name, value in model.named_parameters()}
    dense = {view: graph.toarray() for view, graph in graphs.items()}
    hidden = plain.hidden(weights, features[sample, :10], features[sample, 10:])
    encoded = {}
    for view, matrix in dense.items():
        cut = matrix[np.ix_(sample, sample)]
        cut = cut if view == "diffusion" else plain.norm(cut)
        encoded[view] = [plain.encode(weights, view, cut, rows) for rows in (hidden, hidden[shuffle])]
    papers_loss = plain.loss(weights, features[:, :10], features[:, 10:], dense, None, sample, shuffle)
    expected = expected_loss(papers_loss, encoded)
    expected.backward()
    torch.testing.assert_close(loss, expected)
    for name, value in model.named_parameters():
        torch.testing.assert_close(value.grad, weights[name].grad, atol=1e-5, rtol=1e-5, msg=name)


def test_an_added_loss_term_on_z_gets_the_gradient_of_the_equations():
    class Aligned(Garner):
        def loss(self, encodings):
            alignment = (encodings["topology"].positives - encodings["similarity"].positives).square().mean()
            return super().loss(encodings) + alignment + encodings["diffusion"].negatives.tanh().mean()

    def expected(papers_loss, encoded):
        alignment = (encoded["topology"][0] - encoded["similarity"][0]).square().mean()
        return papers_loss + alignment + encoded["diffusion"][1].tanh().mean()

    compare_with_the_equations(Aligned(SHAPE), expected)


def test_encodings_that_are_contrasted_twice_get_both_gradients():
    class Twice(Garner):
        def loss(self, encodings):
            return super().loss(encodings) + 2 * super().loss(encodings)

    compare_with_the_equations(Twice(SHAPE), lambda papers_loss, encoded: 3 * papers_loss)


def test_another_encoder_is_trained_and_embeds(monkeypatch):
    class SmoothEncoder(ViewEncoder):
        def activate(self, propagated):
            return torch.tanh(self.slope * propagated + self.bias)

    class Smooth(Garner):
        def new_encoder(self, hidden_dim):
            return SmoothEncoder(hidden_dim, self.shape.embedding_dim)

    def encode(weights, view, matrix, rows):
        propagated = torch.as_tensor(matrix, dtype=rows.dtype) @ rows @ weights[f"{view}_encoder.weight"]
        return torch.tanh(weights[f"{view}_encoder.slope"] * propagated + weights[f"{view}_encoder.bias"])

    monkeypatch.setattr(plain, "encode", encode)
    model = Smooth(SHAPE)
    compare_with_the_equations(model, lambda papers_loss, encoded: papers_loss)
    features = torch.randn(5, 22)
    unlinked = dict.fromkeys(VIEWS, np.eye(5))
    expected = plain.embeddings(model.state_dict(), features[:, :10].numpy(), features[:, 10:].numpy(), unlinked)
    graphs = dict.fromkeys(VIEWS, Propagation.of(sparse.eye_array(5, format="csr"), CPU))
    torch.testing.assert_close(model.embed(features, graphs), expected)


@pytest.mark.parametrize("recipe", RECIPES, ids=lambda recipe: recipe.name)
def test_two_backward_passes_agree(recipe):
    model, sampler = recipe.example(CPU)
    loss = model(sampler(0, 0))
    first = torch.autograd.grad(loss, list(model.parameters()), retain_graph=True)
    torch.testing.assert_close(torch.autograd.grad(loss, list(model.parameters())), first)


def test_a_sparse_product_has_the_gradient_of_a_dense_one():
    matrix = sparse.random_array((12, 6), density=0.2, format="csr", rng=0)
    graph = Propagation.of(matrix, CPU)
    rows = torch.randn(6, 3, dtype=torch.float64, requires_grad=True)
    torch.testing.assert_close(graph @ rows, torch.tensor(matrix.toarray()) @ rows)
    assert torch.autograd.gradcheck(graph.__matmul__, rows)


def test_the_product_for_avx512_has_the_gradient_of_the_usual_one(monkeypatch):
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: "AVX512")
    factors = [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in ((5, 3), (4, 3), (4,))]
    torch.testing.assert_close(linear(*factors), nn.functional.linear(*factors))
    assert torch.autograd.gradcheck(linear, factors)


def test_the_baselines_convolution_equals_plain_autograd_however_it_is_used():
    edges = random_graph(20, np.random.default_rng(0))
    propagate = convolution(edges)
    dense = torch.tensor(normalise(with_self_loops(edges)).toarray(), dtype=torch.float64)
    rows = torch.randn(20, 3, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(propagate, rows)
    assert torch.autograd.gradgradcheck(propagate, rows)

    def loss_of(multiply):
        once = multiply(rows)
        return once.square().sum() + once.sum() + multiply(once).tanh().sum()

    expected = torch.autograd.grad(loss_of(dense.matmul), rows)
    loss = loss_of(propagate)
    for _ in range(2):
        torch.testing.assert_close(torch.autograd.grad(loss, rows, retain_graph=True), expected)


def test_no_other_backward_pass_is_written_by_hand():
    package = Path(garner_ray.__file__).parent
    found = [path for path in package.rglob("*.py") if "def backward(" in path.read_text(encoding="utf-8")]
    assert found == [package / "stages/evaluate/baselines/network.py"]
