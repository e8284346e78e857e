import tracemalloc
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from scipy.spatial.distance import cdist

from garner_ray.analysis.search import photo_index
from garner_ray.analysis.search.photo_index import PhotoIndex
from garner_ray.arrays import unit_rows, vector_column
from garner_ray.geo.nearby import to_ecef
from garner_ray.store.city import CityStore

ROADS = 60


def city_of(folder, packs, pack_photos, dim=24):
    """Roads 33 m apart in a row. Each photo matches the two nearest, except every seventh, which matches none."""
    rng, store, count = np.random.default_rng(0), CityStore(str(folder), "row"), packs * pack_photos
    along, (shard, row) = rng.uniform(0, ROADS - 1, count), np.divmod(rng.permutation(count), pack_photos)
    photos = pd.DataFrame({"image_id": [f"é{n}" for n in range(count)], "lon": along * 3e-4, "lat": 0.0})
    photos = photos.assign(shard=shard, row=row)
    vectors = (rng.normal(size=(ROADS, dim))[along.astype(int)] + rng.normal(size=(count, dim))).astype("f4")
    matches = pd.concat(
        photos[["image_id"]].assign(road_id=road.astype(int).astype(str), distance_m=33 * abs(road - along))
        for road in (np.floor(along), np.ceil(along))
    ).drop(range(0, count, 7))

    def stored(frame):
        starts = range(0, len(frame), pack_photos)
        return [store.stage("any").write_table("t", pa.table(frame[start : start + pack_photos])) for start in starts]

    tables = (pa.table({"embedding": vector_column(v)}) for v in np.split(vectors[np.lexsort([row, shard])], packs))
    packed = [store.stage("any").write_table("vectors", table) for table in tables]
    images = SimpleNamespace(places=stored(photos), vectors=packed)
    trained = SimpleNamespace(matches=stored(matches.reset_index(drop=True)), earlier=lambda _: images)
    city = SimpleNamespace(store=store, trained=trained, lines=range(ROADS), rows_of=lambda ids: np.array(ids, int))
    return city, photos.assign(vector=list(vectors)), matches


def brute_force(photos, matches, query, apart_m):
    photos = photos.merge(matches.sort_values("distance_m").drop_duplicates("image_id")).set_index("image_id")
    vectors = unit_rows(np.stack(photos["vector"]).astype(float))
    variances, directions = np.linalg.eigh(np.cov(vectors.T, ddof=0))
    projection, mean = directions / np.sqrt(variances + variances.mean()), vectors.mean(axis=0)
    cosines = 1 - cdist((vectors - mean) @ projection, (unit_rows(query[None]) - mean) @ projection, "cosine")[:, 0]
    own = pd.Series(cosines, photos.index)
    of_roads = own[matches["image_id"]].groupby(matches["road_id"].to_numpy()).mean()
    photos["score"] = own.where(own > 0.95, (own + photos["road_id"].map(of_roads)) / 2)
    photos, kept = photos.sort_values("score", ascending=False), []
    places, roads = to_ecef(photos[["lon", "lat"]].to_numpy()), photos["road_id"].to_numpy()
    for one, distances_m in enumerate(cdist(places, places)):
        if all(distances_m[other] >= apart_m and roads[other] != roads[one] for other in kept):
            kept.append(one)
    return photos.iloc[kept]


@pytest.mark.parametrize("candidates", [1, 1024])
def test_photo_search_equals_brute_force(tmp_path, monkeypatch, candidates):
    monkeypatch.setattr(photo_index, "_CANDIDATES", candidates)  # With few, a search takes several rounds.
    city, photos, matches = city_of(tmp_path, packs=5, pack_photos=300)
    index = PhotoIndex(city)
    for query in (photos["vector"][0], photos["vector"][1], np.ones(24, "f4")):
        for distinct, apart_m in ((True, 50), (False, 0)):
            expected = brute_force(photos, matches, query, apart_m)
            for top in (1, 10, 1000):
                found = index.search(query, top, distinct=distinct)
                assert list(found["image_id"]) == list(expected.index[:top])
                assert list(found["row"]) == list(expected["road_id"][:top].astype(int))
                np.testing.assert_allclose(found["score"], expected["score"][:top], atol=1e-5)


@pytest.mark.slow
def test_memory_does_not_grow_with_the_photos(tmp_path, monkeypatch):
    monkeypatch.setattr(photo_index, "_WHITENING_PACKS", 2)
    peaks = []
    for packs in (3, 31):
        city, *_ = city_of(tmp_path, packs, pack_photos=1000, dim=64)
        tracemalloc.start()
        PhotoIndex(city).search(np.ones(64, "f4"), 10, distinct=True)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] - peaks[0] < 20 * 28_000  # Bytes for each added photo, whose vector alone takes 256.
