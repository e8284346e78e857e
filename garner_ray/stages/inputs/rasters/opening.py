"""Finds and opens the raster in a user's file, whatever format GDAL reads it from."""

import re
import tarfile
import tempfile
import warnings
import zipfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from garner_ray.errors import GarnerError, did_you_mean, first_line
from garner_ray.readers.formats import refuse_zip_bomb
from garner_ray.stages.inputs import Layer
from garner_ray.store import datasets, files, sidecars

# GDAL would read a CSV file of points on a grid, or a KML file's pictures, as a raster too.
_VECTOR_OR_TABLE = re.compile(
    r"\.(shp|(geo)?jsonl?|geojsons|fgb|gml|km[lz]|gpx|mif|tab|[ctp]sv|(geo)?parquet|xlsx?|ods|npz|gdb|osm|pbf)(\.gz)?$",
    re.I,
)
# Hidden files, sidecars, and all but one of the files that each open an Esri grid.
_NO_DATASET = re.compile(r"(^|/)(\.|__MACOSX)|(/|\.(ovr|aux|msk|rrd|xml|hdr|prj|dbf|pdf|gri)|(?<!hdr)\.adf)$", re.I)
_TAR_ENDINGS = (".tar", ".tar.gz", ".tgz")
_WEB_DRIVERS = {"WMS", "WMTS", "WCS", "HTTP", "EEDAI", "DAAS", "PLMOSAIC", "OGCAPI", "NGW", "STACIT", "STACTA"}


def layer_setting(layer: Layer, setting: str) -> str:
    """Return the words that tell the user where to write a setting of the layer, such as `classes = true`."""
    return f'`{layer.name} = {{ file = "…", {setting} }}` under [inputs.layers] in a --config file'


def _open(source: str) -> Any:
    """Open a GDAL dataset with any driver but those of web services, whose content could change unnoticed."""
    import rasterio

    with rasterio.Env() as gdal:
        left_out = _WEB_DRIVERS if ".xyz" in source.lower() else {*_WEB_DRIVERS, "XYZ"}  # It claims tables of points.
        drivers = [name for name in gdal.drivers() if name not in left_out]
        return rasterio.io.DatasetReader(source, driver=drivers)


def _archive_members(path: Path, stack: ExitStack) -> dict[str, str] | None:
    """Return the GDAL path of each file in a zip, a tar or a folder by its name, or None if `path` is none of those."""
    if path.is_dir() and path.suffix.lower() != ".zarr":
        return {name: f"{path}/{name}" for name in files.walk(str(path))}
    if path.name.lower().endswith(_TAR_ENDINGS):
        with tarfile.open(path) as tar:
            names = [member.name.removeprefix("./") for member in tar if member.isfile()]
        return {name: f"/vsitar/{path}/{name}" for name in names}
    if not (path.is_file() and files.read(str(path), limit=4) == b"PK\x03\x04"):
        return None
    with zipfile.ZipFile(path) as archive:
        members = {name: f"/vsizip/{{{path}}}/{name}" for name in archive.namelist()}
        # The NetCDF library cannot read from an archive on macOS or in a container.
        for name in filter(lambda name: name.lower().endswith((".nc", ".nc4")), members):
            refuse_zip_bomb(path, path.name)
            members[name] = archive.extract(name, stack.enter_context(tempfile.TemporaryDirectory()))
    return members


def has_grid(raster: Any) -> bool:
    """Whether the raster says where its pixels lie. GDAL gives an identity or an empty transform if it does not."""
    return not (raster.transform.is_identity or raster.transform.is_degenerate)


def _grids(source: str) -> dict[str, tuple[str, bool]]:
    """Return the GDAL path of each variable or table in a dataset by its name, and whether it is georeferenced."""
    with _open(source) as raster:
        if raster.count:
            name = raster.tags(1).get("NETCDF_VARNAME") or raster.tags().get("IDENTIFIER") or ""
            return {name: (source, has_grid(raster))}
        parts = [part for key, part in raster.tags(ns="SUBDATASETS").items() if key.endswith("_NAME")]
    found = {}
    for part in parts:
        with suppress(OSError), _open(part) as raster:
            found[part.rpartition(":")[2].strip('/"')] = part, has_grid(raster)
    return found


def _rasters(path: Path, stack: ExitStack) -> dict[str, str]:
    """Return the GDAL path of each raster at `path`, by the name that `Layer.layer` chooses it with."""
    members = _archive_members(path, stack)
    if members is None:
        found = _grids(f"/vsigzip/{path}" if path.suffix.lower() == ".gz" else str(path))
        # The bounds of a NetCDF file's axes are grids too, but have no place on Earth.
        placed = {name: source for name, (source, is_placed) in found.items() if is_placed}
        return placed or {name: source for name, (source, _) in found.items()}
    rasters = dict[str, str]()
    for member in members:
        if _NO_DATASET.search(member) or _VECTOR_OR_TABLE.search(member):
            continue
        with suppress(OSError):
            placed = {name: source for name, (source, is_placed) in _grids(members[member]).items() if is_placed}
            rasters |= {f"{member}:{name}" if len(placed) > 1 else member: source for name, source in placed.items()}
    return rasters


def _has_vectors(path: Path, stack: ExitStack) -> bool:
    members = _archive_members(path, stack)
    if members:
        return any(name.lower().endswith((".shp", ".geojson", ".gdbtable", ".fgb")) for name in members)
    if path.suffix.lower() != ".gpkg":
        return False
    import pyogrio

    with suppress(RuntimeError):
        return any(kind for _, kind in pyogrio.list_layers(path))
    return False


def is_raster(uri: str, layer: str | None = None) -> bool:
    """Whether a file is read as a raster. One that also holds shapes is, only if `layer` names one of its rasters."""
    if _VECTOR_OR_TABLE.search(uri):
        return False
    if not files.is_folder(uri) and sidecars.is_raster(uri, files.read(uri, limit=sidecars.HEAD_BYTES)):
        return True
    with datasets.local_copy(uri) as path, warnings.catch_warnings(action="ignore"), ExitStack() as stack:
        try:
            if _has_vectors(path, stack):
                return layer is not None and layer in _rasters(path, stack)
            return bool(_rasters(path, stack))
        except (OSError, EOFError, zipfile.BadZipFile, tarfile.TarError):
            return False


def _choose(rasters: dict[str, str], layer: Layer) -> str:
    if not rasters:
        raise GarnerError(f"{layer.file} holds no raster that is placed on the Earth. Save the data as a GeoTIFF.")
    if layer.layer is None and len(rasters) > 1:
        raise GarnerError(
            f"{layer.file} holds {len(rasters):,} rasters: {', '.join(list(rasters)[:30])}. Choose one with "
            + layer_setting(layer, f'layer = "{next(iter(rasters))}"')
            + ", or join tiles with `gdalbuildvrt`."
        )
    if layer.layer is not None and layer.layer not in rasters:
        fix = did_you_mean(layer.layer, rasters) if any(rasters) else "It is one raster: choose bands with `columns`."
        raise GarnerError(f"{layer.file} has no layer {layer.layer!r}. {fix}")
    return rasters[layer.layer or next(iter(rasters))]


@contextmanager
def open_raster(layer: Layer) -> Iterator[Any]:
    """Yield the layer's raster as a rasterio dataset, and turn GDAL's errors within the block into messages."""
    import rasterio

    from garner_ray.stages.inputs.rasters.s3 import open_tiff_on_s3

    # GDAL would turn a global GRIB grid to start at 180° west, and can shift it by half a pixel in doing so.
    gdal = rasterio.Env(GRIB_ADJUST_LONGITUDE_RANGE="NO")
    try:
        with warnings.catch_warnings(action="ignore"), gdal, ExitStack() as stack:
            if files.is_s3(layer.file) and not layer.layer and layer.file.lower().endswith((".tif", ".tiff")):
                yield stack.enter_context(open_tiff_on_s3(layer.file))
            else:
                path = stack.enter_context(datasets.local_copy(layer.file))
                yield stack.enter_context(_open(_choose(_rasters(path, stack), layer)))
    except (rasterio.errors.RasterioError, zipfile.BadZipFile) as error:
        raise GarnerError(
            f"Cannot read {layer.file} as a raster: {first_line(error.__cause__ or error)} "
            "Check that the file is whole, or save it as a GeoTIFF."
        ) from None
