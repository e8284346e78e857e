"""Stores that a release wrote. They are never written again: a new format version adds one of its own.

`format-1.tar.gz` holds a synthetic town, from `street_grid(5)` and 60 random image vectors, and `expected.npz`,
which `garner export` wrote from it at the time. `encoded-photos-1.tar.gz` holds 12 drawn pictures, their
table, a store in which ResNet-18 encoded them, and its exported images. `masked-with-photos-1.tar.gz` holds a town from
`street_grid(4)`, 11 drawn pictures, a store with the masked recipe's model, and its exported images and embeddings.
Three of those pictures are 2:1, and all three were taken for panoramas, though only `panorama.png` is one.
`pretrained-with-predictor-1.tar.gz` holds a town from `street_grid(6)`, 30 random image vectors, a store with the
pretrained recipe's model and a named run, a saved predictor, and the embeddings and predictions that they gave.

Each `release-VERSION.tar.gz` was written by that release's own code, from `street_grid(5)` and 30 random image vectors.
Its store has two cities: `default`, with the release's default recipe, and `paper`. Beside it are their exported models
and embeddings. Release 0.3.0, the first with predictors, adds one for each kind of label, and the table that it gave.
So that the models compress, each of their large tensors was saved as a repetition of its first 1,021 values.
"""

import shutil
from pathlib import Path

import geopandas as gpd
import numpy as np
import pandas as pd
import pyarrow.parquet as pq
import pytest

from garner_ray import Predictor, open_city
from garner_ray.stages.train import TRAIN
from garner_ray.store.city import CityStore
from garner_ray.vision.encoders import Encoder
from garner_ray.vision.pictures import decode
from tests.made_up import picture, table_of, unpack_release

DEFAULT_RECIPES = {"0.1.0": "multiscale", "0.2.0": "masked", "0.3.0": "pretrained"}


@pytest.fixture(params=sorted(Path(__file__).parent.glob("format-*.tar.gz")), ids=lambda path: path.name)
def store(request, tmp_path):
    return unpack_release(request.param.name.removesuffix(".tar.gz"), tmp_path)


def test_an_old_store_opens_whole_and_needs_no_work(garner, store):
    assert not any(stage["ran"] for stage in garner("run", "--store", store, "--city", "town")["stages"].values())
    city, expected = open_city("town", store), np.load(store / "expected.npz")
    assert list(city.embeddings()["road_id"]) == list(expected["road_id"])
    np.testing.assert_array_equal(city.vectors(), expected["embedding"])
    assert garner("export", "--store", store, "--table", "images", "--out", store / "images.csv")["rows"] == 60
    for table in ("roads", "matches", "cells", "graph"):
        name = "graph.npz" if table == "graph" else f"{table}.parquet"
        assert garner("export", "--store", store, "--table", table, "--out", store / name)["rows"] > 0
    for command in (["report"], ["types"], ["survey", "--budget", 3], ["diff", "--since", "current"]):
        assert garner(*command, "--store", store, "--out", store / "map.html")["out"]


def test_an_old_city_keeps_its_recipe_until_another_is_chosen(garner, store):
    command = ["train", "--store", store, "--city", "town", "--steps", 0]
    assert "The multiscale recipe only embeds" in garner(*command, "--seed", 1, fails=True)
    assert not garner("run", "--store", store, "--city", "town")["stages"]["train"]["ran"]
    garner(*command, "--set", "train.recipe=")
    assert TRAIN.required(CityStore(str(store), "town")).card["recipe"] == "garner"


def test_a_pretrained_store_its_named_run_and_its_predictor_open_whole(garner, tmp_path):
    store, expected = (
        unpack_release("pretrained-with-predictor-1", tmp_path) / "store",
        np.load(tmp_path / "expected.npz"),
    )
    where = ["--store", store, "--city", "town"]
    assert not garner("export", *where, "--out", tmp_path / "roads.parquet")["out_of_date"]
    assert not any(stage["ran"] for stage in garner("run", *where)["stages"].values())
    for run in (None, "first"):
        np.testing.assert_array_equal(open_city("town", store, run=run).vectors(), expected["embedding"])
    predicted = Predictor.load(tmp_path / "predictor.json").predict(open_city("town", store))
    np.testing.assert_allclose(predicted.roads["prediction"], expected["prediction"], atol=1e-3)

    shutil.copytree(store / "town", store / "twin", ignore=shutil.ignore_patterns("train"))
    garner("train", "--store", store, "--city", "twin", "--model", "town")
    np.testing.assert_allclose(open_city("twin", store).vectors(), expected["embedding"], atol=1e-3)
    gpd.read_file(tmp_path / "roads.geojson")[1:].to_file(tmp_path / "later.geojson")
    updated = garner("run", *where, "--roads", tmp_path / "later.geojson")
    assert (updated["stages"]["train"]["recipe"], "kept_model_of" in updated) == ("pretrained", True)


@pytest.mark.parametrize("city", ["default", "paper"])
@pytest.mark.parametrize("version", DEFAULT_RECIPES)
def test_each_releases_store_opens_whole_and_its_model_embeds_as_it_did(garner, tmp_path, version, city):
    store = unpack_release(f"release-{version}", tmp_path) / "store"
    expected = np.load(tmp_path / "expected.npz")
    where = ["--store", store, "--city", city]
    np.testing.assert_array_equal(open_city(city, store).vectors(), expected[city])
    assert garner("export", *where, "--table", "images", "--out", tmp_path / "images.csv")["rows"] == 30

    stages = garner("run", *where)["stages"]
    recipe = DEFAULT_RECIPES[version] if city == "default" else "paper"
    assert stages["train"]["recipe"] == recipe
    assert not stages["build-graphs"]["ran"]
    # The inputs have gained columns since 0.2.0, so the city whose model reads them is embedded again.
    assert stages["train"]["ran"] == (recipe == "masked")
    upgraded = open_city(city, store)
    assert upgraded.runs()["model"].nunique() == 1
    assert list(upgraded.embeddings()["road_id"]) == list(expected["road_id"])
    np.testing.assert_allclose(upgraded.vectors(), expected[city], atol=1e-5)

    sources = ["--roads", tmp_path / "roads.geojson", "--images", tmp_path / "photos.parquet"]
    garner("run", "--store", store, "--city", "new", *sources, "--model", tmp_path / f"{city}.safetensors")
    np.testing.assert_allclose(open_city("new", store).vectors(), expected[city], atol=1e-3)


@pytest.mark.parametrize("kind", ["numbers", "classes", "counts"])
def test_an_old_predictor_gives_the_predictions_and_uncertainty_that_it_gave(tmp_path, kind):
    store = unpack_release("release-0.3.0", tmp_path) / "store"
    expected = pd.read_csv(tmp_path / f"{kind}.csv")
    Predictor.load(tmp_path / f"{kind}.json").save(tmp_path / "saved_again.json")
    for name in (f"{kind}.json", "saved_again.json"):
        predicted = Predictor.load(tmp_path / name).predict(open_city("default", store))
        assert predicted.kind == kind
        pd.testing.assert_frame_equal(predicted.roads[list(expected)], expected, check_dtype=False, atol=1e-4)


def test_an_old_model_gives_the_embeddings_that_it_gave(garner, store):
    shutil.copytree(store / "town", store / "twin", ignore=shutil.ignore_patterns("train"))
    garner("train", "--store", store, "--city", "twin", "--model", "town")
    np.testing.assert_allclose(
        open_city("twin", store).vectors(), np.load(store / "expected.npz")["embedding"], atol=1e-5
    )


@pytest.mark.slow
def test_an_old_stores_photos_are_not_encoded_again(garner, tmp_path):
    unpack_release("encoded-photos-1", tmp_path)
    (tmp_path / "photos/3.png").unlink()
    picture(12).save(tmp_path / "photos/12.png")
    with (tmp_path / "photos.csv").open("a") as table:
        table.write("12,photos/12.png,24.912,60.2\n")
    where = ["--store", tmp_path / "store", "--city", "town"]
    counts = garner("embed-svi", *where, "--images", tmp_path / "photos.csv")["stages"]["embed-svi"]["counts"]
    assert (counts["reused"], counts["encoded"]) == (12, 1)
    garner("export", *where, "--table", "images", "--out", tmp_path / "now.parquet")
    now, then = (pq.read_table(tmp_path / name).to_pylist() for name in ("now.parquet", "expected.parquet"))
    assert [row for row in then if row not in now] == []


@pytest.fixture
def project(tmp_path):
    return unpack_release("masked-with-photos-1", tmp_path)


def test_a_store_with_a_masked_model_opens_whole_without_its_sources(garner, project):
    store, expected = project / "store", np.load(project / "expected.npz")
    shutil.rmtree(project / "photos")
    for source in ("photos.csv", "roads.geojson"):
        (project / source).unlink()
    np.testing.assert_array_equal(open_city("town", store).vectors(), expected["embedding"])
    assert not any(stage["ran"] for stage in garner("run", "--store", store, "--city", "town")["stages"].values())
    shutil.copytree(store / "town", store / "twin", ignore=shutil.ignore_patterns("train"))
    garner("train", "--store", store, "--city", "twin", "--model", "town")
    np.testing.assert_allclose(open_city("twin", store).vectors(), expected["embedding"], atol=1e-5)


@pytest.mark.slow
def test_an_old_masked_model_is_kept_when_its_map_changes(garner, project):
    store, before = project / "store", open_city("town", project / "store").embeddings()
    gpd.read_file(project / "roads.geojson")[1:].to_file(project / "later.geojson")
    garner("run", "--store", store, "--city", "town", "--roads", project / "later.geojson")
    city = open_city("town", store)
    assert city.runs()["model"].nunique() == 1
    assert set(city.diff().query("change == 'removed'")["earlier_road_id"]) == set(before["road_id"]) - set(
        city.embeddings()["road_id"]
    )


def vectors_of(table):
    return {row["image_id"]: row["embedding"] for row in table.to_pylist()}


@pytest.mark.slow
def test_a_flat_photo_that_was_taken_for_a_panorama_is_encoded_again_where_it_is_at_hand(garner, project):
    (project / "photos/deleted.png").rename(project / "deleted.png")
    where = ["embed-svi", "--store", project / "store", "--city", "town"]
    counts = garner(*where, "--images", project / "photos.csv")["stages"]["embed-svi"]["counts"]
    assert (counts["images"], counts["encoded"], counts["kept"]) == (11, 1, 1)
    now = vectors_of(table_of(CityStore(str(project / "store"), "town"), "images"))
    then, encoder = vectors_of(pq.read_table(project / "images.parquet")), Encoder("timm/resnet18.a1_in1k")
    assert [name for name in then if then[name] != now[name]] == ["flat"]
    (right,) = encoder.encode(decode((project / "photos/flat.png").read_bytes(), encoder.framing, is_panorama=False))
    assert np.corrcoef(now["flat"], right)[0, 1] > 0.999 > np.corrcoef(then["flat"], right)[0, 1]
    assert not garner(*where)["stages"]["embed-svi"]["ran"]
    (project / "deleted.png").rename(project / "photos/deleted.png")
    assert garner(*where)["stages"]["embed-svi"]["counts"]["encoded"] == 1


@pytest.mark.slow
def test_an_upgrade_alone_has_the_photos_reviewed(garner, project):
    where = ["--store", project / "store", "--city", "town"]
    assert garner("status", *where)["stages"]["embed-svi"]["why"] == "garner-ray's method changed"
    assert garner("embed-svi", *where)["stages"]["embed-svi"]["counts"]["encoded"] == 2


@pytest.mark.slow
def test_the_vectors_of_an_encoder_that_was_pooled_wrongly_are_all_made_again(garner, project, monkeypatch):
    monkeypatch.setattr("garner_ray.vision.weights.vectors_have_changed", lambda name: True)
    (project / "photos/deleted.png").unlink()
    where = ["embed-svi", "--store", project / "store", "--city", "town", "--images", project / "photos.csv"]
    assert garner(*where)["stages"]["embed-svi"]["counts"] == {"images": 10, "rejected": 1, "encoded": 10, "reused": 0}
