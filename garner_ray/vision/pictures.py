"""Decodes a photo's bytes into the pixels that an encoder takes. It imports no torch, so that workers start quickly."""

import io
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from typing import Literal

import numpy as np
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from garner_ray.arrays import Array
from garner_ray.vision import panoramas
from garner_ray.vision.tags import Sphere, sphere_of

MAX_PIXELS = 160_000_000
MAX_FILE_BYTES = 256 << 20
# An allow-list, since Pillow hands some other formats to external programs.
FORMATS = ("JPEG", "PNG", "WEBP", "TIFF", "BMP", "GIF", "AVIF")
_MAX_ASPECT = 8
# A GPU decodes a JPEG at its full size, at three bytes a pixel, and scales it at twelve.
_MAX_PIXELS_ON_GPU = 25_000_000
_END_OF_JPEG = b"\xff\xd9"

JpegKind = Literal["baseline", "progressive"]


class BadPictureError(Exception):
    """A photo cannot be used. The message is its reason in the `rejects` table, so it never names the file."""


@dataclass(frozen=True)
class Framing:
    """An encoder's resize and crop: scale the shorter side to `scaled` pixels, then take the central `size` square."""

    size: int
    scaled: int
    interpolation: str = "bicubic"
    squash: bool = False
    """Whether to scale both sides to `scaled`, ignoring the aspect ratio."""


@cache
def _formats_with_heif() -> tuple[str, ...]:
    import pillow_heif

    pillow_heif.register_heif_opener()
    return (*FORMATS, "HEIF")


def open_picture(data: bytes) -> Image.Image:
    """Open a picture and read only its header. Raise `BadPictureError` if it is unreadable or too large."""
    if not data:
        raise BadPictureError("empty file")
    # The HEIF plugin is loaded only when needed, so that a machine which only checks its GPU can lack it.
    formats = _formats_with_heif() if data[4:8] == b"ftyp" else FORMATS
    try:
        with warnings.catch_warnings(action="ignore"):
            picture = Image.open(io.BytesIO(data), formats=formats)
        if picture.width * picture.height > MAX_PIXELS:
            raise Image.DecompressionBombError
    except Image.DecompressionBombError:
        raise BadPictureError(f"more than {MAX_PIXELS // 10**6} million pixels") from None
    except UnidentifiedImageError:
        raise BadPictureError("not an image") from None
    except (OSError, ValueError, SyntaxError, EOFError, RuntimeError):
        raise BadPictureError("damaged or truncated image") from None
    return picture


def _upright_rgb(picture: Image.Image, min_side: int) -> Image.Image:
    # A JPEG decodes at 1/2, 1/4 or 1/8 of its size for a fraction of the work.
    picture.draft(None, (min_side, min_side))
    ImageOps.exif_transpose(picture, in_place=True)
    if picture.mode.startswith("I"):  # Pillow would clip 16-bit grey to white.
        picture = Image.fromarray((np.asarray(picture).clip(0, 65535) >> 8).astype(np.uint8))
    return picture if picture.mode == "RGB" else picture.convert("RGB")


def placement(size: tuple[int, int], framing: Framing) -> tuple[int, int, int, int]:
    """Return the width and height to scale a picture of `size` to, and the left and top of its centre crop."""
    width, height = (framing.scaled if framing.squash else int(framing.scaled * side / min(size)) for side in size)
    return width, height, round((width - framing.size) / 2), round((height - framing.size) / 2)


def _frame(picture: Image.Image, framing: Framing) -> Array:
    """Resize and crop to the same pixels as torchvision's Resize and CenterCrop, which encoders were trained with."""
    short = min(picture.size)
    if max(picture.size) > _MAX_ASPECT * short and not framing.squash:  # A thin strip would scale to gigabytes.
        width, height = (min(side, _MAX_ASPECT * short) for side in picture.size)
        left = (picture.width - width) // 2
        top = (picture.height - height) // 2
        picture = picture.crop((left, top, left + width, top + height))
    width, height, left, top = placement(picture.size, framing)
    scaled = picture.resize((width, height), Image.Resampling[framing.interpolation.upper()])
    return np.asarray(scaled)[top : top + framing.size, left : left + framing.size]


def _frame_reduced(picture: Image.Image, whole: tuple[int, int], orientation: int, framing: Framing) -> Array:
    """Resize and crop a JPEG that was decoded at a reduced size, to the region that its `whole` size would give."""
    width, height, left, top = placement(whole, framing)
    reduction = round(whole[0] / picture.width)
    x = whole[0] / reduction / width
    y = whole[1] / reduction / height
    # Reducing rounds the sides up, and the EXIF orientation can bring the rounded edge to the left or the top.
    start_x = left * x + (picture.width - whole[0] / reduction) * (orientation in (2, 3, 6, 7))
    start_y = top * y + (picture.height - whole[1] / reduction) * (orientation in (3, 4, 7, 8))
    middle = (start_x, start_y, start_x + framing.size * x, start_y + framing.size * y)
    size = (framing.size, framing.size)
    resampling = Image.Resampling[framing.interpolation.upper()]
    return np.asarray(picture.resize(size, resampling, middle))


@contextmanager
def _decoding() -> Iterator[None]:
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    except MemoryError:
        raise
    except Exception:  # Pillow's decoders raise many kinds of error on broken files.
        raise BadPictureError("damaged or truncated image") from None


def _upright_size(picture: Image.Image) -> tuple[tuple[int, int], int]:
    """Return the width and height once the picture is turned upright, and its EXIF orientation."""
    orientation = picture.getexif().get(ExifTags.Base.Orientation, 1)
    return picture.size[::-1] if orientation in (5, 6, 7, 8) else picture.size, orientation


def _is_panorama_by_header(picture: Image.Image) -> bool | None:
    """Whether the header shows a panorama. None for an untagged 2:1 picture, where only the pixels can tell."""
    if sphere_of(picture):
        return True
    return None if panoramas.is_two_to_one(_upright_size(picture)[0]) else False


def is_flat_two_to_one(data: bytes) -> bool:
    """Whether a photo has a panorama's 2:1 shape, but neither its tags nor left and right edges that match."""
    picture = open_picture(data)
    with _decoding():
        if _is_panorama_by_header(picture) is not None:
            return False
        return not panoramas.edges_meet(_upright_rgb(picture, 4 * panoramas.SEAM_HEIGHT))


def plain_jpeg_kind(data: bytes, *, is_panorama: bool | None = None) -> JpegKind | None:
    """Return the kind of a flat, upright, complete colour JPEG of ordinary size, which a GPU can decode; else None."""
    # A GPU's decoder ignores EXIF, and may fill in a truncated file that Pillow would refuse.
    picture = open_picture(data)
    with _decoding():
        is_plain = (
            (picture.format, picture.mode, _upright_size(picture)[1]) == ("JPEG", "RGB", 1)
            and picture.info.get("adobe_transform", 1) == 1  # Else its channels are not YCbCr.
            and data.endswith(_END_OF_JPEG)
            and picture.width * picture.height <= _MAX_PIXELS_ON_GPU
            and max(picture.size) <= _MAX_ASPECT * min(picture.size)
            and (_is_panorama_by_header(picture) if is_panorama is None else is_panorama) is False
        )
    return ("progressive" if picture.info.get("progressive") else "baseline") if is_plain else None


def decode(data: bytes, framing: Framing, *, is_panorama: bool | None = None) -> Array:
    """Return `[views, size, size, 3]` bytes: one view of a flat photo, or up to four around a panorama's horizon.

    If `is_panorama` is None, a photo is a panorama when its tags say so, or when it is 2:1 and its side edges match.
    """
    picture = open_picture(data)
    with _decoding():
        whole, orientation = _upright_size(picture)
        sphere = sphere_of(picture)
        is_panorama = _is_panorama_by_header(picture) if is_panorama is None else is_panorama
        # Decode at 1.5 times the size that is needed, so that the encoder's own filter does the last of the scaling.
        min_side = framing.scaled * 3 // 2 if is_panorama is False else 2 * framing.size
        if is_panorama is None:
            min_side = max(min_side, framing.scaled * 3 // 2, panoramas.SEAM_HEIGHT)
        picture = _upright_rgb(picture, min_side)
        if is_panorama or (is_panorama is None and panoramas.edges_meet(picture)):
            return panoramas.cut_views(picture, framing.size, sphere or Sphere())
        if min(picture.size) < min(whole):
            return _frame_reduced(picture, whole, orientation, framing)[None]
        return _frame(picture, framing)[None]
