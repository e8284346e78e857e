"""A stream on a cluster that loses a node for good."""

import os
import subprocess
import sys

import pytest

from cluster.local import LocalCluster, stop_tree

# The lost actor restarts beside the other, and the two leave too little of its core for the step that feeds them.
STREAM = """
import signal, sys, time
from garner_ray.execution.capacity import Workers
from garner_ray.execution.executor import Step
from garner_ray.execution.ray import connection, executor, nodes, tasks
from garner_ray.pipeline.running import with_repairs
from garner_ray.settings import RuntimeSettings
from garner_ray.store.city import CityStore

signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell's background job starts with it ignored.
nodes._STALLED_S = 5
left = set(range(80))

def read(item):
    time.sleep(0.4)
    return item

def feed(item):
    return item

class Model:
    def __init__(self, folder):
        open(f"{folder}/{tasks.node_name()}.node", "w").close()

    def __call__(self, item):
        return item

def attempt():
    settings = RuntimeSettings(wait_s=60)
    capacity = executor.find_capacity(settings, lambda: None)
    count = sum(kind.count for kind in capacity.machines)
    steps = [Step(read, (), Workers(1, 0.01, 1)), Step(feed, (), Workers(1, 0.3, 1))]
    steps.append(Step(Model, (sys.argv[1],), Workers(count, 0.4, 1)))
    with executor.executor_for(CityStore(sys.argv[1], "town").stage("images"), capacity, settings, list, []) as found:
        for row in found.stream([{"number": number} for number in left], steps, 64):
            left.discard(row["number"])
            print(count, len(left), flush=True)

with connection.connect():
    with_repairs(attempt)
"""


@pytest.mark.ray
@pytest.mark.timeout(240)
def test_a_stream_is_planned_again_for_the_nodes_that_are_left(tmp_path):
    command = [sys.executable, "-c", STREAM, tmp_path]
    with LocalCluster(nodes=2) as cluster:
        run = subprocess.Popen(command, env=os.environ | cluster.client_environment, stdout=subprocess.PIPE, text=True)
        try:
            assert any(len(list(tmp_path.glob("*.node"))) == 2 for _ in run.stdout), "Each node must have an actor"
            stop_tree(cluster.nodes[1], grace_s=0)
            rows = [line for line in run.stdout.read().splitlines() if line[:1].isdigit()]
            assert (run.wait(), rows[-1]) == (0, "1 0")
        finally:
            stop_tree(run, grace_s=0)
