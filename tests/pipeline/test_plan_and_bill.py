"""`--dry-run`, and the bill in a run's summary."""

import resource
import time

import pytest

from garner_ray.store import files
from tests.made_up import copy_of, town_options


def test_a_dry_run_changes_nothing_and_counts_the_work(garner, town, tiny_clip, trained, tmp_path):
    plan = garner("run", "--dry-run", "--store", tmp_path / "new", *town_options(town, tiny_clip))
    assert not (tmp_path / "new").exists()
    work = {name: stage["work"] for name, stage in plan["stages"].items()}
    assert (work["embed-svi"], work["train"]) == ("120 photos", "536 roads, up to 20 steps")
    assert {stage["rate"] for stage in plan["stages"].values()} == {"assumed"}

    city = copy_of(trained, tmp_path / "store")
    before = files.walk(city.store)
    stages = garner("run", "--dry-run", "--store", city.store, "--city", "town", "--steps", 30, "--workers", 2)[
        "stages"
    ]
    assert files.walk(city.store) == before
    assert [name for name, stage in stages.items() if stage["runs"]] == ["train"]
    assert (stages["train"]["workers"], stages["train"]["rate"]) == (2, "measured")


def test_many_cities_are_planned_side_by_side(garner, town, tmp_path):
    rows = [f"{name},{town / 'roads.gpkg'}," for name in "abcd"]
    (tmp_path / "cities.csv").write_text("\n".join(["name,map,place", *rows, "far,,Lyon"]))
    whole = garner("run", "--dry-run", "--store", tmp_path / "new", "--cities", tmp_path / "cities.csv")
    assert not (tmp_path / "new").exists()
    alone = whole["cities"][0]["plan"]
    assert whole["plan"]["stored_bytes"] == pytest.approx(4 * alone["stored_bytes"])
    assert alone["seconds"] <= whole["plan"]["seconds"] < 4 * alone["seconds"]
    assert (whole["stages"]["train"]["work"], whole["plan"]["is_known"]) == ("4 cities", False)


def test_a_place_is_not_looked_up_for_a_plan(garner, tmp_path):
    plan = garner("run", "--dry-run", "--store", tmp_path / "new", "--place", "Lyon, France", "--no-images")
    assert not plan["plan"]["is_known"]
    assert not (tmp_path / "new").exists()


def test_the_bill_agrees_with_the_system(garner, town, tmp_path):
    command = ["compute-inputs", "--store", tmp_path, "--city", "town", "--roads", town / "roads.gpkg", "--no-images"]
    cpu_before = time.process_time()
    bill = garner(*command)["bill"]
    cpu_s = time.process_time() - cpu_before
    assert cpu_s / 4 < bill["cpu_hours"] * 3600 <= cpu_s
    assert bill["gpu_hours"] == 0
    assert bill["peak_memory_bytes"] == pytest.approx(
        resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024, rel=0.1
    )
    data = {name: found.size for name, found in files.walk(str(tmp_path)).items()}
    assert bill["stored_bytes"] == sum(
        size for name, size in data.items() if not name.endswith(("city.json", "manifest.json"))
    )
    assert not any(garner(*command)["bill"].values())


def test_the_bill_counts_the_work_of_rays_workers(trained_on_ray):
    for name in ("images", "train"):
        manifest = trained_on_ray.stage(name).manifest()
        # Importing torch in a worker alone takes a second.
        assert manifest.usage["cpu_s"] > 1
        assert manifest.usage["peak_bytes"] > 100 << 20


def test_the_planned_storage_of_a_real_town_is_within_a_factor_of_two(garner, data, tmp_path):
    command = ["run", "--store", tmp_path, "--city", "c", "--roads", data / "towns/bangor.osm.pbf", "--no-images"]
    planned = garner(*command, "--dry-run")["plan"]["stored_bytes"]
    assert 0.5 < planned / garner(*command)["bill"]["stored_bytes"] < 2
