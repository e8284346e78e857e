"""Porto's map in Chromium: its size, the time to open it and to choose a street, and its frames while it pans."""

import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.timing import Result, seconds
from garner_ray import build_city
from tests.browser import chromium, open_page

_PAN = """async (zoom) => {
  map.jumpTo({ zoom: zoom ?? map.getZoom() });
  await map.once("idle");
  const times = [], count = () => times.push(performance.now());
  map.on("render", count);
  await map.panBy([400, 200], { duration: 3000 }).once("moveend");
  map.off("render", count);
  return times;
}"""


def _frames_per_second(page: Any, zoom: float | None) -> float:
    return float(1000 / np.diff(page.evaluate(_PAN, zoom)).mean())


def measure_page(path: Path) -> Iterator[Result]:
    """Time opening a map, panning it and choosing a street, on a laptop's screen and on a phone's."""
    size_mb = path.stat().st_size / 1e6
    yield Result("The page's size", f"{size_mb:.1f} MB", "", "", "under 25 MB", size_mb < 25)
    with chromium() as browser:
        for screen in ("laptop", "phone"):
            started = time.perf_counter()
            page = open_page(browser, path.as_uri(), screen)
            opened_s = time.perf_counter() - started
            yield Result(f"Opening it on a {screen}'s screen", f"{opened_s:.1f} s", "", "", "5 s", opened_s <= 5)
            rates = [_frames_per_second(page, zoom) for zoom in (None, 13, 15)]
            page.evaluate("void map.getSource('streets').setData(NOTHING)")
            empty = _frames_per_second(page, 13)
            for view, rate in zip(("the whole city", "a district", "a few streets"), rates, strict=True):
                ours = f"{rate:.0f} frames a second"
                peer = f"{empty:.0f} with no streets"
                yield Result(f"Panning over {view}", ours, peer, f"{rate / empty:.2f} ×", "24 frames", rate >= 24)
            chosen_s = seconds(lambda page=page: page.evaluate("choose(1000)"))  # type: ignore[misc]
            yield Result("The first street's card and look-alikes", f"{chosen_s:.1f} s", "", "", "2 s", chosen_s <= 2)
            page.context.close()


def measure(data: Path) -> Iterator[Result]:
    """Build Porto, write its map, and time that page in Chromium."""
    with tempfile.TemporaryDirectory() as folder:
        city = build_city("porto", data / "osm/porto.osm.pbf", store=folder)
        path = Path(folder, "porto.html")
        city.map().save(path)
        yield from measure_page(path)
