"""OSM objects that come more than once, and tags as columns of the roads."""

import json
from collections import Counter

import numpy as np
import osmium
import pytest
import shapely
from osmium.osm import mutable

from garner_ray.demo.helsinki import helsinki_extract
from garner_ray.errors import GarnerError
from garner_ray.readers.osm import versions as osm_versions
from garner_ray.readers.osm.overpass import as_plain_osm
from garner_ray.stages.roads import RoadSettings
from garner_ray.stages.roads.read import read_roads
from tests.made_up import write_osm


def plain_objects(path, file_format):
    with as_plain_osm(path, file_format, "the file") as plain:
        objects = osmium.FileProcessor(osmium.io.File(*plain))
        return sorted((one.type_str(), one.id, one.tags.get("state")) for one in objects)


@pytest.mark.parametrize("is_large", [False, True])
@pytest.mark.parametrize("kind", ["history pbf", "history xml", "merged", "joined", "joined xml"])
def test_each_object_counts_once_as_its_latest_version_has_it(tmp_path, monkeypatch, kind, is_large):
    monkeypatch.setattr(osm_versions, "_SMALL_FILE_BYTES", 0 if is_large else 10**9)
    random, is_history = np.random.default_rng(0), "history" in kind
    versions = [
        (letter, number, version, not is_history or random.random() < 0.7)
        for letter in "nwr"
        for number in range(1, 30)
        for version in range(1, random.integers(2, 5))
    ]
    latest = {(letter, number): (str(version), is_visible) for letter, number, version, is_visible in versions}
    if "joined" in kind:
        versions = [(versions * 2)[place] for place in random.permutation(2 * len(versions))]
    header, file_format = osmium.io.Header(), "osm" if "xml" in kind else "pbf"
    header.has_multiple_object_versions = is_history
    header.set("sorting", "Type_then_ID" if kind == "merged" else "")
    file = osmium.io.File(tmp_path / "map", file_format + ",history=true" * is_history)
    with osmium.SimpleWriter(file, header=header) as writer:
        for letter, number, version, is_visible in versions:
            facts = {"id": number, "version": version, "visible": bool(is_visible), "tags": {"state": str(version)}}
            make = {"n": mutable.Node, "w": mutable.Way, "r": mutable.Relation}[letter]
            getattr(writer, f"add_{make.__name__.lower()}")(
                make(**facts, **{"location": (1, 1)} if letter == "n" else {})
            )
    expected = sorted((*key, state) for key, (state, is_visible) in latest.items() if is_visible)
    assert plain_objects(tmp_path / "map", file_format) == expected


def test_a_bare_copy_from_overpass_does_not_hide_an_objects_tags(tmp_path):
    bare = {"type": "node", "id": 1, "lon": 1, "lat": 1}
    (path := tmp_path / "export.json").write_text(
        json.dumps({"elements": [bare, bare | {"tags": {"state": "x"}}, bare]})
    )
    assert plain_objects(path, "osm.json") == [("n", 1, "x")]


def test_a_sorted_extract_is_neither_copied_nor_scanned_in_python(monkeypatch, tmp_path):
    monkeypatch.setattr(osm_versions, "_SMALL_FILE_BYTES", 0)
    monkeypatch.delattr(osm_versions, "_is_current")
    (path := tmp_path / "map").symlink_to(helsinki_extract())
    with as_plain_osm(path, "pbf", "the file") as plain:
        assert plain == (path, "pbf")


def test_a_diff_from_overpass_is_refused_as_one(tmp_path):
    (path := tmp_path / "a.osm").write_text("<osm version='0.6'><action type='create'><node id='1'/></action></osm>")
    with pytest.raises(GarnerError, match="is a diff"):
        read_roads(RoadSettings(source=str(path)))


def street(tmp_path, keys, *tags):
    """Read a street of three ways, 1, 3 and 1 units long. It runs east, but the middle way is drawn westwards."""
    nodes = {number: (lon / 1000, 0) for number, lon in enumerate((0, 1, 4, 5), start=1)}
    path = write_osm(tmp_path / "map.osm", nodes, list(zip(([1, 2], [3, 2], [3, 4]), tags, strict=True)))
    roads, _, notes = read_roads(RoadSettings(source=str(path), columns=keys))
    rows = {row["road_id"]: row for row in roads.to_pylist()}
    return rows["1_4_0"], rows["4_1_0"], notes


def test_a_road_takes_the_known_value_of_most_of_its_length(tmp_path):
    ends = {"surface": "asphalt", "lit": "yes"}
    *roads, _ = street(tmp_path, "surface,lit", ends, {"surface": "sett"}, ends | {"lit": "no"})
    for road in roads:
        assert [road[name] for name in ("own:surface", "kept:surface", "kept:lit")] == ["sett", "sett", "no"]


def test_sides_and_directions_are_those_of_the_direction_of_travel(tmp_path):
    tags = {"cycleway:right": "lane", "lanes:forward": "2", "lanes:backward": "1", "parking:both": "no"}
    tags |= {"sidewalk": "left", "incline": "10%", "turn": "left"}
    keys = ["cycleway:right", "lanes:forward", "parking:left", "sidewalk", "incline", "turn"]
    east, west, _ = street(tmp_path, keys, {}, tags, {})
    assert [west[f"kept:{key}"] for key in keys] == ["lane", 2, "no", "left", "10%", "left"]
    assert [east[f"kept:{key}"] for key in keys] == [None, 1, "no", "right", "-10%", "left"]


@pytest.mark.parametrize(
    ("key", "text", "number"),
    [
        *[("width", text, 3.5) for text in ("3.5", "3,5", "3.5 m", "350cm")],
        *[("width", text, 3.81) for text in ("12'6\"", "12' 6", "12.5 ft")],
        ("maxweight", "10,000 lbs", 4.536),
        ("maxspeed:backward", "30 mph", 48.3),
    ],
)
def test_measures_become_numbers_and_other_words_are_unknown(tmp_path, key, text, number):
    east, _, notes = street(tmp_path, key, {key: text}, {key: "narrow"}, {})
    assert east[f"kept:{key}"] == float(east[f"own:{key}"]) == pytest.approx(number, abs=1e-3)
    assert "'narrow'" in notes[0]


def test_a_tag_that_no_way_has_is_refused_with_a_near_one(tmp_path):
    with pytest.raises(GarnerError, match="Did you mean 'surface'"):
        street(tmp_path, "surfase", {"surface": "sett"}, {}, {})


@pytest.mark.parametrize("area", [None, shapely.box(24.94, 60.165, 24.95, 60.175)])
def test_real_tags_change_no_road_and_come_from_its_own_ways(area):
    plain = read_roads(RoadSettings(source=helsinki_extract()), area).roads
    tagged = read_roads(RoadSettings(source=helsinki_extract(), columns="surface,lanes"), area).roads
    assert tagged.select(plain.column_names) == plain
    assert "kept:lanes_own" in tagged.column_names
    surfaces = {way.id: way.tags.get("surface") for way in osmium.FileProcessor(helsinki_extract(), osmium.osm.WAY)}
    seen = Counter()
    for ways, surface in zip(tagged["osm_way_ids"].to_pylist(), tagged["kept:surface"].to_pylist(), strict=True):
        assert surface in (set(map(surfaces.get, ways)) - {None} or {None})
        seen[surface] += 1
    assert len(seen) > 2


def test_a_change_file_is_refused_as_one(tmp_path):
    (path := tmp_path / "a.osc").write_text("<osmChange version='0.6'><create><node id='1'/></create></osmChange>")
    with pytest.raises(GarnerError, match="is an OSM change file"):
        read_roads(RoadSettings(source=str(path)))


@pytest.mark.parametrize("highway", ["trail", "residental", "yes", "via_ferrata", "emergency_bay"])
def test_a_class_that_is_not_known_to_carry_cars_is_left_out_of_the_drive_network_and_counted(
    garner, tmp_path, highway
):
    classes = ["residential", "primary_link", "road", "unclassified;residential", highway]
    nodes = {number: (24.9 + number / 1000, 60.2 + number % 2 / 1000) for number in range(1, 11)}
    ways = [([2 * number + 1, 2 * number + 2], {"highway": name}) for number, name in enumerate(classes)]
    where = ["prepare-roads", "--store", tmp_path, "--city", "a", "--roads", write_osm(tmp_path / "a.osm", nodes, ways)]
    for network, roads, left_out in (("drive", 8, 1), ("all", 10, 0)):
        counts = garner(*where, "--network", network)["stages"]["prepare-roads"]["counts"]
        assert (counts["roads"], counts["ways_of_unknown_class"]) == (roads, left_out)
