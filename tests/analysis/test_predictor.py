import json
import shutil

import geopandas as gpd
import numpy as np
import pandas as pd
import pytest

from garner_ray import GarnerError, Predictor, build_city
from tests.made_up import street_grid


def speeds(city):
    roads = city.embeddings().set_index("road_id")
    noise = np.random.default_rng(0).normal(0, 2, len(roads))
    return 30 + 20 * (roads["highway"] == "primary") + 8 * roads["oneway"] + noise


@pytest.fixture(scope="module")
def saved(two_months, tmp_path_factory):
    prediction = two_months[1].predict(speeds(two_months[1]).sample(frac=0.3, random_state=0))
    prediction.predictor().save(path := tmp_path_factory.mktemp("saved") / "speeds.json")
    return prediction, path


@pytest.mark.parametrize("kind", ["numbers", "classes", "counts"])
@pytest.mark.quick(1)
def test_a_loaded_predictor_repeats_its_prediction(two_months, tmp_path, kind):
    jan = two_months[1]
    given = speeds(jan).sample(frac=0.3, random_state=0)
    given = {"numbers": given, "classes": (given > 40).map({True: "fast", False: "slow"}), "counts": given // 12}[kind]
    prediction = jan.predict(given, kind=kind, per_km=kind == "counts")
    prediction.predictor().save(tmp_path / "saved.json")
    assert json.loads((tmp_path / "saved.json").read_text())["kind"] == kind
    again = Predictor.load(tmp_path / "saved.json").predict(jan)
    pd.testing.assert_frame_equal(again.roads, prediction.roads, atol=1e-4, check_dtype=False)
    assert again.scores == prediction.scores


def test_on_a_later_map_old_roads_keep_their_predictions_and_new_ones_get_some(garner, two_months, saved, tmp_path):
    store, _, feb, _ = two_months
    garner("predict", "--store", store, "--predictor", saved[1], "--why", "--out", tmp_path / "feb.parquet")
    later = gpd.read_parquet(tmp_path / "feb.parquet").set_index("road_id")
    earlier = saved[0].roads.set_index("road_id")
    assert (later["prediction"] - earlier["prediction"]).abs().quantile(0.9) < 0.5
    new = later.index.difference(earlier.index)
    assert len(new) == 6
    assert (later["prediction"] - speeds(feb))[new].abs().mean() < 5
    assert later["label"].count() >= earlier["label"].count() - 4
    assert later["uncertainty"].notna().mean() > 0.9


def test_another_city_gets_predictions_and_no_claim(two_months, saved, tmp_path):
    other = build_city("other", street_grid(12, lon=10, lat=50, spacing_m=200, seed=1), store=tmp_path)
    found = Predictor.load(saved[1]).predict(other)
    assert np.abs(found.roads["prediction"].to_numpy() - speeds(other)).mean() < 3.5
    assert found.roads["uncertainty"].isna().all()
    assert not found.scores
    assert "calibrated on grid" in found.no_score_because

    store = shutil.copytree(two_months[0], tmp_path / "copy")
    with pytest.raises(GarnerError, match="another model"):
        Predictor.load(saved[1]).predict(build_city("grid", store=store, settings={"train.steps": 0}))


def test_a_wrong_file_or_an_option_without_effect_is_refused(garner, two_months, saved, tmp_path):
    where = ["predict", "--store", two_months[0], "--out", tmp_path / "out.csv"]
    for content in (saved[1].read_bytes()[:5000], b"{}", b"\x80\x04pickle", b""):
        (tmp_path / "bad.json").write_bytes(content)
        assert "is no predictor" in garner(*where, "--predictor", tmp_path / "bad.json", fails=True)
    assert "has no effect" in garner(*where, "--predictor", saved[1], "--column", "lanes", fails=True)
    assert "must end in" in garner(*where, "--column", "maxspeed_kph", "--save", tmp_path / "x.pkl", fails=True)
    assert not (tmp_path / "out.csv").exists()
