from itertools import combinations
from pathlib import Path

import geopandas as gpd
import numpy as np
import pyarrow as pa
import pytest
import shapely
from PIL import Image
from werkzeug import Response

from garner_ray.errors import GarnerError
from garner_ray.execution.ray.executor import executor_for, find_capacity
from garner_ray.settings import RuntimeSettings
from garner_ray.stages.fetch import FetchSettings
from garner_ray.stages.fetch.thinning import Streets, tile_box
from garner_ray.stages.fetch.work import fetch_svi
from garner_ray.store.city import CityStore
from garner_ray.web import RateLimiter
from tests.fake_services import TOKEN, answer, cut_off, graph_error, jpeg, overloaded, status, trickle

both_services = pytest.mark.parametrize("source", ["panoramax", "mapillary"])
# Two parallel streets, 1.1 km long and 110 m apart, on the equator. One is two-way.
STREETS = [[(10.001, 0.001), (10.011, 0.001)], [(10.011, 0.001), (10.001, 0.001)], [(10.001, 0.002), (10.011, 0.002)]]
METRES_PER_DEGREE = 111_319.5


@pytest.fixture
def fetch(tmp_path):
    city = CityStore(str(tmp_path / "store"), "town")
    shard = city.stage("roads").write_table(
        "roads", pa.table({"geometry": shapely.to_wkb(shapely.linestrings(STREETS))})
    )

    def run(source, ray="auto", **settings):
        chosen = FetchSettings(**{"source": source, "requests_per_s": 5000, "spacing_m": 0} | settings)
        machines = RuntimeSettings(ray=ray, device="cpu")
        with executor_for(city.stage("fetch"), find_capacity(machines, list), machines, list, []) as executor:
            result = fetch_svi(executor, chosen, [shard])
        return city.read_table(result.file("photos")).to_pandas().set_index("image_id"), result.counts

    return run


def opened(source):
    kind = FetchSettings(source=source).service()
    return kind(kind.credentials(), RateLimiter(100))


def scatter(services, count):
    rng = np.random.default_rng(0)
    for number in range(count):
        lon, lat = rng.uniform(10.001, 10.011), rng.choice([0.001, 0.002]) + rng.uniform(-1e-4, 1e-4)
        services.add_photo(str(number), lon, lat, year=int(rng.integers(2015, 2025)), is_pano=number % 9 == 0)


@both_services
def test_photos_are_thinned_along_each_street_and_keep_their_credit(services, fetch, tmp_path, source):
    scatter(services, 300)
    # A map's tile holds positions to 30 cm.
    slack_m = 0.31 if source == "panoramax" else 0.01
    services.add_photo("in-a-field", 10.005, 0.0015)
    kept, _ = fetch(source, spacing_m=60)

    def apart_m(a, b):
        return abs(a["lon"] - b["lon"]) * METRES_PER_DEGREE if abs(a["lat"] - b["lat"]) < 5e-4 else np.inf

    chosen = [services.photos[name] for name in kept.index]
    assert min(apart_m(*pair) for pair in combinations(chosen, 2)) > 60 - slack_m
    for photo in map(services.photos.get, map(str, range(300))):
        near = [(other["is_pano"], other["year"]) for other in chosen if apart_m(photo, other) < 60 + slack_m]
        assert max(near) >= (photo["is_pano"], photo["year"])
    assert "in-a-field" not in kept.index
    assert services.counts()["picture"] == len(kept)
    assert set(zip(kept["licence"], kept["author"], strict=True)) == {("CC-BY-SA-4.0", "ann")}
    for name, path in kept["path"].items():
        assert (tmp_path / "store/town/fetch" / path).read_bytes() == jpeg(name)


def stored_sizes(kept, tmp_path):
    sizes = {}
    for name, path in kept["path"].items():
        with Image.open(tmp_path / "store/town/fetch" / path) as stored:
            assert (stored.format, stored.info.get("progressive")) == ("JPEG", None)
            sizes[name] = stored.size
    return sizes


def downloaded_widths(services):
    return {asked.args["id"]: int(asked.args["width"]) for kind, asked, _ in services.requests if kind == "picture"}


@both_services
def test_photos_are_stored_at_the_size_that_an_encoder_can_use(services, fetch, tmp_path, source):
    services.add_photo("flat", 10.002, 0.001, size=(4000, 3000))
    services.add_photo("round", 10.003, 0.001, size=(5760, 2880), is_pano=True)
    services.add_photo("odd", 10.004, 0.001, size=(2400, 1800), omit=["thumb_1024_url", "sd"])
    kept, _ = fetch(source)
    assert stored_sizes(kept, tmp_path) == {"flat": (1024, 768), "round": (2048, 1024), "odd": (1024, 768)}
    flat, odd = (1024, 2048) if source == "mapillary" else (2048, 0)
    assert downloaded_widths(services) == {"flat": flat, "round": 2048, "odd": odd}


@pytest.mark.parametrize(("source", "has_map"), [("mapillary", False), ("panoramax", True), ("panoramax", False)])
def test_the_table_tells_panoramas_wherever_the_service_does(services, fetch, tmp_path, source, has_map):
    services.has_map = has_map
    first, second = ["camera_type", "type"], ["is_pano", *["field_of_view"] * has_map]
    silent = [*first, *second, "field_of_view"]
    for name, omit in {"first": first, "second": second, "silent": silent}.items():
        services.add_photo(f"round-{name}", 10.002, 0.001, is_pano=True, size=(4000, 2000), omit=omit)
        services.add_photo(f"flat-{name}", 10.003, 0.001, size=(4000, 3000), omit=omit)
    kept, _ = fetch(source)
    told = {name: None if "silent" in name else "round" in name for name in services.photos}
    assert kept["is_pano"].to_dict() == told
    assert stored_sizes(kept, tmp_path) == {name: (2048, 1024) if "round" in name else (1024, 768) for name in told}


@both_services
def test_a_photo_that_is_stored_at_another_size_stays_as_it_is(services, fetch, tmp_path, source):
    services.add_photo("old", 10.002, 0.001, size=(4000, 3000))
    before, _ = fetch(source)
    file = tmp_path / "store/town/fetch" / before.loc["old", "path"]
    file.write_bytes(large := jpeg("old", (2048, 1536), progressive=True))
    written = file.stat().st_mtime_ns
    services.requests.clear()
    assert fetch(source)[0].equals(before)
    assert (file.read_bytes(), file.stat().st_mtime_ns, downloaded_widths(services)) == (large, written, {})


def test_a_photo_whose_end_is_missing_is_downloaded_again(services, fetch, tmp_path):
    services.add_photo("1", 10.002, 0.001, size=(4000, 3000))
    services.faults["picture"] = [lambda right: Response(right.get_data()[:5000])]
    assert stored_sizes(fetch("mapillary")[0], tmp_path) == {"1": (1024, 768)}
    assert services.counts()["picture"] == 2


@both_services
@pytest.mark.parametrize("has_next_pages", [False, True])
def test_a_full_box_is_paged_or_split(services, fetch, monkeypatch, source, has_next_pages):
    monkeypatch.setattr(FetchSettings(source=source).service(), "PAGE", 8)
    services.has_next_pages, services.has_map = has_next_pages, False
    scatter(services, 45)
    assert set(fetch(source)[0].index) == set(services.photos)
    assert any("after" in request.args for _, request, _ in services.requests) == has_next_pages


@pytest.mark.slow
def test_a_box_that_mapillary_finds_too_heavy_is_split(services, fetch):
    services.most_at_once = 10
    scatter(services, 45)
    assert set(fetch("mapillary")[0].index) == set(services.photos)


def test_mapillarys_short_lists_are_not_taken_for_whole(services, fetch):
    services.listed_share = 0.6
    scatter(services, 60)
    assert set(fetch("mapillary")[0].index) == set(services.photos)


def test_an_overloaded_mapillary_is_waited_for_and_asked_for_less(services):
    services.add_photo("1", 10.001, 0.001)
    services.faults["mapillary"] = [overloaded] * 3
    assert [photo.image_id for photo in opened("mapillary").list_box((10, 0, 10.008, 0.008))] == ["1"]
    asked = [request.args for _, request, _ in services.requests]
    assert [query["limit"] for query in asked[:4]] == ["2000", "1000", "500", "250"]
    assert len({query["bbox"] for query in asked[:4]}) == 1
    assert len(asked) == 4 + 2 * 4


def test_an_error_that_comes_with_http_200_is_an_error(services, fetch):
    scatter(services, 5)
    services.faults["mapillary"] = [lambda _: graph_error(200, 190, "Invalid OAuth access token")] * 2
    with pytest.raises(GarnerError, match="refused the token"):
        fetch("mapillary")
    services.faults["mapillary"] = [lambda _: graph_error(200, 2, "Service temporarily unavailable")] * 2
    assert len(fetch("mapillary")[0]) == 5


def test_panoramax_is_searched_only_for_the_photos_that_are_kept(services, fetch):
    scatter(services, 2000)
    kept, _ = fetch("panoramax", spacing_m=50)
    searches = [request.args for _, request, _ in services.requests if request.path.endswith("search")]
    assert sorted(name for query in searches for name in query["ids"].split(",")) == sorted(kept.index)
    assert 25 < len(kept) < 50


def test_an_answer_that_trickles_is_given_up(services, monkeypatch):
    monkeypatch.setattr("garner_ray.web.SHORTEST_DEADLINE_S", 1)
    monkeypatch.setenv("GARNER_WEB_PATIENCE_S", "0")
    services.add_photo("1", 0, 0)
    services.faults["mapillary"] = [trickle]
    with pytest.raises(GarnerError, match="no whole answer in 1 s"):
        opened("mapillary").fresh_link("1")
    assert opened("mapillary").fresh_link("1")


def test_workers_download_within_one_rate_limit(services, fetch, ray_session, monkeypatch):
    monkeypatch.setattr("garner_ray.stages.fetch.work._PHOTOS_IN_A_TASK", 15)
    scatter(services, 60)
    assert len(fetch("panoramax", ray="always", requests_per_s=20)[0]) == 60
    times = [at for kind, _, at in services.requests if kind == "picture"]
    assert len(times) == 60
    assert max(times) - min(times) > 0.9 * 59 / 20


def test_requests_keep_to_the_rate(services, fetch):
    scatter(services, 20)
    fetch("panoramax", requests_per_s=40)
    times = [at for _, _, at in services.requests]
    assert max(times) - min(times) > 0.75 * (len(times) - 1) / 40


@pytest.mark.parametrize(
    "refusal", [status(429, **{"Retry-After": "1"}), lambda _: graph_error(403, 4, "Application request limit reached")]
)
def test_a_rate_limit_pauses_the_client(services, refusal):
    services.faults["mapillary"] = [refusal]
    services.add_photo("1", 0, 0)
    assert opened("mapillary").fresh_link("1")
    (_, _, refused), (_, _, again) = services.requests
    assert again - refused >= 1


@both_services
def test_expired_links_are_renewed_and_broken_answers_retried(services, fetch, source):
    def expire_all(_):
        services.signature += 1
        return Response("URL signature expired", 403)

    scatter(services, 30)
    services.faults["picture"] = [expire_all, cut_off, status(500)]
    services.faults[source] = [cut_off, status(502)]
    assert set(fetch(source)[0].index) == set(services.photos)


@both_services
@pytest.mark.quick(1)
def test_a_stopped_fetch_goes_on_without_asking_twice(services, fetch, monkeypatch, source):
    monkeypatch.setenv("GARNER_WEB_PATIENCE_S", "0")
    scatter(services, 120)
    services.faults["picture"] = [lambda right: right] * 20 + [status(503)] * 1000
    with pytest.raises(GarnerError, match="finished work is kept"):
        fetch(source)
    services.faults.clear()
    services.requests.clear()
    assert len(fetch(source)[0]) == 120
    assert services.counts()["picture"] == 100
    assert not any("bbox" in request.args for _, request, _ in services.requests)


def test_what_is_left_out_is_counted(services, fetch):
    scatter(services, 5)
    for number, licence in enumerate(["proprietary", "CC-BY-NC-4.0", None, "etalab-2.0"]):
        services.add_photo(f"licence-{number}", 10.005, 0.001, licence=licence)
    kept, counts = fetch("panoramax")
    assert (counts["photos_without_open_licence"], kept.loc["licence-3", "licence"]) == (3, "etalab-2.0")

    fetch("mapillary", spacing_m=1000)
    services.faults["mapillary"] = [lambda _: graph_error(400, 100, "does not exist")]
    assert fetch("mapillary")[1]["photos_withdrawn"] == 1


def test_an_id_or_a_link_cannot_reach_outside_the_store(services, fetch, tmp_path):
    ids = ["../../../../escaped", f"{tmp_path}/absolute", "a\0b", "x" * 300]
    services.has_map = False
    for name in ids:
        services.add_photo(name, 10.005, 0.001)
    assert set(fetch("panoramax")[0].index) == set(ids)
    assert [path.name for path in tmp_path.iterdir()] == ["store"]
    assert len(list(tmp_path.glob("store/town/photos/panoramax/*/*.jpg"))) == 4
    (tmp_path / "private.jpg").write_bytes(jpeg("private"))
    with pytest.raises(GarnerError, match="Cannot ask"):
        opened("panoramax").client.read((tmp_path / "private.jpg").as_uri())


def test_the_token_goes_to_the_api_alone_and_is_kept_nowhere(services, fetch, tmp_path, monkeypatch, caplog):
    scatter(services, 5)
    services.faults["mapillary"] = [status(500)] * 3
    fetch("mapillary")
    for kind, request, _ in services.requests:
        assert ("Authorization" in request.headers) == (kind == "mapillary")
        assert "secret" not in request.url
    assert not any(b"secret" in path.read_bytes() for path in Path(tmp_path).rglob("*") if path.is_file())
    assert "secret" not in caplog.text

    for token, message in ((TOKEN + "x", "refused the token"), ("", "needs a client token"), ("a\nsecret", "needs")):
        monkeypatch.setenv("MAPILLARY_TOKEN", token)
        with pytest.raises(GarnerError, match=message) as raised:
            opened("mapillary").fresh_link("1")
        assert "secret" not in str(raised.value)


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (lambda _: Response("<html>Sign in</html>"), "did not answer in JSON"),
        (lambda _: answer({"features": [{"id": 1}]}), "in a form that garner-ray does not know"),
        (status(429, **{"Retry-After": "7200"}), "a pause of 120 minutes"),
        (lambda right: right, "no openly licensed photo within 20 m"),
    ],
)
def test_a_useless_answer_names_its_cause(services, fetch, fault, message):
    services.has_map = False
    services.faults["panoramax"] = [lambda sent: sent if sent.status_code == 404 else fault(sent)] * 10
    with pytest.raises(GarnerError, match=message):
        fetch("panoramax")


def test_tiles_cover_a_street_across_the_180th_meridian():
    tiles = Streets(shapely.linestrings([[(179.995, -16.804), (-179.995, -16.804)]]), 20).tiles()
    boxes = gpd.GeoSeries([shapely.box(*tile_box(tile)) for tile in tiles])
    assert len(boxes) == 2
    assert all(boxes.contains(shapely.Point(lon, -16.804)).any() for lon in (179.999, -179.999))
