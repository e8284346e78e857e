"""Synthetic cities of any size."""

from collections.abc import Callable
from functools import cache
from pathlib import Path

import geopandas as gpd
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import shapely

from garner_ray.arrays import Array, vector_column

DIM = 768
_BLOCK_DEGREES = 0.001  # 111 m, on the equator.


@cache
def _centres() -> tuple[Array, Array]:
    # As in real image vectors, the variance falls off by component.
    spread = (np.arange(1, DIM + 1) ** -0.5).astype(np.float32)
    return np.random.default_rng(0).standard_normal((2000, DIM), np.float32) * spread, spread


def clustered_vectors(clusters: Array, rng: np.random.Generator) -> Array:
    """Return a vector near each of the given centres, of 2,000. Like real image vectors, the clusters overlap."""
    centres, spread = _centres()
    vectors: Array = centres[clusters] + 0.7 * spread * rng.standard_normal((len(clusters), DIM), np.float32)
    return vectors


def write_city(folder: Path, roads: int, photos: int) -> None:
    """Write `roads.parquet`, a grid of two-way streets with gaps, and `images.parquet`, vectors along them."""
    rng = np.random.default_rng(0)
    side = int(np.sqrt(roads / 2 / 1.6)) + 1
    points = (
        np.column_stack(np.divmod(np.arange(side**2), side)) + rng.uniform(-0.2, 0.2, (side**2, 2))
    ) * _BLOCK_DEGREES
    grid = np.arange(side**2).reshape(side, side)
    ends = np.vstack(
        [np.column_stack([a.ravel(), b.ravel()]) for a, b in ((grid[1:], grid[:-1]), (grid[:, 1:], grid[:, :-1]))]
    )
    ends = rng.permutation(ends)[: roads // 2]
    columns = {
        "u": ends[:, 0],
        "v": ends[:, 1],
        "highway": rng.choice(["primary", "tertiary", "residential"], len(ends)),
    }
    gpd.GeoDataFrame(columns, geometry=shapely.linestrings(points[ends] + 1), crs=4326).to_parquet(
        folder / "roads.parquet"
    )

    schema = pa.schema(
        {"image_id": pa.int64(), "lon": pa.float64(), "lat": pa.float64(), "embedding": pa.list_(pa.float32(), DIM)}
    )
    with pq.ParquetWriter(folder / "images.parquet", schema, compression="none", use_dictionary=False) as writer:
        for start in range(0, photos, 20_000):
            streets = points[ends[rng.integers(len(ends), size=20_000)]]
            along = rng.random((20_000, 1))
            lon, lat = (streets[:, 0] * along + streets[:, 1] * (1 - along) + 1).T
            # Each few blocks have one of the looks.
            looks = (lon // (3 * _BLOCK_DEGREES) * 7919 + lat // (3 * _BLOCK_DEGREES) * 104_729).astype(np.int64) % 2000
            writer.write_table(
                pa.table(
                    [start + np.arange(20_000), lon, lat, vector_column(clustered_vectors(looks, rng))], schema=schema
                )
            )


def photo_table(count: int, path_of: Callable[[int], str]) -> pa.Table:
    """Return photos at random places in a square of 20 km. A longer table starts with a shorter one's rows."""
    lon, lat = np.random.default_rng(0).uniform(1, 1.2, (count, 2)).T
    return pa.table({"id": np.arange(count), "lon": lon, "lat": lat, "path": list(map(path_of, range(count)))})
