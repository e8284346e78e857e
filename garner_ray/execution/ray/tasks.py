"""Ray tasks, and the two ways to share a value between them."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from functools import partial
from itertools import islice
from typing import Any, TypeVar

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from garner_ray.execution.capacity import ANY_CPUS, Workers
from garner_ray.execution.executor import WorkerDiedError
from garner_ray.execution.ray.machines import CpuPool
from garner_ray.execution.usage import Usage

T = TypeVar("T")

# Counts crashes of a worker or a node. An exception is never retried: it would be raised again.
MAX_RETRIES = 10


def node_name() -> str:
    """Return a short name for the Ray node that this process runs on."""
    return str(ray.get_runtime_context().get_node_id())[-8:]


def _call(function: Callable[..., Any], *arguments: Any) -> tuple[Any, str, Usage]:
    usage = Usage()
    with usage.of_this_process(gpus=ray.get_runtime_context().get_assigned_resources().get("GPU", 0)):
        result = function(*arguments)
    return result, node_name(), usage


_on_cpu = ray.remote(max_retries=MAX_RETRIES)(_call)
# A process keeps the first GPU that it used, and its memory there, whichever GPU Ray grants its next task. So the
# worker ends with the task. Ray does that by itself only for `num_gpus` in the decorator, not in `.options()`.
_on_gpu = ray.remote(max_retries=MAX_RETRIES, max_calls=1)(_call)


def _beside_the_driver() -> dict[str, Any]:
    here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
    return {"num_cpus": 0, "scheduling_strategy": here}


@ray.remote
def _cancel(tasks: list[Any]) -> None:
    for task in tasks:
        ray.cancel(task, force=True)


def cancel(tasks: list[Any]) -> None:
    """End tasks that this process submitted, whether they wait, run or have just finished.

    Ray aborts a process that cancels its own task while the task's reply is being handled. A request from
    another process is handled by the same thread as the replies, so a worker does the asking.
    """
    ray.wait([_cancel.options(**_beside_the_driver()).remote(tasks)], timeout=10)


def _result_of(ref: "ray.ObjectRef[Any]", name: str, index: int) -> Any:
    try:
        return ray.get(ref)
    except (ray.exceptions.WorkerCrashedError, ray.exceptions.OutOfMemoryError):
        raise WorkerDiedError(
            f"A task ({name}) ended its worker {1 + MAX_RETRIES} times. It may have run out of memory: give each "
            "core more. Finished work is kept.",
            index,
        ) from None


def run_tasks(
    name: str, call: Callable[[Any], T], items: list[Any], workers: Workers, usage: Usage | None = None
) -> Iterator[tuple[int, T, str]]:
    """Yield each item's index, result and node as its task ends. Tasks are submitted only as there is room."""
    pool = CpuPool(workers.count) if workers.gpus else CpuPool.of_cluster()
    function = ray.put(call)
    options = {"num_cpus": workers.cpus, "num_gpus": workers.gpus, "label_selector": pool.label_selector}
    task: Any = (_on_gpu if workers.gpus else _on_cpu).options(name=name, scheduling_strategy="SPREAD", **options)
    waiting = enumerate(items)
    running = dict[Any, int]()
    try:
        for _item in items:
            for index, item in islice(waiting, min(workers.count, pool.tasks_at_once) - len(running)):
                running[task.remote(function, item)] = index
            finished: list[Any] = []
            while not finished:
                finished, _ = ray.wait(list(running), timeout=1)  # The timeout lets an interrupt be noticed.
            index = running.pop(finished[0])
            result, node, cost = _result_of(finished[0], name, index)
            if usage:
                usage.add(cost)
            yield index, result, node
    finally:
        if running:
            cancel(list(running))


def _fetch(ref: "ray.ObjectRef[tuple[T, str, Usage]]") -> T:
    return ray.get(ref)[0]


def load_on_worker(load: Callable[[], T]) -> Callable[[], T]:
    """Load a value into Ray's object store, which sends it once to each node. It never passes through the driver."""
    options = {"num_cpus": ANY_CPUS.cpus, "label_selector": CpuPool.of_cluster().label_selector}
    return partial(_fetch, _on_cpu.options(name="broadcast", **options).remote(load))


class SharedObject(AbstractContextManager[Any]):
    """One object, whose methods any worker can call. It lives beside the driver, and so outlives any worker node."""

    def __init__(self, kind: Any, *arguments: Any) -> None:
        self.actor: Any = ray.remote(kind).options(**_beside_the_driver()).remote(*arguments)

    def __exit__(self, *_: object) -> None:
        ray.kill(self.actor)

    def __getattr__(self, name: str) -> Callable[..., Any]:
        if name.startswith("_"):
            raise AttributeError(name)
        return lambda *arguments: ray.get(getattr(self.actor, name).remote(*arguments))
