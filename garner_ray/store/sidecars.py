"""Lists the other files that GDAL reads with a dataset. GDAL could do so itself, but takes a second to import."""

import re
from html import unescape
from pathlib import PurePosixPath

HEAD_BYTES = 1024
RASTER_ENDINGS = (
    ".tif", ".tiff", ".asc", ".img", ".jp2", ".nc", ".nc4", ".h5", ".hdf", ".he5", ".grib", ".grib2", ".grb", ".grb2",
    ".bil", ".bip", ".bsq", ".flt", ".hgt", ".sdat", ".rst", ".grd", ".png", ".jpg", ".jpeg",
)  # fmt: skip
_TIFF_SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
# Besides TIFF: NetCDF, HDF5, HDF4, GRIB and Esri's ASCII grid.
_RASTER_SIGNATURE = re.compile(rb"CDF[\1\2\5]|\x89HDF|\x0e\x03\x13\x01|GRIB...[\1\2]|(?i:ncols)\s+\d", re.DOTALL)

SHAPEFILE_PARTS = (".shx", ".dbf", ".prj", ".cpg")
_SHAPEFILE = (".shp", *SHAPEFILE_PARTS, ".qix", ".sbn", ".sbx", ".shp.xml")
_MAPINFO = (".tab", ".dat", ".map", ".id", ".ind")
_VECTOR_SIDECARS = {
    **dict.fromkeys((".shp", ".shx", ".dbf"), _SHAPEFILE),
    **dict.fromkeys((".tab", ".dat", ".map"), _MAPINFO),
    **dict.fromkeys((".mif", ".mid"), (".mif", ".mid")),
    **dict.fromkeys((".csv", ".tsv", ".psv"), (".csvt", ".prj")),
    **dict.fromkeys((".gml", ".xml"), (".xsd", ".gfs")),
}
_SQLITE_ENDINGS = (".gpkg", ".sqlite", ".sqlite3", ".db", ".spatialite")
_RASTER_NAME_SUFFIXES = (
    ".aux.xml", ".aux", ".ovr", ".msk", ".ovr.aux.xml", ".msk.aux.xml", ".msk.ovr", ".hdr", ".vat.dbf",
)  # fmt: skip
_RASTER_STEM_SUFFIXES = (".wld", ".tab", ".aux", ".rrd", ".rde", ".ige", ".hdr")
_SIDECARS_OF_RASTER_FORMATS = {
    **dict.fromkeys((".bil", ".bip", ".bsq", ".flt"), (".clr", ".stx")),
    ".sdat": (".sgrd",),
    ".rst": (".rdc", ".ref", ".smp"),
    ".grd": (".gri",),
}

_VRT_MEMBER = re.compile(r"<(SourceFilename|SourceDataset|SrcDataSource)\b([^>]*)>([^<]+)<", re.IGNORECASE)
_IS_RELATIVE = re.compile(r"""relativeToVRT\s*=\s*["'](1|true|yes|on)["']""", re.IGNORECASE)
_MAPINFO_MEMBER = re.compile(r'^\s*(File|Open Table)\s+"([^"]+)"', re.IGNORECASE | re.MULTILINE)
_ARCHIVE = re.compile(r"/vsi(?:zip|tar)/\{?(.*?\.(?:zip|tar|tgz|tar\.gz))\}?(?:/.*)?", re.IGNORECASE)


def is_raster(name: str, head: bytes) -> bool:
    """Whether a file is a raster of a usual format, judging by its name and by `head`, its first bytes."""
    has_signature = head[:4] in _TIFF_SIGNATURES or b"<VRTDataset" in head or _RASTER_SIGNATURE.match(head)
    return name.lower().endswith(RASTER_ENDINGS) or bool(has_signature)


def sidecar_names(name: str, head: bytes) -> list[str]:
    """Return the lower-case names that the sidecar files of the dataset `name` can have."""
    path = PurePosixPath(name.lower())
    if is_raster(name, head) or path.suffix in (".bin", ".raw", ".envi", ".xyz"):
        endings = [*_RASTER_STEM_SUFFIXES, *([] if head[:4] in _TIFF_SIGNATURES else [".prj"])]
        endings += _SIDECARS_OF_RASTER_FORMATS.get(path.suffix, ())
        # A world file of `.tif` is `.tfw` or `.tifw`.
        endings += [f"{path.suffix[:2]}{path.suffix[-1]}w", f"{path.suffix}w"] if path.suffix else []
        return [path.name + ending for ending in _RASTER_NAME_SUFFIXES] + [path.stem + ending for ending in endings]
    if path.suffix in _SQLITE_ENDINGS:  # It holds the edits of a program that has the database open.
        return [f"{path.name}-wal"]
    envi_header = [f"{path.stem}.hdr", f"{path.name}.hdr"] if path.suffix in ("", ".dat") else []
    return [path.stem + ending for ending in _VECTOR_SIDECARS.get(path.suffix, ())] + envi_header


def names_members(head: bytes) -> bool:
    """Whether the file is a VRT or a MapInfo table, whose text may name other datasets."""
    return b"<VRTDataset" in head or b"<OGRVRTDataSource" in head or head.lstrip().lower().startswith(b"!table")


def members(text: str) -> list[tuple[str, bool]]:
    """Return each path that a VRT or a MapInfo table names, and whether it is relative to that file's folder."""
    found = []
    for _, attributes, written in _VRT_MEMBER.findall(text):
        path = unescape(written).strip().removeprefix("/vsigzip/")
        # Without the driver's prefix and the subdataset's name, as in `CSV:a.txt` and `NETCDF:"a.nc":height`.
        prefixed = re.match(r'[A-Z0-9_]{2,}:"?([^":]+)', path)
        path = prefixed[1] if prefixed else path
        archive = _ARCHIVE.fullmatch(path)
        path = archive[1] if archive else path
        found.append((re.sub(r"^/vsis3/", "s3://", path), bool(_IS_RELATIVE.search(attributes))))
    for kind, path in _MAPINFO_MEMBER.findall(text):
        lacks_ending = kind.lower() != "file" and not path.lower().endswith(".tab")
        found.append((path.replace("\\", "/") + ".tab" * lacks_ending, True))
    return found
