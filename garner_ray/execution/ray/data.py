"""Runs a stream as a Ray Data pipeline: tasks for the plain steps, and a pool of actors for the one with a model."""

import copy
import gc
import logging
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import pyarrow as pa
import ray.data

from garner_ray.errors import find_garner_error
from garner_ray.execution.capacity import Workers
from garner_ray.execution.executor import Step
from garner_ray.execution.ray.tasks import node_name
from garner_ray.execution.usage import Usage

NODE = "node"
"""The column that names the node whose model a row went through."""
CPU_S = "cpu_s"
PEAK_BYTES = "peak_bytes"
"""With `CPU_S`, the columns that add up what the steps have used for a row."""
# Ray Data keeps a record of every batch on the driver until its pipeline ends, so a long stream takes several.
_ITEMS_IN_A_PIPELINE = 512


def _metered(function: Callable[..., Any], item: pa.Table, *arguments: Any) -> Iterator[pa.Table]:
    """Yield a step's outputs, each with the cost so far. The step sees none of those columns, nor the node's."""
    carried = [name for name in (CPU_S, PEAK_BYTES, NODE) if name in item.column_names]
    (so_far,) = item.select(carried).to_pylist()
    usage = Usage(cpu_s=so_far.pop(CPU_S), peak_bytes=so_far.pop(PEAK_BYTES))
    with usage.of_this_process():
        made = function(item.drop_columns(carried), *arguments)
        outputs = [made] if isinstance(made, pa.Table) else list(made)
    for output in outputs:
        for name, value in (so_far | {CPU_S: usage.cpu_s / len(outputs), PEAK_BYTES: usage.peak_bytes}).items():
            output = output.append_column(name, pa.array([value]))
        yield output


class _ModelActor:
    def __init__(self, step: Step) -> None:
        self._error: Exception | None = None
        try:
            self._model = step.function(*step.arguments)
        except Exception as error:  # Raised by the first item: Ray would restart an actor that fails here.
            self._error = error

    def __call__(self, item: pa.Table) -> pa.Table:
        if self._error:
            raise self._error
        (output,) = _metered(self._model, item)
        return output.append_column(NODE, pa.array([node_name()]))


def _add_step(dataset: ray.data.Dataset, step: Step) -> ray.data.Dataset:
    workers = step.workers
    options = dict[str, Any](batch_size=1, batch_format="pyarrow")
    if not step.holds_model:
        tasks = ray.data.TaskPoolStrategy(size=workers.count)

        def run_step(item: pa.Table, *arguments: Any) -> Iterator[pa.Table]:
            yield from _metered(function, item, *arguments)

        function = step.function
        run_step.__name__ = function.__name__  # Ray shows that name in its dashboard.
        return dataset.map_batches(run_step, fn_args=step.arguments, compute=tasks, num_cpus=workers.cpus, **options)
    return dataset.map_batches(
        type(step.function.__name__, (_ModelActor,), {}),  # Ray shows that name in its dashboard.
        fn_constructor_args=[step],
        # A pool that may shrink starts new actors when it grows again. A fixed one works with those that have come.
        # Each actor receives an item while it computes another.
        compute=ray.data.ActorPoolStrategy(
            size=workers.count, max_concurrent_calls_per_actor=2, max_tasks_in_flight_per_actor=3
        ),
        # The autoscaler plans a GPU node full of CPU tasks first. If the actors then lacked a CPU, it would drop
        # Ray Data's whole request, and no machine would come for the other steps.
        num_cpus=0 if workers.gpus else workers.cpus,
        num_gpus=workers.gpus,
        **options,
    )


def _rows_of_pipeline(items: list[dict[str, Any]], steps: Sequence[Step]) -> Iterator[dict[str, Any]]:
    items = [item | {CPU_S: 0.0, PEAK_BYTES: 0} for item in items]
    dataset: ray.data.Dataset = ray.data.from_items(items, override_num_blocks=len(items))
    for step in steps:
        dataset = _add_step(dataset, step)
    for batch in dataset.iter_batches(batch_size=None, batch_format="pyarrow", prefetch_batches=0):
        yield from pa.table(batch).to_pylist()


def run_pipeline(
    items: list[dict[str, Any]], steps: Sequence[Step], item_bytes: int, cpus: float, models: Workers
) -> Iterator[dict[str, Any]]:
    """Yield each row as soon as it is ready. `cpus` and `models` also bound what is asked of the autoscaler."""
    context = ray.data.DataContext.get_current()
    # Room to keep every worker busy. More would only queue up large items.
    queued_bytes = max(4 * (max(step.workers.count for step in steps) + 2 * models.count) * item_bytes, 64 << 20)
    context.execution_options.resource_limits = ray.data.ExecutionResources.for_limits(
        cpu=cpus, gpu=models.count * models.gpus, object_store_memory=queued_bytes
    )
    context.raise_original_map_exception = True  # Ray Data's own wrapper would hide a `GarnerError`.
    context.target_max_block_size = 1  # So that each row is a block, and so a task, of its own.
    context.enable_progress_bars = context.print_on_execution_start = False
    logging.getLogger("ray.data").setLevel(logging.CRITICAL)
    # A small job has fewer batches than workers, and Ray's advice is about options that a user cannot set.
    warnings.filterwarnings("ignore", message="The (maximum|minimum) number of concurrent", module=r"ray\.data")
    for first in range(0, len(items), _ITEMS_IN_A_PIPELINE):
        try:
            yield from _rows_of_pipeline(items[first : first + _ITEMS_IN_A_PIPELINE], steps)
            continue
        except Exception as raised:
            error = find_garner_error(raised)
            if error is None:
                raise
            error = copy.copy(error)
        # Ray ends the actors only once nothing refers to them, and the first error's traceback does. They would keep
        # their CPUs and GPUs from all later work in this process.
        gc.collect()
        raise error
