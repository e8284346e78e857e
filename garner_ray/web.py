"""An HTTP client that keeps to a rate limit, honours Retry-After, and retries transient errors."""

import json
import logging
import os
import socket
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future, wait
from contextlib import contextmanager, suppress
from typing import Any, TypeVar
from urllib.parse import urlsplit

import requests
import tenacity
from urllib3.exceptions import InvalidHeader
from urllib3.util import Retry

from garner_ray.errors import GarnerError
from garner_ray.version import __version__

log = logging.getLogger(__name__)
T = TypeVar("T")
Fields = Mapping[str, Any] | None
Reader = Callable[[requests.Response], T]

MAX_RESPONSE_BYTES = 256 << 20
SHORTEST_DEADLINE_S = 10.0
"""One attempt is abandoned after the time limit for retries, or after this many seconds if that is longer."""
_CONNECT_DEADLINE_S = 4
_TIMEOUTS_S = (10, 120)
_TRANSIENT_STATUSES = (408, 429, 500, 502, 503, 504)


class RefusedError(GarnerError):
    """A request failed permanently: a retry would get the same response."""

    def __init__(self, message: str, status: int = 0, body: bytes = b"") -> None:
        super().__init__(message)
        self.status = status
        self.body = body


class UnreachableError(GarnerError):
    """A request still failed when its retries ran out."""


class TransientError(Exception):
    """One attempt at a request failed, and a retry may succeed."""

    def __init__(self, reason: str, *, is_rate_limit: bool = False) -> None:
        super().__init__(reason)
        self.is_rate_limit = is_rate_limit


def service_url(name: str, default: str) -> str:
    """Return a service's URL. It is overridden by the environment only, so a shared store cannot redirect a token."""
    return (os.environ.get(f"GARNER_{name.upper()}_URL") or default).rstrip("/")


def origin(url: str) -> str:
    """Return the scheme and host of a URL. Only these may be shown, since its path and query can hold a signature."""
    try:
        parts = urlsplit(url)
    except ValueError:
        return "a malformed address"
    return f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}"


def chunks(response: requests.Response) -> Iterator[bytes]:
    """Yield a response's body as it arrives, 64 KiB at a time."""
    return response.iter_content(1 << 16)


def _body(response: requests.Response) -> bytes:
    body = bytearray()
    for chunk in chunks(response):
        body += chunk
        if len(body) > MAX_RESPONSE_BYTES:
            raise RefusedError(f"{origin(response.url)} sent more than {MAX_RESPONSE_BYTES >> 20} MiB at once.")
    return bytes(body)


def _retry_after_s(response: requests.Response) -> float:
    with suppress(InvalidHeader, KeyError):
        return Retry().parse_retry_after(response.headers["Retry-After"])
    return 1


class RateLimiter:
    """A rate limiter that any number of threads can share."""

    def __init__(self, requests_per_s: float) -> None:
        self._interval_s = 1 / requests_per_s
        self._next_at = 0.0
        self._lock = threading.Lock()

    def take(self) -> float:
        """Return 0 if a request may be sent now, or else the seconds to wait before asking again."""
        with self._lock:
            wait_s = self._next_at - time.monotonic()
            if wait_s > 0:
                return wait_s
            self._next_at = time.monotonic() + self._interval_s
            return 0

    def pause(self, seconds: float) -> None:
        """Let no thread send a request for the next `seconds`."""
        with self._lock:
            self._next_at = max(self._next_at, time.monotonic() + seconds)


def _with_deadline(action: Callable[[], T], abandon: Callable[[], None], deadline_s: float) -> T:
    """Run `action` in a thread, and abandon it at the deadline. A socket's own timeout restarts with every byte."""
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


def is_reachable(url: str) -> bool:
    """Whether this machine can connect to a server, or to its proxy, within seconds. No request is sent."""
    proxy = requests.utils.select_proxy(url, requests.utils.get_environ_proxies(url))
    target = proxy or url
    parts = urlsplit(target if "://" in target else f"http://{target}")

    def connect() -> None:
        address = parts.hostname or "", parts.port or (443 if parts.scheme == "https" else 80)
        socket.create_connection(address, _CONNECT_DEADLINE_S).close()

    deadline = time.monotonic() + _CONNECT_DEADLINE_S
    while (left_s := deadline - time.monotonic()) > 0:
        with suppress(OSError, ValueError, TransientError):
            _with_deadline(connect, lambda: None, left_s)
            return True
        time.sleep(0.5)
    return False


def require_reachable(url: str) -> None:
    """Raise an error if this machine cannot connect to a server, as a compute node often cannot."""
    if not is_reachable(url):
        raise UnreachableError(
            f"Cannot reach {origin(url)} from this machine. Check the connection. For nodes that have no network, "
            "first run `garner download`, with the same options, on one that has, such as a login node."
        )


class Client:
    """A thread-safe HTTP client with one rate limit. `headers` are sent to `base` and to no other server.

    One that `is_first` in its run does not retry for long if it cannot connect at all. Others outlast an outage.
    """

    def __init__(
        self,
        base: str,
        limiter: RateLimiter,
        headers: Fields = None,
        status_of: Callable[..., int] | None = None,
        *,
        is_first: bool = False,
    ) -> None:
        self.base = base
        self._is_untried = is_first
        self._limiter = limiter
        self._headers = dict(headers or {})
        self._status_of = status_of
        self._session = requests.Session()
        self._retry_s = float(os.environ.get("GARNER_WEB_PATIENCE_S", "300"))
        self.stopping = threading.Event()
        """Setting this event interrupts every thread that is waiting to send or retry a request."""

    def _sleep(self, seconds: float) -> None:
        if self.stopping.wait(seconds):
            raise UnreachableError("The download was stopped.")

    def _raise_for_status(self, url: str, response: requests.Response, body: bytes) -> None:
        status = self._status_of(response.status_code, body) if self._status_of else response.status_code
        if status == 429 or (status == 503 and "Retry-After" in response.headers):
            pause_s = _retry_after_s(response)
            if pause_s > self._retry_s + 1:
                raise UnreachableError(
                    f"{origin(url)} asks for a pause of {pause_s / 60:,.0f} minutes. "
                    "Run the command again after that: finished work is kept."
                )
            self._limiter.pause(pause_s)
        if status in _TRANSIENT_STATUSES:
            raise TransientError(f"HTTP {status}", is_rate_limit=status == 429)
        if status >= 400:
            raise RefusedError(f"{origin(url)} refused a request with HTTP {status}.", status, body)

    def once(self, url: str, read: Reader[T], params: Fields = None, headers: Fields = None, method: str = "GET") -> T:
        """Make one attempt at a request, and return `read(response)`. Call it within `retrying`."""
        sent = {**(headers or {}), "User-Agent": f"garner-ray/{__version__}"}
        if origin(url) == origin(self.base):
            sent |= self._headers
        opened: list[requests.Response] = []
        is_late = threading.Event()

        def send() -> T:
            response = self._session.request(method, url, params=params, headers=sent, timeout=_TIMEOUTS_S, stream=True)
            with response:
                opened.append(response)
                if is_late.is_set():
                    raise TransientError("too late")
                if not response.ok:
                    self._raise_for_status(url, response, next(chunks(response), b""))
                return read(response)

        def abandon() -> None:
            is_late.set()
            for response in opened:
                with suppress(OSError, ValueError, RuntimeError):
                    response.raw.shutdown()

        while wait_s := self._limiter.take():
            self._sleep(wait_s)
        return _with_deadline(send, abandon, max(SHORTEST_DEADLINE_S, self._retry_s))

    def checked_body(self, response: requests.Response) -> bytes:
        """Return the response's body, or raise the error that it reports: some services send errors with HTTP 200."""
        body = _body(response)
        self._raise_for_status(response.url, response, body)
        return body

    def retrying(self, url: str, action: Callable[[], T], *, attempts: int | None = None) -> T:
        """Retry `action` on transient errors, up to the time limit. Unless rate-limited, also stop after `attempts`."""

        if self._is_untried:
            require_reachable(self.base)
            self._is_untried = False

        def attempt() -> T:
            try:
                return action()
            # These errors' messages quote whole URLs and headers, so only their type is passed on.
            except ValueError as error:
                raise RefusedError(f"Cannot ask {origin(url)}: {type(error).__name__}. Check that address.") from None
            except requests.RequestException as error:
                raise TransientError(type(error).__name__) from None

        def should_stop(state: tenacity.RetryCallState) -> bool:
            if (state.seconds_since_start or 0) >= self._retry_s:
                return True
            error = state.outcome.exception() if state.outcome else None
            if not attempts or (isinstance(error, TransientError) and error.is_rate_limit):
                return False
            return state.attempt_number >= attempts

        def announce(state: tenacity.RetryCallState) -> None:
            if state.attempt_number == 3 and not attempts and state.outcome:
                log.warning(f"{origin(url)}: {state.outcome.exception()}; retrying for up to {self._retry_s:.0f} s")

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

    def read(self, url: str, params: Fields = None, *, attempts: int | None = None) -> bytes:
        """Return the body of a GET request, which is retried on transient errors."""
        return self.retrying(url, lambda: self.once(url, self.checked_body, params), attempts=attempts)

    def json(self, url: str, params: Fields = None, *, attempts: int | None = None) -> Any:
        """Return the parsed JSON of a GET request, which is retried on transient errors."""
        return parse_json(self.read(url, params, attempts=attempts), url)


def parse_json(body: bytes, url: str) -> Any:
    """Parse a response's body, or raise `RefusedError` naming the server if it is not JSON."""
    try:
        return json.loads(body)
    except (ValueError, RecursionError):
        message = f"{origin(url)} did not answer in JSON. Check that address, and any proxy or sign-in page."
        raise RefusedError(message) from None


@contextmanager
def parsing_response(service: str) -> Iterator[None]:
    """Turn errors from parsing a service's response into a `GarnerError` that names the service."""
    try:
        yield
    except (LookupError, TypeError, ValueError, AttributeError) as error:
        raise GarnerError(
            f"{service} answered in a form that garner-ray does not know ({type(error).__name__}). "
            f"Check GARNER_{service.upper()}_URL if it is set, or upgrade garner-ray."
        ) from None
