"""Runs one function on a group of Ray Train workers, joined by NCCL on GPUs and by gloo otherwise."""

import logging
import tempfile
import threading
import uuid
from concurrent.futures import Future, wait
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

import ray
import ray.train
import torch
from ray.train.backend import Backend
from ray.train.torch import TorchConfig, TorchTrainer, get_device

from garner_ray.devices import usable_device
from garner_ray.errors import GarnerError
from garner_ray.execution.capacity import Workers
from garner_ray.execution.executor import Report, Training
from garner_ray.execution.ray.tasks import MAX_RETRIES, SharedObject, node_name
from garner_ray.execution.usage import Usage

T = TypeVar("T")


class _Messages:
    """What the workers tell the driver: their nodes, their progress, and the result or an error."""

    def __init__(self) -> None:
        self._messages: dict[str, Any] = {}

    def put(self, key: str, value: Any) -> None:
        self._messages[key] = value

    def read(self) -> dict[str, Any]:
        return self._messages


def _join_through_file(config: TorchConfig, path: str, rank: int, size: int) -> None:
    timeout = timedelta(seconds=config.timeout_s)
    torch.distributed.init_process_group(config.backend, f"file://{path}", timeout, world_size=size, rank=rank)


class _OneMachineBackend(Backend):
    """Joins workers through a file. torch's usual TCP rendezvous listens on every network interface."""

    share_cuda_visible_devices = True

    def on_start(self, worker_group: Any, backend_config: Any) -> None:
        path = f"{backend_config.folder}/{uuid.uuid4().hex}"
        size = len(worker_group)
        ray.get(
            [
                worker_group.execute_single_async(rank, _join_through_file, backend_config, path, rank, size)
                for rank in range(size)
            ]
        )


@dataclass
class _OneMachineConfig(TorchConfig):
    folder: str = ""

    @property
    def backend_cls(self) -> type[Backend]:
        return _OneMachineBackend


def _on_worker(work: Training[Any], workers: Workers, mailbox: SharedObject) -> None:
    torch.set_num_threads(workers.threads)
    rank = ray.train.get_context().get_world_rank()
    try:
        if "error" in mailbox.read():
            return
    except ray.exceptions.RayActorError:
        return  # The driver has stopped waiting.
    mailbox.put(f"node-{rank}", node_name())
    try:
        device = usable_device(get_device() if workers.use_cuda else "cpu")
        usage = Usage()
        with usage.of_this_process():
            result = work(rank, device, lambda *progress: mailbox.actor.put.remote("progress", progress))
        mailbox.put(f"usage-{rank}", usage)
        if rank == 0:
            mailbox.put("result", result)
    except GarnerError as error:
        mailbox.put("error", error)
        # The others would hold their GPUs, waiting for this one. Ray Train ends them only if it raises, and the
        # workers that it then starts return at once, above.
        if workers.count > 1:
            raise


def _start(trainer: TorchTrainer) -> "Future[Any]":
    """Start training in a thread. On the main one, Ray Train would turn Ctrl-C into a successful exit."""
    future: Future[Any] = Future()

    def run() -> None:
        try:
            future.set_result(trainer.fit())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future


def run_group(
    name: str,
    work: Training[T],
    workers: Workers,
    *,
    embedded: bool,
    report: Report,
    restarts: int = MAX_RETRIES,
    timeout_s: int = 1800,
    usage: Usage | None = None,
) -> tuple[T, list[str]]:
    """Return the first worker's result, and the node of each worker. `report` is called twice a second.

    A crash restarts the group, and a `GarnerError` ends it. `timeout_s` is how long workers wait for each other.
    """
    logging.getLogger("ray.train").setLevel(logging.CRITICAL)
    options: dict[str, Any] = {"backend": "nccl" if workers.use_cuda else "gloo", "timeout_s": timeout_s}
    scratch = tempfile.TemporaryDirectory(prefix="garner-train-", ignore_cleanup_errors=True)
    folder = scratch.name
    with SharedObject(_Messages) as mailbox:
        finished = _start(
            TorchTrainer(
                lambda: _on_worker(work, workers, mailbox),
                torch_config=_OneMachineConfig(**options, folder=folder) if embedded else TorchConfig(**options),
                scaling_config=ray.train.ScalingConfig(
                    num_workers=workers.count, use_gpu=bool(workers.gpus), resources_per_worker=workers.resources
                ),
                # Restarted workers resume from the store, so Ray's own run folder holds nothing to keep.
                run_config=ray.train.RunConfig(
                    name=f"garner-{name}",
                    storage_path=folder,
                    failure_config=ray.train.FailureConfig(max_failures=restarts),
                ),
            )
        )
        # After an error Ray Train starts workers once more, and without the folder they would wait for ever.
        finished.add_done_callback(lambda _: scratch.cleanup())
        while True:
            is_done = bool(wait([finished], timeout=0.5).done)
            messages = mailbox.read()
            if "error" in messages:
                raise messages["error"]
            if is_done:
                break
            report(*messages.get("progress", (0, "")))
        finished.result()
    if usage:
        for rank in range(workers.count):
            usage.add(messages[f"usage-{rank}"])
    return messages["result"], [messages[f"node-{rank}"] for rank in range(workers.count)]
