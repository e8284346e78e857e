"""HTTP that keeps to a rate, waits when told to, and retries what may pass."""

import json
import logging
import os
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future, wait
from contextlib import contextmanager, suppress
from typing import Any, Protocol, TypeVar
from urllib.parse import urlsplit

import requests
import tenacity
from urllib3.exceptions import InvalidHeader
from urllib3.util import Retry

from garner_ray.errors import GarnerError
from garner_ray.version import __version__

log = logging.getLogger(__name__)
T = TypeVar("T")

MAX_ANSWER_BYTES = 256 << 20
SHORTEST_DEADLINE_S = 10.0
"""An attempt may take as long as a request is retried for, or this long, however steadily its bytes trickle in."""
_TIMEOUTS_S = (10, 120)
_TRANSIENT_STATUSES = (408, 429, 500, 502, 503, 504)


class RefusedError(GarnerError):
    """Asking again would get the same answer."""

    def __init__(self, message: str, status: int = 0, body: bytes = b"") -> None:
        super().__init__(message)
        self.status, self.body = status, body


class UnreachableError(GarnerError):
    """The server went on failing for as long as we would wait."""


class TransientError(Exception):
    def __init__(self, reason: str, *, is_rate_limit: bool = False) -> None:
        super().__init__(reason)
        self.is_rate_limit = is_rate_limit


def service_url(name: str, default: str) -> str:
    """From the environment and not a setting, so that a store from elsewhere cannot say where a token goes."""
    return (os.environ.get(f"GARNER_{name.upper()}_URL") or default).rstrip("/")


def origin(url: str) -> str:
    """All of an address that may be shown: its path and query can hold a signature."""
    try:
        parts = urlsplit(url)
    except ValueError:
        return "a malformed address"
    return f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}"


def chunks(response: requests.Response) -> Iterator[bytes]:
    return response.iter_content(1 << 16)


def _body(response: requests.Response) -> bytes:
    body = bytearray()
    for chunk in chunks(response):
        body += chunk
        if len(body) > MAX_ANSWER_BYTES:
            raise RefusedError(f"{origin(response.url)} sent more than {MAX_ANSWER_BYTES >> 20} MiB at once.")
    return bytes(body)


def _retry_after_s(response: requests.Response) -> float:
    with suppress(InvalidHeader, KeyError):
        return Retry().parse_retry_after(response.headers["Retry-After"])
    return 1


class RateLimiter(Protocol):
    def take(self) -> float:
        """0 if a request may go now, or else the seconds to wait before asking again."""

    def pause(self, seconds: float) -> None: ...


class LocalRateLimiter:
    """One rate limit, for any number of threads."""

    def __init__(self, requests_per_s: float) -> None:
        self._interval_s, self._next_turn, self._lock = 1 / requests_per_s, 0.0, threading.Lock()

    def take(self) -> float:
        with self._lock:
            if (early_s := self._next_turn - time.monotonic()) > 0:
                return early_s
            self._next_turn = time.monotonic() + self._interval_s
            return 0

    def pause(self, seconds: float) -> None:
        with self._lock:
            self._next_turn = max(self._next_turn, time.monotonic() + seconds)


def _in_time(action: Callable[[], T], abandon: Callable[[], None], deadline_s: float) -> T:
    """A socket's timeout starts anew with every byte, so the action runs in a thread that can be left behind."""
    outcome: Future[T] = Future()

    def run() -> None:
        try:
            outcome.set_result(action())
        except BaseException as error:
            outcome.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    if not wait([outcome], deadline_s).done:
        abandon()
        raise TransientError(f"no whole answer in {deadline_s:.0f} s")
    return outcome.result()


class Client:
    """Threads may share it, and then share its rate. `headers` go to `base` and to no other server."""

    def __init__(
        self,
        base: str,
        turns: RateLimiter,
        headers: Mapping[str, str] | None = None,
        true_status: Callable[[int, bytes], int] = lambda status, body: status,
    ) -> None:
        self.base, self._turns, self._headers, self._true_status = base, turns, dict(headers or {}), true_status
        self._session = requests.Session()
        self._patience_s = float(os.environ.get("GARNER_WEB_PATIENCE_S", "300"))
        self.stopping = threading.Event()
        """Set it to end every thread's waiting."""

    def _sleep(self, seconds: float) -> None:
        if self.stopping.wait(seconds):
            raise UnreachableError("The download was stopped.")

    def _judge(self, url: str, response: requests.Response, body: bytes) -> None:
        status = self._true_status(response.status_code, body)
        if status == 429 or (status == 503 and "Retry-After" in response.headers):
            if (pause_s := _retry_after_s(response)) > self._patience_s + 1:
                raise UnreachableError(
                    f"{origin(url)} asks for a pause of {pause_s / 60:,.0f} minutes. "
                    "Run the command again after that: finished work is kept."
                )
            self._turns.pause(pause_s)
        if status in _TRANSIENT_STATUSES:
            raise TransientError(f"HTTP {status}", is_rate_limit=status == 429)
        if status >= 400:
            raise RefusedError(f"{origin(url)} refused a request with HTTP {status}.", status, body)

    def once(
        self,
        url: str,
        read: Callable[[requests.Response], T],
        params: Mapping[str, Any] | None = None,
        headers: Mapping[str, str] | None = None,
        method: str = "GET",
    ) -> T:
        """One attempt. Call it within `retrying`."""
        sent = {**(headers or {}), "User-Agent": f"garner-ray/{__version__}"}
        sent |= self._headers if origin(url) == origin(self.base) else {}
        opened: list[requests.Response] = []
        is_late = threading.Event()

        def ask() -> T:
            options: dict[str, Any] = {"params": params, "headers": sent, "timeout": _TIMEOUTS_S, "stream": True}
            with self._session.request(method, url, **options) as response:
                opened.append(response)
                if is_late.is_set():
                    raise TransientError("too late")
                if not response.ok:
                    self._judge(url, response, next(chunks(response), b""))
                return read(response)

        def abandon() -> None:
            is_late.set()
            for response in opened:
                with suppress(OSError, ValueError, RuntimeError):
                    response.raw.shutdown()

        while early_s := self._turns.take():
            self._sleep(early_s)
        return _in_time(ask, abandon, max(SHORTEST_DEADLINE_S, self._patience_s))

    def whole(self, response: requests.Response) -> bytes:
        """The body, unless it tells of an error: some services send those with HTTP 200."""
        self._judge(response.url, response, body := _body(response))
        return body

    def retrying(self, url: str, action: Callable[[], T], *, attempts: int | None = None) -> T:
        """Gives up after `attempts`, unless the cause is a rate limit; and in any case when patience runs out."""

        def attempt() -> T:
            try:
                return action()
            # The words of these errors quote whole addresses and headers, so only their kind goes further.
            except ValueError as error:
                raise RefusedError(f"Cannot ask {origin(url)}: {type(error).__name__}. Check that address.") from None
            except requests.RequestException as error:
                raise TransientError(type(error).__name__) from None

        def should_stop(state: tenacity.RetryCallState) -> bool:
            error = state.outcome and state.outcome.exception()
            is_spent = attempts and state.attempt_number >= attempts and not getattr(error, "is_rate_limit", False)
            return bool(is_spent) or (state.seconds_since_start or 0) >= self._patience_s

        def announce(state: tenacity.RetryCallState) -> None:
            if state.attempt_number == 3 and not attempts and state.outcome:
                log.warning(f"{origin(url)}: {state.outcome.exception()}; retrying for up to {self._patience_s:.0f} s")

        retrying = tenacity.Retrying(
            retry=tenacity.retry_if_exception_type(TransientError),
            wait=tenacity.wait_random_exponential(multiplier=0.25, max=30),
            stop=should_stop,
            sleep=self._sleep,
            before_sleep=announce,
            reraise=True,
        )
        try:
            return retrying(attempt)
        except TransientError as error:
            raise UnreachableError(
                f"Cannot reach {origin(url)}: {error}. Check the connection, then run the command again: "
                "finished work is kept."
            ) from None

    def read(self, url: str, params: Mapping[str, Any] | None = None, *, attempts: int | None = None) -> bytes:
        return self.retrying(url, lambda: self.once(url, self.whole, params), attempts=attempts)

    def json(self, url: str, params: Mapping[str, Any] | None = None, *, attempts: int | None = None) -> Any:
        return parsed(self.read(url, params, attempts=attempts), url)


def parsed(body: bytes, url: str) -> Any:
    try:
        return json.loads(body)
    except (ValueError, RecursionError):
        raise RefusedError(
            f"{origin(url)} did not answer in JSON. Check that address, and any proxy or sign-in page."
        ) from None


@contextmanager
def expecting(service: str) -> Iterator[None]:
    """Around code that takes an answer apart."""
    try:
        yield
    except (LookupError, TypeError, ValueError, AttributeError) as error:
        raise GarnerError(
            f"{service} answered in a form that garner-ray does not know ({type(error).__name__}). "
            f"Check GARNER_{service.upper()}_URL if it is set, or upgrade garner-ray."
        ) from None
