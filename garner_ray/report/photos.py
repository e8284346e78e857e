"""Chooses each street's nearest photos, and makes thumbnails of as many as the page has room for."""

import base64
import io
import logging
from collections.abc import Callable
from pathlib import PurePosixPath
from typing import Any

import numpy as np
import pandas as pd
from PIL import Image

from garner_ray.analysis.embedded import EmbeddedCity
from garner_ray.pipeline.moves import whereabouts
from garner_ray.report.packing import pack_json
from garner_ray.stages.fetch import FETCH
from garner_ray.stages.images import IMAGES
from garner_ray.store import files
from garner_ray.vision.pictures import BadPictureError, Framing, decode

log = logging.getLogger(__name__)

_PER_STREET = 3
_FRAMING = Framing(size=160, scaled=160)
_BATCH_PHOTOS = 64
_LEAST_THUMBNAIL_BYTES = 500


def _nearest(city: EmbeddedCity) -> pd.DataFrame:
    """Return each `street`'s nearest photos. Every street's first comes before any second, and in a random order."""
    parts = []
    for table in city.store.each_table(city.trained.matches):
        matches = table.to_pandas().sort_values(["distance_m", "image_id"])
        matches["street"] = city.streets[city.rows_of(matches["road_id"])]
        parts.append(matches.drop_duplicates(["street", "image_id"]).groupby("street").head(_PER_STREET))
    found = pd.concat(parts, ignore_index=True)
    lots = np.random.default_rng(0).random(len(city.streets))[found["street"]]
    return found.assign(rank=found.groupby("street").cumcount(), lot=lots).sort_values(["rank", "lot"])


def _thumbnail(original: tuple[bytes, bool | None] | None) -> str | None:
    """Return a photo's middle, or a panorama's first view, as WebP in base64. It has none of the photo's tags."""
    if original is None:
        return None
    data, is_panorama = original
    try:
        pixels = decode(data, _FRAMING, is_panorama=is_panorama)
    except BadPictureError:
        return None
    file = io.BytesIO()
    Image.fromarray(pixels[0]).save(file, "WEBP", quality=55, method=2)
    return base64.b64encode(file.getvalue()).decode()


def _thumbnails(
    ids: list[str], read: Callable[[str], tuple[bytes, bool | None] | None], budget: int
) -> tuple[dict[str, str], int]:
    """Return thumbnails by id until they fill the `budget` of bytes, and how many photos could not be read."""
    found = dict[str, str]()
    unread = 0
    for first in range(0, len(ids), _BATCH_PHOTOS):
        some = ids[first : first + _BATCH_PHOTOS]
        for image_id, text in zip(some, files.in_threads(lambda one: _thumbnail(read(one)), some), strict=True):
            if text is None:
                unread += 1
                continue
            budget -= len(text)
            if budget < 0:
                return found, unread
            found[image_id] = text
    return found, unread


def _credits(city: EmbeddedCity, ids: list[str]) -> list[str]:
    """Return a line of credit for each photo: its author, service and licence, or else the name of its source."""
    fetched = city.trained.earlier(FETCH)
    if fetched is None:
        return [f"From {PurePosixPath(city.trained.source(IMAGES) or 'your photos').name}"] * len(ids)
    photos = city.store.read_tables(fetched.photos, ["image_id", "author", "licence"]).to_pandas()
    photos = photos.drop_duplicates("image_id").set_index("image_id").reindex(ids).fillna("")
    return [", ".join(filter(None, (author, fetched.service, licence))) for author, licence in photos.to_numpy()]


def _places_of_photos(city: EmbeddedCity) -> list[str]:
    """Return where to look for photos that have moved. A file is used only if it has the bytes that were encoded."""
    if city.trained.earlier(FETCH):
        return [city.store.uri("photos")]
    recorded = city.trained.source(IMAGES)
    present = city.present_settings.of(IMAGES).source
    places = whereabouts(recorded, city.trained.city_folder, city.store) if recorded else []
    return list(dict.fromkeys([*places, present] if present else places))


def packed_photos(city: EmbeddedCity, budget: int, *, own_photos: bool) -> dict[str, Any]:
    """Return the `thumbnails`, a packed `index` of their ids, credits and streets, and a `note` on those left out."""
    images = city.trained.earlier(IMAGES)
    none = {"thumbnails": [], "index": pack_json({"streets": {}})}
    if not (images and images.source and city.trained.matches and budget):
        return none | {"note": ""}
    if not (own_photos or city.trained.earlier(FETCH)):
        note = "Your own photos are left out of this page, since it may be shared. --own-photos adds them."
        return none | {"note": note}
    nearest = _nearest(city)
    ids = nearest["image_id"].drop_duplicates().tolist()
    wanted = ids[: budget // _LEAST_THUMBNAIL_BYTES]
    found, unread = _thumbnails(wanted, IMAGES.originals(city.store, images, wanted, _places_of_photos(city)), budget)
    note = ""
    if len(found) < len(ids):
        note = f"This page has {len(found):,} of the {len(ids):,} photos that are nearest to a street."
    if unread:
        note += f" The files of {unread:,} are gone or have changed."
    if note:
        log.warning(f"{note} --photos-mb sets the room for them.")
    shown = nearest[nearest["image_id"].isin(list(found))]
    numbers = pd.Series(pd.Index(list(found)).get_indexer(shown["image_id"]), shown["street"])
    streets = {street: [int(one) for one in some] for street, some in numbers.groupby(level=0).agg(list).items()}
    index = {"ids": list(found), "credits": _credits(city, list(found)), "streets": streets}
    return {"thumbnails": list(found.values()), "index": pack_json(index), "note": note}
