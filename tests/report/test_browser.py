import shutil

import numpy as np
import pyarrow as pa
import pytest
from playwright.sync_api import sync_playwright
from scipy.spatial.distance import cdist

from garner_ray.geo.lines import street_numbers
from garner_ray.report.page import write_report
from garner_ray.results.embedded import EmbeddedCity
from tests.made_up import copy_of

HOSTILE = "</script><img src=x onerror=alert(1)><!-- & \u2028 {{ 1 + 1 }}"
# Without these, Chromium looks up its maker's hosts when it starts.
OFFLINE = ["--host-resolver-rules=MAP * ~NOTFOUND", "--disable-quic", "--disable-background-networking", "--no-pings"]


@pytest.fixture(scope="module")
def city(trained, tmp_path_factory):
    store = copy_of(trained, tmp_path_factory.mktemp("report"))
    city = EmbeddedCity(store)
    names = pa.array([f"{name} {HOSTILE}" for name in city.table["name"].to_pylist()])
    city.table = city.table.set_column(city.table.column_names.index("name"), "name", names)
    result = {"study": "", "method": "embeddings", "task": "speed", "split": "spatial", "metric": "mae"}
    facts = {"tasks": {"speed": {}, "function": {"skipped": HOSTILE}}, "results": [result | {"mean": 4.321, "sd": 0.1}]}
    inputs = {"train result": city.trained.content_id}
    manifest = store.stage("train").manifest()
    store.stage("evaluate").publish(manifest.model_copy(update={"inputs": inputs, "facts": facts}))
    return city


@pytest.fixture(scope="module")
def page(city, tmp_path_factory):
    if not (chromium := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("needs chromium on PATH")
    write_report(city, out := str(tmp_path_factory.mktemp("page") / "report.html"), [HOSTILE])
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium, args=OFFLINE)
        page = browser.new_context(offline=True).new_page()
        page.problems = []
        page.on("console", lambda message: message.type == "error" and page.problems.append(message.text))
        page.on("request", lambda request: request.url == f"file://{out}" or page.problems.append(request.url))
        for event in ("pageerror", "dialog"):
            page.on(event, lambda problem: page.problems.append(problem))
        page.goto(f"file://{out}")
        yield page
        browser.close()


def listed(page):
    return [button.get_attribute("title") for button in page.locator("#alikes button").all()]


def test_a_click_on_a_road_shows_its_look_alikes(page, city):
    rows = np.unique(street_numbers(city.lines), return_index=True)[1]
    streets = city.roads.iloc[rows].to_crs(3879).set_index("road_id")
    streets["cosine"] = 1 - cdist(city.vectors[rows], city.vectors[rows[[40]]], "cosine")[:, 0]
    page.mouse.click(*page.evaluate("toScreen(...middleOf(40))"))
    assert page.inner_text("#chosen code") == streets.index[40]
    assert page.text_content("#chosen b") == streets["name"].iloc[40]

    others = streets.drop(streets.index[40])
    np.testing.assert_allclose(others["cosine"][listed(page)], others["cosine"].nlargest(10), atol=2e-3)
    page.select_option("#away", "1000")
    far = others[others.distance(streets.geometry.iloc[40]) >= 1000]
    np.testing.assert_allclose(far["cosine"][listed(page)], far["cosine"].nlargest(10), atol=2e-3)
    assert page.problems == []


def test_the_map_can_be_coloured_moved_and_searched(page):
    pictures = set()
    for colouring in ("cluster", "photos", "embedding"):
        page.check(f"input[value={colouring}]")
        pictures.add(page.evaluate("canvas.toDataURL()"))
    page.click("#zoom-in")
    assert len(pictures | {page.evaluate("canvas.toDataURL()")}) == 4
    page.fill("#query", "street 12 <")
    page.press("#query", "Enter")
    assert page.text_content("#chosen b") == f"Street 12 {HOSTILE}"
    assert page.problems == []


def test_the_map_is_coloured_by_a_phrase(page, city):
    page.select_option("#phrase", "many trees")
    scores = city.inputs["phrases.many_trees"].iloc[np.unique(street_numbers(city.lines), return_index=True)[1]]
    fifths = np.array(page.evaluate("[...colouring.groups]"))
    assert ((fifths == 0) == scores.isna()).all()
    assert all(scores[fifths == low].max() < scores[fifths == low + 1].min() for low in range(1, 5))
    assert "fits best" in page.inner_text("#legend")
    assert page.problems == []


def test_the_loss_the_evaluation_and_the_credits_stand_beside_it_as_text(page):
    assert len(page.get_attribute("#loss polyline", "points").split()) == 20
    assert page.locator("td").all_inner_texts() == ["embeddings", "4.32 ± 0.10"]
    assert f"Roads from roads.gpkg. Images from photos.csv. {HOSTILE}" in page.text_content("footer")
    assert page.locator("img").count() == 0
    assert page.problems == []
