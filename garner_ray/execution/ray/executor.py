"""The executor that runs work on Ray. It imports Ray only when it first needs it, since that takes seconds."""

import shutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, TypeVar

from garner_ray.errors import find_garner_error
from garner_ray.execution.capacity import ANY_CPUS, Capacity, Workers
from garner_ray.execution.executor import Executor, LostWorkError, Report, Step, Training
from garner_ray.execution.in_process import InProcessExecutor
from garner_ray.execution.ray.connection import is_connected, is_embedded, warn_of_unused_machines
from garner_ray.execution.ray.machines import cluster_capacity
from garner_ray.execution.usage import Usage
from garner_ray.settings import RuntimeSettings
from garner_ray.store.city import StageStore

if TYPE_CHECKING:
    from garner_ray.execution.ray.nodes import Nodes

T = TypeVar("T")

# Two cores save more by sharing this much work than it takes to start Ray and its workers.
_SECONDS_WORTH_RAY = 12


@dataclass
class RayExecutor(InProcessExecutor):
    """Runs tasks as Ray tasks, streams through Ray Data, and training through Ray Train."""

    connect: Callable[[], object] = field(kw_only=True)
    is_lazy: bool = field(default=False, kw_only=True)
    """Whether work that is not worth starting Ray for runs in this process, as on one machine with no GPU."""
    nodes: "Nodes | None" = field(default=None, kw_only=True)
    """Waits for machines and checks them. None where Ray runs on this machine alone."""

    def _stays_here(self, is_worth_ray: bool) -> bool:
        return self.is_lazy and not is_worth_ray

    def _on(self, workers: Workers, *, at_least: int) -> AbstractContextManager[None]:
        """Start Ray if it is not up, and wait until there is room for `at_least` of the workers."""
        self.connect()
        return self.nodes.using(replace(workers, count=at_least)) if self.nodes and at_least else nullcontext()

    def run_each(
        self, name: str, function: Callable[[Any], T], items: list[Any], workers: Workers, seconds: float
    ) -> Iterator[tuple[int, T, str]]:
        if self._stays_here(len(items) > 1 and len(items) * seconds > _SECONDS_WORTH_RAY):
            yield from super().run_each(name, function, items, workers, seconds)
            return
        with self._on(workers, at_least=workers.gpus):  # CPU tasks have had room since the stage began.
            from garner_ray.execution.ray.tasks import run_tasks

            yield from run_tasks(name, function, items, workers, self.usage)

    def stream(self, items: list[dict[str, Any]], steps: Sequence[Step], item_bytes: int) -> Iterator[dict[str, Any]]:
        (models,) = [step.workers for step in steps if step.holds_model]
        # Beside a single model, Ray would only take cores from it.
        if self._stays_here(models.count > 1):
            yield from super().stream(items, steps, item_bytes)
            return
        watch = self.nodes.ending_a_stall(self.capacity.machines) if self.nodes else nullcontext(lambda: None)
        with self._on(models, at_least=1), self.usage.of_gpus(models), watch as report_progress:
            from garner_ray.execution.ray.data import CPU_S, NODE, PEAK_BYTES, run_pipeline

            for row in run_pipeline(items, steps, item_bytes, self.capacity.cpus_beside(models), models):
                report_progress()
                self.runs_by_node[row.pop(NODE)] += 1
                self.usage.add(Usage(cpu_s=row.pop(CPU_S), peak_bytes=row.pop(PEAK_BYTES)))
                yield row

    def train(self, work: Training[T], workers: Workers, report: Report) -> T:
        if self._stays_here(workers.count > 1):
            return super().train(work, workers, report)
        with self._on(workers, at_least=workers.count), self.usage.of_gpus(workers):
            from garner_ray.execution.ray.training import run_group

            name = self.stage.city.name
            result, nodes = run_group(name, work, workers, embedded=not self.nodes, report=report, usage=self.usage)
        self.runs_by_node.update(nodes)
        return result

    def share(self, kind: Callable[..., T], *arguments: Any) -> AbstractContextManager[T]:
        if self.is_lazy:
            return super().share(kind, *arguments)
        from garner_ray.execution.ray.tasks import SharedObject

        return SharedObject(kind, *arguments)

    def broadcast(self, load: Callable[[], T], key: str = "") -> Callable[[], T]:
        if self.is_lazy:
            return super().broadcast(load, key)
        from garner_ray.execution.ray.tasks import load_on_worker

        return load_on_worker(load)


def find_capacity(settings: RuntimeSettings, connect: Callable[[], object]) -> Capacity:
    """Return the machines that work can run on. This starts Ray, unless there is plainly one machine with no GPU."""
    warn_of_unused_machines()
    may_use_gpu = settings.device == "gpu" or (settings.device == "auto" and shutil.which("nvidia-smi"))
    if is_embedded() and not (is_connected() or may_use_gpu or settings.ray == "always"):
        return Capacity.of_these_cpus()
    connect()
    return cluster_capacity(settings)


def _is_lost_work(error: BaseException) -> bool:
    from ray import exceptions

    return isinstance(error, exceptions.ObjectLostError | exceptions.RayActorError | exceptions.NodeDiedError)


@contextmanager
def executor_for(
    stage: StageStore, capacity: Capacity, settings: RuntimeSettings, connect: Callable[[], object], sources: list[str]
) -> Iterator[Executor]:
    """An executor for one stage, whose workers must all see `sources`. Ray's errors leave the block as our own."""
    nodes = None
    is_lazy = capacity.is_one_machine and not capacity.use_gpu and settings.ray != "always"
    if not capacity.is_one_machine:
        from garner_ray.execution.ray.nodes import Nodes

        nodes = Nodes(settings.wait_s, stage.city, tuple(sources))
    try:
        with nodes.using(replace(ANY_CPUS, count=1), is_any_cpu=True) if nodes else nullcontext():
            yield RayExecutor(stage, capacity=capacity, connect=connect, is_lazy=is_lazy, nodes=nodes)
    except Exception as error:
        found = find_garner_error(error)
        if found:
            raise found from None
        if is_connected() and _is_lost_work(error):
            raise LostWorkError from error
        raise
