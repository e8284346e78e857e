"""Writes a city's tables, cells, graph or model, or any table of roads, as one file of the format that is named."""

import json
import os
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from importlib.util import find_spec
from itertools import chain
from pathlib import Path, PurePosixPath

import geopandas as gpd
import h3.api.basic_int as h3
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet as pq
import pyogrio
import shapely
from scipy import sparse

from garner_ray.analysis.embedded import EmbeddedCity
from garner_ray.analysis.export import exported_tables
from garner_ray.analysis.export.geopackage import OUR_DESCRIPTION, copy_other_layers
from garner_ray.arrays import Array, vector_column, vector_matrix
from garner_ray.errors import GarnerError, first_line
from garner_ray.geo.cells import ROAD_RESOLUTION, cell_names, cell_numbers, parents
from garner_ray.geo.lines import road_lines
from garner_ray.graphs.matrices import link_roads
from garner_ray.pipeline.in_memory import storable
from garner_ray.stages.declaration import AnyStage, Result
from garner_ray.stages.graphs import GRAPHS, Graphs
from garner_ray.stages.inputs import INPUTS, Inputs
from garner_ray.stages.roads import ROADS
from garner_ray.stages.train import TRAIN
from garner_ray.store import files, runs
from garner_ray.store.city import CityStore

# SQLite allows 2,000 columns.
_MAX_GEOPACKAGE_COLUMNS = 1990
_CELL_RESOLUTION = 8
TABLE_ENDINGS = (".parquet", ".geoparquet", ".gpkg", ".csv")
PAGE_ENDINGS = (".html", ".htm")
# With no `crs`, GeoParquet means longitude and latitude on WGS 84.
_GEOMETRY_COLUMN = {"encoding": "WKB", "geometry_types": []}
_GEOPARQUET = {"version": "1.1.0", "primary_column": "geometry", "columns": {"geometry": _GEOMETRY_COLUMN}}


def _write_parquet(path: Path, shards: Iterator[pa.Table], name: str) -> None:
    if "geometry" in (first := next(shards)).column_names:
        first = first.replace_schema_metadata({"geo": json.dumps(_GEOPARQUET)})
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


def _escape_formulas(column: pa.ChunkedArray) -> pa.ChunkedArray:
    """Put an apostrophe before any cell that a spreadsheet would run as a formula, which quotes do not prevent."""
    return pc.replace_substring_regex(column, r"^(\s*[=+\-@]|[\t\r])", r"'\1")


def _write_csv(path: Path, shards: Iterator[pa.Table], name: str) -> None:
    with path.open("wb") as file:
        for number, shard in enumerate(shards):
            if "geometry" in shard.column_names:
                lines = pa.array(shapely.to_wkt(road_lines(shard), rounding_precision=7), pa.string())
                shard = shard.set_column(shard.column_names.index("geometry"), "geometry", lines)
            flat = _flat(shard, _escape_formulas)
            flat = flat.rename_columns(_escape_formulas(pa.chunked_array([flat.column_names])).to_pylist())
            pa.csv.write_csv(flat, file, pa.csv.WriteOptions(include_header=not number))


def _write_geopackage(path: Path, shards: Iterator[pa.Table], name: str) -> None:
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
        marked = {} if number else {"layer_options": {"DESCRIPTION": OUR_DESCRIPTION}}
        try:
            pyogrio.write_arrow(shard, path, layer=name, driver="GPKG", append=bool(number), **shape, **marked)
        except RuntimeError as error:
            raise OSError(first_line(error)) from None


def _write_numpy(path: Path, shards: Iterator[pa.Table], name: str) -> None:
    table = pa.concat_tables(shards)
    if "embedding" not in table.column_names:
        raise GarnerError(f"NumPy files hold vectors, and there are none in {name}. Use .parquet, .gpkg or .csv.")
    key = table.column_names[0]
    vectors = vector_matrix(table["embedding"])
    with path.open("wb") as file:
        if path.suffix.lower() == ".npy":
            np.save(file, vectors)
        else:
            np.savez(file, allow_pickle=False, embedding=vectors, **{key: np.array(table[key].to_pylist(), dtype=str)})


_WRITERS = dict.fromkeys((".parquet", ".geoparquet"), _write_parquet)
_WRITERS |= {".gpkg": _write_geopackage, ".csv": _write_csv, ".npy": _write_numpy, ".npz": _write_numpy}


def ending_of(out: str, allowed: Iterable[str], option: str = "--out") -> str:
    ending = PurePosixPath(out).suffix.lower()
    if ending not in allowed:
        raise GarnerError(f"{option} {out} must end in one of {', '.join(allowed)}: the ending chooses the format.")
    return ending


def write_shards(shards: Iterable[pa.Table], out: str, name: str) -> int:
    """Write the shards as one file, in the format of `out`'s extension, and return the number of rows."""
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
        write(path, chain([first], tables), name)
    return rows


def write_frame(frame: gpd.GeoDataFrame, out: str, name: str) -> int:
    has_vectors = "embedding" in frame
    plain = frame.drop(columns=["embedding"] * has_vectors).to_wkb()
    for column in plain.columns[plain.dtypes.map(pd.api.types.is_object_dtype)]:
        plain[column] = storable(plain[column])
    table = pa.Table.from_pandas(plain, preserve_index=False).replace_schema_metadata()
    if has_vectors:
        table = table.append_column("embedding", vector_column(np.stack(frame["embedding"].tolist())))
    # pandas does not know the type of a column that has no values.
    known = {field.name: pa.string() for field in table.schema if pa.types.is_null(field.type)}
    known |= {"geometry": pa.binary()} | ({} if has_vectors else {"osm_way_ids": pa.list_(pa.int64())})
    schema = pa.schema(field.with_type(known.get(field.name, field.type)) for field in table.schema)
    return write_shards([table.cast(schema)], out, name)


def _outline(cell: int) -> shapely.Polygon:
    lat, lon = np.array(h3.cell_to_boundary(cell)).T
    return shapely.Polygon(np.column_stack([np.unwrap(lon, period=360), lat]))


def cell_means(city: EmbeddedCity, resolution: int) -> pa.Table:
    """Return the mean embedding of each H3 cell. Each road counts once, in the cell of its midpoint."""
    if not 0 <= resolution <= ROAD_RESOLUTION:
        raise GarnerError(f"--resolution is {resolution}. It must be from 0 to {ROAD_RESOLUTION}.")
    totals: dict[int, Array] = defaultdict(lambda: np.zeros(()))
    for shard in city.trained.with_roads(city.store):
        cells, members = np.unique(parents(cell_numbers(shard["h3"].to_pylist()), resolution), return_inverse=True)
        values = np.column_stack([np.ones(len(shard)), shard["length_m"], vector_matrix(shard["embedding"])])
        sums = sparse.csr_array((np.ones(len(shard)), (members, np.arange(len(shard))))) @ values
        for cell, row in zip(cells.tolist(), sums, strict=True):
            totals[cell] = totals[cell] + row
    sums = np.stack(list(totals.values()))
    names = cell_names(np.array(list(totals)))
    means = vector_column(sums[:, 2:] / sums[:, :1])
    table = pa.table({"h3": names, "embedding": means, "roads": sums[:, 0].astype(np.int64), "length_m": sums[:, 1]})
    return table.append_column("geometry", pa.array(shapely.to_wkb(list(map(_outline, totals))), pa.binary()))


def _export_graph(city: EmbeddedCity, out: str) -> int:
    """Write the graph whose nodes are roads, with an edge from each road to those that start where it ends."""
    ending = ending_of(out, (".npz", ".dgl", ".bin"))
    if ending != ".npz" and not find_spec("dgl"):
        raise GarnerError("A DGL graph needs the dgl extra, on Python 3.11: pip install '.[dgl]'. Or use .npz.")
    junctions = city.store.read_tables(city.trained.junctions)
    links = link_roads(*(junctions[end].to_numpy(zero_copy_only=False) for end in ("start", "end"))).tocoo()
    edges = np.stack([links.col, links.row]).astype(np.int64)
    with files.writing(out) as path:
        if ending == ".npz":
            with path.open("wb") as file:
                np.savez(file, x=city.vectors, edge_index=edges, road_id=np.array(city.table["road_id"], dtype=str))
        else:
            os.environ.setdefault("DGLBACKEND", "pytorch")
            import dgl
            import torch

            graph = dgl.graph(tuple(torch.from_numpy(edges)), num_nodes=len(city.vectors))
            graph.ndata["embedding"] = torch.tensor(city.vectors)
            dgl.save_graphs(str(path), [graph])
    return len(city.vectors)


def _result_of_run(city: CityStore, run: str, stage: AnyStage) -> Result:
    """Return as much of the stage's result as its exports read, as it was when a named run was made."""
    trained = TRAIN.named(city, run)
    # The runs of every release name these tables.
    if stage is TRAIN or stage is ROADS:
        return trained
    if stage is GRAPHS:
        return Graphs.model_construct(matches=trained.matches or None)
    if stage is INPUTS and trained.input_names:
        return Inputs.model_construct(roads=trained.roads, columns=trained.input_columns(city))
    result: Result | None = trained.earlier(stage)
    if result is None:
        raise GarnerError(f"The run {run} has no result of {stage.command} on record. Leave out --run.")
    return result


def table_shards(city: CityStore, table: str, run: str | None = None) -> Iterator[pa.Table]:
    """Yield the shards of an exported table: the city's latest, or the one that a named `run` was made with."""
    stage = exported_tables()[table]
    result = stage.required(city) if run is None else _result_of_run(city, run, stage)
    return stage.exports()[table](city, result)


def export(city: CityStore, table: str, out: str, resolution: int | None, run: str | None = None) -> int:
    """Write one of the city's tables, or its cells, graph or model, to `out`, and return the number of rows."""
    if table == "cells":
        cells = cell_means(EmbeddedCity(city, run=run), _CELL_RESOLUTION if resolution is None else resolution)
        return write_shards([cells], out, table)
    if resolution is not None:
        raise GarnerError(f"--resolution is that of --table cells. Leave it out for --table {table}.")
    if table == "graph":
        return _export_graph(EmbeddedCity(city, run=run), out)
    city = runs.store_of_run(city.stage(TRAIN.name), run)
    if table == "model":
        ending_of(out, (".safetensors",))
        files.write(out, city.read_bytes(TRAIN.named(city, run).model[0]))
        return 0
    return write_shards(table_shards(city, table, run), out, table)
