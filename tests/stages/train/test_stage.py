import numpy as np
import pytest
import safetensors.torch
import torch

from garner_ray.arrays import vector_matrix
from garner_ray.graphs.sharded import ShardedGraph
from garner_ray.pipeline import config
from garner_ray.recipes.paper import PAPER
from garner_ray.stages.graphs import GRAPHS
from garner_ray.stages.roads import ROADS
from garner_ray.stages.train import city_inputs
from garner_ray.stages.train.fit import Job
from garner_ray.store.manifest import Receipt
from tests import plain
from tests.made_up import copy_of, table_of


@pytest.fixture(scope="module")
def inputs(trained):
    return city_inputs(ROADS.required(trained), GRAPHS.required(trained), "none")


def stored_weights(city):
    return safetensors.torch.load(city.read_bytes(city.stage("train").manifest().file("model")))


def test_two_workers_equal_one_process_that_averages_their_samples(garner, ray_session, trained, inputs, tmp_path):
    trained_by_paper = copy_of(trained, tmp_path)
    garner("train", "--store", tmp_path, "--recipe", "paper", "--workers", 2)
    settings = config.resolve(config.remembered(trained_by_paper))["train"]
    job = Job(PAPER, inputs, Receipt(), settings)
    model, sampler = job.new_model(), job.new_sampler(trained_by_paper, torch.device("cpu"))
    optimiser, losses, weights = torch.optim.Adam(model.parameters(), lr=0.001), [], []
    for step in range(settings.steps):
        first, second = model(sampler(step, 0)), model(sampler(step, 1))
        assert first != second
        optimiser.zero_grad()
        ((first + second) / 2).backward()
        losses.append((first.item() + second.item()) / 2)
        weights.append({name: value.clone() for name, value in model.state_dict().items()})
        optimiser.step()
    manifest = trained_by_paper.stage("train").manifest()
    assert manifest.counts["workers"] == 2
    assert trained_by_paper.read_table(manifest.file("losses"))["loss"].to_pylist() == pytest.approx(losses, abs=1e-4)
    # Adam turns rounding noise in a gradient near zero into a whole step, so single weights may differ.
    for name, value in stored_weights(trained_by_paper).items():
        assert (value - weights[np.argmin(losses)][name]).abs().mean() < 1e-5, name


def test_sharded_embeddings_equal_the_dense_equations(trained_by_paper, inputs):
    features = np.concatenate(
        [inputs.features.rows(trained_by_paper, n) for n in range(len(inputs.features.attributes))]
    )
    matrices = {
        view: ShardedGraph(trained_by_paper, shards).whole().toarray() for view, shards in inputs.graphs.items()
    }
    expected = plain.embeddings(stored_weights(trained_by_paper), features[:, :-16], features[:, -16:], matrices)
    np.testing.assert_allclose(
        vector_matrix(table_of(trained_by_paper, "embeddings")["embedding"]), expected, atol=1e-5
    )


@pytest.mark.parametrize("recipe", ["paper", "garner", "pretrained"])
@pytest.mark.quick(2)
def test_neighbours_that_are_sent_give_what_whole_shards_give(garner, trained, tmp_path, monkeypatch, recipe):
    found = []
    for most_shards in (0, 1000):
        monkeypatch.setattr("garner_ray.graphs.sharded.READ_WHOLE_UP_TO", most_shards)
        city = copy_of(trained, tmp_path / str(most_shards))
        garner("train", "--store", city.store, "--recipe", recipe, "--steps", 0)
        assert bool(city.stage("train").receipt_keys("answer_requests")) == (most_shards == 0)
        found.append(table_of(city, "embeddings"))
    assert found[0].equals(found[1])
