"""Labels of awkward kinds get sensible output, or a message that names the cause."""

import numpy as np
import pandas as pd
import pytest

from garner_ray import City, GarnerError, open_city
from garner_ray.cli.main import main
from garner_ray.errors import did_you_mean
from tests.analysis.plain_city import PlainCity, predicted
from tests.made_up import copy_of


@pytest.fixture(scope="module")
def city():
    return PlainCity(24)


def test_counts_that_are_mostly_zero_are_no_leak():
    city = PlainCity(24)
    city.roads["bridge"] = np.arange(len(city.table)) % 97 == 0
    result = predicted(city, np.where(city.vectors[:, 0] > 1.6, 3, 0), np.s_[::2])
    assert result.warnings == []
    assert "embedding" in result.importance


def test_a_percentage_error_is_given_only_for_labels_that_keep_clear_of_zero(city):
    assert "mape" not in predicted(city, city.vectors[:, 0].clip(0), np.s_[::4]).scores
    assert predicted(city, 10 + city.vectors[:, 0], np.s_[::4]).scores["mape"] < 0.1


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.quick(1)
def test_nothing_matters_to_noise(city, seed):
    assert predicted(city, np.random.default_rng(seed + 1).normal(size=len(city.table)), np.s_[::4]).importance == {}


@pytest.mark.parametrize(("low", "high"), [(0, 1), (1, 5), (-1, 1)])
@pytest.mark.quick(1)
def test_intervals_stay_on_the_labels_scale(city, low, high):
    values = np.where(city.vectors[:, 0] > 0, high, low)
    found = predicted(city, values, np.s_[::4]).roads[["prediction", "lower", "upper"]]
    assert (found.min(axis=None), found.max(axis=None)) == (low, high)


def test_the_unit_of_the_labels_changes_only_the_unit_of_the_answer(city):
    values = 10 + city.vectors[:, 0].astype(float) + city.vectors[:, 1] ** 2
    usual, tiny = (predicted(city, unit * values, np.s_[::4]).roads["upper"] / unit for unit in (1, 2.0**-60))
    np.testing.assert_allclose(tiny, usual, rtol=1e-3)


def test_small_errors_are_printed_with_their_digits(trained, tmp_path, capsys):
    roads = open_city("town", trained.store).embeddings()
    values = np.random.default_rng(0).uniform(1e-4, 9e-4, len(roads))
    roads[["road_id"]].assign(value=values)[::2].to_csv(tmp_path / "labels.csv", index=False)
    options = ["--labels", str(tmp_path / "labels.csv"), "--out", str(tmp_path / "out.csv")]
    assert main(["predict", "--store", trained.store, *options]) == 0
    printed = capsys.readouterr().out
    assert "MAE 0.0002" in printed
    assert "What mattered" not in printed


@pytest.mark.parametrize(
    ("values", "options", "message"),
    [
        ([7.5], {}, "is 7.5 on every road"),
        (["n/a"], {}, "has no value for any road, only 'n/a'"),
        (["n/a"], {"kind": "classes"}, "has no value for any road"),
        ([1e40, 2e40], {}, "is beyond"),
        (["0-10", "10-20"], {}, "--kind classes"),
        ([1, 2], {"column": "speed"}, "Series has no such column"),
        ([1, 2], {"encoding": "cp1250"}, "in memory"),
        (["a", "b"], {"coverage": 0.5}, "--coverage is for intervals"),
        ([1, 2], {"for_city_labels": {"0": 1}}, "Name that city"),
    ],
)
def test_a_mistake_is_named(city, values, options, message):
    with pytest.raises(GarnerError, match=message):
        City(city).predict(pd.Series(np.resize(values, 100), city.roads["road_id"][:100]), **options)


@pytest.mark.parametrize(
    ("option", "value", "message"),
    [("--speeds", "n/a", "has no value"), ("--function", "n/a", "has no value"), ("--speeds", "1e40", "is beyond")],
)
def test_evaluate_names_the_same_mistakes(garner, trained, tmp_path, option, value, message):
    copy_of(trained, tmp_path)
    open_city("town", tmp_path).embeddings()[["road_id"]].assign(value=value).to_csv(tmp_path / "l.csv", index=False)
    assert message in garner("evaluate", "--store", tmp_path, option, tmp_path / "l.csv", fails=True)


def test_a_name_is_offered_once(city):
    assert did_you_mean("zzzzzz", ["a", "b", "a"]) == "Choose from: a, b."
    with pytest.raises(GarnerError, match="names nothing") as refused:
        predicted(city, city.vectors[:, 0], np.s_[::4], without=["zzzzzz"])
    assert str(refused.value).count("highway") == 1
