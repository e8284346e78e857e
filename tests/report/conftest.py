import geopandas as gpd
import numpy as np
import pytest

from garner_ray import build_city
from tests.browser import SCREENS, chromium, open_page

MARKUP = "</script><img src=x onerror=alert(1)><!-- & {{ 1 + 1 }}"


@pytest.fixture(scope="session")
def markup():
    return MARKUP


@pytest.fixture(scope="session")
def city(town, tiny_clip, tmp_path_factory):
    """The made-up town with its photos. Each street has about four segments, and markup in its name."""
    streets = gpd.read_file(town / "roads.gpkg")
    streets["name"] = [f"Street {number // 4} {MARKUP}" for number in streets.index]
    streets.loc[200:203, "name"] = "Töölön Straße"
    streets["ward"] = np.where(streets["u"] < 100, "<b>West</b>", "East")
    streets["owner"] = [f"Resident {number}" for number in streets.index]
    store, settings = tmp_path_factory.mktemp("report"), {"images.encoder": str(tiny_clip)}
    build_city("town", streets.drop(7), images=town / "photos.csv", store=store, settings=settings, run="before")
    built = build_city("town", streets.drop(90), store=store)
    built.store = store
    return built


@pytest.fixture(scope="module")
def browser():
    with chromium() as started:
        yield started


@pytest.fixture(params=SCREENS)
def screen(request):
    return request.param


@pytest.fixture
def visit(browser):
    """Opens a file, and fails the test if the page had any problem."""
    pages = []

    def opened(path, screen="laptop", place=""):
        pages.append(open_page(browser, path.as_uri() + place, screen))
        return pages[-1]

    yield opened
    problems = [problem for page in pages for problem in page.problems]
    for page in pages:
        page.context.close()
    assert problems == []
