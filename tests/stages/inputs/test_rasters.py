"""Raster layers: their formats, fills, classes and longitudes."""

import gzip
import shutil
import zipfile

import geopandas as gpd
import numpy as np
import pytest
import rasterio
import rasterio.shutil
import shapely
from scipy.io import netcdf_file

from garner_ray.errors import GarnerError
from garner_ray.stages.inputs import Layer
from garner_ray.stages.inputs.rasters import sampling as rasters
from garner_ray.store import files
from tests.made_up import street_grid

# The rasters are 100 pixels of 0.0004° each way. One road lies well within each half, and one on the divide.
GRID = rasterio.Affine(0.0004, 0, 10, 0, -0.0004, 50.04)
ROADS = np.array([shapely.LineString([(lon, 50.0195), (lon, 50.0205)]) for lon in (10.0101, 10.0299, 10.02001)])


def stripes(values, dtype="float32"):
    """Return pixels with the values in stripes of equal width, from west to east."""
    return np.tile(np.array(values, dtype)[np.arange(100) * len(values) // 100], (100, 1))


def write(path, pixels, driver="GTiff", *, crs=4326, transform=GRID, colours=None, **options):
    pixels = pixels.reshape(-1, *pixels.shape[-2:])
    size = dict(zip(("count", "height", "width"), pixels.shape, strict=True))
    with rasterio.open(
        path, "w", driver, dtype=pixels.dtype, crs=crs, transform=transform, **size, **options
    ) as raster:
        raster.write(pixels)
        if colours:
            raster.write_colormap(1, colours)
    return path


def measured(path, lines=ROADS, **settings):
    layer = Layer(name="x", file=str(path), **settings)
    assert rasters.is_raster(layer.file, layer.layer)
    with rasters.open_raster(layer) as raster:
        reader = rasters._reader(raster, layer)
        bands = rasters._interpret(reader, [rasters._survey(reader, lines)], layer)
        road, area = rasters._measure(reader, bands, lines)
    return road | area


def band_of(path, lines=ROADS, **settings):
    return rasters.describe_raster(Layer(name="x", file=str(path), **settings), lines).data["bands"]["band1"]


@pytest.mark.parametrize(
    ("fill", "dtype"),
    [
        *[
            (fill, "float32")
            for fill in (1e20, -3.4028235e38, 3.4e38, 9.96921e36, np.nan, np.inf, -9999, -9999.9, -999)
        ],
        *[(-32768, "int16"), (-9999, "int16"), (255, "uint8"), (65535, "uint16"), (-(2**31), "int32")],
    ],
)
def test_a_fill_without_a_nodata_tag_is_unknown_and_counted(tmp_path, fill, dtype):
    pixels = np.random.default_rng(0).integers(0, 101, (100, 100)).astype(dtype)
    pixels[:, 50:] = fill
    found, tagged = measured(write(tmp_path / "a.tif", pixels)), write(tmp_path / "b.tif", pixels, nodata=pixels[0, -1])
    np.testing.assert_equal(found, measured(tagged))
    assert np.isnan(found["band1"][1])
    assert 0 < found["band1_mean_600m"][2] < 100
    assert "sampled points" in band_of(tmp_path / "a.tif")["notes"][0]


@pytest.mark.parametrize(("first", "last"), [(156, 255), (-9999, -9000), (1e15, 1e16)])
def test_a_usual_fill_among_values_like_it_is_a_value(tmp_path, first, last):
    path = write(tmp_path / "a.tif", stripes(np.linspace(first, last, 100)))
    assert band_of(path, None)["range"] == pytest.approx([first, last])


def test_declared_codes_and_bands_are_obeyed_or_refused(tmp_path):
    path = write(tmp_path / "a.tif", np.stack([stripes([0.1, 2.5])] * 3))
    found = measured(path, columns="band1,band3", unknown={"band3": "0.1"})
    np.testing.assert_allclose([found["band1"][:2], found["band3"][:2]], [[0.1, 2.5], [np.nan, 2.5]])
    assert "band2" not in found
    wrong = {"columns": "band4", "unknown": {"height": "1"}, "layer": "a", "classes": True, "encoding": "cp1250"}
    for setting, value in (*wrong.items(), ("unknown", "NA")):
        with pytest.raises(GarnerError, match=f"{setting}|band4"):
            measured(path, **{setting: value})


CATEGORIES = "<CategoryNames><Category/><Category>wood</Category><Category>town</Category></CategoryNames>"
TABLE = """<GDALRasterAttributeTable><FieldDefn index="0"><Name>cover</Name><Type>2</Type><Usage>2</Usage></FieldDefn>
<Row index="0"><F>wood</F></Row></GDALRasterAttributeTable>"""


@pytest.mark.parametrize("mark", ["colours", CATEGORIES, TABLE, "dbf", "setting"], ids=lambda mark: mark[:9])
def test_marked_classes_give_shares(tmp_path, mark):
    colours = {1: (0, 99, 0, 255), 2: (200, 0, 0, 255)} if mark == "colours" else None
    path = write(tmp_path / "a.tif", stripes([1, 2], "uint8"), colours=colours)
    if mark.startswith("<"):
        text = f"<PAMDataset><PAMRasterBand band='1'>{mark}</PAMRasterBand></PAMDataset>"
        (tmp_path / "a.tif.aux.xml").write_text(text)
    if mark == "dbf":
        gpd.GeoDataFrame({"cover": ["wood"]}, geometry=ROADS[:1], crs=4326).to_file(tmp_path / "table.shp")
        (tmp_path / "table.dbf").rename(tmp_path / "a.tif.vat.dbf")
    found = measured(path, classes=mark == "setting" or None)
    np.testing.assert_equal([found["band1=1"], found["band1=2"]], [[1, 0, 0], [0, 1, 1]])
    np.testing.assert_allclose(found["band1=1_mean_600m"], [1, 0, 0.5], atol=0.05)
    np.testing.assert_equal(measured(path, classes=False)["band1"], [1, 2, 2])


@pytest.mark.parametrize(
    ("values", "dtype", "kind"),
    [
        *[(codes, "uint8", "classes") for codes in ([10, 80], [10, 30, 50, 255], [11, 21, 22, 23, 24, 41])],
        ([111, 112, 311, 512], "int16", "classes"),
        *[(codes, "uint8", None) for codes in ([1, 2, 5, 7], range(9), [21, 22, 23], [0, 255])],
        *[(codes, "float32", None) for codes in (range(1, 18), [10, 50, 80])],
        *[(values, "int16", "numbers") for values in (range(100), range(180, 200), [0, 1], [7], [-2, 0, 3])],
        *[(values, "float32", "numbers") for values in ([10, 80], [1, 1.5, 2], [100, 250, 400])],
    ],
)
def test_unmarked_values_are_classes_or_numbers_or_the_user_is_asked(tmp_path, values, dtype, kind):
    path = write(tmp_path / "a.tif", stripes(values, dtype))
    if kind:
        assert band_of(path)["kind"] == kind
    else:
        with pytest.raises(GarnerError, match="classes = true"):
            band_of(path)


def test_percentages_with_a_colour_table_are_not_taken_for_classes(tmp_path):
    colours = {percent: (255, percent, 0, 255) for percent in range(100)}
    with pytest.raises(GarnerError, match="classes = false"):
        band_of(write(tmp_path / "a.tif", stripes(range(100), "uint8"), colours=colours))


@pytest.mark.parametrize(
    ("west", "driver"),
    [*((west, "GTiff") for west in (0, -180, -360, -0.5, 20)), (0, "GRIB"), (-0.5, "GRIB"), (0, "netCDF")],
)
def test_a_longitude_means_the_same_a_turn_further(tmp_path, west, driver):
    lon = np.array([-179.9, -93.28, -0.7, -0.1, 0.1, 24.9, 179.9])
    lines = np.array([shapely.LineString([(x, 45), (x, 45.001)]) for x in lon])
    edges = np.tile((west + np.arange(360.0)) % 360, (180, 1))
    path = write(tmp_path / "a.tif", edges, transform=rasterio.Affine(1, 0, west, 0, -1, 90))
    rasterio.shutil.copy(path, tmp_path / "world", driver=driver)
    np.testing.assert_equal(measured(tmp_path / "world", lines)["band1"], (np.floor(lon - west) + west) % 360)


def test_a_world_of_tiny_pixels_is_read_only_near_the_roads(tmp_path):
    write(tmp_path / "a.tif", stripes([1.5, 2.5]))
    (tmp_path / "world.vrt").write_text(
        """<VRTDataset rasterXSize="900000" rasterYSize="450000"><SRS>EPSG:4326</SRS>
        <GeoTransform>-180,0.0004,0,90,0,-0.0004</GeoTransform><VRTRasterBand dataType="Float32" band="1"><SimpleSource>
        <SourceFilename relativeToVRT="1">a.tif</SourceFilename><SrcRect xOff="0" yOff="0" xSize="100" ySize="100"/>
        <DstRect xOff="475000" yOff="99900" xSize="100" ySize="100"/></SimpleSource></VRTRasterBand></VRTDataset>"""
    )
    np.testing.assert_equal(measured(tmp_path / "world.vrt"), measured(tmp_path / "a.tif"))


FORMATS = {"nc": "netCDF", "grib2": "GRIB", "gpkg": "GPKG", "asc": "AAIGrid", "img": "HFA", "bil": "EHdr"}
FORMATS |= {"dat": "ENVI", "sdat": "SAGA", "zarr": "Zarr", "tif": "COG"}


@pytest.mark.parametrize("ending", FORMATS)
@pytest.mark.quick(3)
def test_any_format_gives_the_same_values_also_in_an_archive_and_on_s3(tmp_path, bucket, ending):
    pixels = stripes([1.5, 2.5]) + stripes([0, 4, 8], "float32").T
    (folder := tmp_path / "in").mkdir()
    rasterio.shutil.copy(write(tmp_path / "plain.tif", pixels), folder / f"a.{ending}", driver=FORMATS[ending])
    for name in files.walk(str(folder)):
        files.write(f"{bucket}/maps/{name}", (folder / name).read_bytes())
    paths = [folder / f"a.{ending}", f"{bucket}/maps/a.{ending}"]
    paths += [shutil.make_archive(tmp_path / "a", "zip", tmp_path, "in")] * (ending != "zarr")
    for path in paths:
        np.testing.assert_equal(measured(path), measured(tmp_path / "plain.tif"))


def test_a_tiff_on_s3_is_read_in_parts_with_its_sidecars(tmp_path, bucket, monkeypatch):
    write(tmp_path / "a.tif", stripes([1.5, 2.5]), profile="BASELINE")  # Its place and CRS go to `a.tif.aux.xml`.
    for name in ("a.tif", "a.tif.aux.xml"):
        files.write(f"{bucket}/{name}", (tmp_path / name).read_bytes())
    monkeypatch.delattr(files, "download")
    np.testing.assert_equal(measured(f"{bucket}/a.tif")["band1"], [1.5, 2.5, 2.5])


def test_a_failed_read_from_s3_stops_the_run(tmp_path, bucket, monkeypatch):
    files.write(f"{bucket}/a.tif", write(tmp_path / "a.tif", stripes([1.5, 2.5])).read_bytes())
    read = files.read

    def read_only_the_header(uri, *, start=0, limit=None):
        if start + limit > 20_000:
            raise GarnerError("Cannot reach the bucket")
        return read(uri, start=start, limit=limit)

    monkeypatch.setattr(files, "_S3_READ_AHEAD_BYTES", 1024)
    monkeypatch.setattr(files, "read", read_only_the_header)
    with pytest.raises(GarnerError, match="Cannot reach"):
        measured(f"{bucket}/a.tif")


@pytest.mark.parametrize("axes", [("lat", "lon"), ("lon", "lat")])
def test_a_packed_netcdf_with_variables_time_steps_and_no_crs(tmp_path, axes):
    along = {"time": np.arange(20), "lat": np.arange(40.5, 60), "lon": np.arange(0.5, 30)}
    units = {"time": "days since 2020-01-01", "lat": "degrees_north", "lon": "degrees_east"}
    with netcdf_file(path := tmp_path / "download", "w") as file:
        for name, values in along.items():
            file.createDimension(name, len(values))
            (axis := file.createVariable(name, "d", (name,)))[:] = values
            axis.units = units[name]
        grid = dict(zip(("time", *axes), np.meshgrid(*map(along.get, ("time", *axes)), indexing="ij"), strict=True))
        for name in ("rain", "heat"):
            (values := file.createVariable(name, "h", ("time", *axes)))[:] = (
                100 * grid["lon"] + 2 * grid["lat"] + grid["time"]
            )
            values.scale_factor, values.add_offset = 0.5, 200.0 * (name == "heat")
    with pytest.raises(GarnerError, match=r"rain, heat.*layer = "):
        measured(path)
    every_step = measured(path, layer="heat")
    np.testing.assert_equal([values[0] for values in every_step.values()], 200 + (1050 + 101 + np.arange(20)) / 2)
    np.testing.assert_equal(measured(path, layer="heat", columns="band3")["band3"], [200 + (1050 + 101 + 2) / 2] * 3)


def test_files_of_shapes_or_points_are_no_rasters_unless_a_raster_in_them_is_named(tmp_path):
    both = write(tmp_path / "both.gpkg", stripes([1.5, 2.5]), "GPKG", raster_table="height")
    for path in (both, tmp_path / "a.gpkg"):
        street_grid(2).to_file(path, layer="streets")
    points = "x,y,z\n" + "".join(f"{x},{y},1\n" for y in range(3) for x in range(3))
    (tmp_path / "points.txt").write_text(points)
    (tmp_path / "points.csv.gz").write_bytes(gzip.compress(points.encode()))
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        archive.writestr("points.csv", points)
        archive.writestr("preview.pgm", b"P5 2 2 255\n1234")
    for name in ("both.gpkg", "a.gpkg", "points.txt", "points.csv.gz", "a.zip"):
        assert not rasters.is_raster(str(tmp_path / name)), name
    np.testing.assert_equal(measured(both, layer="height")["band1"], [1.5, 2.5, 2.5])


def test_a_description_gives_the_coverage_of_the_roads(tmp_path):
    summary = rasters.describe_raster(
        Layer(name="x", file=str(write(tmp_path / "a.tif", stripes([0.5, -9999])))), ROADS
    )
    assert (summary.data["roads_with_a_value"], summary.data["bands"]["band1"]["unknown"]) == (1, [-9999])
    assert "1 of 3 roads" in summary.text


def test_every_shard_has_the_classes_of_the_whole_city(inputs_of, tmp_path):
    (streets := street_grid(9)).to_file(tmp_path / "roads.gpkg")
    west, south, east, north = streets.total_bounds
    pixels = np.full((100, 100), 50, "uint8")
    pixels[:15, :15] = 80
    grid = rasterio.transform.from_bounds(west - 1e-4, south - 1e-4, east + 1e-4, north + 1e-4, 100, 100)
    options = ["--roads", tmp_path / "roads.gpkg", "--layer", f"x={write(tmp_path / 'a.tif', pixels, transform=grid)}"]
    whole, sharded = (inputs_of(*options, "--set", f"roads.shard_roads={n}", city=f"c{n}") for n in (1000, 30))
    assert whole.filter(like="x.band1").equals(sharded.filter(like="x.band1"))
    np.testing.assert_allclose(sharded["x.band1=50"] + sharded["x.band1=80"], 1, atol=1e-6)
    assert 0 < sharded["x.band1=80"].mean() < 0.1


def test_a_usual_fill_can_be_declared_real_for_every_band(tmp_path):
    path = write(tmp_path / "a.tif", stripes([0.5, -9999]))
    assert np.isnan(measured(path)["band1"][1])
    assert measured(path, unknown={"*": "not:-9999"})["band1"][1] == -9999
