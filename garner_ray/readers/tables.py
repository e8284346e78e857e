"""Turns what a user gives, a file of any format, a frame or an Arrow table, into rows.

| To get | Call |
|---|---|
| Rows with their shapes, if they have any | `read_table` |
| Shapes, which the rows must have | `read_shapes` |
| Columns, with shapes only as `lon` and `lat` | `read_columns`, `read_ids`; `read_chunks` for a large file |

GeoPandas and GDAL are slow to import, so they are imported only once there are shapes.
"""

import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa

from garner_ray.errors import GarnerError
from garner_ray.readers import columns
from garner_ray.readers.archives import unpacked
from garner_ray.readers.formats import Shape
from garner_ray.readers.rows import Reading
from garner_ray.readers.sources import is_layer, local_file, sidecar
from garner_ray.readers.text_tables import as_frame, frame_as_text, parquet_chunks, table_chunks
from garner_ray.store import datasets

if TYPE_CHECKING:
    import geopandas as gpd
    import pandas as pd

_GPX_LAYERS = {b"<trk": "tracks", b"<rte": "routes", b"<wpt": "waypoints"}


@dataclass(frozen=True)
class UserTable:
    """Rows that were read from a file or a frame, with or without shapes."""

    rows: "pd.DataFrame | pa.Table"
    """A GeoDataFrame in WGS 84, a frame without shapes, or a plain file's cells as text under plain names."""
    reading: Reading

    @property
    def shapes(self) -> "gpd.GeoDataFrame | None":
        """The rows as a GeoDataFrame in WGS 84, or None if they have no shapes."""
        import geopandas as gpd

        return self.rows if isinstance(self.rows, gpd.GeoDataFrame) else None

    def as_frame(self) -> "pd.DataFrame":
        """Return the rows as a frame, whose columns keep any types that the source gave them."""
        return as_frame(self.rows) if isinstance(self.rows, pa.Table) else self.rows

    def as_text(self) -> pa.Table:
        """Return the wanted columns as text, under plain names. Each shape is replaced by a `lon` and a `lat` in it."""
        if isinstance(self.rows, pa.Table):
            return self.rows
        from garner_ray.readers.geometry import with_lon_lat

        return frame_as_text(self.rows if self.shapes is None else with_lon_lat(self.rows), self.reading)


def _in_memory(given: object) -> Any:
    """Return an Arrow table as a frame, and anything else unchanged."""
    if not isinstance(given, pa.Table):
        return given
    from garner_ray.readers.geoparquet import EXACT_INTEGERS

    return given.to_pandas(**EXACT_INTEGERS)


def _located(frame: "pd.DataFrame", label: str, prj: Path | None = None) -> "pd.DataFrame":
    """Return a frame as a GeoDataFrame in WGS 84, or unchanged if it has neither shapes nor coordinates."""
    import geopandas as gpd

    from garner_ray.readers.geometry import with_geometry
    from garner_ray.readers.layers import in_degrees

    frame = with_geometry(frame, label, prj)
    return in_degrees(frame, label) if isinstance(frame, gpd.GeoDataFrame) else frame


def _from_layer(path: Path, reading: Reading, shape: Shape) -> UserTable:
    from garner_ray.readers.layers import read_rows

    frame = read_rows(path, label=reading.label, shape=shape, encoding=reading.encoding)
    for note in frame.attrs.get("notes", ()):
        reading.warn(note)
    return UserTable(frame, reading)


def _from_plain_table(path: Path, reading: Reading) -> UserTable:
    from garner_ray.readers.geometry import geometry_column

    text = pa.concat_tables(table_chunks(path, reading))
    frame = as_frame(text)
    prj = sidecar(path, ".prj")
    has_needed_columns = reading.is_header(text.column_names)
    if has_needed_columns and not prj and geometry_column(frame) is None:
        return UserTable(text, reading)
    try:
        return UserTable(_located(frame, reading.label, prj), reading)
    except GarnerError:
        if not has_needed_columns:
            raise
        return UserTable(text, reading)  # Its shapes are cut off or have no CRS, but its ids or coordinates will do.


def _from_frame(frame: "pd.DataFrame", reading: Reading) -> UserTable:
    import geopandas as gpd
    import pandas as pd

    has_named_index = any(name and name not in frame for name in frame.index.names)
    frame = frame.reset_index(drop=not has_named_index)
    if not (isinstance(frame, gpd.GeoDataFrame) and frame.active_geometry_name):
        frame = pd.DataFrame(frame)
        if reading.is_header(set(map(columns.plain_name, frame))):
            return UserTable(frame, reading)
    return UserTable(_located(frame, reading.label), reading)


def read_table(given: object, reading: Reading, shape: Shape = None) -> UserTable:
    """Read a file, a frame or an Arrow table whole. Of a file's several layers, read the one that has this `shape`.

    A plain file has shapes if a column holds them, or if a `.prj` file places its coordinates. A plain frame's columns
    are searched for shapes only if it lacks the columns that `reading` needs.
    """
    if not isinstance(given, str | os.PathLike):
        return _from_frame(_in_memory(given), reading)
    with local_file(given) as (source, _), unpacked(source, reading.label) as path:
        return _from_layer(path, reading, shape) if is_layer(path, reading.label) else _from_plain_table(path, reading)


def _gpx_layer(path: Path) -> str | None:
    """Return the layer of a GPX file that has content. GDAL lists all five, also the empty ones."""
    text = path.read_bytes()
    return next((name for tag, name in _GPX_LAYERS.items() if tag in text), None)


def _shapes_as_frame(given: Any) -> "pd.DataFrame | None":
    """Return a frame, a series, a list of shapes or one shape as a frame, and None for anything else."""
    import geopandas as gpd
    import pandas as pd
    import shapely

    if isinstance(given, pd.DataFrame):
        return given
    if isinstance(given, gpd.GeoSeries):
        return gpd.GeoDataFrame(geometry=given)
    listed = list(given) if isinstance(given, Iterable) else [given]
    shapes = np.array(listed, dtype=object).ravel()
    if not shapely.is_valid_input(shapes).all():
        return None
    return gpd.GeoDataFrame(geometry=shapes, index=given.index if isinstance(given, pd.Series) else None)


def read_shapes(
    given: object,
    layer: str | None = None,
    encoding: str | None = None,
    *,
    shape: Shape = None,
    setting: str = "--layer",
    label: str = "The frame of shapes",
) -> "gpd.GeoDataFrame":
    """Return a file, a frame, an Arrow table or Shapely's shapes as a GeoDataFrame in WGS 84, with the given index.

    Shapes without a CRS are taken to be in degrees. Of a file's several layers, `layer` or else `shape` chooses one.
    In error messages, `setting` is the option that names a layer, and `label` stands for shapes in memory.
    """
    import geopandas as gpd

    from garner_ray.readers.layers import read_layer

    if isinstance(given, str | os.PathLike):
        with local_file(given) as (path, uri):
            if layer is None and path.suffix.lower() == ".gpx":
                layer = _gpx_layer(path)
            return read_layer(path, label=uri, shape=shape, layer=layer, setting=setting, encoding=encoding)
    if layer or encoding:
        raise GarnerError("layer and encoding apply to a file, and these shapes are in memory. Leave them out.")
    frame = _shapes_as_frame(_in_memory(given))
    if frame is not None:
        frame = _located(frame, label)
    if not isinstance(frame, gpd.GeoDataFrame):
        raise GarnerError(
            "These are no shapes. Give a file, a GeoDataFrame, a frame with lon and lat, or Shapely's shapes."
        )
    return frame


def _with_positions(chunk: pa.Table, reading: Reading, prj: Path | None = None) -> pa.Table:
    """Return a chunk with `lon` and `lat` from its shapes, if it needs them, or in degrees if `prj` names a CRS."""
    if reading.is_header(chunk.column_names) and not prj:
        return chunk
    from garner_ray.readers.geometry import with_geometry

    return UserTable(with_geometry(chunk.to_pandas(), reading.label, prj), reading).as_text()


def local_chunks(path: Path, reading: Reading) -> Iterator[pa.Table]:
    """Yield the wanted columns of a table or a GIS layer in batches, under plain names. Shapes give `lon` and `lat`."""
    with unpacked(path, reading.label) as inner:
        if is_layer(inner, reading.label):
            yield _from_layer(inner, reading, "Point").as_text()
            return
        for chunk in table_chunks(inner, reading):
            yield _with_positions(chunk, reading, sidecar(inner, ".prj"))


def read_chunks(uri: str, reading: Reading, row_groups: Sequence[int] | None = None) -> Iterator[pa.Table]:
    """Yield batches of a local or S3 table, as `local_chunks` does. `row_groups` selects parts of a Parquet file."""
    if row_groups is not None:
        for chunk in parquet_chunks(uri, reading, row_groups):
            yield _with_positions(chunk, reading)
        return
    with datasets.local_copy(uri) as path:
        yield from local_chunks(path, reading)


def _file_columns(path: Path, label: str, spellings: Sequence[str], needs: str) -> "pd.DataFrame":
    reading = Reading(label, lambda names: bool(columns.find(names, spellings)), needs)
    return pa.concat_tables(local_chunks(path, reading)).to_pandas()


def _frame_columns(given: object) -> "pd.DataFrame | None":
    import pandas as pd

    frame = _in_memory(given)
    return pd.DataFrame(frame).rename(columns=columns.plain_name) if isinstance(frame, pd.DataFrame) else None


def read_columns(given: object, spellings: Sequence[str], needs: str) -> "pd.DataFrame | None":
    """Return a file, a frame or an Arrow table as a frame with plain column names, and None for anything else.

    A file's cells are text, and its header is the first row that has one of `spellings`. `needs` lists those in words,
    for the error if no row does.
    """
    if not isinstance(given, str | os.PathLike):
        return _frame_columns(given)
    with local_file(given) as (path, uri):
        return _file_columns(path, uri, spellings, needs)


def read_ids(given: object, column: str) -> "pd.Series | None":
    """Return the filled cells of `column` in a plain file, a frame or an Arrow table.

    Return None for anything that lacks the column, and for a GIS layer, which is to be read for its shapes.
    """
    name = columns.plain_name(column)
    if isinstance(given, str | os.PathLike):
        with local_file(given) as (path, uri):
            if is_layer(path, uri):
                return None
            frame = _file_columns(path, uri, [name, *columns.GEOMETRY], f"{column} or geometry")
    else:
        frame = _frame_columns(given)
    return frame[name].dropna() if frame is not None and name in frame else None
