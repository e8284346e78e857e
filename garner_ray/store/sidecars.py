"""Which other files GDAL reads with a dataset. GDAL could say so itself, but takes a second to import."""

import re
from html import unescape
from pathlib import PurePosixPath

HEAD_BYTES = 1024
RASTER_ENDINGS = (".tif", ".tiff", ".asc", ".img", ".jp2")
_RASTER_STARTS = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")

SHAPEFILE_PARTS = (".shx", ".dbf", ".prj", ".cpg")
_SHAPEFILE = (".shp", *SHAPEFILE_PARTS, ".qix", ".sbn", ".sbx", ".shp.xml")
_MAPINFO = (".tab", ".dat", ".map", ".id", ".ind")
_OF_VECTORS = {
    **dict.fromkeys((".shp", ".shx", ".dbf"), _SHAPEFILE),
    **dict.fromkeys((".tab", ".dat", ".map"), _MAPINFO),
    **dict.fromkeys((".mif", ".mid"), (".mif", ".mid")),
    **dict.fromkeys((".csv", ".tsv", ".psv"), (".csvt", ".prj")),
    **dict.fromkeys((".gml", ".xml"), (".xsd", ".gfs")),
}
_SQLITE_ENDINGS = (".gpkg", ".sqlite", ".sqlite3", ".db", ".spatialite")
_AFTER_A_RASTERS_NAME = (".aux.xml", ".aux", ".ovr", ".msk", ".ovr.aux.xml", ".msk.aux.xml", ".msk.ovr", ".hdr")
_AFTER_A_RASTERS_STEM = (".wld", ".tab", ".aux", ".rrd", ".rde", ".ige", ".hdr")

_VRT_MEMBER = re.compile(r"<(SourceFilename|SourceDataset|SrcDataSource)\b([^>]*)>([^<]+)<", re.IGNORECASE)
_IS_RELATIVE = re.compile(r"""relativeToVRT\s*=\s*["'](1|true|yes|on)["']""", re.IGNORECASE)
_MAPINFO_MEMBER = re.compile(r'^\s*(File|Open Table)\s+"([^"]+)"', re.IGNORECASE | re.MULTILINE)
_ARCHIVE = re.compile(r"/vsi(?:zip|tar)/\{?(.*?\.(?:zip|tar|tgz|tar\.gz))\}?(?:/.*)?", re.IGNORECASE)


def is_raster(name: str, head: bytes) -> bool:
    """`head` is the file's first bytes."""
    return name.lower().endswith(RASTER_ENDINGS) or head[:4] in _RASTER_STARTS or b"<VRTDataset" in head


def sidecar_names(name: str, head: bytes) -> list[str]:
    """The names, in lower case, that files beside the dataset `name` have if they are part of it."""
    path = PurePosixPath(name.lower())
    if is_raster(name, head):
        endings = [*_AFTER_A_RASTERS_STEM, *([] if head[:4] in _RASTER_STARTS else [".prj"])]
        # A world file of `.tif` is `.tfw` or `.tifw`.
        endings += [f"{path.suffix[:2]}{path.suffix[-1]}w", f"{path.suffix}w"] if path.suffix else []
        return [path.name + ending for ending in _AFTER_A_RASTERS_NAME] + [path.stem + ending for ending in endings]
    if path.suffix in _SQLITE_ENDINGS:  # It holds the edits of a program that has the database open.
        return [f"{path.name}-wal"]
    return [path.stem + ending for ending in _OF_VECTORS.get(path.suffix, ())]


def names_members(head: bytes) -> bool:
    """Whether the file is a VRT or a MapInfo table, whose text may name other datasets."""
    return b"<VRTDataset" in head or b"<OGRVRTDataSource" in head or head.lstrip().lower().startswith(b"!table")


def members(text: str) -> list[tuple[str, bool]]:
    """The path of each dataset that such a text names, and whether it starts from the text's own folder."""
    found = []
    for _, attributes, written in _VRT_MEMBER.findall(text):
        path = unescape(written).strip().removeprefix("/vsigzip/")
        # Without the driver's prefix and the subdataset's name, as in `CSV:a.txt` and `NETCDF:"a.nc":height`.
        path = prefixed[1] if (prefixed := re.match(r'[A-Z0-9_]{2,}:"?([^":]+)', path)) else path
        path = archive[1] if (archive := _ARCHIVE.fullmatch(path)) else path
        found.append((re.sub(r"^/vsis3/", "s3://", path), bool(_IS_RELATIVE.search(attributes))))
    for kind, path in _MAPINFO_MEMBER.findall(text):
        lacks_ending = kind.lower() != "file" and not path.lower().endswith(".tab")
        found.append((path.replace("\\", "/") + ".tab" * lacks_ending, True))
    return found
