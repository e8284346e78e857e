"""A city cut from a larger map has the roads that the whole map has there."""

import geopandas as gpd
import numpy as np
import osmium
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import shapely

from garner_ray.errors import GarnerError
from garner_ray.readers import gdal, geoparquet
from garner_ray.readers.layers import read_layer
from garner_ray.stages.roads import RoadSettings
from garner_ray.stages.roads.lines import bounds_to_read
from garner_ray.stages.roads.osm import read_osm
from garner_ray.stages.roads.read import read_roads
from garner_ray.stages.roads.ways import join_ways
from tests.made_up import street_grid, write_osm
from tests.stages.roads.test_formats import segment

# The map is 0.43° × 0.22°, so most of it lies beyond the margin that is read around the city.
CITY = shapely.Polygon([(24.95, 60.22), (25.02, 60.23), (24.97, 60.26)])
FAR = -1


@pytest.fixture
def streets(monkeypatch):
    for reader in (geoparquet, gdal):
        monkeypatch.setattr(reader, "BATCH_ROWS", 500)
    return street_grid(40, spacing_m=600)


def roads(path, area=None):
    return read_roads(RoadSettings(source=str(path)), area)[0]


def assert_same_as_the_whole_map(path, area=CITY):
    whole, city = roads(path), roads(path, area)
    expected = whole.filter(shapely.intersects(area, shapely.from_wkb(whole["geometry"])))
    assert 0 < len(expected) < len(whole) / 4
    assert city.schema == expected.schema
    assert city.to_pylist() == expected.to_pylist()
    return city


def as_osm(streets, path, sign=1):
    nodes = {}
    for row in streets.itertuples():
        nodes[sign * (row.u + 1)], nodes[sign * (row.v + 1)] = np.round(row.geometry.coords, 7)
    tags = [{"oneway": "yes" * row.oneway, "name": row.name, "highway": row.highway} for row in streets.itertuples()]
    return write_osm(path, nodes, list(zip((sign * (streets[["u", "v"]] + 1)).to_numpy(), tags, strict=True)))


def convert(source, target, file_format, order=(osmium.osm.NODE, osmium.osm.WAY)):
    with osmium.SimpleWriter(osmium.io.File(target, file_format)) as writer:
        for kind in order:
            with osmium.io.Reader(source, kind) as reader:
                osmium.apply(reader, writer)
    return target


@pytest.mark.parametrize(
    ("name", "file_format"),
    [
        ("map.osm.pbf", "pbf"),
        ("download", "pbf"),
        ("sparse.pbf", "pbf,pbf_dense_nodes=false"),
        ("lz4.pbf", "pbf,pbf_compression=lz4"),
        ("map.osm.bz2", "osm.bz2"),
    ],
)
def test_osm_files(streets, tmp_path, name, file_format):
    path = convert(as_osm(streets, tmp_path / "source.osm"), tmp_path / name, file_format)
    assert_same_as_the_whole_map(path)
    held = read_osm(path, file_format.partition(",")[0], label="", network="drive", bounds=bounds_to_read(CITY))
    assert len(held.tags) == streets.intersects(shapely.box(*bounds_to_read(CITY))).sum() < len(streets) / 4


def test_an_editors_new_nodes_and_ways_before_nodes(streets, tmp_path):
    assert_same_as_the_whole_map(as_osm(streets, tmp_path / "new.osm", sign=-1))
    source = as_osm(streets, tmp_path / "source.osm")
    assert_same_as_the_whole_map(convert(source, tmp_path / "late.pbf", "pbf", (osmium.osm.WAY, osmium.osm.NODE)))


@pytest.mark.parametrize(
    ("name", "box"),
    [
        ("malta", (14.49, 35.88, 14.52, 35.91)),
        ("liechtenstein", (9.5, 47.05, 9.53, 47.08)),
        ("helsinki_centre", (24.94, 60.165, 24.95, 60.17)),
    ],
)
def test_real_extracts_give_the_same_roads_uncropped(data, name, box):
    path, area = data / f"osm/{name}.osm.pbf", shapely.box(*box)
    whole, cropped = (
        join_ways(read_osm(path, "pbf", label="", network="all", bounds=bounds), label="", network="all", area=area)
        for bounds in (None, bounds_to_read(area))
    )
    assert (cropped.columns, cropped.counts) == (whole.columns, whole.counts)
    assert shapely.equals_identical(cropped.lines, whole.lines).all()
    assert (cropped.u.tolist(), cropped.v.tolist()) == (whole.u.tolist(), whole.v.tolist())


WRITERS = {
    "roads.gpkg": lambda frame, path: frame.to_file(path),
    "metres.gpkg": lambda frame, path: frame.to_crs(3067).to_file(path),
    "roads.shp": lambda frame, path: frame.to_crs(3067).to_file(path),
    "roads.fgb": lambda frame, path: frame.to_file(path),
    "roads.geojson": lambda frame, path: frame.to_file(path),
    "metres.parquet": lambda frame, path: frame.to_crs(3067).to_parquet(path),
    "indexed.parquet": lambda frame, path: frame.set_index(["u", "v"]).to_parquet(path),
    "covered.parquet": lambda frame, path: frame.to_parquet(path, write_covering_bbox=True, row_group_size=200),
    "arrow.parquet": lambda frame, path: frame.to_parquet(path, geometry_encoding="geoarrow"),
    "plain.parquet": lambda frame, path: pq.write_table(pa.Table.from_pandas(frame.to_wkb()), path),
}


@pytest.mark.parametrize("name", WRITERS)
@pytest.mark.quick(3)
def test_gis_files(streets, tmp_path, name):
    WRITERS[name](streets.sample(frac=1, random_state=0).reset_index(drop=True), tmp_path / name)
    assert assert_same_as_the_whole_map(tmp_path / name)["u"].null_count == 0
    held = read_layer(tmp_path / name, label=name, shape="LineString", bounds=bounds_to_read(CITY))
    assert len(held) < len(streets) / 3
    with pytest.raises(GarnerError, match="longitude comes first"):
        roads(tmp_path / name, shapely.box(60.22, 24.95, 60.26, 25.02))


def with_far_value(frame, column, value):
    frame.loc[frame.index[FAR], column] = value
    return frame


def split_line(frame):
    return shapely.MultiLineString([frame.geometry.iloc[FAR], frame.geometry.iloc[FAR - 5]])


FAR_ROWS = {
    "makes F mean forwards": lambda frame: with_far_value(
        frame.assign(oneway="F")[["oneway", "geometry"]], "oneway", "B"
    ),
    "lacks a junction": lambda frame: with_far_value(frame.astype({"u": "Int64"}), "u", None),
    "names a junction": lambda frame: with_far_value(frame.astype({"u": str}), "u", "north"),
    "has two parts": lambda frame: with_far_value(frame, "geometry", split_line(frame)),
    "repeats an id": lambda frame: with_far_value(
        frame.assign(road_id=frame["name"], length_m=1), "road_id", "Street 0"
    ),
}


@pytest.mark.parametrize("name", ["roads.gpkg", "roads.parquet"])
@pytest.mark.parametrize("change", FAR_ROWS)
@pytest.mark.quick(3)
def test_a_far_row_still_decides_what_the_columns_mean(streets, tmp_path, change, name):
    frame = FAR_ROWS[change](streets)
    frame.to_file(tmp_path / name) if name.endswith("gpkg") else frame.to_parquet(tmp_path / name)
    frame[:FAR].to_parquet(tmp_path / "without.parquet")
    assert assert_same_as_the_whole_map(tmp_path / name) != roads(tmp_path / "without.parquet", CITY)


def test_a_long_road_counts_its_far_parallel(streets, tmp_path):
    ends = [(24, 61), (26, 61)]
    lines = [shapely.LineString([ends[0], middle, ends[1]]) for middle in ((24.98, 60.24), (24, 62))]
    parallels = gpd.GeoDataFrame({"u": -1, "v": -2, "oneway": True}, index=[0, 1], geometry=lines, crs=4326)
    pd.concat([streets, parallels], ignore_index=True).to_file(tmp_path / "roads.gpkg")
    assert "-1_-2_1" in assert_same_as_the_whole_map(tmp_path / "roads.gpkg")["road_id"].to_pylist()


@pytest.mark.parametrize("covered", [False, True])
def test_overture_segments(streets, tmp_path, covered):
    rows = [
        segment(row.name, [(0, 0), (1, 1)], {f"c{row.u}": 0, f"c{row.v}": 1}) | {"geometry": row.geometry}
        for row in streets.itertuples()
    ]
    gpd.GeoDataFrame(rows, crs=4326).to_parquet(tmp_path / "segments", write_covering_bbox=covered, row_group_size=200)
    assert_same_as_the_whole_map(tmp_path / "segments")


def test_a_city_across_the_date_line(tmp_path):
    streets = street_grid(40, lon=179.9, spacing_m=600)
    area = shapely.MultiPolygon([shapely.box(179.97, 60.22, 180, 60.24), shapely.box(-180, 60.22, -179.97, 60.24)])
    assert_same_as_the_whole_map(as_osm(streets, tmp_path / "map.osm"), area)
    streets.to_crs(32660).to_file(tmp_path / "roads.gpkg")
    assert_same_as_the_whole_map(tmp_path / "roads.gpkg", area)


@pytest.mark.filterwarnings("ignore:'crs' was not provided")
def test_errors_name_the_cause(streets, tmp_path):
    path = convert(as_osm(streets, tmp_path / "source.osm"), tmp_path / "map.pbf", "pbf")
    (tmp_path / "cut.pbf").write_bytes(path.read_bytes()[:-100])
    (tmp_path / "table.csv").write_text("u,v\n1,2\n")
    metres = streets.to_crs(3067).set_crs(None, allow_override=True)
    metres.to_file(tmp_path / "metres.shp")
    metres.to_parquet(tmp_path / "metres.parquet")
    causes = {"cut.pbf": "truncated", "table.csv": "no coordinates", "metres.shp": "no CRS", "metres.parquet": "no CRS"}
    for name, cause in causes.items():
        with pytest.raises(GarnerError, match=f"{name}.*{cause}"):
            roads(tmp_path / name, CITY)
    with pytest.raises(GarnerError, match="longitude comes first"):
        roads(path, shapely.box(60.22, 24.95, 60.26, 25.02))
