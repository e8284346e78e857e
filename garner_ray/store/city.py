"""One city's folder in a store.

Files are named by their content and never change. A manifest, written last, turns them into a result.
"""

import json
import os
import re
import shlex
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import PurePosixPath
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import safetensors.numpy
from pydantic import ValidationError

from garner_ray.arrays import Array
from garner_ray.errors import DamagedFileError, GarnerError, did_you_mean
from garner_ray.store import files
from garner_ray.store.manifest import FORMAT_VERSION, Manifest, Receipt, StoredFile, checksum
from garner_ray.store.migration import migrate
from garner_ray.store.ownership import is_own, remove_own_files

_CITY_NAME = re.compile(r"\w[\w.-]{0,63}")
SCRATCH = "scratch"
LOOSE = "loose"
"""The folder of encoded batches that are yet to be packed. Each is a finished task, and its own receipt."""


def default_store() -> str:
    """Return the store to use if none is named: `GARNER_STORE`, or else `garner-store` in the current folder."""
    return files.absolute(os.environ.get("GARNER_STORE") or "garner-store")


def list_cities(store: str) -> list[str]:
    """Return the names of a store's cities, without folders that no run made, such as a file manager's `town copy`."""
    names = filter(_CITY_NAME.fullmatch, files.subfolders(store))
    return [name for name in names if files.info(f"{store}/{name}/city.json")]


def existing_city(store: str, name: str) -> "CityStore":
    """Return a city of a store, or raise an error that suggests another name if the store has no such city."""
    city = CityStore(store, name)
    if not files.info(city.uri("city.json")):
        names = list_cities(store)
        hint = did_you_mean(name, names) if names else "It is empty: check --store."
        raise GarnerError(f"The store {store} has no city {name!r}. {hint}")
    return city


def discard_if_damaged(uri: str) -> bool:
    """Remove a file if its checksum is wrong, so that it is made again. Return whether it was damaged or missing."""
    try:  # Check again here, since a worker that cannot see the store finds every file missing.
        if checksum(files.read(uri)) in uri:
            return False
    except FileNotFoundError:
        return True
    files.remove(uri)
    return True


@dataclass(frozen=True)
class CityStore:
    """The folder of the city `name` in `store`. It reads the city's records and files, and verifies their checksums."""

    store: str
    name: str

    def __post_init__(self) -> None:
        if not _CITY_NAME.fullmatch(self.name):
            raise GarnerError(
                f"--city {self.name!r} cannot name a folder. Use up to 64 letters, digits, '_', '-' and '.', "
                "such as 'new-york'."
            )

    def uri(self, path: str = "") -> str:
        """Return the location of a path below the city's folder. Raise an error if the path leads out of it."""
        if ".." in PurePosixPath(path).parts:
            raise GarnerError(f"A record in {self.uri()} names {path!r}, which is outside it. Remove that record.")
        return f"{self.store}/{self.name}/{path}".rstrip("/")

    def options(self) -> str:
        """Return the command-line options that name this city, ready to paste into a shell."""
        is_default = self.store == default_store()
        return shlex.join(["--city", self.name, *([] if is_default else ["--store", self.store])])

    def stage(self, stage: str) -> "StageStore":
        """Return the folder that the stage of this name writes to."""
        return StageStore(self, stage)

    def read_json(self, path: str) -> dict[str, Any] | None:
        """Return a JSON record, or None if it is absent. Raise `DamagedFileError` if it is not a JSON object."""
        try:
            record = json.loads(files.read(self.uri(path)))
        except (FileNotFoundError, NotADirectoryError):
            return None
        except ValueError:
            record = None
        except OSError as error:
            raise GarnerError(f"Cannot read {self.uri(path)}: {error.strerror}. Check its permissions.") from None
        if not isinstance(record, dict):
            raise DamagedFileError(f"{self.uri(path)} is damaged. Remove it and run the command again.")
        if record.get("format_version", FORMAT_VERSION) > FORMAT_VERSION:
            raise GarnerError(
                f"{self.uri(path)} has format version {record['format_version']}, and this garner-ray reads "
                f"up to {FORMAT_VERSION}. Upgrade garner-ray."
            )
        return record

    def write_json(self, path: str, record: dict[str, Any]) -> None:
        """Write a JSON record, with the store's format version."""
        files.write(self.uri(path), json.dumps({"format_version": FORMAT_VERSION} | record, indent=1).encode())

    def damage(self, file: StoredFile, problem: str) -> DamagedFileError:
        """Return the error to raise for a file that is missing or damaged, with the command that restores it."""
        uri = self.uri(file.path)
        return DamagedFileError(f"{uri} is {problem}. `garner run {self.options()}` makes it again.", uri)

    def read_bytes(self, file: StoredFile) -> bytes:
        """Return a file's content. Raise `DamagedFileError` if it is missing or its checksum is wrong."""
        try:
            data = files.read(self.uri(file.path))
        except FileNotFoundError:
            raise self.damage(file, "missing") from None
        if checksum(data) not in file.path:
            raise self.damage(file, "damaged")
        return data

    def read_table(self, file: StoredFile, columns: Sequence[str] | None = None) -> pa.Table:
        """Read a Parquet file: the given columns, or all."""
        return pq.ParquetFile(pa.BufferReader(self.read_bytes(file))).read(columns, use_threads=False)

    def each_table(self, shards: Sequence[StoredFile]) -> Iterator[pa.Table]:
        """Yield a table's shards one at a time, without their schema's metadata."""
        return (self.read_table(file).replace_schema_metadata() for file in shards)

    def read_arrays(self, file: StoredFile) -> dict[str, Array]:
        """Return the arrays by name, sorted. safetensors gives a random order, which would reach the keys of tasks."""
        return dict(sorted(safetensors.numpy.load(self.read_bytes(file)).items()))

    def read_tables(self, shards: Sequence[StoredFile], columns: Sequence[str] | None = None) -> pa.Table:
        """Read a table's shards into one table: the given columns, or all."""
        return pa.concat_tables([self.read_table(file, columns) for file in shards])


@dataclass(frozen=True)
class StageStore:
    """The folder of a city that one stage writes to."""

    city: CityStore
    name: str

    @property
    def scratch(self) -> "StageStore":
        """The folder for working data that lets an interrupted run resume. It is removed when the stage ends."""
        return StageStore(self.city, f"{self.name}/{SCRATCH}")

    def write_bytes(self, table: str, data: bytes, *, extension: str, rows: int = 0) -> StoredFile:
        """Store `data` as a file of `table`, under a name that holds its checksum."""
        path = f"{self.name}/{table}-{checksum(data)}.{extension}"
        files.write(self.city.uri(path), data)
        return StoredFile(path=path, size=len(data), rows=rows)

    def write_table(self, name: str, table: pa.Table) -> StoredFile:
        """Store a table as one Parquet file."""
        # Learned vectors hardly compress, and trying makes every later read several times slower.
        buffer = pa.BufferOutputStream()
        codec = "none" if "embedding" in table.column_names else "zstd"
        pq.write_table(table.combine_chunks(), buffer, compression=codec, use_dictionary=False, write_statistics=False)
        return self.write_bytes(name, buffer.getvalue().to_pybytes(), extension="parquet", rows=len(table))

    def write_arrays(self, name: str, /, **arrays: Array) -> StoredFile:
        """Store arrays as safetensors, which load several times faster than Parquet's lists."""
        data = safetensors.numpy.save({key: np.ascontiguousarray(values) for key, values in arrays.items()})
        return self.write_bytes(name, data, extension="safetensors", rows=len(next(iter(arrays.values()))))

    def write_tables(self, **tables: pa.Table) -> dict[str, list[StoredFile]]:
        """Store each table as one shard, and return them in the form of `Receipt.tables`."""
        return {name: [self.write_table(name, table)] for name, table in tables.items()}

    def manifest(self) -> Manifest | None:
        """Return the stage's manifest, or None if the stage never finished or the manifest is damaged."""
        try:
            record = self.city.read_json(f"{self.name}/manifest.json")
            return Manifest.model_validate(migrate(record)) if record else None
        except (DamagedFileError, ValidationError, KeyError):
            return None

    def refuse_foreign_manifest(self) -> None:
        """Raise an error if `manifest.json` is a user's file, as in a folder of photos that has this stage's name."""
        uri = self.city.uri(f"{self.name}/manifest.json")
        with suppress(FileNotFoundError, NotADirectoryError, ValueError):  # A torn manifest is written again.
            record = json.loads(files.read(uri))
            if not (isinstance(record, dict) and "format_version" in record):
                raise GarnerError(f"{uri} is not garner-ray's, which needs that name. Move it, or use another --store.")

    def publish(self, manifest: Manifest) -> None:
        """Write the stage's manifest, which makes its files the current result."""
        self.refuse_foreign_manifest()
        self.city.write_json(f"{self.name}/manifest.json", manifest.model_dump(by_alias=True))

    def damaged_files(self, result: Receipt) -> list[StoredFile]:
        """Return the result's files that are missing or have the wrong size. Checksums are verified only on reading."""
        present = files.walk(self.city.uri(self.name))
        sizes = {f"{self.name}/{name}": found.size for name, found in present.items()}
        return [file for file in result.files() if sizes.get(file.path) != file.size]

    def size_bytes(self) -> int:
        """Return the size of all the files in the folder."""
        return sum(found.size for _, found in files.scan(self.city.uri(self.name)))

    def receipt(self, key: str) -> Receipt | None:
        """Return a task's receipt, or None unless the task finished and its files are still there."""
        try:
            record = self.city.read_json(f"{self.name}/receipts/{key}.json")
            receipt = Receipt.model_validate(record) if record else None
        except (DamagedFileError, ValidationError):
            return None
        for file in receipt.files() if receipt else []:
            found = files.info(self.city.uri(file.path))
            if found is None or found.size != file.size:
                return None
        return receipt

    def receipt_keys(self, group: str) -> dict[str, files.FileInfo]:
        """Return the keys of a group's receipts, in order, each with the size and version of its file."""
        found = files.walk(self.city.uri(f"{self.name}/receipts/{group}"))
        whole = (name for name in found if name.endswith(".json") and ".partial-" not in name)
        return {f"{group}/{name.removesuffix('.json')}".lstrip("/"): found[name] for name in whole}

    def receipts(self, group: str) -> list[Receipt]:
        """Return the receipts of a group's finished tasks whose files are still there."""
        return [receipt for receipt in files.in_threads(self.receipt, self.receipt_keys(group)) if receipt]

    def finished_tasks(self) -> int:
        """Return how many tasks have left a receipt or a loose batch in this stage's folder."""
        own = (name for name, _ in files.scan(self.city.uri(self.name)) if is_own(f"{self.name}/{name}"))
        names = (f"/{name}" for name in own if ".partial-" not in name)
        return sum("/receipts/" in name or name.startswith(f"/{LOOSE}/") for name in names)

    def write_receipt(self, key: str, receipt: Receipt) -> None:
        """Record that the task with this key has finished, and what it made."""
        self.city.write_json(f"{self.name}/receipts/{key}.json", receipt.model_dump())

    def remove_own_files(self, folder: str) -> None:
        """Remove all that garner-ray wrote in a subfolder of this stage, and leave any files of the user's."""
        remove_own_files(self.city.uri(), f"{self.name}/{folder}".rstrip("/"))

    def remove_receipt(self, key: str) -> None:
        """Remove a task's receipt, so that the task runs again."""
        files.remove(self.city.uri(f"{self.name}/receipts/{key}.json"))
