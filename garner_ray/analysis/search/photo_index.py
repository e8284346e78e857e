"""Finds the city's photos that are most like a query photo."""

import logging
import os
import sqlite3
import tempfile
import weakref
from collections.abc import Iterable, Iterator
from contextlib import closing
from typing import NamedTuple

import numpy as np
import pandas as pd

from garner_ray.analysis.embedded import EmbeddedCity
from garner_ray.analysis.search.ranking import top_k, top_k_distinct
from garner_ray.arrays import Array, unit_rows, vector_matrix
from garner_ray.components import axes_of_covariance, covariance_of
from garner_ray.geo.lines import measure
from garner_ray.geo.nearby import to_ecef
from garner_ray.stages.images import IMAGES, Images

log = logging.getLogger(__name__)

COMPONENTS = 256
PLACE_M = 50  # Photos within this distance show the same place.
_OWN_WEIGHT = 0.5  # A photo's score mixes its own cosine with the mean cosine of its road's photos.
COPY_COSINE = 0.95  # Above this, a photo is a copy of the query, and its own cosine is its score.
_WHITENING_PACKS = 8
_WHITENING_ROADS = 20_000
RUNNERS_UP = 20
_CANDIDATES = 1024
_ALIGNMENT_BYTES = 64  # BLAS is fastest on aligned arrays.
# `road` is the row of the photo's nearest road, and `place` is in metres from the Earth's centre.
_PHOTO = np.dtype([("pack", "i4"), ("number", "i4"), ("road", "i8"), ("place", "f8", 3), ("score", "f4")])


class _Pack(NamedTuple):
    """A shard of photos. Each row of `matches` is a photo's number here and the row of a road near it."""

    photos: Array
    ids: Array
    vectors: Array
    matches: Array


def _pack(number: int, ids: Array, lon_lat: Array, vectors: Array, matches: Array) -> _Pack:
    """Assemble a pack. The `matches` are sorted by photo, with each photo's nearest road first."""
    photos = np.zeros(len(ids), _PHOTO)
    nearest = np.unique(matches[:, 0], return_index=True)[1]
    photos["pack"] = number
    photos["place"] = to_ecef(lon_lat)
    photos["number"], photos["road"] = matches[nearest].T
    return _Pack(photos, np.char.encode(ids.astype(str)), vectors, matches)


def _join(database: sqlite3.Connection, city: EmbeddedCity, images: Images) -> list[int]:
    """Fill the database with the photos that match a road, and return the shards that hold their vectors."""
    database.executescript("""CREATE TABLE places (image_id, lon, lat, shard, row); CREATE INDEX s ON places (shard);
        CREATE TABLE matches (image_id, road, distance_m); CREATE INDEX i ON matches (image_id);""")
    for table in city.store.each_table(images.places):
        columns = table.select(["image_id", "lon", "lat", "shard", "row"]).to_pydict().values()
        database.executemany("INSERT INTO places VALUES (?, ?, ?, ?, ?)", zip(*columns, strict=True))
    for table in city.store.each_table(city.trained.matches):
        ids, roads, distances_m = table.select(["image_id", "road_id", "distance_m"]).to_pydict().values()
        rows = zip(ids, city.rows_of(roads).tolist(), distances_m, strict=True)
        database.executemany("INSERT INTO matches VALUES (?, ?, ?)", rows)
    return sorted(shard for (shard,) in database.execute("SELECT DISTINCT shard FROM places NATURAL JOIN matches"))


def _read_packs(database: sqlite3.Connection, city: EmbeddedCity, images: Images, shards: list[int]) -> Iterator[_Pack]:
    """Yield a pack for each of the `shards` of image vectors, from a database that `_join` has filled."""
    query = "SELECT * FROM places NATURAL JOIN matches WHERE shard = ? ORDER BY places.rowid, distance_m, matches.rowid"
    for number, shard in enumerate(shards):
        pairs = pd.read_sql(query, database, params=(shard,))
        photos = pairs.drop_duplicates("image_id")
        vectors = vector_matrix(city.store.read_table(images.vectors[shard], ["embedding"])["embedding"])[photos["row"]]
        matches = np.column_stack([pairs["image_id"].factorize()[0], pairs["road"]])
        yield _pack(number, photos["image_id"].to_numpy(), photos[["lon", "lat"]].to_numpy(), vectors, matches)


def _fit_whitening(batches: Iterable[Array]) -> tuple[Array, Array]:
    """Return the mean and the projection of a PCA whitening. All streets look alike, and this brings out details."""
    moments = [(len(x), x.mean(axis=0), covariance_of(x)) for x in map(unit_rows, batches)]
    counts, means, covariances = map(np.array, zip(*moments, strict=True))
    shares = counts / counts.sum()
    mean = shares @ means
    offsets = means - mean
    within_batches = np.tensordot(shares, covariances, 1)
    between_batches = offsets.T * shares @ offsets
    variances, axes = axes_of_covariance(within_batches + between_batches, COMPONENTS)
    variances = variances.clip(0)
    # Adding the mean variance keeps the directions that few photos span from being blown up.
    projection = axes / np.sqrt(variances + variances.mean() + 1e-12)
    return mean.astype(np.float32), projection.astype(np.float32)


def _lead(scores: Array, best_scores: Array) -> Array:
    """Return how far each score lies above the runners-up, in their standard deviations, compressed by asinh."""
    rest = best_scores[1:RUNNERS_UP]
    if len(rest) <= 1:
        return np.zeros_like(scores)
    return np.asarray(np.arcsinh((scores - rest.mean()) / max(rest.std(), 1e-6)))


def _distances_m(photos: Array, other: Array) -> Array:
    return np.asarray(np.linalg.norm(photos["place"] - other["place"], axis=1))


def _is_duplicate(photos: Array, other: Array, apart_m: float) -> Array:
    """Mark the `photos` that share a road with the photo `other`, or lie within `apart_m` of it."""
    return np.asarray((photos["road"] == other["road"]) | (_distances_m(photos, other) < apart_m))


class PhotoIndex:
    """An exact index in a temporary file, of about 1 KB for each photo. Only one pack at a time is in memory."""

    def __init__(self, city: EmbeddedCity) -> None:
        self._road_count = len(city.lines)
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        images = city.trained.earlier(IMAGES)
        if images:
            with closing(sqlite3.connect("")) as database:  # A temporary database on disk, for a join beyond memory.
                shards = _join(database, city, images)
                sample = _read_packs(database, city, images, shards[:: len(shards) // _WHITENING_PACKS + 1])
                self._mean, self._projection = _fit_whitening(pack.vectors for pack in sample)
                self._layouts = list(map(self._append, _read_packs(database, city, images, shards)))
            return
        log.warning(f"This run of {city.store.name} has no single photos on record, so its roads' means are searched")
        roads, column = city.pooled("embedding")
        means = vector_matrix(column)
        matches = np.column_stack([np.arange(len(roads)), roads])
        self._mean, self._projection = _fit_whitening([means[:: len(means) // _WHITENING_ROADS + 1]])
        lon_lat = np.column_stack(measure(city.lines[roads])[1:])
        self._layouts = [self._append(_pack(0, np.full(len(roads), ""), lon_lat, means, matches))]

    def _whiten(self, vectors: Array) -> Array:
        return unit_rows((unit_rows(vectors) - self._mean) @ self._projection)

    def _append(self, pack: _Pack) -> list[tuple[np.dtype, int, tuple[int, ...]]]:
        """Write the pack to the file with its vectors whitened, and return each array's type, offset and shape."""
        layout = []
        for array in pack._replace(vectors=self._whiten(pack.vectors)):
            offset = self._file.seek(-self._file.tell() % _ALIGNMENT_BYTES, os.SEEK_CUR)
            layout.append((array.dtype, offset, array.shape))
            array.tofile(self._file)
        return layout

    def _load(self, pack: int) -> _Pack:
        """Map a pack's arrays from the file into memory."""
        arrays = (np.memmap(self._file, dtype, "r", offset, shape) for dtype, offset, shape in self._layouts[pack])
        return _Pack(*map(np.asarray, arrays))

    def _scored(self, query: Array) -> Iterator[Array]:
        """Yield each pack's photos with their scores."""
        sums, counts = np.zeros((2, self._road_count), np.float32)
        # A road's photos may lie in several packs, so the cosines wait in a file until every road's mean is known.
        with tempfile.TemporaryFile() as cosines:
            for pack in map(self._load, range(len(self._layouts))):
                own = pack.vectors @ query
                numbers, roads = pack.matches.T
                np.add.at(sums, roads, own[numbers])
                np.add.at(counts, roads, np.float32(1))
                cosines.write(own.tobytes())
            cosines.seek(0)
            for pack in map(self._load, range(len(self._layouts))):
                own = np.frombuffer(cosines.read(4 * len(pack.ids)), np.float32)
                photos = pack.photos.copy()
                mixed = _OWN_WEIGHT * own + (1 - _OWN_WEIGHT) * sums[photos["road"]] / counts[photos["road"]]
                photos["score"] = np.where(own > COPY_COSINE, own, mixed)
                yield photos

    def _best(self, query: Array, count: int, apart_m: float) -> Array:
        """Return the `count` best photos that lie on different roads and `apart_m` apart, from a running top k."""
        found: Array = np.empty(0, _PHOTO)
        limit = max(8 * count, _CANDIDATES)

        def is_duplicate(rows: Array, row: int) -> Array:
            return _is_duplicate(best.take(rows), best[row], apart_m)

        while True:
            best = found[:0]
            for photos in self._scored(query):
                for better in found:
                    photos = photos.compress(~_is_duplicate(photos, better, apart_m))
                best = np.concatenate([best, photos.take(top_k(photos["score"], limit))])
                best = best.take(top_k(best["score"], limit))
            found = np.concatenate([found, best[top_k_distinct(best["score"], count - len(found), is_duplicate)]])
            # A few crowded places can fill the top k. The next round then leaves their photos out.
            if len(found) == count or len(best) < limit:
                return found

    def search(self, query: Array, top: int, *, distinct: bool) -> pd.DataFrame:
        """Return each found road's `row`, `score`, the score's `lead` over the runners-up, and matching `image_id`."""
        query = self._whiten(query[None])[0]
        places = self._best(query, max(top, RUNNERS_UP), PLACE_M)
        found = places[:top] if distinct else self._best(query, top, apart_m=0)
        lead = _lead(found["score"], places["score"])
        scores = found["score"].astype(float)
        ids = [self._load(photo["pack"]).ids[photo["number"]].decode() or None for photo in found]
        return pd.DataFrame({"row": found["road"], "score": scores, "lead": lead, "image_id": ids})
