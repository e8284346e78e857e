"""Several cities in one export, one search and one set of street types."""

import json

import geopandas as gpd
import numpy as np
import pandas as pd
import pyarrow.parquet as pq
import pyogrio
import pytest
import shapely
from sklearn.metrics import adjusted_mutual_info_score

import garner_ray
from garner_ray.store.city import CityStore
from garner_ray.store.manifest import checksum
from tests.made_up import street_grid, table_of

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    """Three towns in several shards. `plain` has fewer columns, and the others a column of their own in common."""
    store = tmp_path_factory.mktemp("collection")
    streets = {
        "north": street_grid(9, seed=1).assign(width=3.5, city="Oslo"),
        "south": street_grid(9, lat=40, seed=2).assign(WIDTH="wide"),
        "plain": street_grid(9, lat=20, seed=3).drop(columns="maxspeed"),
    }
    for name, lines in streets.items():
        garner_ray.build_city(name, lines, store=store, settings={"roads.shard_roads": 80})
    (store / "begun").mkdir()
    CityStore(str(store), "begun").write_json("city.json", {"settings": {}})
    return store


def opened(store, *names):
    return [garner_ray.open_city(name, store) for name in names]


def test_one_table_holds_every_city_and_says_what_it_is(garner, store, tmp_path):
    assert garner("export", "--store", store, "--out", tmp_path / "all.parquet")["cities"] == [
        "north",
        "plain",
        "south",
    ]
    assert "no result of train: begun" in garner.log
    assert "not between them" in garner.log
    joined = gpd.read_parquet(tmp_path / "all.parquet")
    for name, rows in joined.groupby("city"):
        (city,) = opened(store, name)
        assert rows["road_id"].tolist() == city.embeddings()["road_id"].tolist()
        np.testing.assert_array_equal(np.stack(rows["embedding"]), city.vectors())
    own = joined.groupby("city")[["width", "city_own"]].first().fillna("").to_numpy().tolist()
    assert own == [["3.5", "Oslo"], ["", ""], ["wide", ""]]

    about = json.loads(pq.read_schema(tmp_path / "all.parquet").metadata[b"garner"])
    assert about["vectors_compare"] is False
    where = ["--store", store, "--city", "north"]
    for ending in ("safetensors", "gpkg", "npz"):
        garner(
            "export",
            *where,
            "--table",
            "model" if ending == "safetensors" else "embeddings",
            "--out",
            tmp_path / f"n.{ending}",
        )
    north = about["cities"][0]
    assert north == json.loads(pyogrio.read_info(tmp_path / "n.gpkg")["layer_metadata"]["garner"])
    assert north == json.loads(str(np.load(tmp_path / "n.npz")["garner"]))
    assert (north["city"], north["recipe"], north["version"]) == ("north", "pretrained", garner_ray.__version__)
    assert north["model"] == checksum((tmp_path / "n.safetensors").read_bytes())
    assert str(store) not in json.dumps(about)


def test_chosen_cities_and_what_cannot_be_joined(garner, store, tmp_path):
    two = ["export", "--store", store, "--city", "south", "--city", "north"]
    garner(*two, "--out", tmp_path / "two.npz")
    garner(*two, "--table", "roads", "--out", tmp_path / "two.gpkg")
    cities = np.load(tmp_path / "two.npz")["city"].tolist()
    assert cities == gpd.read_file(tmp_path / "two.gpkg")["city"].tolist()
    assert cities.count("south") == len(table_of(CityStore(str(store), "south"), "roads"))
    assert "no result" in garner(*two, "--city", "begun", "--out", tmp_path / "x.csv", fails=True)
    assert "which city" in garner(*two, "--out", tmp_path / "x.npy", fails=True)
    assert "one city" in garner(*two, "--table", "graph", "--out", tmp_path / "x.npz", fails=True)


def test_a_search_by_embeddings_equals_brute_force(store):
    north, south = opened(store, "north", "south")
    found = north.search(road=north.embeddings()["road_id"][5], in_cities=[south], distinct=False)
    cosines = south.vectors() @ north.vectors()[5] / np.linalg.norm(south.vectors(), axis=1)
    best = np.argsort(-cosines)[:10]
    assert set(found["compared_by"]) == {"embeddings"}
    assert found["road_id"].tolist() == south.embeddings()["road_id"][best].tolist()
    np.testing.assert_allclose(found["score"], cosines[best] / np.linalg.norm(north.vectors()[5]), atol=1e-5)


def test_all_cities_are_searched_by_what_they_share(garner, store):
    (north,) = opened(store, "north")
    road = north.embeddings().iloc[5]
    command = ["search", "--store", store, "--city", "north", "--all-cities"]
    found = pd.DataFrame(garner(*command, "--road", road["road_id"], "--top", 12)["results"])
    assert "by the inputs that the cities share" in garner.log
    assert set(found["compared_by"]) == {"inputs"}
    assert set(found["city"]) <= {"south", "plain"}
    assert found["score"].is_monotonic_decreasing
    assert not found.duplicated(["city", "name"]).any()
    assert found["highway"][:3].tolist() == [road["highway"]] * 3
    assert "by --road or --route" in garner(*command, "--text", "trees", fails=True)


def overlapping_halves(extract, store):
    """Returns the west of a map, its east, and that east again from a GIS export of three columns."""
    whole = garner_ray.build_city("whole", extract, store=store).embeddings()
    west, south, east, north = whole.total_bounds
    left, right = np.quantile(shapely.get_x(shapely.centroid(whole.geometry.values)), [0.3, 0.7])
    boxes = {"west": (west, south, right, north), "east": (left, south, east, north)}
    halves = [
        garner_ray.build_city(name, extract, store=store, settings={"roads.bbox": ",".join(map(str, box))})
        for name, box in boxes.items()
    ]
    roads = halves[1].embeddings()
    lines = roads[roads["oneway"] | (roads["u"] <= roads["v"])][["name", "highway", "oneway", "geometry"]]
    return *halves, garner_ray.build_city("export", lines, store=store)


def streets_of(roads):
    return pd.Series(shapely.to_wkb(shapely.normalize(roads.geometry.values)), roads.index)


def test_a_road_finds_itself_in_an_overlapping_extract(data, tmp_path):
    west, east, export = overlapping_halves(data / "seattle/city.osm.pbf", tmp_path / "rich")
    # This map has so few buildings that its vectors compare with those of an export that has none.
    sparse, _, sparse_export = overlapping_halves(data / "towns/medea.osm.pbf", tmp_path / "sparse")
    for asking, other in ((west, east), (west, export), (export, west), (sparse, sparse_export)):
        roads = asking.embeddings()
        asked = roads[streets_of(roads).isin(streets_of(other.embeddings()))].sample(100, random_state=0)
        found = asking.search(queries=asked[["road_id"]], in_cities=[other])
        is_itself = streets_of(found) == found["query"].map(streets_of(asked.set_index("road_id")))
        assert is_itself.groupby(found["query"]).any().mean() >= 0.9


def test_types_over_unlike_cities_group_streets_and_not_cities(data, tmp_path):
    first, *others = (
        garner_ray.build_city(name, data / f"towns/{name}.osm.pbf", store=tmp_path)
        for name in ("wurzburg", "ashburn", "atambua")
    )
    roads = first.street_types(7, with_cities=others).roads
    by_class = adjusted_mutual_info_score(roads["type"], roads["highway"])
    assert adjusted_mutual_info_score(roads["type"], roads["city"]) < by_class / 2
