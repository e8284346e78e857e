"""Matches photos to roads, and averages each road's photos into C, the paper's geographic configuration."""

from collections import defaultdict

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from scipy import sparse

from garner_ray.arrays import Array, vector_column, vector_matrix
from garner_ray.errors import GarnerError, first_line
from garner_ray.execution.executor import Executor
from garner_ray.execution.shuffle import Inbox, read_piece, send
from garner_ray.execution.tasks import task
from garner_ray.geo.cells import cell_numbers
from garner_ray.geo.lines import road_lines
from garner_ray.geo.matching import RoadMatcher
from garner_ray.stages.images import UNKNOWN_ENCODER, Images
from garner_ray.stages.roads import Roads
from garner_ray.store import datasets
from garner_ray.store.city import CityStore, StageStore
from garner_ray.store.manifest import Receipt, Shards, StoredFile, combine

_MATCH_SCHEMA = pa.schema({"image_id": pa.string(), "road_id": pa.string(), "distance_m": pa.float64()})
_MATCHED_SCHEMA = pa.schema({"pack": pa.string(), "bits": pa.binary()})
_Places = tuple[StoredFile, dict[int, str]]  # A table of photo positions, and its packs' paths by number.


def shard_matcher(roads: pa.Table, radius_m: float) -> RoadMatcher:
    """Return a matcher that finds which of a shard's roads lie within `radius_m` of each photo."""
    return RoadMatcher(road_lines(roads), cell_numbers(roads["h3"].to_pylist()), radius_m)


@task("find_halo")
def find_halo(stage: StageStore, road_shard: StoredFile, *, radius_m: float) -> Receipt:
    """List a road shard's halo: the H3 cells in which a photo can be within `radius_m` of one of its roads."""
    return Receipt(facts={"halo": shard_matcher(stage.city.read_table(road_shard), radius_m).halo.tolist()})


@task("send_to_halos")
def send_to_halos(stage: StageStore, places: _Places, *, halos: StoredFile, count: int) -> Receipt:
    """Send each photo to every road shard whose halo holds it, with the path of its pack of vectors."""
    photo_file, pack_paths = places
    photos = stage.city.read_table(photo_file)
    cells = stage.city.read_table(halos).to_pandas()
    pairs = pd.DataFrame({"cell": photos["cell"].to_numpy()}).reset_index().merge(cells)
    packs = pa.array(pd.Series(photos["shard"].to_numpy()).map(pack_paths), pa.string())
    photos = photos.drop_columns("shard").append_column("pack", packs).take(pairs["index"].to_numpy())
    return send(stage, photos, pairs["road_shard"].to_numpy(), count)


def pack_vectors(city: CityStore, pack: str) -> Array:
    """Read the `[photos, d]` vectors of one stored pack of photos, given its path in the city."""
    return vector_matrix(city.read_table(StoredFile(path=pack, size=0, rows=0), ["embedding"])["embedding"])


def add_vectors(vectors: Array, rows: Array, roads: Array, weights: Array, sums: Array) -> Array:
    """Add weighted `rows` of `vectors` to the sums of their `roads`, and return the sums.

    The sums are float64, so the order of the photos does not change the float32 means. They widen on the first call.
    """
    if sums.shape[1] != vectors.shape[1]:
        sums = np.zeros((len(sums), vectors.shape[1]))
    targets, local = np.unique(roads, return_inverse=True)
    used, columns = np.unique(rows, return_inverse=True)
    sums[targets] += sparse.csr_array((weights, (local, columns))) @ vectors[used]
    return sums


@task("match_photos")
def match_photos(stage: StageStore, shard: tuple[StoredFile, Inbox], *, radius_m: float) -> Receipt:
    """Match a shard's roads with the photos in its halo, one piece at a time, so that memory use is bounded.

    `pooled` has a row for each road with photos. `matched` has a bitmap for each pack, of the rows that found a road.
    """
    road_file, inbox = shard
    roads = stage.city.read_table(road_file, ["road_id", "h3", "geometry"])
    matcher = shard_matcher(roads, radius_m)
    sums = np.zeros((len(roads), 1))
    photos = np.zeros(len(roads), dtype=np.int32)
    matches = []
    matched = []
    for piece in inbox:
        near = read_piece(stage.city, piece)
        lon, lat, cells = (near[name].to_numpy() for name in ("lon", "lat", "cell"))
        photo, road, distance_m = matcher.match(lon=lon, lat=lat, cells=cells)
        pairs = pa.table([near["image_id"].take(photo), roads["road_id"].take(road), distance_m], schema=_MATCH_SCHEMA)
        if len(pairs):
            matches.append(stage.write_table("matches", pairs))
        for pack, some in near.select(["pack", "row"]).take(photo).to_pandas().groupby("pack")["row"]:
            vectors = pack_vectors(stage.city, pack)
            sums = add_vectors(vectors, some.to_numpy(), road[some.index], np.ones(len(some)), sums)
            is_matched = np.bincount(some) > 0
            matched.append({"pack": pack, "bits": np.packbits(is_matched, bitorder="little").tobytes()})
        photos += np.bincount(road, minlength=len(roads))
    rows = np.flatnonzero(photos).astype(np.int32)
    pooled = {"row": rows, "photos": photos[rows], "embedding": vector_column(sums[rows] / photos[rows, None])}
    tables = stage.write_tables(pooled=pa.table(pooled), matched=pa.Table.from_pylist(matched, _MATCHED_SCHEMA))
    tables["matches"] = matches or [stage.write_table("matches", _MATCH_SCHEMA.empty_table())]
    return Receipt(tables=tables, counts={"matches": int(photos.sum()), "roads_with_photos": len(rows)})


@task("take_road_vectors")
def take_road_vectors(stage: StageStore, source: str, *, source_id: str, roads: Shards) -> Receipt:
    """Store the user's own pooled vectors as C. `source_id` is in the task's key, so a changed file is read again."""
    try:
        with datasets.local_copy(source) as path:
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
    found = sum(file.rows for file in pooled)
    if found < len(given):
        raise GarnerError(f"{len(given) - found:,} rows of {source} repeat a road_id or name none of the city's.")
    return Receipt(tables={"pooled": pooled}, counts={"roads_with_photos": found})


@task("summarise")
def summarise(stage: StageStore, pooled: Shards, *, matched: Shards) -> Receipt:
    """Store the mean vector, which stands in for roads without photos, and count the photos that found a road."""
    matrices = (vector_matrix(stage.city.read_table(file)["embedding"]) for file in pooled if file.rows)
    total = sum(matrix.sum(axis=0, dtype=np.float64, keepdims=True) for matrix in matrices)
    mean = np.asarray(total) / sum(file.rows for file in pooled)
    bits: dict[int, int] = defaultdict(int)
    for file in matched:
        for row in stage.city.read_table(file).to_pylist():
            bits[row["pack"]] |= int.from_bytes(row["bits"], "little")
    counts = {"photos_matched": sum(map(int.bit_count, bits.values())), "image_dim": mean.shape[1]}
    return Receipt(tables=stage.write_tables(pooled_mean=pa.table({"embedding": vector_column(mean)})), counts=counts)


def photos_by_shard(executor: Executor, roads: Roads, images: Images, radius_m: float) -> list[Inbox]:
    """Return, for each shard of roads, the photos that may lie within `radius_m` of one."""
    found = executor.map("finding halos", find_halo, roads.roads, radius_m=radius_m)
    cells = [{"cell": cell, "road_shard": shard} for shard, one in enumerate(found) for cell in one.facts["halo"]]
    halos = executor.stage.write_table("halos", pa.Table.from_pylist(cells))
    packs = [{number: images.vectors[number].path for number in numbers} for numbers in images.place_packs]
    places = zip(images.places, packs, strict=True)
    inboxes, _ = executor.shuffle(
        "sorting photos by road", send_to_halos, places, count=len(found), halos=halos, seconds=1
    )
    return inboxes


def pool_photos(executor: Executor, roads: Roads, images: Images, radius_m: float) -> Receipt:
    """Match photos to roads and pool them. A new photo reruns only the shards whose halos contain it."""
    shards = zip(roads.roads, photos_by_shard(executor, roads, images, radius_m), strict=True)
    pooled = combine(executor.map("matching photos to roads", match_photos, shards, radius_m=radius_m))
    if not pooled.counts["matches"]:
        raise GarnerError(
            f"None of the {len(images):,} photos lies within {radius_m:g} m of a road. Check that the "
            "photos and the roads are of the same place, or train on roads alone with --no-images."
        )
    summary = executor.one("pooling", summarise, pooled.tables["pooled"], matched=pooled.tables.pop("matched"))
    summary.counts["photos_unmatched"] = len(images) - summary.counts["photos_matched"]
    return combine([pooled, summary, Receipt(facts={"encoder": images.encoder, "encoder_id": images.encoder_id})])


def pool_given_vectors(executor: Executor, roads: Roads, source: str, source_id: str | None) -> Receipt:
    """Store the user's table of road vectors as C, in place of pooled photos."""
    pooled = executor.one("reading road vectors", take_road_vectors, source, source_id=source_id, roads=roads.roads)
    summary = executor.one("pooling", summarise, pooled.tables["pooled"], matched=[])
    return combine([pooled, summary, Receipt(facts={"encoder": UNKNOWN_ENCODER, "encoder_id": UNKNOWN_ENCODER})])
