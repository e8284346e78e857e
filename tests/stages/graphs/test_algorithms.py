import numpy as np
import pytest
import shapely
from hypothesis import given
from hypothesis import strategies as st
from pyproj import Geod
from scipy import sparse

from garner_ray.geo.cells import HALO_RESOLUTION, ROAD_RESOLUTION, cells_at
from garner_ray.geo.lines import measure
from garner_ray.geo.matching import RoadMatcher
from garner_ray.graphs.diffusion import diffuse
from garner_ray.graphs.matrices import link_roads, normalise, with_self_loops
from garner_ray.stages.graphs.similarity import Threshold, deal_edges, k_nearest, threshold_edges
from tests import plain
from tests.made_up import street_grid

EARTH = Geod(ellps="WGS84")


@pytest.mark.parametrize(("lon", "lat", "radius_m"), [(-74, 40.7, 50), (179.997, -16.8, 50), (19, 70, 50), (0, 0, 900)])
def test_matching_equals_geodesic_brute_force(lon, lat, radius_m):
    lines = np.array(street_grid(4, lon=lon, lat=lat, spacing_m=5 * radius_m).geometry.values)
    rng = np.random.default_rng(0)
    photo_lon, photo_lat, _ = EARTH.fwd(
        [lon] * 150, [lat] * 150, rng.uniform(-20, 110, 150), rng.uniform(0, 22 * radius_m, 150)
    )
    photo_lon, photo_lat = np.array(photo_lon), np.array(photo_lat)
    line_ends = shapely.get_coordinates(lines).reshape(-1, 4)
    along = np.array([EARTH.npts(*ends, 200, initial_idx=0, terminus_idx=0) for ends in line_ends])
    pairs = np.broadcast_arrays(photo_lon[:, None, None], photo_lat[:, None, None], along[..., 0], along[..., 1])
    expected = EARTH.inv(*pairs)[2].min(axis=2)

    _, mid_lon, mid_lat = measure(lines)
    matcher = RoadMatcher(lines, cells_at(lon=mid_lon, lat=mid_lat, resolution=ROAD_RESOLUTION), radius_m)
    cells = cells_at(lon=photo_lon, lat=photo_lat, resolution=HALO_RESOLUTION)
    photo, road, distance_m = matcher.match(lon=photo_lon, lat=photo_lat, cells=cells)
    assert len(photo) > 30
    assert set(zip(photo, road, strict=True)) == set(zip(*np.nonzero(expected <= radius_m), strict=True))
    np.testing.assert_allclose(distance_m, expected[photo, road], atol=radius_m / 50)


@given(st.lists(st.tuples(st.integers(0, 12), st.integers(0, 12)), min_size=1, max_size=30))
def test_diffusion_equals_the_dense_form_on_any_small_network(segments):
    adjacency = plain.topology(*zip(*segments, strict=True))
    expected = plain.diffusion(adjacency)
    found = diffuse(sparse.csr_array(plain.norm(adjacency).T.astype(np.float32)), np.arange(len(segments)))
    np.testing.assert_allclose(found.toarray(), expected, atol=1e-4)


@given(st.lists(st.tuples(st.integers(0, 12), st.integers(0, 12)), min_size=1, max_size=30))
def test_the_topology_view_equals_the_dense_form_on_any_small_network(segments):
    found = normalise(with_self_loops(link_roads(*np.transpose(segments))))
    np.testing.assert_allclose(found.toarray(), plain.norm(plain.topology(*zip(*segments, strict=True))), atol=1e-6)


@given(st.lists(st.integers(1, 12), min_size=1, max_size=12), st.integers(1, 8), st.integers(0, 99))
def test_dealt_edges_are_nearest_neighbours(sizes, k, seed):
    rng = np.random.default_rng(seed)
    groups = rng.permutation(np.repeat(np.arange(len(sizes)), sizes))
    points = rng.random((len(sizes), 2))
    between = np.linalg.norm(points[:, None] - points, axis=2)
    ids = np.arange(len(sizes))
    nearest, _ = k_nearest(np.tile(ids, (len(ids), 1)), between, ids, k)

    graph = deal_edges(groups, nearest, k)
    assert not graph.diagonal().any()
    assert set(graph.data) <= {1}
    for road, group in enumerate(groups):
        expected = np.sort(np.delete(between[group, groups], road))[:k]
        np.testing.assert_array_equal(np.sort(between[group, groups[graph[[road]].indices]]), expected)


def test_ties_make_no_hubs():
    # 500 identical roads, and 500 others that all have those as their nearest.
    groups = np.concatenate([np.zeros(500, int), np.arange(1, 501)])
    nearest = np.array([[1]] + [[0]] * 500)
    sent = deal_edges(groups, nearest, 6).sum(axis=0)
    assert set(sent[:500]) == {12}


def test_the_threshold_graph_holds_exactly_the_similar_pairs():
    points, ids = np.random.default_rng(0).normal(size=(40, 3)), np.arange(40)
    between = np.linalg.norm(points[:, None] - points, axis=2)
    nearest, squared = k_nearest(np.tile(ids, (40, 1)), between**2, ids, 64)
    graph, _ = threshold_edges(ids, nearest, squared, 64, Threshold(0.5, 6))
    np.testing.assert_array_equal(graph.toarray() + np.eye(40), 1 / (1 + between) >= 0.5)
    assert threshold_edges(ids, nearest, squared, 64, Threshold(None, 6))[0].nnz == pytest.approx(6 * 40, abs=2)
