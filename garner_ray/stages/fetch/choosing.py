"""Lists a service's photos along one shard of roads, and chooses which to download. Every response is cached."""

from collections.abc import Callable, Iterable
from typing import Any

import pandas as pd
import pyarrow as pa

from garner_ray.geo.lines import road_lines
from garner_ray.stages.fetch import FetchSettings
from garner_ray.stages.fetch.services import NOT_YET_KNOWN, Access, Box, Photo, Service, is_open
from garner_ray.stages.fetch.thinning import Streets, tile_box
from garner_ray.store.city import StageStore
from garner_ray.store.manifest import Receipt, StoredFile, fingerprint

PHOTO_SCHEMA = pa.schema(
    dict.fromkeys(Photo._fields, pa.string()) | {"lon": pa.float64(), "lat": pa.float64(), "is_pano": pa.bool_()}
)
_DESCRIBED = ["licence", "author", "link"]
# As many ids as fit a URL.
_IDS_PER_REQUEST = 50
_Request = Callable[[Any], list[Photo]]


def _as_frame(tables: Iterable[pa.Table]) -> pd.DataFrame:
    return pa.concat_tables([PHOTO_SCHEMA.empty_table(), *tables]).to_pandas().drop_duplicates("image_id")


class _CachedService:
    """Asks a service for photos, and keeps each answer as a receipt. Another `listing_id` asks everything again."""

    def __init__(self, stage: StageStore, service: Service, listing_id: str | None) -> None:
        self._stage = stage
        self._service = service
        self._listing_id = listing_id

    def _key(self, query: Any) -> str:
        base = self._service.client.base
        return fingerprint(base, query, self._listing_id) if self._listing_id else fingerprint(base, query)

    def _answers(self, group: str, request: _Request, queries: list[Any]) -> list[pa.Table]:
        def answer(query: Any) -> pa.Table:
            key = f"{group}/{self._key(query)}"
            receipt = self._stage.receipt(key)
            if receipt is None:
                photos = pa.Table.from_pylist([photo._asdict() for photo in request(query)], PHOTO_SCHEMA)
                receipt = Receipt(tables=self._stage.write_tables(listed=photos))
                self._stage.write_receipt(key, receipt)
            return self._stage.city.read_table(receipt.file("listed"))

        return list(self._service.in_threads(answer, queries))

    def list_boxes(self, boxes: list[Box]) -> pd.DataFrame:
        """Return all the photos that lie in the boxes."""
        return _as_frame(self._answers("list_box", self._service.list_box, boxes))

    def describe(self, photos: pd.DataFrame) -> pd.DataFrame:
        """Return the licences, authors and links of photos. The cache is split by 0.1°, so a task reads little."""
        found = []
        for square, ids in photos["image_id"].groupby([photos["lon"] // 0.1, photos["lat"] // 0.1]):
            group = f"describe/{self._key([int(side) for side in square])}"
            answers = [receipt.file("listed") for receipt in self._stage.receipts(group)]
            cached = list(self._stage.city.each_table(answers))
            new = sorted(set(ids) - set(_as_frame(cached)["image_id"]))
            batches = [new[start : start + _IDS_PER_REQUEST] for start in range(0, len(new), _IDS_PER_REQUEST)]
            found += cached + self._answers(group, self._service.describe, batches)
        return _as_frame(found)[["image_id", "is_pano", *_DESCRIBED]]


def choose_photos(
    stage: StageStore, access: Access, settings: FetchSettings, listing_id: str | None, roads: StoredFile
) -> StoredFile:
    """Store the photos to download, and with them those that have no open licence, which are only counted."""
    service = _CachedService(stage, access.open(), listing_id)
    streets = Streets(road_lines(stage.city.read_table(roads, ["geometry"])), settings.reach_m)
    found = service.list_boxes([tile_box(tile) for tile in streets.tiles()])
    while True:
        is_usable = found["licence"].fillna("").map(is_open).astype(bool) | (found["licence"] == NOT_YET_KNOWN)
        chosen = streets.thin(found[is_usable], settings.spacing_m)
        unknown = chosen[chosen["licence"] == NOT_YET_KNOWN]
        if unknown.empty:
            photos = pa.Table.from_pandas(pd.concat([chosen, found[~is_usable]]), PHOTO_SCHEMA, preserve_index=False)
            return stage.scratch.write_table("chosen", photos.replace_schema_metadata())
        # Photos keep their listed position and time. More exact ones would change the choice, round after round.
        details = service.describe(unknown)
        described = unknown.drop(columns=_DESCRIBED).merge(details, on="image_id", suffixes=("", "_described"))
        described["is_pano"] = described["is_pano"].astype("boolean").fillna(described.pop("is_pano_described"))
        found = pd.concat([found[~found["image_id"].isin(unknown["image_id"])], described]).reset_index(drop=True)
