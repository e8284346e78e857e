"""Running on a node that others share, and that may have no network."""

import json
import os
import shutil
import subprocess
import sys

import pytest

from cluster.local import LocalCluster
from garner_ray.execution import allocation

SHOW_RAY = """
import json, ray
from garner_ray.execution.ray.connection import connect
with connect():
    assert ray.get(ray.remote(lambda: 1).remote()) == 1
    print(json.dumps(ray.cluster_resources()))
"""


def run_garner(*arguments, **environment):
    command = [sys.executable, "-m", "garner_ray", *map(str, arguments)]
    return subprocess.run(command, env=os.environ | environment, capture_output=True, text=True, check=False)


@pytest.mark.ray
@pytest.mark.skipif(not shutil.which("taskset"), reason="needs taskset")
def test_ray_takes_only_the_allocation_and_starts_in_a_long_temporary_folder(tmp_path):
    folder = tmp_path / ("long" * 30)
    folder.mkdir()
    environment = os.environ | {"TMPDIR": str(folder), "SLURM_MEM_PER_NODE": "4000"}
    core = str(min(os.sched_getaffinity(0)))
    resources = json.loads(
        subprocess.check_output(["taskset", "-c", core, sys.executable, "-c", SHOW_RAY], env=environment)
    )
    assert resources["CPU"] == 1
    assert resources["memory"] + resources["object_store_memory"] == pytest.approx(4000 << 20, rel=0.01)
    assert list(folder.glob("*/session_*/logs/raylet.out"))


def test_a_limit_on_a_group_above_the_process_counts(tmp_path, monkeypatch):
    (tmp_path / "job/step").mkdir(parents=True)
    (tmp_path / "job/memory.max").write_text(f"{1 << 30}\n")
    (tmp_path / "job/step/memory.max").write_text("max\n")
    (tmp_path / "groups").write_text("0::/job/step\n")
    monkeypatch.setattr(allocation, "_CGROUPS", tmp_path)
    monkeypatch.setattr(allocation, "_OWN_GROUPS", tmp_path / "groups")
    assert allocation.memory_bytes() == 1 << 30


@pytest.mark.ray
def test_a_run_beside_a_cluster_says_that_it_does_not_use_it(town, tmp_path):
    command = ["prepare-roads", "--roads", town / "roads.gpkg", "--store", tmp_path, "--city"]
    with LocalCluster(nodes=1):
        assert "this run uses this machine alone" in run_garner(*command, "a").stderr
        assert "alone" not in run_garner(*command, "b", RAY_ADDRESS="local").stderr
    assert "1 of its Slurm job's 4 nodes" in run_garner(*command, "c", SLURM_JOB_NUM_NODES="4").stderr


@pytest.mark.slow
def test_a_node_without_the_weights_says_so_before_any_work(town, tmp_path):
    sources = ["--roads", town / "roads.gpkg", "--images", town / "photos.csv", "--encoder", "timm/resnet18.a1_in1k"]
    cut_off = {"HF_ENDPOINT": "http://127.0.0.1:9", "HF_HUB_CACHE": str(tmp_path / "empty"), "HF_HUB_OFFLINE": "0"}
    done = run_garner("run", "--store", tmp_path / "store", "--city", "town", *sources, **cut_off)
    assert done.returncode == 2
    assert "garner download --encoder timm/resnet18.a1_in1k" in done.stderr
    assert not (tmp_path / "store/town/roads").exists()
