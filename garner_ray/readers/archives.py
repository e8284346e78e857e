"""Finds the GIS datasets or the table inside an archive, a compressed file or a folder."""

import bz2
import gzip
import lzma
import re
import tarfile
import tempfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path, PurePosixPath
from typing import Any

from garner_ray.errors import GarnerError, first_line
from garner_ray.readers import formats
from garner_ray.store import files, sidecars

_DATASET = re.compile(
    r"(.*?\.(gdb(?=/)|(shp|gpkg|geojson[ls]?|topojson|fgb|gml|kml|gpx|tab|mif|sqlite|dxf)$))", re.IGNORECASE
)
# A later group counts only if there is no file of an earlier one, since it may be a README or metadata.
_TABLE_ENDINGS = ((".csv", ".tsv", ".psv", ".xlsx", ".jsonl", ".ndjson", ".parquet"), (".json",), (".txt",))
_TARS = (".tar", ".tar.gz", ".tgz")
_DECOMPRESSORS: dict[str, Callable[[Path], Any]] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}
_DAMAGED = (OSError, EOFError, RuntimeError, zlib.error, lzma.LZMAError, tarfile.TarError, zipfile.BadZipFile)


def _members(path: Path, label: str) -> tuple[str, list[str]]:
    """Return GDAL's path for an archive or a folder, and its files that are not hidden. Any other file has none."""
    root = str(path)
    names = []
    if path.is_dir():
        names = [] if path.suffix.lower() == ".gdb" else list(files.walk(str(path)))
    elif formats.sniff(path, label) == "zip":
        formats.refuse_zip_bomb(path, label)
        with zipfile.ZipFile(path) as archive:
            root = f"/vsizip/{{{path}}}"
            names = archive.namelist()
    elif path.name.lower().endswith(_TARS):
        with tarfile.open(path) as tar:
            root = f"/vsitar/{path}"
            names = [member.name for member in tar if member.isfile()]
    return root, [name for name in names if not re.search(r"(^|/)(\.[^/]|__MACOSX)", name)]


def datasets(path: Path, label: str) -> list[str]:
    """Return the GDAL paths of the datasets at `path`. GDAL itself searches only an archive's or folder's top."""
    root, names = _members(path, label)
    matches = filter(None, map(_DATASET.match, names))
    found = sorted({match[1].removeprefix("./") for match in matches})
    if found:
        return [f"{root}/{name}" for name in found]
    rasters = [name for name in names if sidecars.is_raster(name, b"")]
    if rasters:
        raise GarnerError(f"{label} holds the raster {rasters[0]}, and no shapes or table. {formats.RASTER_ADVICE}")
    return [str(path)]


def is_workbook(path: Path, label: str) -> bool:
    """Whether a file is an xlsx workbook, which is a zip archive too."""
    return path.is_file() and "xl/workbook.xml" in _members(path, label)[1]


def _table_files(names: list[str], label: str, layer: str | None) -> list[str]:
    """Return the one table among an archive's files, followed by its sidecars, or [] if GDAL is to read them."""
    groups = ([name for name in names if name.lower().endswith(endings)] for endings in _TABLE_ENDINGS)
    tables = [name for name in next(filter(None, groups), []) if layer in (None, PurePosixPath(name).stem)]
    is_beside_a_raster = any(sidecars.is_raster(name, b"") for name in names)
    if not tables or any(map(_DATASET.match, names)) or (is_beside_a_raster and tables[0].endswith((".json", ".txt"))):
        return []
    if len(tables) > 1:
        raise GarnerError(f"{label} holds {len(tables)} tables: {', '.join(tables[:10])}. Give one of them by itself.")
    beside = [f"{tables[0].rpartition('.')[0]}{ending}".lower() for ending in (".prj", ".csvt")]
    return [tables[0], *(name for name in names if name.lower() in beside)]


def _copy(source: Any, target: Path, label: str) -> Path:
    with source, target.open("wb") as file:
        while block := source.read(1 << 20):
            file.write(block)
            if file.tell() > formats.MAX_UNPACKED_BYTES:
                raise GarnerError(f"{label} unpacks to more than {formats.MAX_UNPACKED_BYTES >> 30} GiB. Unpack it.")
    return target


def _unpack(path: Path, label: str, layer: str | None, stack: ExitStack) -> Path:
    def temporary(name: str) -> Path:
        return Path(folder, PurePosixPath(name).name)

    is_tar = path.name.lower().endswith(_TARS)
    decompress = _DECOMPRESSORS.get(path.suffix.lower())
    names = _members(path, label)[1]
    if path.is_dir():
        is_parquet = any(name.endswith("parquet") for name in names)  # Its files are the parts of one table.
        found = [] if is_parquet else _table_files(names, label, layer)
        return path / found[0] if found else path
    is_compressed = decompress and not is_tar and not formats.is_osm(formats.sniff(path, label))
    found = [] if is_compressed else _table_files(names, label, layer)
    if not (is_compressed or found):
        return path
    folder = stack.enter_context(tempfile.TemporaryDirectory())
    if decompress and is_compressed:
        return _unpack(_copy(decompress(path), temporary(path.stem), label), label, layer, stack)
    archive: Any = stack.enter_context((tarfile.open if is_tar else zipfile.ZipFile)(path))
    open_member = archive.extractfile if is_tar else archive.open
    table, *_ = (_copy(open_member(name), temporary(name), label) for name in found)
    return table


@contextmanager
def unpacked(path: Path, label: str, layer: str | None = None) -> Iterator[Path]:
    """Yield the file to read: a temporary copy of what is compressed or of an archive's table, or else `path`.

    `layer` chooses among several tables, by name without the extension. GDAL reads GIS datasets in their archives.
    """
    with ExitStack() as stack:
        try:
            found = _unpack(path, label, layer, stack)
        except _DAMAGED as error:
            raise GarnerError(f"Cannot unpack {label}: {first_line(error)}. Check that the file is whole.") from None
        formats.refuse_other_format(found, label)
        yield found
