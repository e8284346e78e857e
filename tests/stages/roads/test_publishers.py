"""Files as publishers and editors write them. Each holds a T: a street from west to east, and one to the north."""

import gzip
import json
import shutil
import tarfile

import geopandas as gpd
import pytest
import shapely

from garner_ray.errors import GarnerError
from garner_ray.stages.roads import RoadSettings
from garner_ray.stages.roads.attributes import parse_attributes
from garner_ray.stages.roads.read import read_roads
from tests.made_up import write_osm

WEST, MIDDLE, EAST, NORTH, SOUTH = (8, 50), (8.002, 50), (8.004, 50), (8.002, 50.002), (8.002, 49.998)
NAMES = {WEST: "w", MIDDLE: "m", EAST: "e", NORTH: "n", SOUTH: "s"}
T = [[WEST, MIDDLE], [MIDDLE, EAST], [MIDDLE, NORTH]]
TWO_WAY_T = ["em", "me", "mn", "mw", "nm", "wm"]


def layer(path, lines=T, **columns):
    gpd.GeoDataFrame(columns, geometry=[shapely.LineString(line) for line in lines], crs=4326).to_file(path)
    return path


def read(path, **settings):
    found = read_roads(RoadSettings(source=str(path), **settings))
    roads = parse_attributes(found.roads).to_pandas()
    ends = [[shapely.from_wkb(line).coords[end] for end in (0, -1)] for line in roads["geometry"]]
    roads.index = ["".join(NAMES.get((round(x, 4), round(y, 4)), "?") for x, y in pair) for pair in ends]
    return roads.sort_index(), found


@pytest.mark.parametrize(
    "columns",
    [
        {"TRAFDIR": ["W", "A", "T"]},
        {"ONEWAY": ["FT", "TF", None]},
        {"oneway": ["F", "T", "B"], "fclass": ["residential"] * 3},
        {"RIJRICHTNG": ["H", "T", "B"]},
        {"cost": [1, -1, 1], "reverse_cost": [-1, 1, 1]},
    ],
)
def test_publishers_directions(tmp_path, columns):
    assert list(read(layer(tmp_path / "a.gpkg", **columns))[0].index) == ["em", "mn", "nm", "wm"]


def test_unknown_codes_stop_the_run_until_they_are_mapped(tmp_path):
    path = layer(tmp_path / "a.gpkg", ONE_WAY=[2, 3, 1], KIND=["X1", "X2", "X2"], POSTED_SPEED=[30, 20, 20])
    with pytest.raises(GarnerError, match=r"'one_way'.*'1', '2', '3'.*--road-code oneway"):
        read(path)
    codes = {"oneway": {"2": "forward", "3": "backward", "1": "both"}}
    roads, found = read(path, codes=codes)
    assert list(roads.index) == ["em", "mn", "nm", "wm"]
    assert "--road-field maxspeed=posted_speed" in found.notes[-1]
    fields, codes = {"highway": "KIND", "maxspeed": "POSTED_SPEED"}, codes | {"highway": {"X1": "primary"}}
    roads, _ = read(path, fields=fields, codes=codes, speed_unit="mph")
    assert (roads["highway"]["wm"], roads["maxspeed_kph"]["wm"]) == ("primary", 48.3)
    with pytest.raises(GarnerError, match="looks like a flag"):
        read(layer(tmp_path / "b.gpkg", BRIDGE=[0, 4, 7]))


def test_a_street_that_ends_on_or_just_short_of_another_joins_it(tmp_path):
    for gap in (0, 5e-6):
        roads, found = read(layer(tmp_path / "a.gpkg", [[WEST, EAST], [(8.002, 50 + gap), NORTH]]))
        assert (list(roads.index), found.counts["pieces_joined"]) == (TWO_WAY_T, 1)
        assert roads["start"].nunique() == 4


def test_a_wide_gap_or_a_bare_crossing_stops_and_names_the_setting(tmp_path):
    short = layer(tmp_path / "a.gpkg", [[WEST, EAST], [(8.002, 50.00004), NORTH]])
    with pytest.raises(GarnerError, match=r"2 pieces.*roads\.snap_m"):
        read(short)
    assert list(read(short, snap_m=6)[0].index) == TWO_WAY_T
    crossing = layer(tmp_path / "b.gpkg", [[WEST, EAST], [SOUTH, NORTH]])
    with pytest.raises(GarnerError, match=r"roads\.cut_crossings"):
        read(crossing)
    assert len(read(crossing, cut_crossings=True)[0]) == 8


def test_a_bridge_is_not_a_junction(tmp_path):
    path = layer(tmp_path / "a.gpkg", [[WEST, MIDDLE, EAST], [SOUTH, MIDDLE, NORTH]], bridge=["no", "yes"])
    assert list(read(path)[0].index) == ["ew", "ns", "sn", "we"]


def test_a_line_that_is_repeated_backwards_counts_once(tmp_path):
    assert list(read(layer(tmp_path / "a.gpkg", [*T, T[0][::-1]]))[0].index) == TWO_WAY_T


def test_rows_that_share_an_id_are_all_kept(tmp_path):
    assert list(read(layer(tmp_path / "a.gpkg", osm_id=[7, 7, 7], id=[1, 1, 1]))[0].index) == TWO_WAY_T


NODES = dict(enumerate((WEST, MIDDLE, EAST, NORTH), start=1))


def edited(path, old, new):
    text = write_osm(path, NODES, [([1, 2, 3], {}), ([2, 4], {})]).read_text()
    assert old in text
    path.write_text(text.replace(old, new))
    return path


def test_the_latest_version_of_a_repeated_way_counts(tmp_path):
    later = "<way id='2' version='2'><nd ref='2'/><nd ref='4'/><tag k='highway' v='primary'/></way></osm>"
    assert read(edited(tmp_path / "a.osm", "</osm>", later))[0]["highway"]["mn"] == "primary"


def test_a_way_that_an_editor_or_the_api_marks_as_deleted_is_left_out(tmp_path):
    for mark in ("action='delete'", "visible='false'"):
        assert list(read(edited(tmp_path / "a.osm", "<way id='2'", f"<way id='2' {mark}"))[0].index) == ["ew", "we"]


def test_overpass_json_with_geometry_and_with_a_remark(tmp_path):
    def way(number, members):
        points = [{"lon": NODES[member][0], "lat": NODES[member][1]} for member in members]
        return {"type": "way", "id": number, "nodes": members, "geometry": points, "tags": {"highway": "primary"}}

    export = {"version": 0.6, "generator": "Overpass API", "elements": [way(1, [1, 2, 3]), way(2, [2, 4])]}
    (path := tmp_path / "export.json").write_text(json.dumps(export))
    assert list(read(path)[0].index) == TWO_WAY_T
    path.write_text(json.dumps(export | {"remark": "runtime error: Query ran out of memory"}))
    with pytest.raises(GarnerError, match="ran out of memory"):
        read(path)


def test_any_container_gives_the_same_roads(tmp_path):
    (tmp_path / "in/side").mkdir(parents=True)
    layer(tmp_path / "in/side/roads.gpkg")
    with tarfile.open(tmp_path / "a.tar.gz", "w:gz") as tar:
        tar.add(layer(tmp_path / "roads.geojson"), "deep/roads.geojson")
    (tmp_path / "a.geojson.gz").write_bytes(gzip.compress((tmp_path / "roads.geojson").read_bytes()))
    shutil.make_archive(tmp_path / "a", "zip", tmp_path / "in")
    for name in ("a.tar.gz", "a.geojson.gz", "a.zip", "in"):
        assert list(read(tmp_path / name)[0].index) == TWO_WAY_T, name


def test_a_named_encoding_is_obeyed(tmp_path):
    streets = gpd.read_file(layer(tmp_path / "a.gpkg", name=["Łódzka"] * 3))
    streets.to_file(tmp_path / "a.shp", encoding="cp1250")
    (tmp_path / "a.cpg").unlink()
    assert set(read(tmp_path / "a.shp", encoding="cp1250")[0]["name"]) == {"Łódzka"}
