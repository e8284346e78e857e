"""Events become counts for each road, and a column of the roads is a label to fill in."""

import json

import numpy as np
import pandas as pd
import pytest
import shapely
from sklearn.linear_model import PoissonRegressor
from sklearn.metrics import mean_poisson_deviance

from garner_ray import City, GarnerError, open_city
from garner_ray.analysis.predict import poisson
from garner_ray.cli.main import main
from garner_ray.geo.lines import measure, plane_at
from garner_ray.labels.events import covered_roads
from tests.analysis.plain_city import PlainCity


@pytest.fixture(scope="module")
def city():
    return PlainCity(24)


def events_on(city, counts):
    along = np.random.default_rng(0).uniform(0.2, 0.8, counts.sum())
    points = shapely.line_interpolate_point(np.repeat(city.lines, counts), along, normalized=True)
    return pd.DataFrame(shapely.get_coordinates(points), columns=["lon", "lat"])


def expected_counts(city):
    return city.roads["length_m"].to_numpy() / 130 * np.exp(0.8 * city.vectors[:, 0])


def test_the_ridge_is_scikit_learns():
    rng = np.random.default_rng(0)
    features, km = rng.normal(size=(500, 4)), rng.uniform(0.05, 1, 500)
    features = (features - features.mean(axis=0)) / features.std(axis=0)
    counts = rng.poisson(3 * km * np.exp(features[:, 0] / 2))
    (fit,) = poisson.ridge_path(features, counts, km, np.array([0.1]))
    peer = PoissonRegressor(alpha=0.1 * counts.sum() / km.sum()).fit(features, counts / km, sample_weight=km)
    rates = fit(features)[:, 0]
    np.testing.assert_allclose(rates, peer.predict(features), rtol=0.01)
    task = poisson.CountTask(np.arange(500), counts, np.zeros(500), km=km)
    model, null = (mean_poisson_deviance(counts, km * rate) for rate in (rates, counts.sum() / km.sum()))
    assert task.measure((km * rates)[:, None]) == {"deviance_explained": pytest.approx(1 - model / null)}


@pytest.mark.parametrize("lon", [24.9, 179.95])
@pytest.mark.parametrize(
    "area",
    [
        shapely.box(0, 0, 2500, 6000),
        shapely.box(0, 0, 6000, 6000) - shapely.box(2000, 2000, 7000, 7000),
        shapely.box(0, 0, 6000, 6000) - shapely.box(1800, 1800, 4200, 4200),
        shapely.box(0, 0, 1500, 1500) | shapely.box(4000, 4000, 6000, 6000),
    ],
    ids=["half", "concave", "hole", "two parts"],
)
def test_the_covered_area_follows_the_events_and_not_strays(lon, area):
    lines, plane, rng = PlainCity(46, lon=lon).lines, plane_at(lon=lon, lat=60.2), np.random.default_rng(0)
    places = rng.uniform(0, 6000, (3000, 2))
    places = np.vstack([places[shapely.contains_xy(area, *places.T)], *[[3200, 3200]] * 50, [3400, 5900], [-9e5, 0]])
    events = np.append(plane(*places.T, inverse=True), [[0, np.nan], [0, np.nan]], axis=1)
    is_covered = covered_roads(lines, *events, np.arange(0, len(lines), 7))
    middles = shapely.points(*plane(*measure(lines)[1:]))
    assert is_covered[shapely.contains(area.buffer(-100), middles)].all()
    assert not is_covered[shapely.distance(area, middles) > 400].any()


def test_events_are_counted_and_predicted_better_than_by_the_baselines(city):
    counts = np.random.default_rng(1).poisson(expected_counts(city))
    frame = events_on(city, counts).assign(date="2024-05-01", severity="slight")
    result = City(city).predict(frame, per_km=True, without="nearby")
    roads, km = result.roads, result.roads["length_m"] / 1000
    assert result.kind == "counts"
    assert roads["label"].notna().mean() > 0.97
    np.testing.assert_allclose((roads["label"] * km).fillna(0), counts, atol=1e-6)
    assert (roads["prediction"] * km).sum() == pytest.approx(counts.sum(), rel=0.05)
    assert np.corrcoef(roads["prediction"] * km, expected_counts(city))[0, 1] > 0.95
    scores = result.comparison.query("gap == 'districts'").set_index("method")["deviance_explained"]
    assert scores["predict"] > scores[["the mean", "trees on attributes and position"]].max() + 0.2


def test_claims_about_counts_hold_on_hidden_roads(city):
    counts = pd.Series(np.random.default_rng(2).poisson(expected_counts(city)), city.roads["road_id"])
    is_given = city.ways % 2 == 0
    result = City(city).predict(counts[is_given], kind="counts", without="nearby")
    hidden = result.roads.assign(truth=counts.to_numpy())[~is_given].dropna(subset="uncertainty")
    assert hidden["truth"].between(hidden["lower"], hidden["upper"]).mean() >= 0.88
    guesses = hidden["prediction"], hidden["length_m"] * hidden["truth"].sum() / hidden["length_m"].sum()
    model, null = (mean_poisson_deviance(hidden["truth"], guess) for guess in guesses)
    assert 0.2 < result.scores["deviance_explained"] < 1 - model / null


def test_a_layer_of_the_same_events_is_left_out():
    city, rng = PlainCity(16), np.random.default_rng(3)
    counts, earlier = rng.poisson(expected_counts(city), (2, len(city.table)))
    layers = {"same.count_50m": counts + rng.poisson(0.3, len(counts)), "earlier.count_50m": earlier}
    city.inputs = pd.DataFrame(layers).astype(np.float32)
    warnings = City(city).predict(events_on(city, counts), without="nearby").warnings
    assert [warning.split()[2] for warning in warnings if warning.startswith("The input")] == ["same"]


def test_a_column_of_the_roads_is_filled_in_without_its_own_input():
    city, rng = PlainCity(16), np.random.default_rng(4)
    # So many surfaces that the input, which has the commonest alone, does not look like a copy.
    surface = pd.Series(rng.choice(list("abcdefgh"), len(city.table))).mask(rng.random(len(city.table)) < 0.02)
    city.roads["Surface"] = surface
    city.inputs = pd.DataFrame({f"columns.Surface={name}": surface == name for name in "abc"}).astype(np.float32)
    result = City(city).predict(column="surface", without="nearby")
    assert result.roads["label"].fillna("").tolist() == surface.fillna("").tolist()
    assert result.warnings[0].startswith("The input columns.Surface is the label itself")
    assert result.scores["micro_f1"] < 20


@pytest.mark.parametrize(
    ("cells", "options", "message"),
    [
        ({"speed": 3}, {"per_km": True}, "--per-km is for counts"),
        ({}, {"unknown": -999}, "--unknown is for a column"),
        ({}, {"kind": "numbers"}, "needs a column of values"),
        ({"n": -1}, {"kind": "counts", "column": "n"}, "count -1"),
        ({}, {}, "has events on 6 streets"),
    ],
)
def test_a_mistake_with_events_is_named(city, cells, options, message):
    with pytest.raises(GarnerError, match=message):
        City(city).predict(events_on(city, 2 * (np.arange(len(city.table)) < 6)).assign(**cells), **options)


@pytest.mark.parametrize(("column", "message"), [(None, "Give the labels"), ("surface", "--road-column surface")])
def test_no_labels_need_a_column_of_the_roads(city, column, message):
    with pytest.raises(GarnerError, match=message):
        City(city).predict(column=column)


def test_the_command_takes_a_file_of_events(trained, tmp_path, capsys):
    lines = open_city("town", trained.store).embeddings().geometry.values
    middles = shapely.get_coordinates(shapely.line_interpolate_point(lines[::3], 0.5, normalized=True))
    pd.DataFrame(middles, columns=["Longitude", "Latitude"]).to_csv(tmp_path / "crashes.csv", index=False)
    options = ["--labels", str(tmp_path / "crashes.csv"), "--out", str(tmp_path / "out.csv"), "--json"]
    assert main(["predict", "--store", trained.store, *options]) == 0
    assert json.loads(capsys.readouterr().out)["kind"] == "counts"
    assert pd.read_csv(tmp_path / "out.csv")["label"].sum() == pytest.approx(len(middles))
