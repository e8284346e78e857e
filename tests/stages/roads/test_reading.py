import geopandas as gpd
import numpy as np
import pytest
import shapely

from garner_ray.errors import GarnerError
from garner_ray.graphs.matrices import link_roads
from garner_ray.stages.roads import RoadSettings
from garner_ray.stages.roads.attributes import VOCABULARY, attribute_matrix, parse_attributes
from garner_ray.stages.roads.read import read_roads
from tests.made_up import street_grid, write_osm

NODES = {number: (10 + number % 4 * 0.001, 50 + number // 4 * 0.001) for number in range(1, 17)}


def read(path, **settings):
    return parse_attributes(read_roads(RoadSettings(source=str(path), **settings))[0])


def ends(roads):
    return sorted(zip(roads["u"].to_pylist(), roads["v"].to_pylist(), strict=True))


def link_count(roads):
    return link_roads(*(roads[end].to_numpy(zero_copy_only=False) for end in ("start", "end"))).nnz


@pytest.mark.parametrize(
    ("ways", "expected"),
    [
        pytest.param([([1, 2, 3], {})], [(1, 3), (3, 1)], id="two-way"),
        pytest.param([([1, 2, 3], {"oneway": "-1"})], [(3, 1)], id="against the nodes"),
        pytest.param([([1, 2, 6, 1], {"junction": "roundabout"})], [(1, 1)], id="lone roundabout"),
        pytest.param([([1, 2], {}), ([3, 2], {})], [(1, 3), (3, 1)], id="merged"),
        pytest.param([([1, 2], {}), ([2, 3], {"oneway": "yes"})], [(1, 2), (2, 1), (2, 3)], id="becomes one-way"),
        pytest.param([([1, 2, 99, 3, 7], {"oneway": "yes"})], [(1, 2), (3, 7)], id="cut at an absent node"),
        pytest.param([([1, 2], {"oneway": "yes"}), ([2, 3], {"highway": "footway"})], [(1, 2)], id="not for cars"),
        pytest.param([([1, 2], {"oneway": "yes"}), ([2, 3], {"access": "private"})], [(1, 2)], id="private"),
        pytest.param(
            [(way, {"oneway": "yes"}) for way in ([4, 1], [1, 2, 3], [1, 6, 3], [3, 7], [7, 11, 10, 7], [13, 14])],
            [(1, 3), (1, 3), (3, 7), (4, 1), (7, 7), (13, 14)],
            id="parallel roads, a loop and an island",
        ),
    ],
)
def test_osm_ways_become_roads(tmp_path, ways, expected):
    roads = read(write_osm(tmp_path / "map.osm", NODES, ways))
    assert ends(roads) == expected
    assert len(set(roads["road_id"].to_pylist())) == len(expected)


def test_merged_ways_give_one_value_and_count_what_is_unreadable(tmp_path):
    ways = [([1, 2], {"maxspeed": "30", "lanes": "many"}), ([2, 3], {"highway": "primary", "maxspeed": "50"})]
    roads = read(write_osm(tmp_path / "map.osm", NODES, ways))
    road = roads.to_pylist()[0]
    assert (road["highway"], road["maxspeed_kph"], road["lanes"], road["osm_way_ids"]) == ("primary", 40, None, [1, 2])
    assert road["unreadable_lanes"]
    hot = {name for name, value in zip(VOCABULARY[:-1], attribute_matrix(roads)[0][:-1], strict=True) if value}
    assert hot == {"highway=primary", "oneway=False", "lanes=None", "maxspeed_kph=<=45"}


def test_a_random_map_is_simplified_as_osmnx_does(tmp_path):
    import osmnx

    streets = street_grid(12, seed=3)[lambda frame: np.random.default_rng(0).random(len(frame)) < 0.75]
    nodes = {}
    for row in streets.itertuples():
        nodes[row.u + 1], nodes[row.v + 1] = (tuple(np.round(point, 7)) for point in row.geometry.coords)
    ways = [([row.u + 1, row.v + 1], {"oneway": "yes" * row.oneway}) for row in streets.itertuples()]
    path = write_osm(tmp_path / "map.osm", nodes, ways)
    graph = osmnx.graph_from_xml(path, retain_all=True)
    roads = read(path)
    assert len(roads) < len(streets) + (~streets.oneway).sum()
    assert ends(roads) == sorted(graph.edges(keys=False))
    assert roads["length_m"].to_numpy().sum() == pytest.approx(graph.size("length"), rel=0.005)


@pytest.mark.parametrize(
    ("name", "count", "km", "links"),
    [
        ("monaco", 703, 72.6, 1265),
        ("liechtenstein", 4297, 691.2, 11669),
        ("baltimore", 5526, 691.4, 15720),
        ("malta", 40533, 3952.2, 112672),
        ("porto", 122899, 15915.7, 333302),
    ],
)
def test_real_extracts_agree_with_osmnx(data, name, count, km, links):
    roads = read(data / f"osm/{name}.osm.pbf")
    found = (len(roads), roads["length_m"].to_numpy().sum() / 1000, link_count(roads))
    assert found == pytest.approx((count, km, links), rel=0.002)


@pytest.mark.parametrize(("name", "count"), [("london", 25864), ("manhattan", 9888)])
def test_real_layers(data, name, count):
    assert len(read(data / name / "roads.gpkg")) == count


def test_osmnx_files_take_their_direction_from_from_and_to(tmp_path):
    line = shapely.LineString([(10, 50), (10.001, 50)])
    columns = {"u": [1], "v": [2], "from": [2], "to": [1], "oneway": [True]}
    gpd.GeoDataFrame(columns, geometry=[line], crs=4326).to_file(tmp_path / "roads.gpkg")
    assert ends(read(tmp_path / "roads.gpkg")) == [(2, 1)]


def test_row_order_projection_and_junction_ids_do_not_change_the_network(tmp_path):
    streets = street_grid(6)
    streets.to_file(tmp_path / "plain.gpkg")
    streets[::-1].to_file(tmp_path / "reversed.gpkg")
    streets.drop(columns=["u", "v"]).to_crs(3067).to_file(tmp_path / "bare.shp")
    plain, backwards, bare = (read(tmp_path / name) for name in ("plain.gpkg", "reversed.gpkg", "bare.shp"))
    assert plain.sort_by("road_id").equals(backwards.sort_by("road_id"))
    assert len(bare) == len(plain) == 2 * len(streets) - streets.oneway.sum()
    brute_force = (plain["u"].to_numpy()[:, None] == plain["v"].to_numpy()).sum()
    assert link_count(bare) == link_count(plain) == brute_force


def test_a_file_with_both_directions_is_not_doubled(tmp_path):
    line = shapely.LineString([(10, 50), (10.001, 50)])
    frame = gpd.GeoDataFrame({"u": [1, 2], "v": [2, 1]}, geometry=[line, line.reverse()], crs=4326)
    frame.to_parquet(tmp_path / "roads.parquet")
    assert ends(read(tmp_path / "roads.parquet")) == [(1, 2), (2, 1)]


# A degree of longitude is 111,319.5 m at the equator and 38,186.5 m at 70° north.
@pytest.mark.parametrize(
    ("points", "metres"), [([(179.999, 0), (-179.999, 0)], 222.639), ([(20, 70), (20.01, 70)], 381.865)]
)
def test_lengths_are_true_metres(tmp_path, points, metres):
    roads = read(write_osm(tmp_path / "map.osm", dict(enumerate(points, start=1)), [([1, 2], {})]))
    assert roads["length_m"].to_pylist() == pytest.approx([metres] * 2, abs=0.01)
    assert len(set(roads["cell"].to_pylist())) == 1


@pytest.mark.filterwarnings("ignore:'crs' was not provided")
def test_unusable_files_name_the_cause(tmp_path):
    from garner_ray.demo.helsinki import helsinki_extract

    with open(helsinki_extract(), "rb") as extract:  # noqa: PTH123
        (tmp_path / "cut.osm.pbf").write_bytes(extract.read(300_000))
    (tmp_path / "page.osm.pbf").write_text("<!DOCTYPE html><html>404</html>")
    (tmp_path / "empty.gpkg").touch()
    (tmp_path / "table.csv").write_text("u,v\n1,2\n")
    write_osm(tmp_path / "paths.osm", NODES, [([1, 2], {"highway": "path"})])
    street_grid(3).to_crs(3067).set_crs(None, allow_override=True).to_file(tmp_path / "metres.shp")
    street_grid(3).set_geometry(street_grid(3).representative_point()).to_file(tmp_path / "points.gpkg")
    causes = {
        "cut.osm.pbf": "truncated",
        "page.osm.pbf": "web page",
        "empty.gpkg": "is empty",
        "table.csv": "no coordinates",
        "paths.osm": "no roads",
        "metres.shp": "no CRS",
        "points.gpkg": "no roads",
    }
    for name, cause in causes.items():
        with pytest.raises(GarnerError, match=f"{name}.*{cause}"):
            read(tmp_path / name)
