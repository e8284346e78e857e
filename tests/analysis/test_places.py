import geopandas as gpd
import h3
import networkx as nx
import numpy as np
import pandas as pd
import pytest
import shapely
from shapely.ops import substring
from sklearn.linear_model import Ridge
from sklearn.model_selection import cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import normalize

from garner_ray import DistrictSplit, GarnerError, RoadVectors, build_city
from garner_ray.geo import traces
from tests.made_up import street_grid


@pytest.fixture(scope="module")
def city(two_months):
    return two_months[1]


@pytest.fixture(scope="module")
def roads(city):
    return city.embeddings().to_crs(3879)


def mean_of(roads, weights):
    return np.average(np.stack(roads["embedding"]), axis=0, weights=weights)


def trips(roads, count):
    """Yield the roads of shortest paths between random junctions."""
    graph = nx.from_pandas_edgelist(roads.reset_index(), "u", "v", ["index", "length_m"], nx.DiGraph)
    nodes, rng = sorted(max(nx.strongly_connected_components(graph), key=len)), np.random.default_rng(0)
    for _ in range(count):
        path = nx.shortest_path(graph, *rng.choice(nodes, 2, replace=False), "length_m")
        yield roads.loc[[graph.edges[pair]["index"] for pair in nx.utils.pairwise(path)]]


def test_a_polygon_gets_the_mean_of_the_streets_in_it_by_length(city, roads):
    circles = roads.geometry[::90].centroid.buffer(330)
    found, shares = city.embed(circles), np.where(roads["oneway"], 1, 0.5)
    assert found.index.equals(circles.index)
    for circle, row in zip(circles, found.itertuples(), strict=True):
        metres = roads.intersection(circle).length * shares
        np.testing.assert_allclose(row.embedding, mean_of(roads, metres), atol=2e-3)
        assert row.road_length_m == pytest.approx(metres.sum(), rel=2e-3)
    around = city.embed(circles.centroid, radius_m=330)
    np.testing.assert_allclose(np.stack(around["embedding"]), np.stack(found["embedding"]), atol=0.02)


def test_a_point_gets_its_nearest_street_or_nothing(city, roads):
    points = [*roads.geometry[::50].centroid.translate(3, 3), shapely.Point(25.4e6, 6.6e6), None]
    found = city.embed(gpd.GeoSeries(points, crs=3879))
    for point, vector in zip(points[:-2], found["embedding"], strict=False):
        distances = roads.distance(point)
        np.testing.assert_allclose(vector, mean_of(roads, distances < distances.min() + 1e-3), atol=1e-4)
    assert np.isnan(np.stack(found["embedding"][-2:])).all()
    with pytest.raises(GarnerError, match="swapped"):
        city.embed(pd.DataFrame({"lon": [60.21, 60.22], "lat": [24.91, 24.92]}))


def test_a_route_gets_the_roads_of_its_own_direction(city, roads, capfd):
    paths = list(trips(roads, 12))
    found = city.embed(gpd.GeoSeries([shapely.line_merge(path.union_all(), directed=True) for path in paths], crs=3879))
    for path, row in zip(paths, found.itertuples(), strict=True):
        np.testing.assert_allclose(row.embedding, mean_of(path, path["length_m"]), atol=0.01)
        assert row.road_length_m == pytest.approx(path["length_m"].sum(), rel=0.01)
    assert capfd.readouterr().out == ""


def line_of(path):
    return shapely.LineString(shapely.get_coordinates(path.geometry))


def roads_of_search(city, route):
    """Return the ids of the route's roads, which are the only ones that a search does not list."""
    found = city.search(route=route, top=10**6, distinct=False)
    return set(city.embeddings()["road_id"]) - set(found["road_id"])


def assert_search_and_embed_take(path, line, city, *, slack_m):
    route = gpd.GeoSeries([line], crs=3879)
    assert roads_of_search(city, route) == set(path["road_id"])
    embedded = city.embed(route).iloc[0]
    assert embedded["roads"] == len(path)
    assert embedded["road_length_m"] == pytest.approx(path.length.sum(), rel=1e-3, abs=slack_m)
    np.testing.assert_allclose(embedded["embedding"], mean_of(path, path.length), atol=0.03 if slack_m else 1e-3)


@pytest.mark.parametrize("has_fastmm", [True, False])
def test_a_drawn_route_gets_the_same_roads_in_search_and_embed_on_any_platform(
    city, roads, monkeypatch, caplog, has_fastmm
):
    monkeypatch.setattr(traces, "is_available", lambda: has_fastmm)
    for path in trips(roads, 4):
        assert_search_and_embed_take(path, line_of(path), city, slack_m=0)
        beside = shapely.transform(line_of(path), lambda xy: xy + 3)
        assert_search_and_embed_take(path, beside, city, slack_m=3 * len(path))
    assert "fastmm" not in caplog.text


@pytest.mark.parametrize("has_fastmm", [True, False])
def test_a_noisy_trace_gets_the_same_roads_in_search_and_embed(city, roads, monkeypatch, caplog, has_fastmm):
    monkeypatch.setattr(traces, "is_available", lambda: has_fastmm)
    path = next(trips(roads, 1))
    fixes = shapely.get_coordinates(shapely.segmentize(line_of(path), 50))
    is_junction = shapely.dwithin(shapely.points(fixes), path.boundary.union_all(), 1)
    fixes[~is_junction] += np.random.default_rng(0).normal(0, 7, fixes[~is_junction].shape)
    assert_search_and_embed_take(path, shapely.LineString(fixes), city, slack_m=40)
    assert caplog.text.count("best matched by fastmm") == (0 if has_fastmm else 2)


def test_a_search_weighs_a_routes_roads_by_the_metres_travelled(city, roads):
    path = next(path for path in trips(roads, 12) if len(path) > 2)[:2]
    metres = path.length.to_numpy() * [1, 0.25]
    route = gpd.GeoSeries([substring(line_of(path), 0, metres.sum())], crs=3879)
    found = city.search(route=route, top=20, distinct=False)
    query = metres @ normalize(np.stack(path["embedding"]))
    vectors = np.stack(roads.set_index("road_id")["embedding"][found["road_id"]])
    np.testing.assert_allclose(found["score"], normalize(vectors) @ query / np.linalg.norm(query), atol=1e-4)


def test_a_route_on_a_real_map_gets_the_same_roads_in_search_and_embed(data, tmp_path):
    city = build_city("helsinki", data / "extracts/helsinki.osm.pbf", store=tmp_path)
    for path in trips(city.embeddings().to_crs(3879), 30):
        assert_search_and_embed_take(path, line_of(path), city, slack_m=0)


def test_noisy_shuffled_gps_fixes_give_their_trips_vectors(garner, two_months, roads, tmp_path):
    paths, rng, fixes = [path for path in trips(roads, 20) if len(path) > 5], np.random.default_rng(0), []
    for number, path in enumerate(paths):
        line = shapely.line_merge(path.union_all(), directed=True)
        places = shapely.get_coordinates(line.interpolate(np.linspace(0, line.length, int(line.length / 45))))
        points = gpd.GeoSeries.from_xy(*(places + rng.normal(0, 10, places.shape)).T, crs=3879).to_crs(4326)
        times = pd.date_range("2027-01-31", periods=len(points), freq="5s")
        fixes.append(pd.DataFrame({"Trip ID": f"00{number}", "time": times, "lon": points.x, "lat": points.y}))
    pd.concat(fixes).sample(frac=1, random_state=0).to_csv(tmp_path / "gps.csv", index=False)
    options = ["--run", "jan", "--trace-by", "trip_id", "--out", tmp_path / "trips.parquet"]
    assert garner("embed", "--store", two_months[0], tmp_path / "gps.csv", *options)["rows"] == len(paths)
    found = gpd.read_parquet(tmp_path / "trips.parquet").set_index("Trip ID")
    for number, path in enumerate(paths):
        row = found.loc[f"00{number}"]
        assert np.corrcoef(row["embedding"], mean_of(path, path["length_m"]))[0, 1] > 0.995
        assert row["road_length_m"] == pytest.approx(path["length_m"].sum(), abs=120)


def test_a_gpx_track_and_the_users_own_columns_come_through(garner, two_months, city, roads, tmp_path):
    path = next(trips(roads, 1))
    track = gpd.GeoDataFrame({"name": ["walk"]}, geometry=[path.union_all()], crs=3879).line_merge(directed=True)
    points = "".join(f'<trkpt lon="{x}" lat="{y}"/>' for x, y in track.to_crs(4326)[0].coords)
    (tmp_path / "walk.gpx").write_text(
        f'<gpx version="1.1"><trk><name>walk</name><trkseg>{points}</trkseg></trk></gpx>'
    )
    where = ["embed", "--store", two_months[0], "--run", "jan"]
    garner(*where, tmp_path / "walk.gpx", "--out", tmp_path / "walk.npy")
    np.testing.assert_allclose(np.load(tmp_path / "walk.npy")[0], mean_of(path, path["length_m"]), atol=0.01)

    (tmp_path / "homes.csv").write_text("zip,e0,roads,lon,lat\n00120,=1,7,24.91,60.21\n00130,b,8,24.92,60.21\n")
    garner(*where, tmp_path / "homes.csv", "--out", tmp_path / "homes.gpkg")
    written = gpd.read_file(tmp_path / "homes.gpkg")
    assert (list(written["zip"]), list(written["e0_own"])) == (["00120", "00130"], ["=1", "b"])
    np.testing.assert_allclose(written["e0"], np.stack(city.embed(written.geometry)["embedding"])[:, 0])
    assert "would overwrite" in garner(*where, tmp_path / "homes.csv", "--out", tmp_path / "homes.csv", fails=True)


def test_scikit_learn_scores_a_pipeline_on_held_out_districts(city, roads):
    homes, prices = roads[["geometry"]].set_geometry(roads.centroid), 1.0 * (roads["highway"] == "primary")
    pipeline = make_pipeline(RoadVectors(city), Ridge(100))
    scores = cross_val_score(pipeline, homes, prices, cv=DistrictSplit(), error_score="raise")
    assert len(scores) == 5
    assert scores.min() > 0.8
    np.testing.assert_array_equal(RoadVectors(city).fit_transform(roads[::-7]), city.vectors()[::-7])
    assert RoadVectors(city).set_output(transform="pandas").fit_transform(homes[5:9]).index.equals(homes.index[5:9])

    districts, tested = roads["h3"].map(lambda cell: h3.cell_to_parent(cell, 8)), []
    for train, test in DistrictSplit(4, seed=1).split(city.vectors(), groups=roads.geometry):
        assert not set(districts[train]) & set(districts[test])
        tested += list(test)
    assert sorted(tested) == list(range(len(roads)))
    for wrong in (city.vectors(), homes[:1]):
        with pytest.raises(GarnerError):
            list(DistrictSplit().split(wrong))


def test_a_city_on_the_antimeridian_is_whole(tmp_path):
    city = build_city("fiji", street_grid(7, lon=179.996, lat=-16.8), store=tmp_path)
    roads = city.embeddings()
    across = roads[roads.bounds.eval("maxx - minx") > 180]
    found = city.embed(across.geometry)
    np.testing.assert_allclose(np.stack(found["embedding"]), np.stack(across["embedding"]), atol=0.01)
    np.testing.assert_allclose(found["road_length_m"], across["length_m"], rtol=0.01)
    assert len(across) > 3


@pytest.mark.parametrize("half_deg", [0.1, 0.75, 20, 360])
def test_a_box_of_any_size_holds_the_roads_that_lie_in_it(two_months, half_deg):
    city = two_months[2]
    roads = city.embeddings()
    west, south, _, north = roads.total_bounds
    # An edge along a parallel bends away from the roads, so put it just past them, and then through them.
    for edge in (south - 1e-4, (south + north) / 2):
        box = shapely.box(max(west - half_deg, -180), edge, min(west + half_deg, 180), min(edge + half_deg, 90))
        for shape in (box, shapely.GeometryCollection([box])):
            assert city.embed([shape])["roads"][0] == roads.intersects(box).sum()
    assert city.embed([shapely.box(-180, -90, 180, 90)], radius_m=100)["roads"][0] == len(roads)
    labels = gpd.GeoDataFrame({"class": ["north"]}, geometry=[box], crs=4326)
    unlabelled = city.survey(50, labels)
    assert not unlabelled.within(box).any()
    assert unlabelled.bounds["miny"].max() > edge - 0.004
