"""Reads a source of photos into stored parts: a table, a folder with EXIF positions, or tars."""

from dataclasses import dataclass, field, replace
from itertools import islice
from typing import Literal

import pyarrow as pa
import pyarrow.compute as pc

from garner_ray.errors import GarnerError
from garner_ray.runtime.cluster import map_parts
from garner_ray.stages.images import parts
from garner_ray.stages.images.batches import MAY_PASS
from garner_ray.stages.images.catalog import ROW_SCHEMA, photo_rows, read_photo_table
from garner_ray.stages.images.geotags import geotagged
from garner_ray.stages.images.precomputed import Span, VectorColumn, describe_parquet, with_vector_versions
from garner_ray.stages.images.sources import LISTING_SCHEMA, is_tar, list_photos, version_of
from garner_ray.stages.images.tars import index_tar
from garner_ray.store import exchange, files
from garner_ray.store.city import StageStore
from garner_ray.store.manifest import Receipt, StoredFile, combine
from garner_ray.store.receipts import Tasks


def read_geotags(stage: StageStore, unread: StoredFile, *, folder: str, run: str) -> Receipt:
    """`run` is an argument so that a file which could not be opened is tried again by the next."""
    return Receipt(tables=stage.write_tables(exif=geotagged(stage.city.read_table(unread).to_pylist(), folder)))


def _send_by_path(stage: StageStore, run: list[StoredFile], *, count: int) -> Receipt:
    table = stage.city.read_tables(run)
    return parts.send_by_id(stage, "by-path", table, table["path"], count)


def _split_unread(
    stage: StageStore, part: int, *, listing: list[StoredFile], read: list[StoredFile], folder: str, at_once: int
) -> Receipt:
    listed = parts.as_frame(exchange.receive(stage.city, listing, part))
    known = parts.as_frame(exchange.receive(stage.city, read, part, pa.schema(ROW_SCHEMA)))
    known = listed.merge(known[~known["reason"].isin(MAY_PASS)]).drop_duplicates("path")
    known["image_id"] = known["path"].str.removeprefix(f"{folder}/")
    unread = parts.as_table(listed[~listed["path"].isin(known["path"])], LISTING_SCHEMA)
    tables = {
        "exif": [stage.scratch.write_table("exif", parts.as_table(known, ROW_SCHEMA))],
        "unread": [stage.scratch.write_table("unread", some) for some in parts.resized([unread], at_once)],
    }
    return Receipt(tables=tables)


def locate_photos(tasks: Tasks, folder: str, listing: list[StoredFile], run: str) -> list[StoredFile]:
    """A row for each listed file."""
    if not listing:
        return []
    read = [receipt.file("exif") for receipt in tasks.stage.receipts(read_geotags.__name__)]
    count = parts.part_count(listing, read)
    listing, read = (
        parts.all_sent(map_parts(tasks, "sorting files", _send_by_path, parts.file_runs(table), count=count))
        for table in (listing, read)
    )
    shared = {"listing": listing, "read": read, "folder": folder, "at_once": parts.PACK_PHOTOS}
    split = combine(map_parts(tasks, "finding new files", _split_unread, range(count), lasting=False, **shared))
    new = map_parts(tasks, "reading EXIF", read_geotags, split.tables["unread"], lasting=True, folder=folder, run=run)
    return combine([split, *new]).tables["exif"]


@dataclass(frozen=True)
class Source:
    uri: str
    kind: Literal["paths", "ids", "vectors", "exif", "tars"]
    """What ties a row to its photo. The first three are tables."""
    folder: str | None = None
    """The folder that was listed to find the files, if one was."""
    tars: list[str] = field(default_factory=list)
    earlier_folders: list[str] = field(default_factory=list)
    """Where `folder` was before it was moved or copied."""


@dataclass(frozen=True)
class Catalog:
    source: Source
    rows: list[StoredFile]
    listing: list[StoredFile] = field(default_factory=list)
    spans: list[Span] = field(default_factory=list)
    vectors: VectorColumn | None = None


def _list_folder(stage: StageStore, folder: str, *, part_rows: int, run: str) -> Receipt:
    """`run` is an argument so that every run looks again."""
    # A local listing is also the result's `watched` table.
    into, found = stage.scratch if files.is_s3(folder) else stage, list_photos(folder)
    listing, tars = [], []
    while some := list(islice(found, part_rows)):
        listing.append(into.write_table("watched", pa.table(list(zip(*some, strict=True)), pa.schema(LISTING_SCHEMA))))
        tars += [file for file in some if is_tar(file[0])]
    return Receipt(tables={"listing": listing}, facts={"tars": tars})


def _listed(tasks: Tasks, folder: str, run: str) -> Receipt:
    return map_parts(tasks, "listing photos", _list_folder, [folder], part_rows=parts.PART_ROWS, run=run)[0]


def _rows_of_tars(stage: StageStore, members: list[StoredFile], *, source: str) -> Receipt:
    return Receipt(tables=stage.scratch.write_tables(rows=photo_rows(stage.city.read_tables(members), source)))


def _read_tars(tasks: Tasks, source: str, tars: list[tuple[str, str]]) -> Catalog:
    members = combine(map_parts(tasks, "indexing tars", index_tar, tars, lasting=True)).tables["members"]
    if not any(file.rows for file in members):
        raise GarnerError(f"The tars of {source} hold no photos. Each sample needs <key>.jpg and <key>.json.")
    rows = combine(map_parts(tasks, "reading tars", _rows_of_tars, parts.file_runs(members), source=source))
    return Catalog(Source(source, "tars", tars=[uri for uri, _ in tars]), rows.tables["rows"])


def _read_folder(tasks: Tasks, folder: str, run: str) -> Catalog:
    listed = _listed(tasks, folder, run)
    listing = listed.tables["listing"]
    if tars := listed.facts["tars"]:
        catalog = _read_tars(tasks, folder, tars)
        return replace(catalog, source=replace(catalog.source, folder=folder), listing=listing)
    return Catalog(Source(folder, "exif", folder), locate_photos(tasks, folder, listing, run), listing)


def _cut_table(
    stage: StageStore,
    span: Span,
    *,
    uri: str,
    source_id: str,
    encoding: str | None,
    vectors: VectorColumn | None,
    part_rows: int,
) -> Receipt:
    """`source_id` is an argument so that a changed table does not find the old table's receipt."""
    chunks = read_photo_table(uri, span.row_groups, encoding)
    stored, paths = [], 0
    for rows in parts.resized(with_vector_versions(chunks, vectors, span) if vectors else chunks, part_rows):
        stored.append(stage.scratch.write_table("rows", rows))
        paths += pc.count(rows["path"]).as_py()
    return Receipt(tables={"rows": stored}, counts={"paths": paths})


def _read_table(tasks: Tasks, uri: str, source_id: str, encoding: str | None, run: str) -> Catalog:
    spans, vectors = describe_parquet(uri)
    shared = {
        "uri": uri,
        "source_id": source_id,
        "encoding": encoding,
        "vectors": vectors,
        "part_rows": parts.PART_ROWS,
    }
    cut = combine(map_parts(tasks, "reading the table", _cut_table, spans, lasting=False, **shared))
    if vectors or cut.counts["paths"]:
        return Catalog(Source(uri, "vectors" if vectors else "paths"), cut.tables["rows"], [], spans, vectors)
    folder = files.parent(uri)
    return Catalog(Source(uri, "ids", folder), cut.tables["rows"], _listed(tasks, folder, run).tables["listing"])


def read_source(tasks: Tasks, uri: str, source_id: str, encoding: str | None, run: str) -> Catalog:
    if files.is_folder(uri):
        return _read_folder(tasks, uri, run)
    if is_tar(uri) and (found := files.info(uri)):
        return _read_tars(tasks, uri, [(uri, version_of(found))])
    return _read_table(tasks, uri, source_id, encoding, run)
