"""`ray job submit` on three nodes, with everything on S3."""

import json
import os
import shutil
import subprocess
import sys
import urllib.error
import urllib.request
from pathlib import Path

import numpy as np
import pytest
import s3fs

from cluster.local import REPOSITORY, LocalCluster
from garner_ray.arrays import vector_matrix
from garner_ray.store import files
from garner_ray.store.city import CityStore
from tests.cluster.jobs import submit
from tests.made_up import TWO_WORKERS, table_of, town_options

pytestmark = pytest.mark.ray

STORE = "s3://cluster-test/store"


@pytest.fixture(scope="module")
def cluster(s3_server, town):
    s3 = s3fs.S3FileSystem()
    s3.mkdir("cluster-test")
    s3.put(str(town), "cluster-test/town", recursive=True)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GARNER_STORE", STORE)
        with LocalCluster(nodes=3) as started:
            patch.undo()
            yield started


@pytest.fixture(scope="module")
def job_log(cluster, tiny_clip):
    options = town_options("s3://cluster-test/town", tiny_clip)
    code, log = submit(cluster, "--working-dir", ".", "--", "jobs/run.py", *options, *TWO_WORKERS)
    assert code == 0, log
    return log


def test_the_result_is_the_laptops_and_the_work_is_spread(job_log, trained_on_ray):
    city = CityStore(STORE, "town")
    on_cluster, on_laptop = table_of(city, "embeddings"), table_of(trained_on_ray, "embeddings")
    assert on_cluster["road_id"].equals(on_laptop["road_id"])
    np.testing.assert_allclose(*(vector_matrix(table["embedding"]) for table in (on_cluster, on_laptop)), atol=1e-3)
    assert len(city.stage("graphs").manifest().tasks["run_by_node"]) == 3
    assert len(city.stage("train").manifest().tasks["run_by_node"]) >= 2


def test_the_log_is_plain_and_no_secret_is_logged_or_stored(job_log, cluster):
    ours = job_log[job_log.index("prepare-roads: town") : job_log.index("512 embeddings")]
    assert not {"\r", "\x1b"} & set(ours)
    records = [files.read(f"{STORE}/{name}").decode() for name in files.walk(STORE) if name.endswith(".json")]
    secrets = [cluster.client_environment["RAY_AUTH_TOKEN"], "test-access-key", "test-secret-key"]
    assert not [secret for secret in secrets if secret in job_log + "".join(records)]


def test_rays_own_notices_are_plain_too(cluster):
    # A busy node sends one now and then.
    script = """
import contextlib, io, time
from garner_ray.execution.ray.connection import connect
with connect(), contextlib.redirect_stdout(io.StringIO()) as printed:
    from ray._private import utils, worker
    while "a notice" not in printed.getvalue():
        utils.push_error_to_driver(worker.global_worker, "test", "a notice")
        time.sleep(0.2)
print(printed.getvalue())
"""
    environment = os.environ | cluster.client_environment
    environment.pop("RAY_COLOR_PREFIX", None)
    printed = subprocess.check_output([sys.executable, "-c", script], env=environment, text=True, timeout=120)
    assert "(raylet) a notice" in printed.splitlines()


@pytest.mark.usefixtures("job_log")
def test_a_bare_job_works_on_every_city_in_the_store(cluster):
    code, log = submit(cluster, "jobs/embed_svi.py")
    assert (code, log.count("up to date")) == (0, 2), log


@pytest.mark.usefixtures("job_log")
def test_workers_that_cannot_fit_fail_the_job_before_any_work(cluster):
    code, log = submit(cluster, "--", "jobs/train.py", "--city", "town", "--workers", 4, "--set", "graphs.neighbours=2")
    assert code != 0
    assert "4 CPU workers, but the cluster has room for 3" in log
    assert CityStore(STORE, "town").stage("graphs").manifest().inputs["neighbours"] == 6


def test_the_dashboard_wants_the_token(cluster):
    with pytest.raises(urllib.error.HTTPError, match="401"):
        urllib.request.urlopen(cluster.client_environment["RAY_API_SERVER_ADDRESS"] + "/api/jobs/")


def test_a_wait_for_busy_machines_says_so_and_ends(cluster, town, tmp_path):
    environment = os.environ | cluster.client_environment
    script = "import ray; ray.init(); ray.util.placement_group([{'CPU': 1}] * 3).wait(); print(flush=True); input()"
    with subprocess.Popen([sys.executable, "-c", script], env=environment, stdin=-1, stdout=-1) as other_job:
        other_job.stdout.readline()
        options = ["--city", "c", "--store", tmp_path, "--roads", town / "roads.gpkg", "--set", "runtime.wait_s=4"]
        command = [sys.executable, "-m", "garner_ray", "prepare-roads", *options]
        done = subprocess.run(command, env=environment, text=True, capture_output=True)
        other_job.communicate(b"\n")
    assert done.returncode == 2
    assert "Waiting for 1 CPU worker" in done.stderr
    assert "Gave up after waiting 4 s" in done.stderr


def test_a_store_that_the_nodes_cannot_see_is_refused(cluster, town):
    # Each process finds its own working folder under this path.
    options = ["--city", "c", "--store", "/proc/self/cwd/store", "--roads", town / "roads.gpkg"]
    if not Path("/proc/self/cwd").exists():
        pytest.skip("needs Linux's /proc")
    command = [sys.executable, "-m", "garner_ray", "prepare-roads", *options]
    done = subprocess.run(command, env=os.environ | cluster.client_environment, cwd=cluster.folder, capture_output=True)
    assert done.returncode == 2
    assert b"cannot see the store" in done.stderr


@pytest.mark.usefixtures("job_log")
def test_the_examples_recipe_trains_on_two_workers_and_stands_beside_the_papers(cluster, tmp_path, garner):
    source = shutil.copytree(REPOSITORY / "examples/uniform_garner", tmp_path / "source")
    install = [sys.executable, "-m", "pip", "install", "--quiet", "--no-index", "--no-build-isolation"]
    subprocess.run([*install, "--target", tmp_path / "site", source], check=True)
    store = "s3://cluster-test/own"
    s3fs.S3FileSystem(skip_instance_cache=True).copy(f"{STORE}/town", f"{store}/town", recursive=True)
    city = CityStore(store, "town")
    table_of(city, "roads").select(["road_id", "length_m"]).to_pandas().to_csv(tmp_path / "length.csv", index=False)
    environment = json.dumps({"env_vars": {"PYTHONPATH": str(tmp_path / "site")}})
    where = ["--store", store, "--city", "town"]

    def job(*arguments):
        code, log = submit(cluster, "--runtime-env-json", environment, "--", *arguments, *where)
        assert code == 0, log
        return log

    log = job("jobs/train.py", "--recipe", "uniform", "--set", "train.uniformity=0.5", *TWO_WORKERS, "--run", "mine")
    assert "uniform recipe, 20 steps on 2 workers" in log
    garner("train", *where, "--recipe", "paper", "--workers", 1, "--run", "paper")
    options = [
        "--labels",
        tmp_path / "length.csv",
        "--set",
        "evaluate.random_splits=0",
        "--out",
        tmp_path / "table.tex",
    ]
    job("jobs/evaluate.py", "--run", "mine", "--run", "paper", *options)
    rows = dict(line.split(" & ", 1) for line in (tmp_path / "table.tex").read_text().splitlines() if " & " in line)
    assert rows["mine"] != rows["paper"]
    assert {"untrained model", "attributes"} <= {name.partition(" (")[0] for name in rows}
