"""Sizes a stage's workers to fit the machines that there are, or that an autoscaler may add."""

import math
import os
import sys
from collections.abc import Sequence
from dataclasses import dataclass, replace

from garner_ray.errors import GarnerError
from garner_ray.execution import allocation


def _gpus_are_fake() -> bool:
    """Whether this is Ray's fake test cluster, whose GPUs exist only in the scheduler and whose nodes share cores."""
    return bool(os.environ.get("RAY_FAKE_CLUSTER"))


@dataclass(frozen=True)
class Machines:
    """`count` nodes of one shape."""

    cpus: float
    gpus: float
    count: int = 1


@dataclass(frozen=True)
class Workers:
    """A number of like workers, and the resources that each reserves."""

    count: int
    cpus: float
    """The CPUs that each worker reserves. It may be less than `threads`, to leave room for the tasks that feed it."""
    threads: int
    gpus: int = 0

    def __str__(self) -> str:
        kind = "GPU" if self.gpus else "CPU"
        return f"1 {kind} worker" if self.count == 1 else f"{self.count} {kind} workers"

    @property
    def resources(self) -> dict[str, float]:
        """One worker's reservation, under Ray's names for the resources."""
        return {"CPU": self.cpus} | ({"GPU": self.gpus} if self.gpus else {})

    @property
    def use_cuda(self) -> bool:
        """Whether the workers compute on a GPU. Those of the fake test cluster reserve one, but use CPUs."""
        return bool(self.gpus) and not _gpus_are_fake()

    def room_on(self, machines: Sequence[Machines]) -> int:
        """Return how many such workers fit on `machines`."""
        return sum(
            kind.count * int(min(kind.cpus / self.cpus + 1e-6, kind.gpus if self.gpus else float("inf")))
            for kind in machines
        )


ANY_CPUS = Workers(count=sys.maxsize, cpus=1, threads=1)
"""One core for each task, and as many tasks at once as there is room for."""


@dataclass(frozen=True)
class Capacity:
    """The machines that a stage may use, counting those that an autoscaler may add."""

    machines: list[Machines]
    use_gpu: bool
    is_one_machine: bool
    insists_on_gpu: bool = False
    """`runtime.device` is `gpu`, so even work that is not worth starting a machine for gets one."""
    running_gpus: float = 0

    @classmethod
    def of_these_cpus(cls) -> "Capacity":
        """Return the capacity of the cores that this process may use, with no GPU."""
        return cls([Machines(allocation.cores(), 0)], use_gpu=False, is_one_machine=True)

    def _usable(self) -> list[Machines]:
        return [kind for kind in self.machines if kind.cpus >= 1 and (kind.gpus or not self.use_gpu)]

    def gpus_for(self, useful: float) -> int:
        """As many GPUs as the work can use: at least one, and no more than the cluster can have."""
        return max(1, min(int(useful), sum(int(kind.gpus) * kind.count for kind in self._usable())))

    def gpus_or_cpus(self, useful_gpus: float, *, is_worth_a_machine: bool = True) -> Workers:
        """Workers for tasks that can use a GPU. No machine is started, and paid for, for work that is not worth one."""
        has_gpus = self.use_gpu and (is_worth_a_machine or self.is_one_machine or self.insists_on_gpu)
        return self.gpu_workers(self.gpus_for(useful_gpus)) if has_gpus else ANY_CPUS

    def gpu_workers(self, count: int) -> Workers:
        """Return `count` workers of one GPU each, which reserve at most half of a node's CPUs between them."""
        threads = max(1, min(1 if _gpus_are_fake() else 4, *(int(kind.cpus / kind.gpus) for kind in self._usable())))
        cpus = min(1, *(kind.cpus / kind.gpus / 2 for kind in self._usable()))
        return Workers(count, cpus, threads, gpus=1)

    def _must_fit(self, workers: Workers, option: str) -> Workers:
        room = workers.room_on(self._usable())
        if room < workers.count:
            raise GarnerError(
                f"The settings ask for {workers}, but the cluster has room for {room}, counting what an autoscaler "
                f"may add. Ask for fewer {option}, or add machines."
            )
        return workers

    def encoders(self, count: int | None, useful_gpus: float = sys.maxsize) -> Workers:
        """Image encoders: one on each GPU, or else one on each node, with half of its CPUs left for decoding."""
        if self.use_gpu:
            count = count or self.gpus_for(max(useful_gpus, self.running_gpus))
            return self._must_fit(self.gpu_workers(count), "encoders")
        nodes = sum(kind.count for kind in self._usable())
        share = min(kind.cpus for kind in self._usable()) / -(-(count or nodes) // nodes)
        return Workers(count or nodes, max(0.01, int(share * 50) / 100), max(1, int(share)))

    def decoders(self, encoders: Workers) -> Workers:
        """Workers to decode photos on the CPUs that `encoders` leave: a core each, or half of one on one-core nodes.

        Each reserves a little less, which leaves room for the steps that only wait for the store. It is never what an
        encoder reserves, or Ray Data would fuse the two steps and decode inside the encoder.
        """
        cores, reserved = (1, 0.899) if any(kind.cpus >= 2 for kind in self.machines) else (0.5, 0.449)
        free_cpus = self.cpus_beside(encoders) - encoders.count * encoders.cpus
        return Workers(max(1, int(free_cpus / cores)), reserved, threads=1)

    def cpus_beside(self, workers: Workers) -> float:
        """The CPUs of the machines without a GPU, and of as many with one as `workers` need."""
        cpus = 0.0
        wanted = workers.count * workers.gpus
        for kind in self.machines:
            needed = (
                min(kind.count, max(0, math.ceil(wanted / kind.gpus))) if kind.gpus and workers.gpus else kind.count
            )
            cpus = cpus + needed * kind.cpus
            wanted = wanted - int(needed * kind.gpus)
        return cpus

    def trainers(self, count: int | None, useful_gpus: float = sys.maxsize, *, small_steps: bool = False) -> Workers:
        """Training workers: one on each GPU, or else one. Only on a laptop do several share a core."""
        if self.use_gpu:
            workers = self.gpu_workers(count or self.gpus_for(useful_gpus))
        else:
            count = count or 1
            nodes = sum(kind.count for kind in self._usable())
            share = min(kind.cpus for kind in self._usable()) / -(-count // nodes)
            cpus = max(0.25, int(share * 100) / 100) if self.is_one_machine else max(1, int(share))
            workers = Workers(count, cpus, max(1, int(share)))
        if small_steps and self.is_one_machine:  # All threads stall whenever another program displaces one.
            workers = replace(workers, threads=min(max(1, workers.threads // 2), 4))
        return self._must_fit(workers, "--workers")
