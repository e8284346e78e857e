"""Reads a GIS layer into WGS 84."""

import warnings
from pathlib import Path
from typing import Any, Literal

import geopandas as gpd
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pyogrio
from shapely.errors import ShapelyError

from garner_ray.errors import GarnerError, did_you_mean, first_line
from garner_ray.tables.formats import refuse_zip_bomb, sniff

Shape = Literal["Point", "LineString", "Polygon"]


def _choose_layer(path: Path, label: str, shape: Shape, layer: str | None, setting: str) -> str:
    kinds = {str(name): kind or "" for name, kind in pyogrio.list_layers(path)}
    if layer is not None:
        if layer not in kinds:
            raise GarnerError(f"{label} has no layer {layer!r}. {did_you_mean(layer, kinds)}")
        return layer
    fitting = [name for name, kind in kinds.items() if shape in kind] or list(kinds)
    if len(fitting) != 1:
        fix = f"Choose one with --set {setting}=NAME." if setting else "Save the right one as a file of its own."
        raise GarnerError(f"{label} has {len(fitting)} layers that could be meant: {', '.join(fitting)}. {fix}")
    return fitting[0]


def _read_parquet(path: Path, to_pandas: dict[str, Any]) -> gpd.GeoDataFrame:
    schema = pq.read_schema(path)
    if b"geo" in (schema.metadata or {}) or "geometry" not in schema.names:
        return gpd.read_parquet(path, to_pandas_kwargs=to_pandas)
    # Spark and DuckDB can write the geometry as plain WKB.
    frame = pq.read_table(path).to_pandas(**to_pandas)
    return gpd.GeoDataFrame(frame, geometry=gpd.GeoSeries.from_wkb(frame.pop("geometry")))


def _read(path: Path, label: str, shape: Shape, layer: str | None, setting: str) -> gpd.GeoDataFrame:
    # Nullable types keep a long integer id exact when its column has gaps.
    exact = {"types_mapper": {pa.int64(): pd.Int64Dtype(), pa.int32(): pd.Int32Dtype()}.get}
    file_format = sniff(path, label) if path.is_file() else "folder"
    if file_format == "parquet":
        return _read_parquet(path, exact)
    if file_format == "zip":
        refuse_zip_bomb(path, label)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        chosen = _choose_layer(path, label, shape, layer, setting)
        return pyogrio.read_dataframe(path, layer=chosen, use_arrow=True, arrow_to_pandas_kwargs=exact)


def read_layer(
    path: Path, *, label: str, shape: Shape, layer: str | None = None, setting: str = ""
) -> gpd.GeoDataFrame:
    """`setting` is the name under which the user can choose among several layers."""
    try:
        frame = _read(path, label, shape, layer, setting)
    except (RuntimeError, ValueError, OSError, RecursionError, TypeError, ShapelyError, pa.ArrowException) as error:
        raise GarnerError(
            f"Cannot read {label} as a GIS layer: {first_line(error)} "
            "Check that the file is whole, or save it again as a GeoPackage."
        ) from None
    if not isinstance(frame, gpd.GeoDataFrame) or (frame.geometry.isna() | frame.geometry.is_empty).all():
        raise GarnerError(f"{label} holds no coordinates. Export it again with its {shape} geometry.")
    return in_degrees(frame, label).reset_index(drop=not any(frame.index.names))


def in_degrees(frame: gpd.GeoDataFrame, label: str) -> gpd.GeoDataFrame:
    if frame.crs is not None:
        try:
            frame = frame.to_crs(4326)
        except RuntimeError:
            raise GarnerError(
                f"{label} has the CRS {frame.crs.name!r}, which is not tied to the Earth. Assign its true CRS."
            ) from None
    west, south, east, north = bounds = frame.total_bounds
    if not (np.isfinite(bounds).all() and west >= -360 and east <= 360 and south >= -90 and north <= 90):
        cause = "has no CRS" if frame.crs is None else "has the wrong CRS"
        raise GarnerError(
            f"{label} {cause}: its coordinates reach ({east:.1f}, {north:.1f}), which are not degrees. "
            "Assign its true CRS, as in `ogr2ogr -a_srs EPSG:27700 fixed.gpkg FILE`."
        )
    return frame
