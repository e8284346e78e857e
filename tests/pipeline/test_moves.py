"""A project that moves keeps working, a missing source is named, and a choice that fails is forgotten."""

import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from garner_ray import build_city
from garner_ray.pipeline import config
from garner_ray.pipeline.in_memory import as_file
from garner_ray.stages.inputs import INPUTS
from garner_ray.store import files
from garner_ray.store.city import CityStore
from tests.made_up import street_grid, table_of, write_located_photo


def where(project):
    return ["--store", project / "store", "--city", "town"]


def remembered(project):
    return config.remembered(CityStore(str(project / "store"), "town"))


def ran(summary):
    return [command for command, found in summary["stages"].items() if found["ran"]]


def drop_anchors(project):
    """Leaves the record as earlier releases wrote it."""
    record = project / "store/town/city.json"
    record.write_text(json.dumps({"format_version": 1, "settings": json.loads(record.read_text())["settings"]}))


@pytest.fixture
def project(garner, tmp_path):
    (folder := tmp_path / "first").mkdir()
    street_grid(4).to_file(folder / "roads.gpkg")
    street_grid(3).to_file(folder / "rails.gpkg")
    sources = ["--roads", folder / "roads.gpkg", "--layer", f"rails={folder}/rails.gpkg", "--no-images"]
    garner("compute-inputs", *where(folder), *sources)
    return folder


@pytest.mark.parametrize("is_old", [False, True])
@pytest.mark.parametrize("move", [shutil.move, shutil.copytree])
def test_a_project_that_moves_whole_reads_its_own_sources(garner, project, tmp_path, move, is_old):
    if is_old:
        drop_anchors(project)
    (tmp_path / "deeper").mkdir()
    move(project, moved := tmp_path / "deeper/second")
    street_grid(3, seed=1).to_file(moved / "rails.gpkg")
    assert garner("status", *where(moved))["stages"]["compute-inputs"]["why"] == "layer rails changed"
    assert ran(garner("compute-inputs", *where(moved))) == ["compute-inputs"]
    assert remembered(moved)["roads.source"] == str(moved / "roads.gpkg")


def test_a_store_that_moves_alone_keeps_the_sources_that_stayed(garner, project, tmp_path):
    (other := tmp_path / "other").mkdir()
    street_grid(5).to_file(other / "roads.gpkg")
    shutil.move(project / "store", other)
    summary = garner("compute-inputs", *where(other))
    assert (ran(summary), summary["missing"]) == ([], [])
    assert remembered(other)["roads.source"] == str(project / "roads.gpkg")


def test_a_missing_source_is_named_until_it_follows_the_store(garner, project, tmp_path):
    (project / "roads.gpkg").rename(tmp_path / "aside.gpkg")
    moved = project.rename(tmp_path / "second")
    for command in ("status", "compute-inputs", "status"):
        assert garner(command, *where(moved))["missing"] == [str(project / "roads.gpkg")]
    (tmp_path / "aside.gpkg").rename(moved / "roads.gpkg")
    assert garner("compute-inputs", *where(moved))["missing"] == []
    (moved / "rails.gpkg").unlink()
    summary = garner("compute-inputs", *where(moved))
    assert (ran(summary), summary["missing"]) == ([], [str(moved / "rails.gpkg")])


def test_a_project_that_is_uploaded_reads_its_sources_from_the_bucket(project, bucket):
    for name in files.walk(str(project)):
        files.write(f"{bucket}/{name}", (project / name).read_bytes())
    assert config.remembered(CityStore(f"{bucket}/store", "town"))["roads.source"] == f"{bucket}/roads.gpkg"


@pytest.mark.parametrize("is_old", [False, True])
@pytest.mark.quick(1)
def test_a_moved_store_keeps_the_frames_that_it_was_given(tmp_path, is_old):
    build_city("town", street_grid(4), store=tmp_path / "first/store", settings={"train.steps": 0})
    if is_old:
        drop_anchors(tmp_path / "first")
    moved = (tmp_path / "first/store").rename(tmp_path / "elsewhere")
    build_city("town", store=moved, settings={"roads.shard_roads": 16})
    assert config.remembered(CityStore(str(moved), "town"))["roads.source"].startswith(f"{moved}/town/given/")


@pytest.mark.parametrize("is_old", [False, True])
def test_new_photos_are_seen_after_a_move_with_their_encoder(garner, tiny_clip, tmp_path, is_old):
    first = shutil.copytree(tiny_clip, tmp_path / "first/clip").parent
    (first / "photos").mkdir()
    write_located_photo(first / "photos/0.jpg", 0)
    garner("embed-svi", *where(first), "--images", first / "photos", "--encoder", first / "clip")
    if is_old:
        drop_anchors(first)
    moved = first.rename(tmp_path / "second")
    write_located_photo(moved / "photos/1.jpg", 1)
    counts = garner("embed-svi", *where(moved))["stages"]["embed-svi"]["counts"]
    assert (counts["images"], counts["encoded"]) == (2, 1)


def test_a_frame_of_photos_follows_them_and_keeps_their_ids(garner, tiny_clip, tmp_path):
    (first := tmp_path / "first").mkdir()
    write_located_photo(first / "0.jpg", 0)
    frame = pd.DataFrame({"path": [first / "0.jpg", first / "1.jpg"], "lon": 24.9, "lat": 60.2})
    table = as_file(CityStore(str(first / "store"), "town"), "images", frame)
    garner("embed-svi", *where(first), "--images", table, "--encoder", tiny_clip)
    moved = first.rename(tmp_path / "second")
    write_located_photo(moved / "1.jpg", 1)
    assert garner("embed-svi", *where(moved))["stages"]["embed-svi"]["counts"]["encoded"] == 1
    ids = table_of(CityStore(str(moved / "store"), "town"), "images")["image_id"].to_pylist()
    assert sorted(map(Path, ids)) == list(frame["path"])


def test_a_model_file_that_moves_is_not_applied_again(garner, project, tmp_path):
    garner("train", *where(project), "--steps", 0)
    garner("export", *where(project), "--table", "model", "--out", project / "model.safetensors")
    garner("train", *where(project), "--model", project / "model.safetensors")
    summary = garner("train", *where(project.rename(tmp_path / "second")))
    assert (ran(summary), summary["missing"]) == ([], [])


def test_a_choice_is_forgotten_whatever_the_exception(garner, project, monkeypatch):
    before = remembered(project)
    monkeypatch.setattr(INPUTS, "run", lambda run: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        garner("compute-inputs", *where(project), "--without", "lanes")
    assert remembered(project) == before


@pytest.mark.parametrize("is_new", [False, True])
def test_a_choice_that_fails_a_later_stage_is_forgotten(garner, project, is_new):
    streets = street_grid(6)
    streets.assign(width=np.r_[["wide"], np.arange(1, len(streets))]).to_file(project / "roads.gpkg")
    if is_new:
        shutil.rmtree(project / "store")
    options = ["--roads", project / "roads.gpkg", "--no-images", "--road-column", "width"]
    assert "not remembered: roads.columns" in garner("compute-inputs", *where(project), *options, fails=True)
    garner("compute-inputs", *where(project))


def test_labels_that_fail_the_first_evaluation_are_forgotten(garner, project):
    (project / "speeds.csv").write_text("nothing,of,use\n1,2,3\n")
    garner("evaluate", *where(project), "--steps", 0, "--speeds", project / "speeds.csv", fails=True)
    assert "evaluate.speeds" not in remembered(project)
    assert remembered(project)["train.steps"] == 0
