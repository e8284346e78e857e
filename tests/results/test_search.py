import csv

import geopandas as gpd
import numpy as np
import open_clip
import pytest
import torch
from scipy.spatial.distance import cdist

from garner_ray import GarnerError, open_city
from tests.made_up import copy_of, table_of


@pytest.fixture(scope="module")
def city(trained):
    return open_city("town", trained.store)


@pytest.mark.parametrize("min_distance_m", [0, 900, 10**6])
def test_road_search_equals_brute_force(city, min_distance_m):
    roads = city.embeddings().to_crs(3879)
    for row in (0, 77, len(roads) - 1):
        found = city.search(road=roads["road_id"][row], top=8, min_distance_m=min_distance_m)
        roads["score"] = 1 - cdist(city.vectors(), city.vectors()[[row]], "cosine")[:, 0]
        roads["distance_m"] = roads.distance(roads.geometry[row])
        others = roads.drop(row).set_index("road_id")
        expected = others[others["distance_m"] >= min_distance_m].nlargest(8, "score")
        np.testing.assert_allclose(found["score"], expected["score"], atol=1e-5)
        np.testing.assert_allclose(found["score"], others["score"][found["road_id"]], atol=1e-5)
        np.testing.assert_allclose(found["distance_m"], others["distance_m"][found["road_id"]], atol=0.05)


def test_a_training_photo_finds_its_roads(city, trained, town):
    roads_of = table_of(trained, "matches").to_pandas().groupby("image_id")["road_id"].agg(set)
    photos = [row for row in csv.DictReader((town / "photos.csv").open()) if row["image_id"] in roads_of]
    hits = [bool(roads_of[row["image_id"]] & set(city.search(photo=town / row["path"])["road_id"])) for row in photos]
    assert np.mean(hits) > 0.8


def test_text_search_equals_open_clip_over_the_mean_photo_of_each_road(city, trained, tiny_clip):
    clip = open_clip.create_model(f"local-dir:{tiny_clip}").eval()
    with torch.no_grad():
        text = clip.encode_text(open_clip.tokenize(["a street with trees"], 16)).numpy()
    pairs = table_of(trained, "matches").to_pandas().merge(table_of(trained, "images").to_pandas())
    means = pairs.groupby("road_id")["embedding"].apply(lambda vectors: np.mean(list(vectors), axis=0))
    expected = means.map(lambda mean: 1 - cdist([mean], text, "cosine").item())
    found = city.search(text="a street with trees")
    np.testing.assert_allclose(found["score"], expected.nlargest(10), atol=1e-5)
    np.testing.assert_allclose(found["score"], expected[found["road_id"]], atol=1e-5)


def test_the_command_prints_and_writes_the_same_roads(garner, city, trained, tmp_path):
    road = city.embeddings()["road_id"][5]
    options = ["--road", road, "--top", 3, "--min-distance-m", 200, "--out", tmp_path / "found.gpkg"]
    printed = [result["road_id"] for result in garner("search", "--store", trained.store, *options)["results"]]
    assert printed == list(city.search(road=road, top=3, min_distance_m=200)["road_id"])
    assert printed == list(gpd.read_file(tmp_path / "found.gpkg")["road_id"])


@pytest.mark.parametrize(
    ("query", "message"),
    [
        ({"road": "nowhere"}, "has no road 'nowhere'"),
        ({"photo": "nowhere.jpg"}, "missing file"),
        ({"photo": __file__}, "not an image"),
        ({"text": " "}, "text is empty"),
        ({"text": "a", "road": "b"}, "exactly one"),
        ({"text": "a", "min_distance_m": 5}, "measured from a road"),
        ({"text": "a", "top": 0}, "at least one"),
    ],
)
def test_a_wrong_query_names_its_cause(city, query, message):
    with pytest.raises(GarnerError, match=message):
        city.search(**query)


@pytest.mark.parametrize(
    ("facts", "message"),
    [
        ({"encoder_id": "folder-other"}, "missing or has changed"),
        ({"encoder": "timm/resnet18", "encoder_id": "timm/resnet18"}, "cannot read text"),
        ({"encoder": "precomputed", "encoder_id": "precomputed"}, "came from a table"),
    ],
)
def test_no_other_encoder_stands_in(trained, tmp_path, facts, message):
    stage = copy_of(trained, tmp_path).stage("train")
    stage.publish(stage.manifest().model_copy(update={"facts": stage.manifest().facts | facts}))
    with pytest.raises(GarnerError, match=message):
        open_city("town", tmp_path).search(text="trees")
