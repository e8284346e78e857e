"""No result is stale in silence, and no choice is ignored."""

import json
import shutil
import sqlite3
from contextlib import closing

import osmium
import pyarrow.parquet as pq
import pytest
import safetensors.numpy

from garner_ray.stages.images import IMAGES
from tests.made_up import copy_of, table_of, write_tiny_clip


@pytest.fixture
def where(trained, tmp_path):
    return ["--store", copy_of(trained, tmp_path / "store").store, "--city", "town"]


def states(garner, where, *more):
    return {command: found["state"] for command, found in garner("status", *where, *more)["stages"].items()}


def test_a_new_version_of_the_photo_stage_encodes_nothing_again(garner, where, monkeypatch):
    monkeypatch.setattr(IMAGES, "version", 3)
    stages = garner("run", *where)["stages"]
    assert [command for command, found in stages.items() if found["ran"]] == ["embed-svi"]
    assert stages["embed-svi"]["counts"]["encoded"] == 0


def test_a_result_outlives_its_own_sources_and_no_others(garner, where, town, tmp_path):
    moved = shutil.copytree(town, tmp_path / "moved")
    garner("run", *where, "--roads", moved / "roads.gpkg", "--images", moved / "photos.csv")
    shutil.rmtree(moved)
    assert set(states(garner, where).values()) == {"done"}
    (tmp_path / "other").mkdir()
    for choice, message in (
        (["--encoder", write_tiny_clip(tmp_path / "other", seed=1)], "photos.csv does not exist"),
        (["--encoder", "timm/resnet18.a1_in1k"], "photos.csv does not exist"),
        (["--encoder", tmp_path / "mistyped"], "mistyped is not a folder"),
        (["--set", f"graphs.road_vectors={tmp_path}/none.parquet"], "none.parquet does not exist"),
    ):
        assert message in garner("run", *where, *choice, fails=True)
        assert set(states(garner, where).values()) == {"done"}
    assert states(garner, where, "--set", f"roads.source={tmp_path}/none.gpkg")["prepare-roads"] == "out of date"


def test_a_folder_with_no_model_is_refused(garner, where, tmp_path):
    (tmp_path / "empty").mkdir()
    assert "holds no model" in garner("run", *where, "--encoder", tmp_path / "empty", fails=True)


def test_an_unknown_recipe_in_a_stored_file_is_refused(garner, where, tmp_path):
    garner("export", *where, "--table", "model", "--out", path := tmp_path / "model.safetensors")
    with safetensors.safe_open(path, "numpy") as file:
        card = json.loads(file.metadata()["garner"]) | {"recipe": "later"}
    path.write_bytes(safetensors.numpy.save(safetensors.numpy.load(path.read_bytes()), {"garner": json.dumps(card)}))
    assert "no recipe 'later'" in garner("train", *where, "--model", path, fails=True)
    record = tmp_path / "store/town/city.json"
    settings = json.loads(record.read_text())["settings"] | {"train.recipe": "later"}
    record.write_text(json.dumps({"settings": settings}))
    assert "no recipe 'later'" in garner("train", *where, fails=True)
    assert "later" in record.read_text()


def test_edits_that_are_still_in_a_geopackages_log_are_seen(garner, where, trained, town, tmp_path):
    garner("prepare-roads", *where, "--roads", path := shutil.copy(town / "roads.gpkg", tmp_path))
    with closing(sqlite3.connect(path, isolation_level=None)) as editor:
        editor.execute("PRAGMA journal_mode=WAL")
        count = garner("prepare-roads", *where)["stages"]["prepare-roads"]["counts"]["roads"]
        editor.execute("DELETE FROM roads WHERE fid < 20")
        assert states(garner, where)["prepare-roads"] == "out of date"
        assert garner("prepare-roads", *where)["stages"]["prepare-roads"]["counts"]["roads"] < count


def write_map(path, land_use):
    with osmium.SimpleWriter(path, overwrite=True) as writer:
        for node in range(1, 10):
            writer.add_node(osmium.osm.mutable.Node(id=node, location=(7 + node % 3 / 1000, 43 + node // 3 / 1000)))
        for way, nodes in enumerate(([3, 4, 5], [6, 7, 8], [1, 4, 7], [2, 5, 8]), start=1):
            writer.add_way(osmium.osm.mutable.Way(id=way, nodes=nodes, tags={"highway": "residential"}))
        writer.add_way(osmium.osm.mutable.Way(id=9, nodes=[3, 5, 8, 6, 3], tags={"landuse": land_use}))


def test_changed_land_use_puts_the_evaluation_out_of_date(garner, tmp_path):
    where = ["--store", tmp_path / "store", "--city", "c"]
    write_map(tmp_path / "map.osm", "retail")
    garner("evaluate", *where, "--roads", tmp_path / "map.osm", "--no-images", "--steps", 0)
    write_map(tmp_path / "map.osm", "industrial")
    assert not garner("run", *where)["stages"]["train"]["ran"]
    assert garner("status", *where)["stages"]["evaluate"]["why"] == "map changed"


def test_retrieval_never_compares_two_encoders(garner, where, trained, tmp_path):
    queries = table_of(trained, "images").replace_schema_metadata({"garner.encoder": "timm/other"})
    pq.write_table(queries.set_column(0, "image_id", [[f"q{n}" for n in range(len(queries))]]), tmp_path / "q.parquet")
    tasks = garner("evaluate", *where, "--queries", tmp_path / "q.parquet")["tasks"]
    assert "the queries' vectors are from timm/other" in tasks["retrieval"]["skipped"]


def test_search_follows_an_encoder_that_has_moved(garner, town, tiny_clip, tmp_path):
    where, encoder = ["--store", tmp_path / "store", "--city", "c"], shutil.copytree(tiny_clip, tmp_path / "first")
    sources = ["--roads", town / "roads.gpkg", "--images", town / "photos.csv"]
    garner("run", *where, *sources, "--encoder", encoder, "--steps", 0)
    search = ["search", *where, "--photo", town / "photos/3.png"]
    found, encoder = garner(*search), encoder.rename(tmp_path / "second")
    assert "If it has moved" in garner(*search, fails=True)
    assert not garner("embed-svi", *where, "--encoder", encoder)["stages"]["embed-svi"]["ran"]
    assert garner(*search) == found


def test_stray_folders_do_not_break_status(garner, where, tmp_path):
    store = tmp_path / "store"
    shutil.copytree(store / "town", store / "town copy")
    for stray in ("notes", "town/old", "town/train/notes"):
        (store / stray).mkdir()
    assert [city["city"] for city in garner("status", "--store", store)["cities"]] == ["town"]
    (store / "notes/city.json").write_text('{"population": 3}')
    message = garner("status", "--store", store, fails=True)
    assert "notes/city.json holds no settings" in message
    assert "prepare-roads  done" in message
