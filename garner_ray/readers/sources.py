"""Finds a user's file, and tells a GIS layer from a plain table."""

import os
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from garner_ray.errors import GarnerError
from garner_ray.readers.archives import is_workbook, unpacked
from garner_ray.readers.formats import RASTER_ADVICE, sniff
from garner_ray.store import datasets, files

GDAL_ERRORS = (RuntimeError, ValueError, OSError, TypeError, EOFError)
"""The built-in exceptions that GDAL and pyogrio raise for a file that they cannot read."""

_LAYER_ENDINGS = (".geojson", ".gpkg", ".shp", ".fgb", ".kml", ".gpx", ".geojsonl", ".gml", ".vrt", ".tar", ".tgz")
_TEXT_ENDINGS = (".csv", ".tsv", ".psv", ".txt", ".json", ".jsonl", ".ndjson")
# GeoJSON, TopoJSON or Esri's JSON, or a bare GeoJSON geometry.
_JSON_LAYER = re.compile(
    rb'"type"\s*:\s*"(Feature(Collection)?|Topology)"|"features"\s*:\s*\[|"esriGeometry'
    rb'|^\W*("type"\s*:\s*"\w+"\s*,\s*)?"(coordinates|geometries)"\s*:'
)


@contextmanager
def local_file(given: str | os.PathLike[str]) -> Iterator[tuple[Path, str]]:
    """Yield a local path for a user's file or folder, which may be on S3, and its absolute URI. It must exist."""
    uri = files.absolute(os.fspath(given))
    if not files.exists(uri):
        raise GarnerError(f"{uri} does not exist. Check the path.")
    with datasets.local_copy(uri) as path:
        yield path, uri


def sidecar(path: Path, ending: str) -> Path | None:
    """Return the file beside a table that has its name and this ending, such as `.prj`, if there is one."""
    candidates = (path.with_suffix(ending), path.with_suffix(ending.upper()))
    return next(filter(Path.is_file, candidates), None)


def gdal_opens(path: Path, label: str) -> bool:
    """Whether GDAL knows a file as vector data. Raise an error if it knows it only as a raster."""
    import pyogrio

    with warnings.catch_warnings(action="ignore"):
        with suppress(*GDAL_ERRORS):
            if len(pyogrio.list_layers(path)):
                return True
        import rasterio

        # GDAL's XYZ driver takes any table of coordinates for a raster.
        with suppress(*GDAL_ERRORS), rasterio.open(path) as raster:
            if raster.driver != "XYZ":
                raise GarnerError(f"{label} is a raster, not a table or a layer of shapes. {RASTER_ADVICE}")
    return False


def is_layer(path: Path, label: str) -> bool:
    """Whether a file or a folder is of a GIS format, which GDAL or GeoPandas reads, rather than a plain table."""
    with unpacked(path, label) as inner:
        if inner.is_dir() or inner.name.lower().endswith((*_LAYER_ENDINGS, ".tar.gz")):
            return True
        file_format = sniff(inner, label)
        if file_format == "parquet":
            with suppress(pa.ArrowException, OSError):
                return b"geo" in (pq.read_schema(inner).metadata or {})
            return False
        if file_format == "zip":
            return not is_workbook(inner, label)
        start = files.read(str(inner), limit=4096)
        if re.match(rb"\W*\{", start) or inner.suffix.lower() in _TEXT_ENDINGS:
            return bool(_JSON_LAYER.search(start))
        return gdal_opens(inner, label)
