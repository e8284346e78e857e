#!/usr/bin/env python3
"""Starts a multi-node Ray cluster on this machine, on loopback, until Ctrl-C."""

import argparse
import json
import os
import secrets
import shlex
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import psutil

from garner_ray.execution.ray.connection import LOOPBACK_ONLY, private_home

REPOSITORY = Path(__file__).resolve().parents[1]
# The names under which Ray's fake node provider knows the head.
_FAKE_HEAD_ID = "f" * 51 + "0" * 5
_FAKE_HEAD_TYPE = "ray.head.default"
_OBJECT_STORE_BYTES = 600 << 20
_MEMORY_BYTES = 2 << 30
_START_TIMEOUT_S = 120


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])


@dataclass(frozen=True)
class NodeGroup:
    """Nodes that the autoscaler may add. Their CPUs and GPUs exist only in Ray's scheduler."""

    count: int
    cpus: int
    gpus: int = 0

    def node_type(self) -> dict[str, Any]:
        # Ray Data asks for more nodes by their shape, memory included.
        resources = {"CPU": self.cpus, "memory": _MEMORY_BYTES, "object_store_memory": _OBJECT_STORE_BYTES}
        resources |= {"GPU": self.gpus} if self.gpus else {}
        return {"resources": resources, "node_config": {}, "min_workers": 0, "max_workers": self.count}


def _autoscaler_config(address: str, groups: Sequence[NodeGroup]) -> dict[str, Any]:
    return {
        "cluster_name": "garner-local",
        "max_workers": sum(group.count for group in groups),
        "idle_timeout_minutes": 0.25,
        "provider": {
            "type": "external",
            "module": "cluster.fake_nodes.NodeProvider",
            "gcs_address": address,
            "head_node_id": _FAKE_HEAD_ID,
            **dict.fromkeys(
                ("use_node_id_as_ip", "disable_node_updaters", "disable_launch_config_check", "launch_multiple"), True
            ),
        },
        "head_node_type": _FAKE_HEAD_TYPE,
        "available_node_types": {
            _FAKE_HEAD_TYPE: {"resources": {"CPU": 2, "memory": _MEMORY_BYTES}, "node_config": {}, "max_workers": 0},
            **{f"{group.cpus}-cpus-{group.gpus}-gpus": group.node_type() for group in groups},
        },
        "auth": {},
        **{
            name: []
            for name in (
                "initialization_commands", "setup_commands", "head_setup_commands", "worker_setup_commands",
                "head_start_ray_commands", "worker_start_ray_commands", "cluster_synced_files",
            )
        },
        "file_mounts": {},
    }  # fmt: skip


class LocalCluster:
    """`nodes` nodes of one CPU each; or a head whose autoscaler may add `fake_gpu_nodes`, and those of `groups`."""

    def __init__(self, nodes: int = 3, fake_gpu_nodes: int = 0, groups: Sequence[NodeGroup] = ()) -> None:
        self._node_count = nodes
        self._groups = [group for group in (NodeGroup(fake_gpu_nodes, cpus=2, gpus=1), *groups) if group.count]
        self._stack = ExitStack()
        self.nodes: list[subprocess.Popen[bytes]] = []
        self.address = f"127.0.0.1:{free_port()}"
        self._dashboard_port = free_port()
        self.client_environment = LOOPBACK_ONLY | {
            "RAY_ADDRESS": self.address,
            "RAY_API_SERVER_ADDRESS": f"http://127.0.0.1:{self._dashboard_port}",
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": secrets.token_hex(32),
        }

    def __enter__(self) -> Self:
        try:
            self._start()
        except BaseException:
            self._stack.close()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    def _start(self) -> None:
        # A short path, since Ray puts sockets in it.
        self.folder = Path(self._stack.enter_context(tempfile.TemporaryDirectory(None, "g", "/tmp", True)))
        self._environment = os.environ | self.client_environment | private_home(self.folder)
        self._environment.setdefault("RAY_idle_worker_killing_time_threshold_ms", "60000")  # As in the Dockerfile.
        self._environment["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
        del self._environment["RAY_ADDRESS"], self._environment["RAY_API_SERVER_ADDRESS"]
        head = ["ray", "start", "--block", "--head", "--num-gpus=0", f"--object-store-memory={_OBJECT_STORE_BYTES}"]
        head += [f"--dashboard-agent-listen-port={free_port()}", "--min-worker-port=0", "--max-worker-port=0"]
        head += [f"--port={self.address.split(':')[1]}", f"--dashboard-port={self._dashboard_port}"]
        head += [f"--temp-dir={self.folder}", f"--ray-client-server-port={free_port()}"]
        if self._groups:
            config = self.folder / "ray_bootstrap_config.yaml"
            config.write_text(json.dumps(_autoscaler_config(self.address, self._groups)))
            self._environment |= {"RAY_FAKE_CLUSTER": "1", "RAY_enable_autoscaler_v2": "1"}
            self._environment["RAY_OVERRIDE_RESOURCES"] = json.dumps({"memory": _MEMORY_BYTES})
            self._environment["PYTHONPATH"] = os.pathsep.join(
                [str(REPOSITORY), *filter(None, [os.getenv("PYTHONPATH")])]
            )
            self._environment |= dict.fromkeys(
                ("RAY_CLOUD_INSTANCE_ID", "RAY_OVERRIDE_NODE_ID_FOR_TESTING"), _FAKE_HEAD_ID
            )
            self._start_node(*head, "--num-cpus=2", f"--autoscaling-config={config}")
        else:
            self._start_node(*head, "--num-cpus=1")
            for _ in range(self._node_count - 1):
                self._start_node(sys.executable, __file__, "--join", self.address)

    def _start_node(self, *command: str) -> None:
        log = self.folder / f"node-{len(self.nodes)}.log"
        with log.open("wb") as output:
            # Started here, the head finds `jobs/` for a bare `ray job submit`.
            node = subprocess.Popen(
                command,
                cwd=REPOSITORY,
                env=self._environment | {"PYTHONUNBUFFERED": "1"},
                stdout=output,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )
        self.nodes.append(node)
        self._stack.callback(stop_tree, node)
        deadline = time.monotonic() + _START_TIMEOUT_S
        while "Ray runtime started" not in log.read_text():
            if node.poll() is not None or time.monotonic() > deadline:
                raise RuntimeError(f"A Ray node did not start:\n{log.read_text()}")
            time.sleep(0.2)


def _join(address: str) -> None:
    """Becomes a worker node. `ray start --address` refuses to while Ray is kept on loopback."""
    from ray._private.node import Node
    from ray._private.parameter import RayParams

    ports: dict[str, Any] = dict.fromkeys(("min_worker_port", "max_worker_port", "dashboard_agent_listen_port"), 0)
    sizes: dict[str, Any] = {"num_cpus": 1, "num_gpus": 0, "object_store_memory": _OBJECT_STORE_BYTES}
    # Nodes that shared a folder would each unpack a job's working directory over the other's.
    folder = tempfile.mkdtemp(prefix="", dir=Path.home())
    Node(RayParams(gcs_address=address, node_ip_address="127.0.0.1", temp_dir=folder, **ports, **sizes), head=False)
    print("Ray runtime started", flush=True)
    signal.pause()


def stop_tree(process: "subprocess.Popen[bytes]", *, grace_s: float = 15) -> None:
    """Ends a process that we started, and its descendants, by their ids."""
    if process.poll() is not None:
        return
    family = [psutil.Process(process.pid), *psutil.Process(process.pid).children(recursive=True)]
    if grace_s:
        process.terminate()
        with suppress(subprocess.TimeoutExpired):
            process.wait(grace_s)
    for member in family:
        with suppress(psutil.NoSuchProcess):
            member.kill()
    process.wait()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nodes", type=int, default=3, help="nodes of one CPU each, the head included")
    parser.add_argument("--fake-gpu-nodes", type=int, default=0, help="instead, let the autoscaler add this many")
    parser.add_argument("--join", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.join:
        _join(arguments.join)
        return
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.default_int_handler)
    with suppress(KeyboardInterrupt), LocalCluster(arguments.nodes, arguments.fake_gpu_nodes) as cluster:
        # In a private folder, which keeps the token off the screen.
        settings = cluster.folder / "client.env"
        lines = (f"export {name}={shlex.quote(value)}\n" for name, value in cluster.client_environment.items())
        settings.write_text("".join(lines))
        print(f"The cluster is up. Ctrl-C stops it. In another shell:\n  source {settings}", flush=True)
        cluster.nodes[0].wait()


if __name__ == "__main__":
    main()
