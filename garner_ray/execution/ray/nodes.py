"""Checks that work can run before it starts, and ends a wait for machines that would otherwise never end."""

import logging
import signal
import threading
import time
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial

import ray
from ray.util.placement_group import PlacementGroup, placement_group, remove_placement_group
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from garner_ray.errors import GarnerError, find_garner_error, first_line
from garner_ray.execution.capacity import ANY_CPUS, Machines, Workers
from garner_ray.execution.executor import LostWorkError
from garner_ray.execution.ray.machines import CpuPool, autoscaler_machines, running_machines
from garner_ray.store import files
from garner_ray.store.city import CityStore

log = logging.getLogger(__name__)

_REMIND_EVERY_S = 30
_STALLED_S = 20


@ray.remote(num_cpus=0, max_retries=0)
def _first_unreachable(uris: Sequence[str]) -> str | None:
    return next((uri for uri in uris if not files.exists(uri)), None)


@contextmanager
def _ending_with(error: Exception, must_end: Callable[[threading.Event], bool]) -> Iterator[None]:
    """End the block with the error if `must_end` returns true. That runs in a thread, until its event is set."""
    done = threading.Event()
    interrupted = threading.Event()

    def watch() -> None:
        if must_end(done) and not done.is_set():
            interrupted.set()
            # Only a real signal wakes a thread that waits for Ray Data's next batch.
            signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGINT)

    threading.Thread(target=watch, daemon=True).start()
    try:
        yield
    except KeyboardInterrupt:
        if interrupted.is_set():
            raise error from None
        raise
    finally:
        done.set()


def _gave_up(what: str, wait_s: float) -> GarnerError:
    return GarnerError(
        f"Gave up after waiting {wait_s:.0f} s for {what}. See `ray status` for why no machine came, "
        "such as a quota or another job; allow longer with --set runtime.wait_s=N. Finished work is kept."
    )


@contextmanager
def reserved(
    bundles: list[dict[str, float]], what: str, wait_s: float, selectors: list[dict[str, str]] | None = None
) -> Iterator[PlacementGroup]:
    """Reserve resources for the block. The autoscaler adds the nodes that they need."""
    # Unlike a request to the autoscaler, a placement group ends with its driver, so no GPU is left running.
    group = placement_group(bundles, bundle_label_selector=selectors)
    started = time.monotonic()
    try:
        timeout_s = min(3, wait_s)
        while not group.wait(timeout_s):
            waited = time.monotonic() - started
            if waited >= wait_s:
                raise _gave_up(what, wait_s)
            log.info(f"Waiting for {what}, each with {bundles[0]} ({waited:.0f} of {wait_s:.0f} s)")
            timeout_s = min(_REMIND_EVERY_S, wait_s - waited)
        yield group
    finally:
        remove_placement_group(group)


class Nodes:
    """Waits for a stage's machines, and checks once that each can read the store and the sources."""

    def __init__(self, wait_s: float, city: CityStore, sources: tuple[str, ...]) -> None:
        self._wait_s = wait_s
        self._city = city
        self._sources = sources
        self._checked: set[str] = set()

    def _wait_for(self, workers: Workers, pool: CpuPool) -> None:
        selectors = [pool.label_selector] * workers.count if pool.avoided_nodes else None
        with reserved([workers.resources] * workers.count, str(workers), self._wait_s, selectors):
            pass

    def _check_nodes(self, pool: CpuPool) -> None:
        """Check that each node sees the sources, and this very store: a new file tells it from a folder of its name."""
        nodes = [node for node in ray.nodes() if node["Alive"]]
        nodes = [node for node in nodes if node["NodeID"] not in {*self._checked, *pool.avoided_nodes}]
        probe = self._city.uri(f"probe-{uuid.uuid4().hex}")
        files.write(probe, b"")
        try:
            answers = [
                _first_unreachable.options(
                    scheduling_strategy=NodeAffinitySchedulingStrategy(node["NodeID"], soft=False)
                ).remote([probe, *self._sources])
                for node in nodes
            ]
            for node, answer in zip(nodes, answers, strict=True):
                self._check_answer(f"Node {node['NodeManagerAddress']}", answer, probe)
                self._checked.add(node["NodeID"])
        finally:
            files.remove(probe)

    def _check_answer(self, node: str, answer: "ray.ObjectRef[str | None]", probe: str) -> None:
        try:
            unreachable = ray.get(answer, timeout=self._wait_s)
        except ray.exceptions.GetTimeoutError:
            raise GarnerError(f"{node} did not answer in {self._wait_s:.0f} s. Check its route to the store.") from None
        except ray.exceptions.RayTaskError as error:
            raise GarnerError(f"{node} failed: {find_garner_error(error) or first_line(error.cause)}") from None
        except ray.exceptions.RayError:
            return  # The node has just left, so it will be given no work.
        if unreachable:
            what = f"the store {self._city.store}" if unreachable == probe else unreachable
            raise GarnerError(f"{node} cannot see {what}. Put it on s3://, or on a disk that every node mounts.")

    def _stop_fitting(self, workers: Workers, done: threading.Event) -> bool:
        last_fit = time.monotonic()
        warned = False
        while not done.wait(min(2, self._wait_s)):
            if workers.room_on(running_machines()) >= workers.count:
                last_fit = time.monotonic()
                warned = False
            elif time.monotonic() - last_fit > self._wait_s:
                return True
            elif not warned:
                warned = True
                log.warning(f"Machines have left. Waiting up to {self._wait_s:.0f} s for room for {workers}")
        return False

    @contextmanager
    def using(self, needed: Workers, *, is_any_cpu: bool = False) -> Iterator[None]:
        """Wait until the workers fit and every node sees the store. End the block if they stop fitting."""
        if needed.gpus and not needed.use_cuda:
            log.warning("This cluster's GPUs are fake: its GPU workers compute on CPUs")
        pool = CpuPool.of_cluster() if is_any_cpu else CpuPool(needed.count)
        self._wait_for(needed, pool)
        self._check_nodes(pool)
        with _ending_with(_gave_up(str(needed), self._wait_s), partial(self._stop_fitting, needed)):
            yield

    @contextmanager
    def ending_a_stall(self, planned: Sequence[Machines]) -> Iterator[Callable[[], None]]:
        """End the block if it stalls after machines have left for good. Give a function by which it reports progress.

        Ray Data would wait for ever, if the lost actors restart on the CPUs that the other steps need.
        """
        progressed = threading.Event()

        def stalls(done: threading.Event) -> bool:
            while not done.wait(_STALLED_S):
                has_shrunk = ANY_CPUS.room_on(autoscaler_machines() or running_machines()) < ANY_CPUS.room_on(planned)
                if has_shrunk and not progressed.is_set():
                    return True
                progressed.clear()
            return False

        with _ending_with(LostWorkError(), stalls):
            yield progressed.set
