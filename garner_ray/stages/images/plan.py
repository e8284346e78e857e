"""Sets the source's photos beside those that are known, a part at a time, and says what is left to do."""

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
from garner_ray.stages.images.catalog import ROW_SCHEMA, reject
from garner_ray.stages.images.ledger import LEDGER_SCHEMA, Ledger, photos_of, send_ledger
from garner_ray.stages.images.moves import moved_paths
from garner_ray.stages.images.names import stems
from garner_ray.stages.images.reading import Catalog, Source
from garner_ray.stages.images.sources import LISTING_SCHEMA, MISSING, RAW
from garner_ray.stages.images.tars import member_span, tell_tars_apart
from garner_ray.store import files
from garner_ray.store.city import StageStore
from garner_ray.store.manifest import Receipt, StoredFile, combine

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


def _outcomes(ledger: pd.DataFrame) -> pd.DataFrame:
    """For each file that was ever read, its vector or the reason that it has none. The latest come first."""
    packed, checked = ledger[ledger["pack"].notna()], ledger[ledger["pack"].isna()]
    by_content = packed[packed["checksum"].notna()].drop_duplicates(_SAME_CONTENT, keep="last")
    moved = checked.drop(columns=_OUTCOME).merge(by_content[_SAME_CONTENT + _OUTCOME], on=_SAME_CONTENT)
    known = pd.concat([packed, moved, checked[checked["reason"].notna()]], ignore_index=True)
    return known.sort_values("record", ascending=False, kind="stable")


def _names(paths: pd.Series) -> pd.Series:
    return paths.str.replace(r"(?s)^.*/", "", regex=True)


def _with_deleted_files(listing: pd.DataFrame, encoded: pd.DataFrame, folder: str) -> pd.DataFrame:
    """So that a table of ids still finds the photos, and the views, that it once found."""
    named_by_id = encoded[encoded["image_id"] == np.array(stems(encoded["path"]), dtype=object)]
    deleted = named_by_id[~named_by_id["image_id"].isin(stems(listing["path"]))].drop_duplicates("image_id")
    paths = deleted["path"].where(deleted["path"].str.startswith(f"{folder}/"), f"{folder}/" + _names(deleted["path"]))
    return pd.concat([listing, paths.to_frame()], ignore_index=True)


def _deleted_from_folder(photos: pd.DataFrame, encoded: pd.DataFrame, source: Source) -> pd.DataFrame:
    """Rows for the photos that were encoded from this folder, or from a tar in it, whose file is gone."""
    gone = encoded[encoded["path"].str.startswith(f"{source.folder}/") & ~encoded["image_id"].isin(photos["image_id"])]
    tars = set(source.tars)
    in_deleted_tar = [bool(span := member_span(path)) and span[0] not in tars for path in gone["path"]]  # type: ignore[index]
    gone = gone[np.array(in_deleted_tar, dtype=bool) | (gone["path"] == f"{source.folder}/" + gone["image_id"])]
    return gone.drop_duplicates("image_id")[["image_id", "path", "lon", "lat", "is_panorama"]].assign(line=-1)


def _keep_vectors(photos: pd.DataFrame, encoded: pd.DataFrame) -> None:
    """A missing file keeps the vector of its id, if that came from the same path, or the same name and place.

    The id alone would not do: two tables may both number their photos from 1.
    """
    missing = photos.loc[photos["reason"] == MISSING, ["image_id", "path", "lon", "lat"]].reset_index()
    pairs = missing.merge(encoded, on="image_id", suffixes=("", "_then")).sort_values("record", kind="stable")
    moved_by = np.hypot(pairs["lon"] - pairs["lon_then"], pairs["lat"] - pairs["lat_then"])
    same_name = pairs["path"].isna() | (_names(pairs["path"]) == _names(pairs["path_then"]))
    kept = pairs[(pairs["path"] == pairs["path_then"]) | (same_name & (moved_by < _SAME_PLACE_DEGREES))]
    kept = kept.drop_duplicates("index", keep="last").set_index("index")
    photos.loc[kept.index, [*_OUTCOME, "checksum"]] = kept[[*_OUTCOME, "checksum"]]
    photos["is_kept"] = photos.index.isin(kept.index)


def _is_among(photos: pd.DataFrame, others: pd.DataFrame, keys: list[str]) -> pd.Series:
    merged = photos[keys].merge(others[keys].drop_duplicates(), how="left", indicator=True)
    return (merged["_merge"] == "both").set_axis(photos.index)


def _apply_reviews(photos: pd.DataFrame, reviews: pd.DataFrame) -> None:
    """A photo of an old pack that may be a flat one of 2:1 `is_unreviewed`. If it proved to be, it loses its vector."""
    has_file = photos["reason"].isna() & ~photos["is_kept"]
    is_doubted = has_file & photos["is_old"].astype("boolean").fillna(False) & photos["is_panorama"].isna()
    photos["is_unreviewed"] = is_doubted & ~_is_among(photos, reviews, _SAME_FILE)
    photos.loc[is_doubted & _is_among(photos, reviews[reviews["is_misread"]], _SAME_FILE), "row"] = pd.NA


def settle(
    photos: pd.DataFrame, listing: pd.DataFrame, ledger: pd.DataFrame, source: Source, *, keep_deleted: bool
) -> pd.DataFrame:
    """Gives a photo the `pack` and `row` of its vector, or a `reason`, or neither if it must be read.

    Such a photo `is_unchecked` if its checksum may show that it was only moved. One whose file is gone `is_kept`.
    """
    ledger = ledger[ledger["is_fresh"] | ~ledger["reason"].isin(TRANSIENT_REASONS)]
    ledger = ledger.assign(path=moved_paths(ledger["path"], source))
    known, reviews = _outcomes(ledger), ledger[ledger["is_misread"].notna()]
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
    unchecked = unread[was_read & ~_is_among(unread, ledger, _SAME_FILE)]
    return photos.assign(is_unchecked=photos.index.isin(unchecked.index))


@dataclass(frozen=True)
class Plan:
    tables: dict[str, list[StoredFile]]
    """`departed`, `unchecked`, `unreviewed` and `pending` photos, and the hashed `keys` of all that were met.

    Once no work is left, it also has `placed`, `rejects` and `watched`.
    """
    counts: Counter[str]
    reasons: Counter[str]
    examples: dict[str, str]
    """For each reason, a photo that was rejected for it."""
    packs: dict[int, StoredFile]
    """The vector files in use, by the number that `placed` gives them."""
    ledger: list[Receipt]
    """All records, in the order of those numbers."""

    @classmethod
    def of_nothing(cls) -> "Plan":
        return cls(defaultdict(list), Counter(), Counter(), {}, {}, [])

    def refusal(self, source: Source) -> GarnerError | None:
        # Cameras write a RAW file beside each photo.
        total, rejected = (count - self.reasons[RAW] for count in (self.counts["photos"], self.reasons.total()))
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
        ((reason, count),) = self.reasons.most_common(1)
        return GarnerError(
            f"{rejected:,} of the {total:,} images in {source.uri} were rejected. The commonest reason is "
            f"'{reason}' ({count:,}), as for {self.examples[reason]}. Correct or remove those rows."
        )


@task("send_photo_rows", scratch=True)
def _send_rows(
    stage: StageStore,
    numbered: tuple[int, list[StoredFile]],
    *,
    source: Source,
    road_area: list[int],
    sample_every: int,
    count: int,
    looked_at: str,
) -> Receipt:
    """`looked_at` is an argument so that each run looks at local files again."""
    first_line, batch = numbered
    rows = parts.as_frame(stage.city.read_tables(batch))
    rows["line"] = rows.get("line", first_line + np.arange(len(rows)))
    if source.kind == "paths":
        rows = rules.find_by_path(rows, files.parent(source.uri))
    rules.find_hemispheres(rows, road_area)
    rules.check_rows(rows)
    table = parts.as_table(rows, ROW_SCHEMA | _LINE)
    sent = parts.send_by_id(stage, table, table["image_id"], count)
    return combine([sent, rules.count_near(rows[rows["line"] % sample_every == 0], road_area)])


def _stems_of(listing: pa.Table) -> pa.ChunkedArray:
    return pa.chunked_array([stems(listing["path"].to_pylist())], pa.string())


@task("send_listing", scratch=True)
def _send_listing(stage: StageStore, batch: list[StoredFile], *, count: int) -> Receipt:
    listing = stage.city.read_tables(batch, list(LISTING_SCHEMA))
    return parts.send_by_id(stage, listing, _stems_of(listing), count)


def _keys(rows: pa.Table, listing: pa.Table, ledger: pa.Table) -> pa.Table:
    """A hash of every id and every position, through which a photo that is added later could be related to these."""
    hashes = [parts.id_hashes(ids) for ids in (rows["image_id"], _stems_of(listing), ledger["image_id"])]
    hashes += [parts.position_hashes(photos.filter(pc.field("lon").is_valid())) for photos in (rows, ledger)]
    return pa.table({"key": np.unique(np.concatenate(hashes))})


def _watched(photos: pd.DataFrame) -> pd.DataFrame:
    """The files of a table that a later run looks at: every local one, and those on S3 that could not be read."""
    photos = photos[photos["path"].notna()]
    is_local = ~photos["path"].str.startswith("s3://")
    return photos[is_local | photos["reason"].isin(TRANSIENT_REASONS)].sort_values("path")


def _departed(ledger: pd.DataFrame, photos: pd.DataFrame) -> pd.DataFrame:
    """The encoded photos whose id names no file now. They may have come back under another."""
    present = photos.loc[photos["reason"].isna() & ~photos["is_kept"], "image_id"]
    return ledger[ledger["row"].notna() & ledger["checksum"].notna() & ~ledger["image_id"].isin(present)]


def _store_part(
    stage: StageStore, photos: pd.DataFrame, ledger: pd.DataFrame, source: Source, at_once: int
) -> dict[str, list[StoredFile]]:
    def stored(into: StageStore, name: str, rows: pd.DataFrame, schema: dict[str, Any], size: int = 0) -> None:
        pieces = parts.resized([parts.as_table(rows, schema)], size or max(1, len(rows)))
        tables[name] = [into.write_table(name, piece) for piece in pieces]

    tables: dict[str, list[StoredFile]] = {}
    usable = photos[photos["reason"].isna()]
    unread = usable[usable["row"].isna()]
    stored(stage.scratch, "unchecked", unread[unread["is_unchecked"]], BATCH_SCHEMA, at_once)
    stored(stage.scratch, "pending", unread[~unread["is_unchecked"]], BATCH_SCHEMA | _LINE)
    stored(stage.scratch, "unreviewed", usable[usable["is_unreviewed"]], BATCH_SCHEMA, at_once)
    stored(stage.scratch, "departed", _departed(ledger, photos), _DEPARTED)
    if unread.empty:
        # A table lists each of its photos on purpose. A bare folder's are whatever lies there, or once did.
        may_be_copy = (usable["line"] < 0) | (source.kind == "exif")
        stored(stage.scratch, "placed", usable.assign(may_be_copy=may_be_copy), _PLACED)
        stored(stage, "rejects", photos[photos["reason"].notna()].sort_values(list(REJECT_SCHEMA)), REJECT_SCHEMA)
        stored(stage, "watched", _watched(photos if source.kind == "paths" else photos[:0]), LISTING_SCHEMA)
    return tables


@task("settle_part", scratch=True)
def _settle_part(stage: StageStore, part: list[Inbox], *, source: Source, keep_deleted: bool, at_once: int) -> Receipt:
    schemas = map(pa.schema, (ROW_SCHEMA | _LINE, LISTING_SCHEMA, LEDGER_SCHEMA))
    received = [receive(stage.city, inbox, schema) for inbox, schema in zip(part, schemas, strict=True)]
    rows, listing, ledger = map(parts.as_frame, received)
    ledger = ledger.sort_values("record", kind="stable", ignore_index=True)
    photos = settle(rows.sort_values("line", ignore_index=True), listing, ledger, source, keep_deleted=keep_deleted)
    placed, rejects = photos[photos["reason"].isna() & photos["row"].notna()], photos[photos["reason"].notna()]
    # These files were taken to exist but could not be read, so no listing will show when they can be.
    is_retryable = (photos["reason"].isin(TRANSIENT_REASONS) | photos["is_kept"]) & photos["version"].notna()
    counts = {"photos": len(photos), "located": photos["lon"].count(), "retryable": is_retryable.sum()}
    examples = rejects.drop_duplicates("reason")
    facts = {
        "reasons": rejects["reason"].value_counts().to_dict(),
        "examples": {
            row.reason: row.path if row.path and pd.notna(row.path) else row.image_id for row in examples.itertuples()
        },
        # As bits, since every part uses nearly every pack.
        "packs": hex(sum(1 << int(pack) for pack in placed["pack"].unique())),
    }
    tables = _store_part(stage, photos, ledger, source, at_once) | stage.write_tables(keys=_keys(*received))
    return Receipt(tables=tables, counts={name: int(count) for name, count in counts.items()}, facts=facts)


class Planner:
    """Sorts the source's rows once. After each piece of work, `plan` sets them beside the ledger again."""

    def __init__(
        self,
        executor: Executor,
        catalog: Catalog,
        ledger: Ledger,
        road_area: list[int],
        *,
        keep_deleted: bool,
        run: str,
    ) -> None:
        self._executor, self._ledger, self._run, source = executor, ledger, run, catalog.source
        self._settling: dict[str, Any] = {"source": source, "keep_deleted": keep_deleted, "at_once": parts.PACK_PHOTOS}
        listing, batches = catalog.listing if source.kind == "ids" else [], parts.batched(catalog.rows)
        count = parts.part_count(catalog.rows, listing, list(map(photos_of, ledger.records())))
        first_lines = np.cumsum([0, *(sum(file.rows for file in batch) for batch in batches)]).tolist()
        self._rows, self.sample = executor.shuffle(
            "sorting photos",
            _send_rows,
            zip(first_lines, batches, strict=False),
            count=count,
            source=source,
            road_area=road_area,
            sample_every=max(1, first_lines[-1] // _SAMPLED_POSITIONS),
            looked_at="" if files.is_s3(source.uri) else run,
        )
        self._listing, _ = executor.shuffle("sorting files", _send_listing, parts.batched(listing), count=count)

    def plan(self) -> Plan:
        known = send_ledger(self._executor, ledger := self._ledger.records(), len(self._rows), self._run)
        by_id = zip(self._rows, self._listing, known, strict=True)
        settled = self._executor.map("finding what is new", _settle_part, by_id, **self._settling)
        total, reasons, examples, used = combine(settled), Counter[str](), dict[str, str](), 0
        for part in settled:
            reasons.update(part.facts["reasons"])
            examples = part.facts["examples"] | examples
            used |= int(part.facts["packs"], 16)
        packs = {number: record.file("vectors") for number, record in enumerate(ledger) if used >> number & 1}
        counts = Counter({name: int(count) for name, count in total.counts.items()})
        return Plan(total.tables, counts, reasons, examples, packs, ledger)
