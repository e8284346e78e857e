import shutil

import geopandas as gpd
import h3
import numpy as np
import pandas as pd
import pytest
import shapely
from sklearn.ensemble import HistGradientBoostingRegressor

from garner_ray import GarnerError, open_city
from garner_ray.probes.scoring import road_districts, spatial_folds
from tests.analysis.plain_city import PlainCity, hidden_roads, predicted
from tests.made_up import copy_of


@pytest.fixture(scope="module")
def plain_city():
    return PlainCity()


@pytest.mark.parametrize(("coverage", "given"), [(0.5, "roads"), (0.9, "roads"), (0.9, "districts")])
@pytest.mark.quick(1)
def test_intervals_cover_what_they_claim_and_widen_with_the_noise(plain_city, coverage, given):
    rng, vectors = np.random.default_rng(1), plain_city.vectors
    given = np.s_[::5] if given == "roads" else pd.factorize(road_districts(plain_city.table))[0] % 4 == 0
    noise = np.exp(0.4 * vectors[:, 1])
    truth = 30 + 4 * vectors[:, 0] + noise * rng.normal(size=len(vectors))
    result = predicted(plain_city, truth, given, coverage)
    hidden = result.roads.assign(truth=truth, noise=noise)[result.roads["label"].isna()]
    assert hidden["truth"].between(hidden["lower"], hidden["upper"]).mean() == pytest.approx(coverage, abs=0.04)
    assert hidden["uncertainty"].corr(hidden["noise"]) > 0.7
    assert (result.warnings, hidden["outside"].any(), next(iter(result.importance))) == ([], False, "embedding")
    margin = result.comparison.query("gap == 'districts'")["margin"].iloc[0]
    error = (hidden["prediction"] - hidden["truth"]).abs().mean()
    assert result.scores["mae"] - margin == pytest.approx(error, rel=0.1)
    assert 0 < margin < 0.15 * error
    districts = pd.Series(road_districts(plain_city.table)[given]).groupby(plain_city.ways[given])
    labels, folds = truth[given], spatial_folds(districts.transform(lambda of_way: of_way.mode()[0]).to_numpy(), 0)
    errors = np.concatenate([np.abs(labels[test] - labels[~test].mean()) for test in folds])
    assert result.scores["baseline_mae"] - margin == pytest.approx(errors.mean(), rel=1e-4)


@pytest.mark.slow
def test_it_beats_trees_where_a_way_shares_its_label_and_is_honest_about_other_ways(plain_city):
    rng, roads = np.random.default_rng(2), plain_city.roads
    truth = 20 + 3 * roads["lanes"].to_numpy(float) + 5 * rng.normal(size=len(roads))[plain_city.ways]
    truth += rng.normal(size=len(roads))
    is_given = rng.random(len(roads)) < 0.3
    result = predicted(plain_city, truth, is_given)
    hidden = hidden_roads(result, truth)
    features = np.column_stack([roads["lanes"], shapely.get_coordinates(shapely.centroid(plain_city.lines))])
    trees = HistGradientBoostingRegressor().fit(features[is_given], truth[is_given]).predict(features[~is_given])
    assert hidden["error"].mean() < 0.7 * np.abs(trees - truth[~is_given]).mean()
    printed = result.comparison.query("method == 'predict'").set_index("gap")["mae"]
    for gap in ("segments", "streets"):
        served = hidden[hidden["gap"] == gap]
        assert served["is_held"].mean() == pytest.approx(0.9, abs=0.04)
        assert printed[gap] == pytest.approx(served["error"].mean(), rel=0.15)
    assert printed["segments"] < printed["streets"] / 2
    assert "nearby labels" not in predicted(plain_city, truth, is_given, without=["nearby"]).importance


@pytest.mark.parametrize(
    ("name", "as_label"),
    [("lanes", lambda lanes: lanes), ("lanes", lambda lanes: 3.25 * lanes), ("highway", lambda word: word.upper()[:2])],
)
@pytest.mark.quick(1)
def test_a_label_that_is_an_input_is_named_and_left_out(plain_city, name, as_label):
    result = predicted(plain_city, plain_city.roads[name].astype(object).map(as_label).to_numpy(), np.s_[::12])
    assert f"--without {name}" in result.warnings[0]
    assert "embedding" not in result.importance
    # Nothing else in this city tells it, so no score may beat chance.
    assert result.scores.get("mae", 1) > 0.9 * result.scores.get("baseline_mae", 0)
    assert result.scores.get("micro_f1", 0) < 45


def test_labels_from_main_roads_alone_warn_and_mark_the_others(plain_city):
    is_main = (plain_city.roads["highway"] == "primary").to_numpy()
    result = predicted(plain_city, plain_city.vectors[:, 0], is_main & (plain_city.ways % 2 == 0))
    assert "unlike the rest" in result.warnings[0]
    assert "highway" in result.warnings[0]
    assert list(result.roads["outside"]) == list(~is_main)


@pytest.mark.slow
def test_counts_never_go_below_zero_and_differences_may(plain_city):
    counts = np.random.default_rng(3).poisson(np.exp(plain_city.vectors[:, 0] - 1))
    assert predicted(plain_city, counts, np.s_[::12]).roads[["prediction", "lower"]].min().tolist() == [0, 0]
    assert predicted(plain_city, counts - 1, np.s_[::12]).roads["lower"].min() < -1


@pytest.mark.slow
def test_another_city_with_the_same_model_gets_the_same_answers(garner, trained, trained_by_paper, tmp_path):
    copy_of(trained, tmp_path)
    shutil.copytree(trained.uri(), tmp_path / "twin")
    shutil.copytree(trained_by_paper.uri(), tmp_path / "other")
    roads = open_city("town", tmp_path).embeddings()
    labels = pd.DataFrame(roads[["road_id"]]).assign(value=np.stack(roads["embedding"])[:, :8].sum(axis=1))
    labels[::2].to_csv(tmp_path / "labels.csv", index=False)
    command = ["predict", "--store", tmp_path, "--city", "town", "--labels", tmp_path / "labels.csv"]
    command += ["--out", tmp_path / "out.csv", "--for-city"]
    assert "--model town" in garner(*command, "other", fails=True)
    garner(*command, "twin")
    written = pd.read_csv(tmp_path / "out.csv")
    assert written["label"].isna().all()
    assert written["prediction"][1::2].corr(labels["value"][1::2]) > 0.8


def test_the_baseline_has_not_seen_the_held_out_district_either():
    city = PlainCity(14)
    is_west = city.ways < city.ways.max() / 2
    cells = np.where(is_west, *city.roads["h3"].iloc[[0, -1]])
    city.table = city.table.drop_columns("h3").append_column("h3", [cells.tolist()])
    result = predicted(city, np.where(is_west, 10.0, 30.0), np.s_[::2])
    assert [result.scores["mae"], result.scores["baseline_mae"]] == pytest.approx([20, 20])


@pytest.mark.slow
def test_a_class_is_wrong_about_as_often_as_its_uncertainty_says(plain_city):
    logits = 2 * plain_city.vectors[:, :3] + np.random.default_rng(1).gumbel(size=(len(plain_city.vectors), 3))
    truth = np.array(["homes", "shops", "works"])[logits.argmax(axis=1)]
    roads = predicted(plain_city, truth, np.s_[::5]).roads.assign(truth=truth)
    for _, third in roads[roads["label"].isna()].groupby(pd.qcut(roads["uncertainty"], 3)):
        assert (third["prediction"] != third["truth"]).mean() == pytest.approx(third["uncertainty"].mean(), abs=0.05)


def test_the_command_takes_a_label_table_and_writes_every_road(garner, trained, tmp_path):
    roads = open_city("town", trained.store).embeddings()
    labels = pd.DataFrame(roads[["u", "v"]]).assign(
        kind="=" + roads["highway"].replace("tertiary", "primary") + roads["oneway"].map({True: "1", False: ""}),
        width=roads["length_m"],
    )[::3]
    labels.to_csv(tmp_path / "labels.csv", sep=";", decimal=",", index=False)
    command = ["predict", "--store", trained.store, "--labels", tmp_path / "labels.csv", "--out"]
    assert "--column" in garner(*command, tmp_path / "out.csv", fails=True)
    assert "overwrite" in garner(*command, tmp_path / "labels.csv", fails=True)
    assert "is not a number" in garner(
        *command, tmp_path / "o.csv", "--column", "kind", "--kind", "numbers", fails=True
    )

    summary = garner(*command, tmp_path / "out.csv", "--column", "Kind")
    assert (summary["kind"], summary["labelled"]) == ("classes", len(labels))
    assert summary["scores"]["micro_f1"] > summary["scores"]["baseline_micro_f1"] + 20
    assert set(pd.read_csv(tmp_path / "out.csv")["prediction"]) == set("'" + labels["kind"])

    assert garner(*command, tmp_path / "out.gpkg", "--column", "width")["kind"] == "numbers"
    written = gpd.read_file(tmp_path / "out.gpkg")
    assert list(written["road_id"]) == list(roads["road_id"])
    assert (written["uncertainty"] > 0).all()


@pytest.mark.parametrize(
    ("values", "given", "message"),
    [(1.0, np.s_[:5], "labels 5 streets"), ("shops", np.s_[:50], "has 1 classes"), (np.nan, np.s_[:], "No label")],
)
def test_useless_labels_name_their_cause(plain_city, values, given, message):
    with pytest.raises(GarnerError, match=message):
        predicted(plain_city, values, given)


def test_labels_in_one_district_give_no_score(plain_city):
    districts = plain_city.roads["h3"].map(lambda cell: h3.cell_to_parent(cell, 8))
    result = predicted(plain_city, plain_city.vectors[:, 0], (districts == districts.mode()[0]).to_numpy())
    assert result.scores == {}
    assert result.roads["prediction"].notna().all()
