import h3.api.basic_int as h3
import pytest
from PIL import ExifTags, Image

from garner_ray.errors import GarnerError
from garner_ray.imagery.catalog import read_catalog
from tests.made_up import picture


def catalog_of(folder, text, *names, area=()):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).touch()
    (folder / "table.csv").write_text(text)
    return read_catalog(str(folder / "table.csv"), area)[0]


def test_unusable_rows_get_a_reason_and_ids_stay_text(tmp_path):
    rows = {
        "26003698152608405,a.jpg,1,2": None,
        "007,a.jpg,1,2": None,
        "-x,a.jpg,1,2": None,
        "NA,a.jpg,1,2": None,
        "zero,a.jpg,0,0": "position 0,0",
        "blank,a.jpg,,2": "no position",
        "far,a.jpg,200,2": "position out of range",
        "gone,c.jpg,1,2": "missing file",
        "007,b.jpg,1,2": "repeated id",
    }
    catalog = catalog_of(tmp_path, "\n".join(["ID,Path,Longitude,LAT", *rows, "007,a.jpg,1,2"]), "a.jpg", "b.jpg")
    assert list(catalog["image_id"]) == [row.split(",")[0] for row in rows]
    assert list(catalog["reason"].fillna("")) == [reason or "" for reason in rows.values()]


def test_a_table_without_paths_finds_files_by_id(tmp_path):
    names = ["out/batch_1/5.png", "SVI/North/7_0.png", "SVI/East/7_90.png"]
    catalog = catalog_of(tmp_path, "id,lon,lat,is_pano,city_lat\n5.0,1,2,True,9\n7,3,4,,9\n8,5,6,,9\n", *names)
    assert list(catalog["image_id"]) == ["5", "7_90", "7_0", "8"]
    assert list(catalog["lat"]) == [2, 4, 4, 6]
    assert list(catalog["reason"].fillna("")) == ["", "", "", "missing file"]
    assert catalog["is_panorama"].iloc[0]


@pytest.mark.parametrize(("row", "area"), [("51.5,-0.1", [h3.latlng_to_cell(51.5, -0.1, 5)]), ("1.3,103.8", [])])
def test_swapped_positions_stop_the_run(tmp_path, row, area):
    with pytest.raises(GarnerError, match="look swapped"):
        catalog_of(tmp_path, f"path,lon,lat\na.jpg,{row}\n", "a.jpg", area=area)
    assert catalog_of(tmp_path, f"path,lat,lon\na.jpg,{row}\n", "a.jpg", area=area)["reason"].isna().all()


def test_a_bare_folder_uses_exif(tmp_path):
    exif = Image.Exif()
    exif[ExifTags.IFD.GPSInfo] = {1: "S", 2: (33.0, 30.0, 0.0), 3: "W", 4: (70.0, 15.0, 36.0)}
    picture(0).save(tmp_path / "a.jpg", exif=exif)
    picture(1).save(tmp_path / "b.jpg")
    (tmp_path / "._a.jpg").touch()
    catalog, _ = read_catalog(str(tmp_path))
    assert list(catalog.iloc[0][["lon", "lat"]]) == pytest.approx([-70.26, -33.5])
    assert list(catalog["reason"].fillna("")) == ["", "no EXIF position"]


@pytest.mark.parametrize(
    ("source", "usable", "missing", "first"),
    [
        ("global_streetscapes/metadata.csv", 6, 2, None),
        ("exif_gps", 3, 0, "01.jpg"),
        ("zensvi/mly_pids.csv", 0, 10, "4181467471904806"),
        ("zensvi/kv_pids.csv", 0, 6, "1871849321"),
    ],
)
def test_other_tools_real_files(data, source, usable, missing, first):
    catalog, _ = read_catalog(str(data / "samples" / source))
    assert (catalog["reason"].isna().sum(), (catalog["reason"] == "missing file").sum()) == (usable, missing)
    assert first in (None, catalog["image_id"].iloc[0])
