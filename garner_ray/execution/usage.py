"""Counts what some work has cost: CPU time, GPU time and memory."""

import resource
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from garner_ray.execution.capacity import Workers

_BYTES_PER_RSS_UNIT = 1 if sys.platform == "darwin" else 1024


def peak_memory_bytes() -> int:
    """Return the most memory that this process has held."""
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * _BYTES_PER_RSS_UNIT


@dataclass
class Usage:
    """The seconds that cores have computed and that GPUs were held, and the peak memory of the largest process."""

    cpu_s: float = 0
    gpu_s: float = 0
    peak_bytes: int = 0

    def add(self, other: "Usage") -> None:
        """Add the cost of further work."""
        self.cpu_s += other.cpu_s
        self.gpu_s += other.gpu_s
        self.peak_bytes = max(self.peak_bytes, other.peak_bytes)

    @contextmanager
    def of_this_process(self, *, gpus: float = 0) -> Iterator[None]:
        """Add what this process uses within the block, during which it holds `gpus`."""
        started = time.monotonic()
        cpu_before = time.process_time()
        yield
        self.add(Usage(time.process_time() - cpu_before, gpus * (time.monotonic() - started), peak_memory_bytes()))

    @contextmanager
    def of_gpus(self, workers: Workers) -> Iterator[None]:
        """Add the time for which the workers hold their GPUs within the block, whether they compute or wait."""
        started = time.monotonic()
        yield
        self.gpu_s += workers.count * workers.gpus * (time.monotonic() - started)
