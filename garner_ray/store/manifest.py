"""The JSON records that say which stored files make up a result."""

import hashlib
import json
from collections import Counter
from collections.abc import Iterable
from datetime import UTC, datetime
from typing import Any

from pydantic import BaseModel, Field
from pydantic_core import to_jsonable_python

FORMAT_VERSION = 1


def checksum(data: bytes) -> str:
    """Return the first 32 hexadecimal digits of the data's SHA-256."""
    return hashlib.sha256(data).hexdigest()[:32]


def fingerprint(*values: object) -> str:
    """Return a checksum of the values as JSON. The order of a dictionary's keys does not affect it."""
    return checksum(json.dumps(to_jsonable_python(values), sort_keys=True).encode())


class StoredFile(BaseModel, frozen=True):
    """A file in a city's folder, with its size in bytes and its count of rows."""

    path: str
    """The path below the city's folder: `<stage>/<table>-<checksum>.<extension>`."""
    size: int
    rows: int


Shards = list[StoredFile]
"""A table's files, in order."""


class Receipt(BaseModel):
    """What one task made. It is written after the files, and lets a later run skip the task."""

    tables: dict[str, list[StoredFile]] = {}
    counts: dict[str, int | float] = {}
    facts: dict[str, Any] = {}

    def files(self) -> list[StoredFile]:
        """Return the files of all the tables."""
        return [file for shards in self.tables.values() for file in shards]

    def file(self, table: str) -> StoredFile:
        """Return the file of a table that has exactly one shard."""
        (only,) = self.tables[table]
        return only


def combine(receipts: Iterable[Receipt]) -> Receipt:
    """Merge receipts into one: concatenate their tables' shards in order, and add up their counts."""
    total = Receipt()
    counts: Counter[str] = Counter()
    for receipt in receipts:
        for name, shards in receipt.tables.items():
            total.tables.setdefault(name, []).extend(shards)
        counts.update(receipt.counts)
        total.facts |= receipt.facts
    total.counts = dict(counts)
    return total


class Manifest(Receipt):
    """A stage's complete result."""

    format_version: int = FORMAT_VERSION
    stage: str
    inputs: dict[str, Any]
    fingerprint: str
    finished_at: str
    seconds: float
    tasks: dict[str, Any]
    usage: dict[str, Any] = {}
    """The run's `cpu_s` and `gpu_s`, the `peak_bytes` of one process, and the `stored_bytes` that it added."""
    libraries: dict[str, str]
    version: int = 1
    """The version of the stage's code."""
    sources: dict[str, str | None] = {}
    """Where the sources among the `inputs` were last found."""
    earlier_tables: dict[str, list[StoredFile]] = Field(default={}, alias="uses")
    """Earlier stages' tables that this result is read with, so that it stays whole while they are redone."""
    made_from: "dict[str, Manifest]" = {}
    """The manifests of all the earlier stages, by name, as they were when this result was made."""
    city_folder: str | None = None
    """Where the city's folder was then. The paths in `made_from` are found from it if the project has moved."""

    def finished(self, *, seconds: float, tasks: dict[str, Any] | None = None) -> "Manifest":
        """Return a copy which says that the work has just ended, and how long it took."""
        now = datetime.now(UTC).isoformat(timespec="seconds")
        return self.model_copy(update={"finished_at": now, "seconds": round(seconds, 1), "tasks": tasks or {}})

    def needed_files(self) -> list[StoredFile]:
        """Return the result's own files, and all those of earlier stages that it is read with."""
        earlier = [file for shards in self.earlier_tables.values() for file in shards]
        return [*self.files(), *earlier, *(file for one in self.made_from.values() for file in one.files())]
