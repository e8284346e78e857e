"""What a Ray cluster has, or its autoscaler may add."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from garner_ray.errors import GarnerError, first_line
from garner_ray.execution.capacity import Capacity, Machines
from garner_ray.execution.ray.connection import is_embedded
from garner_ray.settings import RuntimeSettings


def _nodes() -> list[dict[str, Any]]:
    import ray

    return [node for node in ray.nodes() if node["Alive"]]


def running_machines() -> list[Machines]:
    """Return the CPUs and GPUs of each node that is up."""
    shapes = [node["Resources"] for node in _nodes()]
    return [Machines(shape.get("CPU", 0), shape.get("GPU", 0)) for shape in shapes]


def autoscaler_machines() -> list[Machines]:
    """Return the cluster at its largest, from the autoscaler's config, since Ray does not publish that.

    Ray's launcher leaves the config in the head's home. `GARNER_AUTOSCALER_CONFIG` is another path, or YAML.
    """
    source = os.environ.get("GARNER_AUTOSCALER_CONFIG")
    if source is None and not (Path.home() / "ray_bootstrap_config.yaml").is_file():
        return []
    import yaml

    source = source or "~/ray_bootstrap_config.yaml"
    try:
        config = yaml.safe_load(source if "available_node_types" in source else Path(source).expanduser().read_text())
        machines = []
        for name, kind in config.get("available_node_types", {}).items():
            count = min(kind.get("max_workers", 0), config.get("max_workers", 10**6))
            resources = kind.get("resources", {})
            count += name == config.get("head_node_type")
            machines.append(Machines(resources.get("CPU", 0), resources.get("GPU", 0), count))
    except (OSError, yaml.YAMLError, AttributeError, TypeError) as error:
        raise GarnerError(
            f"Cannot read the autoscaler's config: {first_line(error)}. Correct GARNER_AUTOSCALER_CONFIG."
        ) from None
    return [kind for kind in machines if kind.count]


@dataclass(frozen=True)
class CpuPool:
    """Where tasks that need no GPU run. Under an autoscaler, they must neither start a GPU node nor keep one up."""

    tasks_at_once: int
    """The most tasks to submit. For tasks in Ray's queue, the autoscaler would start any machine with a CPU."""
    avoided_nodes: tuple[str, ...] = ()

    @classmethod
    def of_cluster(cls) -> "CpuPool":
        """Return the pool of the connected cluster."""
        machines = [] if is_embedded() else autoscaler_machines()
        cpus = int(sum(kind.count * int(kind.cpus) for kind in machines if not kind.gpus))
        if not (cpus and any(kind.gpus for kind in machines)):
            # Twice as many as can run, so that no core waits for the driver.
            return cls(max(2, int(2 * sum(kind.count * kind.cpus for kind in machines or running_machines()))))
        return cls(cpus, tuple(node["NodeID"] for node in _nodes() if "GPU" in node["Resources"]))

    @property
    def label_selector(self) -> dict[str, str]:
        """The Ray label selector that keeps a task off the avoided nodes."""
        return {"ray.io/node-id": f"!in({','.join(self.avoided_nodes)})"} if self.avoided_nodes else {}


def cluster_capacity(settings: RuntimeSettings) -> Capacity:
    """Return the connected cluster's capacity. Raise if it has no CPU, or lacks a GPU that `settings` require."""
    is_one_machine = is_embedded() and len(_nodes()) == 1
    running = running_machines()
    machines = (not is_one_machine and autoscaler_machines()) or running
    has_gpu = any(kind.gpus for kind in machines)
    if settings.device == "gpu" and not has_gpu:
        raise GarnerError(
            "runtime.device is 'gpu', but the cluster has no GPU and none that an autoscaler may add. "
            "Add a GPU node, or use --set runtime.device=auto."
        )
    if not any(kind.cpus >= 1 for kind in machines):
        raise GarnerError("No node of the cluster offers a CPU, and no autoscaler may add one. Add a worker node.")
    use_gpu = has_gpu and settings.device != "cpu"
    running_gpus = sum(kind.gpus for kind in running)
    return Capacity(machines, use_gpu, is_one_machine, settings.device == "gpu", running_gpus)
