"""Detects a file's format from its first bytes, since downloads often have the wrong extension."""

import re
import zipfile
from pathlib import Path

from garner_ray.errors import GarnerError, first_line

Bounds = tuple[float, float, float, float]  # West, south, east and north.
MAX_UNPACKED_BYTES = 4 << 30
MAX_DOCUMENT_BYTES = 2 << 30


def refuse_zip_bomb(path: Path, label: str) -> None:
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


def is_osm(file_format: str) -> bool:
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
    if b"OSMHeader" in head[:32] or path.suffix == ".pbf":
        return "pbf"
    if text.startswith(b"<") and (root := re.search(rb"<(osm|graphml)[\s>]", text)):
        return root[1].decode()
    if text.startswith(b"{") and re.search(rb'"elements"\s*:\s*\[', text):
        return "osm.json"
    for ending in ("osm.gz", "osm.bz2"):
        if path.name.endswith(ending):
            return ending
    return {b"PAR1": "parquet", b"PK\x03\x04": "zip"}.get(head[:4], "other")
