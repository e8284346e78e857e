"""Detects a file's format from its first bytes, since downloads often have the wrong extension."""

import re
import zipfile
from pathlib import Path
from typing import Literal

from garner_ray.errors import GarnerError, first_line
from garner_ray.store import sidecars

Bounds = tuple[float, float, float, float]  # West, south, east and north.
Shape = Literal["Point", "LineString", "Polygon"] | None
"""The geometry type to look for among a file's layers. None accepts any type."""
MAX_UNPACKED_BYTES = 4 << 30
MAX_DOCUMENT_BYTES = 2 << 30
RASTER_ADVICE = "A raster can be an input, with --layer NAME=FILE. For any other use, turn it into polygons or points."

_SAVE_AS = "Save its data as CSV, xlsx, Parquet or a GeoPackage."
# The first bytes of formats that hold no table or shapes that can be read, what each is, and what to do.
_OTHER_FORMATS = {
    rb"%PDF-": ("a PDF document", _SAVE_AS),
    rb"\xd0\xcf\x11\xe0": ("an old Excel or Word file (.xls, .doc), or one with a password", _SAVE_AS),
    rb"(?s)PK\x03\x04.*(word|ppt)/_?(document|rels|presentation)": ("a Word or PowerPoint document", _SAVE_AS),
    rb"(?s).{4}Standard (Jet|ACE) DB": ("an Access database", _SAVE_AS),
    rb"AC10[0-9]{2}\0": ("an AutoCAD drawing", _SAVE_AS),
    rb"ARROW1|FEA1": ("an Arrow or Feather file", _SAVE_AS),
    rb"\x80[\x02-\x05]|\x93NUMPY": ("a Python pickle or a NumPy array", _SAVE_AS),
    rb"<stata_dta>|\$FL[23]@|RD[XA][23]\n": ("a Stata, SPSS or R data file", _SAVE_AS),
    rb"7z\xbc\xaf|Rar!\x1a|\x28\xb5\x2f\xfd": ("a 7z, RAR or Zstandard archive", "Unpack it, or make it a zip."),
    rb"version https://git-lfs": ("a Git LFS pointer, without the data", "Fetch that with `git lfs pull`."),
    rb"\x89PNG|\xff\xd8\xff|GIF8[79]a": ("a picture or a raster", RASTER_ADVICE),
    rb"CDF[\x01\x02\x05]|\x89HDF|(?s:GRIB...[\x01\x02])": ("a NetCDF, HDF or GRIB raster", RASTER_ADVICE),
}


def refuse_zip_bomb(path: Path, label: str) -> None:
    """Raise an error if a zip or xlsx file is damaged, or would unpack to more than `MAX_UNPACKED_BYTES`."""
    try:
        with zipfile.ZipFile(path) as archive:
            size = sum(member.file_size for member in archive.infolist())
    except (zipfile.BadZipFile, OSError) as error:
        raise GarnerError(f"{label} is not a whole xlsx or zip file ({first_line(error)}). Save it again.") from None
    if size > MAX_UNPACKED_BYTES:
        raise GarnerError(f"{label} unpacks to more than {MAX_UNPACKED_BYTES >> 30} GiB. Save it as Parquet.")


def refuse_huge_document(path: Path, label: str, instead: str) -> None:
    """Raise an error if the file is too large to parse whole, which takes many times its size in memory."""
    if path.stat().st_size > MAX_DOCUMENT_BYTES:
        raise GarnerError(f"{label} is larger than {MAX_DOCUMENT_BYTES >> 30} GiB. Save it as {instead}.")


def refuse_other_format(path: Path, label: str) -> None:
    """Raise an error that says what a file is, if it is of a known format that holds no readable table or shapes."""
    if path.is_dir():
        return
    with path.open("rb") as file:
        head = file.read(2048)
    if sidecars.is_raster(path.name, head):
        raise GarnerError(f"{label} is a raster, not a table or a layer of shapes. {RASTER_ADVICE}")
    for signature, (what, advice) in _OTHER_FORMATS.items():
        if re.match(signature, head):
            raise GarnerError(f"{label} is {what}, which is not read as a table or as shapes. {advice}")


def is_osm(file_format: str) -> bool:
    """Whether a format that `sniff` returned is one of OpenStreetMap's."""
    return file_format == "pbf" or file_format.startswith("osm")


def sniff(path: Path, label: str) -> str:
    """Return the format: `pbf`, `osm`, `osm.gz`, `osm.bz2`, `osm.json`, `graphml`, `parquet`, `zip` or `other`."""
    with path.open("rb") as file:
        head = file.read(2048)
    text = head.removeprefix(b"\xef\xbb\xbf").lstrip().lower()
    if not text:
        raise GarnerError(f"{label} is empty. Download or export it again.")
    if re.match(rb"(<\?xml[^>]*>\s*)?<(!doctype html|html|head|body|error)\b", text):
        raise GarnerError(f"{label} is a web page, probably a server's error message. Download the file again.")
    if text.startswith(b"<") and b"<!entity" in text:
        raise GarnerError(f"{label} declares XML entities, which can expand without end. Remove its DOCTYPE.")
    if (text.startswith(b"<") and b"<osmchange" in text) or path.name.endswith((".osc.gz", ".osc.bz2", ".o5c")):
        raise GarnerError(
            f"{label} is an OSM change file: it lists edits, not a map. Apply it with `osmium apply-changes`."
        )
    if b"OSMHeader" in head[:32] or path.suffix == ".pbf":
        return "pbf"
    root = re.search(rb"<(osm|graphml)[\s>]", text)
    if text.startswith(b"<") and root:
        return root[1].decode()
    if text.startswith(b"{") and re.search(rb'"elements"\s*:\s*\[', text):
        return "osm.json"
    for ending in ("osm.gz", "osm.bz2"):
        if path.name.endswith((ending, ending.replace("osm", "osh"))):
            return ending
    return {b"PAR1": "parquet", b"PK\x03\x04": "zip"}.get(head[:4], "other")
