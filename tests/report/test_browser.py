import base64
import io
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import geopandas as gpd
import numpy as np
import pandas as pd
import pytest
import shapely
from PIL import Image, ImageColor

from garner_ray import build_city
from garner_ray.cli.main import main
from garner_ray.stages.train import TRAIN
from garner_ray.store.city import CityStore
from tests.made_up import copy_of, picture, street_grid, table_of


@pytest.fixture(scope="module")
def folder(city, markup, tmp_path_factory):
    """A report with photos, and a prediction as a page and as a table."""
    folder, roads = tmp_path_factory.mktemp("pages"), city.embeddings()
    eastwards = roads.geometry.map(lambda line: line.coords[-1][0] > line.coords[0][0])
    speeds = roads[["road_id"]].assign(speed_kph=30 + 9 * eastwards + roads["length_m"] / 9)
    speeds[roads["highway"] != "primary"].sample(frac=0.4, random_state=0).to_csv(folder / "speeds.csv", index=False)
    of_report = ["--colour-by", "change", "--colour-by", "ward", "--credit", markup]
    of_prediction = ["--colour-by", "prediction", "--colour-by", "ward"]
    for command in (
        ["report", "--own-photos", "--since", "before", *of_report, "--out", folder / "report.html"],
        ["predict", "--labels", folder / "speeds.csv", *of_prediction, "--out", folder / "speeds.html"],
        ["predict", "--labels", folder / "speeds.csv", "--why", "--out", folder / "speeds.parquet"],
    ):
        assert main([*map(str, command), "--store", str(city.store)]) == 0
    return folder


def settle(page):
    page.wait_for_function("() => !map.isMoving() && map.loaded() && byId('card').ariaBusy !== 'true'")


def point_of(page, road):
    """Bring a road near the middle of the map, and return where its midpoint is on the screen."""
    middle = list(road.geometry.centroid.coords[0])
    page.evaluate("([lon, lat]) => void map.jumpTo({center: [lon - 0.0003, lat + 0.0001], zoom: 16})", middle)
    settle(page)
    return page.evaluate("middle => Object.values(map.project(middle))", middle)


def touch(page, road, screen):
    (page.touchscreen.tap if screen == "phone" else page.mouse.click)(*point_of(page, road))
    page.locator("#road-id code").get_by_text(road.road_id, exact=True).wait_for()
    settle(page)
    return page.locator("#road-id code").all_inner_texts()


def cells(page, key):
    return page.locator(f"#values tr[data-key='{key}'] td").all_text_contents()


def number(text):
    return float(re.match(r"[-+\d.,e]+", text)[0].replace(",", ""))


def test_a_predictions_card_has_the_exported_values_of_each_direction(visit, folder, screen):
    page, roads = visit(folder / "speeds.html", screen), gpd.read_parquet(folder / "speeds.parquet")
    by_id, differed = roads.set_index("road_id"), 0
    groups = roads.groupby([roads["label"].notna(), "outside", "oneway"])
    assert roads["outside"].any()
    for road in groups.head(1).itertuples():
        shown = by_id.loc[touch(page, road, screen)]
        assert len(shown) == 2 - road.oneway
        assert (page.text_content("#street"), cells(page, "highway")) == (road.name, [road.highway])
        for key in ("prediction", "uncertainty", "lower", "upper", "label"):
            found = [np.nan if text == "unknown" else number(text) for text in cells(page, key)] or [np.nan]
            np.testing.assert_allclose(np.broadcast_to(found, len(shown)), shown[key].astype(float), rtol=6e-4)
        assert all(text.endswith(" km/h") for text in cells(page, "prediction"))
        differed += len(cells(page, "prediction")) == 2
        assert any(text.startswith("outside") for text in cells(page, "status")) == shown["outside"].any()
        effects = list(map(number, page.locator("#reasons td:last-child").all_inner_texts()[:3]))
        np.testing.assert_allclose(effects, shown.iloc[0][["effect_1", "effect_2", "effect_3"]].tolist(), rtol=6e-3)
        assert f"cover {shown['covered'].iloc[0]:.0%} of the blend" in page.inner_text("#reasons")
    assert differed
    assert str(folder) not in (folder / "speeds.html").read_text()


def legend(page):
    rows = "rows => rows.map(row => [row.textContent, row.firstChild.style.background])"
    return {text: ImageColor.getrgb(colour) for text, colour in page.eval_on_selector_all("#legend li", rows) if colour}


def colour_on_screen(page, road):
    point = point_of(page, road)
    return Image.open(io.BytesIO(page.screenshot())).convert("RGB").getpixel(tuple(point))


def holds(text, value):
    ends = list(map(float, re.findall(r"-?\d[\d.]*", text)))
    if text.startswith("under"):
        return value < ends[0]
    return value >= ends[0] if text.endswith("or more") else ends[0] <= value <= ends[-1]


def colour_by(page, key):
    before = page.inner_html("#legend")
    page.select_option("#colour", key)
    page.wait_for_function("before => byId('legend').innerHTML !== before", arg=before)


def test_a_street_is_drawn_in_the_colour_that_the_legend_gives_its_value(visit, folder, city, screen):
    page, roads = visit(folder / "speeds.html", screen), gpd.read_parquet(folder / "speeds.parquet")
    roads = roads.join(city._city.inputs).assign(type=city.street_types().roads["type"])
    roads = roads[roads["oneway"] & ~roads["outside"] & roads["phrases.many_trees"].notna()]
    for key in ("prediction", "phrases.many_trees", "structure.street_m", "type", "ward"):
        if key != "prediction":
            colour_by(page, key)
        colours = legend(page)
        assert len(set(colours.values())) == len(colours) > 1
        for _, road in roads.sort_values(key).iloc[[0, len(roads) // 2, -1]].iterrows():
            seen = colour_on_screen(page, road.rename({"name": "title"}))
            text = min(colours, key=lambda text: np.abs(np.subtract(colours[text], seen)).sum())
            assert text.startswith(str(road[key])) if key in ("type", "ward") else holds(text, road[key]), (key, text)
    colour_by(page, "embedding")
    assert "similar vectors. " in page.inner_text("#legend")


def test_a_change_is_mapped(visit, folder, city, screen):
    page, found = visit(folder / "report.html", screen), city.diff("before")
    assert {"added", "unchanged"} <= set(legend(page))
    assert "removed" in page.inner_text("#legend")
    added = next(found[found["change"] == "added"].itertuples())
    assert colour_on_screen(page, added) == legend(page)["added"]
    touch(page, added, screen)
    assert cells(page, "change") == ["added"]
    page.click("#own summary")
    assert page.locator("#own-values td").all_inner_texts() == ["<b>West</b>"]


def test_a_streets_photos_are_among_its_matches_and_are_those_pictures(visit, folder, city, screen):
    page, matches = visit(folder / "report.html", screen), table_of(CityStore(str(city.store), "town"), "matches")
    matches, roads = matches.to_pandas().sort_values("distance_m"), city.embeddings()
    for road in roads[roads["road_id"].isin(matches["road_id"])][::120].itertuples():
        touch(page, road, screen)
        images = page.locator("#photos img").all()
        nearest = matches["image_id"][matches["road_id"] == road.road_id][:3]
        assert [image.get_attribute("title") for image in images] == list(nearest)
        thumbnail = Image.open(io.BytesIO(base64.b64decode(images[0].get_attribute("src").partition(",")[2])))
        middle = picture(int(nearest.iloc[0])).crop((8, 0, 56, 48)).resize(thumbnail.size)
        assert np.abs(np.asarray(thumbnail, float) - middle).mean() < 8
        assert page.locator("#photos figcaption").first.inner_text() == "From photos.csv"


def test_look_alikes_are_those_of_search_and_lead_there(visit, folder, city, screen):
    page, roads = visit(folder / "report.html", screen), city.embeddings()
    road = next(roads[roads["oneway"]][20:].itertuples())
    touch(page, road, screen)
    for away in (0, 1000):
        page.select_option("#away", str(away))
        settle(page)
        buttons, exact = page.locator("#alikes button").all(), city.search(road=road.road_id, min_distance_m=away)
        listed = city.search(road=road.road_id, top=len(roads), distinct=False).set_index("road_id")
        listed = listed.loc[[button.get_attribute("title") for button in buttons]]
        # The page's vectors are quantised, so a near tie may fall the other way.
        np.testing.assert_allclose(listed["score"][:5], exact["score"][:5], atol=0.01)
        assert listed["name"].nunique() == len(listed) == 10
        assert road.name not in set(listed["name"])
        assert listed["distance_m"].min() >= max(away, 100) - 3
    agreed = city.compare(road.road_id, listed.index[0], top=3).query("verdict == 'agree'")["description"]
    assert f"Both: {agreed.iloc[0]}" in buttons[0].inner_text()
    buttons[0].click()
    page.locator("#road-id code").get_by_text(listed.index[0], exact=True).wait_for()
    settle(page)
    assert page.evaluate("map.getCenter().toArray()") == pytest.approx(
        listed.geometry.iloc[0].centroid.coords[0], abs=3e-3
    )


def test_a_street_is_found_by_keyboard_and_its_link_opens_the_same_view(visit, folder, screen):
    page = visit(folder / "report.html", screen)
    page.fill("#query", "no such street")
    assert page.inner_text("#found-note") == "No street is found for “no such street”."
    page.fill("#query", " TOOLON strasse")
    assert page.locator("#found li").all_inner_texts() == ["Töölön Straße"]
    page.keyboard.press("ArrowDown")
    page.keyboard.press("Enter")
    page.locator("#street:focus").get_by_text("Töölön Straße").wait_for()
    colour_by(page, "highway")
    settle(page)
    view = "[map.getZoom(), ...map.getCenter().toArray()]"
    other = visit(folder / "report.html", screen, page.evaluate("location.hash"))
    assert other.evaluate(view) == pytest.approx(page.evaluate(view), abs=0.006)
    assert other.inner_text("#road-id") == page.inner_text("#road-id")
    assert other.input_value("#colour") == "highway"
    card, area = (page.locator(name).bounding_box() for name in ("aside", "#map"))
    assert card["y"] >= area["y"] + area["height"] - 1 or card["x"] >= area["x"] + area["width"] - 1
    assert page.evaluate("document.documentElement.scrollWidth") == page.viewport_size["width"]


def test_the_map_moves_by_keys_buttons_and_fingers(visit, folder):
    page = visit(folder / "report.html", "phone")

    def changes(what, act):
        before = page.evaluate(what)
        act()
        page.wait_for_function(f"before => {what} !== before && !map.isMoving()", arg=before)
        return page.evaluate(what) - before

    def fingers(*steps):
        session = page.context.new_cdp_session(page)
        for kind, places in zip(["touchStart", *["touchMove"] * (len(steps) - 1)], steps, strict=True):
            points = [{"x": x, "y": 200, "id": number} for number, x in enumerate(places)]
            session.send("Input.dispatchTouchEvent", {"type": kind, "touchPoints": points})
        session.send("Input.dispatchTouchEvent", {"type": "touchEnd", "touchPoints": []})

    zoom, east, scale = "map.getZoom()", "map.getCenter().lng", page.inner_text(".maplibregl-ctrl-scale")
    assert changes(zoom, lambda: page.get_by_label("Zoom in").tap()) > 0
    assert page.inner_text(".maplibregl-ctrl-scale") != scale
    assert changes(zoom, lambda: fingers((160, 200), (140, 220), (120, 240), (100, 260))) > 0.5
    assert changes(east, lambda: fingers((250,), (220,), (190,), (160,))) > 0
    page.focus("canvas")
    assert changes(east, lambda: page.keyboard.press("ArrowLeft")) < 0
    assert changes(zoom, lambda: page.keyboard.press("-")) < 0
    page.keyboard.press("Enter")
    page.wait_for_selector("#street:focus")
    page.keyboard.press("Escape")
    page.wait_for_selector("canvas:focus")
    assert page.is_hidden("#card")


def test_a_base_map_is_fetched_only_once_it_is_switched_on(visit, city, tmp_path):
    asked = []

    class Tiles(BaseHTTPRequestHandler):
        def do_GET(self):
            asked.append(self.path)
            self.send_response(200)
            self.send_header("Access-Control-Allow-Origin", "*")
            self.end_headers()
            Image.new("RGB", (256, 256)).save(self.wfile, "PNG")

    with ThreadingHTTPServer(("127.0.0.1", 0), Tiles) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        host = f"http://127.0.0.1:{server.server_port}"
        city.map(base_map=host + "/{z}/{x}/{y}.png").save(tmp_path / "map.html")
        page = visit(tmp_path / "map.html")
        assert asked == page.problems == []
        page.check("#base-map")
        settle(page)
        server.shutdown()
    assert asked
    assert Image.open(io.BytesIO(page.screenshot())).convert("L").getpixel((5, 400)) < 150
    page.problems[:] = [problem for problem in page.problems if not str(problem).startswith(host)]


def test_a_notebook_shows_the_map_in_a_frame(browser, city, tmp_path):
    values = pd.Series(7.5, city.embeddings()["road_id"], name="Noise <dB>")
    (tmp_path / "notebook.html").write_text("<meta charset=utf-8>" + city.map(values)._repr_html_(), "utf-8")
    page = browser.new_page()
    page.goto((tmp_path / "notebook.html").as_uri())
    frame = page.frame_locator("iframe")
    frame.locator("#legend li").wait_for()
    frame.locator("#loading").wait_for(state="hidden")
    assert (frame.locator("h1").inner_text(), frame.locator("#legend").inner_text()) == ("town: Noise <dB>", "7.5")
    page.close()


def test_the_loss_the_evaluation_and_the_credits_stand_beside_it_as_text(garner, visit, trained, markup, tmp_path):
    store = copy_of(trained, tmp_path)
    result = {"study": "", "method": "embeddings", "task": "speed", "split": "spatial", "metric": "mae"}
    facts = {"tasks": {"speed": {}, "function": {"skipped": markup}}, "results": [result | {"mean": 4.321, "sd": 0.1}]}
    inputs = {"train result": TRAIN.required(store).content_id}
    manifest = store.stage("train").manifest()
    store.stage("evaluate").publish(manifest.model_copy(update={"inputs": inputs, "facts": facts}))
    garner("report", "--store", store.store, "--credit", markup, "--out", tmp_path / "report.html")
    page = visit(tmp_path / "report.html")
    assert len(page.get_attribute("#loss polyline", "points").split()) == 20
    assert page.locator("td").all_inner_texts() == ["embeddings", "4.32 ± 0.10"]
    assert f"Roads from roads.gpkg. Images from photos.csv. {markup}" in page.text_content("footer")
    assert page.locator("img").count() == 0


def test_downloaded_photos_are_shown_with_their_author_and_licence(visit, services, tiny_clip, tmp_path):
    streets = street_grid(3)
    for number, middle in enumerate(shapely.centroid(streets.geometry.values)):
        services.add_photo(str(number), middle.x, middle.y)
    settings = {"fetch.source": "panoramax", "fetch.requests_per_s": 5000, "images.encoder": str(tiny_clip)}
    city = build_city("open", streets, store=tmp_path, settings=settings)
    city.map().save(tmp_path / "map.html")
    page, road = visit(tmp_path / "map.html"), next(city.embeddings().itertuples())
    touch(page, road, "laptop")
    assert page.locator("#photos img").first.get_attribute("title") == road.name.removeprefix("Street ")
    assert page.locator("#photos figcaption").first.inner_text() == "ann, Panoramax, CC-BY-SA-4.0"
