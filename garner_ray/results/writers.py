"""Writes a run of Arrow tables as one file, in the format that its ending names."""

import json
from collections.abc import Callable, Iterable, Iterator
from itertools import chain
from pathlib import Path, PurePosixPath

import geopandas as gpd
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet as pq
import pyogrio
import shapely

from garner_ray.arrays import vector_matrix
from garner_ray.errors import GarnerError, first_line
from garner_ray.geometry import road_lines
from garner_ray.store import files

# SQLite takes 2,000 columns.
_MOST_GEOPACKAGE_COLUMNS = 1990


def _geoparquet(table: pa.Table) -> pa.Table:
    if "geometry" not in table.column_names:
        return table
    # With no `crs`, GeoParquet means longitude and latitude on WGS 84.
    columns = {"geometry": {"encoding": "WKB", "geometry_types": []}}
    geo = {"version": "1.1.0", "primary_column": "geometry", "columns": columns}
    return table.replace_schema_metadata({"geo": json.dumps(geo)})


def _write_parquet(path: Path, shards: Iterator[pa.Table], name: str) -> None:
    first = _geoparquet(next(shards))
    with pq.ParquetWriter(path, first.schema) as writer:
        for shard in chain([first], shards):
            writer.write_table(shard)


def _flat(table: pa.Table, text: Callable[[pa.ChunkedArray], pa.ChunkedArray] = lambda column: column) -> pa.Table:
    """An embedding becomes the last columns, `e0`, `e1` and on, and any other list becomes `a;b`."""
    columns, spread = {}, {}
    for name, column in zip(table.column_names, table.columns, strict=True):
        if name == "embedding":
            spread = {f"e{number}": values for number, values in enumerate(vector_matrix(column).T.copy())}
        elif pa.types.is_list(column.type):
            columns[name] = text(pc.binary_join(column.cast(pa.list_(pa.string())), ";"))
        else:
            is_text = pa.types.is_string(column.type) or pa.types.is_large_string(column.type)
            columns[name] = text(column) if is_text else column
    return pa.table(columns | spread)


def _never_a_formula(column: pa.ChunkedArray) -> pa.ChunkedArray:
    """A spreadsheet runs a cell that starts with one of these, even in quotes."""
    return pc.replace_substring_regex(column, r"^(\s*[=+\-@]|[\t\r])", r"'\1")


def _write_csv(path: Path, shards: Iterator[pa.Table], name: str) -> None:
    with path.open("wb") as file:
        for number, shard in enumerate(shards):
            if "geometry" in shard.column_names:
                lines = pa.array(shapely.to_wkt(road_lines(shard), rounding_precision=7), pa.string())
                shard = shard.set_column(shard.column_names.index("geometry"), "geometry", lines)
            pa.csv.write_csv(_flat(shard, _never_a_formula), file, pa.csv.WriteOptions(include_header=not number))


def _write_geopackage(path: Path, shards: Iterator[pa.Table], name: str) -> None:
    for number, shard in enumerate(map(_flat, shards)):
        if shard.num_columns > _MOST_GEOPACKAGE_COLUMNS:
            raise GarnerError(f"A GeoPackage cannot hold {shard.num_columns:,} columns. Use .parquet or .npz.")
        if "lon" in shard.column_names:
            points = shapely.points(shard["lon"].to_numpy(), shard["lat"].to_numpy())
            shard = shard.append_column("geometry", pa.array(shapely.to_wkb(points), pa.binary()))
        shape = {}
        if "geometry" in shard.column_names:
            kind = shapely.from_wkb(shard["geometry"][0].as_py()).geom_type if len(shard) else "Unknown"
            shape = {"geometry_name": "geometry", "geometry_type": kind, "crs": "EPSG:4326"}
        try:
            pyogrio.write_arrow(shard, path, layer=name, driver="GPKG", append=bool(number), **shape)
        except RuntimeError as error:
            raise OSError(first_line(error)) from None


def _write_numpy(path: Path, shards: Iterator[pa.Table], name: str) -> None:
    table = pa.concat_tables(shards)
    if "embedding" not in table.column_names:
        raise GarnerError(f"NumPy files hold vectors, and there are none in {name}. Use .parquet, .gpkg or .csv.")
    key, vectors = table.column_names[0], vector_matrix(table["embedding"])
    with path.open("wb") as file:
        if path.suffix.lower() == ".npy":
            np.save(file, vectors)
        else:
            np.savez(file, allow_pickle=False, embedding=vectors, **{key: np.array(table[key].to_pylist(), dtype=str)})


_WRITERS = {
    ".parquet": _write_parquet,
    ".geoparquet": _write_parquet,
    ".gpkg": _write_geopackage,
    ".csv": _write_csv,
    ".npy": _write_numpy,
    ".npz": _write_numpy,
}
TABLE_ENDINGS = (".parquet", ".geoparquet", ".gpkg", ".csv")


def ending_of(out: str, allowed: Iterable[str]) -> str:
    if (ending := PurePosixPath(out).suffix.lower()) not in allowed:
        raise GarnerError(f"--out {out} must end in one of {', '.join(allowed)}: the ending chooses the format.")
    return ending


def write_shards(shards: Iterable[pa.Table], out: str, name: str) -> int:
    """Returns the number of rows."""
    write, rows = _WRITERS[ending_of(out, _WRITERS)], 0

    def counted() -> Iterator[pa.Table]:
        nonlocal rows
        for shard in shards:
            rows += len(shard)
            yield shard

    with files.writing(out) as path:
        write(path, counted(), name)
    return rows


def write_frame(frame: gpd.GeoDataFrame, out: str, name: str) -> int:
    table = pa.Table.from_pandas(frame.to_wkb(), preserve_index=False).replace_schema_metadata()
    # pandas does not know the type of a column that has no values.
    known = {"geometry": pa.binary(), "osm_way_ids": pa.list_(pa.int64())}
    fields = [
        field.with_type(known.get(field.name, pa.string() if pa.types.is_null(field.type) else field.type))
        for field in table.schema
    ]
    return write_shards([table.cast(pa.schema(fields))], out, name)
