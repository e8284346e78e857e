"""A town's work gives the same result in the driver as on Ray's workers."""

import json
import subprocess
import sys

import numpy as np
import pytest

import garner_ray
from garner_ray.errors import GarnerError
from garner_ray.execution.ray import connection
from garner_ray.store.city import CityStore
from tests.made_up import table_of


@pytest.mark.quick(1)
def test_a_town_needs_no_ray_and_comes_out_as_it_does_on_ray(garner, ray_session, town, tiny_clip, tmp_path):
    options = ["run", "--city", "c", "--roads", town / "roads.gpkg", "--images", town / "photos.csv"]
    options += [
        "--encoder",
        tiny_clip,
        "--steps",
        "10",
        "--set",
        "roads.shard_roads=400",
        "--set",
        "runtime.device=cpu",
    ]
    command = [sys.executable, "-X", "importtime", "-m", "garner_ray", *options, "--store", tmp_path / "here", "--json"]
    alone = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "ray" not in {line.rpartition("|")[2].strip() for line in alone.stderr.splitlines()}
    assert json.loads(alone.stdout)["stages"]["prepare-roads"]["counts"]["shards"] == 2

    stages = garner(*options, "--store", tmp_path / "ray", "--set", "runtime.ray=always")["stages"]
    assert all("driver" not in stage["tasks"]["run_by_node"] for stage in stages.values())
    here, on_ray = (CityStore(str(tmp_path / name), "c") for name in ("here", "ray"))
    for table in ("roads", "matches", "images"):
        assert table_of(here, table) == table_of(on_ray, table)
    np.testing.assert_allclose(*(garner_ray.open_city("c", city.store).vectors() for city in (here, on_ray)), atol=1e-3)


def test_an_error_in_a_part_of_a_pipeline_is_a_message(garner, ray_session, tmp_path):
    for name in ("a.tar", "b.tar"):
        (tmp_path / name).write_text("not a tar")
    assert "is not a whole" in garner("embed-svi", "--store", tmp_path, "--city", "c", "--images", tmp_path, fails=True)


def test_a_ray_that_is_slow_to_start_is_a_message(ray_session, monkeypatch):
    def time_out(*_, **__):
        raise Exception("The current node timed out during startup.")

    for name, stand_in in {"is_initialized": lambda: False, "init": time_out, "shutdown": lambda: None}.items():
        monkeypatch.setattr(f"ray.{name}", stand_in)
    with pytest.raises(GarnerError, match=r"Ray did not start: .* timed out .* again"), connection.connect():
        pass
