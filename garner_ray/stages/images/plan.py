"""Joins the source's photos with the cache, a part at a time, to find the work that is left."""

from collections import Counter, defaultdict
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from garner_ray.errors import GarnerError
from garner_ray.execution.executor import Executor
from garner_ray.execution.shuffle import Inbox, receive
from garner_ray.execution.tasks import task
from garner_ray.stages.images import catalog as rules
from garner_ray.stages.images import parts
from garner_ray.stages.images.batches import BATCH_SCHEMA, TRANSIENT_REASONS
from garner_ray.stages.images.cache import CACHE_SCHEMA, PhotoCache, photos_of, send_cache
from garner_ray.stages.images.catalog import ROW_SCHEMA, reject
from garner_ray.stages.images.moves import moved_paths
from garner_ray.stages.images.names import stems
from garner_ray.stages.images.reading import Catalog, Source
from garner_ray.stages.images.sources import LISTING_SCHEMA, MISSING, RAW
from garner_ray.stages.images.tars import member_span, tell_tars_apart
from garner_ray.store import files
from garner_ray.store.city import StageStore
from garner_ray.store.manifest import Receipt, Shards, StoredFile, combine

_SAME_PHOTO = ["image_id", "is_panorama"]
_SAME_FILE = [*_SAME_PHOTO, "path", "version"]
_SAME_CONTENT = [*_SAME_PHOTO, "checksum"]
_OUTCOME = ["pack", "row", "reason", "is_fresh", "is_old"]
# About 100 m.
_SAME_PLACE_DEGREES = 0.001

REJECT_SCHEMA = {"image_id": pa.string(), "reason": pa.string()}
_LINE = {"line": pa.int64()}
_VECTOR = {"checksum": pa.string(), "pack": pa.int32(), "row": pa.int32()}
_PLACED = {"image_id": pa.string(), "lon": pa.float64(), "lat": pa.float64(), **_VECTOR}
_PLACED |= {"is_kept": pa.bool_(), "is_fresh": pa.bool_(), "may_be_copy": pa.bool_()}
_DEPARTED = BATCH_SCHEMA | _VECTOR
_SAMPLED_POSITIONS = 10_000


def _outcomes(cache: pd.DataFrame) -> pd.DataFrame:
    """Return each file that was ever read, with its vector's location or the reason that it has none, latest first."""
    packed = cache[cache["pack"].notna()]
    checked = cache[cache["pack"].isna()]
    by_content = packed[packed["checksum"].notna()].drop_duplicates(_SAME_CONTENT, keep="last")
    moved = checked.drop(columns=_OUTCOME).merge(by_content[_SAME_CONTENT + _OUTCOME], on=_SAME_CONTENT)
    known = pd.concat([packed, moved, checked[checked["reason"].notna()]], ignore_index=True)
    return known.sort_values("record", ascending=False, kind="stable")


def _file_names(paths: pd.Series) -> pd.Series:
    return paths.str.replace(r"(?s)^.*/", "", regex=True)


def _with_deleted_files(listing: pd.DataFrame, encoded: pd.DataFrame, folder: str) -> pd.DataFrame:
    """Add encoded files that were since deleted to a listing, so that a table of ids still finds them."""
    named_by_id = encoded[encoded["image_id"] == np.array(stems(encoded["path"]), dtype=object)]
    deleted = named_by_id[~named_by_id["image_id"].isin(stems(listing["path"]))].drop_duplicates("image_id")
    paths = deleted["path"]
    paths = paths.where(paths.str.startswith(f"{folder}/"), f"{folder}/" + _file_names(paths))
    return pd.concat([listing, paths.to_frame()], ignore_index=True)


def _deleted_from_folder(photos: pd.DataFrame, encoded: pd.DataFrame, source: Source) -> pd.DataFrame:
    """Return rows for the photos that were encoded from this folder, or a tar in it, and whose file is gone."""
    gone = encoded[encoded["path"].str.startswith(f"{source.folder}/") & ~encoded["image_id"].isin(photos["image_id"])]
    tars = set(source.tars)
    spans = map(member_span, gone["path"])
    in_deleted_tar = np.array([span is not None and span[0] not in tars for span in spans], dtype=bool)
    is_named_by_path = gone["path"] == f"{source.folder}/" + gone["image_id"]
    gone = gone[in_deleted_tar | is_named_by_path]
    return gone.drop_duplicates("image_id")[["image_id", "path", "lon", "lat", "is_panorama"]].assign(line=-1)


def _keep_vectors(photos: pd.DataFrame, encoded: pd.DataFrame) -> None:
    """Give a missing file the cached vector of its id, if that came from the same path, or the same name and place.

    The id alone would not do: two tables may both number their photos from 1.
    """
    missing = photos.loc[photos["reason"] == MISSING, ["image_id", "path", "lon", "lat"]].reset_index()
    pairs = missing.merge(encoded, on="image_id", suffixes=("", "_then")).sort_values("record", kind="stable")
    moved_by = np.hypot(pairs["lon"] - pairs["lon_then"], pairs["lat"] - pairs["lat_then"])
    same_name = pairs["path"].isna() | (_file_names(pairs["path"]) == _file_names(pairs["path_then"]))
    kept = pairs[(pairs["path"] == pairs["path_then"]) | (same_name & (moved_by < _SAME_PLACE_DEGREES))]
    kept = kept.drop_duplicates("index", keep="last").set_index("index")
    photos.loc[kept.index, [*_OUTCOME, "checksum"]] = kept[[*_OUTCOME, "checksum"]]
    photos["is_kept"] = photos.index.isin(kept.index)


def _is_among(photos: pd.DataFrame, others: pd.DataFrame, keys: list[str]) -> pd.Series:
    """Return whether each row of `photos` has the same values of `keys` as some row of `others`."""
    merged = photos[keys].merge(others[keys].drop_duplicates(), how="left", indicator=True)
    return (merged["_merge"] == "both").set_axis(photos.index)


def _apply_reviews(photos: pd.DataFrame, reviews: pd.DataFrame) -> None:
    """Flag the photos of old packs that still need a review, and drop the vectors that a review found wrong."""
    has_file = photos["reason"].isna() & ~photos["is_kept"]
    is_suspect = has_file & photos["is_old"].astype("boolean").fillna(False) & photos["is_panorama"].isna()
    photos["is_unreviewed"] = is_suspect & ~_is_among(photos, reviews, _SAME_FILE)
    photos.loc[is_suspect & _is_among(photos, reviews[reviews["is_misread"]], _SAME_FILE), "row"] = pd.NA


def match_photos(
    photos: pd.DataFrame, listing: pd.DataFrame, cache: pd.DataFrame, source: Source, *, keep_deleted: bool
) -> pd.DataFrame:
    """Give each photo the `pack` and `row` of its vector, a `reason` for rejection, or neither if it must be read.

    `is_unchecked` marks one whose checksum may show that it only moved. `is_kept` marks a deleted file with a vector.
    """
    cache = cache[cache["is_fresh"] | ~cache["reason"].isin(TRANSIENT_REASONS)]
    cache = cache.assign(path=moved_paths(cache["path"], source))
    known = _outcomes(cache)
    reviews = cache[cache["is_misread"].notna()]
    encoded = known[known["row"].notna() & keep_deleted]
    if source.kind == "ids" and source.folder:
        photos = rules.find_by_id(photos, _with_deleted_files(listing, encoded, source.folder), source.folder)
    elif source.folder:
        if source.tars:
            photos = photos.sort_values("line", kind="stable")
            photos["image_id"] = tell_tars_apart(photos, encoded, source.folder, source.tars)
        photos = pd.concat([photos, _deleted_from_folder(photos, encoded, source)])
    photos = photos.sort_values("line", kind="stable").drop_duplicates(["image_id", "path", "lon", "lat"])
    reject(photos, photos["version"].isna(), MISSING)

    outcomes = known[[*_SAME_FILE, *_OUTCOME, "checksum"]].drop_duplicates(_SAME_FILE)
    outcomes = outcomes.rename(columns={"reason": "outcome"})
    photos = photos.merge(outcomes, how="left", on=_SAME_FILE)
    photos["reason"] = photos["reason"].fillna(photos.pop("outcome"))
    _keep_vectors(photos, encoded)
    usable_ids = photos["image_id"].where(photos["reason"].isna())
    reject(photos, usable_ids.duplicated(), "repeated id")
    if source.kind == "vectors":
        photos["is_old"] = False
    _apply_reviews(photos, reviews)

    unread = photos[photos["reason"].isna() & photos["row"].isna()]
    was_read = _is_among(unread, known[known["checksum"].notna()], _SAME_PHOTO)
    unchecked = unread[was_read & ~_is_among(unread, cache, _SAME_FILE)]
    return photos.assign(is_unchecked=photos.index.isin(unchecked.index))


@dataclass(frozen=True)
class Plan:
    """The state of a source's photos after a round of work: which have vectors, and what is left to do."""

    tables: dict[str, list[StoredFile]]
    """The photos to encode (`pending`), to hash (`unchecked`) and to review (`unreviewed`); the `orphaned`; and `keys`.

    Once no work is left, it also has the photos with vectors (`placed`), the `rejects` and the `watched` files.
    """
    counts: Counter[str]
    reasons: Counter[str]
    examples: dict[str, str]
    """For each reason, a photo that was rejected for it."""
    packs: dict[int, StoredFile]
    """The vector files in use, by the number that `placed` gives them."""
    cache: list[Receipt]
    """The cache's receipts, which those numbers index."""

    @classmethod
    def empty(cls) -> "Plan":
        """Return the finished plan of no photos."""
        return cls(defaultdict(list), Counter(), Counter(), {}, {}, [])

    def refusal(self, source: Source) -> GarnerError | None:
        """Return the error to stop with if the source has no photos or most are rejected, or else None."""
        # Cameras write a RAW file beside each photo.
        total = self.counts["photos"] - self.reasons[RAW]
        rejected = self.reasons.total() - self.reasons[RAW]
        if not total:
            return GarnerError(
                f"{source.uri} holds no photos. Give a folder of JPEG, PNG or HEIC files, or a table of them."
            )
        if 2 * rejected <= total:
            return None
        if source.kind == "exif" and not self.counts["located"]:
            return GarnerError(
                f"None of the {total:,} photos in {source.uri} has an EXIF position. "
                "Give --images the table that holds their ids and positions."
            )
        reason, count = self.reasons.most_common(1)[0]
        return GarnerError(
            f"{rejected:,} of the {total:,} images in {source.uri} were rejected. The commonest reason is "
            f"'{reason}' ({count:,}), as for {self.examples[reason]}. Correct or remove those rows."
        )


@task("send_photo_rows", scratch=True)
def _send_rows(
    stage: StageStore, batch: tuple[int, Shards], *, source: Source, area: list[int], stride: int, count: int, run: str
) -> Receipt:
    """Check a batch of rows, and send them to their parts by id. `run` makes each run look at the files again."""
    first_line, shards = batch
    rows = parts.as_frame(stage.city.read_tables(shards))
    rows["line"] = rows.get("line", first_line + np.arange(len(rows)))
    if source.kind == "paths":
        rows = rules.find_by_path(rows, files.parent(source.uri))
    rules.find_hemispheres(rows, area)
    rules.check_rows(rows)
    table = parts.as_table(rows, ROW_SCHEMA | _LINE)
    sent = parts.send_by_id(stage, table, table["image_id"], count)
    return combine([sent, rules.count_near(rows[rows["line"] % stride == 0], area)])


def _stems_of(listing: pa.Table) -> pa.ChunkedArray:
    return pa.chunked_array([stems(listing["path"].to_pylist())], pa.string())


@task("send_listing", scratch=True)
def _send_listing(stage: StageStore, batch: list[StoredFile], *, count: int) -> Receipt:
    listing = stage.city.read_tables(batch, list(LISTING_SCHEMA))
    return parts.send_by_id(stage, listing, _stems_of(listing), count)


def _keys(rows: pa.Table, listing: pa.Table, cache: pa.Table) -> pa.Table:
    """Return a hash of every id and position, to tell later whether an added photo is related to any of these."""
    hashes = [parts.id_hashes(ids) for ids in (rows["image_id"], _stems_of(listing), cache["image_id"])]
    hashes += [parts.position_hashes(photos.filter(pc.field("lon").is_valid())) for photos in (rows, cache)]
    return pa.table({"key": np.unique(np.concatenate(hashes))})


def _watched(photos: pd.DataFrame) -> pd.DataFrame:
    """Return the files that a later run checks for changes."""
    return photos[photos["path"].notna()].sort_values("path")


def _orphaned(cache: pd.DataFrame, photos: pd.DataFrame) -> pd.DataFrame:
    """Return the cached photos whose id no longer names a file. They may have come back under another id."""
    present = photos.loc[photos["reason"].isna() & ~photos["is_kept"], "image_id"]
    return cache[cache["row"].notna() & cache["checksum"].notna() & ~cache["image_id"].isin(present)]


def _store_part(
    stage: StageStore, photos: pd.DataFrame, cache: pd.DataFrame, source: Source, max_rows: int
) -> dict[str, list[StoredFile]]:
    """Store a part's lists of the work that is left. Once no photo is unread, store its final tables too."""

    def store(into: StageStore, name: str, rows: pd.DataFrame, schema: dict[str, Any], size: int = 0) -> None:
        pieces = parts.rebatched([parts.as_table(rows, schema)], size or max(1, len(rows)))
        tables[name] = [into.write_table(name, piece) for piece in pieces]

    tables: dict[str, list[StoredFile]] = {}
    usable = photos[photos["reason"].isna()]
    unread = usable[usable["row"].isna()]
    store(stage.scratch, "unchecked", unread[unread["is_unchecked"]], BATCH_SCHEMA, max_rows)
    store(stage.scratch, "pending", unread[~unread["is_unchecked"]], BATCH_SCHEMA | _LINE)
    store(stage.scratch, "unreviewed", usable[usable["is_unreviewed"]], BATCH_SCHEMA, max_rows)
    store(stage.scratch, "orphaned", _orphaned(cache, photos), _DEPARTED)
    if unread.empty:
        # A table lists each photo on purpose, so only a folder's files, present or deleted, count as copies.
        may_be_copy = (usable["line"] < 0) | (source.kind == "exif")
        store(stage.scratch, "placed", usable.assign(may_be_copy=may_be_copy), _PLACED)
        store(stage, "rejects", photos[photos["reason"].notna()].sort_values(list(REJECT_SCHEMA)), REJECT_SCHEMA)
        store(stage, "watched", _watched(photos if source.kind == "paths" else photos[:0]), LISTING_SCHEMA)
    return tables


@task("settle_part", scratch=True)
def _match_part(stage: StageStore, part: list[Inbox], *, source: Source, keep_deleted: bool, max_rows: int) -> Receipt:
    """Join one part's rows with its listed files and its rows of the cache, and store what is left to do."""
    schemas = map(pa.schema, (ROW_SCHEMA | _LINE, LISTING_SCHEMA, CACHE_SCHEMA))
    received = [receive(stage.city, inbox, schema) for inbox, schema in zip(part, schemas, strict=True)]
    rows, listing, cache = map(parts.as_frame, received)
    cache = cache.sort_values("record", kind="stable", ignore_index=True)
    photos = match_photos(
        rows.sort_values("line", ignore_index=True), listing, cache, source, keep_deleted=keep_deleted
    )
    placed = photos[photos["reason"].isna() & photos["row"].notna()]
    rejects = photos[photos["reason"].notna()]
    # These files were taken to exist but could not be read, so no listing will show when they can be.
    is_retryable = (photos["reason"].isin(TRANSIENT_REASONS) | photos["is_kept"]) & photos["version"].notna()
    counts = {"photos": len(photos), "located": photos["lon"].count(), "retryable": is_retryable.sum()}
    examples = rejects.drop_duplicates("reason").itertuples()
    facts = {
        "reasons": rejects["reason"].value_counts().to_dict(),
        "examples": {row.reason: row.path if row.path and pd.notna(row.path) else row.image_id for row in examples},
        # A bit mask, since every part uses nearly every pack.
        "packs": hex(sum(1 << int(pack) for pack in placed["pack"].unique())),
    }
    tables = _store_part(stage, photos, cache, source, max_rows) | stage.write_tables(keys=_keys(*received))
    return Receipt(tables=tables, counts={name: int(count) for name, count in counts.items()}, facts=facts)


class Planner:
    """Partitions the source's rows once. After each round of work, `plan` joins them with the cache again."""

    def __init__(
        self, executor: Executor, catalog: Catalog, cache: PhotoCache, area: list[int], *, keep_deleted: bool, run: str
    ) -> None:
        self._executor = executor
        self._cache = cache
        self._run = run
        source = catalog.source
        self._options: dict[str, Any] = {"source": source, "keep_deleted": keep_deleted, "max_rows": parts.PACK_PHOTOS}
        listing = catalog.listing if source.kind == "ids" else []
        batches = parts.batched(catalog.rows)
        count = parts.part_count(catalog.rows, listing, list(map(photos_of, cache.records())))
        first_lines = np.cumsum([0, *map(parts.row_count, batches)]).tolist()
        numbered = zip(first_lines, batches, strict=False)
        stride = max(1, first_lines[-1] // _SAMPLED_POSITIONS)
        shared: dict[str, Any] = {"source": source, "area": area, "run": run}
        self._rows, self.sample = executor.shuffle(
            "sorting photos", _send_rows, numbered, count=count, stride=stride, **shared
        )
        self._listing, _ = executor.shuffle("sorting files", _send_listing, parts.batched(listing), count=count)

    def plan(self) -> Plan:
        """Join the source's rows with the cache as it is now, and return the work that is left."""
        cache = self._cache.records()
        known = send_cache(self._executor, cache, len(self._rows), self._run)
        by_id = zip(self._rows, self._listing, known, strict=True)
        matched = self._executor.map("finding what is new", _match_part, by_id, **self._options)
        total = combine(matched)
        reasons = Counter[str]()
        examples = dict[str, str]()
        used = 0
        for part in matched:
            reasons.update(part.facts["reasons"])
            examples = part.facts["examples"] | examples
            used |= int(part.facts["packs"], 16)
        packs = {number: record.file("vectors") for number, record in enumerate(cache) if used >> number & 1}
        counts = Counter({name: int(count) for name, count in total.counts.items()})
        return Plan(total.tables, counts, reasons, examples, packs, cache)
