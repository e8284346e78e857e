import json
import logging
import os
import socket
import uuid
from collections import Counter
from pathlib import Path

import pytest
from hypothesis import settings

from garner_ray.execution.ray.connection import LOOPBACK_ONLY, connect
from garner_ray.execution.ray.executor import _SECONDS_WORTH_RAY

# Before anything imports Ray or an S3 client: both reach out by default.
os.environ.update(LOOPBACK_ONLY)
os.environ.update(
    AWS_ACCESS_KEY_ID="test-access-key",
    AWS_SECRET_ACCESS_KEY="test-secret-key",
    AWS_DEFAULT_REGION="us-east-1",
    AWS_EC2_METADATA_DISABLED="true",
    DGLBACKEND="pytorch",
)
# Starting a worker and importing torch in it takes longer than most tests, so idle workers are kept.
os.environ["RAY_idle_worker_killing_time_threshold_ms"] = "120000"  # noqa: SIM112
# At Ray's usual low priority, a cluster's workers would hardly run beside the other tests.
os.environ["RAY_worker_niceness"] = "0"  # noqa: SIM112
# Without the `services` fixture, a download meets a closed port.
os.environ.update(
    {f"GARNER_{name}_URL": "http://127.0.0.1:9" for name in ("NOMINATIM", "GEOFABRIK", "PANORAMAX", "MAPILLARY")}
)
for inherited in (
    "MAPILLARY_TOKEN",
    "RAY_ADDRESS",
    "GARNER_STORE",
    "AWS_PROFILE",
    "AWS_SESSION_TOKEN",
    "AWS_ENDPOINT_URL_S3",
):
    os.environ.pop(inherited, None)
with socket.socket() as probe:
    probe.bind(("127.0.0.1", 0))
    S3_PORT = probe.getsockname()[1]
os.environ["AWS_ENDPOINT_URL"] = f"http://127.0.0.1:{S3_PORT}"

settings.register_profile("seeded", derandomize=True, max_examples=60, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Marks the tests that `make test` leaves out, and deals the tests to pytest-xdist's processes."""
    cases = Counter()
    for item in items:
        needs_ray = "ray_session" in item.fixturenames or item.get_closest_marker("ray")
        cases[item.function] += 1
        if quick := item.get_closest_marker("quick"):
            is_slow = cases[item.function] > quick.args[0]
        else:
            is_slow = needs_ray or {"data", "browser"} & set(item.fixturenames)
        if is_slow:
            item.add_marker(pytest.mark.slow)
        # One Ray keeps two cores busy, so all its tests take turns. A file's other tests share their fixtures.
        item.add_marker(pytest.mark.xdist_group("ray" if needs_ray else f"{item.path.parent.name}-{item.path.stem}"))


@pytest.fixture(scope="session", autouse=True)
def _tasks_stay_in_this_process():
    """The made-up town's shards are so small that Ray would only slow them down."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("garner_ray.execution.ray.executor._SECONDS_WORTH_RAY", float("inf"))
        yield


@pytest.fixture(autouse=True)
def _tasks_go_to_ray_if_asked_for(request, monkeypatch):
    if "ray_session" in request.fixturenames:
        monkeypatch.setattr("garner_ray.execution.ray.executor._SECONDS_WORTH_RAY", _SECONDS_WORTH_RAY)


@pytest.fixture(scope="session")
def data():
    if not os.environ.get("GARNER_TEST_DATA"):
        pytest.skip("GARNER_TEST_DATA does not name the folder of real test data")
    return Path(os.environ["GARNER_TEST_DATA"])


@pytest.fixture(scope="session")
def ray_session():
    with connect():
        yield


@pytest.fixture(scope="session")
def s3_server():
    from moto.server import ThreadedMotoServer

    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    server = ThreadedMotoServer("127.0.0.1", S3_PORT, verbose=False)
    server.start()
    yield
    server.stop()


@pytest.fixture
def bucket(s3_server):
    import boto3

    name = f"test-{uuid.uuid4().hex[:12]}"
    boto3.client("s3").create_bucket(Bucket=name)
    return f"s3://{name}"


@pytest.fixture(scope="session")
def tiny_clip(tmp_path_factory):
    from tests.made_up import write_tiny_clip

    return write_tiny_clip(tmp_path_factory.mktemp("clip"))


@pytest.fixture(scope="session")
def town(tmp_path_factory):
    from tests.made_up import write_town

    return write_town(tmp_path_factory.mktemp("town"))


def _run_town(store, town, encoder, *more):
    from garner_ray.cli.main import main
    from garner_ray.store.city import CityStore
    from tests.made_up import town_options

    assert main(["run", "--store", str(store), *town_options(town, encoder), *more]) == 0
    return CityStore(str(store), "town")


@pytest.fixture(scope="session")
def trained(town, tiny_clip, tmp_path_factory):
    """The made-up town, in many small shards, taken through every stage in this process. Do not change it."""
    return _run_town(tmp_path_factory.mktemp("store"), town, tiny_clip)


@pytest.fixture(scope="session")
def trained_on_ray(ray_session, town, tiny_clip, tmp_path_factory):
    """The same town, taken through every stage on Ray, and trained by two workers. Do not change it."""
    return _run_town(tmp_path_factory.mktemp("ray"), town, tiny_clip, "--workers", "2", "--set", "runtime.ray=always")


@pytest.fixture(scope="session")
def trained_by_paper(trained, tmp_path_factory):
    """The town with the paper's recipe. Do not change it."""
    from garner_ray.cli.main import main
    from tests.made_up import copy_of

    city = copy_of(trained, tmp_path_factory.mktemp("paper"))
    assert main(["train", "--store", city.store, "--recipe", "paper"]) == 0
    return city


@pytest.fixture
def garner(capsys):
    """Runs the command in this process. Gives its JSON summary, or with `fails=True` its error message.

    Its `log` is what the last command wrote to stderr.
    """
    from garner_ray.cli.main import main

    def run(*arguments, fails=False):
        capsys.readouterr()
        code = main([*map(str, arguments), "--json"])
        printed = capsys.readouterr()
        run.log = printed.err
        assert code == (2 if fails else 0), printed.err
        assert "Traceback" not in printed.err
        return printed.err if fails else json.loads(printed.out)

    return run


@pytest.fixture
def flaky_s3(s3_server):
    from tests.flaky_s3 import FlakyS3

    server = FlakyS3()
    server.start()
    yield server
    server.stop()


@pytest.fixture
def services(monkeypatch):
    from tests.fake_services import FakeServices

    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    fake = FakeServices()
    for name, value in fake.environment().items():
        monkeypatch.setenv(name, value)
    yield fake
    fake.stop()
