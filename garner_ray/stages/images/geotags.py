"""Reads the positions of a folder's photos from their EXIF and XMP tags."""

from contextlib import suppress
from typing import Any

import numpy as np
import pyarrow as pa

from garner_ray.stages.images.batches import UNREADABLE, read_photo
from garner_ray.stages.images.catalog import NO_HEMISPHERE, ROW_SCHEMA
from garner_ray.stages.images.sources import MISSING, RAW, RAW_ENDINGS
from garner_ray.store import files
from garner_ray.vision.panoramas import is_two_to_one
from garner_ray.vision.pictures import BadPictureError, open_picture
from garner_ray.vision.tags import position_of, sphere_of

_HEAD_BYTES = 1 << 18


def _tags(data: bytes) -> dict[str, Any]:
    picture = open_picture(data)
    position = position_of(picture)
    if position is None:
        raise BadPictureError("no EXIF position")
    return {
        "lon": position.lon,
        "lat": position.lat,
        # Set only where the aspect ratio does not show it, since changing this value encodes the photo again.
        "is_panorama": True if sphere_of(picture) and not is_two_to_one(picture.size) else None,
        "reason": None if position.has_hemispheres else NO_HEMISPHERE,
    }


def _read_tags(path: str) -> dict[str, Any]:
    if path.lower().endswith(RAW_ENDINGS):
        return {"reason": RAW}
    try:
        head = files.read(path, limit=_HEAD_BYTES)
        if len(head) < _HEAD_BYTES:
            return _tags(head)
        with suppress(BadPictureError):
            return _tags(head)
        return _tags(read_photo(path))  # Some formats keep their tags after the pixels.
    except BadPictureError as error:
        return {"reason": str(error)}
    except OSError as error:
        return {"reason": UNREADABLE if isinstance(error, PermissionError) else MISSING}


def geotagged(listed: list[dict[str, str]], folder: str) -> pa.Table:
    """Return a row of `ROW_SCHEMA` for each listed file, given as its `path` and `version`."""
    found = files.in_threads(_read_tags, [file["path"] for file in listed])
    # An id includes the file ending, or else adding `a.png` would rename `a.jpg`.
    rows = [
        file | {"image_id": file["path"].removeprefix(f"{folder}/"), "lon": np.nan, "lat": np.nan} | tags
        for file, tags in zip(listed, found, strict=True)
    ]
    return pa.Table.from_pylist(rows, pa.schema(ROW_SCHEMA))
