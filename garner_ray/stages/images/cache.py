"""The cache of every photo that was ever read, with its vector or why it has none, so that none is encoded twice.

An encoded batch is stored at once, as one loose file. Loose files are then joined into a pack, which has a table of
`photos`, a table of `vectors` and a receipt. The receipts of one encoder form a group, so vectors never mix.
"""

import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial

import numpy as np
import pyarrow as pa

from garner_ray.errors import DamagedFileError
from garner_ray.execution.executor import Executor
from garner_ray.execution.shuffle import Inbox, batched_by_rows
from garner_ray.execution.tasks import task
from garner_ray.stages.images import parts
from garner_ray.stages.images.batches import PHOTO_SCHEMA, read_photo
from garner_ray.stages.images.review import review_photos
from garner_ray.stages.images.sources import REVISION
from garner_ray.store import files
from garner_ray.store.city import LOOSE, StageStore
from garner_ray.store.manifest import Receipt, StoredFile, checksum, fingerprint
from garner_ray.store.ownership import is_own
from garner_ray.vision.pictures import BadPictureError

CACHE_SCHEMA = PHOTO_SCHEMA | {
    "record": pa.int32(),  # The index of the row's receipt in `PhotoCache.records`.
    "pack": pa.int32(),  # The same index if that receipt is a pack's, or else null.
    "is_fresh": pa.bool_(),  # Whether this run wrote the row.
    "is_old": pa.bool_(),  # Whether the row is in a pack of an earlier revision.
    "is_misread": pa.bool_(),  # Whether a review found the vector wrong. Null in other records.
}
_REVISION_KEY = b"garner.revision"


def store_pack(stage: StageStore, group: str, batches: Sequence[pa.Table], run: str, revision: int = REVISION) -> None:
    """Store encoded batches as one pack, with its receipt. Each row has an `embedding` or a `reason`."""
    photos = pa.concat_tables(batch.select([name for name in PHOTO_SCHEMA if name != "row"]) for batch in batches)
    usable = photos["reason"].is_null().to_numpy()
    tables = {"photos": photos.append_column("row", pa.array(np.cumsum(usable) - 1, pa.int32(), mask=~usable))}
    if usable.any():
        encoded = (batch.filter(batch["reason"].is_null()) for batch in batches)
        tables["vectors"] = pa.concat_tables(rows.select(["image_id", "embedding"]) for rows in encoded if len(rows))
    facts = {"run": run, "stored_at": time.time(), "revision": revision}
    receipt = Receipt(tables=stage.write_tables(**tables), counts={"photos": len(photos)}, facts=facts)
    stage.write_receipt(f"{group}/{fingerprint(receipt.tables)}", receipt)


def store_loose(stage: StageStore, pack: str, number: int, batch: pa.Table) -> None:
    """Store one encoded batch until it is joined into `pack`, which has the form `<group>/<name>`."""
    stage.write_table(f"{LOOSE}/{pack}/{number:05}", batch.replace_schema_metadata({_REVISION_KEY: str(REVISION)}))


def _pack_loose(stage: StageStore, pack: str, *, run: str) -> None:
    folder = f"{stage.name}/{LOOSE}/{pack}"
    found = files.walk(stage.city.uri(folder))
    found = {name: info for name, info in found.items() if is_own(f"{folder}/{name}") and not name.startswith(".")}

    def read(name: str) -> pa.Table | None:
        with suppress(DamagedFileError):  # Its photos are then encoded again.
            return stage.city.read_table(StoredFile(path=f"{folder}/{name}", size=found[name].size, rows=0))
        return None

    loaded = zip(found, files.in_threads(read, found), strict=True)
    # Keyed by number, since a batch that was retried may have been stored twice.
    batches = {name.partition("-")[0]: batch for name, batch in loaded if batch}
    if batches:
        revision = min(int((batch.schema.metadata or {}).get(_REVISION_KEY, 1)) for batch in batches.values())
        plain = [batch.replace_schema_metadata() for batch in batches.values()]
        store_pack(stage, pack.partition("/")[0], plain, run, revision)
    stage.remove_own_files(f"{LOOSE}/{pack}")


def pack_batches(executor: Executor, run: str) -> None:
    """Join all the loose batches in the store into packs."""
    folder = f"{executor.stage.name}/{LOOSE}"
    names = [name for name, _ in files.scan(executor.stage.city.uri(folder)) if is_own(f"{folder}/{name}")]
    packs = sorted(set(map(files.parent, names)))
    executor.call("packing vectors", partial(_pack_loose, executor.stage, run=run), packs, seconds=0.2)


def read_checksum(path: str) -> tuple[str | None, str | None]:
    """Return the checksum of a photo's file, or else the reason that it cannot be read."""
    try:
        return checksum(read_photo(path)), None
    except BadPictureError as error:
        return None, str(error)


@task("check_photos")
def check_photos(stage: StageStore, unchecked: StoredFile, *, run: str) -> Receipt:
    """Store the checksums of files that were moved or touched. That costs far less than encoding them again."""
    photos = stage.city.read_table(unchecked).to_pydict()
    checksums, reasons = zip(*files.in_threads(read_checksum, photos["path"]), strict=True)
    photos |= {"checksum": checksums, "reason": reasons, "row": [None] * len(reasons)}
    tables = stage.write_tables(checked=pa.table(photos, pa.schema(PHOTO_SCHEMA)))
    return Receipt(tables=tables, facts={"run": run, "stored_at": time.time()})


def is_old(record: Receipt) -> bool:
    """Whether the record is a pack that an earlier revision of the encoding wrote."""
    return "photos" in record.tables and record.facts.get("revision", 1) < REVISION


@dataclass
class PhotoCache:
    """The receipts of one encoder's packs, and of all checks and reviews."""

    stage: StageStore
    group: str
    ignored_keys: set[str] = field(default_factory=set)
    uses_old_packs: bool = True
    _read: dict[tuple[str, files.FileInfo], Receipt] = field(default_factory=dict)

    def records(self) -> list[Receipt]:
        """Return the receipts that are in the store now, oldest first. Each is read from the store only once."""
        groups = (self.group, check_photos.key, review_photos.key)
        stored = (entry for group in groups for entry in self.stage.receipt_keys(group).items())
        listed = [(key, info) for key, info in stored if key not in self.ignored_keys]

        def read(entry: tuple[str, files.FileInfo]) -> Receipt | None:
            key, _ = entry
            return self._read.get(entry) or self.stage.receipt(key)

        found = files.in_threads(read, listed)
        self._read = {entry: receipt for entry, receipt in zip(listed, found, strict=True) if receipt}
        records = (record for record in self._read.values() if self.uses_old_packs or not is_old(record))
        return sorted(records, key=lambda record: record.facts.get("stored_at", 0))

    def keys(self) -> list[str]:
        """Return the keys of the receipts that the last call of `records` found."""
        return [key for key, _ in self._read]


def photos_of(record: Receipt) -> StoredFile:
    """Return the file that lists the photos of a pack, a check or a review."""
    return record.file("photos" if "photos" in record.tables else "checked")


@task("send_records", scratch=True)
def _send_records(stage: StageStore, records: list[tuple[int, Receipt]], *, count: int, run: str) -> Receipt:
    def read(numbered: tuple[int, Receipt]) -> pa.Table:
        number, record = numbered
        photos = stage.city.read_table(photos_of(record))
        pack = number if "photos" in record.tables else None
        added = {"record": number, "pack": pack, "is_fresh": record.facts.get("run") == run, "is_old": is_old(record)}
        for name in CACHE_SCHEMA.keys() - photos.column_names:
            value = pa.scalar(added.get(name), CACHE_SCHEMA[name])
            photos = photos.append_column(name, pa.repeat(value, len(photos)))
        return photos.select(list(CACHE_SCHEMA))

    photos = pa.concat_tables(files.in_threads(read, records))
    return parts.send_by_id(stage, photos, photos["image_id"], count)


def send_cache(executor: Executor, records: list[Receipt], count: int, run: str) -> list[Inbox]:
    """Shuffle the cache's rows into `count` parts by photo id, and return the parts' inboxes."""
    batches = batched_by_rows(enumerate(records), lambda numbered: photos_of(numbered[1]).rows, parts.PART_ROWS)
    return executor.shuffle("sorting known photos", _send_records, batches, count=count, run=run)[0]


def encoder_group(encoder_id: str | None) -> str:
    """Return the name under which an encoder's vectors are cached."""
    return f"encoded-{fingerprint(encoder_id)}"
