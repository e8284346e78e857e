"""H3 cells, as 64-bit integers. Sorted by that number, cells with a common parent lie together."""

import h3.api.basic_int as h3
import numpy as np

from garner_ray.arrays import Array

ROAD_RESOLUTION = 9
HALO_RESOLUTION = 8


def cells_at(*, lon: Array, lat: Array, resolution: int) -> Array:
    """Return the H3 cell of the given resolution in which each position lies."""
    cells = (h3.latlng_to_cell(y, x, resolution) for x, y in zip(lon.tolist(), lat.tolist(), strict=True))
    return np.fromiter(cells, dtype=np.int64, count=len(lon))


def parents(cells: Array, resolution: int) -> Array:
    """Return each cell's ancestor at a coarser resolution."""
    distinct, inverse = np.unique(cells, return_inverse=True)
    return np.array([h3.cell_to_parent(cell, resolution) for cell in distinct.tolist()], dtype=np.int64)[inverse]


def cell_names(cells: Array) -> list[str]:
    """Return the cells as the hexadecimal text that H3 and the stored tables use."""
    return [h3.int_to_str(cell) for cell in cells.tolist()]


def cell_numbers(names: list[str]) -> Array:
    """Return the cells that are written as hexadecimal text as 64-bit integers."""
    return np.array([h3.str_to_int(name) for name in names], dtype=np.int64)


def first_cells_of_shards(cells: Array, counts: Array, shard_rows: int) -> Array:
    """Split the sorted cells into shards of about `shard_rows` rows, and return each shard's first cell.

    `counts` has the number of rows in each of the `cells`, which may repeat. No cell is split between shards.
    """
    distinct, inverse = np.unique(cells, return_inverse=True)
    totals = np.bincount(inverse, weights=counts)
    shard_count = int(np.ceil(totals.sum() / shard_rows))
    shards = ((np.cumsum(totals) - totals / 2) * shard_count / totals.sum()).astype(np.int64)
    return np.asarray(distinct[np.unique(shards, return_index=True)[1]])
