import shutil

import geopandas as gpd
import numpy as np
import osmium
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from garner_ray import GarnerError, build_city, open_city
from garner_ray.stages.train import TRAIN
from garner_ray.store.city import CityStore
from tests.made_up import street_grid


@pytest.fixture
def store(two_months, tmp_path):
    return shutil.copytree(two_months[0], tmp_path / "store")


def cosines(one, other):
    both = one.embeddings().merge(other.embeddings(), on="road_id")
    first, second = (np.stack(both[f"embedding_{side}"]) for side in "xy")
    return (first * second).sum(axis=1) / np.linalg.norm(first, axis=1) / np.linalg.norm(second, axis=1)


def test_when_a_street_leaves_baltimore_the_vectors_stay_and_diff_names_it(garner, data, tmp_path):
    where, source = ["--store", tmp_path, "--city", "baltimore"], data / "osm/baltimore.osm.pbf"
    with osmium.SimpleWriter(later := tmp_path / "later.osm.pbf") as writer:
        for thing in osmium.FileProcessor(source):
            if not (thing.is_way() and thing.tags.get("name") == "Fleet Street"):
                writer.add(thing)
    garner("run", *where, "--roads", source, "--no-images")
    before = open_city("baltimore", tmp_path)
    assert "kept_model_of" in str(garner("run", *where, "--roads", later))
    share = (cosines(before, open_city("baltimore", tmp_path)) > 0.99).mean()
    printed = garner("diff", *where)
    # The printed share also counts the joined roads, which moved.
    assert 0.9 < printed["share_over_0.99"] < share < 1
    assert (printed["changes"][0]["change"], printed["changes"][0]["name"]) == ("removed", "Fleet Street")


def test_diff_finds_each_edit_and_follows_a_split_road_both_ways(two_months):
    _, jan, feb, edited = two_months
    found = feb.diff("jan")
    names = found[found["change"] != "unchanged"].groupby("change")["name"].agg(set).to_dict()
    assert names == {change: {name} for change, name in edited.items()} | {"added": {"New Street"}}
    assert set(found["road_id"].dropna()) == set(feb.embeddings()["road_id"])
    assert set(found["earlier_road_id"].dropna()) == set(jan.embeddings()["road_id"])
    changed = found[found["change"] == "changed"].iloc[0]
    assert changed["edits"].endswith("→ 80")
    assert "speed limit" in changed["inputs_moved"]
    split = found[found["change"] == "split"]
    for earlier, parts in split.groupby("earlier_road_id")["road_id"]:
        u, v, _ = earlier.split("_")
        assert set(parts) == {f"{u}_9000_0", f"9000_{v}_0"}
    back = jan.diff(feb).query("change == 'joined'")
    assert set(zip(back["earlier_road_id"], back["road_id"], strict=True)) == set(
        zip(split["road_id"], split["earlier_road_id"], strict=True)
    )
    same = found[found["road_id"] == found["earlier_road_id"]]
    np.testing.assert_allclose(np.sort(same["cosine"]), np.sort(cosines(jan, feb)), atol=1e-5)


def model_of(store):
    return TRAIN.required(CityStore(str(store), "grid")).model[0].path


def test_training_again_is_a_choice_that_is_obeyed_once(garner, store):
    kept = model_of(store)
    assert open_city("grid", store).runs()["model"].nunique() == 1
    assert garner("run", "--store", store, "--city", "grid", "--retrain")["stages"]["train"]["ran"]
    assert model_of(store) != kept
    assert not garner("run", "--store", store, "--city", "grid")["stages"]["train"]["ran"]
    assert garner("diff", "--store", store, "--since", "jan")["share_over_0.99"] is None
    assert "different models" in garner.log


@pytest.mark.parametrize(
    ("streets", "settings", "reason"),
    [
        (street_grid(8, lon=30), {}, "other districts"),
        (street_grid(28, spacing_m=100), {}, "it was fitted to"),
        (None, {"inputs.without": "lanes"}, ""),
        (None, {"train.seed": 1}, ""),
    ],
)
@pytest.mark.quick(1)
def test_another_place_a_far_larger_map_or_other_settings_get_a_new_model(store, streets, settings, reason, caplog):
    kept = model_of(store)
    build_city("grid", streets, store=store, settings=settings)
    assert model_of(store) != kept
    assert reason in caplog.text


def test_a_named_run_serves_every_command_and_outlives_clean(garner, two_months, store, tmp_path):
    _, jan, _, edited = two_months
    roads, where = jan.embeddings(), ["--store", store, "--run", "jan"]
    garner("clean", "--store", store)
    assert [run["run"] for run in garner("runs", "--store", store)["runs"]] == ["jan", "current"]
    assert "no previous run" in garner("diff", "--store", store, fails=True)
    garner("export", *where, "--out", tmp_path / "jan.npy")
    np.testing.assert_array_equal(np.load(tmp_path / "jan.npy"), jan.vectors())
    gone = roads["road_id"][roads["name"] == edited["removed"]].iloc[0]
    found = garner("search", *where, "--road", gone)["results"]
    assert [one["road_id"] for one in found] == list(jan.search(road=gone)["road_id"])
    assert "has no road" in garner("search", "--store", store, "--road", gone, fails=True)
    garner("predict", *where, "--column", "maxspeed_kph", "--out", tmp_path / "limits.parquet")
    assert list(gpd.read_parquet(tmp_path / "limits.parquet")["road_id"]) == list(roads["road_id"])

    garner("runs", "--store", store, "--remove", "jan")
    garner("clean", "--store", store)
    assert len(list(store.glob("grid/train/embeddings-*"))) == 1


def test_a_name_is_never_taken_from_another_run(garner, two_months, store):
    assert "is named 'jan', and is kept" in garner(
        "run", "--store", store, "--city", "grid", "--run", "jan", fails=True
    )
    np.testing.assert_array_equal(open_city("grid", store, run="jan").vectors(), two_months[1].vectors())
    for name in ("current", "../x", ""):
        with pytest.raises(GarnerError, match=r"another name|cannot name a run"):
            build_city("grid", store=store, run=name)
    assert "Did you mean 'jan'" in garner("export", "--store", store, "--run", "jann", "--out", "x.csv", fails=True)


@pytest.mark.slow
def test_runs_are_compared_in_one_table_and_their_losses_go_to_tensorboard(garner, store, tmp_path):
    assert "no losses" in garner("runs", "--store", store, "--tensorboard", tmp_path / "board", fails=True)
    garner("train", "--store", store, "--city", "grid", "--steps", 7, "--run", "tuned")
    city = open_city("grid", store)
    roads = city.embeddings()
    labels = roads[["road_id"]].assign(value=roads.geometry.bounds["minx"] * 100 + (roads["highway"] == "primary"))
    labels.to_csv(tmp_path / "labels.csv", index=False)
    printed = garner("runs", "--store", store, "--labels", tmp_path / "labels.csv", "--tensorboard", tmp_path / "board")
    table = {run["run"]: run for run in printed["runs"]}
    assert (table["tuned"]["steps"], table["tuned"]["settings"], table["jan"]["steps"]) == (7, "train.steps=7", 0)
    far = city.predict(labels).comparison.query("gap == 'districts' and method == 'predict'").iloc[0]
    assert table["tuned"]["predict"] == pytest.approx(far["mae"] - far["margin"], rel=1e-3)
    assert table["jan"]["predict"] != table["tuned"]["predict"]

    stored = CityStore(str(store), "grid")
    losses = stored.read_tables(TRAIN.required(stored).losses)["loss"].to_pylist()
    events = EventAccumulator(str(tmp_path / "board/grid/tuned")).Reload().Scalars("loss")
    assert [event.value for event in events] == pytest.approx(losses)


def test_going_back_to_earlier_settings_computes_nothing(garner, store):
    where = ["train", "--store", store, "--city", "grid"]
    runs = [garner(*where, "--seed", seed)["stages"]["train"]["tasks"]["run"] for seed in (1, 2, 1, 2, 1, 2)]
    assert runs[0] > 0
    assert runs[2:] == [0, 0, 0, 0]
