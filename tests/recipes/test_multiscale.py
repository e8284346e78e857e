"""Checks the multiscale recipe, which works shard by shard, against dense matrices over the whole town."""

import numpy as np
import pytest
import safetensors.numpy
import shapely
import torch
from scipy import sparse
from scipy.special import log_softmax

from garner_ray.arrays import vector_matrix
from garner_ray.cli.main import main
from garner_ray.network.sharded import ShardedGraph
from garner_ray.network.streets import along_streets, headings
from garner_ray.recipes.multiscale.model import ShardRows, ShardStream, Tower, TowerBatch
from garner_ray.stages.graphs import GRAPHS
from garner_ray.stages.roads import ROADS
from garner_ray.stages.train import city_inputs
from tests import plain
from tests.made_up import copy_of, table_of


@pytest.fixture(scope="module")
def city(trained, tmp_path_factory):
    city = copy_of(trained, tmp_path_factory.mktemp("multiscale"))
    assert main(["train", "--store", city.store, "--recipe", "multiscale", "--workers", "1", "--steps", "60"]) == 0
    return city


def test_training_lowers_the_loss(city):
    losses = city.read_table(city.stage("train").manifest().file("losses"))["loss"].to_numpy()
    assert losses[-10:].mean() < losses[:10].mean() - 0.2


def row_means(matrix):
    return matrix / matrix.sum(axis=1, keepdims=True)


def test_sharded_embeddings_equal_the_dense_equations(city):
    inputs = city_inputs(ROADS.required(city), GRAPHS.required(city), "none")
    weights = safetensors.numpy.load(city.read_bytes(city.stage("train").manifest().file("model")))
    features = np.concatenate([inputs.features.rows(city, shard) for shard in inputs.shards])
    graphs = {view: ShardedGraph(city, shards).whole().toarray() for view, shards in inputs.graphs.items()}
    smoothing = row_means(((graphs["topology"] + graphs["topology"].T) > 0).astype(float))
    lines = shapely.from_wkb(table_of(city, "roads")["geometry"].to_numpy(zero_copy_only=False))
    streets = along_streets(sparse.csr_array(graphs["topology"]), headings(lines)).toarray()
    attributes = features[:, :-16] - features[:, :-16].mean(axis=0)
    photos = (features[:, -16:] - weights["basis.photo_mean"]) @ weights["basis.photo_components"]

    expected = []
    towers = {
        "attributes": (attributes, 0, [(streets, 0), (streets, 12), (smoothing, 12), (smoothing, 32)]),
        "photos": (photos, 0.5, [(smoothing, 0), (smoothing, 12)]),
    }
    for tower, (own, own_share, ranges) in towers.items():
        encoded = 0
        for view, graph in graphs.items():
            weight, bias, slope = (weights[f"{tower}.{view}.{name}"] for name in ("weight", "bias", "slope"))
            before = ((1 - own_share) * row_means(graph) @ own + own_share * own) @ weight + bias
            encoded += np.where(before > 0, before, slope * before) / 3
        expected += [np.linalg.matrix_power(graph, hops) @ encoded for graph, hops in ranges]
    np.testing.assert_allclose(vector_matrix(table_of(city, "embeddings")["embedding"]), np.hstack(expected), atol=1e-3)

    # Principal components are uncorrelated.
    correlations = np.corrcoef(photos[np.abs(photos).max(axis=1) > 1e-2, :8], rowvar=False)
    np.testing.assert_allclose(correlations, np.eye(8), atol=1e-3)


def test_the_loss_is_infonce_with_one_spectral_negative():
    rows = np.random.default_rng(0).normal(size=(4, 9, 6))
    tower = Tower(6, 6, ("topology", "diffusion", "similarity"), stay_near_input=True)
    tensors = torch.tensor(rows, dtype=torch.float32)
    loss = tower(TowerBatch(dict(zip(tower.encoders, tensors, strict=False)), tensors[3]))
    # An untrained tower of this kind only rotates, which leaves cosines as they are.
    centred = rows - rows[[0, 1, 2, 2]].mean(axis=1, keepdims=True)
    topology, diffusion, similarity, spectral = centred / np.linalg.norm(centred, axis=2, keepdims=True)
    logits = [topology @ diffusion.T, np.column_stack([topology @ similarity.T, (topology * spectral).sum(axis=1)])]
    assert loss.item() == pytest.approx(np.mean([-log_softmax(part / 0.2, axis=1).diagonal() for part in logits]), 1e-5)


def test_a_worker_holds_few_shards_and_draws_all_roads_evenly():
    sizes = np.array([10, 20, 0, 40, 10, 10, 30, 40])

    def load(number):
        rows = np.full((sizes[number], 1), number, dtype=np.float32)
        return ShardRows(
            {"own": rows, "topology": rows}, np.arange(len(rows)), sparse.eye_array(len(rows), format="csr")
        )

    def stream():
        return ShardStream(load, sizes, None, 8, 0, torch.device("cpu"))

    running = stream()
    drawn = [running.draw(step, 0, np.random.default_rng(step)).rows["topology"] for step in range(0, 20_000, 10)]
    assert max(len(batch.unique()) for batch in drawn) == 4
    shares = np.bincount(torch.cat(drawn).long().ravel()) / (8 * len(drawn))
    np.testing.assert_allclose(shares, sizes / sizes.sum(), atol=0.03)
    assert torch.equal(stream().draw(770, 0, np.random.default_rng(770)).rows["topology"], drawn[77])


def test_smoothing_along_streets_goes_straight_on_at_a_junction():
    # One road arrives from the west. The others leave to the east, to the north, and back.
    lines = shapely.linestrings([[(-1, 0), (0, 0)], [(0, 0), (1, 0)], [(0, 0), (0, 1)], [(0, 0), (-1, 0)]])
    np.testing.assert_allclose(headings(lines), [[90, 90], [90, 90], [0, 0], [-90, -90]])
    topology = sparse.csr_array(plain.topology([1, 0, 0, 0], [0, 2, 3, 1]))
    weights = np.array([2 * 0.5, 1.02, 0.02 + np.exp(-((90 / 35) ** 2)), 2 * 0.3])
    np.testing.assert_allclose(
        along_streets(topology, headings(lines)).toarray()[0], weights / weights.sum(), rtol=1e-5
    )
