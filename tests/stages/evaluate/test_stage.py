import csv
from dataclasses import replace

import geopandas as gpd
import numpy as np
import pandas as pd
import pytest
import torch

from garner_ray.errors import GarnerError
from garner_ray.evaluation.release import import_release
from garner_ray.geo.lines import measure
from garner_ray.recipes import RECIPES
from garner_ray.recipes.paper import PAPER
from garner_ray.stages.graphs import GRAPHS
from garner_ray.stages.roads import ROADS
from garner_ray.store.city import CityStore
from tests.made_up import copy_of, picture, street_grid, table_of, write_csv

QUICK = ["evaluate.random_splits=2", "evaluate.spatial_splits=1", "evaluate.study_steps=40"]
QUICK = [word for setting in QUICK for word in ("--set", setting)]


def means(summary, metric, split="spatial"):
    return {r["method"]: r["mean"] for r in summary["results"] if (r["metric"], r["split"]) == (metric, split)}


def test_without_labels_every_task_is_skipped_with_its_reason(garner, trained, tmp_path):
    copy_of(trained, tmp_path)
    tasks = garner("evaluate", "--store", tmp_path, "--city", "town")["tasks"]
    for task, option in {"function": "--function", "speed": "--speeds", "retrieval": "--queries"}.items():
        assert option in tasks[task]["skipped"]


@pytest.mark.slow
def test_three_tasks_and_the_studies(garner, trained, town, tmp_path):
    city, roads = copy_of(trained, tmp_path), table_of(trained, "roads").to_pandas()
    roads[["road_id"]].assign(label=roads.highway).to_csv(tmp_path / "function.csv", index=False)
    roads[["u", "v"]].assign(speed=20 + 10 * roads.oneway).to_csv(tmp_path / "speeds.csv", index=False)
    photos = list(csv.DictReader((town / "photos.csv").read_text().splitlines()))[:40]
    for number in range(40):
        picture(number).point(lambda value: 0.97 * value).save(tmp_path / f"{number}.png")
    write_csv(
        tmp_path / "queries.csv", [row | {"image_id": f"q{n}", "path": f"{n}.png"} for n, row in enumerate(photos)]
    )
    options = ["evaluate", "--store", tmp_path, "--city", "town", *QUICK]
    labels = [word for name in ("function", "speeds", "queries") for word in (f"--{name}", tmp_path / f"{name}.csv")]

    summary = garner(*options, *labels)
    assert list(means(summary, "mae")) == [
        "embeddings",
        "attributes",
        "pooled photos",
        "smoothed inputs",
        "all inputs, ridge",
        "all inputs, trees",
        "untrained model",
    ]
    # The labels were made from the attributes, and the queries from the photos.
    assert means(summary, "auroc")["attributes"] == 100
    assert means(summary, "mae", "random")["attributes"] < 0.1
    error_of_the_mean = 10 * (roads.oneway - roads.oneway.mean()).abs().mean()
    assert means(summary, "mae")["pooled photos"] == pytest.approx(error_of_the_mean, rel=0.1)
    assert 0 < means(summary, "mae")["all inputs, trees"] < error_of_the_mean / 5
    assert 0 < means(summary, "mae")["all inputs, ridge"] < error_of_the_mean / 3
    assert "all inputs, trees" not in means(summary, "mrr")
    assert means(summary, "mrr")["pooled photos"] > 2 * means(summary, "mrr")["attributes"]

    studies = [word for name in ("ablations", "graph", "distance", "neighbours") for word in ("--study", name)]
    studied = garner(*options, *studies, "--plot", tmp_path / "sweep.png")
    errors = means(studied, "mae")
    assert errors["paper"] == errors["paper, knn graph"] == errors["paper, euclidean"] == errors["paper, k = 6"]
    assert len(set(errors.values())) == len(errors) - 3
    assert (tmp_path / "sweep.png").read_bytes().startswith(b"\x89PNG")
    assert table_of(city, "embeddings").equals(table_of(trained, "embeddings"))
    assert garner("status", *options[1:5])["stages"]["evaluate"]["state"] == "done"
    assert "are training photos" in garner(*options, "--queries", town / "photos.csv")["tasks"]["retrieval"]["skipped"]


@pytest.fixture
def release(tmp_path):
    """A small release, laid out as the authors' is."""
    streets, rng = street_grid(9, spacing_m=300), np.random.default_rng(0)
    back = streets.assign(u=streets.v, v=streets.u, geometry=streets.reverse())
    edges = gpd.GeoDataFrame(pd.concat([streets, back], ignore_index=True))[["u", "v", "geometry"]].assign(key=0)
    folder = tmp_path / "release/data/nyc"
    (folder / "data_processed/svi_emb").mkdir(parents=True)
    (folder / "task").mkdir()
    edges.to_file(folder / "data_processed/edges.geojson")
    classes = rng.integers(-1, 2, len(edges))
    attributes = np.column_stack([np.eye(3)[classes], measure(np.array(edges.geometry.values))[0] / 300])
    vectors = np.tile(rng.normal(size=(len(streets), 8)) * (rng.random((len(streets), 1)) < 0.8), (2, 1))
    np.savez(folder / "data_processed/road_feat.npz", attributes)
    torch.save(torch.tensor(vectors, dtype=torch.float32), folder / "data_processed/svi_emb/svi_emb_on_road_50.pt")
    np.savez(folder / "task/road_function.npz", classes)
    speeds = np.where(vectors.any(axis=1), 30 + 5 * vectors[:, 0], -1)
    pd.DataFrame({"road_id": edges.index, "speed": speeds}).to_csv(folder / "task/average_speed.csv")
    return folder, edges, attributes, vectors


@pytest.mark.slow
def test_the_authors_release_goes_through_with_its_rows_in_order(garner, release, tmp_path):
    _, edges, attributes, vectors = release
    (tmp_path / "quick.toml").write_text('[evaluate]\nstudies = ["recipes"]\n[train]\nrecipe = "garner"\nsteps = 10')
    options = ["--release", tmp_path / "release", "--store", tmp_path, "--config", tmp_path / "quick.toml", *QUICK]
    (summary,) = garner("paper-tables", *options)["cities"]
    assert means(summary, "auroc")["attributes"] == 100
    assert means(summary, "mae")["pooled photos"] < 0.2

    city = CityStore(str(tmp_path), "nyc-release")
    roads = table_of(city, "roads").to_pandas()
    rows, has_photos = roads.road_id.astype(int), vectors.any(axis=1)
    np.testing.assert_array_equal(roads[["u", "v"]], edges[["u", "v"]].iloc[rows])
    vectors[~has_photos] = vectors[has_photos].mean(axis=0)
    stored = GRAPHS.required(city).features(ROADS.required(city)).rows(city, 0)
    np.testing.assert_allclose(stored, np.hstack([attributes, vectors])[rows], atol=1e-6)


class Payload:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return self.path.touch, ()


def test_a_release_that_is_out_of_order_or_holds_code_is_refused(release, tmp_path):
    folder, edges, attributes, vectors = release
    shuffle, tensor = (
        np.random.default_rng(1).permutation(len(edges)),
        folder / "data_processed/svi_emb/svi_emb_on_road_50.pt",
    )
    damages = [
        (lambda: torch.save(torch.tensor(vectors[shuffle]), tensor), "two directions"),
        (lambda: torch.save(torch.tensor(vectors[1:]), tensor), "rows for"),
        (lambda: torch.save(Payload(tmp_path / "ran"), tensor), "as plain numbers"),
        (lambda: np.savez(folder / "data_processed/road_feat.npz", attributes[shuffle]), "lengths"),
    ]
    for damage, message in damages:
        damage()
        with pytest.raises(GarnerError, match=message):
            import_release(folder, CityStore(str(tmp_path), "c"))
    assert not (tmp_path / "ran").exists()


def test_the_junction_graph_must_agree_with_the_roads(release, tmp_path):
    dgl = pytest.importorskip("dgl", reason="the dgl extra is not installed")
    folder, edges, *_ = release
    path, city = str(folder / "data_processed/nyc_roadnet.bin"), CityStore(str(tmp_path), "c")
    dgl.save_graphs(path, dgl.graph((edges.u.tolist(), edges.v.tolist())))
    assert "evaluate.speeds" in import_release(folder, city)
    dgl.save_graphs(path, dgl.graph((edges.u.tolist()[::-1], edges.v.tolist()[::-1])))
    with pytest.raises(GarnerError, match="other junctions"):
        import_release(folder, city)


@pytest.mark.slow
def test_a_changed_recipe_has_its_models_trained_and_scored_again_and_no_others(garner, trained, tmp_path):
    city, roads = copy_of(trained, tmp_path), table_of(trained, "roads")["road_id"].to_pylist()
    speeds = write_csv(
        tmp_path / "speeds.csv", [{"road_id": name, "speed": 20 + n % 17} for n, name in enumerate(roads)]
    )
    options = ["evaluate", "--store", tmp_path, "--city", "town", "--speeds", speeds, "--study", "distance", *QUICK]

    def models_trained():
        return garner(*options)["stages"]["evaluate"]["ran"], len(city.stage("evaluate").receipt_keys("train_variant"))

    assert (models_trained(), models_trained()) == ((True, 3), (False, 3))
    place = RECIPES.index(PAPER)
    RECIPES[place] = replace(PAPER, version=PAPER.version + 1)
    try:
        assert models_trained() == (True, 5)
    finally:
        RECIPES[place] = PAPER
