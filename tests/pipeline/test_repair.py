"""Damage to a finished store, and cleaning it."""

import json
from pathlib import Path

import pytest

from garner_ray.store.city import CityStore
from tests.made_up import copy_of, last_of_each, table_of, town_options


def shard_path(city, stage, table, number=1):
    return Path(city.uri(city.stage(stage).manifest().tables[table][number].path))


def same_embeddings(city, trained):
    return table_of(city, "embeddings").equals(table_of(trained, "embeddings"))


@pytest.mark.parametrize(
    ("stage", "table", "command"),
    [("roads", "roads", "prepare-roads"), ("graphs", "diffusion", "build-graphs"), ("train", "embeddings", "train")],
)
@pytest.mark.parametrize(
    "damage", [Path.unlink, lambda path: path.write_bytes(path.read_bytes()[:100])], ids=["deleted", "cut"]
)
def test_only_the_lost_shard_is_made_again(garner, trained, tmp_path, stage, table, command, damage):
    city = copy_of(trained, tmp_path)
    damage(shard_path(city, stage, table))
    assert garner("status", "--store", tmp_path, "--city", "town")["stages"][command]["state"] == "damaged"
    stages = garner("run", "--store", tmp_path, "--city", "town")["stages"]
    assert {name: found["tasks"]["run"] for name, found in stages.items() if found["ran"]} == {command: 1}
    assert same_embeddings(city, trained)


@pytest.mark.ray
def test_a_lost_pack_of_vectors_is_encoded_again_alone_even_after_cleaning(
    garner, trained, town, tiny_clip, tmp_path, monkeypatch
):
    monkeypatch.setattr("garner_ray.stages.images.parts.PACK_PHOTOS", 32)
    city = CityStore(str(tmp_path), "town")
    on_ray = ["--set", "runtime.ray=always"]  # No other test sends several packs through Ray Data.
    garner(
        "run",
        "--store",
        tmp_path,
        *last_of_each([*town_options(town, tiny_clip), "--workers", 1, "--steps", 0]),
        *on_ray,
    )
    garner("clean", "--store", tmp_path)
    packs = city.stage("images").manifest().tables["vectors"]
    assert sorted(pack.rows for pack in packs) == [24, 32, 32, 32]
    shard_path(city, "images", "vectors").unlink()
    stages = garner("run", "--store", tmp_path, "--city", "town")["stages"]
    assert stages["embed-svi"]["counts"]["encoded"] == packs[1].rows
    assert not stages["train"]["ran"]
    assert table_of(city, "images").sort_by("image_id").equals(table_of(trained, "images").sort_by("image_id"))


def flip_a_byte(path):
    data = bytearray(path.read_bytes())
    data[50] ^= 1
    path.write_bytes(data)


def test_a_flipped_bit_is_found_on_reading_and_repaired(garner, trained, tmp_path):
    city = copy_of(trained, tmp_path)
    flip_a_byte(shard_path(city, "roads", "roads"))
    stages = garner("build-graphs", "--store", tmp_path, "--city", "town", "--set", "graphs.radius_m=40")["stages"]
    assert stages["prepare-roads"]["tasks"]["run"] == 1
    assert same_embeddings(city, trained)


def test_a_flipped_bit_that_export_finds_is_repaired_by_the_next_run(garner, trained, tmp_path):
    city = copy_of(trained, tmp_path)
    flip_a_byte(shard_path(city, "train", "embeddings"))
    assert "is damaged" in garner("export", "--store", tmp_path, "--out", tmp_path / "out.parquet", fails=True)
    assert not (tmp_path / "out.parquet").exists()
    garner("run", "--store", tmp_path)
    assert same_embeddings(city, trained)


def test_a_torn_manifest_is_written_again_from_receipts(garner, trained, tmp_path):
    copy_of(trained, tmp_path)
    (tmp_path / "town/graphs/manifest.json").write_text('{"tables": {')
    assert garner("status", "--store", tmp_path, "--city", "town")["stages"]["build-graphs"]["state"] == "partial"
    stages = garner("run", "--store", tmp_path, "--city", "town")["stages"]
    assert (stages["build-graphs"]["tasks"]["run"], stages["train"]["ran"]) == (0, False)


def test_a_store_from_a_later_version_is_left_alone(garner, trained, tmp_path):
    copy_of(trained, tmp_path)
    path = tmp_path / "town/roads/manifest.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"format_version": 99}))
    assert "Upgrade garner-ray" in garner("run", "--store", tmp_path, "--city", "town", fails=True)


def test_clean_removes_what_no_manifest_names(garner, trained, tmp_path):
    city, options = copy_of(trained, tmp_path), ["--store", tmp_path, "--city", "town"]
    old_shard = shard_path(city, "graphs", "similarity")
    garner("build-graphs", *options, "--set", "graphs.neighbours=2")
    unused_shard = shard_path(city, "graphs", "similarity")
    garner("build-graphs", *options, "--set", "graphs.neighbours=3")
    (tmp_path / "town/notes.txt").write_text("mine")
    planned = garner("clean", *options, "--dry-run")
    assert unused_shard.exists()
    assert garner("clean", *options)["files"] == planned["files"]
    assert not unused_shard.exists()
    # The last trained model was made from it.
    assert old_shard.exists()
    assert (tmp_path / "town/notes.txt").exists()
    assert garner("clean", *options)["files"] == 0
    assert not any(stage["ran"] for stage in garner("build-graphs", *options)["stages"].values())
    assert same_embeddings(city, trained)
