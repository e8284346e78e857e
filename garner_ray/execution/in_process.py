"""The executor that runs everything in the calling process."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import dataclass, field
from typing import Any, TypeVar

import pyarrow as pa

from garner_ray.execution.capacity import Workers
from garner_ray.execution.executor import Executor, Report, Step, Training

T = TypeVar("T")

_NODE = "driver"


def _run_ahead(step: Step, items: Iterable[pa.Table], threads: ThreadPoolExecutor) -> Iterator[pa.Table]:
    """Yield the step's outputs in order, while its threads work on the next items."""

    def outputs(item: pa.Table) -> list[pa.Table]:
        made = step.function(item, *step.arguments)
        return [made] if isinstance(made, pa.Table) else list(made)

    started: deque[Future[list[pa.Table]]] = deque()
    for item in items:
        started.append(threads.submit(outputs, item))
        if len(started) > step.workers.count:
            yield from started.popleft().result()
    yield from (table for future in started for table in future.result())


@dataclass
class InProcessExecutor(Executor):
    """Runs tasks in a loop, a stream's steps in threads, and training on one worker."""

    loaded: dict[str, Any] = field(default_factory=dict, kw_only=True)
    """The last value that was broadcast, by its key. Executors that share this dict share the value."""

    def run_each(
        self, name: str, function: Callable[[Any], T], items: list[Any], workers: Workers, seconds: float
    ) -> Iterator[tuple[int, T, str]]:
        return ((index, function(item), _NODE) for index, item in enumerate(items))

    def stream(self, items: list[dict[str, Any]], steps: Sequence[Step], item_bytes: int) -> Iterator[dict[str, Any]]:
        from garner_ray.devices import scoped_torch_state

        tables: Iterable[pa.Table] = (pa.Table.from_pylist([item]) for item in items)
        with ExitStack() as stack:
            for step in steps:
                if step.holds_model:  # In this thread, so that Ctrl-C stops it.
                    stack.enter_context(scoped_torch_state(step.workers.threads))
                    tables = map(step.function(*step.arguments), tables)
                else:
                    tables = _run_ahead(step, tables, stack.enter_context(ThreadPoolExecutor(step.workers.count)))
            for table in tables:
                self.runs_by_node[_NODE] += 1
                yield from table.to_pylist()

    def train(self, work: Training[T], workers: Workers, report: Report) -> T:
        from garner_ray.devices import scoped_torch_state, usable_device

        assert workers.count == 1
        self.runs_by_node[_NODE] += 1
        with scoped_torch_state(workers.threads):
            return work(0, usable_device("cuda" if workers.use_cuda else "cpu"), report)

    def share(self, kind: Callable[..., T], *arguments: Any) -> AbstractContextManager[T]:
        return nullcontext(kind(*arguments))

    def broadcast(self, load: Callable[[], T], key: str = "") -> Callable[[], T]:
        if not key or key not in self.loaded:
            self.loaded.clear()
            self.loaded[key] = load()
        value = self.loaded[key]
        return lambda: value
