import numpy as np
import pandas as pd
import pytest
import shapely

from garner_ray.geo import traces
from garner_ray.geo.line_matching import metres_travelled, shares_along
from garner_ray.geo.network import RoadNetwork

JUNCTIONS = {
    "a": (0, 0), "b": (200, 0), "c": (204, 0), "d": (400, 0), "e": (200, 200), "f": (0, 12), "g": (180, 12),
}  # fmt: skip
# A two-way street with a very short block, a one-way street off it, and a service road 12 m beside it.
ROADS = ["ab", "ba", "bc", "cb", "cd", "dc", "be", "fg", "gf"]
LINES = shapely.linestrings([[JUNCTIONS[end] for end in road] for road in ROADS])
NETWORK = RoadNetwork(
    shapely.STRtree(LINES),
    np.array([[list(JUNCTIONS).index(end) for end in road] for road in ROADS]),
    np.array([road[::-1] not in ROADS for road in ROADS]),
)


def travelled(*points):
    found = metres_travelled(np.array([shapely.LineString(points)]), NETWORK)
    return {ROADS[row]: metres for row, metres in zip(found["row"], found["metres"], strict=True)}


@pytest.mark.parametrize(
    ("points", "expected"),
    [
        pytest.param([(0, 0), (200, 0), (204, 0), (400, 0)], {"ab": 200, "bc": 4, "cd": 196}, id="short block"),
        pytest.param([(150, 2), (50, 2)], {"ba": 100}, id="part of a road"),
        pytest.param([(50, 0), (53, 0)], {"ab": 3}, id="a few steps"),
        pytest.param([(0, 0), (120, 0), (120, 0), (0, 0)], {"ab": 120, "ba": 120}, id="u-turn"),
        pytest.param([(0, 0), (100, 0), (0, 0), (100, 0)], {"ab": 200, "ba": 100}, id="twice"),
        pytest.param([(200, 200), (200, 0), (0, 0)], {"be": 200, "ba": 200}, id="against a one-way street"),
        pytest.param([(404, 0), (304, 0)], {"dc": 100}, id="past a dead end"),
        pytest.param([(0, 12), (180, 12)], {"fg": 180}, id="service road"),
        pytest.param([(0, 900), (4e6, 900)], {}, id="far off"),
    ],
)
def test_a_drawn_route_takes_its_roads_without_fastmm(monkeypatch, caplog, points, expected):
    monkeypatch.setattr(traces, "is_available", lambda: False)
    assert travelled(*points) == pytest.approx(expected, abs=0.01)
    assert not caplog.records


def test_a_trace_keeps_to_one_street_where_its_fixes_are_nearer_to_another():
    fixes = [(0, -3), (40, 2), (80, 9), (120, 8), (160, -4), (240, 7), (300, -6), (400, 0)]
    assert travelled(*fixes) == pytest.approx({"ab": 200, "bc": 4, "cd": 196}, abs=1)


def test_each_route_of_a_mixed_batch_keeps_its_number():
    lines = [[(220, 9), (300, -9), (390, 9)], [(0, 900), (50, 900)], [(200, 0), (200, 200)], [(190, -9), (10, -9)]]
    found = metres_travelled(np.array([shapely.LineString(points) for points in lines]), NETWORK)
    assert sorted(zip(found["route"], np.take(ROADS, found["row"]), strict=True)) == [(0, "cd"), (2, "be"), (3, "ba")]


def test_a_road_of_another_version_of_the_map_must_run_the_same_way():
    shares = shares_along(
        shapely.linestrings([[(100, 1), (200, 1)], [(200, 200), (200, 0)], [(400, 1), (0, 1)]]), LINES
    )
    expected = pd.Series({(0, ROADS.index("ab")): 1, (2, ROADS.index("ba")): 0.5, (2, ROADS.index("dc")): 0.5})
    assert shares.to_dict() == expected.to_dict()
