"""A stream on a cluster that loses a node for good."""

import os
import subprocess
import sys

import pytest

from cluster.local import LocalCluster, stop_tree

# The lost actor restarts beside the other, and the two leave no CPU for the step after them.
STREAM = """
import sys, time
from garner_ray.execution.capacity import Workers
from garner_ray.execution.executor import Step
from garner_ray.execution.ray import connection, executor, nodes
from garner_ray.pipeline.running import with_repairs
from garner_ray.settings import RuntimeSettings
from garner_ray.store.city import CityStore

nodes._STALLED_S = 5
left = set(range(80))

class Slow:
    def __call__(self, item):
        time.sleep(0.3)
        return item

def passed_on(item):
    return item

def attempt():
    settings = RuntimeSettings(wait_s=60)
    capacity = executor.find_capacity(settings, lambda: None)
    count = sum(kind.count for kind in capacity.machines)
    steps = [Step(Slow, (), Workers(count, 0.5, 1)), Step(passed_on, (), Workers(1, 0.01, 1))]
    with executor.executor_for(CityStore(sys.argv[1], "town").stage("images"), capacity, settings, list, []) as found:
        for row in found.stream([{"number": number} for number in left], steps, 64):
            left.discard(row["number"])
            print(count, len(found.runs_by_node), len(left), flush=True)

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
            assert any(line.startswith("2 2 ") for line in run.stdout), "Both nodes must have worked"
            stop_tree(cluster.nodes[1], grace_s=0)
            rows = [line for line in run.stdout.read().splitlines() if line[:1].isdigit()]
            assert (run.wait(), rows[-1]) == (0, "1 1 0")
        finally:
            stop_tree(run, grace_s=0)
