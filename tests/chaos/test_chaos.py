"""Real processes die in the middle of real runs. Each case must end with the undisturbed embeddings.

`make test-all` runs the likeliest: the driver dies, and workers do. Those marked `chaos` are left to `make chaos`.
"""

import json
import os
import shutil
import signal
import subprocess
import sys
import time
from contextlib import suppress

import psutil
import pytest

from cluster.local import LocalCluster, stop_tree
from garner_ray.store import files
from garner_ray.store.city import LOOSE, CityStore
from tests.made_up import TWO_WORKERS, copy_of, last_of_each, table_of, town_options, write_town

pytestmark = [pytest.mark.ray, pytest.mark.timeout(900)]


@pytest.fixture(scope="module")
def options(tiny_clip, tmp_path_factory):
    """Enough small tasks that every stage can be caught halfway."""
    town = write_town(tmp_path_factory.mktemp("town"), side=18, photos=480)
    settings = ["roads.shard_roads=40", "images.shard_photos=8", "graphs.index_mib=0.008", "train.checkpoint_s=0"]
    settings.append("runtime.ray=always")
    return [
        *town_options(town, tiny_clip),
        *TWO_WORKERS,
        "--steps",
        "300",
        *(word for s in settings for word in ("--set", s)),
    ]


class Run:
    def __init__(self, store, options, environment=None, command="run"):
        self.city = CityStore(str(store), "town")
        line = [sys.executable, "-m", "garner_ray", command, "--json", "--store", str(store), *last_of_each(options)]
        self.process = subprocess.Popen(
            line, env=os.environ | (environment or {}), text=True, stdout=-1, stderr=-1, start_new_session=True
        )

    def until(self, condition):
        while not (found := condition()):
            assert self.process.poll() is None, self.process.stderr.read()
            time.sleep(0.005)
        return found

    def until_receipts(self, stage, group, count=2):
        def stored():
            if group == LOOSE:
                return len(stored_batches(self.city))
            return sum(key.startswith(group) for key in self.city.stage(stage).receipt_keys(""))

        self.until(lambda: stored() >= count)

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
    # A worker that was still starting has not taken its `ray::` title. It ends when it gives up on connecting.
    with suppress(psutil.Error):
        psutil.wait_procs([one for one in alive if "default_worker.py" in " ".join(one.cmdline())], timeout=120)
    left = []
    for process in alive:
        with suppress(psutil.NoSuchProcess):
            left += [process.cmdline()] * (process.status() != psutil.STATUS_ZOMBIE)
            process.kill()
    assert left == []


def stored_batches(city):
    return [name for name in files.walk(city.uri(f"images/{LOOSE}")) if "/." not in name]


def finished_tasks(city):
    """When each lasting receipt was written. A task that ran again would have written its own again."""
    passing = ("checkpoints", "/.", "/scratch/")
    receipts = {name: found.version for name, found in files.walk(city.uri()).items() if "/receipts/" in name}
    return {name: version for name, version in receipts.items() if not any(part in name for part in passing)}


HALFWAY = [("roads", "write_road_shard"), ("images", LOOSE), ("graphs", "search_part"), ("train", "checkpoints")]


def test_a_run_in_one_process_is_killed_while_it_encodes_and_while_it_trains(start, options, tmp_path):
    alone = [*options, "--workers", "1", "--steps", "100", "--set", "roads.shard_roads=16000"]
    alone += ["--set", "runtime.ray=auto", "--set", "runtime.device=cpu"]
    for stage, group in (("images", LOOSE), ("train", "checkpoints")):
        run = start(tmp_path / "killed", alone)
        run.until_receipts(stage, group)
        assert not run.family()
        run.process.kill()
        run.process.wait()
    assert start(tmp_path / "killed", alone).finish()["train"]["counts"]["resumed_from_step"] >= 20
    assert run.city.stage("images").manifest().counts["reused"] >= 16
    (whole := start(tmp_path / "whole", alone)).finish()
    assert_undisturbed(run.city, whole.city)


def test_the_driver_is_killed_in_each_stage(start, options, undisturbed, tmp_path):
    finished = {}
    for stage, group in [*HALFWAY, ("train", "embed_roads")]:
        run = start(tmp_path, options)
        run.until_receipts(stage, group)
        family = run.family()
        run.process.kill()
        run.process.wait()
        assert run.city.stage(stage).manifest() is None
        assert_all_end(family, agents_linger=True)
        finished = finished_tasks(run.city) | finished
        if stage == "images":
            stored_photos = 8 * len(stored_batches(run.city))
    stages = start(tmp_path, options).finish()
    assert finished.items() <= finished_tasks(run.city).items()
    assert 16 <= stored_photos == stages["embed-svi"]["counts"]["reused"]
    assert stages["embed-svi"]["counts"]["encoded"] == 480 - stored_photos
    assert stages["train"]["counts"]["resumed_from_step"] >= 20
    assert_undisturbed(run.city, undisturbed)


def test_an_encoder_a_faiss_worker_and_a_trainer_are_killed(start, options, undisturbed, tmp_path):
    run, finished = start(tmp_path, options), {}
    for (stage, group), title in zip(HALFWAY[1:], ["EncoderStep", "search_part", "RayTrainWorker"], strict=True):
        run.until_receipts(stage, group)
        run.kill_worker(title)
        assert run.city.stage(stage).manifest() is None
        # Ray runs the killed worker's last task again if its answer had not arrived.
        finished = dict(sorted(finished_tasks(run.city).items(), key=lambda item: int(item[1]))[:-1]) | finished
    assert run.finish()["train"]["counts"]["resumed_from_step"] >= 20
    assert finished.items() <= finished_tasks(run.city).items()
    assert_undisturbed(run.city, undisturbed)


def without_training(undisturbed, store):
    city = copy_of(undisturbed, store)
    shutil.rmtree(city.uri("train"))
    return city


@pytest.mark.chaos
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


@pytest.mark.chaos
def test_two_runs_at_once_do_the_work_once(start, options, undisturbed, tmp_path):
    city = without_training(undisturbed, tmp_path)
    runs = [start(tmp_path, options), start(tmp_path, options)]
    assert sorted(run.finish()["train"]["ran"] for run in runs) == [False, True]
    assert_undisturbed(city, undisturbed)


@pytest.mark.chaos
def test_a_node_leaves_a_three_node_cluster(start, options, undisturbed, tmp_path):
    with LocalCluster(nodes=3) as cluster:
        run = start(tmp_path, options, cluster.client_environment)
        run.until_receipts("images", LOOSE)

        def encoding_node():
            for node in cluster.nodes[1:]:
                with suppress(psutil.Error):
                    if any("EncoderStep" in " ".join(p.cmdline()) for p in psutil.Process(node.pid).children(True)):
                        return node
            return cluster.nodes[1]

        stop_tree(encoding_node(), grace_s=0)
        assert run.city.stage("images").manifest() is None
        assert len(run.finish()["build-graphs"]["tasks"]["run_by_node"]) == 2
    assert_undisturbed(run.city, undisturbed)


@pytest.mark.chaos
def test_s3_answers_503_and_then_restarts(start, options, undisturbed, bucket, flaky_s3):
    run = start(bucket, options, {"AWS_ENDPOINT_URL": flaky_s3.url})
    for stage, has_begun, fault in (
        ("images", lambda: stored_batches(run.city), flaky_s3.slow_down_for),
        ("train", lambda: run.city.stage("train").receipt_keys(""), flaky_s3.restart_after),
    ):
        run.until(lambda has_begun=has_begun: time.sleep(0.5) or has_begun())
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


@pytest.mark.chaos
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
