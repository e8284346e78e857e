"""`--refresh-roads` and `--refresh-photos` ask the services again, and cost only what has changed."""

import tempfile
from pathlib import Path

import osmium
import pytest
import shapely
from werkzeug import Response

from garner_ray import GarnerError, build_city
from garner_ray.pipeline import config
from garner_ray.stages.roads import ROADS
from garner_ray.stages.roads.download import fetch_map
from garner_ray.store import files
from garner_ray.store.city import CityStore
from tests.fake_services import status
from tests.made_up import table_of, write_osm

BBOX = "9.99,49.99,10.02,50.02"
LAND = shapely.box(9, 49, 11, 51)


def extract_of(side):
    """Return an OSM extract of a grid with `side` streets each way."""
    nodes = {1 + x * side + y: (10 + x / 500, 50 + y / 500) for x in range(side) for y in range(side)}
    ways = [([1 + x * side + y for y in range(side)], {}) for x in range(side)]
    ways += [([1 + x * side + y for x in range(side)], {}) for y in range(side)]
    with tempfile.TemporaryDirectory() as folder:
        with osmium.SimpleWriter(Path(folder, "map.osm.pbf")) as writer:
            for entity in osmium.FileProcessor(write_osm(Path(folder, "map.osm"), nodes, ways)):
                writer.add(entity)
        return Path(folder, "map.osm.pbf").read_bytes()


@pytest.fixture
def publish(services):
    """Puts a grid of the given side on the server, as the latest extract."""

    def replace(side):
        services.extracts["land"] = (LAND, extract_of(side))
        services.requests.clear()

    replace(4)
    return replace


@pytest.fixture
def town(garner, publish, tmp_path):
    """Runs a command on a city of downloaded roads, and gives the stages that ran."""

    def run(command, *options, city="town", fails=False):
        summary = garner(command, "--store", tmp_path, "--city", city, *options, fails=fails)
        return summary if fails else {name: stage for name, stage in summary["stages"].items() if stage["ran"]}

    return run


def stored_extracts(store):
    return {path.name: path.read_bytes() for path in store.glob(".cache/*.osm.pbf")}


def road_count(store, city="town"):
    return len(table_of(CityStore(str(store), city), "roads"))


def add_photos(services, numbers, year=2020):
    for number in numbers:
        services.add_photo(f"{year}-{number}", 10 + number // 3 / 500, 50.001 + number % 3 / 500, year=year)
    services.requests.clear()


def photo_ids(store):
    return set(table_of(CityStore(str(store), "town"), "credits")["image_id"].to_pylist())


def test_newer_roads_reach_one_city_and_leave_its_neighbour_as_it_is(town, publish, services, tmp_path):
    for city in ("town", "other"):
        town("run", "--bbox", BBOX, "--no-images", "--steps", 0, city=city)
    before = road_count(tmp_path)

    services.requests.clear()
    ran = town("run", "--refresh-roads")
    assert (list(ran), ran["prepare-roads"]["tasks"]["run"], services.counts()["extract"]) == (["prepare-roads"], 0, 0)

    publish(5)
    assert not town("run")
    assert {"prepare-roads", "train"} <= set(town("run", "--refresh-roads"))
    assert road_count(tmp_path) > before
    assert "roads.refresh" not in config.remembered(CityStore(str(tmp_path), "town"))
    assert not town("run")
    assert not town("run", city="other")

    town("prepare-roads", "--set", "roads.shard_roads=20", city="other")
    assert road_count(tmp_path, "other") == before
    town("prepare-roads", "--bbox", BBOX, city="new")
    town("prepare-roads", "--refresh-roads", city="other")
    assert road_count(tmp_path, "other") == road_count(tmp_path, "new") == road_count(tmp_path)
    assert services.counts()["extract"] == 1


@pytest.mark.parametrize(
    ("kind", "fault", "message"),
    [
        ("size", status(503), "Cannot reach"),
        ("extract", status(503), "Cannot reach"),
        ("extract", lambda _: Response(b"<html>Sign in</html>"), "not the whole OSM extract"),
    ],
)
def test_a_failed_download_of_roads_changes_nothing(
    town, publish, services, tmp_path, monkeypatch, kind, fault, message
):
    monkeypatch.setenv("GARNER_WEB_PATIENCE_S", "0")
    town("prepare-roads", "--bbox", BBOX)
    city = CityStore(str(tmp_path), "town")
    before = (city.stage("roads").manifest(), config.remembered(city), stored_extracts(tmp_path))
    publish(5)
    services.faults[kind] = [fault]
    assert message in town("prepare-roads", "--refresh-roads", fails=True)
    assert (city.stage("roads").manifest(), config.remembered(city), stored_extracts(tmp_path)) == before
    assert not town("prepare-roads")
    town("prepare-roads", "--refresh-roads")
    assert ROADS.finished(city).extract == ".cache/land.2.osm.pbf"


def test_a_newer_extract_is_held_to_the_size_limit(town, publish, services):
    town("prepare-roads", "--bbox", BBOX)
    services.claimed_bytes["land"] = 3 * 10**9
    town("prepare-roads", "--refresh-roads")
    publish(5)
    assert "largest_download_gb=4" in town("prepare-roads", "--refresh-roads", fails=True)


def test_old_extracts_are_removed_once_no_city_or_run_names_them(town, publish, tmp_path):
    town("run", "--bbox", BBOX, "--no-images", "--steps", 0, "--run", "first")
    publish(5)
    town("prepare-roads", "--refresh-roads", "--bbox", BBOX, city="other")
    for side in (6, 7, 8):
        publish(side)
        town("prepare-roads", "--refresh-roads")
    assert set(stored_extracts(tmp_path)) == {f"land{version}.osm.pbf" for version in ("", ".2", ".4", ".5")}


def test_the_same_extract_is_not_stored_twice_where_the_server_has_no_checksums(publish, services, tmp_path):
    first = fetch_map(str(tmp_path), LAND, 2)
    services.faults["geofabrik"] = [lambda index: index] + [status(404)] * 10
    assert fetch_map(str(tmp_path), LAND, 2, refresh=True) == first
    assert (len(stored_extracts(tmp_path)), services.counts()["extract"]) == (1, 2)


def test_a_merged_map_on_s3_follows_the_extract_that_changed(services, bucket, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    services.extracts["west"] = (shapely.box(9, 49, 10.003, 51), extract_of(2))
    services.extracts["east"] = (shapely.box(10.003, 49, 11, 51), extract_of(2))
    area = shapely.box(9.99, 49.99, 10.02, 50.02)
    first = fetch_map(bucket, area, 2)
    services.extracts["east"] = (services.extracts["east"][0], extract_of(3))
    second = fetch_map(bucket, area, 2, in_use=first.extracts, refresh=True)
    assert set(second.extracts) == {".cache/west.osm.pbf", ".cache/east.2.osm.pbf"}
    assert files.read(f"{bucket}/{second.path}") != files.read(f"{bucket}/{first.path}")
    assert fetch_map(bucket, area, 2, in_use=first.extracts) == first
    assert services.counts()["extract"] == 3


@pytest.mark.parametrize("source", ["panoramax", "mapillary"])
def test_only_new_photos_are_downloaded_and_encoded(town, services, tiny_clip, tmp_path, source):
    add_photos(services, range(6))
    town("embed-svi", "--bbox", BBOX, "--source", source, "--encoder", tiny_clip, "--set", "fetch.requests_per_s=5000")
    services.requests.clear()
    assert list(town("embed-svi", "--refresh-photos")) == ["fetch-svi"]
    assert set(services.counts()) == {source}

    add_photos(services, range(6, 9))
    assert not town("embed-svi")
    counts = town("embed-svi", "--refresh-photos")["embed-svi"]["counts"]
    assert (counts["images"], counts["encoded"], services.counts()["picture"]) == (9, 3, 3)

    # A later change of settings chooses from the newer listing, and asks for nothing.
    services.requests.clear()
    town("fetch-svi", "--spacing-m", 10)
    assert (photo_ids(tmp_path), services.requests) == (set(services.photos), [])


@pytest.mark.parametrize(("kind", "message"), [("panoramax", "Cannot reach"), ("picture", "keeps the photos")])
def test_a_failed_refresh_of_photos_changes_nothing(town, services, tmp_path, monkeypatch, kind, message):
    monkeypatch.setenv("GARNER_WEB_PATIENCE_S", "0")
    add_photos(services, range(6))
    town("fetch-svi", "--bbox", BBOX, "--source", "panoramax", "--set", "fetch.requests_per_s=5000")
    before = photo_ids(tmp_path)
    add_photos(services, range(2), year=2024)
    services.faults[kind] = [status(503)] * 100
    assert message in town("fetch-svi", "--refresh-photos", fails=True)
    assert not town("fetch-svi")
    town("fetch-svi", "--spacing-m", 40)
    assert photo_ids(tmp_path) == before

    services.faults.clear()
    town("fetch-svi", "--refresh-photos")
    assert photo_ids(tmp_path) == before - {"2020-0", "2020-1"} | {"2024-0", "2024-1"}


def test_python_refreshes_both(publish, services, tiny_clip, tmp_path):
    add_photos(services, range(6))
    settings = {"roads.bbox": BBOX, "fetch.source": "panoramax", "fetch.requests_per_s": 5000, "train.steps": 0}
    first = build_city("town", store=tmp_path, settings=settings | {"images.encoder": tiny_clip})
    publish(5)
    add_photos(services, range(6, 9))
    second = build_city("town", store=tmp_path, settings={"roads.refresh": True, "fetch.refresh": True})
    assert len(second.vectors()) > len(first.vectors())
    assert photo_ids(tmp_path) == set(services.photos)


def test_a_refresh_of_your_own_files_is_refused(town, tmp_path):
    own = tmp_path / "own.osm.pbf"
    own.write_bytes(extract_of(3))
    town("prepare-roads", "--roads", own)
    assert "the map is a file of yours" in town("run", "--refresh-roads", "--no-images", fails=True)
    assert "no photos are used" in town("run", "--refresh-photos", "--no-images", fails=True)
    assert "no photos are downloaded" in town("run", "--refresh-photos", "--images", tmp_path, fails=True)
    assert "has no source of photos" in town("fetch-svi", "--refresh-photos", fails=True)
    with pytest.raises(GarnerError, match="the map is a file of yours"):
        build_city("town", store=tmp_path, settings={"roads.refresh": True})


@pytest.mark.slow
def test_what_is_downloaded_beforehand_runs_with_no_network(
    garner, services, publish, tiny_clip, tmp_path, monkeypatch
):
    add_photos(services, range(9))
    (tmp_path / "cities.csv").write_text(f'name,bbox,source\ntown,"{BBOX}",panoramax\nbare,"{BBOX}",\n')
    options = ["--store", tmp_path, "--cities", tmp_path / "cities.csv", "--encoder", tiny_clip]
    with monkeypatch.context() as cut_off:
        for name in ("GEOFABRIK", "PANORAMAX"):
            cut_off.setenv(f"GARNER_{name}_URL", "http://127.0.0.1:9")
        cut_off.delenv("GARNER_WEB_PATIENCE_S", raising=False)
        assert "`garner download`" in garner(
            "run", "--store", tmp_path, "--city", "x", "--bbox", BBOX, "--no-images", fails=True
        )

    assert [city.get("photos") for city in garner("download", *options)["cities"]] == [9, None]
    services.requests.clear()
    summary = garner("run", *options)
    assert [city["stages"]["train"]["recipe"] for city in summary["cities"]] == ["garner", "pretrained"]
    assert not services.requests

    publish(5)
    summary = garner("run", *options, "--refresh-roads")
    assert garner.log.count("prepare-roads: bare") == 1
    assert [city["stages"]["prepare-roads"]["ran"] for city in summary["cities"]] == [True, True]
    assert road_count(tmp_path, "bare") == road_count(tmp_path) > 48
