"""A task is a function whose arguments determine its result. It leaves a receipt, and is then never run again."""

from collections.abc import Callable
from typing import Any, Protocol, cast

from garner_ray.store.city import StageStore
from garner_ray.store.manifest import Receipt


class Task(Protocol):
    """A function of one item that writes files to a stage's store, and returns a receipt that lists them."""

    key: str
    is_scratch: bool

    def __call__(self, stage: StageStore, item: Any, /, **shared: Any) -> Receipt: ...


def task(key: str, *, scratch: bool = False) -> Callable[[Callable[..., Receipt]], Task]:
    """Declare a task. `key` names its receipts in users' stores, so it must stay when the function is renamed.

    The receipts of a `scratch` task only let an interrupted run resume, and are removed with the stage's scratch data.
    """

    def declare(function: Callable[..., Receipt]) -> Task:
        vars(function).update(key=key, is_scratch=scratch)
        return cast(Task, function)

    return declare


def run_once(task: Task, stage: StageStore, shared: dict[str, Any], keyed: tuple[str, Any]) -> tuple[Receipt, bool]:
    """Run the task on one item, unless it has a receipt. Return the receipt, and whether it was there already."""
    (key, item) = keyed
    receipts = stage.scratch if task.is_scratch else stage
    receipt = receipts.receipt(key)
    if receipt is not None:
        return receipt, True
    receipt = task(stage, item, **shared)
    receipts.write_receipt(key, receipt)
    return receipt, False
