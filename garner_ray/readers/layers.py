"""Reads a GIS layer, or a table with shapes or coordinates, into WGS 84: whole, within some bounds, or in batches."""

import re
import tarfile
import warnings
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any, Literal, NamedTuple

import ftfy
import geopandas as gpd
import numpy as np
import pandas as pd
import pyarrow as pa
import pyogrio
import shapely
from pyproj import CRS, Transformer
from pyproj.exceptions import ProjError
from shapely.errors import ShapelyError

from garner_ray.errors import GarnerError, did_you_mean, first_line
from garner_ray.readers import columns, geoparquet
from garner_ray.readers.archives import datasets, is_workbook, unpacked
from garner_ray.readers.formats import RASTER_ADVICE, Bounds
from garner_ray.readers.geometry import to_degrees, with_geometry, without_shapes
from garner_ray.readers.geoparquet import BATCH_ROWS, EXACT_INTEGERS
from garner_ray.readers.rows import ENCODING_ADVICE, Reading
from garner_ray.readers.tables import as_frame, is_layer, sidecar, table_chunks

Shape = Literal["Point", "LineString", "Polygon"] | None
"""The geometry type to look for among a file's layers. None accepts any type."""

_UNDECLARED_ENCODING = (".csv", ".tsv", ".mif", ".tab")
_GEOMETRY_IN_TEXT = {"GEOM_POSSIBLE_NAMES": "wkt,geometry,geom,the_geom,shape,wkb_geometry", "KEEP_GEOM_COLUMNS": "NO"}
# A local projection can fold a wider box onto itself.
_WIDEST_PROJECTED_DEGREES = 20
_BUILT_IN_ERRORS = (RuntimeError, ValueError, OSError, TypeError, EOFError)  # GDAL and pyogrio raise these.


class _Layer(NamedTuple):
    """The path and the keyword arguments with which pyogrio opens one layer."""

    source: str
    options: dict[str, Any]


def gdal_opens(path: Path, label: str) -> bool:
    """Whether GDAL knows a file as vector data. Raise an error if it knows it only as a raster."""
    with warnings.catch_warnings(action="ignore"):
        with suppress(*_BUILT_IN_ERRORS):
            if len(pyogrio.list_layers(path)):
                return True
        import rasterio

        # GDAL's XYZ driver takes any table of coordinates for a raster.
        with suppress(*_BUILT_IN_ERRORS), rasterio.open(path) as raster:
            if raster.driver != "XYZ":
                raise GarnerError(f"{label} is a raster, not a table or a layer of shapes. {RASTER_ADVICE}")
    return False


def _choose_layer(path: Path, label: str, shape: Shape, layer: str | None, setting: str) -> _Layer:
    sources = datasets(path, label)
    if path.suffix.lower() == ".gpkg":  # It may hold a raster alone.
        gdal_opens(path, label)
    found = [(source, str(name), kind or "") for source in sources for name, kind in pyogrio.list_layers(source)]
    # Folders of an archive may hold layers of one name.
    is_repeated = len({name for _, name, _ in found}) < len(found)
    layers = {f"{Path(one[0]).parent.name}/{one[1]}" if is_repeated else one[1]: one for one in found}
    if layer is not None and layer not in layers:
        raise GarnerError(f"{label} has no layer {layer!r}. {did_you_mean(layer, layers)}")
    fitting = [name for name, (_, _, kind) in layers.items() if kind and (shape or "") in kind] or list(layers)
    if layer is None and (len(fitting) != 1 or len(layers) < len(found)):
        fix = f"Choose one with {setting}." if setting else "Save the right one as a file of its own."
        raise GarnerError(f"{label} has {len(fitting)} layers that could be meant: {', '.join(fitting)}. {fix}")
    source, name, _ = layers[layer or fitting[0]]
    is_text = source.lower().endswith((".csv", ".tsv"))
    return _Layer(source, {"layer": name} | (_GEOMETRY_IN_TEXT if is_text else {}))


def _guess_encoding(opened: _Layer, **options: Any) -> str:
    """Return the encoding that ftfy guesses for a layer that does not declare one, and UTF-8 for any other layer."""
    ending = Path(opened.source.lower()).suffix
    is_bare_shapefile = ending == ".shp" and pyogrio.read_info(opened.source)["encoding"] != "UTF-8"
    if not (is_bare_shapefile or ending in _UNDECLARED_ENCODING):
        return "utf-8"
    # Latin-1 maps each byte to one character, so encoding the text again gives the stored bytes.
    meta, _, _, stored = pyogrio.raw.read(opened.source, **opened.options, encoding="ISO-8859-1", **options)
    cells = chain(meta["fields"], *(column for column in stored if column.dtype == object))
    return ftfy.guess_bytes("\n".join(map(str, cells)).encode("latin-1") + b"\n")[1].removeprefix("sloppy-")


def _gdal_frame(opened: _Layer, label: str, encoding: str | None, **options: Any) -> Any:
    """Read a layer with GDAL. Arrow is faster and keeps long ids exact, but handles only UTF-8 and no curves."""
    read = partial(pyogrio.read_dataframe, opened.source, **opened.options, **options)
    used = encoding or _guess_encoding(opened, **options)
    if encoding or not used.startswith("utf-8"):
        frame = read(encoding=used)
        note = f"{label} is read as {used}. If that is wrong, {ENCODING_ADVICE}."
        frame.attrs["notes"] = [] if encoding else [note]
        return frame
    try:
        frame = read(use_arrow=True, arrow_to_pandas_kwargs=EXACT_INTEGERS)
    except NotImplementedError:
        return read()
    for _, column in frame.select_dtypes("string").items():
        pa.array(column).validate(full=True)
    return frame


@contextmanager
def _explaining_errors(label: str) -> Iterator[None]:
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    except (*_BUILT_IN_ERRORS, ShapelyError, pa.ArrowException, tarfile.TarError) as error:
        is_encoding = re.search("utf-?8|codec", str(error), re.IGNORECASE)
        fix = f"If it is not UTF-8, {ENCODING_ADVICE}" if is_encoding else "Check that the file is whole"
        raise GarnerError(
            f"Cannot read {label} as a GIS layer: {first_line(error)} {fix}, or save it again as a GeoPackage."
        ) from None


def _projected(bounds: Bounds, crs: Any) -> Bounds | None:
    """Return `bounds` transformed from degrees to `crs`, or None if no box there is sure to contain them."""
    if crs is None or CRS(crs).equals(4326, ignore_axis_order=True):
        return bounds
    if max(bounds[2] - bounds[0], bounds[3] - bounds[1]) > _WIDEST_PROJECTED_DEGREES:
        return None
    try:
        west, south, east, north = box = Transformer.from_crs(4326, crs, always_xy=True).transform_bounds(*bounds)
    except ProjError:
        return None
    return box if np.isfinite(box).all() and west < east and south < north else None


def _read_parquet_file(path: Path, label: str, bounds: Bounds | None) -> Any:
    box = bounds and _projected(bounds, geoparquet.read_crs(path, label))
    return geoparquet.read_within(path, label, box) if box else geoparquet.read_whole(path, label)


def _read_with_gdal(opened: _Layer, label: str, encoding: str | None, bounds: Bounds | None) -> Any:
    # No name of a column is needed here, and Latin-1 decodes any.
    info = pyogrio.read_info(opened.source, **opened.options, encoding="ISO-8859-1") if bounds else {}
    box = bounds and info["geometry_type"] and _projected(bounds, info["crs"])
    if not box:
        return _gdal_frame(opened, label, encoding)
    # Through Arrow, GDAL 3.12 returns blank rows when no feature of a FlatGeobuf lies in the box.
    first_in_box = partial(pyogrio.read_bounds, opened.source, **opened.options, bbox=box, max_features=1)
    if info["driver"] == "FlatGeobuf" and not len(first_in_box()[0]):
        return gpd.GeoDataFrame(geometry=[])
    if info["driver"] != "GPKG":
        return _gdal_frame(opened, label, encoding, bbox=box)
    # A GeoPackage returns features in the order of its spatial index, so restore the file's order.
    return _gdal_frame(opened, label, encoding, bbox=box, fid_as_index=True).sort_index().reset_index(drop=True)


def _is_plain_table(path: Path, label: str) -> bool:
    """Whether the table reader is to read a file. GDAL reads a CSV file whose `.csvt` gives its columns' types."""
    return not (is_layer(path, label) or sidecar(path, ".csvt"))


def _has_position(names: Collection[str]) -> bool:
    return bool(columns.find(names, columns.LON) and columns.find(names, columns.LAT))


def _table_batches(
    path: Path, label: str, layer: str | None, encoding: str | None, notes: list[str]
) -> Iterator[gpd.GeoDataFrame]:
    """Yield a text table or a workbook in batches, with its cells as text and its shapes in degrees if it has a CRS."""
    if layer not in (None, path.stem) and not is_workbook(path, label):
        raise GarnerError(f"{label} has no layer {layer!r}: it is one table. Leave the layer's name out.")
    needs = "lon and lat, or a column of WKT, WKB or GeoJSON. Without them it holds no coordinates"
    reading = Reading(label, _has_position, needs, None, encoding, layer, keeps_names=True, warn=notes.append)
    for chunk in table_chunks(path, reading):
        frame = with_geometry(as_frame(chunk), label, sidecar(path, ".prj"))
        yield frame if isinstance(frame, gpd.GeoDataFrame) else without_shapes(frame)


def _read_table(path: Path, label: str, layer: str | None, encoding: str | None, bounds: Bounds | None) -> Any:
    kept = []
    notes = list[str]()
    unplaced = 0
    for batch in _table_batches(path, label, layer, encoding, notes):
        unplaced += batch.geometry.isna().sum()
        kept.append(batch[batch.envelope.intersects(shapely.box(*bounds))] if bounds else batch)
    frame = pd.concat(kept, ignore_index=True)
    frame.attrs = kept[0].attrs | {"notes": notes, "rows_without_a_shape": int(unplaced)}
    return frame


def _read(
    path: Path, label: str, shape: Shape, layer: str | None, setting: str, bounds: Bounds | None, encoding: str | None
) -> Any:
    """Return a GeoDataFrame in the file's own CRS, or a DataFrame if the file has no shapes or coordinates."""
    with _explaining_errors(label), unpacked(path, label, layer) as inner:
        parts = geoparquet.find_parts(inner, label)
        if parts:
            return pd.concat([_read_parquet_file(part, label, bounds) for part in parts])
        if _is_plain_table(inner, label):
            return _read_table(inner, label, layer, encoding, bounds)
        frame = _read_with_gdal(_choose_layer(inner, label, shape, layer, setting), label, encoding, bounds)
        return frame if isinstance(frame, gpd.GeoDataFrame) else with_geometry(frame, label, sidecar(inner, ".prj"))


def _checked(frame: Any, label: str, shape: Shape) -> gpd.GeoDataFrame:
    if not isinstance(frame, gpd.GeoDataFrame) or (frame.geometry.isna() | frame.geometry.is_empty).all():
        raise GarnerError(f"{label} holds no coordinates. Export it again with its {shape or 'own'} geometry.")
    return in_degrees(frame, label).reset_index(drop=not any(frame.index.names))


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
    frame = _read(path, label, shape, layer, setting, bounds, encoding)
    if bounds and not len(frame):
        # A wrong CRS also gives an empty result, so check the coordinates of the first batch.
        batches = scan_layer(path, label=label, shape=shape, layer=layer, encoding=encoding, is_wanted=lambda _: False)
        _checked(next(batches, None), label, shape)
        return frame
    return _checked(frame, label, shape)


def read_rows(path: Path, *, label: str, shape: Shape, encoding: str | None) -> pd.DataFrame:
    """Read a layer as `read_layer` does, but return one without any shapes, such as a `.dbf`, as a plain frame."""
    frame = _read(path, label, shape, None, "", None, encoding)
    if not isinstance(frame, gpd.GeoDataFrame):
        return frame.reset_index(drop=not any(frame.index.names))
    if len(frame) and frame.geometry.isna().all():  # GeoJSON's form of a plain table.
        return pd.DataFrame(frame.drop(columns=frame.geometry.name))
    return _checked(frame, label, shape)


def _gdal_batches(
    opened: _Layer, label: str, encoding: str | None, is_wanted: Callable[[str], bool]
) -> Iterator[gpd.GeoDataFrame]:
    info = pyogrio.read_info(opened.source, **opened.options, encoding=encoding or "ISO-8859-1")
    if encoding or not info["geometry_type"] or info["driver"] == "CSV":  # Arrow's batches need UTF-8 and shapes.
        frame = _gdal_frame(opened, label, encoding)
        frame = frame if isinstance(frame, gpd.GeoDataFrame) else with_geometry(frame, label)
        yield frame if isinstance(frame, gpd.GeoDataFrame) else without_shapes(frame)
        return
    wanted = list(filter(is_wanted, pyogrio.read_info(opened.source, **opened.options)["fields"]))
    done = 0
    options = opened.options | {"columns": wanted, "batch_size": BATCH_ROWS}
    try:
        with pyogrio.open_arrow(opened.source, **options, use_pyarrow=True) as (meta, reader):
            for batch in reader:
                batch.validate(full=True)
                frame = batch.to_pandas(**EXACT_INTEGERS)
                shapes = gpd.GeoSeries.from_wkb(frame.pop(meta["geometry_name"] or "wkb_geometry"), crs=meta["crs"])
                yield gpd.GeoDataFrame(frame, geometry=shapes)
                done += len(batch)
    except (RuntimeError, ValueError):  # The layer has curves, or text that is not UTF-8.
        yield _gdal_frame(opened, label, None, skip_features=done)


def _batches(
    path: Path, label: str, shape: Shape, layer: str | None, encoding: str | None, is_wanted: Callable[[str], bool]
) -> Iterator[gpd.GeoDataFrame]:
    with unpacked(path, label, layer) as inner:
        parts = geoparquet.find_parts(inner, label)
        if parts:
            yield from (batch for part in parts for batch in geoparquet.read_batches(part, label, is_wanted))
        elif _is_plain_table(inner, label):
            yield from _table_batches(inner, label, layer, encoding, [])
        else:
            yield from _gdal_batches(_choose_layer(inner, label, shape, layer, ""), label, encoding, is_wanted)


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
    parts = _batches(path, label, shape, layer, encoding, is_wanted)
    while True:
        with _explaining_errors(label):
            part = next(parts, None)
            if part is None:
                return
        part = part.reset_index(drop=not any(part.index.names))
        yield part[[name for name in part if name == part.geometry.name or is_wanted(name)]]


def in_degrees(frame: gpd.GeoDataFrame, label: str) -> gpd.GeoDataFrame:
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
    west, south, east, north = bounds = frame.total_bounds
    if not (np.isfinite(bounds).all() and west >= -360 and east <= 360 and south >= -90 and north <= 90):
        cause = "has no CRS" if frame.crs is None else "has the wrong CRS"
        raise GarnerError(
            f"{label} {cause}: its coordinates reach ({east:.1f}, {north:.1f}), which are not degrees. "
            "Assign its true CRS, as in `ogr2ogr -a_srs EPSG:27700 fixed.gpkg FILE`, or a table's in a .prj file of "
            "the same name. If they are degrees, longitude and latitude are swapped."
        )
    return frame
