import numpy as np
import pytest
import shapely
from pyproj import Geod
from scipy import sparse

from garner_ray.geo.nearby import points_along, sums_near, to_ecef, to_lon_lat

EARTH = Geod(ellps="WGS84")


@pytest.mark.parametrize("centre", [(24.9, 60.2), (179.999, -17), (0, 0)])
def test_sums_follow_true_distances_anywhere_on_earth(centre):
    rng = np.random.default_rng(0)
    things, places = centre + rng.uniform(-0.01, 0.01, (4000, 2)), centre + rng.uniform(-0.005, 0.005, (20, 2))
    things[:, 0] = (things[:, 0] + 180) % 360 - 180
    amounts = rng.random((4000, 2)) * [1, 5]
    distance_m = np.stack([EARTH.inv(*np.tile(place, (4000, 1)).T, *things.T)[2] for place in places])
    found = sums_near(to_ecef(places), to_ecef(things), sparse.csr_array(amounts), 400)
    np.testing.assert_allclose(found, (1 - (distance_m / 400) ** 2).clip(0) @ amounts, rtol=0.08)


def test_pieces_of_a_line_are_even_and_the_same_in_both_directions():
    line = shapely.LineString([(10, 50), (10.001, 50), (10.001, 50.002)])
    points, owners, length_m = points_along(np.array([line, line.reverse(), shapely.LineString([(1, 1), (1, 1)])]), 30)
    assert np.bincount(owners).tolist() == [10, 10, 1]
    np.testing.assert_array_equal(points[:10], points[10:20])
    np.testing.assert_allclose(length_m[:10], EARTH.geometry_length(line) / 10, rtol=1e-4)
    assert shapely.distance(line, shapely.points(to_lon_lat(points[:10]))).max() < 1e-7
    np.testing.assert_allclose(to_lon_lat(points[20:]), [[1, 1]])
