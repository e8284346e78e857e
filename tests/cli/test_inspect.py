import subprocess
import sys

import geopandas as gpd
import pytest

from garner_ray.cli.main import main
from garner_ray.inspection.file_kinds import detect_kind
from tests.made_up import street_grid, table_of


def test_a_map_is_shown_as_it_will_be_read_and_ray_is_not_imported(garner, trained, town):
    found, roads = garner("inspect", town / "roads.gpkg"), table_of(trained, "roads").to_pandas()
    assert (found["kind"], found["roads"], found["with"]["oneway"]) == ("map", len(roads), roads["oneway"].sum())
    assert garner("inspect", town / "roads.gpkg", "--road-field", "oneway=")["with"]["oneway"] == 0
    for name in ("roads.gpkg", "photos.csv"):
        command = [sys.executable, "-X", "importtime", "-m", "garner_ray", "inspect", town / name]
        imports = subprocess.run(command, capture_output=True, text=True, check=True).stderr
        assert not {"ray", "torch"} & {line.rpartition("|")[2].strip() for line in imports.splitlines()}


def test_photos_and_labels_are_told_apart(garner, trained, town, tmp_path):
    found = garner("inspect", town / "photos.csv")
    assert (found["kind"], found["usable"], found["photos"][0]["path"]) == ("photos", 120, f"{town}/photos/0.png")
    assert garner("inspect", town / "photos")["rejected"] == {"no EXIF position": 120}
    road = table_of(trained, "roads")["road_id"][0].as_py()
    (tmp_path / "speeds.csv").write_text(f"road_id,speed,note\n{road},30,a\nnone,40,b\n")
    found = garner("inspect", tmp_path / "speeds.csv", "--store", trained.store, "--city", "town")
    assert found == {"kind": "labels", "by": "roadid", "column": "speed", "roads": 1, "unmatched": 1}


def test_a_files_escapes_never_reach_the_terminal(tmp_path, capsys):
    streets, escape = street_grid(3), "\x1b]0;x\x07\x9b2J"
    streets.assign(highway=escape).to_file(tmp_path / "shown.gpkg")
    streets.rename(columns={"name": f"speed{escape}"}).drop(columns="maxspeed").to_file(tmp_path / "logged.gpkg")
    (tmp_path / "refused.csv").write_text(f"path,lon,lat\n{escape}.jpg,1,2\n")
    where = ["--store", str(tmp_path / "store"), "--city", "c"]
    for command in (
        ["inspect", f"{tmp_path}/shown.gpkg"],
        ["prepare-roads", *where, "--roads", f"{tmp_path}/logged.gpkg"],
        ["embed-svi", *where, "--images", f"{tmp_path}/refused.csv"],
    ):
        main(command)
        printed = "".join(capsys.readouterr())
        assert r"\x1b]0;x\x07\x9b2" in printed
        assert not set(printed) & set("\x1b\x07\x9b")


def test_photos_with_semicolons_and_decimal_commas_are_known_as_photos(garner, tmp_path):
    (tmp_path / "photos.csv").write_text("image_id;path;lon;lat\n007;a.jpg;-0,16549;51,50597\n")
    found = garner("inspect", tmp_path / "photos.csv")
    assert (found["kind"], found["photos"][0]["lon"], found["photos"][0]["lat"]) == ("photos", -0.16549, 51.50597)


@pytest.mark.parametrize(
    ("text", "kind"),
    [
        ("id,lon,lat,aadt\n7,10,50,900\n", "layer"),
        ("id,lon,lat,aadt,file\n7,10,50,900,report.pdf\n", "layer"),
        ("id,lon,lat,speed\n7,10,50,30\n", "labels"),
        ("id,lon,lat,heading\nshot,10,50,90\n", "photos"),
        ("id,lon,lat\n7,10,50\n", "photos"),
        ('wkt,income\n"POLYGON ((0 0, 1 0, 1 1, 0 0))",5\n', "layer"),
        ('wkt,name\n"LINESTRING (0 0, 1 0)",High\n', "map"),
    ],
)
def test_a_table_is_photos_only_if_something_shows_it(tmp_path, text, kind):
    (tmp_path / "shot.jpg").touch()
    (tmp_path / "table.csv").write_text(text)
    assert detect_kind(str(tmp_path / "table.csv"), None) == kind


def test_a_layer_is_shown_with_its_unknown_values_and_the_roads_that_it_covers(garner, tmp_path):
    streets, where = street_grid(9), ["--store", tmp_path / "store", "--city", "town"]
    streets.to_file(tmp_path / "roads.gpkg")
    garner("prepare-roads", *where, "--roads", tmp_path / "roads.gpkg")
    zone = streets.geometry[0].centroid.buffer(0.0013)
    columns = {"GEOID": "027", "income": ["52000", "-666666666", "5", "NA"], "kind": "park"}
    zones = gpd.GeoDataFrame(columns, geometry=[zone] * 4, crs=4326)
    zones.to_file(tmp_path / "zones.gpkg")
    found = garner("inspect", tmp_path / "zones.gpkg", *where, "--unknown", "zones.income=5")
    assert (found["kind"], found["shapes"]) == ("layer", {"polygons": 4})
    assert [column["kind"] for column in found["columns"].values()] == ["left out", "numbers", "left out"]
    assert found["columns"]["income"]["unknown"] == {"-666666666": 1, "5": 1, "NA": 1}
    distances_m = streets.to_crs(32635).distance(zones.to_crs(32635).geometry[0])
    roads = 2 - streets["oneway"].astype(int)
    assert found["roads_within_m"] == {str(radius): roads[distances_m <= radius].sum() for radius in (0, 50, 200, 600)}
