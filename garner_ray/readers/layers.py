"""Reads a GIS layer, or a table with shapes or coordinates, into WGS 84: whole, within some bounds, or in batches."""

import re
import tarfile
import warnings
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import geopandas as gpd
import numpy as np
import pandas as pd
import pyarrow as pa
import shapely
from shapely.errors import ShapelyError

from garner_ray.errors import GarnerError, first_line
from garner_ray.readers import columns, gdal, geoparquet
from garner_ray.readers.archives import is_workbook, unpacked
from garner_ray.readers.formats import Bounds, Shape
from garner_ray.readers.geometry import as_geodataframe, to_degrees, with_geometry
from garner_ray.readers.rows import ENCODING_ADVICE, Reading
from garner_ray.readers.sources import GDAL_ERRORS, is_layer, sidecar
from garner_ray.readers.text_tables import as_frame, table_chunks


class _Layer(Protocol):
    """A layer in one format."""

    def read(self, bounds: Bounds | None) -> pd.DataFrame:
        """Return all features, or at least those that meet `bounds`, in the file's CRS. A plain frame has no shapes."""

    def batches(self, is_wanted: Callable[[str], bool]) -> Iterator[gpd.GeoDataFrame]:
        """Yield every feature in batches, in the file's CRS, with at least the wanted columns."""


def _has_position(names: Collection[str]) -> bool:
    return bool(columns.find(names, columns.LON) and columns.find(names, columns.LAT))


@dataclass(frozen=True)
class _TableLayer:
    """A text table or a workbook as a layer, with its cells as text and its shapes in degrees if it has a CRS."""

    path: Path
    label: str
    sheet: str | None
    encoding: str | None

    def read(self, bounds: Bounds | None) -> pd.DataFrame:
        """Return the rows that meet `bounds`. The `attrs` hold the notes, and the count of rows without a shape."""
        kept = []
        notes = list[str]()
        unplaced = 0
        for batch in self._batches(notes):
            unplaced += batch.geometry.isna().sum()
            kept.append(batch[batch.envelope.intersects(shapely.box(*bounds))] if bounds else batch)
        frame = pd.concat(kept, ignore_index=True)
        frame.attrs = kept[0].attrs | {"notes": notes, "rows_without_a_shape": int(unplaced)}
        return frame

    def batches(self, is_wanted: Callable[[str], bool]) -> Iterator[gpd.GeoDataFrame]:
        """Yield every row in batches, with all columns, since any of them may hold the shapes."""
        return self._batches(notes=[])

    def _batches(self, notes: list[str]) -> Iterator[gpd.GeoDataFrame]:
        if self.sheet not in (None, self.path.stem) and not is_workbook(self.path, self.label):
            raise GarnerError(f"{self.label} has no layer {self.sheet!r}: it is one table. Leave the layer's name out.")
        reading = Reading(
            self.label,
            is_header=_has_position,
            needs="lon and lat, or a column of WKT, WKB or GeoJSON. Without them it holds no coordinates",
            encoding=self.encoding,
            sheet=self.sheet,
            keeps_names=True,
            warn=notes.append,
        )
        for chunk in table_chunks(self.path, reading):
            yield as_geodataframe(with_geometry(as_frame(chunk), self.label, sidecar(self.path, ".prj")))


@contextmanager
def _opened(
    path: Path, *, label: str, shape: Shape, encoding: str | None, layer: str | None = None, setting: str = ""
) -> Iterator[_Layer]:
    """Unpack a file if need be, and yield the reader for its format."""
    with unpacked(path, label, layer) as inner:
        parts = geoparquet.find_parts(inner, label)
        if parts:
            yield geoparquet.ParquetLayer(parts, label)
        elif is_layer(inner, label) or sidecar(inner, ".csvt"):  # GDAL takes a CSV file's column types from that.
            yield gdal.choose_layer(inner, label=label, shape=shape, layer=layer, setting=setting, encoding=encoding)
        else:
            yield _TableLayer(inner, label, sheet=layer, encoding=encoding)


@contextmanager
def _explaining_errors(label: str) -> Iterator[None]:
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    except (*GDAL_ERRORS, ShapelyError, pa.ArrowException, tarfile.TarError) as error:
        is_encoding = re.search("utf-?8|codec", str(error), re.IGNORECASE)
        fix = f"If it is not UTF-8, {ENCODING_ADVICE}" if is_encoding else "Check that the file is whole"
        raise GarnerError(
            f"Cannot read {label} as a GIS layer: {first_line(error)} {fix}, or save it again as a GeoPackage."
        ) from None


def _index_as_columns(frame: pd.DataFrame) -> pd.DataFrame:
    """Number the rows from 0. An index that has a name, as Parquet can store, becomes a column."""
    return frame.reset_index(drop=not any(frame.index.names))


def _checked(frame: Any, label: str, shape: Shape) -> gpd.GeoDataFrame:
    if not isinstance(frame, gpd.GeoDataFrame) or (frame.geometry.isna() | frame.geometry.is_empty).all():
        raise GarnerError(f"{label} holds no coordinates. Export it again with its {shape or 'own'} geometry.")
    return _index_as_columns(in_degrees(frame, label))


def read_layer(
    path: Path,
    *,
    label: str,
    shape: Shape,
    layer: str | None = None,
    setting: str = "",
    bounds: Bounds | None = None,
    encoding: str | None = None,
) -> gpd.GeoDataFrame:
    """Read one layer into WGS 84. `setting` names the option that chooses among layers, for error messages.

    With `bounds`, in degrees, the result has every feature that intersects them, in the file's order. It may have
    others too, or be empty.
    """
    with (
        _explaining_errors(label),
        _opened(path, label=label, shape=shape, encoding=encoding, layer=layer, setting=setting) as opened,
    ):
        frame = opened.read(bounds)
    if bounds and not len(frame):
        # A wrong CRS also gives an empty result, so check the coordinates of the first batch.
        batches = scan_layer(path, label=label, shape=shape, layer=layer, encoding=encoding, is_wanted=lambda _: False)
        _checked(next(batches, None), label, shape)
        return frame
    return _checked(frame, label, shape)


def read_rows(path: Path, *, label: str, shape: Shape, encoding: str | None) -> pd.DataFrame:
    """Read a layer as `read_layer` does, but return one without any shapes, such as a `.dbf`, as a plain frame."""
    with _explaining_errors(label), _opened(path, label=label, shape=shape, encoding=encoding) as opened:
        frame = opened.read(None)
    if not isinstance(frame, gpd.GeoDataFrame):
        return _index_as_columns(frame)
    if len(frame) and frame.geometry.isna().all():  # GeoJSON's form of a plain table.
        return pd.DataFrame(frame.drop(columns=frame.geometry.name))
    return _checked(frame, label, shape)


def scan_layer(
    path: Path,
    *,
    label: str,
    shape: Shape,
    layer: str | None,
    is_wanted: Callable[[str], bool],
    encoding: str | None = None,
) -> Iterator[gpd.GeoDataFrame]:
    """Yield every feature of a layer in batches, with only the wanted columns and in the file's own CRS."""

    def batches() -> Iterator[gpd.GeoDataFrame]:
        with _opened(path, label=label, shape=shape, encoding=encoding, layer=layer) as opened:
            yield from opened.batches(is_wanted)

    parts = batches()
    while True:
        # Not around the `yield`, where it would also silence the caller's warnings.
        with _explaining_errors(label):
            part = next(parts, None)
            if part is None:
                return
        part = _index_as_columns(part)
        yield part[[name for name in part if name == part.geometry.name or is_wanted(name)]]


def in_degrees(frame: gpd.GeoDataFrame, label: str) -> gpd.GeoDataFrame:
    """Return a frame in WGS 84. Raise an error if it has no shapes, or if they lie beyond the range of degrees."""
    if not len(frame):
        raise GarnerError(f"{label} is empty: it has no rows. Check the filter or the query that made it.")
    has_no_geometry = isinstance(frame, gpd.GeoDataFrame) and frame.active_geometry_name not in frame
    if has_no_geometry or (frame.geometry.isna() | frame.geometry.is_empty).all():
        raise GarnerError(f"{label} holds no coordinates: none of its rows has a geometry. Give each its shape.")
    if frame.crs is not None:
        try:
            frame = frame.set_geometry(to_degrees(frame.geometry), crs=4326)
        except RuntimeError:
            raise GarnerError(
                f"{label} has the CRS {frame.crs.name!r}, which is not tied to the Earth. Assign its true CRS."
            ) from None
    bounds = frame.total_bounds
    west, south, east, north = bounds
    if not (np.isfinite(bounds).all() and west >= -360 and east <= 360 and south >= -90 and north <= 90):
        cause = "has no CRS" if frame.crs is None else "has the wrong CRS"
        raise GarnerError(
            f"{label} {cause}: its coordinates reach ({east:.1f}, {north:.1f}), which are not degrees. "
            "Assign its true CRS, as in `ogr2ogr -a_srs EPSG:27700 fixed.gpkg FILE`, or a table's in a .prj file of "
            "the same name. If they are degrees, longitude and latitude are swapped."
        )
    return frame
