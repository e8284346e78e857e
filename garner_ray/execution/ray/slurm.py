"""Runs a command on a Ray cluster that spans a Slurm allocation. `cluster/slurm.sbatch` calls it.

The batch script's process starts one `srun` task on each node, waits for their Ray nodes, and runs the command. Each
task takes free ports and a folder of its own, and ends its own processes, so other jobs on its node are undisturbed.
"""

import os
import secrets
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import psutil

from garner_ray.errors import GarnerError
from garner_ray.execution.ray.connection import EVERYWHERE, NO_USAGE_REPORTS, private_home
from garner_ray.execution.ray.node_settings import node_sizes, short_path_to

_NODE_TASK = "--be-a-node"
_START_TIMEOUT_S = 600
# Slurm kills a job 30 s after it has asked it to end.
_GRACE_S = 10


def _scontrol(*words: str) -> list[str]:
    return subprocess.check_output(["scontrol", *words], text=True).split()


def _address_of(node: str) -> str:
    """Return the IP address by which Slurm reaches another node."""
    name = next(word for word in _scontrol("show", "node", node) if word.startswith("NodeAddr="))
    return socket.gethostbyname(name.partition("=")[2])


def _own_address_towards(peer: str) -> str:
    """Return this host's address on the route to `peer`. Its own name may resolve to loopback. Nothing is sent."""
    with socket.socket(type=socket.SOCK_DGRAM) as probe:
        probe.connect((peer, 1))
        return str(probe.getsockname()[0])


def _interface_of(address: str) -> str:
    return next(name for name, found in psutil.net_if_addrs().items() if any(one.address == address for one in found))


def _free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("", 0))
        return int(probe.getsockname()[1])


@contextmanager
def _running(command: list[str], environment: dict[str, str], **how: int) -> Iterator["subprocess.Popen[bytes]"]:
    """Run a command within the block. Then ask it to end, and kill what is left of it and of its descendants.

    One that has a pipe as its input is asked by closing that. Told to end, `srun` would kill its tasks at once.
    """
    process = subprocess.Popen(command, env=environment, **how)  # type: ignore[call-overload]
    try:
        yield process
    finally:
        with suppress(psutil.NoSuchProcess):
            family = psutil.Process(process.pid).children(recursive=True) if process.poll() is None else []
            if process.stdin:
                process.stdin.close()
            else:
                process.terminate()
            with suppress(subprocess.TimeoutExpired):
                process.wait(_GRACE_S)
            process.kill()
            for member in family:
                with suppress(psutil.NoSuchProcess):
                    member.kill()
        process.wait()


def _wait_for_port(host: str, port: int) -> None:
    deadline = time.monotonic() + _START_TIMEOUT_S
    while time.monotonic() < deadline:
        with suppress(OSError), socket.create_connection((host, port), timeout=2):
            return
        time.sleep(0.5)
    raise GarnerError(f"Ray's head at {host}:{port} did not answer. Check that the nodes may connect to each other.")


def _be_a_node(head: str) -> int:
    """Run this host's Ray node until it fails or our input ends. `head` is Slurm's name for the head's node."""

    def stop_at_end_of_input() -> None:
        os.read(sys.stdin.fileno(), 1)
        os.kill(os.getpid(), signal.SIGTERM)

    threading.Thread(target=stop_at_end_of_input, daemon=True).start()
    head_host, _, port = os.environ["RAY_ADDRESS"].rpartition(":")
    is_head = os.environ["SLURMD_NODENAME"] == head
    address = head_host if is_head else _own_address_towards(head_host)
    with ExitStack() as stack:
        home = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="garner-", ignore_cleanup_errors=True)))
        options: dict[str, object] = {
            **node_sizes(),
            "node_ip_address": address,
            "temp_dir": stack.enter_context(short_path_to(home / "ray")),
            "dashboard_agent_listen_port": 0,
            "min_worker_port": 0,
            "max_worker_port": 0,
        }
        if is_head:
            options |= {"port": port, "include_dashboard": False, "ray_client_server_port": _free_port()}
        else:
            _wait_for_port(head_host, int(port))
            options["address"] = os.environ["RAY_ADDRESS"]
        command = [sys.executable, "-m", "ray.scripts.scripts", "start", "--block", *(["--head"] if is_head else [])]
        command += [f"--{name.replace('_', '-')}={value}" for name, value in options.items()]
        # gloo would otherwise listen on the address of the host's name.
        environment = {"GLOO_SOCKET_IFNAME": _interface_of(address), **os.environ, **private_home(home)}
        del environment["RAY_ADDRESS"]
        with suppress(KeyboardInterrupt):  # It is how the job ends, and no failure.
            return stack.enter_context(_running(command, environment, stdout=subprocess.DEVNULL)).wait()
    return 0


def _wait_for_nodes(count: int, tasks: "subprocess.Popen[bytes]") -> None:
    from ray._raylet import GcsClient  # type: ignore[attr-defined]

    deadline = time.monotonic() + _START_TIMEOUT_S
    host, _, port = os.environ["RAY_ADDRESS"].rpartition(":")
    while tasks.poll() is None and time.monotonic() < deadline:
        with suppress(OSError), socket.create_connection((host, int(port)), timeout=2):
            if len(GcsClient(address=os.environ["RAY_ADDRESS"]).get_all_node_info()) >= count:
                return
        time.sleep(0.5)
    raise GarnerError(f"Ray did not start on all {count} nodes. The lines above say why.")


def _run_on_allocation(command: list[str]) -> int:
    """Start Ray on every node, run the command against it, and return the command's exit code."""
    if not command or "SLURM_JOB_NODELIST" not in os.environ:
        raise GarnerError("Give Slurm a command to run, as in: sbatch cluster/slurm.sbatch garner run --city lyon")
    head = os.environ["SLURMD_NODENAME"]
    others = [node for node in _scontrol("show", "hostnames", os.environ["SLURM_JOB_NODELIST"]) if node != head]
    os.environ["RAY_ADDRESS"] = "local"  # On one node, the command starts a private Ray if it needs one.
    with ExitStack() as stack:
        if others:
            os.environ["RAY_ADDRESS"] = f"{_own_address_towards(_address_of(others[0]))}:{_free_port()}"
            # The token travels in the environment, since other users can read a command line.
            os.environ.update(NO_USAGE_REPORTS, RAY_AUTH_MODE="token", RAY_AUTH_TOKEN=secrets.token_hex(32))
            for name, value in EVERYWHERE.items():
                os.environ.setdefault(name, value)
            # A node that fails must not end the others: its work goes on there.
            srun = ["srun", f"--ntasks={1 + len(others)}", "--ntasks-per-node=1", "--kill-on-bad-exit=0", "--wait=0"]
            srun += ["--no-kill", "--export=ALL"]
            node_task = [sys.executable, "-m", __spec__.name, _NODE_TASK, head]
            tasks = stack.enter_context(_running([*srun, *node_task], dict(os.environ), stdin=subprocess.PIPE))
            _wait_for_nodes(1 + len(others), tasks)
            print(f"Ray is up on {1 + len(others)} nodes, with its head on {head}", file=sys.stderr, flush=True)
        return stack.enter_context(_running(command, dict(os.environ))).wait()


def main(words: list[str]) -> int:
    """Run a node's task, or else the command in `words`."""
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.default_int_handler)
    try:
        return _be_a_node(words[1]) if words[:1] == [_NODE_TASK] else _run_on_allocation(words)
    except KeyboardInterrupt:
        return 130
    except (GarnerError, FileNotFoundError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 2


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
