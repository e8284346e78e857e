import csv
import json
import os
import shutil
import tarfile
from collections import Counter

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import ray
import torch
from PIL import Image
from safetensors.torch import load_file, save_file

from garner_ray.errors import GarnerError
from garner_ray.store import files
from garner_ray.store.city import CityStore
from tests.made_up import copy_of, picture, table_of, write_csv, write_located_photo, write_tiny_clip, write_town


def vectors_by_id(city):
    return {row["image_id"]: row["embedding"] for row in table_of(city, "images").to_pylist()}


def directly(folder, paths):
    import open_clip

    model, _, transform = open_clip.create_model_and_transforms(f"local-dir:{folder}")
    with torch.no_grad():
        return model.eval().encode_image(torch.stack([transform(Image.open(path)) for path in paths])).numpy()


def test_the_open_clip_path_gives_what_open_clip_gives(trained, town, tiny_clip):
    stored = vectors_by_id(trained)
    assert len(stored) == 120
    expected = directly(tiny_clip, [town / f"photos/{int(name)}.png" for name in stored])
    np.testing.assert_allclose(list(stored.values()), expected, atol=1e-5)


def test_only_new_and_changed_photos_are_encoded(garner, trained, town, tiny_clip, tmp_path):
    city, folder = copy_of(trained, tmp_path), shutil.copytree(town, tmp_path / "moved")
    rows = list(csv.DictReader((folder / "photos.csv").read_text().splitlines()))
    picture(500).save(folder / "photos/3.png")
    picture(501).save(folder / "new.png")
    (folder / "cut.png").write_bytes((folder / "new.png").read_bytes()[:200])
    rows[5]["lon"] = "24.905"
    added = [rows[0] | {"image_id": name, "path": f"{name}.png"} for name in ("cut", "late", "new")]
    write_csv(folder / "photos.csv", rows[1:] + added)
    options = ["embed-svi", "--store", tmp_path, "--city", "town"]

    counts = garner(*options, "--images", folder / "photos.csv")["stages"]["embed-svi"]["counts"]
    assert counts == {"images": 120, "rejected": 2, "encoded": 2, "reused": 118}
    rejects = dict(zip(*table_of(city, "rejects").to_pydict().values(), strict=True))
    assert rejects == {"cut": "damaged or truncated image", "late": "missing file"}
    stored = vectors_by_id(city)
    expected = directly(tiny_clip, [folder / "new.png", folder / "photos/3.png", folder / "photos/4.png"])
    np.testing.assert_allclose([stored["new"], stored["003"], stored["004"]], expected, atol=1e-5)
    assert 24.905 in table_of(city, "images")["lon"].to_pylist()

    assert not garner(*options)["stages"]["embed-svi"]["ran"]
    picture(502).save(folder / "late.png")
    assert garner("status", *options[1:])["stages"]["embed-svi"]["why"] == "photos changed"


def test_another_encoder_encodes_everything(garner, trained, tmp_path):
    city = copy_of(trained, tmp_path)
    (tmp_path / "clip").mkdir()
    summary = garner("embed-svi", "--store", tmp_path, "--encoder", write_tiny_clip(tmp_path / "clip", seed=1))
    assert summary["cities"][0]["stages"]["embed-svi"]["counts"]["reused"] == 0
    before, after = vectors_by_id(trained), vectors_by_id(city)
    assert all(before[name] != after[name] for name in before)


def test_a_table_of_embeddings_skips_the_encoder(garner, tmp_path):
    vectors = [[1.0, 2.0], None, [3.0, 4.0], [5.0], [6.0, 7.0], [np.nan, 1.0], [8.0, 9.0]]
    ids = [26003698152608405 + number for number in range(7)]
    table = pa.table({"id": ids, "lon": np.linspace(5, 4, 7), "lat": [50.0] * 7, "embedding": vectors})
    pq.write_table(table, tmp_path / "vectors.parquet", row_group_size=2)
    garner("embed-svi", "--store", tmp_path, "--city", "c", "--images", tmp_path / "vectors.parquet")
    city = CityStore(str(tmp_path), "c")
    assert vectors_by_id(city) == {str(ids[number]): vectors[number] for number in (0, 2, 4, 6)}
    assert table_of(city, "rejects")["image_id"].to_pylist() == [str(ids[number]) for number in (1, 3, 5)]


def test_mostly_rejected_photos_fail_and_leave_the_last_result(garner, trained, tmp_path):
    copy_of(trained, tmp_path)
    table = write_csv(tmp_path / "gone.csv", [{"path": f"{n}.jpg", "lon": 24.9, "lat": 60.2} for n in range(3)])
    assert "'missing file' (3)" in garner("run", "--store", tmp_path, "--city", "town", "--images", table, fails=True)
    stages = garner("status", "--store", tmp_path, "--city", "town")["stages"]
    assert {stage["state"] for stage in stages.values()} == {"done"}


def test_webdataset_tars_give_the_same_vectors_and_unpack_nothing(garner, trained, town, tiny_clip, tmp_path):
    rows = list(csv.DictReader((town / "photos.csv").read_text().splitlines()))[:6]
    rows[0]["image_id"] = "../../outside"
    (tmp_path / "tars").mkdir()
    for number in range(2):
        with tarfile.open(tmp_path / f"tars/{number}.tar", "w") as tar:
            for row in rows[number::2]:
                tar.add(town / row["path"], f"{row['image_id']}.png")
                (tmp_path / "sample.json").write_text(json.dumps({"Longitude": float(row["lon"]), "lat": row["lat"]}))
                tar.add(tmp_path / "sample.json", f"{row['image_id']}.json")
            tar.add(town / "photos/9.png", f"nowhere{number}.png")
    options = ["embed-svi", "--store", tmp_path / "a/b", "--city", "c"]
    garner(*options, "--images", tmp_path / "tars", "--encoder", tiny_clip)

    city, expected = CityStore(str(tmp_path / "a/b"), "c"), vectors_by_id(trained)
    stored = vectors_by_id(city)
    np.testing.assert_allclose(
        [stored[row["image_id"]] for row in rows], [expected[f"00{n}"] for n in range(6)], atol=1e-5
    )
    assert table_of(city, "rejects")["reason"].to_pylist() == ["no position"] * 2
    assert not list(tmp_path.parent.rglob("outside*"))
    assert not garner(*options)["stages"]["embed-svi"]["ran"]
    (tmp_path / "tars/1.tar").write_bytes((tmp_path / "tars/1.tar").read_bytes()[:3000])
    assert "1.tar is not a whole" in garner(*options, fails=True)


def test_a_stopped_run_keeps_every_stored_batch_that_is_whole(garner, trained, town, tiny_clip, tmp_path, monkeypatch):
    options = ["--store", tmp_path, "--city", "town", "--images", town / "photos.csv", "--encoder", tiny_clip]

    def stop_before_packing(*_):
        raise GarnerError("stopped")

    with monkeypatch.context() as patch:
        patch.setattr("garner_ray.stages.images.encoding.pack_batches", stop_before_packing)
        garner("embed-svi", *options, "--set", "images.shard_photos=20", fails=True)
    batches = sorted(tmp_path.glob("town/images/loose/*/*/*"))
    assert len(batches) == 6
    batches[2].write_bytes(batches[2].read_bytes()[:-1])
    counts = garner("embed-svi", *options)["stages"]["embed-svi"]["counts"]
    assert (counts["reused"], counts["encoded"]) == (100, 20)
    found, expected = vectors_by_id(CityStore(str(tmp_path), "town")), vectors_by_id(trained)
    np.testing.assert_allclose([found[name] for name in expected], list(expected.values()), atol=1e-5)
    # No batch or working file is left: only the result, two packs, and the cache for adding photos.
    left = [path.relative_to(tmp_path / "town/images") for path in tmp_path.glob("town/images/**/*") if path.is_file()]
    assert Counter(path.parts[0].partition("-")[0] for path in left) == {
        **dict.fromkeys(("manifest.json", "places", "rejects", "watched", "rows", "keys"), 1),
        "photos": 2,
        "vectors": 2,
        "receipts": 3,
    }


def test_an_error_inside_the_pipeline_is_a_message(garner, ray_session, town, tmp_path):
    (broken := tmp_path / "clip").mkdir()
    weights = write_tiny_clip(broken) / "open_clip_model.safetensors"
    save_file({name: values * np.nan for name, values in load_file(weights).items()}, weights)
    options = ["--store", tmp_path / "store", "--city", "c", "--images", town / "photos.csv", "--encoder", broken]
    options += ["--set", "runtime.ray=always"]
    assert "gives values that are not finite" in garner("embed-svi", *options, fails=True)
    # The encoder has ended, so a task that needs every CPU can run.
    assert ray.get(ray.remote(num_cpus=ray.cluster_resources()["CPU"])(lambda: "ran").remote(), timeout=60) == "ran"


def test_photos_listed_from_s3_leave_the_city_up_to_date(garner, tiny_clip, tmp_path, bucket):
    def upload(number):
        write_located_photo(tmp_path / "photo.jpg", number)
        files.write(f"{bucket}/photos/{number}.jpg", (tmp_path / "photo.jpg").read_bytes())

    where = ["--store", tmp_path / "store", "--city", "c"]
    upload(0)
    garner("embed-svi", *where, "--images", f"{bucket}/photos", "--encoder", tiny_clip)
    assert garner("status", *where)["stages"]["embed-svi"]["state"] == "done"
    upload(1)
    counts = garner("embed-svi", *where)["stages"]["embed-svi"]["counts"]
    assert (counts["reused"], counts["encoded"]) == (1, 1)


def test_reading_a_city_of_many_photos_looks_at_no_source(garner, trained, town, tmp_path, monkeypatch):
    monkeypatch.setattr("garner_ray.stages.images.MOST_FILES_CHECKED", 100)

    def guarded(function):
        def call(path, *arguments, **named):
            assert not str(path).startswith(str(town))
            return function(path, *arguments, **named)

        return call

    where, road = ["--store", trained.store, "--city", "town"], table_of(trained, "roads")["road_id"].to_pylist()
    write_csv(tmp_path / "labels.csv", [{"road_id": name, "value": n % 17} for n, name in enumerate(road[::3])])
    for name in ("stat", "scandir"):
        monkeypatch.setattr(os, name, guarded(getattr(os, name)))
    garner("export", *where, "--out", tmp_path / "embeddings.parquet")
    garner("search", *where, "--road", road[0])
    garner("predict", *where, "--labels", tmp_path / "labels.csv", "--out", tmp_path / "values.csv")
    garner("report", *where, "--out", tmp_path / "report.html")
    assert "not checked for changes (it has 120 photos)" in garner.log
    with pytest.raises(AssertionError):
        garner("status", *where)


def test_without_a_gpu_the_default_encoder_says_how_long_it_will_take(garner, town, tmp_path, monkeypatch):
    def stop(_):
        raise GarnerError("before any download")

    monkeypatch.setattr("garner_ray.vision.weights.load_weights", stop)
    options = ["--store", tmp_path, "--city", "c", "--images", town / "photos.csv", "--set", "runtime.device=cpu"]
    assert "hours for 120 photos. --encoder facebook/dinov2-small" in garner("embed-svi", *options, fails=True)


def test_many_files_are_checked_by_a_run_and_not_by_status(garner, town, tiny_clip, tmp_path, monkeypatch):
    monkeypatch.setattr("garner_ray.stages.images.MOST_FILES_CHECKED", 100)
    shutil.copytree(town, tmp_path / "town")
    where = ["--store", tmp_path, "--city", "c"]
    sources = ["--roads", tmp_path / "town/roads.gpkg", "--images", tmp_path / "town/photos.csv"]
    garner("build-graphs", *where, *sources, "--encoder", tiny_clip)
    stages = garner("build-graphs", *where)["stages"]
    assert (stages["embed-svi"]["counts"]["encoded"], stages["build-graphs"]["ran"]) == (0, False)
    first, second = sorted((tmp_path / "town").rglob("*.png"))[:2]
    first.write_bytes(second.read_bytes())
    state = garner("status", *where)["stages"]["embed-svi"]
    assert (state["state"], state["why"]) == ("done", "only a run checks its 120 files")
    assert garner("build-graphs", *where)["stages"]["embed-svi"]["counts"]["encoded"] == 1


@pytest.mark.parametrize("source", ["photos.csv", "photos"])
def test_a_photo_that_changes_on_s3_gets_a_new_vector(garner, tiny_clip, tmp_path, bucket, source):
    def upload(number, seed):
        write_located_photo(tmp_path / "photo.jpg", seed)
        files.write(f"{bucket}/photos/{number}.jpg", (tmp_path / "photo.jpg").read_bytes())

    for number in range(3):
        upload(number, number)
    rows = [{"image_id": f"{n}.jpg", "path": f"photos/{n}.jpg", "lon": -70.26, "lat": -33.5} for n in range(3)]
    files.write(f"{bucket}/photos.csv", write_csv(tmp_path / "photos.csv", rows).read_bytes())
    where, city = ["--store", tmp_path, "--city", "town"], CityStore(str(tmp_path), "town")
    garner("embed-svi", *where, "--images", f"{bucket}/{source}", "--encoder", tiny_clip)
    before = table_of(city, "images").to_pylist()
    upload(1, 99)
    assert garner("status", *where)["stages"]["embed-svi"]["why"] == "photos changed"
    assert garner("embed-svi", *where)["stages"]["embed-svi"]["counts"]["encoded"] == 1
    assert [row["image_id"] for row in table_of(city, "images").to_pylist() if row not in before] == ["1.jpg"]


def test_photos_on_s3_that_a_release_did_not_watch_are_checked_once(garner, tiny_clip, tmp_path, bucket):
    write_town(tmp_path, side=3, photos=3)
    for path in (tmp_path / "photos.csv", *tmp_path.glob("photos/*")):
        files.write(f"{bucket}/{path.relative_to(tmp_path)}", path.read_bytes())
    where, stage = ["embed-svi", "--store", tmp_path, "--city", "c"], CityStore(str(tmp_path), "c").stage("images")
    garner(*where, "--images", f"{bucket}/photos.csv", "--encoder", tiny_clip)
    manifest = stage.manifest()
    manifest.tables["watched"] = []
    del manifest.facts["watches_s3"]
    stage.publish(manifest)
    files.write(f"{bucket}/photos/1.png", (tmp_path / "photos/2.png").read_bytes())
    assert garner(*where)["stages"]["embed-svi"]["counts"]["encoded"] == 1
    assert not garner(*where)["stages"]["embed-svi"]["ran"]


def test_an_encoder_whose_text_tower_lacks_tokens_runs_without_phrases(garner, tmp_path):
    (encoder := tmp_path / "clip").mkdir()
    write_tiny_clip(encoder, vocab_size=100)
    write_town(tmp_path, side=4, photos=6)
    where = ["--store", tmp_path / "store", "--city", "town", "--roads", tmp_path / "roads.gpkg"]
    where += ["--images", tmp_path / "photos.csv", "--encoder", encoder]
    garner("compute-inputs", *where)
    assert "no phrases" in garner.log
    assert "cannot read text" in garner("compute-inputs", *where, "--phrase", "trees", fails=True)
