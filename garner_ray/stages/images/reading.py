"""Reads a source of photos into stored parts: a table, a folder with EXIF positions, or tars."""

from dataclasses import dataclass, field, replace
from itertools import islice
from typing import Any, Literal

import pyarrow as pa
import pyarrow.compute as pc

from garner_ray.errors import GarnerError
from garner_ray.execution.executor import Executor
from garner_ray.execution.shuffle import Inbox, receive
from garner_ray.execution.tasks import task
from garner_ray.stages.images import parts
from garner_ray.stages.images.batches import TRANSIENT_REASONS
from garner_ray.stages.images.catalog import ROW_SCHEMA, photo_rows, read_photo_table
from garner_ray.stages.images.geotags import geotagged
from garner_ray.stages.images.precomputed import Span, VectorColumn, describe_parquet, with_vector_versions
from garner_ray.stages.images.sources import LISTING_SCHEMA, is_tar, list_photos, version_of
from garner_ray.stages.images.tars import index_tar
from garner_ray.store import files
from garner_ray.store.city import StageStore
from garner_ray.store.manifest import Receipt, Shards, StoredFile, combine


@task("read_geotags")
def read_geotags(stage: StageStore, unread: StoredFile, *, folder: str, run: str) -> Receipt:
    """Store the positions in some files' tags. `run` makes the next run retry a file that could not be opened."""
    return Receipt(tables=stage.write_tables(exif=geotagged(stage.city.read_table(unread).to_pylist(), folder)))


@task("send_by_path", scratch=True)
def _send_by_path(stage: StageStore, files: list[StoredFile], *, columns: list[str], count: int) -> Receipt:
    table = stage.city.read_tables(files, columns)
    return parts.send_by_id(stage, table, table["path"], count)


@task("split_unread", scratch=True)
def _split_unread(stage: StageStore, part: tuple[Inbox, Inbox], *, folder: str, rows: int) -> Receipt:
    listed = parts.as_frame(receive(stage.city, part[0], pa.schema(LISTING_SCHEMA)))
    known = parts.as_frame(receive(stage.city, part[1], pa.schema(ROW_SCHEMA)))
    known = listed.merge(known[~known["reason"].isin(TRANSIENT_REASONS)]).drop_duplicates("path")
    known["image_id"] = known["path"].str.removeprefix(f"{folder}/")
    unread = parts.as_table(listed[~listed["path"].isin(known["path"])], LISTING_SCHEMA)
    tables = stage.scratch.write_tables(exif=parts.as_table(known, ROW_SCHEMA))
    tables["unread"] = [stage.scratch.write_table("unread", some) for some in parts.rebatched([unread], rows)]
    return Receipt(tables=tables)


def _locate_photos(executor: Executor, folder: str, listing: Shards, run: str, *, are_all_new: bool) -> Shards:
    """Return a row for each listed file, from its tags. Files that an earlier run has read are not opened again."""
    read = [] if are_all_new else [receipt.file("exif") for receipt in executor.stage.receipts(read_geotags.key)]
    count = parts.part_count(listing, read)
    inboxes = (
        executor.shuffle("sorting files", _send_by_path, parts.batched(table), count=count, columns=list(schema))[0]
        for table, schema in ((listing, LISTING_SCHEMA), (read, ROW_SCHEMA))
    )
    by_path = zip(*inboxes, strict=True)
    split = combine(executor.map("finding new files", _split_unread, by_path, folder=folder, rows=parts.PACK_PHOTOS))
    new = executor.map("reading EXIF", read_geotags, split.tables["unread"], folder=folder, run=run)
    return combine([split, *new]).tables["exif"]


@dataclass(frozen=True)
class Source:
    """Where a city's photos come from, and in what form."""

    uri: str
    kind: Literal["paths", "ids", "vectors", "exif", "tars"]
    """How a row finds its photo. The first three kinds are tables."""
    folder: str | None = None
    """The folder that was listed to find the files, if one was."""
    tars: list[str] = field(default_factory=list)
    earlier_folders: list[str] = field(default_factory=list)
    """Where `folder` was before it was moved or copied."""


@dataclass(frozen=True)
class Catalog:
    """A source as it was read: its rows of photos and its listing of files, both stored in parts."""

    source: Source
    rows: list[StoredFile]
    listing: list[StoredFile] = field(default_factory=list)
    spans: list[Span] = field(default_factory=list)
    vectors: VectorColumn | None = None
    tars: list[tuple[str, str]] = field(default_factory=list)
    """The path and the version of each tar."""


@task("list_folder", scratch=True)
def _list_folder(stage: StageStore, folder: str, *, part_rows: int, run: str) -> Receipt:
    """Store the path and version of every photo and tar in a folder. `run` makes every run list it again."""
    found = list_photos(folder)
    listing = []
    tars = []
    while some := list(islice(found, part_rows)):
        listing.append(stage.write_table("watched", pa.table(list(zip(*some, strict=True)), pa.schema(LISTING_SCHEMA))))
        tars += [file for file in some if is_tar(file[0])]
    return Receipt(tables={"listing": listing}, facts={"tars": tars})


@task("rows_of_tars", scratch=True)
def _rows_of_tars(stage: StageStore, members: list[StoredFile], *, source: str) -> Receipt:
    return Receipt(tables=stage.scratch.write_tables(rows=photo_rows(stage.city.read_tables(members), source)))


def _read_tars(executor: Executor, source: str, tars: list[tuple[str, str]]) -> Shards:
    members = combine(executor.map("indexing tars", index_tar, tars)).tables.get("members", [])
    read = combine(executor.map("reading tars", _rows_of_tars, parts.batched(members), source=source))
    return read.tables.get("rows", [])


@task("cut_table")
def _split_table(
    stage: StageStore,
    span: Span,
    *,
    uri: str,
    source_id: str,
    encoding: str | None,
    vectors: VectorColumn | None,
    part_rows: int,
) -> Receipt:
    """Store a span of a table in parts. `source_id` keeps a changed table from reusing the old one's receipt."""
    chunks = read_photo_table(uri, span.row_groups, encoding)
    stored = []
    paths = 0
    if vectors:
        chunks = with_vector_versions(chunks, vectors, span)
    for rows in parts.rebatched(chunks, part_rows):
        stored.append(stage.write_table("rows", rows))
        paths += pc.count(rows["path"]).as_py()
    return Receipt(tables={"rows": stored}, counts={"paths": paths})


def scan_source(executor: Executor, uri: str, source_id: str, encoding: str | None, run: str) -> Catalog:
    """Store a table's rows and a folder's listing as they are, without opening any photo or tar."""

    def listed(folder: str) -> Receipt:
        return executor.one("listing photos", _list_folder, folder, part_rows=parts.PART_ROWS, run=run)

    if files.is_folder(uri):
        folder = listed(uri)
        tars = folder.facts["tars"]
        source = Source(uri, "tars" if tars else "exif", folder=uri)
        return Catalog(source, rows=[], listing=folder.tables["listing"], tars=tars)
    tar = files.info(uri) if is_tar(uri) else None
    if tar:
        return Catalog(Source(uri, "tars"), rows=[], tars=[(uri, version_of(tar))])
    spans, vectors = describe_parquet(uri)
    table: dict[str, Any] = {"uri": uri, "source_id": source_id, "encoding": encoding, "vectors": vectors}
    cut = combine(executor.map("reading the table", _split_table, spans, part_rows=parts.PART_ROWS, **table))
    if vectors or cut.counts["paths"]:
        source = Source(uri, "vectors" if vectors else "paths")
        return Catalog(source, rows=cut.tables["rows"], spans=spans, vectors=vectors)
    listing = listed(files.parent(uri)).tables["listing"]
    return Catalog(Source(uri, "ids", folder=files.parent(uri)), rows=cut.tables["rows"], listing=listing)


def with_rows(executor: Executor, catalog: Catalog, run: str, *, are_all_new: bool) -> Catalog:
    """Return the catalog with rows from the photos' tags or the tars' JSON files, unless its source is a table."""
    source = catalog.source
    rows = catalog.rows
    if source.kind == "exif":
        rows = _locate_photos(executor, source.uri, catalog.listing, run, are_all_new=are_all_new)
    elif source.kind == "tars":
        rows = _read_tars(executor, source.uri, catalog.tars)
        if not (are_all_new or parts.row_count(rows)):
            raise GarnerError(f"The tars of {source.uri} hold no photos. Each sample needs <key>.jpg and <key>.json.")
    return replace(catalog, rows=rows, source=replace(source, tars=[uri for uri, _ in catalog.tars]))
