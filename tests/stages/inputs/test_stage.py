"""Structure and surroundings, on a made-up OSM file."""

import json
import re

import networkx as nx
import numpy as np
import pandas as pd
import pyarrow.parquet as pq
import pytest
import shapely

from garner_ray.geo.lines import measure
from garner_ray.stages.inputs.osm import features as osm_features
from tests.made_up import street_grid, write_osm

DEGREES_A_METRE = 1 / 111_195


def write_map(path, extra_ways=(), extra_nodes="", side=12, spacing_m=400):
    """A grid on the equator, with a few things beside its first junction."""
    streets = street_grid(side, lon=10, lat=0, spacing_m=spacing_m)
    nodes = {}
    for street in streets.itertuples():
        nodes |= {street.u + 1: street.geometry.coords[0], street.v + 1: street.geometry.coords[-1]}
    ways = [([one.u + 1, one.v + 1], {"highway": one.highway, "lanes": "2"}) for one in streets.itertuples()]
    for number, (corners_m, tags) in enumerate(extra_ways):
        ids = [10_000 + 10 * number + corner for corner in range(len(corners_m))]
        nodes |= dict(zip(ids, (nodes[1] + np.array(corners_m) * DEGREES_A_METRE).tolist(), strict=True))
        ways.append(([*ids, ids[0]] if len(ids) > 2 else ids, {"highway": ""} | tags))
    write_osm(path, nodes, ways)
    # After the ways, as Overpass writes them.
    path.write_text(path.read_text().replace("</osm>", f"{extra_nodes}</osm>"))
    return path


def square(side_m, at=0):
    return [(at, 0), (at + side_m, 0), (at + side_m, side_m), (at, side_m)]


def scattered(count):
    places = np.random.default_rng(0).uniform(0, 0.04, (count, 2))
    return "".join(
        f"<node id='{90_000 + n}' lon='{10 + x}' lat='{y}'><tag k='shop' v='books'/></node>"
        for n, (x, y) in enumerate(places)
    )


THINGS = [(square(20), {"building": "house", "building:levels": "3"}), ([(0, 0), (0, 100)], {"railway": "rail"})]


def test_sharded_inputs_equal_unsharded_ones(inputs_of, tmp_path):
    source = write_map(tmp_path / "map.osm", THINGS, scattered(500), side=26, spacing_m=200)
    whole = inputs_of("--roads", source)
    sharded = inputs_of("--roads", source, "--set", "roads.shard_roads=150", city="sharded")
    assert len(whole) > 10 * 150
    assert whole.filter(regex="betweenness|streets_m|grid_order|shops").nunique().min() > 20
    pd.testing.assert_frame_equal(pd.DataFrame(whole), pd.DataFrame(sharded), rtol=1e-4, atol=1e-4)


def test_a_small_citys_centralities_are_exact(inputs_of, tmp_path):
    table = inputs_of("--roads", write_map(tmp_path / "map.osm", side=7))
    ends = {road: road.split("_")[:2] for road in table.index}
    length_m, graph = table["attributes.length_m"], nx.DiGraph()
    graph.add_weighted_edges_from(
        (a, b, (length_m[a] + length_m[b]) / 2) for a in ends for b in ends if ends[a][1] == ends[b][0]
    )
    reach = [len(nx.single_source_dijkstra_path_length(graph.reverse(), road, 1500)) - 1 for road in table.index]
    # Costs carry a thousandth of noise, which moves a few paths.
    assert np.abs(table["structure.closeness_1500m"] - reach).mean() < 0.1
    between = pd.Series(nx.betweenness_centrality(graph, normalized=False, weight="weight"))[table.index] / len(table)
    assert np.abs(table["structure.betweenness_city_distance"] - between).mean() < 0.02 * between.mean()
    junctions = nx.Graph(list(ends.values()))
    assert table["structure.degree_end"].tolist() == [junctions.degree[end] for _, end in ends.values()]


def test_things_are_counted_and_measured_by_their_distance(inputs_of, tmp_path):
    lake = "<relation id='1'><member type='way' ref='{}' role='outer'/><tag k='type' v='multipolygon'/>{}</relation>"
    ways = len(street_grid(12)) + len(THINGS)
    extra = scattered(3000) + lake.format(ways + 1, "<tag k='leisure' v='park'/>")
    table = inputs_of("--roads", write_map(tmp_path / "map.osm", [*THINGS, (square(60), {})], extra))
    _, lon, lat = measure(table.geometry.to_numpy())
    shops = np.random.default_rng(0).uniform(0, 0.04, (3000, 2))
    distance_m = np.hypot(lon[:, None] - 10 - shops[:, 0], lat[:, None] - shops[:, 1]) / DEGREES_A_METRE
    expected = (1 - (distance_m / 600) ** 2).clip(0).sum(axis=1)
    np.testing.assert_allclose(table["surroundings.shops_600m"], expected, rtol=0.1, atol=3)
    nearest = table.filter(regex="^surroundings.*_600m$").max().rename(lambda name: name[13:-5])
    # The nearest road's middle is about 200 m off, where a thing counts for about 0.9.
    sizes = {"built_m2": 400, "upper_floors_m2": 800, "railways_m": 100, "parks_m2": 3600, "leisure": 1, "homes": 1}
    sizes["buildings_under_600m2"] = 1
    assert nearest[nearest > 0].drop("shops").to_dict() == pytest.approx({n: 0.88 * v for n, v in sizes.items()}, 0.14)


def test_land_use_is_never_read(inputs_of, tmp_path):
    assert "landuse" not in osm_features.KEYS
    used = [(corners, tags | {"landuse": "retail"}) for corners, tags in THINGS]
    used += [(square(900, 300 * n), {"landuse": use}) for n, use in enumerate(["residential", "industrial", "forest"])]
    with_it = inputs_of("--roads", write_map(tmp_path / "a.osm", used))
    assert with_it["surroundings.built_m2_600m"].any()
    pd.testing.assert_frame_equal(with_it, inputs_of("--roads", write_map(tmp_path / "b.osm", THINGS), city="other"))


def test_an_export_has_the_licence_of_openstreetmap_only_if_it_holds_its_data(inputs_of, garner, tmp_path):
    def licence(*options, city):
        inputs_of(*options, city=city)
        garner("export", "--store", tmp_path / "store", "--city", city, "--table", "inputs", "--out", out)
        return json.loads(pq.read_schema(out).metadata[b"garner"])["licence"]

    out, osm, own = tmp_path / "out.parquet", write_map(tmp_path / "map.osm", THINGS), tmp_path / "roads.gpkg"
    street_grid(12, lon=10, lat=0, spacing_m=400).to_file(own)
    assert licence("--roads", osm, city="open") == "ODbL-1.0"
    assert licence("--roads", own, city="own") == "that of roads.gpkg"
    assert licence("--surroundings", osm, city="own") == "ODbL-1.0; that of roads.gpkg"
    misnamed = own.rename(own.with_name("not by OpenStreetMap contributors.gpkg"))
    assert licence("--roads", misnamed, city="misnamed") == f"that of {misnamed.name}"


def test_a_gis_city_takes_its_surroundings_from_a_named_file_and_notices_its_change(inputs_of, garner, tmp_path):
    street_grid(12, lon=10, lat=0, spacing_m=400).to_file(tmp_path / "roads.gpkg")
    assert inputs_of("--roads", tmp_path / "roads.gpkg").filter(like="surroundings").empty
    osm = write_map(tmp_path / "map.osm", THINGS, scattered(50))
    both = [inputs_of("--surroundings", osm), inputs_of("--roads", osm, city="osm")]
    named, own = (
        table.filter(like="surroundings").set_axis(shapely.to_wkt(shapely.centroid(table.geometry.to_numpy()), 5))
        for table in both
    )
    named, own = named.groupby(level=0).max().align(own.groupby(level=0).max(), join="inner")
    assert len(named) > 100
    assert named["surroundings.shops_200m"].any()
    np.testing.assert_allclose(named, own, rtol=1e-3, atol=1e-3)
    write_map(osm, THINGS, scattered(51))
    assert garner("status", "--store", tmp_path / "store", "--city", "town")["stages"]["compute-inputs"]["why"] == (
        "osm changed"
    )
    assert "not an OSM file" in inputs_of("--surroundings", tmp_path / "roads.gpkg", fails=True)
    osm.write_text(re.sub("lon='1", "lon='5", osm.read_text()))
    assert "holds nothing near the roads" in inputs_of("--surroundings", osm, fails=True)


def test_any_input_can_be_withheld_by_name(inputs_of, tmp_path):
    whole = set(inputs_of("--roads", write_map(tmp_path / "map.osm", THINGS, side=5)))
    gone = whole - set(inputs_of("--without", "lanes,position", "--without", "surroundings.shops"))
    assert gone == {name for name in whole if re.match(r"attributes.lanes|position|surroundings.shops_", name)}
    assert {"attributes.lanes", "attributes.lanes=2", "position.lon"} < gone
    inputs_of("--set", "inputs.without=")
    assert {"attributes.highway=primary", "structure.main_roads_m_300m", "structure.betweenness_5min"} < whole - set(
        inputs_of("--without", "highway")
    )
    assert "Did you mean 'surroundings'" in inputs_of("--without", "suroundings", fails=True)
    assert "withheld whole" in inputs_of("--without", "lon", fails=True)
    assert "leaves nothing" in inputs_of("--without", "attributes,structure", fails=True)


def test_roads_of_no_length_and_across_the_date_line_get_finite_inputs(inputs_of, tmp_path):
    streets = street_grid(6, lon=179.997, lat=-17)
    streets.loc[0, "geometry"] = shapely.LineString([streets.geometry[0].coords[0]] * 2)
    streets.to_file(tmp_path / "roads.gpkg")
    structure = inputs_of("--roads", tmp_path / "roads.gpkg").filter(regex=r"^structure\.(?!farness)")
    assert np.isfinite(structure).all(axis=None)
    assert structure["structure.streets_m_2500m"].min() > 0.8 * structure["structure.streets_m_2500m"].max()
