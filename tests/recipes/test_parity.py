"""Checks the optimised paper model against the equations, a plain model in DGL, and the authors' recorded values."""

from importlib.util import find_spec

import numpy as np
import pytest
import torch
from scipy import sparse
from torch import nn

from garner_ray.graphs.diffusion import diffuse
from garner_ray.graphs.matrices import link_roads, normalise, with_self_loops
from garner_ray.recipes.paper.base import Shape
from garner_ray.recipes.paper.model import Garner
from garner_ray.recipes.paper.sampling import SubgraphSampler
from garner_ray.recipes.parts import VIEWS, random_regular_graph
from garner_ray.recipes.products import Propagation
from tests import plain
from tests.made_up import street_grid

SHAPE = Shape(attribute_dim=10, image_dim=12, attribute_hidden=8, image_hidden=6, embedding_dim=16)


def loss_and_embeddings(model, features, graphs, negative_graph, sample, shuffle):
    loss = model(SubgraphSampler(features, graphs, negative_graph, len(sample), 0).batch(sample, shuffle))
    loss.backward()
    whole = {view: graph if view == "diffusion" else normalise(graph) for view, graph in graphs.items()}
    with torch.no_grad():
        propagations = {view: Propagation.of(graph, features.device) for view, graph in whole.items()}
        return loss.item(), model.embed(features, propagations)


@pytest.fixture(params=["case_1", "case_2"])
def case(request, data):
    return dict(np.load(data / f"authors_model/{request.param}.npz"))


def recorded_graph(case, name):
    sources, targets = case[f"{name}_edges"].T
    weights = case.get(f"{name}_weights", np.ones(len(sources), np.float32))
    return sparse.csr_array((weights, (targets, sources)), shape=(len(case["segments"]),) * 2)


def test_loss_gradients_and_embeddings_match_the_authors(case):
    model = Garner(SHAPE)
    model.load_state_dict({name: torch.tensor(case[name.replace(".", "_")]) for name in model.state_dict()})
    features = torch.tensor(np.hstack([case["road_features"], case["image_features"]]))
    graphs = {view: recorded_graph(case, view) for view in VIEWS}
    loss, embeddings = loss_and_embeddings(
        model, features, graphs, recorded_graph(case, "negative"), case["sample"], case["shuffle"]
    )
    assert loss == pytest.approx(case["loss"], abs=1e-5)
    gradients = {f"grad_{name.replace('.', '_')}": value.grad for name, value in model.named_parameters()}
    assert set(gradients) == {name for name in case if name.startswith("grad_")}
    for name, gradient in gradients.items():
        np.testing.assert_allclose(gradient, case[name], atol=1e-6, rtol=1e-5, err_msg=name)
    np.testing.assert_allclose(3 * embeddings, case["embedding_sum"], atol=1e-5)


def test_topology_and_diffusion_match_the_authors(case):
    topology = with_self_loops(link_roads(*case["segments"].T))
    assert (topology != recorded_graph(case, "topology")).nnz == 0
    diffusion = diffuse(normalise(topology).T.tocsr(), np.arange(topology.shape[0]))
    np.testing.assert_allclose(diffusion.toarray(), recorded_graph(case, "diffusion").toarray(), atol=1e-5)


@pytest.mark.parametrize("ablation", ["none", "sns", "sns-aug"])
def test_the_model_equals_the_equations_and_a_plain_one_written_with_dgl(ablation):
    streets, rng = street_grid(8), np.random.default_rng(0)
    topology = with_self_loops(
        link_roads(*(np.concatenate(ends) for ends in ([streets.u, streets.v], [streets.v, streets.u])))
    )
    count = topology.shape[0]
    graphs = {"topology": topology, "diffusion": diffuse(normalise(topology).T.tocsr(), np.arange(count))}
    if "aug" not in ablation:
        graphs["similarity"] = with_self_loops(sparse.csr_array((rng.random((count, count)) < 0.04).astype(np.float32)))
    negative = with_self_loops(random_regular_graph(count, 22, 0)) if ablation == "none" else None
    features = torch.tensor(rng.normal(size=(count, 22)), dtype=torch.float32)
    sample, shuffle = rng.permutation(count)[:90], rng.permutation(90)
    torch.manual_seed(0)
    model = Garner(Shape(10, 12, 8, 6, 16, tuple(graphs)))
    for value in model.parameters():
        nn.init.normal_(value, std=0.3)

    loss, embeddings = loss_and_embeddings(model, features, graphs, negative, sample, shuffle)
    weights = {name: value.detach().clone().requires_grad_() for name, value in model.named_parameters()}
    dense = {view: graph.toarray() for view, graph in graphs.items()}
    dense_negative = None if negative is None else negative.toarray()
    expected = plain.loss(weights, features[:, :10], features[:, 10:], dense, dense_negative, sample, shuffle)
    expected.backward()
    assert loss == pytest.approx(expected.item(), abs=1e-5)
    for name, value in model.named_parameters():
        torch.testing.assert_close(value.grad, weights[name].grad, atol=1e-5, rtol=1e-5)
    if not find_spec("dgl"):
        return
    from tests.plain_dgl import PlainGarner, as_dgl

    peer = PlainGarner(model)
    dgl_graphs = {view: as_dgl(graph) for view, graph in graphs.items()}
    expected = peer.loss(features, dgl_graphs, negative is not None and as_dgl(negative), sample, shuffle)
    expected.backward()
    assert loss == pytest.approx(expected.item(), abs=1e-5)
    for name, value in model.named_parameters():
        torch.testing.assert_close(value.grad, peer.twin_of(name).grad.view_as(value), atol=1e-5, rtol=1e-5)
    torch.testing.assert_close(embeddings, peer.embed(features, dgl_graphs), atol=1e-5, rtol=1e-5)


def test_a_model_of_roads_alone_equals_one_whose_photos_are_blank():
    rng = np.random.default_rng(0)
    graphs = {view: with_self_loops(sparse.csr_array(np.float32(rng.random((60, 60)) < 0.1))) for view in VIEWS}
    features, draw = torch.tensor(rng.normal(size=(60, 22)), dtype=torch.float32), (np.arange(40), rng.permutation(40))
    blank, alone = Garner(SHAPE), Garner(Shape(10, 0, 8, 6, 16))
    for value in blank.image_projection.parameters():
        nn.init.zeros_(value)
    for name, value in alone.named_parameters():
        value.data = blank.get_parameter(name).data[: len(value)].clone()
    expected = loss_and_embeddings(blank, features, graphs, graphs["topology"], *draw)
    torch.testing.assert_close(
        loss_and_embeddings(alone, features[:, :10], graphs, graphs["topology"], *draw), expected
    )
    for name, value in alone.named_parameters():
        torch.testing.assert_close(value.grad, blank.get_parameter(name).grad[: len(value)])


@pytest.mark.parametrize("count", [1, 2, 9, 23, 24, 45, 353, 354, 5000])
def test_the_negative_graph_is_regular_simple_and_undirected(count):
    graph = random_regular_graph(count, 22, seed=1)
    graph.sum_duplicates()
    assert set(np.diff(graph.indptr)) == {min(22, count - 1)}
    assert not graph.diagonal().any()
    assert (graph != graph.T).nnz == 0
    assert (graph != random_regular_graph(count, 22, seed=1)).nnz == 0
