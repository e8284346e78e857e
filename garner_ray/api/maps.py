"""A map that a notebook shows, and that can be saved."""

import html
import os

from garner_ray.analysis.changes import changes
from garner_ray.analysis.embedded import EmbeddedCity
from garner_ray.analysis.export.writing import PAGE_ENDINGS
from garner_ray.api.arguments import File, checked
from garner_ray.api.destinations import Destination
from garner_ray.report.page import PageOptions, render_page
from garner_ray.report.views import View, of_changes
from garner_ray.store import files


class Map:
    """A page that needs no network. Get one from `City.map` or `Prediction.map`."""

    def __init__(self, city: EmbeddedCity, view: View, options: PageOptions) -> None:
        self._store = city.store
        self._page = render_page(city, view, options)

    def __repr__(self) -> str:
        return f"<Map of {self._store.name}: {len(self._page) / 1e6:.1f} MB>"

    def _repr_html_(self) -> str:
        size = "width: 100%; height: 620px; border: 1px solid #ccc"
        return f'<iframe title="Map of the roads" style="{size}" srcdoc="{html.escape(self._page)}"></iframe>'

    @checked
    def save(self, path: File) -> None:
        """Write the page as one `.html` file."""
        self._write(Destination(os.fspath(path), self._store.store).checked(PAGE_ENDINGS))

    def _write(self, uri: str) -> None:
        files.write(uri, self._page.encode())


def city_map(city: EmbeddedCity, options: PageOptions, *, since: str | None = None, lead: View | None = None) -> Map:
    """Return the map of a city's embeddings, with the change `since` a run. The map opens with any `lead` view."""
    view = View()
    if since is not None:
        view = of_changes(changes(city, EmbeddedCity(city.store, run=since)), city, since)
    return Map(city, view if lead is None else view.led_by(lead), options)
