import os
import subprocess
import sys
from pathlib import Path

import geopandas as gpd
import nbformat
import networkx as nx
import numpy as np
import pytest
from nbclient import NotebookClient

import garner_ray
from garner_ray.store import files
from tests.made_up import street_grid

EXAMPLE = Path(__file__).parents[2] / "examples/from_roads_to_a_map.ipynb"


def test_the_public_names():
    assert garner_ray.__all__ == [
        "City", "DistrictSplit", "GarnerError", "Prediction", "Predictor", "RoadVectors", "ScoreTable", "Views",
        "build_city", "evaluate", "open_city", "sweep",
    ]  # fmt: skip
    methods = [
        "compare", "diff", "embed", "embeddings", "evaluate", "map", "module", "predict", "runs", "search",
        "street_types", "survey", "vectors", "views",
    ]  # fmt: skip
    assert [name for name in dir(garner_ray.City) if name[0] != "_"] == methods


@pytest.mark.slow
def test_using_a_city_needs_neither_ray_nor_torch(trained, tmp_path):
    script = """
import sys, garner_ray
from garner_ray.cli.main import main
roads = (city := garner_ray.open_city("town")).embeddings()
assert city.predict(roads.set_index("road_id")["maxspeed_kph"]).scores["mae"] > 0
for command in (["search", "--road", roads.road_id[0]], ["export", "--out", "e.csv"], ["report", "--out", "r.html"]):
    assert main(command) == 0
assert not {"ray", "torch"} & set(sys.modules)
"""
    subprocess.run(
        [sys.executable, "-c", script], cwd=tmp_path, env=os.environ | {"GARNER_STORE": trained.store}, check=True
    )


@pytest.mark.slow
def test_the_notebook_goes_through_an_analysts_week(tmp_path):
    notebook = nbformat.read(EXAMPLE, 4)
    NotebookClient(notebook, resources={"metadata": {"path": tmp_path}}).execute()
    shown = [output.get("data", {}) for cell in notebook.cells for output in cell.get("outputs", [])]
    assert sum("<iframe" in one.get("text/html", "") for one in shown) == 2
    assert any("removed" in one.get("text/plain", "") and "Fabianinkatu" in one["text/plain"] for one in shown)


def test_a_frame_and_a_graph_give_the_roads_of_their_files_with_their_own_columns(garner, tmp_path):
    streets = street_grid(6, spacing_m=500).assign(fid=7, Score=lambda f: f["u"] * 0.5, **{"=ward": "=1"})
    streets["tags"] = [["a"] if u % 2 else "b" for u in streets["u"]]
    settings = {"train.steps": 0}
    city = garner_ray.build_city("frame", streets.to_crs(3879), store=tmp_path, settings=settings)
    roads = city.embeddings()
    assert len(roads) == len(streets) + (~streets["oneway"]).sum()
    assert dict(zip(roads["name"], roads["Score"], strict=True)) == dict(streets[["name", "Score"]].to_numpy())
    assert city.search(road=roads["road_id"][0]).filter(like="core").columns.tolist() == ["score", "Score_own"]
    for table, name in (("embeddings", "a.gpkg"), ("inputs", "b.parquet"), ("roads", "c.csv")):
        garner("export", "--store", tmp_path, "--table", table, "--out", tmp_path / name)
        written = (gpd.read_parquet if table == "inputs" else gpd.read_file)(tmp_path / name)
        assert list(written["Score"].astype(float)) == list(roads["Score"])
        assert set(written["fid_own"].astype(int)) == {7}
    assert set(written["'=ward"]) == {"'=1"}

    speeds = streets[["geometry"]].assign(speed=20 + 10 * (streets["highway"] == "primary") + streets["u"] / 9)
    scores = city.evaluate(speeds=speeds, settings={"evaluate.random_splits": 0, "evaluate.spatial_splits": 1})
    assert {"embeddings", "attributes"} <= set(scores.query("task == 'speed'")["method"])
    labelled = city.predict(speeds).roads
    np.testing.assert_allclose(labelled["label"], labelled["name"].map(speeds["speed"].set_axis(streets["name"])))

    graph = nx.MultiDiGraph(crs="epsg:4326")
    for road in roads.itertuples():
        ends = zip((road.u, road.v), road.geometry.coords, strict=True)
        graph.add_nodes_from((node, {"x": x, "y": y}) for node, (x, y) in ends)
        graph.add_edge(road.u, road.v, highway=[road.highway, "service"], oneway=road.oneway, score=road.Score)
    again = garner_ray.build_city("graph", graph, store=tmp_path, settings=settings).embeddings()
    assert (
        again[["road_id", "highway", "score"]].to_numpy().tolist()
        == roads[["road_id", "highway", "Score"]].to_numpy().tolist()
    )


@pytest.mark.parametrize(
    "call",
    [
        lambda city: garner_ray.open_city(None),
        lambda city: garner_ray.build_city("a", [1, 2]),
        lambda city: garner_ray.build_city("a", street_grid(2), settings={"steps": 1}),
        lambda city: city.predict(),
        lambda city: city.predict([1, 2, 3]),
        lambda city: city.predict({"a": 1}, coverage="90%"),
        lambda city: city.predict(city.embeddings()[["road_id", "length_m"]], without="lane"),
        lambda city: city.evaluate(speeds=5),
        lambda city: city.diff(5),
        lambda city: city.survey("ten"),
        lambda city: city.survey(5, among=3.5),
        lambda city: city.street_types(with_cities=city),
        lambda city: city.embed([1, 2]),
        lambda city: city.embed(None),
        lambda city: city.embed([]),
        lambda city: city.embed(city.embeddings()[["name"]]),
        lambda city: city.embed(city.embeddings(), trace_by="name"),
        lambda city: city.compare("a", "b"),
        lambda city: city.runs(colum="lanes"),
        lambda city: city.map(3),
        lambda city: city.map().save("map.png"),
        lambda city: garner_ray.Predictor.load("absent.json"),
    ],
)
def test_wrong_arguments_raise_our_error(trained, call, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(garner_ray.GarnerError):
        call(garner_ray.open_city("town", trained.store))


def test_a_store_on_s3_gives_the_same_answers(garner, trained, bucket):
    for name in files.walk(trained.uri()):
        if "receipts" not in name and not name.startswith("images"):
            files.write(f"{bucket}/town/{name}", files.read(trained.uri(name)))
    local, remote = (garner_ray.open_city("town", store) for store in (trained.store, bucket))
    np.testing.assert_array_equal(remote.vectors(), local.vectors())
    assert remote.search(text="trees").equals(local.search(text="trees"))
    for command, name in (("report", "map.html"), ("export", "roads.gpkg")):
        assert files.info(garner(command, "--store", bucket, "--out", f"{bucket}/{name}")["out"]).size > 10_000


def test_an_unknown_city_gets_the_nearest_name(trained):
    with pytest.raises(garner_ray.GarnerError, match="Did you mean 'town'"):
        garner_ray.open_city("towm", trained.store)
