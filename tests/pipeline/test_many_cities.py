"""`--cities`, and a command for all of a store's cities."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from cluster.local import stop_tree
from garner_ray.pipeline.city_lists import read_cities
from garner_ray.pipeline.legs import Goal
from garner_ray.pipeline.side_by_side import run_cities
from garner_ray.stages.roads import ROADS
from garner_ray.store.city import CityStore
from tests.made_up import street_grid, table_of, write_csv


def write_maps(folder, count):
    folder.mkdir()
    for number in range(count):
        street_grid(6, lon=10 + number, seed=number).to_file(folder / f"town{number}.gpkg")
    return folder


def stages_run(summary):
    return {city["city"]: [name for name, one in city["stages"].items() if one["ran"]] for city in summary["cities"]}


def test_a_folders_maps_are_named_after_their_files_or_their_own_folders(tmp_path, caplog):
    as_macos_writes_it = "Sa\N{COMBINING TILDE}o Paulo.osm.pbf"
    for name in (as_macos_writes_it, "st.ives.geojson", "lyon/city.osm.gz", "lyon/labels.csv", ".hidden.gpkg"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    street_grid(2).to_file(tmp_path / "oslo.shp")
    (tmp_path / "store/old").mkdir(parents=True)
    (tmp_path / "store/old/city.json").touch()
    found = {
        name: Path(one["roads.source"]).name for name, one in read_cities(str(tmp_path), f"{tmp_path}/store").items()
    }
    expected = {
        "São-Paulo": as_macos_writes_it,
        "st.ives": "st.ives.geojson",
        "lyon": "city.osm.gz",
        "oslo": "oslo.shp",
    }
    assert found == expected
    assert "Left out 1 files" in caplog.text
    assert "lyon/labels.csv" in caplog.text


def test_a_table_as_a_spreadsheet_saves_it(tmp_path, caplog):
    lines = [
        "Our cities",
        "Name;Place;West;South;East;North;Map;Photos;train.dim;Population",
        "New York;;-74,1;40,6;\N{MINUS SIGN}73,9;40,9;maps/us.osm.pbf;;64;8000000",
        ";Lyon, France;;;;;;lyon.csv;;500000",
        ";;;;;;;;;",
        "bad;;1;2;;4;;;;",
    ]
    (tmp_path / "cities.csv").write_text("\r\n".join(lines), encoding="utf-8-sig")
    found = read_cities(str(tmp_path / "cities.csv"), "")
    assert "Write four numbers" in str(found.pop("bad"))
    given = {name: {key: one for key, one in choices.items() if one is not None} for name, choices in found.items()}
    assert given == {
        "New-York": {
            "roads.bbox": "-74.1,40.6,-73.9,40.9",
            "roads.source": f"{tmp_path}/maps/us.osm.pbf",
            "train.dim": 64,
        },
        "lyon": {"roads.place": "Lyon, France", "images.source": f"{tmp_path}/lyon.csv", "images.enabled": True},
    }
    assert "not used: Population" in caplog.text


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        ("name,map\na,x.gpkg\nA,y.gpkg", [], "row 1 and row 2 would both be"),
        ("name,map,roads\na,x.gpkg,y.gpkg", [], "Several columns"),
        ('bbox,network\n"1,2,3,4",walk', [], "no name"),
        ("name,map,network\na,x.gpkg,walk", ["--network", "bike"], "also given by --cities"),
        ("name,map\na,x.gpkg", ["--city", "a"], "contradict"),
    ],
)
def test_a_list_that_is_ambiguous_is_refused_before_any_work(garner, tmp_path, text, options, message):
    (tmp_path / "cities.csv").write_text(text)
    assert message in garner(
        "run", "--store", tmp_path / "s", "--cities", tmp_path / "cities.csv", *options, fails=True
    )
    assert not (tmp_path / "s").exists()


def test_a_bad_city_stops_no_other_and_its_cause_is_remembered(garner, tmp_path):
    maps = write_maps(tmp_path / "maps", 2)
    whole = (maps / "town0.gpkg").read_bytes()
    (maps / "cut.gpkg").write_bytes(whole[:2000])
    store = ["--store", tmp_path / "store"]
    error = garner("prepare-roads", *store, "--cities", maps, fails=True)
    cause = error.partition("1 of 3 cities failed.\ncut: ")[2].splitlines()[0]
    assert "cut.gpkg" in cause
    assert cause in garner("prepare-roads", *store, fails=True)
    states = {city["city"]: city["stages"]["prepare-roads"] for city in garner("status", *store)["cities"]}
    assert {name: one["state"] for name, one in states.items()} == {"cut": "failed", "town0": "done", "town1": "done"}
    assert states["cut"]["why"] == cause

    (maps / "cut.gpkg").write_bytes(whole)
    summary = garner("prepare-roads", *store, "--cities", maps)
    assert stages_run(summary) == {"cut": ["prepare-roads"], "town0": [], "town1": []}
    assert garner("status", *store, "--city", "cut")["failure"] is None


@pytest.mark.slow
def test_small_cities_share_one_encoder_and_equal_single_runs(garner, town, tiny_clip, tmp_path, monkeypatch):
    from garner_ray.vision import weights

    loads = []
    monkeypatch.setattr(
        weights, "load_weights", lambda name, real=weights.load_weights: loads.append(name) or real(name)
    )
    photos = {"first": town / "photos.csv", "second": town / "photos.csv", "bare": "", "lost": town / "absent.csv"}
    rows = [{"name": name, "map": town / "roads.gpkg", "photos": path} for name, path in photos.items()]
    store = tmp_path / "store"
    options = ["--store", store, "--encoder", tiny_clip, "--steps", 5]
    error = garner("run", *options, "--cities", write_csv(tmp_path / "cities.csv", rows), fails=True)
    assert "1 of 4 cities failed.\nlost: --images" in error
    assert loads == [str(tiny_clip)]
    assert "absent.csv does not exist" in garner("status", "--store", store, "--city", "lost")["failure"]["cause"]

    garner("run", *options, "--city", "alone", "--roads", town / "roads.gpkg", "--images", town / "photos.csv")
    embeddings = {name: table_of(CityStore(str(store), name), "embeddings") for name in ("second", "alone", "bare")}
    assert embeddings["second"].equals(embeddings["alone"])
    assert not embeddings["bare"].equals(embeddings["alone"])


@pytest.mark.usefixtures("ray_session")
def test_a_city_that_kills_its_worker_fails_alone(tmp_path, monkeypatch):
    monkeypatch.setattr("garner_ray.execution.ray.executor._SECONDS_WORTH_RAY", 0)
    maps = write_maps(tmp_path / "maps", 3)

    def process_id(city, outcomes):
        if city.name == "town1":
            os.kill(os.getpid(), signal.SIGKILL)
        return os.getpid()

    store = str(tmp_path / "store")
    cities = {CityStore(store, name): choices for name, choices in read_cities(str(maps), store).items()}
    results = run_cities(cities, Goal(ROADS, process_id), {})
    assert [city.name for city in results.done] == ["town0", "town2"]
    assert os.getpid() not in results.done.values()
    assert ["ended its worker" in str(error) for error in results.failed.values()] == [True]


@pytest.mark.ray
def test_after_a_kill_no_finished_city_is_redone(tmp_path):
    maps = write_maps(tmp_path / "maps", 10)
    store = tmp_path / "store"
    command = [sys.executable, "-m", "garner_ray", "run", "--store", store, "--cities", maps]
    with subprocess.Popen(command) as first:
        while len(list(store.glob("*/train/manifest.json"))) < 3:
            assert first.poll() is None
            time.sleep(0.02)
        stop_tree(first, grace_s=0)
    finished = {path: path.stat().st_mtime_ns for path in store.glob("*/*/manifest.json")}
    assert len(list(store.glob("*/train/manifest.json"))) < 10
    done = subprocess.run(command, check=True, capture_output=True, text=True)
    assert {path: path.stat().st_mtime_ns for path in finished} == finished
    assert len(list(store.glob("*/train/manifest.json"))) == 10
    assert "[town9] Columns: " in done.stderr  # What the workers log reaches the user.
