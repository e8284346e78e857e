import shutil
import zipfile
from collections import Counter

import geopandas as gpd
import networkx as nx
import osmnx
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import shapely
from pyproj import Geod

from garner_ray.errors import GarnerError
from garner_ray.readers import formats
from tests.made_up import street_grid, write_osm
from tests.stages.roads.test_reading import NODES, ends, link_count, read


def essence(roads):
    table = roads.to_pandas().assign(length_m=lambda frame: frame["length_m"].round(1))
    return sorted(map(str, table[["u", "v", "highway", "oneway", "maxspeed_kph", "name", "length_m"]].to_numpy()))


@pytest.mark.parametrize("name", ["roads.geojson", "roads.shp", "roads.fgb", "roads.parquet", "roads.zip"])
def test_every_gis_format_gives_the_same_roads(tmp_path, name):
    streets = street_grid(5)
    streets.to_file(tmp_path / "reference.gpkg")
    if name.endswith(".parquet"):
        streets.to_crs(3067).to_parquet(tmp_path / name)
    elif name.endswith(".zip"):
        streets.to_file(tmp_path / "folder")
        shutil.make_archive(tmp_path / "roads", "zip", tmp_path / "folder")
    else:
        streets.to_file(tmp_path / name)
    assert essence(read(tmp_path / name)) == essence(read(tmp_path / "reference.gpkg"))


@pytest.mark.parametrize("change", [lambda graph: graph, osmnx.project_graph, osmnx.convert.to_undirected])
def test_osmnx_graphml_gives_the_roads_of_its_osm_file(tmp_path, change):
    ways = [
        ([1, 2, 6], {"name": "B"}),
        ([6, 7], {"name": "A", "maxspeed": "30"}),
        ([11, 7], {"oneway": "yes"}),
        ([7, 8], {"oneway": "-1", "highway": "primary"}),
        ([7, 3, 4], {}),
    ]
    source = write_osm(tmp_path / "map.osm", NODES, ways)
    osmnx.save_graphml(change(osmnx.graph_from_xml(source, retain_all=True)), tmp_path / "map.graphml")
    assert essence(read(tmp_path / "map.graphml")) == essence(read(source))


def test_an_editors_new_nodes_are_found(tmp_path):
    nodes = {-number: place for number, place in NODES.items()} | NODES
    assert ends(read(write_osm(tmp_path / "map.osm", nodes, [([-1, 2, -3], {"oneway": "yes"})]))) == [(-1, -3)]


@pytest.mark.parametrize(
    ("network", "expected"),
    [
        ("drive", {"motorway": 1}),
        ("walk", {"footway": 2}),
        ("bike", {"cycleway": 1}),
        ("all", {"motorway": 1, "footway": 1, "cycleway": 1}),
    ],
)
def test_each_network_has_its_own_ways(tmp_path, network, expected):
    kinds = {"motorway": [1, 2], "footway": [5, 6], "cycleway": [9, 10]}
    ways = [(nodes, {"highway": kind, "oneway": "yes"}) for kind, nodes in kinds.items()]
    assert (
        Counter(read(write_osm(tmp_path / "map.osm", NODES, ways), network=network)["highway"].to_pylist()) == expected
    )


def segment(name, points, connectors, kind="residential", subtype="road", **columns):
    joints = [{"connector_id": joint, "at": at} for joint, at in connectors.items()]
    empty = dict.fromkeys(["access_restrictions", "speed_limits", "road_flags"])
    line = shapely.LineString([(10 + x / 1000, y / 1000) for x, y in points])
    return {"id": name, "subtype": subtype, "class": kind, "connectors": joints, "geometry": line} | empty | columns


@pytest.mark.parametrize("saved_as", ["GeoParquet", "plain Parquet", "GeoJSON"])
def test_overture_segments_are_cut_at_junctions_and_follow_their_rules(tmp_path, saved_as):
    limits = [{"max_speed": {"value": 30, "unit": "mph"}, "between": [0, 0.25]}]
    one_way = [{"access_type": "denied", "when": {"heading": "forward"}}]
    segments = [
        segment("main", [(0, 0), (1, 0), (4, 0)], {"a": 0, "b": 0.25, "c": 0.5, "d": 1}, speed_limits=limits),
        segment("side", [(1, 0), (1, 1)], {"b": 0, "e": 1}, "primary", access_restrictions=one_way),
        segment("path", [(2, 0), (2, 1)], {"c": 0, "f": 1}, "footway"),
        segment("rail", [(0, 2), (4, 2)], {"g": 0, "h": 1}, "standard_gauge", "rail"),
    ]
    frame, path = gpd.GeoDataFrame(segments, crs=4326), tmp_path / "segments"
    if saved_as == "GeoJSON":
        path.write_text(frame.to_json(drop_id=True))
    else:
        frame.to_parquet(path)
    if saved_as == "plain Parquet":
        pq.write_table(pa.Table.from_pandas(frame.to_wkb()), path)
    roads = read(path).to_pandas().set_index(["u", "v"])
    assert sorted(map("".join, roads.index)) == ["ab", "ba", "bd", "db", "eb"]
    assert roads["maxspeed_kph"].dropna().to_dict() == {("a", "b"): 48.3, ("b", "a"): 48.3}
    assert roads["length_m"]["b", "d"] == pytest.approx(334, abs=0.1)
    assert ("c", "f") in ends(read(path, network="walk"))


def test_overtures_pieces_unknown_classes_and_limits_for_some_hours(tmp_path):
    def limit(kph, during=None):
        return {"max_speed": {"value": kph, "unit": "km/h"}, "when": {"during": during}}

    limits = [limit(50), limit(20, "Mo-Fr 08:00-09:00")]
    segments = [
        segment("main", [(0, 0), (1, 0)], {"a": 0, "b": 0.25}, start_lr=0, end_lr=0.25, speed_limits=limits),
        segment("main", [(1, 0), (4, 0)], {"b": 0.25, "c": 1}, start_lr=0.25, end_lr=1, speed_limits=limits[1:]),
        segment("side", [(1, 0), (1, 1)], {"b": 0, "d": 1}, "unknown"),
    ]
    gpd.GeoDataFrame([*segments, segments[0]], crs=4326).to_parquet(tmp_path / "segments.parquet")
    roads = read(tmp_path / "segments.parquet").to_pandas().set_index(["u", "v"])
    assert sorted(map("".join, roads.index)) == ["ab", "ba", "bc", "bd", "cb", "db"]
    assert roads["maxspeed_kph"].dropna().to_dict() == {("a", "b"): 50, ("b", "a"): 50}


def test_the_sample_graphml_has_osmnx_s_edges(data):
    path = data / "samples/osmnx/network.graphml"
    graph, roads = osmnx.load_graphml(path), read(path)
    assert ends(roads) == sorted(graph.edges())
    assert link_count(roads) == sum(graph.in_degree(node) * graph.out_degree(node) for node in graph)
    assert sum(roads["length_m"].to_pylist()) == pytest.approx(graph.size("length"), rel=0.003)


def test_osmnx_s_other_sample_files(data):
    from_xml, from_package = (read(data / f"samples/osmnx/piedmont.{ending}") for ending in ("osm", "gpkg"))
    with pytest.warns(UserWarning, match="generated by OSMnx"):
        assert ends(from_xml) == sorted(
            osmnx.graph_from_xml(data / "samples/osmnx/piedmont.osm", retain_all=True).edges()
        )
    assert "nan" not in from_xml["name"].to_pylist()
    graph = nx.read_graphml(data / "samples/osmnx/piedmont_no_coordinates.graphml", int, force_multigraph=True)
    assert ends(from_package) == sorted(graph.edges())
    with pytest.raises(GarnerError, match="nodes lack x and y"):
        read(data / "samples/osmnx/piedmont_no_coordinates.graphml")


def test_the_sample_segments_keep_their_length(data):
    path = data / "samples/overture/segment.parquet"
    segments, roads = pq.read_table(path).to_pandas(), read(path).to_pandas()
    # Its one segment of unknown class is under construction.
    driven = segments[segments["class"].isin(["motorway", "secondary", "unclassified", "residential"])]
    streets_m = (roads["length_m"] / (2 - roads["oneway"])).sum()
    assert streets_m == pytest.approx(
        driven["geometry"].map(shapely.from_wkb).map(Geod(ellps="WGS84").geometry_length).sum(), rel=1e-3
    )
    assert roads["oneway"][roads["highway"].str.startswith("motorway")].all()
    assert set(roads["u"]) <= {joint["connector_id"] for joints in segments["connectors"] for joint in joints}


def test_files_past_a_limit_or_without_coordinates_are_refused(tmp_path, monkeypatch):
    nx.write_graphml(nx.path_graph(3), tmp_path / "bare.graphml")
    whole = (tmp_path / "bare.graphml").read_text()
    (tmp_path / "cut.graphml").write_text(whole[:-30])
    (tmp_path / "laughs.graphml").write_text('<!DOCTYPE g [<!ENTITY a "aa">]><graphml>&a;</graphml>')
    (tmp_path / "deep.geojson").write_text('{"type": "FeatureCollection", "features": ' + "[" * 100_000)
    with zipfile.ZipFile(tmp_path / "bomb.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("roads.shp", bytes(20_000))
    with (tmp_path / "huge.graphml").open("w") as file:
        file.write(whole)
        file.truncate(formats.MAX_DOCUMENT_BYTES + 1)
    monkeypatch.setattr(formats, "MAX_UNPACKED_BYTES", 10_000)
    for name, message in {
        "bare.graphml": "nodes lack x and y",
        "cut.graphml": "not whole GraphML",
        "laughs.graphml": "XML entities",
        "deep.geojson": "Cannot read",
        "bomb.zip": "unpacks to more",
        "huge.graphml": "larger than 2 GiB",
    }.items():
        with pytest.raises(GarnerError, match=message):
            read(tmp_path / name)
