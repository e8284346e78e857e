"""What a stage may ask to have run. It says what the work needs, and the executor alone knows where it runs."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar

from garner_ray.errors import GarnerError
from garner_ray.execution import shuffle
from garner_ray.execution.capacity import ANY_CPUS, Capacity, Workers
from garner_ray.execution.tasks import Task, run_once
from garner_ray.execution.usage import Usage
from garner_ray.printing import Progress
from garner_ray.store.city import CityStore, StageStore
from garner_ray.store.manifest import Receipt, combine, fingerprint

if TYPE_CHECKING:
    import torch

T = TypeVar("T")

SHARD_SECONDS = 5.0
"""About what one core takes for a typical task, such as one on a shard of roads."""
Report = Callable[[int, str], object]
"""Shows the progress of training: the steps done, and a note."""
Training = Callable[[int, "torch.device", Report], T]
"""One worker's part in training. It is given its rank, its device, and a way to report progress."""


class LostWorkError(Exception):
    """A node was lost with work that Ray cannot redo by itself. The stage can resume from the store."""


class WorkerDiedError(GarnerError):
    """One item's task has ended its worker at every attempt."""

    def __init__(self, message: str, index: int = 0) -> None:
        super().__init__(message)
        self.index = index


@dataclass(frozen=True)
class Step:
    """One step of a stream: `function(item, *arguments)` turns a table of one row into such a table, or yields several.

    If `function` is a class, each worker loads a model with `function(*arguments)`, and calls that on each item.
    """

    function: Callable[..., Any]
    arguments: tuple[Any, ...]
    workers: Workers

    @property
    def holds_model(self) -> bool:
        """Whether each worker keeps a model between items, as an actor on Ray."""
        return isinstance(self.function, type)


@dataclass
class Executor(ABC):
    """Runs the work of one stage. Wherever a method takes `workers`, it uses at most that many at once."""

    stage: StageStore
    version: int = 1
    """The version of the stage's code. Receipts of another version are not used."""
    capacity: Capacity = field(default_factory=Capacity.of_these_cpus)
    runs_by_node: Counter[str | None] = field(default_factory=Counter)
    """How many tasks each node has run. Those that had a receipt count under None."""
    usage: Usage = field(default_factory=Usage)
    """What the work has cost in other processes than this one."""

    @abstractmethod
    def run_each(
        self, name: str, function: Callable[[Any], T], items: list[Any], workers: Workers, seconds: float
    ) -> Iterator[tuple[int, T, str]]:
        """Call `function` on each item. As each call ends, yield the item's index, the result and the node's name."""

    @abstractmethod
    def stream(self, items: list[dict[str, Any]], steps: Sequence[Step], item_bytes: int) -> Iterator[dict[str, Any]]:
        """Pass the items through steps that overlap, and yield the last step's rows. `item_bytes` sizes the queues."""

    @abstractmethod
    def train(self, work: Training[T], workers: Workers, report: Report) -> T:
        """Run `work` on all the workers at once, joined by `torch.distributed`. Return the first worker's result."""

    @abstractmethod
    def share(self, kind: Callable[..., T], *arguments: Any) -> AbstractContextManager[T]:
        """Make one object, such as a rate limiter, whose methods all workers can call within the block."""

    @abstractmethod
    def broadcast(self, load: Callable[[], T], key: str = "") -> Callable[[], T]:
        """Load a large value once, such as a model's weights. Return a function that gives it to any worker.

        A worker that serves many cities loads it only if its `key` differs from the last one.
        """

    def call(
        self,
        label: str,
        function: Callable[[Any], T],
        items: Iterable[Any],
        *,
        workers: Workers = ANY_CPUS,
        seconds: float = SHARD_SECONDS,
    ) -> list[T]:
        """Return `function(item)` for each item, with no receipts. `seconds` is about one call's CPU time."""
        return [result for result, _ in self._in_order(label, label, function, list(items), workers, seconds)]

    def map(
        self,
        label: str,
        task: Task,
        items: Iterable[Any],
        *,
        workers: Workers = ANY_CPUS,
        seconds: float = SHARD_SECONDS,
        **shared: Any,
    ) -> list[Receipt]:
        """Return the receipt of `task(stage, item, **shared)` for each item, and run only those that have none."""
        common = fingerprint(self.version, shared)
        keyed = [(f"{task.key}/{fingerprint(common, item)}", item) for item in items]
        ran = self._in_order(label, task.key, partial(run_once, task, self.stage, shared), keyed, workers, seconds)
        self.runs_by_node.update(None if is_reused else node for (_, is_reused), node in ran)
        return [receipt for (receipt, _), _ in ran]

    def one(self, label: str, task: Task, item: Any, **shared: Any) -> Receipt:
        """Run `task` on a single item, as `map` does, and return its receipt."""
        return self.map(label, task, [item], **shared)[0]

    def shuffle(
        self, label: str, task: Task, items: Iterable[Any], *, count: int, seconds: float = SHARD_SECONDS, **shared: Any
    ) -> tuple[list[shuffle.Inbox], Receipt]:
        """Map a task that sends rows to `count` receivers. Return their inboxes, and the senders' combined receipt."""
        sent = combine(self.map(label, task, items, seconds=seconds, count=count, **shared))
        relaying = replace(self, stage=self.stage.scratch) if task.is_scratch else self
        relayed = relaying.map(label, shuffle.relay, shuffle.relay_batches(sent), seconds=seconds / 5)
        inboxes = shuffle.pieces_by_address(combine([sent, *relayed]))
        return [inboxes[receiver] for receiver in range(count)], sent

    def _in_order(
        self, label: str, name: str, function: Callable[[Any], T], items: list[Any], workers: Workers, seconds: float
    ) -> list[tuple[T, str]]:
        if not items:
            return []
        results = {}
        with Progress(label, len(items), "tasks") as progress:
            for index, result, node in self.run_each(name, function, items, workers, seconds):
                results[index] = result, node
                progress.advance()
        return [results[index] for index in range(len(items))]

    def in_city(self, name: str) -> "Executor":
        """Return an executor for the same stage of a city in the store, which may be this one."""
        if name == self.stage.city.name:
            return self
        return replace(self, stage=CityStore(self.stage.city.store, name).stage(self.stage.name))

    def summary(self) -> dict[str, Any]:
        """Return how many tasks ran, on which nodes, and how many were skipped for having a receipt."""
        ran = {node: count for node, count in self.runs_by_node.items() if node}
        return {"run": sum(ran.values()), "reused": self.runs_by_node[None], "run_by_node": ran}
