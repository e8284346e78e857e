import json
import re
import shutil

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from garner_ray import GarnerError, build_city
from garner_ray.report.columns import Column
from tests.made_up import street_grid
from tests.pages import data_of, text_of, unpacked, values_of


def test_own_photos_and_columns_stay_out_unless_they_are_asked_for(garner, city, tmp_path):
    where = ["report", "--store", city.store, "--out", out := tmp_path / "map.html"]
    garner(*where)
    keys = [column["key"] for column in data_of(out)["columns"]]
    assert ("ward" in keys, "owner" in keys, data_of(out)["photos"]["thumbnails"]) == (False, False, [])
    assert not re.search(r"Resident \d|West", text_of(out))
    assert str(city.store) not in out.read_text("utf-8")
    garner(*where, "--own-photos", "--photos-mb", 0.05, "--colour-by", "owner")
    assert (data_of(out)["first"], "Resident 12" in text_of(out), "West" in text_of(out)) == ("owner", True, False)
    assert 45_000 < sum(map(len, data_of(out)["photos"]["thumbnails"])) <= 50_000
    assert "This page has" in garner.log


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["report", "--colour-by", "hihgway"], "Did you mean 'highway'"),
        (["report", "--base-map", "https://example.org/map"], "no address of raster tiles"),
        (["report", "--photos-mb", "-1"], "from 0 to 200"),
        (["report", "--own-photos", "--photos-mb", "0"], "has no effect"),
        (["report", "--since", "never"], "has no run 'never'"),
    ],
)
def test_a_wrong_option_writes_nothing(garner, city, tmp_path, options, message):
    assert message in garner(*options, "--store", city.store, "--out", tmp_path / "map.html", fails=True)
    assert not list(tmp_path.iterdir())


def test_a_maps_option_needs_a_map(garner, city, tmp_path):
    options = ["--store", city.store, "--credit", "Us", "--out", tmp_path / "types.csv"]
    assert "--credit is for a map" in garner("types", *options, fails=True)
    with pytest.raises(GarnerError, match="indexed by this city's road_id"):
        city.map(pd.Series([1, 2]))


@given(st.lists(st.floats(-1e15, 1e15) | st.sampled_from([0, 1, np.nan, np.inf]), min_size=1, max_size=40))
def test_any_numbers_keep_four_digits_and_get_a_legend(numbers):
    packed = Column("x", "x", pd.Series(numbers, dtype=float), "group").packed()
    values = values_of(packed)
    np.testing.assert_allclose(values, np.where(np.isfinite(numbers), numbers, np.nan), rtol=6e-4, atol=1e-299)
    assert (np.diff(packed["breaks"]) > 0).all()
    assert len(packed["colours"]) == (len(packed["breaks"]) + 1) * np.isfinite(numbers).any()


@pytest.mark.parametrize("case", ["classes", "a column", "another city", "another city with labels", "a predictor"])
@pytest.mark.quick(1)
def test_every_kind_of_prediction_is_mapped_with_its_reasons(garner, city, tmp_path, case):
    store, roads = shutil.copytree(city.store, tmp_path / "store"), city.embeddings()
    is_main, labels = roads["highway"] == "primary", tmp_path / "labels.csv"
    values = is_main.map({True: "busy", False: "calm"}) if case == "classes" else 20 * is_main + roads.index % 7
    roads[["road_id"]].assign(value=values)[::2].to_csv(labels, index=False)
    where, options = ["predict", "--store", store, "--city", "town"], ["--labels", labels]
    if case == "a column":
        options = ["--column", "maxspeed_kph"]
    elif case == "a predictor":
        garner(*where, *options, "--save", tmp_path / "saved.json", "--out", tmp_path / "first.csv")
        options = ["--predictor", tmp_path / "saved.json"]
    elif "city" in case:
        other = build_city("other", street_grid(9, lon=10), store=store, settings={"train.model": "town"}).embeddings()
        other[["road_id"]].assign(value=other["length_m"] % 9)[::2].to_csv(tmp_path / "other.csv", index=False)
        options += ["--for-city", "other", *["--for-city-labels", tmp_path / "other.csv"] * ("labels" in case)]
    garner(*where, *options, "--out", tmp_path / "map.html")
    garner(*where, *options, "--why", "--out", tmp_path / "table.parquet")
    table, data = pd.read_parquet(tmp_path / "table.parquet"), data_of(tmp_path / "map.html")
    shown = {column["key"]: values_of(column) for column in data["columns"]}
    assert json.loads(unpacked(data["ids"])) == list(table["road_id"])
    expected = list(table["prediction"])
    assert shown["prediction"] == (expected if case == "classes" else pytest.approx(expected, rel=6e-4))
    assert shown["effect_1"] == pytest.approx(list(table["effect_1"]), rel=6e-3)
    assert table["reason_1"].notna().mean() > 0.9
