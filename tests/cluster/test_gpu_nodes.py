"""The main job under Ray's real autoscaler, from no workers, with make-believe GPU nodes and everything on S3."""

import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import numpy as np
import psutil
import pytest
import requests
import s3fs

from cluster.local import LocalCluster
from garner_ray.arrays import vector_matrix
from garner_ray.store.city import CityStore
from tests.cluster.jobs import submit
from tests.flaky_s3 import FlakyS3
from tests.made_up import TWO_WORKERS, last_of_each, table_of, town_options

pytestmark = [pytest.mark.ray, pytest.mark.timeout(900)]

STORE, PHOTOS, BATCH_PHOTOS = "s3://gpu-test/store", 120, 4


@pytest.fixture(scope="module")
def s3(s3_server, town):
    s3fs.S3FileSystem().mkdir("gpu-test")
    s3fs.S3FileSystem().put(str(town), "gpu-test/town", recursive=True)
    server = FlakyS3()
    server.start()
    yield server
    server.stop()


@pytest.fixture(scope="module")
def cluster(s3):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GARNER_STORE", STORE)
        patch.setenv("AWS_ENDPOINT_URL", s3.url)
        with LocalCluster(fake_gpu_nodes=2) as started:
            patch.undo()
            yield started


def dashboard(cluster, path):
    settings = cluster.client_environment
    token = {"Authorization": f"Bearer {settings['RAY_AUTH_TOKEN']}"}
    answer = requests.get(settings["RAY_API_SERVER_ADDRESS"] + path, headers=token, timeout=60)
    answer.raise_for_status()
    return answer.json()


def listed(cluster, kind):
    return dashboard(cluster, f"/api/v0/{kind}?limit=10000&detail=1")["data"]["result"]["result"]


def gpu_nodes(cluster):
    return {
        node["node_id"][-8:]: node["state"] for node in listed(cluster, "nodes") if "GPU" in node["resources_total"]
    }


def assert_gpu_nodes_go(cluster):
    deadline = time.monotonic() + 300
    while "ALIVE" in gpu_nodes(cluster).values() and time.monotonic() < deadline:
        time.sleep(2)
    assert set(gpu_nodes(cluster).values()) == {"DEAD"}


def encoders(cluster):
    found = []
    for process in psutil.Process(cluster.nodes[0].pid).children(recursive=True):
        with suppress(psutil.Error):
            found += [process] * ("EncoderStep" in " ".join(process.cmdline()))
    return found


@pytest.fixture(scope="module")
def encoding(cluster, s3, tiny_clip):
    """The log of a bare job whose encoder was killed halfway, and its requests to S3."""
    options = town_options("s3://gpu-test/town", tiny_clip) + TWO_WORKERS
    settings = {"--images": "images.source", "--encoder": "images.encoder", "--workers": "train.workers"}
    settings |= {"--steps": "train.steps", "--recipe": "train.recipe"}
    remembered = ["--set", f"images.shard_photos={BATCH_PHOTOS}"]
    for flag, value in zip(options[2::2], options[3::2], strict=True):
        remembered[:0] = ["--set", f"{settings[flag]}={value}"] if flag in settings else [flag, value]
    code, log = submit(cluster, "--", "jobs/prepare_roads.py", "--city", "nyc", *last_of_each(remembered))
    assert (code, gpu_nodes(cluster)) == (0, {}), log

    asked, halfway, killed = Counter(), threading.Event(), threading.Event()

    def watch(method, path):
        asked[method, path] += 1
        if method == "PUT" and "/loose/" in path:
            halfway.set()
        if method == "GET" and path.endswith(".png") and halfway.is_set():
            killed.wait(50)  # So that the job cannot end first.

    s3.on_request = watch
    with ThreadPoolExecutor() as pool:
        job = pool.submit(submit, cluster, "jobs/embed_svi.py")
        while not halfway.wait(0.1):
            assert not job.done(), job.result()[1]
        (encoder,) = encoders(cluster)
        encoder.kill()
        killed.set()
        code, log = job.result()
    assert code == 0, log
    return log, asked.copy()


def test_a_bare_job_encodes_on_a_gpu_node_that_comes_and_goes(cluster, encoding, trained_on_ray):
    log, city = encoding[0], CityStore(STORE, "nyc")
    assert "on 1 GPU worker" in log
    assert "photos a second; the encoders waited" in log
    on_cluster, on_laptop = (table_of(found, "images").sort_by("image_id") for found in (city, trained_on_ray))
    assert on_cluster["image_id"].equals(on_laptop["image_id"])
    np.testing.assert_allclose(*(vector_matrix(table["embedding"]) for table in (on_cluster, on_laptop)), atol=1e-5)
    # The autoscaler may replace a node that idles for seconds, or add one while the killed encoder restarts.
    run_by_node = city.stage("images").manifest().tasks["run_by_node"]
    assert sum(run_by_node.get(node, 0) for node in gpu_nodes(cluster)) >= PHOTOS / BATCH_PHOTOS
    assert_gpu_nodes_go(cluster)


def test_a_killed_encoder_loses_only_the_batch_in_hand(cluster, encoding):
    asked = encoding[1]
    assert [times for (method, path), times in asked.items() if method == "GET" and ".png" in path] == [1] * PHOTOS
    stored = [times for (method, path), times in asked.items() if method == "PUT" and "/loose/" in path]
    assert stored == [1] * (PHOTOS // BATCH_PHOTOS)
    facts = CityStore(STORE, "nyc").stage("images").manifest().facts["encoding"]
    assert (facts["encoders"], facts["batches"]) == (2, PHOTOS // BATCH_PHOTOS)
    # Ray sends three again at most: the batch in hand, and the two that waited behind it.
    again = [task for task in listed(cluster, "tasks") if "EncoderStep" in task["name"] and task["attempt_number"]]
    assert len({task["task_id"] for task in again if "submit" in task["func_or_class_name"]}) <= 3


@pytest.mark.usefixtures("encoding")
def test_the_next_job_searches_and_trains_on_gpu_nodes(cluster, trained_on_ray):
    code, log = submit(cluster, "--", "jobs/train.py", "--city", "nyc", "--set", "runtime.device=gpu")
    assert code == 0, log
    assert "Training the garner recipe for up to 20 steps on 2 GPU workers" in log
    city = CityStore(STORE, "nyc")
    on_cluster, on_laptop = table_of(city, "embeddings"), table_of(trained_on_ray, "embeddings")
    assert on_cluster["road_id"].equals(on_laptop["road_id"])
    np.testing.assert_allclose(*(vector_matrix(table["embedding"]) for table in (on_cluster, on_laptop)), atol=1e-3)
    used = {stage: set(city.stage(stage).manifest().tasks["run_by_node"]) for stage in ("graphs", "train")}
    assert len(used["graphs"] & set(gpu_nodes(cluster))) >= 1
    assert len(used["train"] & set(gpu_nodes(cluster))) == 2
    (run,) = dashboard(cluster, "/api/train/v2/runs/v1")["train_runs"]
    assert (run["status"], len(run["attempts"][-1]["workers"])) == ("FINISHED", 2)
    assert_gpu_nodes_go(cluster)


def test_small_cities_share_one_encoder_on_a_gpu_node(cluster, tiny_clip, trained_on_ray):
    rows = "".join(f"{name},roads.gpkg,photos.csv\n" for name in "abc")
    s3fs.S3FileSystem().write_text("gpu-test/town/cities.csv", f"name,map,photos\n{rows}")
    store = "s3://gpu-test/many"
    options = ["--cities", "s3://gpu-test/town/cities.csv", "--store", store, "--encoder", tiny_clip]
    code, log = submit(cluster, "--", "jobs/embed_svi.py", *options)
    assert code == 0, log
    assert "3 cities share 1 GPU worker" in log
    expected = vector_matrix(table_of(trained_on_ray, "images").sort_by("image_id")["embedding"])
    for city in (CityStore(store, name) for name in "abc"):
        found = vector_matrix(table_of(city, "images").sort_by("image_id")["embedding"])
        np.testing.assert_allclose(found, expected, atol=1e-5)
        assert city.stage("images").manifest().usage["gpu_s"] > 0
