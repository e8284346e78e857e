"""Each recipe's width, and its model as a torch module."""

import copy
import shutil

import numpy as np
import pytest
import torch

import garner_ray
from garner_ray.cli.main import main
from garner_ray.nn import RoadEncoder
from garner_ray.recipes import RECIPES
from garner_ray.store import files
from tests.made_up import copy_of

pytestmark = pytest.mark.slow

DIM = 24


@pytest.fixture(scope="module", params=[recipe.name for recipe in RECIPES])
def narrow(request, trained, tmp_path_factory):
    """The town with narrow embeddings, and without its working files."""
    store = copy_of(trained, tmp_path_factory.mktemp("narrow")).store
    assert main(["train", "--store", store, "--recipe", request.param, "--dim", str(DIM)]) == 0
    assert main(["clean", "--store", store]) == 0
    return store


def test_the_module_gives_the_stored_vectors_for_any_indices_and_writes_nothing_to_the_store(narrow):
    before = files.walk(narrow)
    city = garner_ray.open_city("town", narrow)
    module = city.module()
    assert files.walk(narrow) == before
    assert module.road_ids == city.embeddings()["road_id"].tolist()
    indices = torch.tensor([[5, 0, 5], [len(module.road_ids) - 1, 77, 300]])
    np.testing.assert_allclose(module(indices).detach(), city.vectors()[indices], atol=1e-4)
    np.testing.assert_allclose(module(torch.arange(len(module.road_ids))).detach(), city.vectors(), atol=1e-4)
    assert module(indices[:0]).shape == (0, 3, DIM)
    assert module.indices([module.road_ids[7]]).tolist() == [7]
    with pytest.raises(IndexError, match="run from 0"):
        module(torch.tensor([-1]))


def test_gradients_equal_finite_differences_and_tuning_survives_a_file(narrow, garner, tmp_path):
    store = shutil.copytree(narrow, tmp_path / "store")
    garner("export", "--store", store, "--table", "module", "--out", tmp_path / "module.safetensors")
    shutil.rmtree(store)
    module = RoadEncoder.load(tmp_path / "module.safetensors")
    torch.manual_seed(0)
    seen, unseen = torch.arange(40), torch.arange(400, 440)
    target = torch.randn(len(seen), DIM)

    def loss_of(model):
        return (model(seen) - target).square().mean()

    loss_of(module).backward()
    trainable = {name: value for name, value in module.named_parameters() if value.requires_grad}
    for name, value in trainable.items():
        direction = value.grad / value.grad.norm()
        losses = []
        for step in (0.01, -0.01):
            moved = copy.deepcopy(module)
            moved.get_parameter(name).data += step * direction
            losses.append(loss_of(moved).item())
        assert (losses[0] - losses[1]) / 0.02 == pytest.approx(value.grad.norm().item(), rel=0.05, abs=2e-5), name

    before = module(unseen).detach()
    torch.optim.SGD(trainable.values(), lr=0.1).step()
    assert (module(unseen) != before).any(dim=1).all()
    module.save(tmp_path / "tuned.safetensors")
    torch.testing.assert_close(RoadEncoder.load(tmp_path / "tuned.safetensors")(unseen), module(unseen))


def test_all_that_reads_vectors_follows_the_width(narrow, tmp_path):
    city = garner_ray.open_city("town", narrow)
    roads = city.embeddings()
    assert city.vectors().shape == (len(roads), DIM)
    assert np.linalg.matrix_rank(city.vectors()) == DIM
    assert len(city.search(road=roads["road_id"][0])) == 10
    assert city.predict(roads.set_index("road_id")["length_m"][::3]).roads["road_id"].nunique() == len(roads)
    assert len(city.street_types(3).types) == 3
    assert len(city.survey(5)) == 5
    assert len(city.embed([roads.geometry[0]])["embedding"][0]) == DIM
    city.map().save(tmp_path / "map.html")


@pytest.mark.parametrize("dim", [2, 700])
@pytest.mark.parametrize("recipe", ["garner", "pretrained"])
def test_the_projections_reach_any_width(garner, trained, tmp_path, recipe, dim):
    store = copy_of(trained, tmp_path / "store").store
    garner("train", "--store", store, "--recipe", recipe, "--dim", dim)
    city = garner_ray.open_city("town", store)
    assert city.vectors().shape[1] == dim
    assert (city.vectors().std(axis=0) > 0).all()
    city.map().save(tmp_path / "map.html")


def test_a_file_of_another_kind_is_refused(garner, trained, tmp_path):
    garner("export", "--store", trained.store, "--table", "model", "--out", tmp_path / "model.safetensors")
    with pytest.raises(garner_ray.GarnerError, match="--table module"):
        RoadEncoder.load(tmp_path / "model.safetensors")
