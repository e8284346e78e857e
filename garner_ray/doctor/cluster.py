"""Reserves the machines, and runs each check on the nodes and GPUs that it concerns."""

import logging
import time
import uuid
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import ray
import torch
from ray.util.placement_group import PlacementGroup, placement_group_table
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy, PlacementGroupSchedulingStrategy

from garner_ray.arrays import Array
from garner_ray.doctor import computing
from garner_ray.doctor.computing import Losses, check_training, synthetic_losses
from garner_ray.doctor.findings import Finding, Passed, attempt, failure
from garner_ray.doctor.node import SEARCH_FIX, STORAGE_FIX, check_search, check_store
from garner_ray.errors import GarnerError
from garner_ray.execution.capacity import Capacity, Workers
from garner_ray.execution.ray.machines import cluster_capacity, running_machines
from garner_ray.execution.ray.nodes import reserved
from garner_ray.execution.ray.tasks import cancel
from garner_ray.execution.ray.training import run_group
from garner_ray.settings import RUNTIME, Settings
from garner_ray.stages.images import IMAGES
from garner_ray.stages.train import TRAIN
from garner_ray.store import files
from garner_ray.vision.encoders import Encoder
from garner_ray.vision.weights import Weights, load_weights

COLLECTIVE_FIX = (
    "Let the nodes reach each other on every port, give a container shared memory (--shm-size), and name the network "
    "in NCCL_SOCKET_IFNAME or GLOO_SOCKET_IFNAME. NCCL_DEBUG=INFO on the nodes logs more."
)
# The all-reduce is timed on about as many MiB as the gradients of the paper's model.
_MIB = 6
_REPEATS = 5
_RENDEZVOUS_TIMEOUT_S = 120

log = logging.getLogger(__name__)

_FAKE_GPUS = "this cluster's GPUs are fake, so the checks ran on CPUs"
_NO_GPUS = "no GPU is in use, so the checks ran on CPUs. With --set runtime.device=gpu, that is an error"


def all_reduce_s(rank: int, size: int, device: torch.device) -> float:
    """Check an all-reduce's sum and return its seconds: the best of a few, since the first connects the workers."""
    times = []
    for _ in range(_REPEATS):
        started = time.perf_counter()
        values = torch.full((_MIB << 18,), rank + 1.0, device=device)
        torch.distributed.all_reduce(values)
        if not (values == size * (size + 1) / 2).all():
            raise GarnerError("An all-reduce gave a wrong sum. Try NCCL_P2P_DISABLE=1 on the nodes, or replace them.")
        times.append(time.perf_counter() - started)
    return min(times)


def _work(expected: Losses, rank: int, device: torch.device, _: object) -> tuple[str, float, Passed]:
    seconds = all_reduce_s(rank, torch.distributed.get_world_size(), device)
    return torch.distributed.get_backend(), seconds, check_training(device, expected)


def check_collective(workers: Workers, *, embedded: bool, wait_s: float) -> Passed:
    """Check that Ray Train's workers reach each other, and together give the losses of one worker on a CPU."""
    deadline = time.monotonic() + wait_s

    def watch(*_: object) -> None:
        if time.monotonic() > deadline:
            raise GarnerError(
                f"{workers} did not finish in {wait_s:.0f} s. See `ray status` for a job that holds the machines, "
                f"or allow longer with --set runtime.wait_s=N. Otherwise: {COLLECTIVE_FIX}"
            )

    work = partial(_work, synthetic_losses(torch.device("cpu")))
    (backend, seconds, trained), nodes = run_group(
        "doctor", work, workers, embedded=embedded, report=watch, restarts=0, timeout_s=_RENDEZVOUS_TIMEOUT_S
    )
    how = "NCCL" if backend == "nccl" else f"{backend}, not NCCL,"
    joined = f"sums {_MIB} MiB in {seconds * 1000:.1f} ms" if workers.count > 1 else "starts, with no peer to reach"
    node_count = len(set(nodes))
    figures = {"workers": workers.count, "nodes": node_count, "all_reduce_s": round(seconds, 5)} | trained.figures
    where = "1 node" if node_count == 1 else f"{node_count} nodes"
    return Passed(f"{how} {joined} on {where}; {trained.detail}", figures)


# Each check gets a new process: a process keeps the first GPU that it saw, and FAISS and torch cannot share one.
@ray.remote(num_cpus=0, max_retries=0, max_calls=1)
def _in_own_process(function: Callable[..., Any], *arguments: Any) -> Any:
    return function(*arguments)


@dataclass(frozen=True)
class Place:
    """Where a check runs: a node, or one of its GPUs."""

    name: str
    options: dict[str, Any]
    cpus: float = 0

    def start(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """Start `function(*arguments)` here, in a new process, and return its Ray object reference."""
        return _in_own_process.options(**self.options).remote(function, *arguments)


def running_nodes() -> dict[str, Place]:
    """Return each live node as a place for checks, by its Ray id."""
    return {
        node["NodeID"]: Place(
            # Nodes may share an address, so add the end of the id. Ray's fake nodes share its start.
            f"{node['NodeManagerAddress']} ({node['NodeID'][-6:]})",
            {"scheduling_strategy": NodeAffinitySchedulingStrategy(node["NodeID"], soft=False)},
            node["Resources"].get("CPU", 0),
        )
        for node in ray.nodes()
        if node["Alive"]
    }


def reserved_gpus(group: PlacementGroup) -> list[Place]:
    """Return a place for each GPU that a placement group has reserved, ordered by node."""
    nodes = running_nodes()
    seen = Counter[str]()
    places = []
    for bundle, node in sorted(placement_group_table(group)["bundles_to_node_id"].items(), key=lambda item: item[::-1]):
        seen[node] += 1
        options = {"num_gpus": 1, "scheduling_strategy": PlacementGroupSchedulingStrategy(group, bundle)}
        places.append(Place(f"{nodes[node].name} GPU worker {seen[node]}", options))
    return places


def gather(check: str, started: dict[str, Any], fix: str, wait_s: float) -> list[Finding]:
    """Wait for a check's tasks, given in `started` by the name of their place, and return a finding for each."""
    places = "1 place" if len(started) == 1 else f"{len(started)} places"
    log.info(f"Checking the {check} in {places}")
    ray.wait(list(started.values()), num_returns=len(started), timeout=wait_s)

    def answer(task: Any) -> Passed:
        try:
            passed: Passed = ray.get(task, timeout=1)
        except ray.exceptions.GetTimeoutError:
            cancel([task])
            raise GarnerError(f"No answer in {wait_s:.0f} s (runtime.wait_s). {fix}") from None
        return passed

    return [attempt(check, where, partial(answer, task), fix) for where, task in started.items()]


def _check_stores(store: str, nodes: list[Place], wait_s: float) -> list[Finding]:
    probe = f"{store}/doctor-{uuid.uuid4().hex}"
    findings = []
    with files.without_retries():
        try:
            files.write(probe, b"")
        except GarnerError as error:
            findings.append(failure("store", "the driver", error, STORAGE_FIX))
        try:
            started = {node.name: node.start(check_store, store, None if findings else probe) for node in nodes}
            return findings + gather("store", started, STORAGE_FIX, wait_s)
        finally:
            with suppress(GarnerError):  # The check on the driver's node has met the same error.
                files.remove(probe)


def _weights_and_vectors(name: str) -> tuple[Weights, Array]:
    weights = load_weights(name)
    return weights, Encoder(weights).encode(computing.synthetic_pictures(weights.framing.size))


def _check_encoder(loaded: tuple[Weights, Array], use_gpu: bool, batch_size: int | None, cpus: float) -> Passed:
    encoder = Encoder(loaded[0], use_gpu=use_gpu, batch_size=batch_size, threads=max(1, int(cpus)))
    return computing.check_encoder(encoder, loaded[1])


def _check_encoders(settings: Settings, places: list[Place], loader: Place, use_cuda: bool) -> list[Finding]:
    images = settings.of(IMAGES)
    if not images.enabled:
        return [Finding("encoder", "every node", "skipped", "images are turned off")]
    # As in a run, one task downloads the weights and Ray ships them.
    loaded = loader.start(_weights_and_vectors, images.encoder)
    check = (_check_encoder, loaded, use_cuda, images.batch_size)
    started = {place.name: place.start(*check, place.cpus) for place in places}
    return gather("encoder", started, computing.ENCODING_FIX, settings.of(RUNTIME).wait_s)


def _check_decoders(settings: Settings, gpus: list[Place]) -> list[Finding]:
    if not settings.of(IMAGES).enabled:
        return [Finding("decoding", "every node", "skipped", "images are turned off")]
    started = {gpu.name: gpu.start(computing.check_decoding, torch.device("cuda")) for gpu in gpus}
    return gather("decoding", started, computing.DECODING_FIX, settings.of(RUNTIME).wait_s)


def _check_places(store: str, settings: Settings, gpus: list[Place], use_cuda: bool) -> list[Finding]:
    wait_s = settings.of(RUNTIME).wait_s
    nodes = list(running_nodes().values())
    places = gpus or [node for node in nodes if node.cpus]
    findings = [Finding("driver", "every node", "skipped", _FAKE_GPUS if gpus else _NO_GPUS)]
    if use_cuda:
        started = {gpu.name: gpu.start(computing.check_driver, torch.device("cuda")) for gpu in gpus}
        findings = gather("driver", started, computing.DRIVER_FIX, wait_s)
        # Skip the GPUs whose driver failed, where the other checks would only repeat that error.
        places = [gpu for gpu, finding in zip(gpus, findings, strict=True) if finding.state == "ok"]
    findings += _check_stores(store, nodes, wait_s)
    if places:
        findings += _check_encoders(settings, places, max(nodes, key=lambda node: node.cpus), use_cuda)
        if use_cuda:
            findings += _check_decoders(settings, places)
        started = {place.name: place.start(check_search, use_cuda) for place in places}
        findings += gather("search", started, SEARCH_FIX, wait_s)
    return findings


def _running_workers(capacity: Capacity) -> int:
    """Return how many workers to test: one a GPU, or else one a node and, if there is room, at least two."""
    machines = running_machines()
    if capacity.use_gpu:
        return int(sum(kind.gpus for kind in machines))
    cpus = [kind.cpus for kind in machines if kind.cpus >= 1]
    return max(len(cpus), 2 if capacity.is_one_machine or sum(cpus) >= 2 else 1)


def examine(store: str, settings: Settings) -> list[Finding]:
    """Run every check on the connected cluster, after starting the nodes that training would use."""
    capacity = cluster_capacity(settings.of(RUNTIME))
    wait_s = settings.of(RUNTIME).wait_s
    first = capacity.trainers(settings.of(TRAIN).workers or 1)
    with reserved([first.resources] * first.count, str(first), wait_s):
        # A node may bring more GPUs than were asked for.
        workers = capacity.trainers(max(first.count, _running_workers(capacity)))
    with reserved([{"GPU": 1} if workers.gpus else workers.resources] * workers.count, str(workers), wait_s) as group:
        findings = _check_places(store, settings, reserved_gpus(group) if workers.gpus else [], workers.use_cuda)
    if any(finding.check == "driver" and finding.state == "failed" for finding in findings):
        return [*findings, Finding("training", str(workers), "skipped", "it needs a working driver on every GPU")]
    log.info(f"Checking training on {workers}")
    check = partial(check_collective, workers, embedded=capacity.is_one_machine, wait_s=wait_s)
    return [*findings, attempt("training", str(workers), check, COLLECTIVE_FIX)]
