"""The share of this machine that the process may use. Ray would take all of a node that Slurm or `taskset` divides."""

import os
from contextlib import suppress
from pathlib import Path

import psutil

_CGROUPS = Path("/sys/fs/cgroup")
_OWN_GROUPS = Path("/proc/self/cgroup")


def cores() -> int:
    """Return how many cores the process has, by its affinity, its container's quota and its Slurm job."""
    from joblib import cpu_count

    return min(int(cpu_count()), int(os.environ.get("SLURM_CPUS_ON_NODE") or cpu_count()))


def _cgroup_limits() -> list[int]:
    """Return the memory limits of the process's control group and of those above it, in either version of cgroups."""
    limits = []
    with suppress(OSError):
        for line in _OWN_GROUPS.read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if controllers in ("", "memory"):
                group = Path(path.lstrip("/"))
                name = "memory.limit_in_bytes" if controllers else "memory.max"
                for folder in (group, *group.parents):
                    with suppress(OSError, ValueError):  # No limit is written as `max`.
                        limits.append(int((_CGROUPS / controllers / folder / name).read_text()))
    return limits


def memory_bytes() -> int:
    """Return how much memory the process and its children may use."""
    per_node_mib = int(os.environ.get("SLURM_MEM_PER_NODE") or 0)
    of_job_mib = per_node_mib or int(os.environ.get("SLURM_MEM_PER_CPU") or 0) * cores()
    limits = [psutil.virtual_memory().total, of_job_mib << 20, *_cgroup_limits()]
    return int(min(filter(None, limits)))
