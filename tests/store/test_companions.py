"""A source is all of the files that GDAL reads for it."""

import os
from pathlib import Path

import numpy as np
import pytest
import rasterio

from garner_ray.readers.layers import read_layer
from garner_ray.store import datasets, files
from garner_ray.store.manifest import fingerprint
from tests.made_up import street_grid

LAYER_VRT = """<OGRVRTDataSource><OGRVRTLayer name="roads">
<SrcDataSource relativeToVRT="1">../data/roads.shp</SrcDataSource></OGRVRTLayer></OGRVRTDataSource>"""
RASTER_VRT = """<VRTDataset rasterXSize="8" rasterYSize="8"><SRS>EPSG:4326</SRS>
<GeoTransform>24.8,0.03,0,60.3,0,-0.03</GeoTransform><VRTRasterBand dataType="Float32" band="1"><SimpleSource>
<SourceFilename relativeToVRT="1">height.tif</SourceFilename></SimpleSource></VRTRasterBand></VRTDataset>"""


def write_raster(path, value=1):
    how = {"width": 8, "height": 8, "count": 1, "dtype": "float32", "crs": "EPSG:4326"}
    with rasterio.open(path, "w", "GTiff", transform=rasterio.Affine(0.03, 0, 24.8, 0, -0.03, 60.3), **how) as raster:
        raster.write(np.full((1, 8, 8), value, "float32"))


@pytest.mark.parametrize(
    ("source", "parts"),
    [
        ("roads.shp", ["roads.DBF", "roads.PRJ", "roads.Cpg"]),
        ("ROADS.SHP", ["ROADS.dbf", "ROADS.SHX"]),
        ("roads.tab", ["roads.dat", "roads.MAP", "roads.id"]),
        ("roads.MIF", ["roads.mid"]),
        ("roads.csv", ["roads.csvt", "roads.prj"]),
        ("roads.gml", ["roads.xsd", "roads.gfs"]),
        ("v1.2.tif", ["v1.2.tif.aux.xml", "v1.2.TFW", "v1.2.tifw", "v1.2.wld", "v1.2.tif.ovr", "v1.2.tif.msk"]),
        ("height.asc", ["height.prj"]),
    ],
)
@pytest.mark.parametrize("is_on_s3", [False, True])
@pytest.mark.quick(4)
def test_each_sidecar_is_part_of_its_source(tmp_path, request, source, parts, is_on_s3):
    folder = f"{request.getfixturevalue('bucket')}/maps" if is_on_s3 else str(tmp_path)
    for name in (source, *parts, "roads.geojson", "other.dbf"):
        files.write(f"{folder}/{name}", b"first")
    ids = {datasets.source_id(f"{folder}/{source}")}
    for name in parts:
        files.write(f"{folder}/{name}", b"other")
        ids.add(datasets.source_id(f"{folder}/{source}"))
    assert len(ids) == len(parts) + 1
    assert sorted(Path(part).name for part in datasets.companions(f"{folder}/{source}")) == sorted([source, *parts])


def test_a_shapefile_keeps_the_id_that_earlier_releases_gave_it(tmp_path):
    street_grid(3).to_file(tmp_path / "roads.shp")
    ids = [files.content_id(f"{tmp_path}/roads.{ending}") for ending in ("shp", "shx", "dbf", "prj", "cpg")]
    assert datasets.source_id(f"{tmp_path}/roads.shp") == fingerprint(ids)


def test_a_rasters_files_are_those_that_gdal_lists(tmp_path):
    write_raster(path := tmp_path / "height.tif")
    with rasterio.Env(TIFF_USE_OVR=True, GDAL_TIFF_INTERNAL_MASK=False), rasterio.open(path, "r+") as raster:
        raster.write_mask(True)
        raster.build_overviews([2])
    (tmp_path / "height.tif.aux.xml").write_text("<PAMDataset/>")
    with rasterio.open(path) as raster:
        assert len(raster.files) > 3
        assert set(raster.files) <= set(datasets.companions(str(path)))


def test_a_vrt_on_s3_is_read_with_its_members(tmp_path, bucket):
    street_grid(3).to_file(tmp_path / "roads.shp")
    for path in tmp_path.iterdir():
        files.write(f"{bucket}/data/{path.name}", path.read_bytes())
    files.write(uri := f"{bucket}/views/roads.vrt", LAYER_VRT.encode())
    with datasets.local_copy(uri) as path:
        assert len(read_layer(path, label=uri, shape="LineString")) == len(street_grid(3))
    assert f"{bucket}/data/roads.dbf" in datasets.companions(uri)


def test_a_folders_files_are_its_companions(tmp_path):
    street_grid(3).to_file(folder := tmp_path / "city.gdb", driver="OpenFileGDB")
    assert set(datasets.companions(str(folder))) == set(map(str, [folder, *folder.iterdir()]))


def test_reading_gml_neither_changes_it_nor_writes_beside_it(tmp_path):
    street_grid(3).to_file(path := tmp_path / "roads.gml", XSISCHEMA="OFF")
    with datasets.local_copy(str(path)) as local:
        read_layer(local, label="roads", shape="LineString")
    assert list(tmp_path.iterdir()) == [path]


def test_large_overviews_are_not_read_and_still_count(tmp_path, monkeypatch):
    write_raster(path := tmp_path / "height.tif")
    (overviews := tmp_path / "height.tif.ovr").touch()
    os.truncate(overviews, 1 << 30)
    hashed = []
    monkeypatch.setattr(files, "content_id", lambda uri: hashed.append(uri) or "same")
    first = datasets.source_id(str(path))
    os.utime(overviews, (0, 0))
    assert datasets.source_id(str(path)) != first
    assert set(hashed) == {str(path)}


def test_status_sees_a_changed_dbf_in_capitals_and_a_changed_tile(garner, tmp_path):
    street_grid(4).to_file(tmp_path / "roads.shp")
    table = (tmp_path / "roads.dbf").rename(tmp_path / "roads.DBF")
    write_raster(tmp_path / "height.tif")
    (tmp_path / "mosaic.vrt").write_text(RASTER_VRT)
    where = ["--store", tmp_path / "store", "--city", "town"]
    sources = ["--roads", tmp_path / "roads.shp", "--no-images", "--layer", f"height={tmp_path}/mosaic.vrt"]
    garner("compute-inputs", *where, *sources)
    write_raster(tmp_path / "height.tif", 2)
    assert garner("status", *where)["stages"]["compute-inputs"]["why"] == "layer height changed"
    table.write_bytes(table.read_bytes().replace(b"Street", b"Avenue"))
    assert garner("status", *where)["stages"]["prepare-roads"]["why"] == "source changed"
