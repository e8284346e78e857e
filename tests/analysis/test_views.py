"""The exported views are checked by embedding them in other libraries."""

import json

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from torch.nn import functional

import garner_ray
from tests.made_up import copy_of, table_of

VIEWS = ("topology", "diffusion", "similarity")


@pytest.fixture
def export(garner, trained_by_paper, tmp_path):
    def run(table, name):
        garner("export", "--store", trained_by_paper.store, "--table", table, "--out", tmp_path / name)
        return str(tmp_path / name)

    return run


def hidden_of(weights, attributes, photos):
    parts = {"road_projection": attributes, "image_projection": photos}
    return torch.cat(
        [functional.linear(rows, weights[f"{name}.weight"], weights[f"{name}.bias"]) for name, rows in parts.items()], 1
    )


def test_a_plain_dgl_model_gives_the_papers_embeddings(export, monkeypatch):
    monkeypatch.setenv("DGLBACKEND", "pytorch")
    dgl = pytest.importorskip("dgl")
    graphs, positions = dgl.load_graphs(export("views", "views.dgl"))
    weights = load_file(export("model", "model.safetensors"))
    nodes = graphs[positions["topology"]].ndata
    hidden = hidden_of(weights, nodes["X"], nodes["C"])
    encodings = []
    for view in VIEWS:
        graph = graphs[positions[view]]
        layer = dgl.nn.GraphConv(512, 512, norm="none")
        layer.load_state_dict({name: weights[f"{view}_encoder.{name}"] for name in ("weight", "bias")})
        rows = layer(graph, hidden, edge_weight=graph.edata["weight"])
        encodings.append(functional.prelu(rows, weights[f"{view}_encoder.slope"]))
    np.testing.assert_allclose(sum(encodings).detach() / 3, np.load(export("embeddings", "e.npy")), atol=1e-5, rtol=0)


def test_a_plain_pyg_model_gives_them_too(export, trained_by_paper):
    from torch_geometric.data import HeteroData
    from torch_geometric.nn import GCNConv

    weights = load_file(export("model", "model.safetensors"))
    from_file = HeteroData.from_dict(torch.load(export("views", "views.pt"), weights_only=True))
    city = garner_ray.open_city("town", trained_by_paper.store)
    for data in (from_file, city.views().to_pyg()):
        assert data.validate()
        hidden = hidden_of(weights, data["road"].X, data["road"].C)
        encodings = []
        for view in VIEWS:
            layer = GCNConv(512, 512, normalize=False)
            layer.load_state_dict(
                {"lin.weight": weights[f"{view}_encoder.weight"].T, "bias": weights[f"{view}_encoder.bias"]}
            )
            rows = layer(hidden, data[view].edge_index, data[view].edge_weight)
            encodings.append(functional.prelu(rows, weights[f"{view}_encoder.slope"]))
        np.testing.assert_allclose(sum(encodings).detach() / 3, city.vectors(), atol=1e-5, rtol=0)
        assert data.road_id == city.embeddings()["road_id"].tolist()
        assert json.loads(data.garner)["recipe"] == "paper"
    assert str(np.load(export("views", "views.npz"))["garner"]) == from_file.garner


def test_the_arrays_agree_with_the_tables(garner, trained, tmp_path):
    garner("export", "--store", trained.store, "--table", "views", "--out", tmp_path / "views.npz")
    views = np.load(tmp_path / "views.npz")
    inputs = table_of(trained, "inputs").to_pandas()
    np.testing.assert_array_equal(views["road_id"], inputs["road_id"])
    np.testing.assert_allclose(views["inputs"], inputs[views["input_names"]], rtol=1e-6)
    photos = inputs.filter(regex=r"^photos\.e\d+$").to_numpy()
    np.testing.assert_array_equal(views["has_photos"], ~np.isnan(photos[:, 0]))
    np.testing.assert_array_equal(views["C"][views["has_photos"]], photos[views["has_photos"]])
    roads = table_of(trained, "roads").to_pandas()
    sources, targets = views["topology_edge_index"]
    links = sources != targets
    np.testing.assert_array_equal(roads["v"].to_numpy()[sources[links]], roads["u"].to_numpy()[targets[links]])


def test_what_a_run_withholds_stays_out(garner, trained, tmp_path):
    store = copy_of(trained, tmp_path / "store").store
    assert "highway" in " ".join(garner_ray.open_city("town", store).views().attribute_names)
    garner("train", "--store", store, "--without", "highway,photos", "--set", "train.steps=")
    views = garner_ray.open_city("town", store).views()
    assert "highway" not in " ".join(views.attribute_names + views.input_names)
    assert (views.X.shape[1], views.C.shape[1]) == (len(views.attribute_names), 0)
    assert list(views.graphs) == ["topology", "diffusion"]
