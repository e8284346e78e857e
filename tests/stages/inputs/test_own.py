"""The user's own columns and layers."""

import geopandas as gpd
import numpy as np
import pytest
import rasterio
import shapely

from tests.made_up import street_grid, write_osm

UTM = 32635


@pytest.fixture
def streets(tmp_path):
    streets = street_grid(9)
    streets = streets.assign(Width=streets.u / 2, surface=np.where(streets.v % 3, "asphalt", "gravel"))
    streets.loc[0, "Width"] = None
    streets.to_file(tmp_path / "roads.gpkg")
    return streets


@pytest.fixture
def roads(streets, tmp_path):
    return ["--roads", tmp_path / "roads.gpkg", "--set", "roads.shard_roads=60"]


def test_columns_on_the_roads_reach_both_directions(inputs_of, streets, roads, tmp_path):
    table = inputs_of(*roads, "--road-column", "width,surface")
    for road in table.index:
        u, v = sorted(map(int, road.split("_")[:2]))
        (street,) = streets[(streets.u == u) & (streets.v == v)].itertuples()
        assert table.loc[road, "columns.width"] == pytest.approx(street.Width, nan_ok=True)
        assert table.loc[road, "columns.surface=gravel"] == (street.surface == "gravel")
    assert "Did you mean 'width'" in inputs_of("--road-column", "widht", fails=True)
    osm = write_osm(tmp_path / "map.osm", {1: (0, 0), 2: (0, 0.001)}, [([1, 2], {})])
    assert "has that tag" in inputs_of("--roads", osm, "--road-column", "width", fails=True)


def test_points_lines_polygons_and_pixels_from_a_config(inputs_of, streets, roads, garner, tmp_path):
    west, south, east, north = streets.to_crs(UTM).total_bounds + np.array([-1000, -1000, 1000, 1000])
    middle = (west + east) / 2
    x, y = (values.ravel() for values in np.meshgrid(np.arange(west, east, 20), np.arange(south, north, 20)))
    trees = {"OBJECTID": range(len(x)), "height": (x - west) / 100, "kind": "oak"}
    gpd.GeoDataFrame(trees, geometry=shapely.points(x, y), crs=UTM).to_file(tmp_path / "trees.gpkg")
    pipes = [shapely.LineString([(west, north), (east, north)]) for north in np.arange(south, north, 25)]
    gpd.GeoDataFrame(geometry=pipes, crs=UTM).to_parquet(tmp_path / "pipes.parquet")
    halves = [shapely.box(west, south, middle, north), shapely.box(middle, south, east, north)]
    gpd.GeoDataFrame({"income": [10, 30], "other": 1}, geometry=halves, crs=UTM).to_file(tmp_path / "census.shp")
    grid = {"width": 2000, "height": 2000, "transform": rasterio.Affine(2, 0, west, 0, -2, north), "crs": UTM}
    with rasterio.open(tmp_path / "ground", "w", "GTiff", count=1, dtype="float32", nodata=-9, **grid) as raster:
        raster.write(np.where(np.random.default_rng(0).random((2000, 2000)) > 0.02, 2.0 * np.arange(2000) + 1, -9), 1)
    (tmp_path / "city.toml").write_text(
        '[inputs.layers]\ntrees = "trees.gpkg"\npipes = "pipes.parquet"\nground = "ground"\n'
        'census = { file = "census.shp", columns = ["income"] }'
    )
    table = inputs_of(*roads, "--config", tmp_path / "city.toml").to_crs(UTM)
    from_west = table.interpolate(0.5, normalized=True).x - west
    # The weights of a disc add up to half its area.
    np.testing.assert_allclose(table["trees.count_600m"], np.pi * 600**2 / 2 / 20**2, rtol=0.1)
    np.testing.assert_allclose(table["pipes.length_m_600m"], np.pi * 600**2 / 2 / 25, rtol=0.1)
    np.testing.assert_allclose(table["trees.height_mean_200m"], from_west / 100, atol=0.2)
    np.testing.assert_allclose(table["ground.band1"], from_west, atol=25)
    np.testing.assert_allclose(table["ground.band1_mean_200m"], from_west, atol=50)
    left, right = (table.intersects(half) for half in halves)
    np.testing.assert_allclose(table["census.income"], (10 * left + 30 * right) / (1 * left + right))
    assert table.filter(regex="OBJECTID|trees.kind|census.other").columns.empty

    def state():
        return garner("status", "--store", tmp_path / "store", "--city", "town")["stages"]["compute-inputs"]

    assert state()["state"] == "done"
    gpd.GeoDataFrame(geometry=pipes[1:], crs=UTM).to_parquet(tmp_path / "pipes.parquet")
    assert state()["why"] == "layer pipes changed"
    assert inputs_of("--without", "trees").filter(like="trees").columns.empty


def test_a_wrong_layer_names_its_cause(inputs_of, roads, tmp_path):
    gpd.GeoDataFrame(geometry=[shapely.Point(0, 0)], crs=4326).to_file(tmp_path / "far.gpkg")
    grid = {"width": 1, "height": 1, "count": 1, "dtype": "uint8", "transform": rasterio.Affine(2, 0, 0, 0, -2, 0)}
    for name, crs in (("far.tif", 4326), ("bare.tif", None)):
        rasterio.open(tmp_path / name, "w", "GTiff", crs=crs, **grid).close()
    (tmp_path / "cut.tif").write_bytes(b"II*\0")
    causes = {"far.gpkg": "lies near the roads", "far.tif": "No pixel", "bare.tif": "no CRS", "cut.tif": "as a raster"}
    for name, cause in (causes | {"absent.gpkg": "does not exist"}).items():
        assert cause in inputs_of(*roads, "--layer", f"mine={tmp_path / name}", fails=True)
    assert "Give each layer a name" in inputs_of("--layer", tmp_path / "far.gpkg", fails=True)
    assert "at least 1 character" in inputs_of("--layer", "mine=", fails=True)
    assert "a name of its own" in inputs_of("--layer", f"photos={tmp_path}/far.gpkg", fails=True)
