"""The default recipe for a city with photos, against its equations written with dense matrices."""

import numpy as np
import pandas as pd
import pytest
import torch
from scipy.special import log_softmax, ndtr

from garner_ray import build_city, open_city
from garner_ray.execution.in_process import InProcessExecutor
from garner_ray.graphs.sharded import ShardedGraph
from garner_ray.recipes.garner import GARNER, method, sampling
from garner_ray.recipes.garner.embedding import Embedder
from garner_ray.recipes.garner.features import Components
from garner_ray.recipes.garner.model import Batch, CityGarner, Shape
from garner_ray.recipes.garner.settings import Settings
from garner_ray.recipes.parts import VIEWS
from garner_ray.recipes.pretrained import SHIPPED_MODEL
from garner_ray.stages.graphs import GRAPHS
from garner_ray.stages.inputs import INPUTS
from garner_ray.stages.roads import ROADS
from garner_ray.stages.train import TRAIN, city_inputs
from garner_ray.stages.train.model_file import read_model_file
from garner_ray.store.city import CityStore
from tests.made_up import copy_of, street_grid

CPU = torch.device("cpu")
WEIGHTS = {"topology": 1.0, "diffusion": 0.7, "similarity": 0.4}


def encoded(weights, name, rows):
    hidden = rows @ weights[f"{name}.hidden.weight"].T + weights[f"{name}.hidden.bias"]
    output = (hidden * ndtr(hidden)) @ weights[f"{name}.output.weight"].T + weights[f"{name}.output.bias"]
    return output / np.linalg.norm(output, axis=1, keepdims=True)


def infonce(anchors, positives, negatives):
    forwards = log_softmax(anchors @ np.vstack([positives, *negatives]).T / 0.3, axis=1).diagonal()
    backwards = log_softmax(positives @ anchors.T / 0.3, axis=1).diagonal()
    return -(forwards.mean() + backwards.mean()) / 2


@pytest.mark.parametrize("has_photos", [True, False])
@pytest.mark.parametrize("has_negatives", [True, False])
def test_the_loss_matches_photos_with_each_view_and_topology_with_the_others(has_photos, has_negatives):
    *views, photos, spectral = np.random.default_rng(0).normal(size=(5, 9, 6)).astype(np.float32)
    model = CityGarner(Shape(6, 6, WEIGHTS, hidden_dim=8, contrast_dim=4))
    tensors = dict(zip(VIEWS, map(torch.tensor, views), strict=True))
    loss = model(Batch(tensors, torch.tensor(photos), has_photos, torch.tensor(spectral) if has_negatives else None))

    weights = {name: value.numpy() for name, value in model.state_dict().items()}
    topology, diffusion, similarity = (encoded(weights, "map_encoder", rows) for rows in views)
    look = encoded(weights, "photo_encoder", photos)
    negatives = [encoded(weights, "map_encoder", spectral)] * has_negatives
    with_photos = infonce(look, topology, []) + 0.7 * infonce(look, diffusion, [])
    with_photos += 0.4 * infonce(look, similarity, negatives)
    dual = 0.7 * infonce(topology, diffusion, []) + 0.4 * infonce(topology, similarity, negatives)
    assert loss.item() == pytest.approx(has_photos * with_photos + 0.1 * dual, rel=1e-5)
    loss.backward()
    assert all(value.grad is not None for value in model.parameters())


@pytest.fixture(scope="module")
def prepared(trained, tmp_path_factory):
    city = copy_of(trained, tmp_path_factory.mktemp("prepared"))
    inputs = city_inputs(ROADS.required(city), GRAPHS.required(city), "none", INPUTS.required(city), GARNER)
    basis = TRAIN.read_model(city.store, city.name).basis
    return city, inputs, method.prepare(InProcessExecutor(city.stage("train")), inputs, basis)


def stacked(city, files, name):
    return np.concatenate([city.read_arrays(file)[name] for file in files]).astype(np.float32)


def test_the_views_of_shards_are_the_means_over_the_papers_three_graphs(prepared):
    city, inputs, made = prepared
    assert len(inputs.roads) > 3
    components = Components(city.read_arrays(made.file("basis")))
    own = components.to_encode(stacked(city, made.tables["blocks"], "components"))
    assert own.var(axis=0).mean() == pytest.approx(1, abs=0.01)
    assert list(inputs.graphs) == list(VIEWS)
    for view, shards in inputs.graphs.items():
        graph = ShardedGraph(city, shards).whole().toarray()
        means = graph / graph.sum(axis=1, keepdims=True) @ own
        expected = (own + means) / 2 if view == "topology" else means
        np.testing.assert_allclose(stacked(city, made.tables["views"], view), expected, atol=0.02)


def test_training_draws_just_the_roads_with_photos_and_their_spectral_negatives(prepared, monkeypatch):
    city, inputs, made = prepared
    monkeypatch.setattr(sampling, "DROPOUT", 0)
    sampler = method.new_sampler(city, inputs, made, Settings(sample_size=64, negative_degree=6), CPU)
    has_photos = stacked(city, made.tables["blocks"], "own_photos").any(axis=1)
    assert has_photos.sum() == inputs.roads_with_photos < len(has_photos)
    drawn = {row.tobytes() for step in range(150) for row in sampler(step, 0).views["topology"].numpy()}
    assert drawn == {row.tobytes() for row in stacked(city, made.tables["views"], "topology")[has_photos]}

    # Each negative is the mean of seven of the batch's rows, and each row is in seven negatives.
    graph, batch = sampler._negative_graph, sampler(0, 0)
    assert np.bincount(graph.ravel()).tolist() == [7] * 64
    torch.testing.assert_close(batch.spectral_negatives, batch.views["topology"][graph].mean(dim=1))
    assert method.new_sampler(city, inputs, made, Settings(ablation="sns"), CPU)(0, 0).spectral_negatives is None


def test_a_worker_holds_a_few_chunks_of_any_number_and_draws_all_roads_evenly(monkeypatch):
    monkeypatch.setattr(sampling, "DROPOUT", 0)
    sizes, read = np.resize([10, 30], 400), []

    def read_chunk(number):
        read.append(number)
        rows = np.full((sizes[number], 1), number, np.float32)
        return {"topology": rows, "photos": rows, "weights": np.ones(len(rows))}

    def new_sampler():
        options = {"negative_graph": None, "has_photos": True, "sample_size": 64, "seed": 0, "device": CPU}
        return sampling.RoadSampler(Shape(1, 1, {"topology": 1}), read_chunk, chunk_roads=sizes, **options)

    sampler = new_sampler()
    assert not read
    drawn = [sampler(step, 0).photos.long().ravel() for step in range(1200)]
    assert max(len(batch.unique()) for batch in drawn) == sampling.HELD_CHUNKS
    assert sampler._read_chunk.cache_info().currsize <= sampling.HELD_CHUNKS + 4
    assert len(read) <= sampling.HELD_CHUNKS + 1200 / 4
    assert (torch.cat(drawn) % 2).float().mean() == pytest.approx(0.75, abs=0.06)
    assert torch.equal(new_sampler()(777, 0).photos.long().ravel(), drawn[777])
    assert set(sampler(777, 1).photos.long().ravel().tolist()) != set(drawn[777].tolist())


def test_the_pretrained_network_is_in_the_model_as_it_came(trained):
    model = TRAIN.read_model(trained.store, "town")
    assert (model.card["recipe"], list(model.card["shape"]["view_weights"])) == ("garner", sorted(VIEWS))
    shipped = read_model_file(SHIPPED_MODEL).tensors()
    np.testing.assert_array_equal(model.tensors()["basis.pretrained.second.weight"], shipped["second.weight"])


def photos_of_classes(streets, rng):
    """A photo at the middle of each street. Its first value tells main roads apart, and the others are noise."""
    middles = streets.interpolate(0.5, normalized=True)
    vectors = rng.normal(size=(len(streets), 24)).astype(np.float32)
    vectors[:, 0] = 3 * (streets["highway"] == "primary") + vectors[:, 0] / 3
    return pd.DataFrame({"id": range(len(streets)), "lon": middles.x, "lat": middles.y, "embedding": list(vectors)})


@pytest.mark.filterwarnings("ignore:Geometry is in a geographic CRS")
def test_with_no_option_garner_is_trained_and_a_photo_finds_its_road(garner, tmp_path):
    streets, rng = street_grid(14, spacing_m=200), np.random.default_rng(0)
    photos = photos_of_classes(streets, rng)
    build_city("town", streets, images=photos, store=tmp_path)
    city = CityStore(str(tmp_path), "town")
    losses = city.read_tables(TRAIN.required(city).losses)["loss"].to_numpy()
    assert len(losses) == 150
    assert losses[-10:].mean() < losses[:10].mean() - 0.3

    again = [vector + rng.normal(0, 0.7, 24).astype(np.float32) for vector in photos["embedding"]]
    photos.assign(id=photos["id"] + 1000, embedding=again).to_parquet(tmp_path / "queries.parquet")
    options = ["--queries", tmp_path / "queries.parquet", "--set", "evaluate.random_splits=1"]
    results = garner("evaluate", "--store", tmp_path, *options, "--set", "evaluate.spatial_splits=1")["cities"][0]
    recall = {
        r["method"]: r["mean"] for r in results["results"] if (r["metric"], r["split"]) == ("recall_at_10", "random")
    }
    assert recall["embeddings"] > 0.9 * recall["pooled photos"] > 3 * recall["attributes"]


def test_the_photos_share_follows_the_share_of_roads_that_have_some():
    rng = np.random.default_rng(0)
    widths = {"components": 20, "place": 128, "photos": 8, "own_photos": 8}
    blocks = {name: rng.normal(size=(600, width)).astype(np.float32) for name, width in widths.items()}

    def share_of_photos(coverage):
        has_photos = (np.arange(600) < 600 * coverage)[:, None]
        given = (
            blocks
            | {name: blocks[name] * has_photos for name in ("photos", "own_photos")}
            | {"coverage": 0.6 * has_photos}
        )
        embedder = Embedder.fit(given, 64, 0)
        vectors = embedder(given)
        without = embedder(given | {name: 0 * given[name] for name in ("photos", "own_photos")})
        return (vectors - without).var(axis=0).sum() / vectors.var(axis=0).sum()

    assert share_of_photos(0.02) < 0.05 < share_of_photos(0.2) < 0.3 < share_of_photos(1)


def test_a_larger_city_takes_more_steps():
    assert GARNER.steps_for(10**6, 1000) < GARNER.steps_for(10**6, 30_000) < GARNER.steps_for(10**6, 10**6)


@pytest.mark.parametrize(
    ("options", "views", "has_photos"),
    [
        (["--set", "train.diffusion_weight=0"], ["similarity", "topology"], True),
        (["--set", "train.ablation=sns-aug-svi"], ["diffusion", "topology"], False),
    ],
)
@pytest.mark.quick(1)
def test_a_part_that_is_left_out_is_not_in_the_model(garner, trained, tmp_path, options, views, has_photos):
    garner("train", "--store", copy_of(trained, tmp_path).store, *options)
    shape = TRAIN.read_model(str(tmp_path), "town").card["shape"]
    assert (sorted(shape["view_weights"]), shape["photo_dim"] > 0) == (views, has_photos)
    assert np.isfinite(open_city("town", tmp_path).vectors()).all()


@pytest.mark.slow
def test_cities_with_different_kinds_of_input_share_a_model(garner, trained, tmp_path):
    copy_of(trained, tmp_path)
    street_grid(9, seed=5).assign(width=lambda streets: streets.u).to_file(tmp_path / "village.gpkg")
    village = ["--store", tmp_path, "--city", "village"]
    sources = ["--roads", tmp_path / "village.gpkg", "--no-images", "--road-column", "width"]
    assert "Add --without columns" in garner("train", *village, *sources, "--model", "town", fails=True)
    garner("train", *village, *sources, "--with-city", "town", "--steps", 10, "--recipe", "garner")
    card, vectors = TRAIN.required(CityStore(str(tmp_path), "village")).card, open_city("village", tmp_path).vectors()
    assert {"columns", "photos"} < set(card["kinds"])
    assert card["encoder_id"] == TRAIN.required(trained).encoder_id

    garner("export", *village, "--table", "model", "--out", tmp_path / "model.safetensors")
    garner("train", *village, "--model", tmp_path / "model.safetensors")
    np.testing.assert_array_equal(open_city("village", tmp_path).vectors(), vectors)
    garner("train", "--store", tmp_path, "--city", "town", "--model", "village")
    assert open_city("town", tmp_path).vectors().std(axis=0).all()


@pytest.mark.slow
def test_withheld_photos_do_not_come_back_through_the_similarity_graph(garner, trained, tmp_path):
    found = []
    for number, options in enumerate([[], ["--set", "graphs.radius_m=20"]]):
        store = copy_of(trained, tmp_path / str(number)).store
        garner("train", "--store", store, "--without", "photos", "--recipe", "garner", *options)
        found.append(open_city("town", store).vectors())
    np.testing.assert_array_equal(*found)
