import shutil

import h3.api.basic_int as h3
import pytest

from garner_ray.errors import GarnerError
from garner_ray.store.manifest import fingerprint
from tests.made_up import picture, write_located_photo


def write_table(folder, text, *names):
    """Write a table and some files, each of which holds its own name. Return the path of the table."""
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(name)
    (folder / "table.csv").write_text(text)
    return folder / "table.csv"


def test_unusable_rows_get_a_reason_and_ids_stay_text(embed, tmp_path):
    usable = ["26003698152608405", "007", "-x", "NA", "7"]
    unusable = {
        "zero,a.jpg,0,0": "position 0,0",
        "blank,a.jpg,,2": "no position",
        "far,a.jpg,200,2": "position out of range",
        "gone,c.jpg,1,2": "missing file",
        "007,b.jpg,1,2": "repeated id",
    }
    lines = ["ID,Path,Longitude,LAT", *(f"{name},a.jpg,1,2" for name in usable), *unusable, "007,a.jpg,1,2"]
    embed(write_table(tmp_path, "\n".join(lines), "a.jpg", "b.jpg"))
    assert embed.vectors == dict.fromkeys(usable, embed.vector_of(b"a.jpg"))
    assert embed.rejects == sorted((row.split(",")[0], reason) for row, reason in unusable.items())


def test_a_table_without_paths_finds_files_by_id(embed, tmp_path):
    names = {"5": "out/batch_1/5.png", "7_0": "SVI/North/7_0.png", "7_90": "SVI/East/7_90.png"}
    embed(write_table(tmp_path, "id,lon,lat,is_pano,city_lat\n5.0,1,2,True,9\n7,3,4,,9\n8,5,6,,9\n", *names.values()))
    assert embed.vectors == {image: embed.vector_of(name.encode()) for image, name in names.items()}
    assert [embed.images[image]["lat"] for image in names] == [2, 4, 4]
    assert embed.rejects == [("8", "missing file")]
    packs = embed.city.stage("images").receipts(f"encoded-{fingerprint('hash')}")
    photos = embed.city.read_tables([pack.file("photos") for pack in packs]).to_pylist()
    assert [photo["image_id"] for photo in photos if photo["is_panorama"]] == ["5"]


@pytest.mark.parametrize(("row", "area"), [("51.5,-0.1", [h3.latlng_to_cell(51.5, -0.1, 5)]), ("1.3,103.8", [])])
def test_swapped_positions_stop_the_run(embed, tmp_path, row, area):
    with pytest.raises(GarnerError, match="look swapped"):
        embed(write_table(tmp_path, f"path,lon,lat\na.jpg,{row}\n", "a.jpg"), area)
    assert list(embed(write_table(tmp_path, f"path,lat,lon\na.jpg,{row}\n", "a.jpg"), area).images) == ["a.jpg"]


def test_a_bare_folder_uses_exif(embed, tmp_path):
    write_located_photo(tmp_path / "a.jpg", 0)
    picture(1).save(tmp_path / "b.jpg")
    (tmp_path / "._a.jpg").touch()
    (image,) = embed(tmp_path).images.values()
    assert (image["image_id"], image["lon"], image["lat"]) == ("a.jpg", pytest.approx(-70.26), pytest.approx(-33.5))
    assert embed.rejects == [("b.jpg", "no EXIF position")]


@pytest.mark.parametrize(
    ("source", "usable", "missing"), [("global_streetscapes/metadata.csv", 6, 2), ("exif_gps", 3, 0)]
)
def test_other_tools_real_files(embed, data, source, usable, missing):
    embed(data / "samples" / source)
    assert (len(embed.images), [reason for _, reason in embed.rejects].count("missing file")) == (usable, missing)


@pytest.mark.parametrize(
    ("name", "rows", "first"), [("mly_pids", 10, "4181467471904806"), ("kv_pids", 6, "1871849321")]
)
def test_zensvis_real_tables_name_photos_by_id(embed, data, tmp_path, name, rows, first):
    table = shutil.copy(data / f"samples/zensvi/{name}.csv", tmp_path)
    (tmp_path / f"{first}.png").touch()
    with pytest.raises(GarnerError, match=f"{rows - 1} of the {rows} images .* 'missing file'"):
        embed(table)
