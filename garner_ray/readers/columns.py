"""The accepted spellings of column names, and parsers for the ids and coordinates in text columns."""

import re
import unicodedata
from collections.abc import Collection, Iterable

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from garner_ray.arrays import Array

LON = (
    "lon", "longitude", "lng", "long", "gpslongitude", "longitud", "longitudine", "längengrad", "laengengrad",
    "lengtegraad", "долгота", "经度", "経度", "경도", "decimallongitude", "longitudedd", "londd", "longdd", "lonwgs84",
    "longitudewgs84", "stoplon", "intptlon", "pointx", "x", "xcoord", "xcoordinate",
)  # fmt: skip
LAT = (
    "lat", "latitude", "gpslatitude", "latitud", "latitudine", "breitengrad", "breedtegraad", "широта", "纬度", "緯度",
    "위도", "decimallatitude", "latitudedd", "latdd", "latwgs84", "latitudewgs84", "stoplat", "intptlat", "pointy", "y",
    "ycoord", "ycoordinate",
)  # fmt: skip
GEOMETRY = ("wkt", "geometry", "geom", "thegeom", "wkbgeometry", "wkb", "wktgeom", "geojson", "geoshape", "shape")
PHOTO_ID = ("imageid", "uuid", "id", "panoid", "photoid", "imgid", "key", "objectid")
PHOTO_PATH = (
    "path", "imagepath", "filepath", "photopath", "imgpath", "sourcefile", "file", "filename", "image", "photo", "uri"
)  # fmt: skip
PANORAMA = ("ispano", "ispanorama", "projectiontype", "cameratype")
NO_VALUE = r"n/?a|#n/a|nan|null|none|-|–|\?"
_NUMBER = r"^[+-]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][+-]?[0-9]{1,2})?$"
_SEXAGESIMAL = (
    r"^\s*(?P<whole>[-+\x{2212}]?[0-9]{1,3})(?:\s*(?:deg|[°ºd:])\s*|\s+)(?P<minutes>[0-9]{1,2}(?:[.,][0-9]+)?)"
    r"(?:\s*['\x{2032}\x{2019}m:\s]\s*(?P<seconds>[0-9]{1,2}(?:[.,][0-9]+)?)?)?[\s\"'\x{2033}\x{201d}s]*$"
)
_GEOMETRY_TEXT = re.compile(
    r"(srid=\d+;)?(multi|compound|geometry)?(point|linestring|polygon|collection|curve\w*|circularstring|surface)"
    r"\s*z?m?\s*\(.*(\)|.{50000})"
    # WKB's byte order, and then its geometry type in that order.
    r"|(\\x|0x)?(01(0[1-7]00|[b-f].0[37b])00[02468ace]0|00[02468ace]0000(00[1-7]|[37b][b-f].))[0-9a-f]{8,}"
    r'|\{(?=.*"coordinates")(?=.*"type").*(\}|.{50000})',
    re.IGNORECASE | re.DOTALL,
)
_IDENTIFIER = re.compile(
    r"(id|cod|code|codigo|cd|cve|zip|date|year|yr) .*|(.* )?(?<!per )("
    r"[fgou]?ids?|(geo|object|osm|uu|gu|way)ids?|index|key|ref|no|nr|num|number|(zip|post|boro)?code?|codigo|cd|zip|"
    r"postal|plz|cp|cep|zcta(ce)?|fips|(state|county)(fp)?|(tract|block|blkgrp)(ce)?|ward|district|precinct|insee|ags|"
    r"bbl|bin|apn|pin|(tele)?phone|tel|fax|year(built)?|yr|jahr|année|annee|año|ano|anno|month|date|datum|fecha|"
    r"timestamp|name|address|house(number|no)|street|route)( [0-9]+)?"
)


def plain_name(header: object) -> str:
    """Return a header in lower case, without punctuation or degree units: `Image ID` becomes `imageid`."""
    text = unicodedata.normalize("NFKC", str(header)).casefold()
    return re.sub(r"\((deg\w*|°|wgs ?84|dd)\)|[\W_]", "", text)


def find(names: Collection[str], spellings: Iterable[str]) -> str | None:
    """Return the first of `spellings` that is among the column `names`, or None if none is."""
    return next((name for name in spellings if name in names), None)


def is_identifier(header: str) -> bool:
    """Whether a column's name says that it holds ids, codes, postcodes, years or dates, which measure nothing."""
    words = re.findall(r"[^\W\d_]+|\d+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", header).lower())
    return bool(_IDENTIFIER.fullmatch(" ".join(words)))


def is_geometry(cell: object) -> bool:
    """Whether a cell looks like a shape, in WKT, GeoJSON or hexadecimal WKB. A long one may have been cut off."""
    return isinstance(cell, str) and bool(_GEOMETRY_TEXT.fullmatch(cell.strip()))


def numbers(column: pa.ChunkedArray) -> Array:
    """Parse text as floats, with a decimal point or a decimal comma. Anything else becomes NaN."""
    text = pc.replace_substring_regex(pc.utf8_normalize(column, "NFKC"), r"[\s\x{a0}\x{202f}°']", "")
    text = pc.replace_substring(pc.replace_substring_regex(text, r"[\x{2212}\x{2013}]", "-"), ",", ".")
    # Accountants' negatives: (5) and 5-.
    text = pc.replace_substring_regex(text, r"^(?:\(([0-9.]+)\)|([0-9.]+)-)$", r"-\1\2")
    readable = pc.if_else(pc.match_substring_regex(text, _NUMBER), text, None)
    return np.array(readable.cast(pa.float64()).to_numpy(zero_copy_only=False))


def whole_numbers(column: pa.ChunkedArray) -> pa.ChunkedArray:
    """Restore ids that were formatted as numbers, such as `41,542,771` or `41542771.0`, to plain digits."""
    column = pc.replace_substring_regex(column, r"^(-?[0-9]+)[.,]0{1,2}$|^(-?[0-9]{4,})[.,]0+$", r"\1\2")
    is_grouped = pc.match_substring_regex(column, r"^-?[1-9][0-9]{0,2}([,.' \x{a0}\x{202f}][0-9]{3})+$")
    return pc.if_else(is_grouped, pc.replace_substring_regex(column, "[^-0-9]", ""), column)


def degrees(column: pa.ChunkedArray) -> Array:
    """Parse coordinates as degrees, with any minutes, seconds and hemisphere: `0° 7' 12" W` is -0.12."""
    text = pc.replace_substring_regex(column, r"^(?:[NE]([^+-]+)|([^+-]+)[NE])$", r"\1\2")
    text = pc.replace_substring_regex(text, r"^(?:[SW]\s*([^+-]+)|([^+-]+)[SW])$", r"-\1\2")
    found = numbers(pc.replace_substring_regex(text, r"deg\s*$", ""))
    parts = pc.extract_regex(text, _SEXAGESIMAL)
    if parts.null_count < len(parts):
        whole, minutes, seconds = (numbers(pc.struct_field(parts, name)) for name in ("whole", "minutes", "seconds"))
        size = np.where(minutes < 60, abs(whole) + minutes / 60 + np.nan_to_num(seconds) / 3600, np.nan)
        found = np.where(parts.is_valid().to_numpy(), np.copysign(size, whole), found)
    return found
