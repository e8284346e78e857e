"""Converts a downloaded photo into the file that is stored: a baseline JPEG, no larger than an encoder can use."""

import io
from typing import Any

from PIL import Image

from garner_ray.vision.panoramas import is_two_to_one
from garner_ray.vision.pictures import BadPictureError, open_picture
from garner_ray.vision.tags import sphere_of

FLAT_PX = 1024
"""A stored flat photo's longer side. The encoder may change later, so this also suits inputs of 518 pixels."""
PANORAMA_PX = 2048
"""A stored panorama's width, shared by four views. At half of it, CLIP's vectors drift to a cosine of 0.98."""
# An encoder scales by the shorter side, so a very wide photo is reduced less.
_LEAST_SHORTER_SIDE_PX = 576
_QUALITY = 90


def _stored_size(picture: Image.Image, is_panorama: bool | None) -> tuple[int, int]:
    if is_panorama is None:
        is_panorama = bool(sphere_of(picture)) or is_two_to_one(picture.size)
    longer_px = PANORAMA_PX if is_panorama else FLAT_PX
    scale = min(1, max(longer_px / max(picture.size), _LEAST_SHORTER_SIDE_PX / min(picture.size)))
    return round(picture.width * scale), round(picture.height * scale)


def as_stored(data: bytes, is_panorama: bool | None) -> bytes:
    """Return the bytes to store for a photo, or raise `BadPictureError`. `is_panorama` is None if it is unknown.

    A progressive JPEG takes two to three times as long to decode as a baseline one, so it is rewritten once, here.
    """
    picture = open_picture(data)
    size = _stored_size(picture, is_panorama)
    is_jpeg = picture.format == "JPEG"
    # EXIF says which way is up, and XMP which part of the sphere a panorama shows.
    options: dict[str, Any] = {tag: picture.info[tag] for tag in ("exif", "xmp", "icc_profile") if tag in picture.info}
    stored = io.BytesIO()
    try:
        picture.load()
        if size != picture.size or not is_jpeg:
            reduced = picture.convert("RGB").resize(size, Image.Resampling.LANCZOS)
            # With its colours at half the resolution too, CLIP's vector drifts to a cosine of 0.986.
            reduced.save(stored, "JPEG", quality=_QUALITY, subsampling=0, **options)
        elif picture.info.get("progressive"):
            # With the file's own quantisation tables, compressing again changes almost nothing.
            picture.save(stored, "JPEG", quality="keep", **options)
        else:
            return data
    except MemoryError:
        raise
    except Exception:  # Pillow's decoders raise many kinds of error on broken files.
        raise BadPictureError("damaged or truncated image") from None
    return stored.getvalue()
