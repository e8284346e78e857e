import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import garner_ray
from garner_ray.store import files

EXAMPLE = Path(__file__).parents[2] / "examples/notebook.py"


def test_the_public_names():
    assert garner_ray.__all__ == ["City", "GarnerError", "Prediction", "open_city"]
    assert [name for name in dir(garner_ray.City) if name[0] != "_"] == ["embeddings", "predict", "search", "vectors"]


def test_the_example_and_the_commands_run_without_ray_or_torch(trained, tmp_path):
    script = f"""
import runpy, sys
from garner_ray.cli.main import main
sys.argv = ["notebook.py", "town"]
road = runpy.run_path({str(EXAMPLE)!r})["longest"]["road_id"]
for command in (["search", "--road", road], ["export", "--out", "e.csv"], ["report", "--out", "r.html"]):
    assert main(command) == 0
assert not {{"ray", "torch"}} & set(sys.modules)
"""
    environment = os.environ | {"GARNER_STORE": trained.store}
    printed = subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, env=environment, text=True)
    assert f"vectors of shape {garner_ray.open_city('town', trained.store).vectors().shape}" in printed
    assert "On held-out districts the error is" in printed


def test_a_store_on_s3_gives_the_same_answers(garner, trained, bucket):
    for name in files.walk(trained.uri()):
        if "receipts" not in name and not name.startswith("images"):
            files.write(f"{bucket}/town/{name}", files.read(trained.uri(name)))
    local, remote = (garner_ray.open_city("town", store) for store in (trained.store, bucket))
    np.testing.assert_array_equal(remote.vectors(), local.vectors())
    assert remote.search(text="trees").equals(local.search(text="trees"))
    for command, name in (("report", "map.html"), ("export", "roads.gpkg")):
        assert files.info(garner(command, "--store", bucket, "--out", f"{bucket}/{name}")["out"]).size > 10_000


def test_an_unknown_city_gets_the_nearest_name(trained):
    with pytest.raises(garner_ray.GarnerError, match="Did you mean 'town'"):
        garner_ray.open_city("towm", trained.store)
