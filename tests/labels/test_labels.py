import geopandas as gpd
import pandas as pd
import pyarrow as pa
import pytest
import shapely

from garner_ray.errors import GarnerError
from garner_ray.labels import assignment as labels
from garner_ray.labels import reading as label_files
from garner_ray.labels import values as label_values
from garner_ray.readers import columns
from garner_ray.stages.roads import RoadSettings
from garner_ray.stages.roads.attributes import parse_attributes
from garner_ray.stages.roads.read import read_roads
from tests.made_up import write_osm

# Two streets a kilometre apart, and a block that ends 11 m from the first.
NODES = {1: (10, 50), 2: (10.002, 50), 3: (10, 50.01), 4: (10.002, 50.01)}
BLOCK = {5: (10, 50.0001), 6: (10.002, 50.0001), 7: (10.002, 50.001), 8: (10, 50.001)}


@pytest.fixture
def roads(tmp_path):
    ways = [([1, 2], {}), ([3, 4], {"oneway": "yes"}), ([5, 6, 7, 8, 5], {"highway": "", "landuse": "retail"})]
    return parse_attributes(
        read_roads(RoadSettings(source=str(write_osm(tmp_path / "map.osm", NODES | BLOCK, ways))))[0]
    )


def by_id(roads, values):
    return {roads["road_id"][row].as_py(): value for row, value in values.items()}


def speeds(tmp_path, roads, text):
    (tmp_path / "speeds.csv").write_text(text)
    found = label_files.read_labels(str(tmp_path / "speeds.csv"), roads, labels.SPEED_COLUMNS)
    return by_id(roads, label_values.as_numbers(found, "speeds.csv", above=0)), found.unmatched


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("road_id,speed\n2_1_0,20\n2_1_0,30\n3_4_0,0\n1_2_0,NA\nx,1\n", {"2_1_0": 25}),
        ("U;V;Speed (km/h);note\n1;2;20,5;a\n4;3;9;b\n", {"1_2_0": 20.5}),
        ("sep=,\nSpeeds,,\nu,v,speed\n1,2,20\n4,3,9\n", {"1_2_0": 20}),
        ("osm_way_id,measured\n1.0,20\n77,1\n", {"1_2_0": 20, "2_1_0": 20}),
        ("lon,lat,speed_kph\n10.001,50.0001,20\n10.001,50.005,1\n", {"1_2_0": 20, "2_1_0": 20}),
    ],
)
def test_each_way_of_naming_roads(tmp_path, roads, text, expected):
    assert speeds(tmp_path, roads, text) == (expected, 1)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("street,speed\nHigh,1\n", "needs a header row with road_id"),
        ("u,v,a,b\n1,2,3,4\n", "needs a column of values"),
        ("u,v,speed\n8,9,1\n", "Nothing in"),
        ("u,v,speed\n1,2,\n", "speed is empty"),
        ("u,v,speed\n1,2,fast\n", "'fast' is not a number"),
        ('u,v,speed\n1,2,"1,234"\n', "decimals or thousands"),
    ],
)
def test_unusable_tables_name_the_cause(tmp_path, roads, text, message):
    with pytest.raises(GarnerError, match=message):
        speeds(tmp_path, roads, text)


def test_ids_that_were_formatted_as_numbers_are_plain_digits():
    typed = [
        "41,542,771",
        "41.542.771",
        "41\xa0542\xa0771",
        "41542771.0",
        "41542771,000",
        "1,000",
        "007",
        "1_2_0",
        "1.5",
    ]
    plain = columns.whole_numbers(pa.chunked_array([typed])).to_pylist()
    assert plain == ["41542771"] * 5 + ["1000", "007", "1_2_0", "1.5"]


def test_spellings_of_a_class_are_one_and_gaps_are_none():
    typed = pd.Series(["Shop", "shop.", "\uff53hop", "#N/A", "none"])
    assert label_values.as_classes(labels.Labels(typed, "class", 0)).to_dict() == {
        0: "Shop",
        1: "Shop",
        2: "Shop",
        4: "none",
    }


def test_land_use_labels_the_roads_beside_it(tmp_path, roads):
    found = label_files.osm_labels(str(tmp_path / "map.osm"), roads)
    assert by_id(roads, label_values.as_classes(found)) == {"1_2_0": "retail", "2_1_0": "retail"}


def test_the_smallest_of_a_users_polygons_wins(tmp_path, roads):
    zones = [shapely.box(9.9, 49.9, 10.1, 50.1), shapely.box(9.99, 50.009, 10.01, 50.011)]
    gpd.GeoDataFrame({"Zone": ["town", "port"]}, geometry=zones, crs=4326).to_crs(25832).to_file(tmp_path / "z.gpkg")
    found = label_files.read_labels(str(tmp_path / "z.gpkg"), roads, labels.FUNCTION_COLUMNS)
    assert by_id(roads, label_values.as_classes(found)) == {"1_2_0": "town", "2_1_0": "town", "3_4_0": "port"}


@pytest.fixture
def comb(tmp_path):
    """Way 1 runs through the nodes 1 to 6. Side streets make junctions of 3 and 5, and way 4 runs beside it."""
    nodes = {number: (10 + number / 1000, 50) for number in range(1, 7)}
    nodes |= {7: (10.003, 50.001), 8: (10.005, 50.001), 9: (10.0055, 49.999)}
    ways = [([1, 2, 3, 4, 5, 6], {}), ([3, 7], {}), ([5, 8], {}), ([5, 9, 6], {}), ([6, 10], {})]
    source = write_osm(tmp_path / "map.osm", nodes | {10: (10.007, 50)}, ways)
    return parse_attributes(read_roads(RoadSettings(source=str(source)))[0])


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("osm_way_id,osm_start_node_id,osm_end_node_id,speed\n1,1,5,20\n", {"1_3": 20, "3_5": 20}),
        ("osm_way_id,osm_start_node_id,osm_end_node_id,speed\n1,5,4,20\n1,4,3,30\n", {"5_3": 25}),
        ("osmid,from_node_id,to_node_id,speed\n1,3,5,20\n", {"3_5": 20}),
        ("osmid,source,target,speed\n2,901,902,20\n", {"3_7": 20, "7_3": 20}),
        ("way_id,speed\n2;3,20\n", {"3_7": 20, "7_3": 20, "5_8": 20, "8_5": 20}),
    ],
)
def test_the_finest_key_of_a_row_decides(tmp_path, comb, text, expected):
    assert speeds(tmp_path, comb, text) == ({f"{name}_0": speed for name, speed in expected.items()}, 0)


def test_the_way_tells_parallel_roads_apart(tmp_path, comb):
    found, _ = speeds(tmp_path, comb, "u,v,osmid,speed\n5,6,4,20\n")
    assert [road["osm_way_ids"] for road in comb.to_pylist() if road["road_id"] in found] == [[4]]


def test_a_line_labels_the_roads_along_it_and_none_that_cross_it(tmp_path, comb):
    line = shapely.LineString([(10.001, 50.00003), (10.005, 50.00003)])
    gpd.GeoDataFrame({"speed": [20]}, geometry=[line], crs=4326).to_crs(25832).to_file(tmp_path / "lines.shp")
    found = label_files.read_labels(str(tmp_path / "lines.shp"), comb, labels.SPEED_COLUMNS)
    assert set(by_id(comb, found.values)) == {"1_3_0", "3_1_0", "3_5_0", "5_3_0"}


def test_codes_for_unknown_enter_no_mean_and_the_file_settles_a_point(tmp_path, roads):
    text = "road_id;speed;share\n1_2_0;1.200;0,5\n1_2_0;9999999;1\n2_1_0;850;1\n3_4_0;n.a.;1\nTotal;2.050;\n"
    assert speeds(tmp_path, roads, text) == ({"1_2_0": 1200, "2_1_0": 850}, 0)


def test_labels_are_numbers_if_most_known_ones_are():
    kinds = {("$27", "€3", "N/A", "N/A"): True, ("0-10", "10-20"): True, ("N", "N", "Y"): False, ("x", "1", "y"): False}
    assert {cells: label_values.are_numbers(labels.Labels(pd.Series(cells), "a", 0)) for cells in kinds} == kinds
