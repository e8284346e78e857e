"""Reads GeoParquet, or plain Parquet with shapes or coordinates: whole, within some bounds, or in batches."""

import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import geopandas as gpd
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.dataset as ds
import pyarrow.parquet as pq

from garner_ray.readers.columns import GEOMETRY, LAT, LON, plain_name
from garner_ray.readers.formats import Bounds, sniff
from garner_ray.readers.geometry import as_geodataframe, projected_bounds, with_geometry

# Nullable types keep a long integer id exact when its column has gaps.
EXACT_INTEGERS: dict[str, Any] = {"types_mapper": {pa.int64(): pd.Int64Dtype(), pa.int32(): pd.Int32Dtype()}.get}
BATCH_ROWS = 32_768


def _is_geoparquet(schema: pa.Schema) -> bool:
    return b"geo" in (schema.metadata or {})


def _read_whole(source: Path | pa.BufferReader, label: str) -> Any:
    """Return a GeoDataFrame, or a DataFrame if the file is plain Parquet without shapes or coordinates."""
    if _is_geoparquet(pq.read_schema(source)):
        return gpd.read_parquet(source, to_pandas_kwargs=EXACT_INTEGERS)
    return with_geometry(pq.read_table(source).to_pandas(**EXACT_INTEGERS), label)


def _as_frame(table: pa.Table, label: str) -> gpd.GeoDataFrame:
    """Convert a table through an in-memory file, since GeoPandas decodes GeoParquet's metadata only from files."""
    file = pa.BufferOutputStream()
    pq.write_table(table, file, compression="none", use_dictionary=False)
    return as_geodataframe(_read_whole(pa.BufferReader(file.getvalue()), label))


def _geometry_column(schema: pa.Schema) -> tuple[str, dict[str, list[str]] | None]:
    """Return the geometry column's name, and the fields that hold each row's bounding box, if there are any."""
    geo = json.loads((schema.metadata or {}).get(b"geo", "{}"))
    name = geo.get("primary_column", "geometry")
    return name, geo.get("columns", {}).get(name, {}).get("covering", {}).get("bbox")


def _locating_columns(schema: pa.Schema) -> list[str]:
    """Return the columns that may give the rows' shapes."""
    if _is_geoparquet(schema):
        return [_geometry_column(schema)[0]]
    return [name for name in schema.names if plain_name(name) in (*GEOMETRY, *LON, *LAT)] or list(schema.names)


def _read_within(path: Path, label: str, bounds: Bounds) -> gpd.GeoDataFrame:
    """Read the rows whose bounding boxes intersect `bounds`, which are in the file's CRS."""
    west, south, east, north = bounds
    with pq.ParquetFile(path, buffer_size=1 << 20, pre_buffer=False) as file:
        locating = _locating_columns(file.schema_arrow)
        _, covering = _geometry_column(file.schema_arrow)
        groups = list(range(file.num_row_groups))
        kept = []
        if covering:
            side = {name: pc.field(*field) for name, field in covering.items()}
            meets = (side["xmax"] >= west) & (side["xmin"] <= east) & (side["ymax"] >= south) & (side["ymin"] <= north)
            (fragment,) = ds.dataset(path).get_fragments()
            groups = [group.id for group in fragment.subset(meets).row_groups]
        for batch in file.iter_batches(BATCH_ROWS, row_groups=groups):
            rows = pa.table(batch).filter(meets) if covering else pa.table(batch)
            left, bottom, right, top = _as_frame(rows.select(locating), label).bounds.to_numpy().T
            kept.append(rows.filter((right >= west) & (left <= east) & (top >= south) & (bottom <= north)))
        return _as_frame(pa.concat_tables(kept) if kept else file.schema_arrow.empty_table(), label)


@dataclass(frozen=True)
class ParquetLayer:
    """A layer in one Parquet file, or in several parts."""

    parts: list[Path]
    label: str

    def read(self, bounds: Bounds | None) -> pd.DataFrame:
        """Return the rows in the file's CRS and order: all, or at least those that meet `bounds`, in degrees."""
        return pd.concat([self._read_part(part, bounds) for part in self.parts])

    def batches(self, is_wanted: Callable[[str], bool]) -> Iterator[gpd.GeoDataFrame]:
        """Yield every row in batches, in the file's CRS, with the wanted columns and those that give its shape."""
        for part in self.parts:
            with pq.ParquetFile(part, buffer_size=1 << 20, pre_buffer=False) as file:
                locating = _locating_columns(file.schema_arrow)
                columns = [name for name in file.schema_arrow.names if name in locating or is_wanted(name)]
                for batch in file.iter_batches(BATCH_ROWS, columns=columns):
                    yield _as_frame(pa.table(batch), self.label)

    def _read_part(self, part: Path, bounds: Bounds | None) -> pd.DataFrame:
        if bounds:
            crs = _as_frame(pq.read_schema(part).empty_table(), self.label).crs
            box = projected_bounds(bounds, crs)
            if box:
                return _read_within(part, self.label, box)
        return _read_whole(part, self.label)


def find_parts(path: Path, label: str) -> list[Path]:
    """Return the Parquet file at `path`, or the parts in that folder, as Spark writes them; [] for other formats."""
    if path.is_file():
        return [path] if sniff(path, label) == "parquet" else []
    parts = sorted(part for part in path.rglob("*parquet") if part.is_file() and part.name[0] not in "._")
    return [part for part in parts if "type=segment" in part.parts] or parts
