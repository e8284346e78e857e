"""A lease on a city, called its claim, that admits one writer at a time.

Files are named by their content, so two writers could not corrupt a city. A claim spares the second from paying
for the same work, and keeps `clean` from removing files that a run is about to name.
"""

import logging
import os
import random
import socket
import threading
import time
import uuid
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import psutil

from garner_ray.errors import DamagedFileError, GarnerError
from garner_ray.store import files
from garner_ray.store.city import CityStore

log = logging.getLogger(__name__)

_RENEW_EVERY_S = 10
_EXPIRES_AFTER_S = 60


def _machine() -> str:
    """Return the host name and PID namespace, which scope a process id. Containers can share a host name."""
    namespace = ""
    with suppress(OSError):
        namespace = os.readlink("/proc/self/ns/pid")  # noqa: PTH115
    return f"{socket.gethostname()} {namespace}".strip()


def _is_live(claim: dict[str, Any]) -> bool:
    if time.time() - claim.get("renewed_at", 0) > _EXPIRES_AFTER_S:
        return False
    if claim["machine"] != _machine():
        return True
    try:
        return bool(psutil.Process(claim["pid"]).status() != psutil.STATUS_ZOMBIE)
    except psutil.NoSuchProcess:
        return False


def _claims(city: CityStore) -> Iterator[tuple[str, dict[str, Any]]]:
    for name in files.walk(city.uri("claims")):
        if name.startswith(".") or not name.endswith(".json"):
            continue
        with suppress(DamagedFileError):
            claim = city.read_json(f"claims/{name}") or {}
            # A user may have a folder of this name too.
            if {"machine", "pid", "renewed_at"} <= claim.keys():
                yield f"claims/{name}", claim


def holder(city: CityStore, *, other_than: str = "") -> str | None:
    """Return a description of the run that holds a live claim on the city, or None if there is none."""
    live = (claim for path, claim in _claims(city) if path != other_than and _is_live(claim))
    return next((f"process {claim['pid']} on {claim['machine'].split()[0]}" for claim in live), None)


@contextmanager
def claimed(city: CityStore, *, wait_s: float) -> Iterator[None]:
    """Hold the city's claim within the block. Wait up to `wait_s` for another run to end, then raise an error."""
    path = f"claims/{uuid.uuid4().hex}.json"
    done = threading.Event()

    def renew() -> None:
        city.write_json(path, {"machine": _machine(), "pid": os.getpid(), "renewed_at": time.time()})

    def keep_renewing() -> None:
        while not done.wait(_RENEW_EVERY_S):
            with suppress(GarnerError):  # The work itself reports a store that has failed.
                renew()

    deadline = time.monotonic() + wait_s
    announced = False
    renewer = threading.Thread(target=keep_renewing, daemon=True)
    try:
        # Write, then look: of two runs that start together, at least one sees the other and backs off.
        renew()
        while other := holder(city, other_than=path):
            files.remove(city.uri(path))
            if time.monotonic() > deadline:
                raise GarnerError(
                    f"Another run ({other}) is still working on {city.name} after {wait_s:.0f} s. Let it finish or "
                    "stop it, or wait longer with --set runtime.wait_s=N."
                )
            if not announced:
                announced = True
                log.info(f"Waiting up to {wait_s:.0f} s for another run on {city.name} ({other})")
            time.sleep(random.uniform(0.5, 2))
            renew()
        for stale, claim in _claims(city):
            if not _is_live(claim):
                files.remove(city.uri(stale))
        renewer.start()
        yield
    finally:
        done.set()
        if renewer.is_alive():
            renewer.join(5)
        # A claim that cannot be removed expires by itself.
        with suppress(GarnerError), files.without_retries():
            files.remove(city.uri(path))


@contextmanager
def all_claimed(cities: Iterable[CityStore], *, wait_s: float) -> Iterator[None]:
    """Claim several cities, in the order of their names, so that no two runs each wait for the other."""
    with ExitStack() as claims:
        for city in sorted(set(cities), key=lambda one: one.name):
            claims.enter_context(claimed(city, wait_s=wait_s))
        yield
