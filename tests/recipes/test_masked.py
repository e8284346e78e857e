"""Checks the masked recipe, which works shard by shard, against dense matrices over the whole town."""

import numpy as np
import pytest
import safetensors.numpy
import shapely
import torch
from scipy import sparse
from scipy.special import log_softmax, ndtr

from garner_ray import open_city
from garner_ray.cli.main import main
from garner_ray.execution.in_process import InProcessExecutor
from garner_ray.network.sharded import ShardedGraph
from garner_ray.network.streets import along_streets, headings
from garner_ray.recipes.inputs import Sampling
from garner_ray.recipes.loop import Trainer
from garner_ray.recipes.masked import MASKED, method
from garner_ray.recipes.masked.model import Batch, MaskedGarner, MaskedShape
from garner_ray.stages.graphs import GRAPHS
from garner_ray.stages.inputs import INPUTS
from garner_ray.stages.roads import ROADS
from garner_ray.stages.train import TRAIN, city_inputs
from garner_ray.store.city import CityStore
from tests.made_up import copy_of, street_grid, table_of

CPU = torch.device("cpu")


@pytest.fixture(scope="module")
def trained(trained, tmp_path_factory):
    city = copy_of(trained, tmp_path_factory.mktemp("masked"))
    assert main(["train", "--store", city.store, "--recipe", "masked", "--workers", "1"]) == 0
    return city


def inputs_of(city):
    return city_inputs(ROADS.required(city), GRAPHS.required(city), "none", INPUTS.required(city))


def row_means(matrix):
    return matrix / matrix.sum(axis=1, keepdims=True)


def gelu(values):
    return values * ndtr(values)


def test_sharded_embeddings_equal_the_dense_equations(trained):
    weights = safetensors.numpy.load(trained.read_bytes(TRAIN.required(trained).model[0]))
    table, scaled = table_of(trained, "inputs").to_pandas(), {"road": [], "area": []}
    for name in sorted(name for name in weights if name.startswith(("basis.road/", "basis.area/"))):
        (unit, mean, deviation), values = weights[name], table[name[11:]].to_numpy(float)
        values = (np.arcsinh(values / unit) - mean) / deviation
        assert (np.nanmean(values), np.nanstd(values)) == pytest.approx((0, 1), abs=1e-3)
        scaled[name[6:10]].append(values)
    mean, *components = weights["basis.vector/photos"]
    photos = (table.filter(like="photos.e").to_numpy() - mean) @ np.transpose(components)
    np.testing.assert_allclose(np.corrcoef(photos[~np.isnan(photos[:, 0]), :6], rowvar=False), np.eye(6), atol=1e-3)
    road, area = (np.nan_to_num(np.column_stack(of)).clip(-5, 5) for of in ([*scaled["road"], photos], scaled["area"]))

    graphs = {
        view: ShardedGraph(trained, shards).whole().toarray() for view, shards in inputs_of(trained).graphs.items()
    }
    streets = along_streets(sparse.csr_array(graphs["topology"]), headings(shapely.from_wkb(table["geometry"])))
    views = {
        "topology": np.linalg.matrix_power(streets.toarray(), 8),
        "diffusion": np.linalg.matrix_power(row_means(1.0 * ((graphs["topology"] + graphs["topology"].T) > 0)), 12),
        "similarity": row_means(graphs["similarity"]),
    }
    sums = np.hstack([road, area]) @ weights["encoders.own"].T + weights["bias"]
    for (view, matrix), gain in zip(views.items(), method.VIEW_GAINS, strict=True):
        sums += gain * matrix @ road @ weights[f"encoders.{view}"].T
    vectors = open_city("town", trained.store).vectors()
    np.testing.assert_allclose(vectors[:, :448], gelu(sums), atol=5e-3)

    # The last 64 values encode position: their dot products approximate a Gaussian kernel of distance.
    metres = table[["position.lon", "position.lat"]].to_numpy() * [55_400, 111_400]
    squared = ((metres - metres[0]) ** 2).sum(axis=1)
    kernel = (np.exp(-squared / 2 / 1000**2) + np.exp(-squared / 2 / 3000**2)) / 2
    np.testing.assert_allclose(vectors[:, 448:] @ vectors[0, 448:] / (vectors[0, 448:] ** 2).sum(), kernel, atol=0.2)


def test_the_loss_is_reconstruction_and_infonce_with_one_spectral_negative():
    rng, shape = np.random.default_rng(0), MaskedShape(3, 2, embedding_dim=8)
    rows, hidden, spectral = rng.normal(size=(9, 14)), 1.0 * (rng.random((9, 5)) < 0.5), rng.normal(size=(9, 3))
    model = MaskedGarner(shape).double()
    loss = model(Batch(shape.split(torch.tensor(rows)), torch.tensor(hidden), torch.tensor(spectral)))

    weights = {name: value.numpy() for name, value in model.state_dict().items()}
    mask = np.hstack([hidden, *[hidden[:, :3]] * 3])
    shown = np.split(2 * rows * (1 - mask), [5, 8, 11], axis=1)
    names = ("own", "topology", "diffusion", "similarity", "similarity")
    own, street, around, alike, negative = (
        part @ weights[f"encoders.{name}"].T for part, name in zip([*shown, spectral], names, strict=True)
    )
    predicted = gelu(own + street + around + alike + weights["bias"]) @ weights["decoder.weight"].T
    reconstruction = ((predicted + weights["decoder.bias"] - rows[:, :11]) ** 2)[mask[:, :11] > 0].mean()
    projected = gelu(np.stack([own + street, around, alike, negative]) + weights["bias"]) @ weights["critic.weight"].T
    anchor, around, alike, negative = projected / np.linalg.norm(projected, axis=2, keepdims=True)
    logits = [anchor @ around.T, np.column_stack([anchor @ alike.T, (anchor * negative).sum(axis=1)])]
    contrast = np.mean([-log_softmax(part / 0.2, axis=1).diagonal() for part in logits])
    assert loss.item() == pytest.approx(reconstruction + 0.02 * contrast, rel=1e-5)


@pytest.mark.parametrize("limit", [10**6, 200])
def test_training_draws_from_every_shard_and_never_from_a_held_out_cell(trained, tmp_path, monkeypatch, limit):
    monkeypatch.setattr(method, "MAX_TRAINING_ROADS", limit)
    monkeypatch.setattr("garner_ray.recipes.parts.HELD_OUT_ONE_CELL_IN", 8)
    city = copy_of(trained, tmp_path)
    executor, inputs = InProcessExecutor(city.stage("train"), version=99), inputs_of(city)
    prepared = method.prepare(executor, inputs, method.basis(executor, inputs, {}))
    roads = {
        row.tobytes(): (shard, cell)
        for shard in inputs.shards
        for row, cell in zip(
            method.shard_rows(city, inputs, prepared, shard)[0],
            city.read_table(inputs.roads[shard])["h3"].to_pylist(),
            strict=True,
        )
    }
    sampler = method.new_sampler(city, inputs, prepared, Sampling(64, 0, 22), CPU)
    drawn, unseen = (
        {roads[row.tobytes()] for batch in batches for row in torch.cat([*batch.rows.values()], 1).numpy()}
        for batches in ([sampler(step, 0) for step in range(5)], sampler.held_out)
    )
    assert {shard for shard, _ in drawn} == set(inputs.shards)
    assert unseen
    assert not {cell for _, cell in drawn} & {cell for _, cell in unseen}
    assert len(sampler.training) <= limit + len(inputs.shards)


def test_training_lowers_the_loss_of_roads_that_it_never_saw(trained, tmp_path):
    city = copy_of(trained, tmp_path)
    executor, inputs = InProcessExecutor(city.stage("train")), inputs_of(city)
    prepared = method.prepare(executor, inputs, method.basis(executor, inputs, {}))
    sampler = method.new_sampler(city, inputs, prepared, Sampling(128, 0, 22), CPU)
    model = method.new_model(inputs, prepared)
    before = np.mean([model(batch).item() for batch in sampler.held_out])
    trainer = Trainer(model, steps=100, learning_rate=0.003, patience=99, device=CPU, held_out=sampler.held_out)
    list(trainer.run(sampler))
    assert trainer.best()[1] < 0.8 * before


def test_a_larger_city_takes_more_steps():
    assert MASKED.steps_for(1000) < MASKED.steps_for(30_000) < MASKED.steps_for(1_000_000)


def test_cities_with_different_kinds_of_input_share_a_model(garner, trained, tmp_path):
    copy_of(trained, tmp_path)
    street_grid(9, seed=5).assign(width=lambda streets: streets.u).to_file(tmp_path / "village.gpkg")
    village = ["--store", tmp_path, "--city", "village"]
    sources = ["--roads", tmp_path / "village.gpkg", "--no-images", "--road-column", "width"]
    assert "Add --without columns" in garner("train", *village, *sources, "--model", "town", fails=True)
    garner("train", *village, *sources, "--with-city", "town", "--steps", 10, "--recipe", "masked")
    card, vectors = TRAIN.required(CityStore(str(tmp_path), "village")).card, open_city("village", tmp_path).vectors()
    assert {"columns", "photos"} < set(card["kinds"])
    assert card["encoder_id"] == TRAIN.required(trained).encoder_id

    garner("export", *village, "--table", "model", "--out", tmp_path / "model.safetensors")
    garner("train", *village, "--model", tmp_path / "model.safetensors", "--without", "position")
    placeless = open_city("village", tmp_path).vectors()
    np.testing.assert_array_equal(placeless[:, :448], vectors[:, :448])
    assert vectors[:, 448:].all()
    assert not placeless[:, 448:].any()
    garner("train", "--store", tmp_path, "--city", "town", "--model", "village")
    assert open_city("town", tmp_path).vectors().std(axis=0).all()


def test_withheld_photos_do_not_come_back_through_the_similarity_graph(garner, trained, tmp_path):
    found = []
    for number, options in enumerate([[], ["--set", "graphs.radius_m=20"]]):
        store = copy_of(trained, tmp_path / str(number)).store
        garner("train", "--store", store, "--without", "photos", "--steps", 0, "--workers", 1, *options)
        found.append(open_city("town", store).vectors())
    np.testing.assert_array_equal(*found)


def test_an_older_recipe_refuses_inputs_that_it_cannot_read(garner, trained):
    options = ["--store", trained.store, "--city", "town", "--recipe", "paper", "--without", "lanes"]
    assert "cannot obey inputs.without" in garner("train", *options, fails=True)
