"""What `predict` prints must hold on the roads whose labels were hidden, or must not be printed."""

import numpy as np
import pandas as pd
import pytest
import shapely
from scipy.spatial import KDTree

from garner_ray import City
from garner_ray.geo.nearby import to_ecef
from garner_ray.probes.scoring import road_districts
from tests.analysis.plain_city import PlainCity, hidden_roads, predicted


@pytest.fixture
def city():
    return PlainCity(36)


@pytest.fixture
def rng():
    return np.random.default_rng(5)


def places(city):
    return to_ecef(shapely.get_coordinates(shapely.centroid(city.lines)))


def give_inputs(city, columns):
    """The embedding carries the first column, as a trained one would."""
    plain = {"attributes.lanes": city.roads["lanes"], "attributes.length_m": city.roads["length_m"]}
    city.inputs = pd.DataFrame(plain | columns).astype(np.float32)
    city.vectors[:, -1] = np.nan_to_num(next(iter(columns.values())))


def assert_claims_hold(result, truth, *, least_claimed=0.9):
    hidden = hidden_roads(result, truth)
    claimed = hidden.dropna(subset="uncertainty")
    printed = result.comparison.query("method == 'predict'").set_index("gap")["mae"]
    assert len(claimed) >= least_claimed * len(hidden)
    assert claimed["error"].mean() <= 1.25 * printed[claimed["gap"]].mean()
    assert claimed["is_held"].mean() >= 0.85
    return claimed


@pytest.mark.slow
def test_classes_made_from_an_input_that_the_other_roads_lack(city, rng):
    limits = rng.choice([30.0, 40, 50, 60, 80], len(city.table))
    truth, is_given = np.where(limits > 50, "fast", "slow"), rng.random(len(limits)) < 0.4
    give_inputs(city, {"attributes.maxspeed_kph": np.where(is_given, limits, np.nan)})
    result = predicted(city, truth, is_given)
    is_wrong = (result.roads["prediction"] != truth)[~is_given]
    assert is_wrong.mean() <= 1.25 * (1 - result.scores["micro_f1"] / 100)
    assert result.roads["uncertainty"][~is_given].mean() == pytest.approx(is_wrong.mean(), abs=0.06)
    assert "--without maxspeed_kph" in result.warnings[0]


@pytest.mark.slow
def test_an_input_is_still_used_on_the_roads_that_have_it(city, rng):
    widths = rng.uniform(3, 12, len(city.table))
    truth, is_given = widths + 2 * city.roads["lanes"].to_numpy(float), rng.random(len(widths)) < 0.2
    has_width = is_given | (rng.random(len(widths)) < 0.6)
    give_inputs(city, {"columns.width": np.where(has_width, widths, np.nan)})
    claimed = assert_claims_hold(predicted(city, truth, is_given), truth)
    lacking, having = (claimed[has_width[claimed.index] == side] for side in (False, True))
    assert lacking["is_held"].mean() >= 0.85
    assert having["error"].mean() < lacking["error"].mean() / 4


def made_from_labels(how, city, values, is_given):
    distance_m, nearest = KDTree(places(city)[is_given]).query(places(city), 12)
    near = values[is_given][nearest]
    if how == "points":
        within = {radius: distance_m < radius for radius in (50, 200)}
        counts = {f"own.count_{radius}m": inside.sum(axis=1) for radius, inside in within.items()}
        means = {
            f"own.mean_{radius}m": pd.DataFrame(near).where(inside).mean(axis=1) for radius, inside in within.items()
        }
        return means | counts
    weights = (distance_m + 5) ** -2.0
    return {
        "filled column": {"columns.own": np.where(is_given, values, -1)},
        "nearest": {"own.value": near[:, 0]},
        "interpolated": {"own.band1": (weights * near).sum(axis=1) / weights.sum(axis=1)},
    }[how]


@pytest.mark.parametrize("how", ["points", "filled column", "nearest", "interpolated"])
@pytest.mark.quick(1)
def test_an_input_made_from_the_labels(city, rng, how):
    truth = 30 + 2 * city.roads["lanes"].to_numpy(float) + 4 * rng.normal(size=len(city.table))
    is_given = rng.random(len(truth)) < 0.2
    disguised = np.log(truth + 1.5 * rng.normal(size=len(truth)))
    give_inputs(city, made_from_labels(how, city, disguised, is_given))
    result = predicted(city, truth, is_given)
    assert_claims_hold(result, truth)
    assert "as if it were made from the labels" in result.warnings[0]


@pytest.mark.parametrize("given", ["roads", "districts"])
@pytest.mark.quick(1)
def test_a_layer_that_only_explains_the_labels_is_kept(city, rng, given):
    heights = np.sin(places(city)[:, 0] / 300) + rng.normal(0, 0.5, len(city.table))
    truth = 30 + 4 * heights + rng.normal(size=len(heights))
    give_inputs(city, {"terrain.band1": heights})
    is_given = np.s_[::5] if given == "roads" else pd.factorize(road_districts(city.table))[0] % 2 == 0
    result = predicted(city, truth, is_given)
    assert assert_claims_hold(result, truth)["error"].mean() < 1
    assert not any("terrain" in warning for warning in result.warnings)


@pytest.fixture
def two_cities(rng):
    cities = PlainCity(18), PlainCity(30, lon=2.3, lat=48.8)
    cities[1].vectors = rng.normal(size=cities[1].vectors.shape).astype(np.float32)
    signal = [one.vectors.sum(axis=1) + 0.2 * rng.normal(size=len(one.table)) for one in cities]
    return cities, (20 + signal[0], 40 + 2 * signal[1])


def test_another_city_without_labels_gets_no_figure(two_cities):
    (city, other), (truth, _) = two_cities
    result = predicted(city, truth, np.s_[:], other=other)
    assert result.roads["prediction"].notna().all()
    assert result.roads[["uncertainty", "lower", "upper"]].isna().all(axis=None)
    assert (result.scores, len(result.comparison)) == ({}, 0)
    assert "--for-city-labels" in result.no_score_because


def test_another_citys_own_labels_correct_and_score_the_prediction(two_cities):
    (city, other), truths = two_cities
    labels, local = (pd.Series(truth, one.roads["road_id"]) for one, truth in zip((city, other), truths, strict=True))
    result = City(city).predict(labels, for_city=City(other), for_city_labels=local[::70])
    alone = hidden_roads(City(other).predict(local[::70]), truths[1])
    assert result.roads["label"].count() == len(local[::70])
    assert assert_claims_hold(result, truths[1])["error"].mean() < 0.9 * alone["error"].mean()


def test_labels_on_whole_streets_are_scored_on_whole_streets(city, rng):
    streets = np.arange(len(city.table)) // 24
    city.roads["name"] = streets.astype(str)
    truth = 30 + 5 * rng.normal(size=len(streets))[streets] + rng.normal(size=len(streets))
    assert_claims_hold(predicted(city, truth, streets % 2 == 0), truth)


@pytest.mark.slow
def test_a_few_districts_do_not_understate_the_error():
    city = PlainCity(50)
    districts = pd.factorize(road_districts(city.table))[0]
    for seed in range(6):
        rng = np.random.default_rng(seed)
        truth = 30 + 3 * rng.normal(size=districts.max() + 1)[districts] + rng.normal(size=len(districts))
        is_given = np.isin(districts, rng.choice(np.flatnonzero(np.bincount(districts) > 60), 9, replace=False))
        result = predicted(city, truth, is_given & (np.arange(len(truth)) % 3 == 0))
        assert (result.roads["prediction"] - truth)[~is_given].abs().mean() <= 1.25 * result.scores["mae"]


@pytest.mark.parametrize(("given", "reason"), [("three districts", "3 districts"), ("a strip", "one part of the city")])
@pytest.mark.quick(1)
def test_labels_that_cannot_speak_for_the_other_districts_give_no_figure_there(given, reason):
    city = PlainCity()
    districts = pd.Series(road_districts(city.table))
    is_given = (
        districts.isin(districts.value_counts().index[:3])
        if given == "three districts"
        else districts.index % 3020 < 500
    )
    result = predicted(city, city.vectors[:, 0], np.asarray(is_given) & (districts.index % 3 == 0))
    far = result.roads.query("gap == 'districts'")
    assert (result.scores, far["outside"].all(), far["upper"].isna().all()) == ({}, True, True)
    assert reason in result.no_score_because
    assert "districts" not in set(result.comparison["gap"])
    assert result.roads.query("gap == 'streets'")["upper"].notna().mean() > 0.9


@pytest.mark.slow
def test_nothing_is_claimed_just_past_the_edge_of_a_complete_survey():
    city = PlainCity()
    is_given = np.arange(len(city.vectors)) % 3020 < 500
    roads = predicted(city, city.vectors[:, 0], is_given).roads.to_crs(3857)
    far = roads.query("gap == 'districts'")
    near = roads[~is_given & (roads["gap"] != "districts") & roads.intersects(far.union_all())]
    assert len(near) > 0
    assert near["upper"].isna().all()
