import geopandas as gpd
import numpy as np
import pandas as pd
import pytest
import shapely
from sklearn.linear_model import RidgeCV

from garner_ray import GarnerError
from garner_ray.analysis.survey_design import NOISE, most_informative


def test_each_pick_lowers_the_variance_most_as_brute_force_finds():
    rng = np.random.default_rng(0)
    points = rng.normal(size=(90, 6)) * [5, 3, 2, 1, 1, 0.1] + 7
    picks, left = most_informative(points[:40], points[40:85], points[85:], 12)
    centred = points - points[40:85].mean(axis=0)
    rows = np.column_stack([centred / np.sqrt((centred[40:85] ** 2).sum(axis=1).mean()), np.ones(90)])

    def variance(known):
        return np.trace(rows[40:85] @ np.linalg.inv(np.eye(7) + rows[known].T @ rows[known] / NOISE) @ rows[40:85].T)

    known = list(range(85, 90))
    for pick, share in zip(picks, left, strict=True):
        assert pick == min(set(range(40)) - set(known), key=lambda row: variance([*known, row]))
        known.append(pick)
        assert share == pytest.approx(variance(known) / variance([]))


def test_chosen_streets_teach_more_than_random_ones(two_months):
    city, rng = two_months[2], np.random.default_rng(0)
    vectors, ids = city.vectors(), pd.Index(city.embeddings()["road_id"])
    truths = vectors @ rng.normal(size=(512, 30))

    def score(rows):
        return RidgeCV(np.logspace(-1, 4, 6)).fit(vectors[rows], truths[rows]).score(vectors, truths)

    chosen = score(ids.get_indexer(city.survey(30)["road_id"]))
    assert chosen > max(score(rng.choice(len(ids), 30, replace=False)) for _ in range(10))


def test_a_second_round_avoids_what_the_first_covered(garner, two_months, tmp_path):
    store, _, city, _ = two_months
    roads = city.embeddings()
    labelled = roads[roads["highway"] == "primary"].drop_duplicates("name")
    labelled[["road_id"]].assign(value=1.5).to_csv(tmp_path / "labels.csv", index=False)
    options = ["--budget", 20, "--labels", tmp_path / "labels.csv", "--out", tmp_path / "next.gpkg"]
    printed, written = garner("survey", "--store", store, *options)["streets"], gpd.read_file(tmp_path / "next.gpkg")
    assert [one["road_id"] for one in printed] == list(written["road_id"])
    assert written["name"].nunique() == 20
    assert "primary" not in set(written["highway"])
    assert "primary" in set(city.survey(20)["highway"])


def test_among_takes_ids_or_polygons_in_memory_or_in_files(two_months, tmp_path):
    city = two_months[2]
    roads, area = city.embeddings(), shapely.box(24.9, 60.2, 24.93, 60.215)
    inside = roads[
        shapely.intersects(shapely.line_interpolate_point(roads.geometry.values, 0.5, normalized=True), area)
    ]
    inside[["road_id"]].to_csv(tmp_path / "ids.csv", index=False)
    gpd.GeoSeries([area], crs=4326).to_crs(3879).to_file(tmp_path / "area.gpkg")
    expected = list(city.survey(9, among=list(inside["road_id"]))["road_id"])
    assert set(expected) <= set(inside["road_id"])
    for among in (inside, area, tmp_path / "ids.csv", tmp_path / "area.gpkg"):
        assert list(city.survey(9, among=among)["road_id"]) == expected
    for budget, among in ((0, None), (10_000, None), (5, shapely.box(0, 0, 1, 1)), (5, ["no such road"])):
        with pytest.raises(GarnerError):
            city.survey(budget, among=among)


def test_a_value_that_means_unknown_is_no_label(garner, two_months, tmp_path):
    roads = two_months[2].embeddings()
    is_open = roads["name"].isin(roads["name"].unique()[:6])
    codes = roads["name"].map(dict(zip(roads["name"].unique()[:6], ["NA", "-9999", "77"] * 2, strict=True)))
    values = codes.where(is_open, (roads.index % 9).astype(str))
    roads[["road_id"]].assign(value=values).to_csv(tmp_path / "labels.csv", index=False)
    command = ["survey", "--store", two_months[0], "--labels", tmp_path / "labels.csv"]
    for options, count in (([], 4), (["--unknown", 77], 6)):
        found = garner(*command, *options, "--budget", count)["streets"]
        assert {street["name"] for street in found} <= set(roads["name"][is_open])
        assert f"{count} have no label" in garner(*command, *options, "--budget", count + 1, fails=True)
