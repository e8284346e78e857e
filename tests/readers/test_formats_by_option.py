"""A format that one of --roads, --layer, --labels and --images reads, the others read too."""

import gzip
import json
import lzma
import shutil
import zipfile

import geopandas as gpd
import numpy as np
import pandas as pd
import pyarrow as pa
import pyogrio
import pytest
import rasterio
import shapely

from garner_ray.errors import GarnerError
from garner_ray.labels import reading as label_files
from garner_ray.labels import values as label_values
from garner_ray.stages.images.catalog import read_photo_table
from garner_ray.stages.images.precomputed import describe_parquet
from garner_ray.stages.inputs import Layer
from garner_ray.stages.inputs.layers.vector_files import features_of
from garner_ray.stages.roads import RoadSettings
from garner_ray.stages.roads.attributes import parse_attributes
from garner_ray.stages.roads.read import read_roads
from garner_ray.store import files
from tests.layers import read_features

pytestmark = pytest.mark.filterwarnings("ignore:'crs' was not provided")

BOUNDS = (9.9, 49.9, 10.1, 50.1)
NAMES, COUNTS = ["Töölö", "Cœur", "High"], [12400, 850, 7.5]
LINES = [shapely.LineString([(10.001, 50.001 + row / 100), (10.003, 50.001 + row / 100)]) for row in range(3)]
POINTS, ZONES = shapely.centroid(LINES), shapely.envelope(shapely.buffer(LINES, 0.001))


def features(shapes):
    return gpd.GeoDataFrame({"photo_id": NAMES, "name": NAMES, "count": COUNTS}, geometry=list(shapes), crs=4326)


def table(frame, **columns):
    return pd.DataFrame(frame.drop(columns="geometry")).assign(**columns)


def lon_lat(frame):
    return table(frame, Longitude=frame.geometry.x, Latitude=frame.geometry.y)


def archived(write, member, kind):
    def save(frame, path):
        (folder := path.parent / "packed" / "data").mkdir(parents=True)
        write(frame, folder / member)
        (folder / "README.txt").write_text("About the data")
        shutil.move(shutil.make_archive(path.parent / "archive", kind, folder.parent), path)

    return save


def compressed(write, module):
    def save(frame, path):
        write(frame, plain := path.with_suffix(""))
        path.write_bytes(module.compress(plain.read_bytes()))

    return save


def with_gdal(frame, path):
    frame.to_file(path)


def projected(frame, path):
    frame.to_crs(25832).to_file(path)


def wkt_csv(frame, path):
    table(frame, WKT=frame.geometry.to_wkt()).to_csv(path, index=False)


def with_prj(frame, path):
    wkt_csv(frame := frame.to_crs(25832), path)
    path.with_suffix(".prj").write_text(frame.crs.to_wkt("WKT1_ESRI"))


def ewkb(frame):
    shapes = shapely.set_srid(frame.to_crs(25832).geometry.to_numpy(), 25832)
    return table(frame, geom=shapely.to_wkb(shapes, hex=True, include_srid=True))


def european(rows, path):
    text = rows.to_csv(index=False, sep=";", decimal=",").replace("12400,0", "12.400")
    path.write_bytes(f"Counts, spring\n\n{text}".encode("cp1252"))


def parquet_parts(frame, path):
    path.mkdir()
    frame[:1].to_parquet(path / "part-0.parquet")
    frame[1:].to_parquet(path / "part-1.parquet")


def json_lines(frame, path):
    rows = table(frame, geometry=[shape.__geo_interface__ for shape in frame.geometry]).to_dict("records")
    path.write_text("\n".join(map(json.dumps, rows)))


ANY_SHAPE = {
    **dict.fromkeys(["a.gpkg", "a.shp", "a.fgb", "a.gml", "a.sqlite"], projected),
    **dict.fromkeys(["a.geojson", "a.geojsonl", "a.json"], with_gdal),
    "a.gdb": lambda frame, path: frame.to_file(path, driver="OpenFileGDB"),
    "a.kml": lambda frame, path: frame.rename(columns={"name": "Name"}).to_file(path, driver="LIBKML"),
    "shp.zip": archived(projected, "a.shp", "zip"),
    "gpkg.tar.gz": archived(projected, "a.gpkg", "gztar"),
    "csv.zip": archived(with_prj, "a.csv", "zip"),
    "csv.tgz": archived(wkt_csv, "a.csv", "gztar"),
    "a.geojson.gz": compressed(with_gdal, gzip),
    "a.csv.xz": compressed(wkt_csv, lzma),
    "geo.parquet": lambda frame, path: frame.to_crs(25832).to_parquet(path),
    "parts": parquet_parts,
    "wkb.parquet": lambda frame, path: table(frame, geom=frame.geometry.to_wkb()).to_parquet(path),
    "wkt.parquet": lambda frame, path: table(frame, wkt=frame.geometry.to_wkt()).to_parquet(path),
    "wkt.csv": wkt_csv,
    "prj.csv": with_prj,
    "csvt.csv": lambda frame, path: frame.to_file(path, GEOMETRY="AS_WKT", CREATE_CSVT="YES"),
    "european.csv": lambda frame, path: european(table(frame, Umriss=frame.geometry.to_wkt()), path),
    "ewkb.tsv": lambda frame, path: ewkb(frame).to_csv(path, sep="\t", index=False),
    "geojson.csv": lambda frame, path: table(frame, geo=shapely.to_geojson(frame.geometry)).to_csv(path, index=False),
    "wkt.xlsx": lambda frame, path: table(frame, the_geom=frame.geometry.to_wkt()).to_excel(path, index=False),
    "a.jsonl": json_lines,
}
POINTS_ONLY = {
    "points.csv": lambda frame, path: european(lon_lat(frame), path),
    "points.xlsx": lambda frame, path: lon_lat(frame).to_excel(path, index=False),
    "points.parquet": lambda frame, path: lon_lat(frame).to_parquet(path),
    "points.json": lambda frame, path: lon_lat(frame).to_json(path, orient="records"),
    "points.ods": lambda frame, path: pyogrio.write_dataframe(lon_lat(frame), path),
    "points.gpkg": lambda frame, path: pyogrio.write_dataframe(lon_lat(frame), path),
}
WRITERS = ANY_SHAPE | POINTS_ONLY


def saved(folder, name, shapes):
    (folder := folder / shapes[0].geom_type).mkdir()
    WRITERS[name](features(shapes), folder / name)
    return str(folder / name)


@pytest.fixture(scope="module")
def roads(tmp_path_factory):
    return parse_attributes(read_roads(RoadSettings(source=saved(tmp_path_factory.mktemp("map"), "a.gpkg", LINES)))[0])


def counts_by_street(uri, roads, encoding=None):
    values = label_values.as_numbers(label_files.read_labels(uri, roads, ["count"], encoding), uri)
    return {roads["name"][row].as_py(): value for row, value in values.items()}


def assert_same_shapes(found, expected):
    assert len(found) == len(expected)
    assert shapely.hausdorff_distance(found, expected).max() < 1e-7


@pytest.mark.parametrize("name", WRITERS)
@pytest.mark.quick(8)
def test_every_format_serves_every_option(tmp_path, roads, name):
    for shapes in (POINTS, ZONES) if name in ANY_SHAPE else (POINTS,):
        uri = saved(tmp_path, name, shapes)
        found, values = read_features(Layer(name="x", file=uri), BOUNDS)
        order = np.argsort(-values["count"])
        assert_same_shapes(found[order], shapes)
        assert values["count"][order].tolist() == COUNTS
        assert name == "a.kml" or list(values) == ["count"]
        assert counts_by_street(uri, roads) == dict(zip(NAMES, COUNTS, strict=True))
    uri = str(tmp_path / "Point" / name)
    if name != "a.kml":  # Its own ids come first.
        chunks = read_photo_table(uri, describe_parquet(uri)[0][0].row_groups)
        photos = pa.concat_tables(chunks).to_pandas().set_index("image_id").loc[NAMES]
        assert_same_shapes(shapely.points(photos[["lon", "lat"]]), POINTS)
    if name in ANY_SHAPE:
        settings = RoadSettings(source=saved(tmp_path, name, LINES))
        for area in (None, shapely.box(*BOUNDS)):
            found = read_roads(settings, area)[0].to_pandas().groupby("name")["geometry"].first()
            assert_same_shapes(shapely.from_wkb(found[NAMES].to_numpy()), LINES)


def test_an_archive_on_s3(tmp_path, roads, bucket):
    files.write(uri := f"{bucket}/counts.zip", files.read(saved(tmp_path, "csv.zip", POINTS)))
    assert counts_by_street(uri, roads) == dict(zip(NAMES, COUNTS, strict=True))


def write_raster(path):
    grid = {"width": 1, "height": 1, "count": 1, "dtype": "uint8", "transform": rasterio.Affine(2, 0, 0, 0, -2, 0)}
    with rasterio.open(path, "w", crs=4326, **grid) as raster:
        raster.write(np.ones((1, 1, 1), np.uint8))


def zipped(*names):
    def write(path):
        with zipfile.ZipFile(path, "w") as archive:
            for name in names:
                archive.writestr(name, "lon,lat\n1,2\n")

    return write


@pytest.mark.parametrize(
    ("name", "write", "what"),
    [
        ("a.tif", write_raster, "is a raster"),
        ("a.gpkg", write_raster, "is a raster"),
        ("a.zip", zipped("a.tif", "README.txt"), "holds the raster a.tif"),
        ("a.zip", zipped("a.csv", "b.csv"), "holds 2 tables"),
        ("a.docx", zipped("[Content_Types].xml", "word/document.xml"), "Word"),
        ("a.csv", lambda path: path.write_bytes(b"%PDF-1.7\n"), "is a PDF"),
        ("a.xls", lambda path: path.write_bytes(b"\xd0\xcf\x11\xe0\xa1\xb1"), "old Excel"),
        ("a.csv.gz", lambda path: path.write_bytes(gzip.compress(b"lon,lat\n1,2\n")[:-9]), "Cannot unpack"),
        ("a.csv", lambda path: path.write_text('id,wkt\n1,POINT (1 2)\n2,"POLYGON ((1 2, 3"\n'), "not a whole shape"),
    ],
)
def test_what_is_not_read_is_refused_as_what_it_is(tmp_path, roads, name, write, what):
    write(path := tmp_path / name)
    for read in (
        lambda uri: read_roads(RoadSettings(source=uri)),
        lambda uri: read_features(Layer(name="x", file=uri), BOUNDS),
        lambda uri: counts_by_street(uri, roads),
        lambda uri: list(read_photo_table(uri)),
    ):
        with pytest.raises(GarnerError, match=what):
            read(str(path))


@pytest.mark.parametrize("name", ["a.shp", "a.csv", "typed.csv"])
def test_a_named_encoding_is_obeyed_by_every_option(tmp_path, roads, name):
    def write(shapes):
        (folder := tmp_path / shapes[0].geom_type).mkdir()
        frame = features(shapes).assign(photo_id="Łódź", name="Łódź", oneway="F", długość=1)
        options = {"GEOMETRY": "AS_WKT", "CREATE_CSVT": name == "typed.csv"} if name.endswith("csv") else {}
        frame.to_file(folder / name, encoding="cp1250", **options)
        (folder / "a.cpg").unlink(missing_ok=True)
        return str(folder / name)

    points, lines = write(POINTS), write(LINES)
    assert "długość" in read_features(Layer(name="x", file=points, encoding="cp1250"), BOUNDS)[1]
    assert set(label_files.read_labels(points, roads, ["name"], "cp1250").values) == {"Łódź"}
    assert next(read_photo_table(points, encoding="cp1250"))["image_id"][0].as_py() == "Łódź"
    for encoding, street in (("cp1250", "Łódź"), (None, "£ódŸ")):
        found = read_roads(RoadSettings(source=lines, encoding=encoding), shapely.box(*BOUNDS))[0]
        assert set(found["name"].to_pylist()) == {street}


@pytest.mark.parametrize(
    ("text", "note"),
    [
        ("```csv\nname,lon,lat,count\n{}```\n", None),
        ("name,lon,lat,count\n,deg,deg,veh/24h\n{}", "a row of units"),
        ("name,lon,lat,count\n{}Grand total,,,30\n", "a row of totals"),
        ("name,lon,lat,count\n{}Sum,20.01,100,30\n", "a row of totals"),
        ("name,lon,lat,count\n{}a,0,0,1\nb,,,1\n", "2 rows are left out"),
    ],
)
def test_rows_that_are_no_data_are_left_out(tmp_path, text, note):
    (tmp_path / "a.csv").write_text(text.format("Shell,10,50,10\nTotal,10.01,50,20\n"))
    found = features_of(Layer(name="x", file=str(tmp_path / "a.csv")), None)
    assert found.columns[-1].values["count"].tolist() == [10, 20]
    assert [note in one for one in found.notes] == [True] * bool(note)


def test_a_long_or_curved_shape_fits_in_a_cell(tmp_path):
    circle = shapely.Point(10, 50).buffer(0.01, quad_segs=8000)
    arc = "CIRCULARSTRING (10 50, 10.01 50.01, 10.02 50)"
    pd.DataFrame({"outline": [circle.wkt, arc], "count": [1, 2]}).to_csv(tmp_path / "a.csv", index=False)
    shapes, _ = read_features(Layer(name="x", file=str(tmp_path / "a.csv")), BOUNDS)
    assert (shapes[0].area, shapes[1].length) == pytest.approx((circle.area, np.pi * 0.01), rel=1e-3)


@pytest.mark.parametrize("crs", [32633, 2263], ids=["metres", "feet"])
def test_a_long_edge_stays_where_its_own_crs_puts_it(tmp_path, crs):
    x, y = {32633: (450_000, 6_600_000), 2263: (950_000, 200_000)}[crs]
    gpd.GeoSeries([shapely.box(x, y, x + 100_000, y + 100_000)], crs=crs).to_file(tmp_path / "a.gpkg")
    beside = gpd.GeoSeries(shapely.points([[x + 50_000, y + 1], [x + 50_000, y - 1]]), crs=crs).to_crs(4326)
    (polygon,), _ = read_features(Layer(name="x", file=str(tmp_path / "a.gpkg")), None)
    assert beside.within(polygon).tolist() == [True, False]
