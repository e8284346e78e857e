"""A run answers from its own record, whatever has become of its city since."""

import json
import shutil

import numpy as np
import pandas as pd
import pyarrow.parquet as pq
import pytest

from garner_ray import open_city
from garner_ray.store.city import CityStore
from garner_ray.store.claim import claimed
from tests.made_up import picture, street_grid, unpack_release, write_town
from tests.pages import data_of, text_of, unpacked


@pytest.fixture(scope="module")
def january(tiny_clip, tmp_path_factory):
    """A town with photos, kept as the run `jan`. Do not change it."""
    from garner_ray.cli.main import main

    folder = write_town(tmp_path_factory.mktemp("january"), side=9, photos=30)
    street_grid(9, spacing_m=400).to_file(folder / "roads.gpkg")
    photos = pd.read_csv(folder / "photos.csv", dtype={"image_id": str})
    middles = street_grid(9, spacing_m=400).geometry.representative_point()[::3][:30]
    photos.assign(lon=middles.x.to_numpy(), lat=middles.y.to_numpy()).to_csv(folder / "photos.csv", index=False)
    sources = ["--roads", folder / "roads.gpkg", "--images", folder / "photos.csv", "--encoder", tiny_clip]
    options = ["--store", folder / "store", "--city", "town", "--steps", 2, "--run", "jan"]
    assert main(["run", *map(str, [*sources, *options])]) == 0
    return folder


@pytest.fixture
def project(january, tmp_path):
    return shutil.copytree(january, tmp_path / "project")


@pytest.fixture
def where(project):
    return ["--store", project / "store", "--city", "town"]


def test_own_photos_stay_private_after_a_download_and_downloads_keep_their_credit(garner, services, project, where):
    for number, photo in pd.read_csv(project / "photos.csv").iterrows():
        services.add_photo(f"open-{number}", photo["lon"], photo["lat"])
    garner("fetch-svi", *where, "--source", "panoramax", "--set", "fetch.requests_per_s=5000")
    garner("report", *where, "--out", page := project / "page.html")
    assert (data_of(page)["photos"]["thumbnails"], "Panoramax" in text_of(page)) == ([], False)
    garner("report", *where, "--own-photos", "--out", page)
    assert set(json.loads(unpacked(data_of(page)["photos"]["index"]))["credits"]) == {"From photos.csv"}

    garner("run", *where)
    garner("embed-svi", *where, "--images", project / "photos.csv")
    garner("report", *where, "--out", page)
    index = json.loads(unpacked(data_of(page)["photos"]["index"]))
    assert len(index["ids"]) > 20
    assert all("Panoramax" in credit for credit in index["credits"])
    garner("report", *where, "--run", "jan", "--out", page)
    assert data_of(page)["photos"]["thumbnails"] == []


def test_a_named_run_keeps_its_photos_its_tables_and_its_sources(garner, project, where):
    def answers():
        found = garner("search", *where, "--run", "jan", "--photo", project / "photos/3.png")["results"]
        garner("report", *where, "--run", "jan", "--own-photos", "--out", project / "page.html")
        return found, data_of(project / "page.html")["photos"]

    tables = ("inputs", "phrases", "images", "matches", "rejects")
    for table in tables:
        garner("export", *where, "--table", table, "--out", project / f"{table}-then.csv")
    before = answers()
    assert before[0][0]["image_id"] == "003"

    # The same ids now name other pictures, on a new map.
    (project / "february").mkdir()
    photos = pd.read_csv(project / "photos.csv", dtype={"image_id": str})
    for number in photos.index:
        picture(100 + number).save(project / f"february/{number}.png")
    photos.assign(path=[f"february/{n}.png" for n in photos.index]).to_csv(project / "february.csv", index=False)
    street_grid(9, spacing_m=400)[1:].to_file(project / "february.gpkg")
    garner("run", *where, "--images", project / "february.csv", "--roads", project / "february.gpkg")
    garner("clean", *where, "--drop-vectors")

    assert answers() == before
    for table in tables:
        garner("export", *where, "--run", "jan", "--table", table, "--out", project / "now.csv")
        assert (project / "now.csv").read_bytes() == (project / f"{table}-then.csv").read_bytes()
    for source in ("roads.gpkg", "photos.csv"):
        assert "would overwrite town's run jan" in garner("export", *where, "--out", project / source, fails=True)
    record = project / "store/town/train/runs/jan.json"
    options = ["--column", "maxspeed_kph", "--out", project / "x.csv", "--save", record]
    assert "store's own files" in garner("predict", *where, *options, fails=True)


@pytest.mark.slow
def test_a_named_run_is_evaluated_as_it_was(garner, project, where):
    roads = open_city("town", project / "store").embeddings()
    roads[["road_id"]].assign(speed=20 + roads["length_m"] % 30).to_csv(project / "speeds.csv", index=False)
    options = ["--speeds", project / "speeds.csv", "--set", "evaluate.random_splits=1"]
    options += ["--set", "evaluate.spatial_splits=1"]
    expected = garner("evaluate", *where, *options)["results"]
    street_grid(9, spacing_m=400)[5:].to_file(project / "february.gpkg")
    assert garner("evaluate", *where, "--roads", project / "february.gpkg", "--seed", 1)["results"] != expected
    records = [path.read_bytes() for path in sorted(project.glob("store/town/*/manifest.json"))]
    assert garner("evaluate", *where, "--run", "jan", *options)["results"] == expected
    assert [path.read_bytes() for path in sorted(project.glob("store/town/*/manifest.json"))] == records
    in_python = open_city("town", project / "store", run="jan").evaluate()
    assert list(in_python["mean"]) == [result["mean"] for result in expected]
    assert "no effect on evaluate of the run jan" in garner("evaluate", *where, "--run", "jan", "--seed", 2, fails=True)
    garner("report", *where, "--run", "jan", "--out", project / "page.html")
    assert "Traffic speed</caption>" in text_of(project / "page.html")


def test_a_taken_name_is_refused_before_anything_changes(garner, project, where):
    garner("run", *where)  # The project is a copy, whose photos are looked at once more.
    garner("run", *where, "--run", "jan")
    records = {path: path.read_bytes() for path in project.glob("store/**/*.json")}
    assert "is named 'jan', and is kept" in garner("run", *where, "--run", "jan", "--seed", 1, fails=True)
    assert {path: path.read_bytes() for path in project.glob("store/**/*.json")} == records


def test_a_named_runs_missing_file_is_not_said_to_be_made_again(garner, two_months, tmp_path):
    store = shutil.copytree(two_months[0], tmp_path / "store")
    (shard,) = json.loads((store / "grid/train/runs/jan.json").read_text())["tables"]["embeddings"]
    (store / "grid" / shard["path"]).unlink()
    message = garner("export", "--store", store, "--run", "jan", "--out", tmp_path / "x.npy", fails=True)
    assert ("makes it again" in message, "--remove jan" in message) == (False, True)


@pytest.mark.slow
def test_a_predictors_model_outlives_clean_and_the_message_says_how_to_use_it(garner, project, where):
    roads = open_city("town", project / "store").embeddings()
    roads[["road_id"]].assign(value=roads["length_m"] % 30)[::2].to_csv(project / "labels.csv", index=False)
    predict = ["predict", *where, "--out", project / "predicted.csv"]
    saved = garner(*predict, "--labels", project / "labels.csv", "--save", project / "saved.json")["saved"]
    assert saved["holds_labels"] == len(roads[::2])
    expected = pd.read_csv(project / "predicted.csv")["prediction"]
    garner("runs", *where, "--remove", "jan")
    garner("train", *where, "--seed", 1)
    garner("clean", *where, "--drop-vectors")
    advice = garner(*predict, "--predictor", project / "saved.json", fails=True).rpartition("garner ")[2]
    garner(*advice.split())
    garner(*predict, "--predictor", project / "saved.json")
    np.testing.assert_allclose(pd.read_csv(project / "predicted.csv")["prediction"], expected, atol=1e-3)
    garner("clean", *where, "--drop-models")
    assert len(list(project.glob("store/town/train/model-*"))) == 1


def test_training_with_another_city_waits_for_its_claim(garner, two_months, tmp_path):
    store = shutil.copytree(two_months[0], tmp_path / "store")
    street_grid(5, lon=10).to_file(tmp_path / "other.gpkg")
    command = ["run", "--store", store, "--city", "other", "--roads", tmp_path / "other.gpkg", "--no-images"]
    before = set(store.glob("grid/train/**/*"))
    with claimed(CityStore(str(store), "grid"), wait_s=1):
        message = garner(*command, "--with-city", "grid", "--set", "runtime.wait_s=0.01", fails=True)
    assert "is still working on grid" in message
    assert set(store.glob("grid/train/**/*")) == before


@pytest.mark.slow
def test_a_run_of_the_last_release_gets_its_record_before_its_photos_are_replaced(garner, tmp_path):
    unpack_release("pretrained-with-predictor-1", tmp_path)
    where = ["--store", tmp_path / "store", "--city", "town"]
    garner("export", *where, "--table", "images", "--out", tmp_path / "then.parquet")
    photos = pd.read_parquet(tmp_path / "then.parquet")
    photos.assign(embedding=-photos["embedding"]).to_parquet(tmp_path / "later.parquet")
    garner("run", *where, "--images", tmp_path / "later.parquet")
    garner("clean", *where, "--drop-vectors")
    garner("export", *where, "--run", "first", "--table", "images", "--out", tmp_path / "now.parquet")
    now, then = (pq.read_table(tmp_path / name) for name in ("now.parquet", "then.parquet"))
    assert now.equals(then)
    assert now.schema.metadata | {b"garner": b""} == then.schema.metadata | {b"garner": b""}


def test_open_city_says_when_its_result_is_out_of_date(garner, project, where, caplog):
    garner("run", *where)
    open_city("town", project / "store")
    street_grid(9, spacing_m=400)[1:].to_file(project / "roads.gpkg")
    open_city("town", project / "store", run="jan")
    assert "out of date" not in caplog.text
    open_city("town", project / "store")
    assert "out of date" in caplog.text
