"""Reads road vectors from elsewhere, to score as a further method."""

from pathlib import Path

import numpy as np
import pyarrow as pa

from garner_ray.arrays import Array, vector_column
from garner_ray.errors import GarnerError, first_line
from garner_ray.execution.tasks import task
from garner_ray.labels.road_tables import NEEDS_IDS, RoadTable, no_road_named, rows_with_ids
from garner_ray.readers.sources import local_file
from garner_ray.readers.vectors import as_floats
from garner_ray.store.city import StageStore
from garner_ray.store.manifest import Receipt, Shards


def _in_order(path: Path, label: str, road_count: int) -> tuple[Array, str]:
    try:
        matrix = np.load(path, allow_pickle=False).astype(np.float64)
    except (ValueError, OSError, EOFError, AttributeError) as error:
        raise GarnerError(f"{label} is not a NumPy array of numbers: {first_line(error)}. Save it again.") from None
    if matrix.ndim != 2 or len(matrix) != road_count or np.isinf(matrix).any():
        raise GarnerError(
            f"{label} has the shape {matrix.shape}. It needs finite values in a row for each of the {road_count:,} "
            "roads, in the order of `garner export`. Or save an .npz file with `road_id` and `embedding`."
        )
    return matrix, "its rows are taken to be in the order of `garner export`"


def _by_ids(path: Path, label: str, roads: pa.Table, encoding: str | None) -> tuple[Array, str]:
    rows = rows_with_ids(path, label, encoding)
    if rows is None:
        raise GarnerError(f"{label} needs columns that name roads: {NEEDS_IDS}. Add them.")
    table = RoadTable.of(rows, roads, label)
    if table is None:
        raise no_road_named(label)
    if len(table.vectors) > 1 or not (table.vectors or len(table.columns.columns)):
        raise GarnerError(f"{label} must hold one vector, and has {', '.join(table.vectors) or 'none'}. Keep one.")
    if not table.vectors:
        matrix = np.column_stack([as_floats(column, label) for _, column in table.columns.items()])
        return table.by_road(matrix), f"taking {', '.join(table.columns)}; {table.coverage()}"
    ((name, matrix),) = table.vectors.items()
    unused = f", and not {', '.join(table.columns)}" if len(table.columns.columns) else ""
    return table.by_road(matrix), f"taking {name}{unused}; {table.coverage()}"


@task("store_vectors")
def store_vectors(stage: StageStore, source: str, *, source_id: str, roads: Shards, encoding: str | None) -> Receipt:
    """Store a vector for every road. One that the file lacks gets the mean, so that all methods have the same roads."""
    table = stage.city.read_tables(roads)
    with local_file(source) as (path, label):
        is_array = path.suffix.lower() == ".npy"
        matrix, note = _in_order(path, label, len(table)) if is_array else _by_ids(path, label, table, encoding)
    is_known = ~np.isnan(matrix)
    if not is_known.any():
        raise GarnerError(f"{source} has no value for any road. Export it again.")
    filled = np.where(is_known, matrix, np.nansum(matrix, axis=0) / is_known.sum(axis=0).clip(1))
    tables = stage.write_tables(embeddings=pa.table({"embedding": vector_column(filled)}))
    return Receipt(tables=tables, counts={"roads_without": int((~is_known.any(axis=1)).sum())}, facts={"note": note})
