"""Writes a city's tables, its means for each H3 cell, its graph or its model as one file."""

import os
from collections import defaultdict
from importlib.util import find_spec

import h3.api.basic_int as h3
import numpy as np
import pyarrow as pa
import shapely
from scipy import sparse

from garner_ray.arrays import Array, vector_column, vector_matrix
from garner_ray.cells import ROAD_RESOLUTION, cell_names, cell_numbers, parents
from garner_ray.errors import GarnerError
from garner_ray.results.embedded import EmbeddedCity
from garner_ray.results.tables import finished, table_shards
from garner_ray.results.writers import ending_of, write_shards
from garner_ray.roads.links import link_roads
from garner_ray.store import files
from garner_ray.store.city import CityStore


def _outline(cell: int) -> shapely.Polygon:
    lat, lon = np.array(h3.cell_to_boundary(cell)).T
    return shapely.Polygon(np.column_stack([np.unwrap(lon, period=360), lat]))


def cell_means(city: CityStore, resolution: int) -> pa.Table:
    """Each road counts once, in the cell of its midpoint."""
    if not 0 <= resolution <= ROAD_RESOLUTION:
        raise GarnerError(f"--resolution is {resolution}. It must be from 0 to {ROAD_RESOLUTION}.")
    totals: dict[int, Array] = defaultdict(lambda: np.zeros(()))
    for shard in table_shards(city, "embeddings"):
        cells, members = np.unique(parents(cell_numbers(shard["h3"].to_pylist()), resolution), return_inverse=True)
        values = np.column_stack([np.ones(len(shard)), shard["length_m"], vector_matrix(shard["embedding"])])
        sums = sparse.csr_array((np.ones(len(shard)), (members, np.arange(len(shard))))) @ values
        for cell, row in zip(cells.tolist(), sums, strict=True):
            totals[cell] = totals[cell] + row
    sums = np.stack(list(totals.values()))
    return pa.table(
        {
            "h3": cell_names(np.array(list(totals))),
            "embedding": vector_column(sums[:, 2:] / sums[:, :1]),
            "roads": sums[:, 0].astype(np.int64),
            "length_m": sums[:, 1],
            "geometry": pa.array(shapely.to_wkb(list(map(_outline, totals))), pa.binary()),
        }
    )


def _export_graph(store: CityStore, out: str) -> int:
    """Its nodes are the roads, and an edge leads from a road to each that starts where it ends."""
    ending = ending_of(out, (".npz", ".dgl", ".bin"))
    if ending != ".npz" and not find_spec("dgl"):
        raise GarnerError("A DGL graph needs the dgl extra, on Python 3.11: pip install '.[dgl]'. Or use .npz.")
    city = EmbeddedCity(store)
    junctions = store.read_tables(city.manifest.uses["junctions"])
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


def export(city: CityStore, table: str, out: str, resolution: int) -> int:
    """Returns the number of rows."""
    if table == "model":
        ending_of(out, (".safetensors",))
        files.write(out, city.read_bytes(finished(city, "train").file("model")))
        return 0
    if table == "graph":
        return _export_graph(city, out)
    return write_shards([cell_means(city, resolution)] if table == "cells" else table_shards(city, table), out, table)
