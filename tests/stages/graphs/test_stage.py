"""The sharded stages, as Ray ran them, against brute force on the whole town."""

import geopandas as gpd
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import shapely
from scipy.spatial.distance import cdist

from garner_ray.graphs.sharded import ShardedGraph, shard_starts
from garner_ray.stages.graphs import GRAPHS
from garner_ray.stages.roads import ROADS
from garner_ray.store.city import CityStore
from tests import plain
from tests.made_up import copy_of, street_grid, table_of


def stored_graph(city, name):
    tables = city.stage("roads").manifest().tables | city.stage("graphs").manifest().tables
    return ShardedGraph(city, tables[name]).whole().toarray()


def crosses_shards(city, matrix):
    starts = shard_starts(city.stage("roads").manifest().tables["roads"])
    targets, sources = (np.searchsorted(starts, rows, side="right") for rows in np.nonzero(matrix))
    return (targets != sources).sum() > 20


def stored_features(city):
    features = GRAPHS.required(city).features(ROADS.required(city))
    return np.concatenate([features.rows(city, shard) for shard in range(len(features.attributes))])


@pytest.fixture(scope="module")
def distances_m(trained):
    """[road, photo], in a transverse Mercator plane through the town."""
    roads, images = table_of(trained, "roads").to_pandas(), table_of(trained, "images").to_pandas()
    plane = "+proj=tmerc +lon_0=24.91 +ellps=WGS84"
    lines = gpd.GeoSeries.from_wkb(roads.geometry, crs=4326).to_crs(plane)
    points = gpd.GeoSeries.from_xy(images.lon, images.lat, crs=4326).to_crs(plane)
    return np.array([points.distance(line) for line in lines])


def test_shards_are_of_similar_size_and_split_no_cell(trained):
    shards = [trained.read_table(file) for file in trained.stage("roads").manifest().tables["roads"]]
    cells = [set(shard["h3"].to_pylist()) for shard in shards]
    assert len(shards) >= 5
    assert max(map(len, shards)) < 1.5 * min(map(len, shards))
    assert sum(map(len, cells)) == len(set().union(*cells))


def test_topology_and_diffusion(trained):
    roads = table_of(trained, "roads")
    adjacency = plain.topology(roads["u"], roads["v"])
    assert crosses_shards(trained, adjacency)
    np.testing.assert_allclose(stored_graph(trained, "topology"), plain.norm(adjacency), atol=1e-6)
    np.testing.assert_allclose(stored_graph(trained, "diffusion"), plain.diffusion(adjacency), atol=1e-5)


def test_matches(trained, distances_m):
    road_ids, image_ids = table_of(trained, "roads")["road_id"], table_of(trained, "images")["image_id"]
    expected = {
        (image_ids[photo].as_py(), road_ids[road].as_py()): distances_m[road, photo]
        for road, photo in zip(*np.nonzero(distances_m <= 50), strict=True)
    }
    matches = table_of(trained, "matches").to_pylist()
    assert len(matches) == len(expected)
    assert {(m["image_id"], m["road_id"]): m["distance_m"] for m in matches} == pytest.approx(expected, abs=0.01)


def test_pooling(trained, distances_m):
    vectors, near = np.array(table_of(trained, "images")["embedding"].to_pylist()), distances_m <= 50
    has_photos = near.any(axis=1)
    expected = near @ vectors / near.sum(axis=1, keepdims=True).clip(1)
    expected[~has_photos] = expected[has_photos].mean(axis=0)
    assert 50 < has_photos.sum() < len(near) - 50
    np.testing.assert_allclose(stored_features(trained)[:, -16:], expected, atol=1e-6)


def assert_nearest(graph, distances, rows, k):
    for road in rows:
        sources = np.setdiff1d(np.flatnonzero(graph[road]), road)
        expected = np.sort(distances[road, np.setdiff1d(rows, road)])[:k]
        np.testing.assert_allclose(np.sort(distances[road, sources]), expected, atol=2e-3)


def test_knn(trained, distances_m):
    graph, vectors = stored_graph(trained, "similarity"), stored_features(trained)[:, -16:]
    has_photos = (distances_m <= 50).any(axis=1)
    assert trained.stage("graphs").manifest().counts["index_shards"] >= 3
    assert crosses_shards(trained, graph)
    for rows in (np.flatnonzero(has_photos), np.flatnonzero(~has_photos)):
        assert_nearest(graph, cdist(vectors, vectors), rows, 6)
    np.testing.assert_allclose(graph, plain.norm((graph > 0).astype(float)), atol=1e-6)
    assert graph.diagonal().all()
    assert set((graph[:, ~has_photos] > 0).sum(axis=0)) == {7}


def test_without_images_roads_are_compared_by_attributes(garner, trained, tmp_path):
    city = copy_of(trained, tmp_path)
    settings = ["--set", "graphs.distance=cosine", "--set", "graphs.neighbours=3"]
    garner("build-graphs", "--store", tmp_path, "--city", "town", "--no-images", *settings)
    attributes = stored_features(city)
    distances = np.sqrt(2 * cdist(attributes, attributes, "cosine").clip(0))
    assert_nearest(stored_graph(city, "similarity"), distances, np.arange(len(attributes)), 3)


def test_another_radius_encodes_nothing(garner, trained, tmp_path, distances_m):
    copy_of(trained, tmp_path)
    stages = garner("build-graphs", "--store", tmp_path, "--city", "town", "--set", "graphs.radius_m=30")["stages"]
    assert [stage["ran"] for stage in stages.values()] == [False, False, True]
    assert stages["build-graphs"]["counts"]["matches"] == (distances_m <= 30).sum()


def test_an_approximate_search_reports_its_true_recall(garner, trained, tmp_path, distances_m):
    city = copy_of(trained, tmp_path)
    stages = garner("build-graphs", "--store", tmp_path, "--city", "town", "--set", "graphs.search=approximate")[
        "stages"
    ]
    counts, rows = stages["build-graphs"]["counts"], np.flatnonzero((distances_m <= 50).any(axis=1))
    vectors, graph = stored_features(city)[rows, -16:], stored_graph(city, "similarity")[np.ix_(rows, rows)]
    distances = cdist(vectors, vectors)
    is_true_neighbour = distances <= np.sort(distances, axis=1)[:, [6]] + 1e-4
    assert counts["knn_probes"] < 1.5 * np.sqrt(counts["distinct_vectors"]) / 2
    assert 0.9 < counts["knn_recall"] == pytest.approx(is_true_neighbour[graph > 0].mean(), abs=0.05)
    assert "knn_recall" not in trained.stage("graphs").manifest().counts


def test_a_new_photo_has_only_the_shards_around_it_matched_again(garner, tmp_path):
    # Four villages, 11 km apart.
    villages = [street_grid(3, lon=24.9, lat=60.0 + number / 10) for number in range(4)]
    pd.concat(villages)[["geometry"]].to_file(tmp_path / "roads.gpkg")
    points = shapely.get_coordinates(shapely.centroid(pd.concat(villages).geometry.to_numpy()))
    rows = [{"id": n, "lon": lon, "lat": lat, "embedding": [n, 1.0]} for n, (lon, lat) in enumerate(points)]
    options = ["--roads", tmp_path / "roads.gpkg", "--images", tmp_path / "photos.parquet"]
    options += ["--city", "c", "--set", f"roads.shard_roads={2 * len(villages[0])}"]

    def build(store, photos):
        pq.write_table(pa.Table.from_pylist(photos), tmp_path / "photos.parquet")
        garner("build-graphs", "--store", tmp_path / store, *options)
        city = CityStore(str(tmp_path / store), "c")
        return len(city.stage("graphs").receipt_keys("match_photos")), city.stage("graphs").manifest()

    assert build("grown", rows[:-1])[0] == 4
    (tasks, grown), (_, whole) = build("grown", rows), build("whole", rows)
    assert tasks == 5
    assert (grown.tables, grown.counts) == (whole.tables, whole.counts)
