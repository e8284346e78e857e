"""What the benchmarks share. It needs nothing beyond Python."""

import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass


@dataclass(frozen=True)
class Result:
    """One row of a benchmark's table."""

    work: str
    ours: str
    peer: str
    ratio: str
    target: str
    is_met: bool

    def __str__(self) -> str:
        target = self.target if self.is_met else f"{self.target}: **missed**"
        return f"| {self.work} | {self.ours} | {self.peer} | {self.ratio} | {target} |"


HEADER = "| Work | Ours | Peer | Ratio | Target |\n|---|---|---|---|---|"


def seconds(work: Callable[[], object], repeats: int = 1, *, warm_up: bool = False) -> float:
    """Return the median time of `repeats` calls of `work`."""
    if warm_up:
        work()
    times = []
    for _ in range(repeats):
        started = time.perf_counter()
        work()
        times.append(time.perf_counter() - started)
    return statistics.median(times)


def _duration(value: float) -> str:
    if value < 0.01:
        return f"{value * 1000:.2f} ms"
    return f"{value * 1000:,.1f} ms" if value < 1 else f"{value:,.1f} s"


def faster(work: str, ours: float, peer: float, target: float) -> Result:
    """Compare two times, where ours should be at least `target` times as fast."""
    return Result(
        work, _duration(ours), _duration(peer), f"{peer / ours:.2f} × as fast", f"{target:g} ×", peer / ours >= target
    )


def within(work: str, ours: float, peer: float, target: float) -> Result:
    """Compare two times, where ours should take at most `target` times as long."""
    ratio = f"{ours / peer:.2f} × the time"
    return Result(work, _duration(ours), _duration(peer), ratio, f"at most {target:g} ×", ours / peer <= target)
