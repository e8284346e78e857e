"""Joins the cluster that `RAY_ADDRESS` names, or starts a private Ray that stays on loopback."""

import logging
import os
import secrets
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from pathlib import Path

import psutil

from garner_ray.errors import GarnerError, first_line
from garner_ray.execution.ray.node_settings import node_sizes, short_path_to
from garner_ray.threads import WAIT_WITHOUT_SPINNING

log = logging.getLogger(__name__)

# Ray reads these once, when it is imported.
EVERYWHERE = {
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
    "RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO": "0",
    "RAY_TRAIN_V2_ENABLED": "1",
    # Ray's C++ core writes a false alarm to stderr for every Ray Data actor pool. Set `info` to debug Ray itself.
    "RAY_BACKEND_LOG_LEVEL": "fatal",
    # With every GPU busy, Ray Data would ask for one more GPU node. The autoscaler drops a request that it cannot
    # meet in full, and with it the machines that were to decode. No share of the GPUs is ever above 2.
    "RAY_DATA_DEFAULT_CLUSTER_SCALING_UP_GPU_UTIL_THRESHOLD": "2",
    # Ray colours its notices even in a job's log file.
    "RAY_COLOR_PREFIX": "0",
    # The first task to fail gives the message. Ray would add a traceback for each that failed beside it.
    "RAY_IGNORE_UNHANDLED_ERRORS": "1",
}
_ON_A_SHARED_MACHINE = {
    # One more process to start while training does, and no cloud takes this machine's Ray away.
    "RAY_TRAIN_ENABLE_PREEMPTION_WATCHER": "0",
    # Beside a busy program, a worker at Ray's low priority hardly runs.
    "RAY_worker_niceness": "0",
    **WAIT_WITHOUT_SPINNING,
}
_PRIVATE_MARK = "garner-ray/private"
NO_USAGE_REPORTS = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:9"}
LOOPBACK_ONLY = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    **NO_USAGE_REPORTS,
    "GLOO_SOCKET_IFNAME": "lo0" if os.uname().sysname == "Darwin" else "lo",
    "NCCL_SOCKET_IFNAME": "lo",
}


def private_home(folder: Path) -> dict[str, str]:
    """The environment for Ray's own processes.

    A Ray head asks the cloud metadata addresses where it runs, even with usage statistics off, unless its
    home holds a launcher config. Links keep the user's models, credentials and packages in reach.
    """
    (folder / "ray_bootstrap_config.yaml").write_text("{}\n")
    for name in (".aws", ".config", ".local"):
        (folder / name).symlink_to(Path.home() / name)
    return {"HOME": str(folder), "XDG_CACHE_HOME": os.environ.get("XDG_CACHE_HOME", f"{Path.home()}/.cache")}


def is_embedded() -> bool:
    """Whether Ray runs privately on this machine, and not as a cluster that the user named."""
    return os.environ.get("RAY_ADDRESS", "local") in ("", "local")


def is_connected() -> bool:
    """Whether Ray is up in this process. It finds out without importing Ray."""
    return "ray" in sys.modules and bool(sys.modules["ray"].is_initialized())


def _ray_folder() -> Path:
    """Return the folder for a private Ray's logs and sockets. Ray's usual one may belong to another user."""
    return Path(os.environ.get("RAY_TMPDIR") or tempfile.gettempdir()) / f"ray-{os.getuid()}"


def _clusters_here() -> list[str]:
    """Return the addresses of the Ray clusters that have a node on this machine, but for other runs' private ones."""
    addresses = []
    for process in psutil.process_iter(["name"]):
        if process.info["name"] == "raylet":
            with suppress(psutil.Error):
                options = dict(word.partition("=")[::2] for word in process.cmdline())
                if _PRIVATE_MARK not in options.get("--labels", ""):
                    addresses.append(options.get("--gcs-address", "auto"))
    return addresses


@cache
def warn_of_unused_machines() -> None:
    """Say, once, if a run that names no cluster is on a node of one, or has several nodes from Slurm."""
    if os.environ.get("RAY_ADDRESS") or is_connected():
        return
    nodes = int(os.environ.get("SLURM_JOB_NUM_NODES") or 1)
    if nodes > 1:
        log.warning(
            f"This run uses 1 of its Slurm job's {nodes} nodes. To use all, submit it with cluster/slurm.sbatch"
        )
    address = next(iter(_clusters_here()), None)
    if address:  # It may be another user's, so it is not joined unasked.
        log.warning(
            f"This machine is in a Ray cluster at {address}, and this run uses this machine alone. Set "
            f"RAY_ADDRESS={address} to use the cluster, or RAY_ADDRESS=local to stay here without this warning"
        )


@contextmanager
def _with_variables(variables: dict[str, str]) -> Iterator[None]:
    before = {name: os.environ[name] for name in variables if name in os.environ}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name in variables:
            del os.environ[name]
        os.environ.update(before)


@contextmanager
def _starting(problem: str, fix: str) -> Iterator[None]:
    """Ray's C++ core writes its notices straight to file descriptor 2, and a timeout raises a bare `Exception`."""
    real = os.dup(2)
    with tempfile.TemporaryFile() as held:
        os.dup2(held.fileno(), 2)
        try:
            yield
        except Exception as error:
            raise GarnerError(f"{problem}: {first_line(error)} {fix}") from None
        finally:
            os.dup2(real, 2)
            os.close(real)


@contextmanager
def connect() -> Iterator[None]:
    """Keeps Ray up for the block. A Ray that the caller started is used as it is, and left running."""
    for name, value in (EVERYWHERE | (LOOPBACK_ONLY if is_embedded() else {})).items():
        os.environ.setdefault(name, value)
    import ray

    if ray.is_initialized():
        yield
        return
    with ExitStack() as stack:
        if is_embedded():
            log.info("Starting Ray on this machine")
            for name, value in _ON_A_SHARED_MACHINE.items():
                os.environ.setdefault(name, value)
            home = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="garner-home-")))
            folder = stack.enter_context(short_path_to(_ray_folder()))
            sizes = node_sizes()
            stack.callback(ray.shutdown)
            os.environ.setdefault("RAY_AUTH_TOKEN", secrets.token_hex(32))
            fix = "The machine may be too busy, or its temporary folder full. Run the command again."
            with _with_variables(private_home(home)), _starting("Ray did not start", fix):
                ray.init(
                    "local",
                    num_cpus=sizes["num_cpus"],
                    object_store_memory=sizes["object_store_memory"],
                    _memory=sizes["memory"],
                    _temp_dir=folder,
                    labels={_PRIVATE_MARK: "yes"},
                    include_dashboard=False,
                    logging_level=logging.ERROR,
                    log_to_driver=False,
                )
        else:
            # For the Train page of the cluster's dashboard.
            os.environ.setdefault("RAY_TRAIN_ENABLE_STATE_TRACKING", "1")
            stack.callback(ray.shutdown)
            fix = "Check the address and RAY_AUTH_TOKEN, or unset RAY_ADDRESS to run on this machine."
            with _starting("Cannot join the Ray cluster at RAY_ADDRESS", fix):
                ray.init(logging_level=logging.ERROR, log_to_driver=False)
        yield
