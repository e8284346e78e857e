"""A model, a predictor and a comparison hold only for inputs like those that they were fitted to."""

import json
import shutil

import geopandas as gpd
import numpy as np
import pandas as pd
import pytest
import shapely

from garner_ray import GarnerError, Predictor, build_city
from tests.made_up import street_grid, unpack_release

STREETS = street_grid(9, spacing_m=250)
RANDOM = np.random.default_rng(0).uniform(1, 3, len(STREETS))
CLASSES = np.array(["brick", "stone", "tar"])[np.arange(len(STREETS)) % 3]


def models(city):
    return city.runs().set_index("run")["model"]


def is_kept(city):
    return models(city)["current"] == models(city)["previous"]


@pytest.mark.parametrize(
    ("before", "after", "kept"),
    [
        (0 * RANDOM, RANDOM, False),
        (RANDOM, np.where(RANDOM > 2.8, 1.5, RANDOM), True),
        (1000 * RANDOM, RANDOM, False),
        (RANDOM, RANDOM + 20, False),
        (RANDOM, 1.6 * RANDOM, True),
        (0 * RANDOM, np.arange(len(STREETS)) == 5.0, False),
        (CLASSES, np.char.add("new ", CLASSES), False),
        (CLASSES, np.where(np.arange(len(STREETS)) == 5, "gravel", CLASSES), True),
    ],
    ids=["filled in", "corrected", "units", "offset", "grown", "one value", "renamed", "one new class"],
)
@pytest.mark.quick(1)
def test_a_model_is_kept_exactly_when_it_can_see_a_columns_new_values(tmp_path, before, after, kept):
    first = build_city("c", STREETS.assign(mine=before), store=tmp_path, settings={"roads.columns": "mine"}).vectors()
    city = build_city(
        "c", STREETS.assign(mine=after.astype(before.dtype if before.dtype == float else str)), store=tmp_path
    )
    assert is_kept(city) == kept
    if kept or (before == before[0]).all():
        assert not np.array_equal(city.vectors(), first)


@pytest.mark.slow
def test_a_given_model_is_refused_for_a_column_that_it_cannot_see(tmp_path):
    build_city("first", STREETS.assign(mine=1000 * RANDOM), store=tmp_path, settings={"roads.columns": "mine"})
    settings, streets = {"roads.columns": "mine", "train.model": "first"}, street_grid(9, lon=10, spacing_m=250)
    assert len(build_city("alike", streets.assign(mine=2000 * RANDOM), store=tmp_path, settings=settings).vectors())
    with pytest.raises(GarnerError, match=r"mine has values of about 2\.\d+, against 2\.\d+e\+03"):
        build_city("other", streets.assign(mine=RANDOM), store=tmp_path, settings=settings)


def write_surroundings(path, *, buildings):
    lines, number = ["<?xml version='1.0'?>", "<osm version='0.6'>"], 0
    ways = []
    for lon, lat in shapely.get_coordinates(STREETS.geometry.representative_point()).tolist():
        for x, y in ((0, 0), (3e-4, 0), (3e-4, 1e-4), (0, 1e-4), (1e-4, 0)):
            number += 1
            tag = "<tag k='shop' v='bakery'/>" if number % 15 == 0 else ""
            lines.append(f"<node id='{number}' lon='{lon + x + 2e-4}' lat='{lat + y + 1e-4}'>{tag}</node>")
        corners = "".join(f"<nd ref='{number - back}'/>" for back in (4, 3, 2, 1, 4))
        ways.append(f"<way id='{number}'>{corners}<tag k='building' v='yes'/></way>")
    path.write_text("\n".join([*lines, *ways[: len(ways) if buildings else 0], "</osm>"]))
    return path


@pytest.mark.slow
def test_an_extract_without_buildings_gets_a_new_model_and_diff_says_why(garner, tmp_path):
    for buildings in (True, False):
        osm = write_surroundings(tmp_path / f"{buildings}.osm", buildings=buildings)
        city = build_city("c", STREETS, store=tmp_path / "store", settings={"inputs.osm": osm})
    assert not is_kept(city)
    printed = garner("diff", "--store", tmp_path / "store")
    assert "0% of the roads have buildings nearby, against 100%" in printed["no_cosine_because"]


@pytest.mark.slow
def test_small_moves_add_up(tmp_path):
    streets, kept = street_grid(30, spacing_m=250), []
    column, row = np.divmod(streets["u"], 30)
    for first in range(0, 7, 2):
        city = build_city("c", streets[column.between(first, first + 7) & (row < 8)], store=tmp_path)
        kept += [is_kept(city)] if first else []
    assert kept[0]
    assert not all(kept)


@pytest.mark.slow
def test_centred_photo_vectors_keep_the_model_until_they_are_another_encoders(tmp_path):
    rng, places = np.random.default_rng(0), STREETS.geometry.representative_point()
    vectors = rng.normal(size=(len(places), 16))
    vectors[:-5] -= vectors[:-5].mean(axis=0)

    def built(vectors):
        photos = pd.DataFrame({"image_id": places.index, "lon": places.x, "lat": places.y})[: len(vectors)]
        photos["embedding"] = list(vectors.astype(np.float32))
        return build_city("c", STREETS, images=photos, store=tmp_path, settings={"train.steps": 2})

    built(vectors[:-5])
    assert is_kept(built(vectors))
    assert not is_kept(built(vectors @ np.linalg.qr(rng.normal(size=(16, 16)))[0]))


@pytest.mark.slow
def test_a_predictor_gives_figures_only_while_they_hold(tmp_path):
    streets = street_grid(18, spacing_m=200)
    rng = np.random.default_rng(0)
    streets["load"], noise = rng.uniform(10, 50, len(streets)), rng.normal(0, 3, len(streets))
    streets["truth"] = streets["load"] + noise
    city = build_city("c", streets, store=tmp_path, settings={"roads.columns": "load"})
    roads = city.embeddings().set_index("road_id")
    prediction = city.predict(roads["truth"][roads["name"].isin(streets["name"][::2])])
    predictor, given = prediction.predictor(), {}
    later = {
        "grown a little": 1.02 * streets["load"],
        "grown": 1.6 * streets["load"],
        "shuffled": rng.permutation(streets["load"]),
        "grown where there are no labels": streets["load"] * np.where(streets.index % 4 == 1, 1.6, 1),
    }
    for name, load in later.items():
        found = predictor.predict(build_city("c", streets.assign(load=load), store=tmp_path))
        claimed = found.roads[found.roads["label"].isna()].dropna(subset="uncertainty")
        given[name] = bool(found.scores), bool(len(claimed))
        if found.scores:
            assert found.scores["mae"] >= (claimed["prediction"] - claimed["truth"]).abs().mean() / 1.25
            assert claimed["truth"].between(claimed["lower"], claimed["upper"]).mean() >= 0.85
    assert given == {name: (name == "grown a little",) * 2 for name in later}


@pytest.mark.slow
def test_a_predictor_of_the_last_release_gives_no_figures_for_changed_inputs(tmp_path):
    store = unpack_release("pretrained-with-predictor-1", tmp_path) / "store"
    predictor, streets = Predictor.load(tmp_path / "predictor.json"), gpd.read_file(tmp_path / "roads.geojson")
    assert not predictor.predict(build_city("town", store=store)).warnings
    found = predictor.predict(build_city("town", streets.replace({"maxspeed": {"30": "80"}}), store=store))
    assert ("maxspeed" in found.no_score_because, found.roads["uncertainty"].isna().all()) == (True, True)


@pytest.fixture(scope="module")
def full(tmp_path_factory):
    store = tmp_path_factory.mktemp("alike")
    return store, build_city("full", STREETS, store=store)


def test_cities_whose_inputs_differ_are_compared_on_those_that_they_share(full, tmp_path, caplog):
    store = shutil.copytree(full[0], tmp_path / "store")
    bare = build_city("bare", STREETS.drop(columns=["highway", "maxspeed"]), store=store)
    shared = build_city("full", store=store, settings={"inputs.without": "highway,maxspeed"})
    for city, is_by_inputs in ((full[1], True), (shared, False)):
        caplog.clear()
        types = city.street_types(5, with_cities=[bare]).roads.pivot(index="road_id", columns="city", values="type")
        assert (types["full"] == types["bare"]).mean() > 0.9
        assert ("by the inputs that the cities share" in caplog.text) == is_by_inputs


@pytest.mark.slow
def test_labels_cross_to_another_city_by_shared_inputs_and_never_to_another_network(full, tmp_path):
    roads = full[1].embeddings().set_index("road_id")
    labels = roads["length_m"] / 10 + 5 * (roads["highway"] == "primary")
    bare = build_city("bare", STREETS.drop(columns=["highway", "maxspeed"]), store=tmp_path)
    found = full[1].predict(labels, for_city=bare)
    assert "by the inputs that they share" in found.warnings[0]
    assert not any(model.reads_vectors or "highway" in str(model.names) for model in found.fit.models)
    predictor = full[1].predict(labels[::2]).predictor()
    with pytest.raises(GarnerError, match="unlike those that the predictor was fitted to"):
        predictor.predict(bare)
    paths = STREETS.assign(highway=np.where(STREETS.index % 2, "footway", STREETS["highway"]))
    walk = build_city("walk", paths, store=tmp_path)
    with pytest.raises(GarnerError, match="different kinds of network"):
        full[1].street_types(with_cities=[walk])
    with pytest.raises(GarnerError, match="different kinds of network"):
        full[1].predict(labels, for_city=walk)
    with pytest.raises(GarnerError, match="paths for walking"):
        predictor.predict(walk)


def test_a_predictor_whose_parts_do_not_fit_is_refused(garner, tmp_path):
    store = unpack_release("pretrained-with-predictor-1", tmp_path) / "store"
    saved = json.loads((tmp_path / "predictor.json").read_text())
    model = saved["models"][0]
    changes = [{"models": []}, {"kind": "classes"}, {"kind": "counts"}, {"per_km": True}, {"scores": {"mrr": "1"}}]
    changes += [{"models": [model | change]} for change in ({"gap": "wide"}, {"names": model["names"][1:]})]
    for change in changes:
        (tmp_path / "bad.json").write_text(json.dumps(saved | change))
        options = ["--predictor", tmp_path / "bad.json", "--out", tmp_path / "x.csv"]
        assert "is no predictor" in garner("predict", "--store", store, *options, fails=True)
