"""`garner export`: writes one of a city's tables, or its H3 cells, graph, views, model or module, as one file."""

import json
import logging
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import h3.api.basic_int as h3
import numpy as np
import pyarrow as pa
import shapely
from scipy import sparse

from garner_ray.analysis.comparability import compare
from garner_ray.analysis.embedded import EmbeddedCity
from garner_ray.analysis.export import exported_tables
from garner_ray.analysis.export.collection import joined_shards
from garner_ray.analysis.export.protection import ending_of
from garner_ray.analysis.export.views import DGL_ENDINGS, VIEW_ENDINGS, city_views, import_dgl
from garner_ray.analysis.export.writing import ABOUT_KEY, write_shards
from garner_ray.analysis.provenance import about_run, about_stage
from garner_ray.arrays import Array, vector_column, vector_matrix
from garner_ray.errors import GarnerError
from garner_ray.geo.cells import ROAD_RESOLUTION, cell_names, cell_numbers, parents
from garner_ray.graphs.matrices import link_roads
from garner_ray.stages.declaration import AnyStage, Result
from garner_ray.stages.graphs import GRAPHS, Graphs
from garner_ray.stages.inputs import INPUTS, Inputs
from garner_ray.stages.roads import ROADS
from garner_ray.stages.train import TRAIN
from garner_ray.store import files, runs
from garner_ray.store.city import CityStore

log = logging.getLogger(__name__)

_CELL_RESOLUTION = 8


def _outline(cell: int) -> shapely.Polygon:
    """Return an H3 cell's polygon. One on the antimeridian stays in one piece, with longitudes past 180."""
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
    ending = ending_of(out, (".npz", *DGL_ENDINGS))
    junctions = city.store.read_tables(city.trained.junctions)
    starts = junctions["start"].to_numpy(zero_copy_only=False)
    ends = junctions["end"].to_numpy(zero_copy_only=False)
    links = link_roads(starts, ends).tocoo()
    edges = np.stack([links.col, links.row]).astype(np.int64)
    with files.writing(out) as path:
        if ending == ".npz":
            with path.open("wb") as file:
                road_ids = np.array(city.table["road_id"], dtype=str)
                about = {ABOUT_KEY: np.array(json.dumps(about_run(city.store, city.trained)))}
                np.savez(file, allow_pickle=False, x=city.vectors, edge_index=edges, road_id=road_ids, **about)
        else:
            import torch

            dgl = import_dgl()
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


def _rows(city: CityStore, table: str, resolution: int | None, run: str | None) -> Iterator[pa.Table]:
    if table == "cells":
        return iter([cell_means(EmbeddedCity(city, run=run), _CELL_RESOLUTION if resolution is None else resolution)])
    return table_shards(runs.store_of_run(city.stage(TRAIN.name), run), table, run)


def _about(city: CityStore, table: str, run: str | None) -> dict[str, Any]:
    stage = exported_tables()[table]
    if run is None and stage is not TRAIN:
        return about_stage(city, stage.name)
    return about_run(runs.store_of_run(city.stage(TRAIN.name), run), TRAIN.named(city, run))


def _refuse_resolution(table: str, resolution: int | None) -> None:
    if resolution is not None and table != "cells":
        raise GarnerError(f"--resolution is that of --table cells. Leave it out for --table {table}.")


def export(city: CityStore, table: str, out: str, resolution: int | None, run: str | None = None) -> int:
    """Write one of the `exported_tables` to `out`, and return the number of rows."""
    _refuse_resolution(table, resolution)
    if table == "graph":
        return _export_graph(EmbeddedCity(city, run=run), out)
    if table == "views":
        ending_of(out, VIEW_ENDINGS)
        views = city_views(EmbeddedCity(city, run=run))
        views.save(out)
        return len(views.road_ids)
    if table == "module":
        from garner_ray.analysis.export.module import road_encoder

        ending_of(out, (".safetensors",))
        module = road_encoder(EmbeddedCity(city, run=run))
        module.save(out)
        return len(module.road_ids)
    if table == "model":
        ending_of(out, (".safetensors",))
        store = runs.store_of_run(city.stage(TRAIN.name), run)
        files.write(out, store.read_bytes(TRAIN.named(store, run).model[0]))
        return 0
    return write_shards(_rows(city, table, resolution, run), out, table, _about(city, table, run))


def export_joined(cities: Sequence[CityStore], table: str, out: str, resolution: int | None, run: str | None) -> int:
    """Write a table of several cities as one, and return the number of rows."""
    _refuse_resolution(table, resolution)
    if table in ("graph", "views", "module", "model"):
        raise GarnerError(f"--table {table} is of one city. Name that with --city.")
    if out.lower().endswith(".npy"):
        raise GarnerError("An .npy file cannot say which city a row is of. Use .npz or .parquet, or name one --city.")
    about: dict[str, Any] = {"cities": [_about(city, table, run) for city in cities]}
    if exported_tables()[table] is TRAIN:
        first, *others = (EmbeddedCity(city, run=run).vector_space for city in cities)
        why_not = next(filter(None, (compare(first, other).why_not for other in others)), None)
        about["vectors_compare"] = why_not is None
        if why_not:
            log.warning(f"Use the vectors within each city, and not between them: {why_not}")
    return write_shards(joined_shards(cities, lambda city: _rows(city, table, resolution, run)), out, table, about)
