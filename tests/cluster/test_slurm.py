"""`sbatch` on real Slurm, with two hosts that share only a folder."""

import json
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

from cluster.local import REPOSITORY
from garner_ray.store.city import LOOSE, CityStore
from tests.made_up import TWO_WORKERS, last_of_each, table_of, town_options, write_town

NAMESPACES = ["--net", "--pid", "--mount", "--uts"]
# Far too long for Ray's sockets, and each host has its own.
TMPDIR = "/run/scratch/a-folder-with-a-long-name/of-the-kind-that-a-scheduler-makes/job"

pytestmark = [pytest.mark.ray, pytest.mark.timeout(1200)]


class Slurm:
    def __init__(self, folder, first_process, environment):
        self.folder = folder
        self.first_process = first_process
        self.environment = environment

    def run(self, *command):
        enter = ["nsenter", "--target", str(self.first_process.pid), *NAMESPACES, f"--wd={self.folder}"]
        return subprocess.check_output([*enter, *map(str, command)], env=self.environment, text=True).strip()

    def submit(self, *command):
        size = ["--nodes=2", "--cpus-per-task=2", "--mem-per-cpu=3G"]
        return self.run("sbatch", "--parsable", *size, REPOSITORY / "cluster/slurm.sbatch", *command)

    def log(self, job):
        path = self.folder / f"slurm-{job}.out"
        return path.read_text() if path.exists() else ""

    def state(self, job):
        return self.run("squeue", "--noheader", "--states=all", "--format=%T", "--job", job)

    def until(self, job, condition):
        while not condition():
            assert self.state(job) in ("PENDING", "RUNNING"), self.log(job)
            time.sleep(0.3)

    def ended(self, job):
        while (state := self.state(job)) in ("PENDING", "RUNNING", "COMPLETING"):
            time.sleep(1)
        return state

    def summary(self, job):
        assert self.ended(job) == "COMPLETED", self.log(job)
        return json.loads(next(line for line in self.log(job).splitlines() if line.startswith("{")))

    def processes(self):
        family = self.first_process.children(recursive=True)
        return {one.name() for one in family if one.is_running() and one.status() != psutil.STATUS_ZOMBIE}


@pytest.fixture(scope="module")
def slurm(tmp_path_factory):
    if not all(map(shutil.which, ("slurmd", "slurmctld", "sbatch", "munged", "ip"))):
        pytest.skip("needs Slurm, munge and iproute2")
    if subprocess.run(["unshare", *NAMESPACES, "--fork", "--mount-proc", "true"], check=False).returncode:
        pytest.skip("needs the right to make namespaces")
    folder = tmp_path_factory.mktemp("slurm")
    environment = {name: value for name, value in os.environ.items() if not name.startswith(("RAY_", "GLOO_", "NCCL_"))}
    environment |= {"SLURM_CONF": "/run/slurm.conf", "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    script = Path(__file__).with_name("slurm_hosts.sh")
    command = ["unshare", *NAMESPACES, "--fork", "--mount-proc", "--kill-child", "bash", script, folder, TMPDIR]
    with subprocess.Popen(command, env=environment, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as hosts:
        assert hosts.stdout.readline() == b"ready\n"
        (first_process,) = psutil.Process(hosts.pid).children()
        yield Slurm(folder, first_process, environment | {"TMPDIR": TMPDIR})


@pytest.fixture(scope="module")
def options(tiny_clip, tmp_path_factory):
    town = write_town(tmp_path_factory.mktemp("town"), side=14, photos=480)
    return last_of_each([*town_options(town, tiny_clip), *TWO_WORKERS, "--set", "images.shard_photos=8"])


@pytest.fixture(scope="module")
def undisturbed(slurm, options):
    store = slurm.folder / "undisturbed"
    return CityStore(str(store), "town"), slurm.summary(
        slurm.submit("garner", "run", "--json", "--store", store, *options)
    )


def start_encoding(slurm, options, name):
    """Submits a run, and returns once it has stored a few batches of photos."""
    store = slurm.folder / name
    job = slurm.submit("garner", "run", "--json", "--store", store, *options)
    slurm.until(job, lambda: len(list(store.glob(f"town/images/{LOOSE}/*/*/*.parquet"))) >= 4)
    return CityStore(str(store), "town"), job


def test_photos_are_encoded_and_a_model_is_trained_on_both_hosts(slurm, undisturbed):
    _, summary = undisturbed
    assert summary["stages"]["train"]["workers"] == 2
    assert summary["encoding"]["encoders"] == 2
    # Each worker takes both of its host's cores, so the two cannot have shared one.
    assert len(summary["stages"]["train"]["tasks"]["run_by_node"]) == 2
    assert "error" not in slurm.log(1)
    assert slurm.processes() <= {"bash", "munged", "slurmctld", "slurmscriptd", "slurmd"}


def test_a_cancelled_job_resumes_and_ends_only_what_it_started(slurm, options, undisturbed):
    neighbour = slurm.run("sbatch", "--parsable", "--nodes=2", "--mem=100M", "--wrap", "srun sleep 1200")
    city, job = start_encoding(slurm, options, "cancelled")
    slurm.run("scancel", job)
    assert slurm.ended(job) == "CANCELLED"
    assert city.stage("images").manifest() is None
    assert not slurm.processes() & {"raylet", "gcs_server"}

    summary = slurm.summary(slurm.submit("garner", "run", "--json", "--store", city.store, *options))
    assert not summary["stages"]["prepare-roads"]["ran"]
    assert summary["encoding"]["batches"] < undisturbed[1]["encoding"]["batches"]
    assert table_of(city, "embeddings").equals(table_of(undisturbed[0], "embeddings"))
    assert slurm.state(neighbour) == "RUNNING"
    slurm.run("scancel", neighbour)


@pytest.mark.chaos
def test_a_host_loses_its_link_in_the_middle_of_a_stage(slurm, options, undisturbed):
    city, job = start_encoding(slurm, options, "cut")
    slurm.run("ip", "link", "set", "link2", "down")
    try:
        slurm.until(job, city.stage("train").manifest)
    finally:
        slurm.run("ip", "link", "set", "link2", "up")
    assert len(slurm.summary(job)["stages"]["train"]["tasks"]["run_by_node"]) == 1
    assert table_of(city, "embeddings").equals(table_of(undisturbed[0], "embeddings"))
