import geopandas as gpd
import numpy as np
import pandas as pd
import pytest
from scipy.spatial.distance import cdist

from garner_ray import GarnerError

KNOWN = ["attributes.highway", "attributes.maxspeed_kph"]


@pytest.fixture(scope="module")
def city(two_months):
    return two_months[2]


@pytest.fixture(scope="module")
def truth(city):
    inputs = city._city.inputs
    values = 3 * inputs["attributes.highway=primary"] + 2 * (inputs["attributes.maxspeed_kph"] == 50)
    noise = np.random.default_rng(0).normal(0, 0.3, len(values))
    return (values + noise).set_axis(city.embeddings()["road_id"])


@pytest.mark.parametrize("kind", ["numbers", "classes", "counts"])
@pytest.mark.quick(1)
def test_a_label_made_from_two_inputs_is_explained_by_those_two(city, truth, kind):
    km = city.embeddings()["length_m"].to_numpy() / 1000
    given = {
        "numbers": truth,
        "classes": pd.cut(truth, [-9, 1, 2.5, 4, 9], labels=list("abcd")).astype(str),
        "counts": pd.Series(np.random.default_rng(0).poisson(np.exp(truth / 1.5) * km), truth.index),
    }[kind]
    why = city.predict(given.sample(frac=0.6, random_state=0), kind=kind).explain()
    assert sorted(why.inputs.index[:2]) == KNOWN
    assert 0.3 < why.covered <= 1


def test_the_terms_add_up_and_the_like_roads_are_the_nearest_with_labels(city, truth):
    given = truth.sample(frac=0.3, random_state=0)
    prediction, roads = city.predict(given), city.embeddings().set_index("road_id")
    why = prediction.explain().roads
    total = why.filter(regex="^(effect_|from_|baseline)").sum(axis=1)
    is_uncut = prediction.roads["prediction"] > given.min()
    np.testing.assert_allclose(total[is_uncut], prediction.roads["prediction"][is_uncut], atol=1e-3)
    # What is left over as the baseline is the labels' mean, so no term has gone missing into it.
    np.testing.assert_allclose(why["baseline"], given.mean(), atol=0.05)
    by_class = why[why["reason_1"] == "attributes.highway"]
    assert list(by_class["value_1"]) == list(roads["highway"][by_class["road_id"]])
    assert ((by_class["effect_1"] > 0) == (by_class["value_1"] == "primary")).all()

    assert list(why["like_1_label"]) == list(given[why["like_1"]])
    assert (roads["name"][why["like_1"]].to_numpy() != roads["name"].to_numpy()).mean() > 0.99
    alone = given.index[~roads["name"][given.index].duplicated(keep=False)]
    distances = pd.DataFrame(cdist(city.vectors(), np.stack(roads["embedding"]), "cosine"), roads.index, roads.index)
    for road, like in why[["road_id", "like_1"]].to_numpy()[::40]:
        others = alone[roads["name"][alone] != roads["name"][road]]
        assert distances.loc[road, like] <= distances.loc[road, others].min() + 1e-5
    some = prediction.explain(list(roads.index[[3, 7]])).roads
    pd.testing.assert_frame_equal(some, why.iloc[[3, 7]].reset_index(drop=True), atol=1e-4)


def test_the_command_writes_the_reasons(garner, two_months, truth, tmp_path):
    truth[::2].rename("value").to_csv(tmp_path / "labels.csv")
    options = ["--labels", tmp_path / "labels.csv", "--why", "--out", tmp_path / "why.gpkg"]
    printed = garner("predict", "--store", two_months[0], *options)
    written = gpd.read_file(tmp_path / "why.gpkg")
    assert sorted(list(printed["reasons"])[:2]) == sorted(written["reason_1"].value_counts().index[:2]) == KNOWN
    assert printed["covered"] == pytest.approx(written["covered"].mean())


def test_two_roads_agree_and_differ_in_their_real_inputs(garner, two_months, city):
    roads, inputs = city.embeddings(), city._city.inputs
    main, small = (roads.index[roads["highway"] == name] for name in ("primary", "residential"))
    found = city.compare(*roads["road_id"][[main[0], small[0]]], top=30).set_index("input")
    assert found["verdict"].filter(like="attributes.highway=").tolist() == ["differ"]
    np.testing.assert_allclose(found[["first", "second"]].T, inputs.loc[[main[0], small[0]], found.index])
    alike = garner("compare", "--store", two_months[0], *roads["road_id"][main[[0, 50]]], "--top", 30)["inputs"]
    assert ("agree", "primary") in [(one["verdict"], one["description"]) for one in alike]

    road = roads["road_id"][main[0]]
    for hit in garner("search", "--store", two_months[0], "--road", road, "--why", "--top", 3)["results"]:
        agreed = city.compare(road, hit["road_id"], top=3).query("verdict == 'agree'")["description"]
        assert hit["agree"] == "; ".join(agreed) != ""
    with pytest.raises(GarnerError, match="one road"):
        city.search(road=list(roads["road_id"][:2]), why=True)
