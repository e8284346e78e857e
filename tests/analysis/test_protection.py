"""`--out` never writes over a source, by whatever path it is named."""

import os
import shutil
import sqlite3
from contextlib import closing

import geopandas as gpd
import pyogrio
import pytest

from garner_ray.cli.main import main
from tests.made_up import street_grid, write_csv


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    """A project whose city has a map, a layer and a table of image vectors."""
    folder, streets = tmp_path_factory.mktemp("project"), street_grid(6)
    streets.to_file(folder / "roads.gpkg")
    points = gpd.GeoDataFrame({"seats": range(len(streets))}, geometry=streets.geometry.representative_point())
    points.to_parquet(folder / "benches.parquet")
    vectors = points.get_coordinates().rename(columns={"x": "lon", "y": "lat"})
    vectors.assign(id=points.index, embedding=[[n, 1.0] for n in points.index]).to_parquet(folder / "photos.parquet")
    options = ["--store", folder / "store", "--city", "town", "--roads", folder / "roads.gpkg", "--steps", 0]
    options += ["--images", folder / "photos.parquet", "--layer", f"benches={folder}/benches.parquet"]
    assert main(["run", *map(str, options)]) == 0
    assert main(["export", "--store", str(folder / "store"), "--table", "roads", "--out", str(folder / "a.gpkg")]) == 0
    roads = gpd.read_file(folder / "a.gpkg")["road_id"]
    write_csv(folder / "labels.csv", [{"road_id": road, "value": n % 7} for n, road in enumerate(roads)])
    write_csv(folder / "queries.csv", [{"road_id": roads[0]}])
    return folder


@pytest.fixture
def run(garner, built, monkeypatch):
    monkeypatch.chdir(built)
    return lambda *arguments, **options: garner(*arguments, "--store", built / "store", **options)


@pytest.mark.parametrize("link", [None, os.symlink, os.link, "folder"])
@pytest.mark.parametrize(
    ("command", "source"),
    [
        (["export"], "roads.gpkg"),
        (["export"], "benches.parquet"),
        (["export", "--table", "images"], "photos.parquet"),
        (["search", "--queries", "queries.csv"], "queries.csv"),
        (["search", "--route", "queries.csv"], "queries.csv"),
        (["predict", "--labels", "labels.csv"], "labels.csv"),
        (["predict", "--labels", "labels.csv"], "roads.gpkg"),
        (["report"], "roads.gpkg"),
    ],
)
def test_a_source_is_never_overwritten(run, built, tmp_path, command, source, link):
    before, out = (built / source).read_bytes(), tmp_path / source if link else built / source
    if link == "folder":
        (tmp_path / "linked").symlink_to(built)
        out = tmp_path / "linked" / source
    elif link:
        link(built / source, out)
    assert "would overwrite" in run(*command, "--out", out, fails=True)
    assert (built / source).read_bytes() == before


def test_the_stores_own_files_and_read_only_files_are_left(run, built, tmp_path):
    shard = next(built.glob("store/town/roads/roads-*.parquet"))
    assert "store's own files" in run("export", "--out", shard, fails=True)
    (final := tmp_path / "final.csv").write_text("mine")
    final.chmod(0o444)
    assert "is read-only" in run("export", "--out", final, fails=True)
    assert final.read_text() == "mine"


def test_a_link_to_an_earlier_export_is_written_through(run, tmp_path):
    (tmp_path / "latest.csv").symlink_to(target := tmp_path / "monday.csv")
    target.write_text("old")
    run("export", "--table", "roads", "--out", tmp_path / "latest.csv")
    assert (tmp_path / "latest.csv").is_symlink()
    assert target.read_text().startswith('"road_id"')


def test_a_geopackage_keeps_its_other_layers(run, tmp_path):
    out, mine = tmp_path / "study.gpkg", street_grid(3)
    mine.to_file(out, layer="survey")
    mine.to_file(out, layer="Roads")
    rows = [run("export", "--table", "cells", "--resolution", size, "--out", out)["rows"] for size in (9, 7)]
    assert [name for name, _ in pyogrio.list_layers(out)] == ["survey", "Roads", "cells"]
    assert len(gpd.read_file(out, layer="cells")) == rows[1] < rows[0]
    assert "layer 'roads' that garner-ray did not write" in run("export", "--table", "roads", "--out", out, fails=True)
    with closing(sqlite3.connect(out)) as editing:
        editing.executescript("PRAGMA journal_mode=WAL; CREATE TABLE notes (text)")
        assert "open in another program" in run("export", "--out", out, fails=True)
    assert all(gpd.read_file(out, layer=layer).geom_equals(mine).all() for layer in ("survey", "Roads"))


def test_a_resolution_is_refused_for_a_table_without_cells(run, tmp_path):
    assert "--table cells" in run(
        "export", "--table", "roads", "--resolution", 7, "--out", tmp_path / "a.csv", fails=True
    )


def test_a_result_whose_source_has_changed_is_called_out_of_date(garner, built, tmp_path):
    where = ["--store", tmp_path / "store", "--city", "town"]
    garner("run", *where, "--roads", shutil.copy(built / "roads.gpkg", tmp_path), "--no-images", "--steps", 0)
    assert garner("export", *where, "--out", tmp_path / "a.npy")["out_of_date"] is None
    street_grid(5).to_file(tmp_path / "roads.gpkg")
    assert "source changed" in garner("export", *where, "--out", tmp_path / "a.npy")["out_of_date"]
    assert "it is out of date" in garner.log
    garner("report", *where, "--out", tmp_path / "map.html")
    assert "it is out of date" in garner.log
