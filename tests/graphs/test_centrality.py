import networkx as nx
import numpy as np
import pytest
import shapely
from scipy import sparse

from garner_ray.graphs.centrality import path_sums
from garner_ray.graphs.streets import bends, junction_shapes, straight_streets


@pytest.fixture(scope="module")
def graph():
    graph, rng = nx.gnm_random_graph(150, 330, seed=0, directed=True), np.random.default_rng(0)
    nx.set_edge_attributes(graph, {edge: rng.uniform(1, 2) for edge in graph.edges}, "weight")
    return graph


def test_betweenness_from_every_source_is_networkxs(graph):
    sums = path_sums(sparse.csr_array(nx.to_scipy_sparse_array(graph)), np.arange(150), np.inf)
    np.testing.assert_allclose(
        sums[:, 2], list(nx.betweenness_centrality(graph, normalized=False, weight="weight").values())
    )


def test_a_limit_and_a_sample_count_exactly_their_paths(graph):
    expected, sources = np.zeros((150, 3)), np.arange(0, 150, 2)
    for source in sources:
        costs, paths = nx.single_source_dijkstra(graph, source, cutoff=6)
        for road in set(costs) - {source}:
            expected[road, :2] += 1, costs[road]
            expected[paths[road][1:-1], 2] += 1
    np.testing.assert_allclose(path_sums(sparse.csr_array(nx.to_scipy_sparse_array(graph)), sources, 6), expected)


def test_bends_add_up_and_a_repeated_point_is_no_turn():
    lines = [[(0, 0), (1, 0), (1, 0), (1, 1), (2, 1)], [(0, 0), (0, 0)], [(0, 1), (0, 0)]]
    found = bends(np.array([shapely.LineString(np.array(line) / 1000) for line in lines]))
    np.testing.assert_allclose(found, [[90, 90, 180], [0, 0, 0], [180, 180, 0]], atol=1e-3)


def test_at_a_fork_only_the_straighter_road_carries_the_street_on():
    street = straight_streets(5, np.array([0, 0, 1, 3]), np.array([1, 2, 3, 4]), np.array([5, 15, 0, 60]))
    assert street[0] == street[1] == street[3]
    assert len(set(street)) == 3


def test_a_branch_that_leads_nowhere_is_told_from_a_block():
    # A triangle, with a tail of two roads. One street is two-way, and one junction has a loop.
    degree, is_dead = junction_shapes(np.array([0, 1, 2, 1, 2, 3, 0]), np.array([1, 2, 0, 0, 3, 4, 0]))
    assert (degree.tolist(), is_dead.tolist()) == ([2, 2, 3, 2, 1], [False, False, False, True, True])
