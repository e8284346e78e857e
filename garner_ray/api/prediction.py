"""A prediction, which can be explained and mapped, and its fitted predictor, which can be saved."""

import os
from collections.abc import Collection, Sequence
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from garner_ray.analysis.export.protection import writable
from garner_ray.analysis.predict.explanation import Explanation, explain
from garner_ray.analysis.predict.prediction import Predicted
from garner_ray.analysis.predict.predictor import (
    PREDICTOR_ENDINGS,
    SavedPredictor,
    apply_predictor,
    predictor_of,
    read_predictor,
    write_predictor,
)
from garner_ray.analysis.search.queries import rows_of_roads
from garner_ray.api.arguments import File, checked, listed
from garner_ray.api.maps import Map
from garner_ray.errors import GarnerError
from garner_ray.report import views
from garner_ray.report.page import PageOptions
from garner_ray.store import files
from garner_ray.store.city import default_store

if TYPE_CHECKING:
    from garner_ray.api.city import City


class Prediction(Predicted):
    """Every road's prediction, with the scores to expect. Get one from `City.predict` or `Predictor.predict`."""

    def explain(self, road: str | Collection[str] | pd.DataFrame | None = None) -> Explanation:
        """Return the reasons for every road's prediction, or for those of a `road_id` or several."""
        rows = np.arange(len(self.roads)) if road is None else rows_of_roads(self.fit.of.city, road)
        return explain(self.fit, self.roads["prediction"], rows)

    def predictor(self) -> "Predictor":
        """Return the fitted models, for a later map or another city. This fits one more, and takes some seconds."""
        return Predictor(predictor_of(self), self.fit.of.city.store.store)

    @checked
    def map(
        self, *, credits: str | Sequence[str] = (), own_photos: bool = False, photos_mb: float = 5,
        base_map: str | None = None,
    ) -> Map:  # fmt: skip
        """Return the prediction's map, which a notebook shows and `save` writes as one HTML file."""
        options = PageOptions((), listed(credits), own_photos, photos_mb, base_map)
        return Map(self.fit.of.city, views.of_prediction(self, self.explain()), options)

    def _repr_html_(self) -> str:
        return self.map()._repr_html_()


class Predictor:
    """A fitted predictor. Get one from `Prediction.predictor` or `Predictor.load`."""

    def __init__(self, saved: SavedPredictor, store: str) -> None:
        self._saved = saved
        self._store = store

    def __repr__(self) -> str:
        return f"<Predictor of {self._saved.kind}, from {len(self._saved.labels):,} roads of {self._saved.city}>"

    @classmethod
    @checked
    def load(cls, path: File) -> "Predictor":
        return cls(read_predictor(files.absolute(os.fspath(path))), default_store())

    @checked
    def save(self, path: File) -> None:
        """Write the predictor as one `.json` file. It holds the labels and where they lie, and no code."""
        write_predictor(self._saved, writable(os.fspath(path), PREDICTOR_ENDINGS, self._store))

    def predict(self, city: "City") -> Prediction:
        """Predict a later map of the predictor's own city, with uncertainty, or another city, without."""
        features = getattr(city, "_features", None)
        if features is None:
            raise GarnerError(f"city is {city!r:.60}. It must be a City, from open_city.")
        return Prediction(**vars(apply_predictor(self._saved, features)))
