import shutil
from unittest import mock

import geopandas as gpd
import numpy as np
import open_clip
import pandas as pd
import pytest
import shapely
import torch
from PIL import Image
from scipy.spatial.distance import cdist, pdist
from sklearn.metrics import roc_auc_score

from garner_ray import GarnerError, open_city
from garner_ray.analysis.search.queries import read_located_photos
from tests.made_up import copy_of, picture, table_of


@pytest.fixture(scope="module")
def city(trained):
    return open_city("town", trained.store)


@pytest.mark.parametrize("min_distance_m", [0, 900, 10**6])
@pytest.mark.quick(1)
def test_road_search_equals_brute_force(city, min_distance_m):
    roads = city.embeddings().to_crs(3879)
    for row in (0, 77, len(roads) - 1):
        found = city.search(road=roads["road_id"][row], top=8, min_distance_m=min_distance_m, distinct=False)
        roads["score"] = 1 - cdist(city.vectors(), city.vectors()[[row]], "cosine")[:, 0]
        roads["distance_m"] = roads.distance(roads.geometry[row])
        others = roads.drop(row).set_index("road_id")
        expected = others[others["distance_m"] >= min_distance_m].nlargest(8, "score")
        np.testing.assert_allclose(found["score"], expected["score"], atol=1e-5)
        np.testing.assert_allclose(found["score"], others["score"][found["road_id"]], atol=1e-5)
        np.testing.assert_allclose(found["distance_m"], others["distance_m"][found["road_id"]], atol=0.05)


def test_other_places_come_first_and_each_once(city):
    roads = city.embeddings().to_crs(3879)
    asked = roads.loc[[40, 41, 42]]
    query = asked["length_m"].to_numpy() @ [vector / np.linalg.norm(vector) for vector in asked["embedding"]]
    roads["score"] = 1 - cdist(city.vectors(), [query], "cosine")[:, 0]
    taken = list(asked.index)
    for row, road in roads.sort_values("score", ascending=False).iterrows():
        if roads.loc[taken].distance(road.geometry).min() > 100 and road["name"] not in set(roads["name"][taken]):
            taken.append(row)
    expected = list(roads["road_id"][taken[3:]])
    assert list(city.search(road=asked, top=len(expected))["road_id"]) == expected
    everything = city.search(road=list(asked["road_id"]), top=10**6)
    assert list(everything["road_id"][: len(expected)]) == expected
    assert sorted(everything["road_id"]) == sorted(roads["road_id"].drop(asked.index))


def test_a_route_is_the_roads_along_it(city, tmp_path):
    roads = city.embeddings()
    asked = roads[roads["name"].isin(["Street 20", "Street 21"])]
    route = asked[["geometry"]].to_crs(3879).translate(3, 3)
    route.to_file(tmp_path / "route.geojson")
    asked[["road_id"]].assign(route="a").to_csv(tmp_path / "route.csv", index=False)
    route.to_crs(4326).to_frame("geometry").to_csv(tmp_path / "lines.csv", index=False)
    expected = list(city.search(road=asked)["road_id"])
    for given in (route, *(tmp_path / name for name in ("route.geojson", "route.csv", "lines.csv"))):
        assert list(city.search(route=given)["road_id"]) == expected
    assert list(city.search(queries=tmp_path / "route.csv")["road_id"]) == expected


def test_a_training_photo_finds_itself_first_and_then_other_places(garner, city, trained, town, tmp_path):
    matches, images = (table_of(trained, name).to_pandas() for name in ("matches", "images"))
    places = gpd.points_from_xy(images["lon"], images["lat"], crs=4326).to_crs(3879)
    places = dict(zip(images["image_id"], zip(places.x, places.y, strict=True), strict=True))
    found = city.search(queries=town / "photos.csv", top=5)
    first = found[(found["rank"] == 1) & found["query"].isin(matches["image_id"])]
    assert (first["image_id"] == first["query"]).mean() > 0.9
    paired = found.merge(matches, how="left")
    np.testing.assert_allclose(
        paired["distance_m"], paired["image_id"].map(matches.groupby("image_id")["distance_m"].min())
    )
    assert min(pdist([places[name] for name in ids]).min() for _, ids in found.groupby("query")["image_id"]) > 49.9

    shutil.copy(town / "photos/3.png", tmp_path)
    (tmp_path / "broken.jpg").write_text("no picture")
    results = garner("search", "--store", trained.store, "--queries", tmp_path, "--top", 5)["results"]
    assert [row["road_id"] for row in results] == list(found[found["query"] == "003"]["road_id"])


@pytest.mark.slow
def test_a_confidence_is_given_only_from_photos_like_the_queries(garner, city, trained, town, tmp_path):
    assert city.search(photo=town / "photos/3.png")["confidence"].isna().all()
    where = ["search", "--store", trained.store, "--photo", town / "photos/3.png"]
    assert "not among the city's own" in garner(*where, "--calibrate", town / "photos.csv", fails=True)

    swapped = pd.read_csv(town / "photos.csv").rename(columns={"lon": "lat", "lat": "lon"})
    with pytest.raises(GarnerError, match="not swapped"):
        city.search(photo=town / "photos/3.png", calibrate=swapped)

    # Another camera: each of the town's pictures again, mixed with more or less of a strange one.
    photos, rng = pd.read_csv(town / "photos.csv"), np.random.default_rng(0)
    photos = pd.concat([photos] * 4, ignore_index=True)
    for number, row in photos.iterrows():
        Image.blend(picture(row["image_id"]), picture(1000 + number), rng.uniform(0.3, 0.6)).save(
            tmp_path / f"{number}.png"
        )
    photos = photos.assign(image_id=photos.index, path=[f"{number}.png" for number in photos.index])
    photos[:240].to_csv(tmp_path / "known.csv", index=False)
    photos[240:].to_csv(tmp_path / "asked.csv", index=False)
    with mock.patch("garner_ray.api.searching.read_located_photos", wraps=read_located_photos) as reading:
        found = city.search(queries=tmp_path / "asked.csv", calibrate=tmp_path / "known.csv", top=1).to_crs(3879)
    assert reading.call_count == 1
    places = gpd.GeoSeries.from_xy(photos["lon"], photos["lat"], crs=4326)[240:].to_crs(3879)
    is_right = found.distance(places, align=False) <= 50
    assert 0.1 < is_right.mean() < 0.9
    assert found["confidence"].mean() == pytest.approx(is_right.mean(), abs=0.08)
    assert roc_auc_score(is_right, found["confidence"]) > 0.6


def test_text_search_equals_open_clip_over_the_mean_photo_of_each_road(city, trained, tiny_clip):
    clip = open_clip.create_model(f"local-dir:{tiny_clip}").eval()
    with torch.no_grad():
        text = clip.encode_text(open_clip.tokenize(["a street with trees"], 16)).numpy()
    pairs = table_of(trained, "matches").to_pandas().merge(table_of(trained, "images").to_pandas())
    means = pairs.groupby("road_id")["embedding"].apply(lambda vectors: np.mean(list(vectors), axis=0))
    expected = means.map(lambda mean: 1 - cdist([mean], text, "cosine").item())
    found = city.search(text="a street with trees", distinct=False)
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
        ({"text": "a", "top": "5"}, "must be a whole number"),
        ({"text": 5}, "must be text"),
        ({"photo": b"bytes"}, "must be a path"),
        ({"road": 5}, "Give a road_id"),
        ({"road": []}, "Give a road_id"),
        ({"route": shapely.LineString([(0, 0), (1, 1)])}, "No road of town runs"),
        ({"route": shapely.Point(24.91, 60.21)}, "No road of town runs"),
        ({"queries": pd.DataFrame({"path": ["a"], "text": ["b"]})}, "exactly one of the columns"),
        ({"street": "a"}, "unexpected keyword"),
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
