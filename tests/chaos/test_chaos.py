"""Real processes die in the middle of real runs. Each case must end with the undisturbed embeddings."""

import json
import os
import shutil
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from cluster.local import LocalCluster, stop_tree
from garner_ray.store import files
from garner_ray.store.city import CityStore
from tests.made_up import copy_of, table_of, town_options, write_town

pytestmark = [pytest.mark.chaos, pytest.mark.timeout(900)]


@pytest.fixture(scope="module")
def options(tiny_clip, tmp_path_factory):
    """Enough small tasks that every stage can be caught halfway."""
    town = write_town(tmp_path_factory.mktemp("town"), side=24, photos=900)
    settings = ["roads.shard_roads=40", "images.shard_photos=8", "graphs.index_mib=0.008", "train.checkpoint_s=0"]
    return [
        *town_options(town, tiny_clip),
        "--recipe",
        "multiscale",
        "--steps",
        "300",
        *(word for s in settings for word in ("--set", s)),
    ]


class Run:
    def __init__(self, store, options, environment=None, command="run"):
        self.city = CityStore(str(store), "town")
        line = [sys.executable, "-m", "garner_ray", command, "--json", "--store", str(store), *options]
        self.process = subprocess.Popen(
            line, env=os.environ | (environment or {}), text=True, stdout=-1, stderr=-1, start_new_session=True
        )

    def until(self, condition):
        while not (found := condition()):
            assert self.process.poll() is None, self.process.stderr.read()
            time.sleep(0.005)
        return found

    def until_receipts(self, stage, group, count=2):
        self.until(lambda: sum(key.startswith(group) for key in self.city.stage(stage).receipt_keys("")) >= count)

    def family(self):
        return psutil.Process(self.process.pid).children(recursive=True)

    def kill_worker(self, title):
        def find():
            for process in self.family():
                with suppress(psutil.Error):
                    if title in " ".join(process.cmdline()):
                        return process
            return None

        self.until(find).kill()

    def finish(self, code=0):
        output, self.log = self.process.communicate()
        assert self.process.returncode == code, self.log
        assert "Traceback" not in self.log
        return json.loads(output)["stages"] if code == 0 else None


@pytest.fixture
def start():
    runs = []
    yield lambda *arguments, **named: runs.append(Run(*arguments, **named)) or runs[-1]
    for run in runs:
        stop_tree(run.process, grace_s=0)


@pytest.fixture(scope="module")
def undisturbed(options, tmp_path_factory):
    run = Run(tmp_path_factory.mktemp("undisturbed"), options)
    run.finish()
    return run.city


def assert_undisturbed(city, undisturbed):
    assert table_of(city, "embeddings").equals(table_of(undisturbed, "embeddings"))


def assert_all_end(processes, *, agents_linger=False):
    for process in processes if agents_linger else []:
        with suppress(psutil.Error):
            # Two idle helpers of Ray's own are slow to notice a SIGKILL. They run none of our code.
            if process.cmdline()[:1] in (["ray::DashboardAgent"], ["ray::RuntimeEnvAgent"]):
                process.kill()
    _, alive = psutil.wait_procs(processes, timeout=20)
    left = []
    for process in alive:
        with suppress(psutil.NoSuchProcess):
            left += [process.cmdline()] * (process.status() != psutil.STATUS_ZOMBIE)
            process.kill()
    assert left == []


def finished_tasks(city):
    """When each receipt was written. A task that ran again would have written its own again."""
    found = files.walk(city.uri())
    return {n: i.version for n, i in found.items() if "/receipts/" in n and "checkpoints" not in n and "/." not in n}


HALFWAY = [("roads", "write_road_shard"), ("images", "encoded-"), ("graphs", "search_part"), ("train", "checkpoints")]


def test_the_driver_is_killed_in_each_stage(start, options, undisturbed, tmp_path):
    finished = {}
    for stage, group in [*HALFWAY, ("train", "encode_shard")]:
        run = start(tmp_path, options)
        run.until_receipts(stage, group)
        family = run.family()
        run.process.kill()
        run.process.wait()
        assert run.city.stage(stage).manifest() is None
        assert_all_end(family, agents_linger=True)
        finished = finished_tasks(run.city) | finished
    stages = start(tmp_path, options).finish()
    assert finished.items() <= finished_tasks(run.city).items()
    assert 16 <= stages["embed-svi"]["counts"]["reused"] == 900 - stages["embed-svi"]["counts"]["encoded"]
    assert stages["train"]["counts"]["resumed_from_step"] >= 20
    assert_undisturbed(run.city, undisturbed)


def test_an_encoder_a_faiss_worker_and_a_trainer_are_killed(start, options, undisturbed, tmp_path):
    run, finished = start(tmp_path, options), {}
    for (stage, group), title in zip(HALFWAY[1:], ["_EncoderActor", "search_part", "RayTrainWorker"], strict=True):
        run.until_receipts(stage, group)
        run.kill_worker(title)
        assert run.city.stage(stage).manifest() is None
        # Ray sends the killed actor's last batch again if its answer had not arrived.
        finished = dict(sorted(finished_tasks(run.city).items(), key=lambda item: int(item[1]))[:-1]) | finished
    assert run.finish()["train"]["counts"]["resumed_from_step"] >= 20
    assert finished.items() <= finished_tasks(run.city).items()
    assert_undisturbed(run.city, undisturbed)


def without_training(undisturbed, store):
    city = copy_of(undisturbed, store)
    shutil.rmtree(city.uri("train"))
    return city


def test_ctrl_c_leaves_no_process(start, options, undisturbed, tmp_path):
    for stage, group in (HALFWAY[1], HALFWAY[3]):
        run = start(tmp_path / "a", options)
        run.until_receipts(stage, group)
        family = run.family()
        os.killpg(run.process.pid, signal.SIGINT)  # As a terminal does.
        run.finish(code=130)
        assert_all_end(family)
    other = copy_of(run.city, tmp_path / "b")
    assert start(tmp_path / "a", options).finish()["train"]["counts"]["resumed_from_step"] >= 20
    assert_undisturbed(run.city, undisturbed)

    # With another number of workers it goes on from the same step, on other samples.
    counts = start(other.store, [*options, "--workers", "1"]).finish()["train"]["counts"]
    losses = [c.read_table(c.stage("train").manifest().file("losses"))["loss"] for c in (other, undisturbed)]
    assert (counts["workers"], counts["steps"]) == (1, 300)
    assert counts["resumed_from_step"] >= 20
    assert losses[0][:20].equals(losses[1][:20])


def test_two_runs_at_once_do_the_work_once(start, options, undisturbed, tmp_path):
    city = without_training(undisturbed, tmp_path)
    runs = [start(tmp_path, options), start(tmp_path, options)]
    assert sorted(run.finish()["train"]["ran"] for run in runs) == [False, True]
    assert_undisturbed(city, undisturbed)


def test_a_node_leaves_a_three_node_cluster(start, options, undisturbed, tmp_path):
    with LocalCluster(nodes=3) as cluster:
        run = start(tmp_path, options, cluster.client_environment)
        run.until_receipts("images", "encoded-")

        def encoding_node():
            for node in cluster.nodes[1:]:
                with suppress(psutil.Error):
                    if any("_EncoderActor" in " ".join(p.cmdline()) for p in psutil.Process(node.pid).children(True)):
                        return node
            return cluster.nodes[1]

        stop_tree(encoding_node(), grace_s=0)
        assert run.city.stage("images").manifest() is None
        assert len(run.finish()["build-graphs"]["tasks"]["run_by_node"]) == 2
    assert_undisturbed(run.city, undisturbed)


def test_s3_answers_503_and_then_restarts(start, options, undisturbed, bucket, flaky_s3):
    run = start(bucket, options, {"AWS_ENDPOINT_URL": flaky_s3.url})
    for (stage, _), fault in ((HALFWAY[1], flaky_s3.slow_down_for), (HALFWAY[3], flaky_s3.restart_after)):
        run.until(lambda stage=stage: time.sleep(0.5) or run.city.stage(stage).receipt_keys(""))
        fault(12)
        assert run.city.stage(stage).manifest() is None
    run.finish()
    assert flaky_s3.refused
    assert_undisturbed(run.city, undisturbed)


@pytest.fixture
def small_disk(tmp_path):
    def mount(*options):
        return subprocess.run(["mount", *options, tmp_path], capture_output=True).returncode == 0

    if not mount("-t", "tmpfs", "-o", "size=200m", "tmpfs"):
        pytest.skip("mounting a small disk needs root")
    yield lambda options: mount("-o", f"remount,{options}")
    subprocess.run(["umount", "--lazy", tmp_path], check=True)


def test_a_full_or_read_only_disk(start, options, undisturbed, tmp_path, small_disk):
    city, changed = copy_of(undisturbed, tmp_path), [*options, "--seed", "1"]
    assert small_disk("ro")
    assert not start(tmp_path, options).finish()["train"]["ran"]
    run = start(tmp_path, changed)
    run.finish(code=2)
    assert "Read-only file system" in run.log

    assert small_disk(f"rw,size={shutil.disk_usage(tmp_path).used + 500_000}")
    run = start(tmp_path, changed)
    run.finish(code=2)
    assert "No space left on device. Free some space" in run.log
    assert_undisturbed(city, undisturbed)

    assert small_disk("size=200m")
    assert start(tmp_path, changed).finish()["train"]["counts"]["steps"] == 300


def test_the_autoscaler_adds_gpu_workers_and_removes_them(options, undisturbed, tmp_path):
    city, ray = without_training(undisturbed, tmp_path), Path(sys.executable).with_name("ray")
    with LocalCluster(fake_gpu_nodes=2) as cluster:
        environment = os.environ | cluster.client_environment

        def gpu_nodes():
            nodes = subprocess.check_output([ray, "list", "nodes", "--format=json"], env=environment)
            return [
                node["state"] for node in json.loads(nodes[nodes.index(b"[") :]) if "GPU" in node["resources_total"]
            ]

        assert gpu_nodes() == []
        job = ["jobs/train.py", "--city", "town", "--store", tmp_path, "--set", "train.workers="]
        log = subprocess.check_output([ray, "job", "submit", "--", *job], env=environment, text=True)
        assert "on 2 GPU workers" in log
        deadline = time.monotonic() + 300
        while "ALIVE" in (states := gpu_nodes()) and time.monotonic() < deadline:
            time.sleep(5)
        assert states == ["DEAD", "DEAD"]
    assert_undisturbed(city, undisturbed)
