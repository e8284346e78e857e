"""Runs functions, and a stage's tasks, on Ray's workers."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager
from itertools import islice
from typing import Any, TypeVar

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from garner_ray.printing import Progress
from garner_ray.runtime.capacity import CpuPool, Workers
from garner_ray.runtime.connection import node_name
from garner_ray.store.manifest import Receipt
from garner_ray.store.receipts import Tasks, run_once

T = TypeVar("T")

# Counts crashes of a worker or a node. An exception is never retried: it would be raised again.
MAX_RETRIES = 10


@ray.remote(max_retries=MAX_RETRIES)
def _call(function: Callable[..., Any], *arguments: Any) -> Any:
    return function(*arguments)


# A process keeps the first GPU that it used, and its memory there, whichever GPU Ray grants its next task. So the
# worker ends with the task. Ray does that by itself only for `num_gpus` in the decorator, not in `.options()`.
@ray.remote(max_retries=MAX_RETRIES, max_calls=1)
def _call_and_exit(function: Callable[..., Any], *arguments: Any) -> Any:
    return function(*arguments)


def _remote_call(**options: Any) -> Any:
    return (_call_and_exit if options.get("num_gpus") else _call).options(**options)


def start(function: Callable[..., T], *arguments: Any, **options: Any) -> "ray.ObjectRef[T]":
    """Starts one function on a worker, which keeps its data and its imports off the driver. `options` are Ray's."""
    options |= {
        "name": getattr(function, "func", function).__name__,
        "label_selector": {} if options.get("num_gpus") else CpuPool.of_cluster().label_selector,
    }
    started: ray.ObjectRef[T] = _remote_call(**options).remote(function, *arguments)
    return started


def in_order(function: Callable[[Any], T], items: Iterable[Any], at_once: int) -> Iterator[T]:
    """`function` of each item, on CPU workers of different nodes."""
    at_once, running = min(at_once, CpuPool.of_cluster().tasks_at_once), deque[ray.ObjectRef[T]]()
    try:
        for item in items:
            running.append(start(function, item, scheduling_strategy="SPREAD"))
            if len(running) == at_once:
                yield ray.get(running[0])
                running.popleft()
        yield from map(ray.get, running)
    finally:
        for ref in running:
            ray.cancel(ref, force=True)


class SharedObject(AbstractContextManager[Any]):
    """One object, whose methods any worker can call. It lives beside the driver, and so outlives any worker node."""

    def __init__(self, kind: type, *arguments: Any) -> None:
        here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
        self._actor: Any = ray.remote(kind).options(num_cpus=0, scheduling_strategy=here).remote(*arguments)

    def __exit__(self, *_: object) -> None:
        ray.kill(self._actor)

    def __getattr__(self, name: str) -> Callable[..., Any]:
        if name.startswith("_"):
            raise AttributeError(name)
        return lambda *arguments: ray.get(getattr(self._actor, name).remote(*arguments))


def run_on_node(*task: Any) -> tuple[Receipt, bool, str]:
    return *run_once(*task), node_name()


def spread(
    tasks: Tasks,
    label: str,
    function: Callable[..., Receipt],
    items: list[Any],
    workers: Workers | None,
    lasting: bool,
    shared: dict[str, Any],
) -> list[Receipt]:
    shared_ref = ray.put(shared)
    if workers and workers.gpus:
        at_once, options = workers.count, dict[str, Any](num_cpus=workers.cpus, num_gpus=workers.gpus)
    else:
        pool = CpuPool.of_cluster()
        at_once, options = pool.tasks_at_once, {"label_selector": pool.label_selector}
    task = _remote_call(name=function.__name__, scheduling_strategy="SPREAD", **options)
    waiting = enumerate(tasks.keys(function, items, shared))
    running: dict[ray.ObjectRef[Any], int] = {}
    receipts: dict[int, Receipt] = {}
    try:
        with Progress(label, len(items), "tasks") as progress:
            while len(receipts) < len(items):
                for number, key in islice(waiting, at_once - len(running)):
                    ref = task.remote(run_on_node, function, tasks.stage, key, items[number], shared_ref, lasting)
                    running[ref] = number
                for finished in ray.wait(list(running), timeout=1)[0]:
                    receipts[running.pop(finished)], reused, node = ray.get(finished)
                    tasks.record(node, reused=reused)
                progress.set(len(receipts))
    finally:
        for ref in running:
            ray.cancel(ref)
    return [receipts[number] for number in range(len(items))]
