"""C, the geographic configuration: the mean vector of each road's photos."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from scipy import sparse

from garner_ray.arrays import Array, vector_column, vector_matrix
from garner_ray.cells import cell_numbers
from garner_ray.errors import GarnerError, first_line
from garner_ray.geometry import road_lines
from garner_ray.graphs.matching import RoadMatcher
from garner_ray.store import files
from garner_ray.store.city import CityStore, StageStore
from garner_ray.store.manifest import Receipt, StoredFile


def _places_in(city: CityStore, halo: Array, places: list[StoredFile], place_cells: list[list[int]]) -> pa.Table:
    touched = [
        file
        for file, (first, last) in zip(places, place_cells, strict=True)
        if np.searchsorted(halo, first) < np.searchsorted(halo, last, side="right")
    ]
    table = city.read_tables(touched or places[:1])
    return table.filter(np.isin(table["cell"].to_numpy(), halo))


def _sum_vectors(city: CityStore, vectors: list[StoredFile], matched: pa.Table, targets: Array) -> Array:
    """In float64, so that the order in which photos were stored does not show in the result."""
    shards, rows = matched["shard"].to_numpy(), matched["row"].to_numpy()
    sums = None
    order = np.argsort(shards, kind="stable")
    for pairs in np.split(order, np.flatnonzero(np.diff(shards[order])) + 1):
        stored = vector_matrix(city.read_table(vectors[shards[pairs[0]]], ["embedding"])["embedding"])
        sums = np.zeros((targets.max() + 1, stored.shape[1])) if sums is None else sums
        roads, local = np.unique(targets[pairs], return_inverse=True)
        sums[roads] += sparse.csr_array((np.ones(len(pairs)), (local, rows[pairs])), (len(roads), len(stored))) @ stored
    assert sums is not None
    return sums


def match_and_pool(
    stage: StageStore,
    road_shard: StoredFile,
    *,
    places: list[StoredFile],
    place_cells: list[list[int]],
    vectors: list[StoredFile],
    radius_m: float,
) -> Receipt:
    """`pooled` has a row for each of the shard's roads that has photos."""
    roads = stage.city.read_table(road_shard, ["road_id", "h3", "geometry"])
    matcher = RoadMatcher(road_lines(roads), cell_numbers(roads["h3"].to_pylist()), radius_m)
    near = _places_in(stage.city, matcher.halo, places, place_cells)
    photo, road, distance_m = matcher.match(
        lon=near["lon"].to_numpy(), lat=near["lat"].to_numpy(), cells=near["cell"].to_numpy()
    )
    matched = near.take(photo)
    matches = {
        "image_id": matched["image_id"],
        "road_id": roads["road_id"].take(road),
        "distance_m": distance_m,
    }
    rows, targets, photos = np.unique(road, return_inverse=True, return_counts=True)
    means = _sum_vectors(stage.city, vectors, matched, targets) / photos[:, None] if len(rows) else np.empty((0, 1))
    pooled = {
        "row": rows.astype(np.int32),
        "photos": photos.astype(np.int32),
        "embedding": vector_column(means),
    }
    return Receipt(
        tables=stage.write_tables(matches=pa.table(matches), pooled=pa.table(pooled)),
        counts={"matches": len(photo), "roads_with_photos": len(rows)},
    )


def take_road_vectors(stage: StageStore, source: str, *, source_id: str, roads: list[StoredFile]) -> Receipt:
    """C as the user pooled it. `source_id` is an argument so that a changed table finds no old receipt."""
    try:
        with files.local_copy(source) as path:
            given = pq.read_table(path, columns=["road_id", "embedding"])
        vectors = np.stack(given["embedding"].to_numpy(zero_copy_only=False)).astype(np.float32)
        if not np.isfinite(vectors).all():
            raise ValueError("some values are not finite")
    except (pa.ArrowException, ValueError, OSError) as error:
        raise GarnerError(f"{source} must be Parquet with road_id and embedding: {first_line(error)}") from None
    pooled = []
    for shard in roads:
        ids = stage.city.read_table(shard, ["road_id"])["road_id"]
        places = pc.index_in(ids, given["road_id"].cast(pa.string())).fill_null(-1).to_numpy()
        rows = np.flatnonzero(places >= 0).astype(np.int32)
        table = {"row": rows, "photos": np.ones_like(rows), "embedding": vector_column(vectors[places[rows]])}
        pooled.append(stage.write_table("pooled", pa.table(table)))
    if (found := sum(file.rows for file in pooled)) < len(given):
        raise GarnerError(f"{len(given) - found:,} rows of {source} repeat a road_id or name none of the city's.")
    return Receipt(tables={"pooled": pooled}, counts={"roads_with_photos": found})


def summarise(stage: StageStore, pooled: list[StoredFile], *, matches: list[StoredFile]) -> Receipt:
    """The vector for roads without photos, and how many photos found a road."""
    total = sum(
        vector_matrix(stage.city.read_table(file)["embedding"]).sum(axis=0, dtype=np.float64, keepdims=True)
        for file in pooled
        if file.rows
    )
    mean = np.asarray(total) / sum(file.rows for file in pooled)
    ids = pa.chunked_array(
        [stage.city.read_table(file, ["image_id"])["image_id"].unique() for file in matches], pa.string()
    )
    return Receipt(
        tables=stage.write_tables(pooled_mean=pa.table({"embedding": vector_column(mean)})),
        counts={"photos_matched": len(ids.unique()), "image_dim": mean.shape[1]},
    )
