"""The entry point: logging, signals, exit codes, and the one summary on stdout."""

import json
import logging
import signal
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, redirect_stdout, suppress

from tqdm.contrib.logging import logging_redirect_tqdm

from garner_ray.cli.commands import run_command
from garner_ray.cli.parser import parse
from garner_ray.cli.unread import refuse_unread_settings
from garner_ray.errors import DamagedFileError, GarnerError, find_garner_error
from garner_ray.printing import escape_controls
from garner_ray.store.city import discard_if_damaged


class _EscapingFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return escape_controls(super().format(record))


@contextmanager
def _logging_to_stderr() -> Iterator[None]:
    log = logging.getLogger("garner_ray")
    handler = logging.StreamHandler(sys.stderr)
    handler.setFormatter(_EscapingFormatter("%(asctime)s  %(message)s", "%H:%M:%S"))
    log.handlers = [handler]
    log.propagate = False
    log.setLevel(logging.INFO)
    # Redirect stdout too, so that a library that prints cannot corrupt the JSON summary.
    try:
        with logging_redirect_tqdm([log]), redirect_stdout(sys.stderr):
            yield
    finally:
        log.handlers = []
        log.propagate = True


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command. Return 0 on success, 2 for a problem that the message explains, and 130 when interrupted."""
    # `ray job stop` sends SIGTERM, and a shell starts background jobs with SIGINT ignored.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.default_int_handler)
    try:
        arguments = parse(sys.argv[1:] if argv is None else argv)
        with _logging_to_stderr():
            refuse_unread_settings(arguments)
            summary = run_command(arguments)
    except KeyboardInterrupt:
        print("Interrupted. Finished work is kept: run the same command to go on.", file=sys.stderr)
        return 130
    except Exception as raised:
        error = find_garner_error(raised)
        if error is None:
            raise
        if isinstance(error, DamagedFileError) and error.uri:
            with suppress(GarnerError):
                discard_if_damaged(error.uri)
        print(escape_controls(f"error: {error}"), file=sys.stderr)
        return 2
    print(json.dumps(summary.data) if arguments.json else escape_controls(summary.text))
    return 0
