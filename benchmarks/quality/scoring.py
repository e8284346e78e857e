"""Scores features on one task, on new districts and from 50 streets: by R², or by AUROC for classes."""

from collections.abc import Callable
from statistics import fmean

import geopandas as gpd
import lightgbm
import numpy as np
import pandas as pd
import shapely
from sklearn.ensemble import ExtraTreesRegressor
from sklearn.linear_model import RidgeCV
from sklearn.metrics import r2_score, roc_auc_score

from garner_ray import City
from garner_ray.arrays import Array
from garner_ray.geo.cells import cells_at

_FOLDS = 5
_INNER_FOLDS = 3
_REPEATS = 2
STREETS = 50
_DRAWS = 12
_PENALTIES = np.logspace(-3, 1.5, 10)
_FEW_PENALTIES = np.logspace(0, 4.5, 12)
_TREES = {"learning_rate": 0.06, "min_data_in_leaf": 30, "feature_fraction": 0.2, "max_bin": 63, "verbose": -1}


def junction_numbers(roads: gpd.GeoDataFrame) -> Array:
    """Return `[2, roads]`: a number for each road's start and for its end. `roads` is in a metric CRS."""
    ends = np.vstack([shapely.get_coordinates(shapely.get_point(roads.geometry.values, end)) for end in (0, -1)])
    return np.asarray(np.unique(ends.round(1), axis=0, return_inverse=True)[1].reshape(2, -1))


def _ridge_path(moments: Array, width: int) -> Array:
    """Return `[penalties, width + 1, outputs]` weights, from the sums of products of `[features, 1, targets]`."""
    means = moments[width] / moments[width, width]
    covariance = moments / moments[width, width] - np.outer(means, means)
    variances, axes = np.linalg.eigh(covariance[:width, :width])
    slopes = axes @ (axes.T @ covariance[:width, width + 1 :] / (variances + _PENALTIES[:, None])[..., None])
    return np.concatenate([slopes, (means[width + 1 :] - means[:width] @ slopes)[:, None]], axis=1)


class Task:
    """One set of labels, with the districts and streets that are held out to score features against it."""

    def __init__(self, roads: gpd.GeoDataFrame, labels: pd.Series, *, has_classes: bool) -> None:
        """Take roads in a metric CRS, and labels that are indexed by the roads' rows."""
        labels = labels.dropna().sort_index()
        self.rows = labels.index.to_numpy()
        self._metric = roc_auc_score if has_classes else r2_score
        self._targets = (pd.get_dummies(labels) if has_classes else labels.to_frame()).to_numpy(float)
        lon, lat = shapely.get_coordinates(shapely.centroid(roads.geometry.iloc[self.rows].to_crs(4326).values)).T
        self._districts = np.unique(cells_at(lon=lon, lat=lat, resolution=8), return_inverse=True)[1]
        ends = np.sort(junction_numbers(roads).T[self.rows])
        _, self._first_of_street, self._streets = np.unique(ends, axis=0, return_index=True, return_inverse=True)

    def _standardised(self, features: Array) -> Array:
        return np.asarray(((features[self.rows] - features.mean(axis=0)) / (features.std(axis=0) + 1e-6)).clip(-6, 6))

    def _on_new_districts(self, predict: Callable[[Array], Array]) -> float:
        """Cross-validate over districts. `predict` is given a mask of the rows to predict, and learns from the rest."""
        scores = []
        for repeat in range(_REPEATS):
            folds = (np.random.default_rng(repeat).permutation(self._districts.max() + 1) % _FOLDS)[self._districts]
            predicted = np.empty_like(self._targets)
            for is_test in folds == np.unique(folds)[:, None]:
                predicted[is_test] = predict(is_test)
            scores.append(self._metric(self._targets, predicted))
        return fmean(scores)

    def ridge(self, features: Array) -> float:
        """Score a ridge regression whose penalty is itself chosen on districts that are held out."""
        centred = self._targets - self._targets.mean(axis=0)
        table = np.column_stack([self._standardised(features), np.ones(len(centred)), centred]).astype(np.float32)
        width = features.shape[1]

        def predict(is_test: Array) -> Array:
            inner = np.unique(self._districts[~is_test], return_inverse=True)[1] % _INNER_FOLDS
            parts = [table[~is_test][inner == fold] for fold in np.unique(inner)]
            moments = np.array([part.T @ part for part in parts], np.float64)
            errors = sum(
                np.square(part[:, : width + 1] @ _ridge_path(moments.sum(axis=0) - own, width) - part[:, width + 1 :])
                .sum(axis=(1, 2))
                for part, own in zip(parts, moments, strict=True)
            )  # fmt: skip
            weights = _ridge_path(moments.sum(axis=0), width)[np.argmin(errors)]
            return np.asarray(table[is_test, : width + 1] @ weights + self._targets.mean(axis=0))

        return self._on_new_districts(predict)

    def boosted_trees(self, features: Array) -> float:
        """Score LightGBM's boosted trees on districts that are held out."""
        rows = features[self.rows]

        def predict(is_test: Array) -> Array:
            sets = (lightgbm.Dataset(rows[~is_test], target) for target in self._targets[~is_test].T)
            return np.column_stack([lightgbm.train(_TREES, one, 150).predict(rows[is_test]) for one in sets])

        return self._on_new_districts(predict)

    @property
    def street_rows(self) -> Array:
        """The row of one labelled road of each street."""
        return np.asarray(self.rows[self._first_of_street])

    def from_rows(self, features: Array, known_rows: Array, *, forest: bool = False) -> float:
        """Score a ridge regression, or a random forest, that learns from these roads, on all other streets."""
        rows = self._standardised(features)
        known = np.searchsorted(self.rows, known_rows)
        trees = ExtraTreesRegressor(60, min_samples_leaf=2, max_features=0.3, random_state=0)
        model = (trees if forest else RidgeCV(_FEW_PENALTIES)).fit(rows[known], self._targets[known].squeeze())
        return self._on_other_streets(model.predict(rows), known)

    def from_predict(self, city: City, known_rows: Array) -> float:
        """Score `predict`, given the numbers of these roads, on all other streets."""
        known = np.searchsorted(self.rows, known_rows)
        ids = city.embeddings()["road_id"]
        roads = city.predict(pd.Series(self._targets[known, 0], ids[known_rows]), kind="numbers").roads
        return self._on_other_streets(roads["prediction"].to_numpy()[self.rows], known)

    def _on_other_streets(self, predicted: Array, known: Array) -> float:
        is_test = ~np.isin(self._streets, self._streets[known])
        return float(self._metric(self._targets[is_test].squeeze(), predicted[is_test]))

    def from_few(self, features: Array, *, forest: bool = False) -> float:
        """Return the mean score from the labels of 50 random streets."""
        draws = (np.random.default_rng(draw).permutation(self.street_rows)[:STREETS] for draw in range(_DRAWS))
        return fmean(self.from_rows(features, rows, forest=forest) for rows in draws)
