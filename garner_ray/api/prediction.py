"""A prediction, which can be explained and mapped, and its fitted predictor, which can be saved."""

import os
from collections.abc import Collection

import numpy as np
import pandas as pd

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
from garner_ray.api.arguments import File, Flag, Names, Number, Text, checked, listed
from garner_ray.api.destinations import Destination
from garner_ray.api.maps import Map
from garner_ray.api.opened import AnyCity
from garner_ray.report import views
from garner_ray.report.page import PageOptions
from garner_ray.store import files
from garner_ray.store.city import default_store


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
        self, *, credits: Names = (), own_photos: Flag = False, photos_mb: Number = 5, base_map: Text | None = None
    ) -> Map:
        """Return the prediction's map, which a notebook shows and `save` writes as one HTML file."""
        options = PageOptions(credits=listed(credits), own_photos=own_photos, photos_mb=photos_mb, base_map=base_map)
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
        """Read a predictor from a file that `save`, or `garner predict --save`, wrote."""
        return cls(read_predictor(files.absolute(os.fspath(path))), default_store())

    @checked
    def save(self, path: File) -> None:
        """Write the predictor as one `.json` file. It holds the labels and where they lie, and no code."""
        write_predictor(self._saved, Destination(os.fspath(path), self._store).checked(PREDICTOR_ENDINGS))

    @checked
    def predict(self, city: AnyCity) -> Prediction:
        """Predict a later map of the predictor's own city, with uncertainty, or another city, without."""
        return Prediction(**vars(apply_predictor(self._saved, city._features)))
