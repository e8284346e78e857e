"""Reads a photo's EXIF and XMP tags: where it was taken, and whether it is a panorama."""

import math
import re
import warnings
from contextlib import suppress
from typing import Any, NamedTuple

from PIL import ExifTags, Image

_MALFORMED = (KeyError, TypeError, ValueError, ZeroDivisionError, OSError, SyntaxError)
_GPS = ExifTags.GPS


class Position(NamedTuple):
    """Where a photo was taken, in degrees. Without `has_hemispheres`, the signs are unknown."""

    lon: float
    lat: float
    has_hemispheres: bool = True


class Sphere(NamedTuple):
    """The part of a whole panorama that a picture shows."""

    turn: float = 1
    """The picture's width, as a share of the full circle."""
    horizon: float = 0.5
    """The horizon's distance from the top, as a share of the picture's height."""


def _flattened(tree: Any) -> dict[str, str]:
    """Return the text values anywhere in nested dicts and lists, each under its innermost key."""
    found: dict[str, str] = {}
    children = tree.items() if isinstance(tree, dict) else enumerate(tree or ())
    for name, value in children:
        found |= {str(name): value.strip()} if isinstance(value, str) else _flattened(value)
    return found


def _xmp(picture: Image.Image) -> dict[str, str]:
    with suppress(*_MALFORMED, RecursionError), warnings.catch_warnings(action="ignore"):
        return _flattened(picture.getxmp())
    return {}


def _degrees(parts: Any, hemisphere: str) -> float:
    whole, *smaller = map(float, parts if isinstance(parts, tuple | list) else [parts])
    # Cameras that write decimal minutes leave the seconds as 0/0.
    size = abs(whole) + sum(part / unit for part, unit in zip(smaller, (60, 3600), strict=False) if math.isfinite(part))
    return -size if hemisphere in ("S", "W") else math.copysign(size, whole)


def _exif_position(picture: Image.Image) -> Position:
    gps = picture.getexif().get_ifd(ExifTags.IFD.GPSInfo)

    def hemisphere(tag: int) -> str:
        written = gps.get(tag, "")
        text = written.decode() if isinstance(written, bytes) else str(written)
        return text[:1].upper()

    east = hemisphere(_GPS.GPSLongitudeRef)
    north = hemisphere(_GPS.GPSLatitudeRef)
    has_hemispheres = east in ("E", "W") and north in ("N", "S")
    return Position(_degrees(gps[_GPS.GPSLongitude], east), _degrees(gps[_GPS.GPSLatitude], north), has_hemispheres)


def _xmp_position(picture: Image.Image) -> Position:
    """Parse the position in XMP, which is `51,57.5N`, `51,57,30N` or, from drones, signed degrees."""
    tags = {name.casefold(): value for name, value in _xmp(picture).items()}
    texts = (tags.get("gpslongitude") or tags["gpslongtitude"], tags["gpslatitude"])  # DJI's spelling.
    lon, lat = (_degrees(re.sub("[NSEW]$", "", text).split(","), text[-1:]) for text in texts)
    return Position(lon, lat)


def position_of(picture: Image.Image) -> Position | None:
    """Return where a photo was taken, from the more complete of its EXIF and XMP tags, or None."""
    found = []
    for read in (_exif_position, _xmp_position):
        with suppress(*_MALFORMED):
            found.append(read(picture))
    found = [one for one in found if math.isfinite(one.lon + one.lat)]
    return max(found, key=lambda one: (bool(one.lon or one.lat), one.has_hemispheres), default=None)


def sphere_of(picture: Image.Image) -> Sphere | None:
    """Return the part of the sphere that the GPano tags give, or None unless it is a panorama of 90° or more."""
    tags = _xmp(picture)
    if tags.get("ProjectionType", "").casefold() != "equirectangular":
        return None
    turn, horizon = Sphere()
    with suppress(*_MALFORMED):
        turn = float(tags["CroppedAreaImageWidthPixels"]) / float(tags["FullPanoWidthPixels"])
        above = float(tags["FullPanoHeightPixels"]) / 2 - float(tags["CroppedAreaTopPixels"])
        horizon = above / float(tags["CroppedAreaImageHeightPixels"])
    if not turn >= 0.25:
        return None
    return Sphere(turn=1 if turn > 0.99 else turn, horizon=horizon if 0 < horizon < 1 else 0.5)
