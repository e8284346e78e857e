import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from garner_ray.store.city import CityStore
from tests.made_up import TWO_WORKERS, table_of, town_options

JOB = Path(__file__).parents[2] / "jobs/run.py"


def outside_loopback(trace):
    """Connections and datagrams to other hosts, and sockets that listen on other addresses."""
    found = []
    for line in trace:
        if re.search(r"\blisten\(\d+<TCP", line):
            address = re.search(r"<TCP(?:v6)?:\[(.*?)\]>", line)[1]
        elif target := re.search(r'\b(?:connect|send\w*)\(.*(?:inet_addr\(|AF_INET6, )"([^"]+)"', line):
            address = target[1]
        else:
            continue
        if not re.match(r"\[?(::ffff:)?127\.|\[?::1\b", address):
            found.append(line)
    return found


def test_the_trace_reader_sees_what_it_should():
    bad = [
        "7 listen(3<TCPv6:[[::]:29500]>, 4096) = 0",
        '7 connect(3<TCP:[9]>, {sa_family=AF_INET, sin_port=htons(80), sin_addr=inet_addr("192.0.2.1")}, 16) = 0',
    ]
    assert outside_loopback([*bad, "7 listen(3<TCPv6:[[::ffff:127.0.0.1]:5]>, 9) = 0"]) == bad


@pytest.mark.skipif(not shutil.which("strace"), reason="needs strace")
@pytest.mark.ray
def test_an_embedded_run_stays_on_loopback_and_repeats_its_result(trained_on_ray, town, tiny_clip, tmp_path):
    # Where it is allowed, in a network of its own, so that a failure of this test reaches nobody.
    isolate = ["unshare", "-rn", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
    if not shutil.which("unshare") or subprocess.run([*isolate, "true"], capture_output=True).returncode:
        isolate = []
    strace = ["strace", "-fyy", "--seccomp-bpf", "-e", "trace=connect,listen", "-o", tmp_path / "trace"]
    run = [sys.executable, JOB, "--store", tmp_path, *town_options(town, tiny_clip), *TWO_WORKERS]
    subprocess.run([*isolate, *strace, *run], check=True)
    trace = (tmp_path / "trace").read_text().splitlines()
    assert sum("listen(" in line and "127.0.0.1" in line for line in trace) > 5
    assert outside_loopback(trace) == []
    assert table_of(CityStore(str(tmp_path), "town"), "embeddings").equals(table_of(trained_on_ray, "embeddings"))
