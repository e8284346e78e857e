"""Both executors keep the same contract. Shuffles are compared with a plain grouping of the same rows."""

import os
import time
from functools import partial
from pathlib import Path

import numpy as np
import psutil
import pyarrow as pa
import pytest

from garner_ray.errors import DamagedFileError, GarnerError
from garner_ray.execution.capacity import Workers
from garner_ray.execution.executor import Step
from garner_ray.execution.in_process import InProcessExecutor
from garner_ray.execution.ray.executor import executor_for, find_capacity
from garner_ray.execution.shuffle import receive, send
from garner_ray.execution.tasks import task
from garner_ray.settings import RuntimeSettings
from garner_ray.store import files
from garner_ray.store.city import CityStore
from garner_ray.store.manifest import Receipt

SCHEMA = pa.schema({"value": pa.int64()})


@task("send_values")
def send_values(stage, values, *, count):
    return send(stage, pa.table({"value": values}, SCHEMA), np.array(values, dtype=int) % count, count)


@task("add_up")
def add_up(stage, inbox):
    return Receipt(counts={"sum": sum(receive(stage.city, inbox, SCHEMA)["value"].to_pylist())})


@pytest.fixture
def here(tmp_path):
    return InProcessExecutor(CityStore(str(tmp_path), "c").stage("s"))


def on_ray(stage):
    settings = RuntimeSettings(ray="always", device="cpu")
    return executor_for(stage, find_capacity(settings, list), settings, list, [])


@pytest.fixture(params=["in process", pytest.param("on Ray", marks=pytest.mark.ray)])
def executor(request, here):
    if request.param == "in process":
        yield here
        return
    request.getfixturevalue("ray_session")
    with on_ray(here.stage) as made:
        yield made


def random_senders(seed, senders, rows):
    rng = np.random.default_rng(seed)
    return [rng.integers(0, 10**6, rng.integers(0, rows)).tolist() for _ in range(senders)]


def assert_regrouped(executor, senders, count):
    inboxes, _ = executor.shuffle("", send_values, senders, count=count)
    found = [sorted(receive(executor.stage.city, inbox, SCHEMA)["value"].to_pylist()) for inbox in inboxes]
    values = [value for some in senders for value in some]
    assert found == [sorted(value for value in values if value % count == receiver) for receiver in range(count)]


@pytest.mark.parametrize(("senders", "count"), [(0, 3), (1, 1), (1, 40), (5, 16), (30, 17), (20, 90)])
def test_each_receiver_gets_its_rows(here, senders, count):
    assert_regrouped(here, random_senders(count, senders, 60), count)


def test_a_shuffle_works_on_s3(executor, bucket):
    executor.stage = CityStore(bucket, "c").stage("s")
    assert_regrouped(executor, random_senders(0, 4, 100), 20)


def test_reads_grow_more_slowly_than_the_pairs_of_tasks(here, monkeypatch):
    real, reads = files.read, []
    monkeypatch.setattr(files, "read", lambda uri, **span: reads.append(uri) or real(uri, **span))
    inboxes, _ = here.shuffle("", send_values, [list(range(100 * n, 100 * n + 100)) for n in range(100)], count=100)
    here.map("", add_up, inboxes)
    assert sum(uri.endswith(".pieces") for uri in reads) == 2 * 100 * 10


@pytest.mark.parametrize("count", [8, 64])
def test_one_new_row_has_one_receiver_work_again(here, count):
    senders = [list(range(n, n + 64)) for n in range(16)]
    before = here.map("", add_up, here.shuffle("", send_values, senders, count=count)[0])
    senders[-1].append(count + 5)
    inboxes, _ = here.shuffle("", send_values, senders, count=count)
    here.runs_by_node.clear()
    after = here.map("", add_up, inboxes)
    gains = [new.counts["sum"] - old.counts["sum"] for old, new in zip(before, after, strict=True)]
    assert gains == [(count + 5) * (receiver == 5) for receiver in range(count)]
    # With relays, the receivers of the same group may get their rows in other pieces.
    assert here.summary()["run"] <= (1 if count == 8 else 8)


@pytest.mark.parametrize("damage", [lambda data: data[:-1], lambda data: data[:50], lambda data: data[:-1] + b"x"])
def test_a_damaged_piece_is_noticed(here, damage):
    (_, inbox), sent = here.shuffle("", send_values, [[0, 1]], count=2)
    path = Path(here.stage.city.uri(sent.file("sent").path))
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(DamagedFileError):
        receive(here.stage.city, inbox)


def count_up(item):
    for number in range(item["last"][0].as_py()):
        yield pa.table({"number": [number]})


class Multiply:
    def __init__(self, factor):
        self.factor = factor()

    def __call__(self, item):
        return pa.table({"number": [self.factor * item["number"][0].as_py()]})


def test_a_stream_passes_every_item_through_every_step(executor):
    light = Workers(1, 0.01, 1)
    steps = [Step(count_up, (), light), Step(Multiply, (executor.broadcast(partial(int, "7")),), Workers(1, 0.5, 1))]
    rows = list(executor.stream([{"last": 2}, {"last": 3}], steps, item_bytes=8))
    assert sorted(row["number"] for row in rows) == [0, 0, 7, 7, 14]
    assert executor.summary()["run"] == 5


class Tally:
    total = 0

    def add(self, number):
        self.total += number
        return self.total


def test_calls_come_back_in_order_and_share_one_object(executor):
    with executor.share(Tally) as tally:
        assert executor.call("", lambda number: (tally.add(number), -number)[1], range(9)) == list(range(0, -9, -1))
        assert tally.add(0) == 36


def test_an_error_on_a_worker_comes_back_as_it_was_raised(here, ray_session):
    def refuse(_):
        raise GarnerError("No such file.")

    with pytest.raises(GarnerError) as raised, on_ray(here.stage) as executor:
        executor.call("", refuse, [1])
    assert (type(raised.value), str(raised.value)) == (GarnerError, "No such file.")


@pytest.mark.parametrize(("tasks", "rounds"), [(1, 400), (4, 50)])
def test_failed_tasks_never_take_the_driver_with_them(here, ray_session, capfd, tasks, rounds):
    def refuse(_):
        raise GarnerError("No such file.")

    # Cancelling a task in the instant of its reply aborts the process, so it takes many failures to meet one.
    for _ in range(rounds):
        with pytest.raises(GarnerError, match="No such file"), on_ray(here.stage) as executor:
            executor.call("", refuse, range(tasks))
    assert "Traceback" not in capfd.readouterr().err


def test_a_failed_task_ends_the_one_beside_it(here, ray_session, tmp_path):
    def sleep_or_refuse(sleeps):
        if sleeps:
            (tmp_path / str(os.getpid())).mkdir()
            time.sleep(3600)
        while not list(tmp_path.glob("[0-9]*")):
            time.sleep(0.05)
        raise GarnerError("No such file.")

    with pytest.raises(GarnerError), on_ray(here.stage) as executor:
        executor.call("", sleep_or_refuse, [True, False])
    (sleeper,) = tmp_path.glob("[0-9]*")
    deadline = time.monotonic() + 60
    while psutil.pid_exists(int(sleeper.name)):
        assert time.monotonic() < deadline
        time.sleep(0.1)
