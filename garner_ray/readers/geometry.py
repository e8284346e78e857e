"""Gives a plain table its shapes, from WKT, WKB, GeoJSON or coordinates, and converts them to and from degrees."""

import tempfile
from collections.abc import Hashable
from pathlib import Path
from typing import Any

import geopandas as gpd
import numpy as np
import pandas as pd
import pyarrow as pa
import pyogrio
import shapely
from pyproj import CRS, Transformer
from pyproj.exceptions import CRSError, ProjError

from garner_ray.arrays import Array
from garner_ray.errors import GarnerError
from garner_ray.readers import columns
from garner_ray.readers.formats import Bounds
from garner_ray.readers.unknown import NO_NUMBER

_CURVES = "CURVE|CIRCULAR|SURFACE"
# Reprojection moves the middle of such an edge by centimetres. No real outline is long enough to need more of them.
_LONGEST_EDGE_M = 1000
_MOST_EDGES = 1_000_000
# A local projection can fold a wider box onto itself.
_WIDEST_PROJECTED_DEGREES = 20


def _as_text(column: pd.Series) -> pd.Series:
    if column.dtype == object:
        column = column.map(lambda cell: cell.hex() if isinstance(cell, bytes) else cell)
    return column.astype("string[pyarrow]")


def geometry_column(frame: pd.DataFrame) -> Hashable | None:
    """Return the name of the column that holds shapes, whatever it is called. Of several, one with a usual name."""
    found = {}
    for name, column in frame.select_dtypes(["object", "string"]).items():
        if any(map(columns.is_geometry, _as_text(column.dropna().head(20)))):
            found[columns.plain_name(name)] = name
    return found[columns.find(found, columns.GEOMETRY) or next(iter(found))] if found else None


def _straightened(curves: pd.Series) -> Array:
    """Parse WKT with curves, which Shapely lacks, and which GDAL turns into lines."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "curves.csv")
        curves.rename("WKT").to_csv(path)
        return np.asarray(shapely.from_wkb(pyogrio.raw.read(path)[2]))


def _from_text(column: pd.Series) -> tuple[Array, Array, list[int]]:
    """Return a column's shapes, whether each cell is blank, and the SRIDs that precede any WKT."""
    text = _as_text(column).str.strip().fillna("")
    named = text[text.str.match("(?i)SRID=")].str.extract("([0-9]+)")[0].astype(int)
    text = text.str.replace(r"^(?:(?i:SRID)=[0-9]+;|\\x|0x)", "", regex=True)
    is_json, is_wkb = (np.asarray(text.str.startswith(start), bool) for start in ("{", "0"))
    is_curved = np.asarray(text.str.contains(_CURVES), bool) & ~is_json
    is_blank = np.asarray(text.str.lower().str.fullmatch(f"(?:{NO_NUMBER})?"), bool)
    shapes = np.full(len(text), None, object)
    is_wkt = ~(is_json | is_wkb | is_curved | is_blank)
    for which, parse in ((is_json, shapely.from_geojson), (is_wkb, shapely.from_wkb), (is_wkt, shapely.from_wkt)):
        shapes[which] = parse(text[which].to_numpy(object), on_invalid="ignore")
    if is_curved.any():
        shapes[is_curved] = _straightened(text[is_curved])
    return shapes, is_blank, named.tolist()


def _parsed(column: pd.Series, label: str) -> tuple[Array, int]:
    """Return the shapes that a column holds, and the EPSG code that PostGIS's extended forms name, or 0."""
    if pd.api.types.infer_dtype(column) == "bytes":
        cells = column.to_numpy(object, na_value=None)
        shapes = shapely.from_wkb(cells, on_invalid="ignore")
        is_blank = ~cells.astype(bool)
        named = list[int]()
    else:
        shapes, is_blank, named = _from_text(column)
    unreadable = column[shapely.is_missing(shapes) & ~is_blank]
    if len(unreadable):
        cell = _as_text(unreadable).iloc[0]
        cause = "A spreadsheet cuts off long cells: use the original file" if len(cell) > 250 else "Correct or empty it"
        raise GarnerError(f"{label}, column {column.name}: {cell[:60]!r} is not a whole shape. {cause}.")
    codes = {*named, *shapely.get_srid(shapes).tolist()} - {0, -1}
    if len(codes) > 1:
        raise GarnerError(f"{label} mixes the SRIDs {sorted(codes)}. Transform its shapes to one.")
    return shapes, max(codes, default=0)


def _fit_degrees(shapes: Array) -> Array:
    west, south, east, north = shapely.bounds(shapes).T
    return np.asarray((west >= -360) & (east <= 360) & (south >= -90) & (north <= 90))


def to_degrees(shapes: gpd.GeoSeries) -> gpd.GeoSeries:
    """Reproject shapes to WGS 84. A polygon's long edges get more vertices first, since they bend in degrees."""
    found = shapes.to_numpy().copy()
    step = _LONGEST_EDGE_M / shapes.crs.axis_info[0].unit_conversion_factor
    perimeters = shapely.length(found)
    is_long = (shapely.get_dimensions(found) == 2) & (step < perimeters) & (perimeters < _MOST_EDGES * step)
    if shapes.crs.is_projected:
        found[is_long] = shapely.segmentize(found[is_long], step)
    return gpd.GeoSeries(found, shapes.index, shapes.crs, name=shapes.name).to_crs(4326)


def projected_bounds(bounds: Bounds, crs: Any) -> Bounds | None:
    """Return `bounds` transformed from degrees to `crs`, or None if no box there is sure to contain them."""
    if crs is None or CRS(crs).equals(4326, ignore_axis_order=True):
        return bounds
    if max(bounds[2] - bounds[0], bounds[3] - bounds[1]) > _WIDEST_PROJECTED_DEGREES:
        return None
    try:
        box = Transformer.from_crs(4326, crs, always_xy=True).transform_bounds(*bounds)
    except ProjError:
        return None
    west, south, east, north = box
    return box if np.isfinite(box).all() and west < east and south < north else None


def _are_projected(shapes: Array) -> bool:
    """Whether most of the shapes lie beyond the range of degrees."""
    return bool(_fit_degrees(shapes).sum() < (shapely.get_num_coordinates(shapes) > 0).sum() / 2)


def _coordinates(column: pd.Series) -> Array:
    return columns.degrees(pa.chunked_array([pa.array(_as_text(column))]).cast(pa.string()))


def _points(frame: pd.DataFrame) -> Array | None:
    """Return a point for each row, or None if there are no columns of coordinates. A row at 0, 0 has no point."""
    names = {columns.plain_name(name): name for name in frame}
    lon_name = columns.find(names, columns.LON)
    lat_name = columns.find(names, columns.LAT)
    if not (lon_name and lat_name):
        return None
    x = _coordinates(frame[names[lon_name]])
    y = _coordinates(frame[names[lat_name]])
    points: Array = shapely.points(x, y)
    points[~(np.isfinite(x) & np.isfinite(y)) | ((x == 0) & (y == 0))] = None
    return points


def with_geometry(frame: pd.DataFrame, label: str, prj: Path | None = None) -> pd.DataFrame:
    """Return a table as a GeoDataFrame without a CRS, or unchanged if it is one or has no shapes or coordinates.

    The shapes are turned into degrees if they name their CRS, or if `prj`, the table's `.prj` file, does. The
    result's `attrs` say that it `is_table`, so that its coordinates are not also taken for values.
    """
    if isinstance(frame, gpd.GeoDataFrame):
        return frame
    shapes = None
    code = 0
    name = geometry_column(frame)
    if name is not None:
        shapes, code = _parsed(frame[name], label)
    # GeoPandas writes projected points with no CRS, often beside their longitudes and latitudes.
    is_unplaced = shapes is not None and not (code or prj) and _are_projected(shapes)
    if shapes is None or (is_unplaced and (shapely.get_dimensions(shapes) <= 0).all()):
        points = _points(frame)
        shapes = shapes if points is None else points
    if shapes is None:
        return frame
    try:
        crs = CRS(code) if code else CRS(prj.read_text("utf-8-sig", "replace")) if prj else None
    except CRSError:
        raise GarnerError(f"{label} names a CRS that is not known. Correct its SRID or its .prj file.") from None
    # A projected `.prj` beside a table in degrees belongs to a Shapefile of the same name.
    if crs and (code or crs.is_geographic or _are_projected(shapes)):
        shapes = to_degrees(gpd.GeoSeries(shapes, crs=crs)).to_numpy()
    if not _are_projected(shapes):  # A few stray points are codes such as -999, and no sign of a wrong CRS.
        shapes = shapes.copy()
        shapes[~_fit_degrees(shapes) & (shapely.get_dimensions(shapes) == 0)] = None
    kept = frame.drop(columns=[name, "geometry"], errors="ignore")
    located = gpd.GeoDataFrame(kept, geometry=gpd.GeoSeries(shapes, kept.index))
    located.attrs = frame.attrs | {"is_table": True}
    return located


def as_geodataframe(frame: pd.DataFrame) -> gpd.GeoDataFrame:
    """Return a GeoDataFrame unchanged, and a plain frame as one in which no row has a shape."""
    if isinstance(frame, gpd.GeoDataFrame):
        return frame
    return gpd.GeoDataFrame(frame.drop(columns="geometry", errors="ignore"), geometry=np.full(len(frame), None))


def with_lon_lat(frame: gpd.GeoDataFrame) -> pd.DataFrame:
    """Return the frame with `lon` and `lat` columns in place of its geometry, which must be in degrees."""
    points = frame.representative_point()
    replaced = [name for name in frame if columns.plain_name(name) in ("lon", "lat")]
    lon = points.x.mask(points.x > 180, points.x - 360)
    return pd.DataFrame(frame.drop(columns=[frame.geometry.name, *replaced])).assign(lon=lon, lat=points.y)
