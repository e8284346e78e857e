"""Lists a service's photos along one shard of roads, and chooses which to download. Every response is cached."""

from collections.abc import Callable, Iterable
from typing import Any

import pandas as pd
import pyarrow as pa

from garner_ray.geo.lines import road_lines
from garner_ray.stages.fetch import FetchSettings
from garner_ray.stages.fetch.services import NOT_YET_KNOWN, Access, Photo, Service, is_open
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


def _cached(stage: StageStore, service: Service, group: str, request: _Request, queries: list[Any]) -> list[pa.Table]:
    def response(query: Any) -> pa.Table:
        key = f"{group}/{fingerprint(service.client.base, query)}"
        receipt = stage.receipt(key)
        if receipt is None:
            photos = pa.Table.from_pylist([photo._asdict() for photo in request(query)], PHOTO_SCHEMA)
            stage.write_receipt(key, receipt := Receipt(tables=stage.write_tables(listed=photos)))
        return stage.city.read_table(receipt.file("listed"))

    return list(service.in_threads(response, queries))


def _describe(stage: StageStore, service: Service, photos: pd.DataFrame) -> pd.DataFrame:
    """Return the licences, authors and links of photos. The cache is split by 0.1°, so a task reads little."""
    found = []
    for square, ids in photos["image_id"].groupby([photos["lon"] // 0.1, photos["lat"] // 0.1]):
        group = f"describe/{fingerprint(service.client.base, [int(side) for side in square])}"
        found += (cached := list(stage.city.each_table([receipt.file("listed") for receipt in stage.receipts(group)])))
        new = sorted(set(ids) - set(_as_frame(cached)["image_id"]))
        batches = [new[start : start + _IDS_PER_REQUEST] for start in range(0, len(new), _IDS_PER_REQUEST)]
        found += _cached(stage, service, group, service.describe, batches)
    return _as_frame(found)[["image_id", "is_pano", *_DESCRIBED]]


def choose_photos(stage: StageStore, access: Access, settings: FetchSettings, roads: StoredFile) -> StoredFile:
    """Store the photos to download, and with them those that have no open licence, which are only counted."""
    service = access.open()
    streets = Streets(road_lines(stage.city.read_table(roads, ["geometry"])), settings.reach_m)
    found = _as_frame(_cached(stage, service, "list_box", service.list_box, list(map(tile_box, streets.tiles()))))
    while True:
        is_usable = found["licence"].fillna("").map(is_open).astype(bool) | (found["licence"] == NOT_YET_KNOWN)
        chosen = streets.thin(found[is_usable], settings.spacing_m)
        unknown = chosen[chosen["licence"] == NOT_YET_KNOWN]
        if unknown.empty:
            photos = pa.Table.from_pandas(pd.concat([chosen, found[~is_usable]]), PHOTO_SCHEMA, preserve_index=False)
            return stage.scratch.write_table("chosen", photos.replace_schema_metadata())
        # Photos keep their listed position and time. More exact ones would change the choice, round after round.
        details = _describe(stage, service, unknown)
        described = unknown.drop(columns=_DESCRIBED).merge(details, on="image_id", suffixes=("", "_described"))
        described["is_pano"] = described["is_pano"].astype("boolean").fillna(described.pop("is_pano_described"))
        found = pd.concat([found[~found["image_id"].isin(unknown["image_id"])], described]).reset_index(drop=True)
