"""Errors that a user can act on. The command prints them without a traceback."""

import difflib
from collections.abc import Iterable


class GarnerError(Exception):
    """A problem with the input, the settings or the machines. The message names the cause and the fix."""


class DamagedFileError(GarnerError):
    """A stored file is missing or differs from its checksum. Its stage can make it again."""

    def __init__(self, message: str, uri: str = "") -> None:
        super().__init__(message)
        self.uri = uri


def did_you_mean(found: str, choices: Iterable[str]) -> str:
    """Return a sentence that suggests the choice most like `found`, or lists the first 30 if none is close."""
    choices = list(dict.fromkeys(choices))
    nearest = difflib.get_close_matches(found, choices, n=1)
    if nearest:
        return f"Did you mean {nearest[0]!r}?"
    return f"Choose from: {', '.join(choices[:30])}{', ...' if len(choices) > 30 else ''}."


def first_line(error: BaseException) -> str:
    """Return the first line of an error's message, cut to 300 characters, or its type if it has no message."""
    line = (str(error).strip().splitlines() or [type(error).__name__])[0]
    return line if len(line) <= 300 else f"{line[:300]}…"


def find_garner_error(error: BaseException) -> GarnerError | None:
    """Return the `GarnerError` inside the wrappers of Ray tasks, Ray Data and Ray Train, or None if there is none."""
    pending: list[object] = [error]
    seen = set()
    while pending:
        current = pending.pop()
        if not isinstance(current, BaseException) or id(current) in seen:
            continue
        seen.add(id(current))
        # Ray's task wrapper subclasses the error that it carries, and prints a traceback as its message.
        if isinstance(current, GarnerError) and not hasattr(current, "cause"):
            return current
        pending += [current.__cause__, getattr(current, "cause", None)]
        pending += (getattr(current, "worker_failures", None) or {}).values()
    return None
