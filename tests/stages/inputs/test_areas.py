"""The areas and lengths of layers and surroundings, from the stage's tasks."""

import geopandas as gpd
import numpy as np
import osmium
import pandas as pd
import pyarrow as pa
import pytest
import shapely

from garner_ray.errors import GarnerError
from garner_ray.readers.osm import enclosing
from garner_ray.readers.osm.cropping import crop_osm
from garner_ray.stages.inputs import Layer
from garner_ray.stages.inputs.kinds import layers, surroundings
from garner_ray.store.city import CityStore
from tests.overlay import in_degrees, weighted_size

CENTRE = (10, 50)
# Short enough to be measured at their middles alone.
MIDDLES = np.random.default_rng(0).uniform(-300, 300, (6, 2))
ROADS = shapely.linestrings(np.stack([MIDDLES - 5, MIDDLES + 5], axis=1))
HALF_DISC = np.pi * 600**2 / 2


@pytest.fixture
def stage(tmp_path):
    return CityStore(str(tmp_path), "town").stage("inputs")


def write_roads(stage, centre=CENTRE):
    shards = np.array_split(shapely.to_wkb(in_degrees(ROADS, *centre)), 2)
    return [stage.write_table("roads", pa.table({"geometry": list(shard)})) for shard in shards]


def columns(stage, write, roads, **shared):
    files = [write(stage, shard, roads=roads, **shared).file("values") for shard in range(len(roads))]
    return stage.city.read_tables(files).to_pandas().rename(columns=lambda name: name.partition(".")[2])


def expected(shape, radius_m=600):
    return np.array([weighted_size(shape, middle, radius_m) for middle in MIDDLES])


@pytest.fixture
def layer_of(stage, tmp_path):
    """Gives the columns of a layer, whose shapes are in metres from the centre, and the bytes that it stored."""

    def compute(shapes, centre=CENTRE, **values):
        gpd.GeoDataFrame(values, geometry=in_degrees(shapes, *centre), crs=4326).to_file(tmp_path / "x.gpkg")
        roads = write_roads(stage, centre)
        read = layers.read_shapes(stage, Layer(name="x", file=str(tmp_path / "x.gpkg")), source_id="", roads=roads)
        return columns(stage, layers.write_layer, roads, kind="x", read=read), sum(file.size for file in read.files())

    return compute


@pytest.mark.parametrize("centre", [CENTRE, (179.9995, -17)])
def test_overlapping_polygons_cover_ground_once_and_all_enter_the_means(layer_of, centre):
    wide, disc, unknown = shapely.box(0, -5e4, 1e5, 5e4), shapely.Point(0, 0).buffer(400), shapely.box(-900, 0, 0, 900)
    table, _ = layer_of([wide, disc, unknown], centre, depth=[1, 3, None])
    for radius_m in (50, 200, 600):
        ground, a, b = (expected(shape, radius_m) for shape in (wide | disc | unknown, wide, disc))
        np.testing.assert_allclose(table[f"area_m2_{radius_m}m"], ground, rtol=0.005)
        np.testing.assert_allclose(table[f"depth_mean_{radius_m}m"], (a + 3 * b) / (a + b), rtol=0.005)
    a, b = wide.intersects(ROADS), disc.intersects(ROADS)
    np.testing.assert_allclose(table["depth"], (a + 3 * b) / (1 * a + b))


def test_a_feature_of_many_parts_counts_once_on_the_road(layer_of):
    strips = shapely.MultiPolygon([shapely.box(x, -400, x + 2, 400) for x in range(-400, 400, 4)])
    table, _ = layer_of([strips, shapely.box(-1e4, -1e4, 1e4, 1e4)], depth=[1, 3])
    assert table["depth"].tolist() == [2] * len(ROADS)


def test_a_collection_gives_each_kind_of_size(layer_of):
    line, square = shapely.LineString([(-2e5, 10), (2e5, 10)]), shapely.box(0, 0, 100, 100)
    table, stored = layer_of([shapely.GeometryCollection([shapely.MultiPoint([(0, 0)]), line, square])], depth=[2])
    np.testing.assert_allclose(table["length_m_600m"], expected(line), rtol=0.005)
    np.testing.assert_allclose(table["area_m2_600m"], expected(square), rtol=0.005)
    np.testing.assert_allclose(table["depth_mean_600m"], 2, rtol=1e-6)
    assert table["count_600m"].all()
    assert stored < 10_000


def test_a_road_with_no_polygon_near_has_no_area_and_no_mean(layer_of):
    table, _ = layer_of([shapely.box(1000, 0, 1100, 100)], depth=[2])
    assert not table.filter(regex="area|touches").any(axis=None)
    assert table.filter(like="depth").isna().all(axis=None)


def write_map(path, ways, relations=(), *, reverse=False):
    """Each way is a line in metres and its tags. Each relation is its ways' roles by id, from 1, and its tags."""
    nodes = {}
    members = [[nodes.setdefault(xy, len(nodes) + 1) for xy in line.coords] for line, _ in ways]
    places = shapely.get_coordinates(in_degrees(shapely.points(list(nodes)), *CENTRE))
    with osmium.SimpleWriter(path, overwrite=True) as writer:
        for number, place in list(enumerate(places.tolist(), start=1))[:: -1 if reverse else 1]:
            writer.add_node(osmium.osm.mutable.Node(id=number, location=place))
        for number, (_, tags) in enumerate(ways, start=1):
            writer.add_way(osmium.osm.mutable.Way(id=number, nodes=members[number - 1], tags=tags))
        for number, (roles, tags) in enumerate(relations, start=1):
            listed, tags = [("w", way, role) for way, role in roles.items()], {"type": "multipolygon"} | tags
            writer.add_relation(osmium.osm.mutable.Relation(id=number, members=listed, tags=tags))
    return path


@pytest.fixture
def surroundings_of(stage, tmp_path):
    """Gives the columns at 600 m of a map, which is cropped to the roads."""

    def compute(*objects):
        source, roads = str(write_map(tmp_path / "map.osm.pbf", *objects)), write_roads(stage)
        read = surroundings.read_surroundings(stage, source, source_id="", roads=roads, crop=True)
        table = columns(stage, surroundings.write_surroundings, roads, read=read).filter(like="_600m")
        return table.rename(columns=lambda name: name.removesuffix("_600m"))

    return compute


def ring(*bounds):
    return shapely.box(*bounds).exterior


PARK, HOUSE = {"leisure": "park"}, {"building": "house"}
FAR = ring(-4e4, -4e4, 4e4, 4e4)
FAR_HALVES = [(shapely.LineString(FAR.coords[:3]), {}), (shapely.LineString(FAR.coords[2:]), {})]


@pytest.mark.parametrize(
    "objects",
    [
        ([(FAR, PARK)],),
        ([(FAR, PARK), (FAR.reverse(), {"natural": "wood"}), (ring(0, 0, 200, 200), {"leisure": "pitch"})],),
        (FAR_HALVES, [({1: "outer", 2: ""}, {"natural": "wood"})]),
        (FAR_HALVES, [({1: "outer", 2: "outer", 99: "inner"}, PARK | {"type": "boundary"})]),
    ],
    ids=["way", "overlapping", "multipolygon", "boundary"],
)
def test_a_park_that_holds_the_town_counts_once(surroundings_of, objects):
    np.testing.assert_allclose(surroundings_of(*objects)["parks_m2"], HALF_DISC, rtol=1e-5)


def test_a_shore_that_passes_with_no_node_near_counts(surroundings_of):
    lake = ring(-3000, 0, 3000, 3000)
    bare, dense = (surroundings_of([(shore, {"natural": "water"})]) for shore in (lake, lake.segmentize(100)))
    assert dense["waterside_m"].min() > 400
    np.testing.assert_allclose(bare["waterside_m"], dense["waterside_m"], rtol=0.02)


def test_holes_that_touch_stay_holes_and_an_island_in_one_counts(surroundings_of):
    ways = [(FAR, {}), (ring(-200, 0, 0, 200), {}), (ring(0, 0, 200, 200), {}), (ring(50, 50, 150, 150), {})]
    holes = shapely.box(-200, 0, 200, 200) - shapely.box(50, 50, 150, 150)
    table = surroundings_of(ways, [({1: "outer", 2: "inner", 3: "inner", 4: "outer"}, PARK)])
    np.testing.assert_allclose(HALF_DISC - table["parks_m2"], expected(holes), rtol=0.005)
    assert not surroundings_of(ways, [({99: "outer", 2: "inner"}, PARK)])["parks_m2"].any()


def test_a_building_that_is_mapped_twice_is_one_building(surroundings_of):
    outline, courtyard, tall = ring(0, 0, 60, 60), ring(20, 20, 40, 40), HOUSE | {"building:levels": "3"}
    roles = {1: "outer", 2: "inner"}
    once = surroundings_of([(outline, {}), (courtyard, {})], [(roles, tall)])
    np.testing.assert_allclose(once["built_m2"], expected(shapely.Polygon(outline, [courtyard])), rtol=0.005)
    twice = surroundings_of([(outline, tall), (courtyard, {})], [(roles, {"building": "yes"})])
    pd.testing.assert_frame_equal(twice, once, rtol=1e-5)
    twice = surroundings_of([(outline, HOUSE), (outline.reverse(), tall)])
    pd.testing.assert_frame_equal(twice, surroundings_of([(outline, tall)]), rtol=1e-5)


def test_the_taller_building_has_the_ground_where_two_overlap(surroundings_of):
    podium, tower = shapely.box(0, 0, 100, 100), shapely.box(50, 0, 150, 50)
    ways = [(shape.exterior, HOUSE | {"building:levels": floors}) for shape, floors in ((podium, "2"), (tower, "11"))]
    table = surroundings_of(ways)
    np.testing.assert_allclose(table["built_m2"], expected(podium | tower), rtol=0.005)
    np.testing.assert_allclose(table["upper_floors_m2"], expected(podium - tower) + 10 * expected(tower), rtol=0.005)


@pytest.mark.parametrize("reverse", [False, True], ids=["sorted", "unsorted"])
def test_a_crop_keeps_the_parks_whose_bounds_meet_the_box_and_no_others(tmp_path, reverse):
    corners = np.sort(np.random.default_rng(0).uniform(-5e4, 5e4, (3000, 2, 2)), axis=1).reshape(-1, 4)
    ways = [(ring(*bounds), PARK if number % 2 else {"landuse": "farm"}) for number, bounds in enumerate(corners)]
    source, box = write_map(tmp_path / "map.osm.pbf", ways, reverse=reverse), shapely.box(9.999, 49.999, 10.001, 50.001)
    bounds = shapely.envelope(in_degrees(shapely.multipoints([line.coords for line, _ in ways]), *CENTRE))
    cropped = crop_osm(source, "pbf", box.bounds, tmp_path, relations=True)
    kept = {way.id - 1 for way in osmium.FileProcessor(cropped, osmium.osm.WAY)}
    assert len(kept) > 100
    assert kept == {number for number in np.flatnonzero(box.intersects(bounds)) if number % 2}


def test_a_park_is_judged_by_those_of_its_nodes_that_the_file_has(tmp_path):
    places = {2: (9, 49), 3: (11, 51), 5: (11, 49), 6: (12, 49)}
    with osmium.SimpleWriter(tmp_path / "map.osm.pbf") as writer:
        for number, place in places.items():
            writer.add_node(osmium.osm.mutable.Node(id=number, location=place))
        # The first park spans the box, the second lies south-east of it, and the third has no node in the file.
        for number, nodes in enumerate([[1, 2, 3], [5, 6, 4], [7, 8]], start=1):
            writer.add_way(osmium.osm.mutable.Way(id=number, nodes=nodes, tags=PARK))
    assert enclosing.enclosing_nodes(tmp_path / "map.osm.pbf", (9.9, 49.9, 10.1, 50.1)).tolist() == [[9, 49]]


def test_a_full_disk_is_not_taken_for_a_damaged_map(surroundings_of, monkeypatch):
    def fail(index_type):
        raise RuntimeError("Could not resize file: Not enough space on filesystem")

    monkeypatch.setattr(enclosing, "location_handler", fail)
    with pytest.raises(GarnerError, match="set TMPDIR"):
        surroundings_of([(FAR, PARK)])
