"""Writes the result of one of `City`'s methods to a file, as a table, a map or a predictor."""

from collections.abc import Callable, Mapping
from typing import Any

import geopandas as gpd

from garner_ray.analysis.embedded import before_own_columns
from garner_ray.analysis.export.writing import PAGE_ENDINGS, TABLE_ENDINGS, write_frame
from garner_ray.analysis.predict.explanation import Explanation
from garner_ray.analysis.predict.predictor import PREDICTOR_ENDINGS
from garner_ray.analysis.provenance import about_run
from garner_ray.analysis.street_types import StreetTypes
from garner_ray.api.destinations import Destination
from garner_ray.api.maps import Map, city_map
from garner_ray.api.opened import OpenedCity
from garner_ray.api.prediction import Prediction
from garner_ray.report import views
from garner_ray.report.page import PageOptions, check_options
from garner_ray.report.views import View


def is_map(path: str) -> bool:
    """Whether a file's ending asks for a map, and not a table."""
    return path.lower().endswith(PAGE_ENDINGS)


class TableFile:
    """A file for a table, which is checked at once. It may be a NumPy file if the table `has_vectors`."""

    def __init__(self, to: Destination, *, has_vectors: bool = False) -> None:
        self.uri = to.checked((*TABLE_ENDINGS, ".npy") if has_vectors else TABLE_ENDINGS)

    def write(self, table: gpd.GeoDataFrame, name: str, city: OpenedCity) -> int:
        """Write a table about the city, and return its number of rows. `name` names its layer in a GeoPackage."""
        return write_frame(table, self.uri, name, about_run(city._city.store, city._city.trained))


class TableOrMapFile:
    """A file for a result on a city's roads. It is checked at once, with the `PageOptions` fields in `map_options`."""

    def __init__(self, city: OpenedCity, to: Destination, map_options: Mapping[str, Any]) -> None:
        self.uri = to.checked((*TABLE_ENDINGS, *PAGE_ENDINGS))
        self._city = city._city
        self._page = PageOptions(**map_options) if is_map(to.path) else None
        if self._page:
            check_options(self._city, self._page)

    def write_changes(self, changes: gpd.GeoDataFrame, since: str) -> None:
        """Write the result of `City.diff` with the run `since`."""
        self._write(changes, "changes", lambda: views.of_changes(changes, self._city, since))

    def write_street_types(self, types: StreetTypes) -> None:
        """Write the roads of `City.street_types`, each with its type."""
        self._write(types.roads, "types", lambda: views.of_types(types, self._city))

    def write_survey(self, streets: gpd.GeoDataFrame) -> None:
        """Write the streets that `City.survey` chose."""
        self._write(streets, "survey", lambda: views.of_survey(streets, self._city))

    def write_prediction(self, prediction: Prediction, why: Explanation | None) -> None:
        """Write every road's prediction. A table has the reasons if they are given, and a map always has them."""
        roads = prediction.roads
        if why:
            roads = before_own_columns(roads, why.roads.drop(columns="road_id"))
        self._write(roads, "predictions", lambda: views.of_prediction(prediction, why or prediction.explain()))

    def _write(self, table: gpd.GeoDataFrame, name: str, view: Callable[[], View]) -> None:
        if self._page:
            Map(self._city, view(), self._page)._write(self.uri)
        else:
            write_frame(table, self.uri, name, about_run(self._city.store, self._city.trained))


class PredictorFile:
    """A file for a prediction's predictor, which is checked at once."""

    def __init__(self, to: Destination) -> None:
        self.uri = to.checked(PREDICTOR_ENDINGS)

    def write(self, prediction: Prediction) -> None:
        """Fit the prediction's predictor, and save it."""
        prediction.predictor().save(self.uri)


def write_report(city: OpenedCity, to: Destination, map_options: Mapping[str, Any], *, since: str | None) -> str:
    """Write the map that `City.map` gives, with the `PageOptions` fields in `map_options`, and return its path."""
    uri = to.checked(PAGE_ENDINGS)
    options = PageOptions(**map_options)
    check_options(city._city, options)
    city_map(city._city, options, since=since)._write(uri)
    return uri
