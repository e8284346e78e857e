"""Writes a table as GeoParquet, GeoPackage, CSV or NumPy: the format that the file's ending names."""

import json
from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import chain
from pathlib import Path
from typing import Any

import geopandas as gpd
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet as pq
import pyogrio
import shapely

from garner_ray.analysis.export.geopackage import OUR_DESCRIPTION, copy_other_layers
from garner_ray.analysis.export.protection import ending_of
from garner_ray.arrays import vector_column, vector_matrix
from garner_ray.errors import GarnerError, first_line
from garner_ray.geo.lines import road_lines
from garner_ray.pipeline.in_memory import storable
from garner_ray.printing import escape_formulas
from garner_ray.store import files

About = Mapping[str, Any]
ABOUT_KEY = "garner"
# SQLite allows 2,000 columns.
_MAX_GEOPACKAGE_COLUMNS = 1990
TABLE_ENDINGS = (".parquet", ".geoparquet", ".gpkg", ".csv")
PAGE_ENDINGS = (".html", ".htm")
# With no `crs`, GeoParquet means longitude and latitude on WGS 84.
_GEOMETRY_COLUMN = {"encoding": "WKB", "geometry_types": []}
_GEOPARQUET = {"version": "1.1.0", "primary_column": "geometry", "columns": {"geometry": _GEOMETRY_COLUMN}}


def _write_parquet(path: Path, shards: Iterator[pa.Table], name: str, about: About) -> None:
    first = next(shards)
    metadata = first.schema.metadata or {}
    if "geometry" in first.column_names:
        metadata = {"geo": json.dumps(_GEOPARQUET)}
    first = first.replace_schema_metadata(metadata | {ABOUT_KEY: json.dumps(about)})
    with pq.ParquetWriter(path, first.schema) as writer:
        for shard in chain([first], shards):
            writer.write_table(shard)


def _flat(table: pa.Table, text: Callable[[pa.ChunkedArray], pa.ChunkedArray] = lambda column: column) -> pa.Table:
    """Flatten list columns: an embedding becomes the last columns, `e0`, `e1` and on, and any other list `a;b`."""
    columns = {}
    spread = {}
    for name, column in zip(table.column_names, table.columns, strict=True):
        if name == "embedding":
            spread = {f"e{number}": values for number, values in enumerate(vector_matrix(column).T.copy())}
        elif pa.types.is_list(column.type):
            columns[name] = text(pc.binary_join(column.cast(pa.list_(pa.string())), ";"))
        else:
            is_text = pa.types.is_string(column.type) or pa.types.is_large_string(column.type)
            columns[name] = text(column) if is_text else column
    return pa.table(columns | spread)


def _write_csv(path: Path, shards: Iterator[pa.Table], name: str, about: About) -> None:
    with path.open("wb") as file:
        for number, shard in enumerate(shards):
            if "geometry" in shard.column_names:
                lines = pa.array(shapely.to_wkt(road_lines(shard), rounding_precision=7), pa.string())
                shard = shard.set_column(shard.column_names.index("geometry"), "geometry", lines)
            flat = _flat(shard, escape_formulas)
            flat = flat.rename_columns(escape_formulas(pa.chunked_array([flat.column_names])).to_pylist())
            pa.csv.write_csv(flat, file, pa.csv.WriteOptions(include_header=not number))


def _write_geopackage(path: Path, shards: Iterator[pa.Table], name: str, about: About) -> None:
    for number, shard in enumerate(map(_flat, shards)):
        if shard.num_columns > _MAX_GEOPACKAGE_COLUMNS:
            raise GarnerError(f"A GeoPackage cannot hold {shard.num_columns:,} columns. Use .parquet or .npz.")
        if "lon" in shard.column_names and "geometry" not in shard.column_names:
            points = shapely.points(shard["lon"].to_numpy(), shard["lat"].to_numpy())
            shard = shard.append_column("geometry", pa.array(shapely.to_wkb(points), pa.binary()))
        shape = {}
        if "geometry" in shard.column_names:
            kinds = gpd.GeoSeries(road_lines(shard)).geom_type.dropna().unique()
            kind = kinds[0] if len(kinds) == 1 else "Unknown"
            shape = {"geometry_name": "geometry", "geometry_type": kind, "crs": "EPSG:4326"}
        marked: dict[str, Any] = {}
        if not number:
            marked["layer_options"] = {"DESCRIPTION": OUR_DESCRIPTION}
            marked["layer_metadata"] = {ABOUT_KEY: json.dumps(about)}
        try:
            pyogrio.write_arrow(shard, path, layer=name, driver="GPKG", append=bool(number), **shape, **marked)
        except RuntimeError as error:
            raise OSError(first_line(error)) from None


def _write_numpy(path: Path, shards: Iterator[pa.Table], name: str, about: About) -> None:
    table = pa.concat_tables(shards)
    if "embedding" not in table.column_names:
        raise GarnerError(f"NumPy files hold vectors, and there are none in {name}. Use .parquet, .gpkg or .csv.")
    keys = table.column_names[: 2 if table.column_names[0] == "city" else 1]
    vectors = vector_matrix(table["embedding"])
    with path.open("wb") as file:
        if path.suffix.lower() == ".npy":
            np.save(file, vectors)
        else:
            texts = {key: np.array(table[key].to_pylist(), dtype=str) for key in keys}
            np.savez(file, allow_pickle=False, embedding=vectors, **texts, **{ABOUT_KEY: np.array(json.dumps(about))})


_WRITERS = {
    ".parquet": _write_parquet,
    ".geoparquet": _write_parquet,
    ".gpkg": _write_geopackage,
    ".csv": _write_csv,
    ".npy": _write_numpy,
    ".npz": _write_numpy,
}


def write_shards(shards: Iterable[pa.Table], out: str, name: str, about: About) -> int:
    """Write the shards as one file, in the format of `out`'s extension, and return the number of rows.

    `about` goes into the file's metadata, for which CSV and `.npy` have no place.
    """
    write = _WRITERS[ending_of(out, _WRITERS)]
    rows = 0

    def counted() -> Iterator[pa.Table]:
        nonlocal rows
        for shard in shards:
            rows += len(shard)
            yield shard

    tables = counted()
    first = next(tables)
    with files.writing(out) as path:
        if write is _write_geopackage:
            copy_other_layers(out, name, first.column_names, path)
        write(path, chain([first], tables), name, about)
    return rows


def write_frame(frame: gpd.GeoDataFrame, out: str, name: str, about: About) -> int:
    """Write a frame as `write_shards` does, and return the number of rows. `name` names a GeoPackage's layer."""
    has_vectors = "embedding" in frame
    plain = frame.drop(columns="embedding", errors="ignore").to_wkb()
    for column in plain.columns[plain.dtypes.map(pd.api.types.is_object_dtype)]:
        plain[column] = storable(plain[column])
    table = pa.Table.from_pandas(plain, preserve_index=False).replace_schema_metadata()
    if has_vectors:
        table = table.append_column("embedding", vector_column(np.stack(frame["embedding"].tolist())))
    # pandas does not know the type of a column that has no values.
    known = {field.name: pa.string() for field in table.schema if pa.types.is_null(field.type)}
    known["geometry"] = pa.binary()
    if not has_vectors:
        known["osm_way_ids"] = pa.list_(pa.int64())
    schema = pa.schema(field.with_type(known.get(field.name, field.type)) for field in table.schema)
    return write_shards([table.cast(schema)], out, name, about)
