"""Turns `predict`'s labels into a task to learn, and refuses too few or constant ones."""

from collections.abc import Collection

import numpy as np
import pandas as pd

from garner_ray.analysis.predict.features import RoadFeatures
from garner_ray.analysis.predict.poisson import CountTask, exposure
from garner_ray.arrays import Array
from garner_ray.errors import GarnerError
from garner_ray.labels import assignment
from garner_ray.labels.kinds import Kind, known_values
from garner_ray.probes.scoring import LabelTask

MIN_LABELLED_STREETS = 10
MAX_CLASSES = 200


def count_streets(features: RoadFeatures, rows: Array) -> int:
    """Return how many street segments these roads lie on. The two directions of one count once."""
    return len(np.unique(features.segments[rows]))


def checked_values(
    features: RoadFeatures, lines: Array, labels: assignment.Labels, source: str, kind: Kind, unknown: Collection[str]
) -> pd.Series:
    """Return one label for each labelled road, indexed by its row. Raise an error if they are too few or uniform."""
    given = known_values(lines, labels, source, kind, unknown)
    if kind == "counts":
        count = count_streets(features, given.index[given > 0].to_numpy())
        if count < MIN_LABELLED_STREETS:
            raise GarnerError(
                f"{source} has events on {count} streets, and it takes {MIN_LABELLED_STREETS}. Give more."
            )
    if kind == "classes" and not 2 <= given.nunique() <= MAX_CLASSES:
        raise GarnerError(
            f"{source}, column {labels.column}, has {given.nunique():,} classes, and it takes 2 to {MAX_CLASSES}. "
            "Choose another --column, or --kind numbers."
        )
    count = count_streets(features, given.index.to_numpy(np.int64))
    if count < MIN_LABELLED_STREETS:
        raise GarnerError(f"{source} labels {count} streets, and it takes {MIN_LABELLED_STREETS}. Label more.")
    if kind != "classes" and np.allclose(given, given.iloc[0], rtol=1e-12, atol=0):
        raise GarnerError(
            f"{source}, column {labels.column}, is {given.iloc[0]:g} on every road, so there is nothing to learn. "
            "Add roads with other values, or choose another --column."
        )
    return given


def task_of(features: RoadFeatures, given: pd.Series, kind: Kind, units: Array | None = None) -> LabelTask:
    """Return the task of learning the `given` labels. Roads that share one of the `units` are held out together."""
    rows = given.index.to_numpy(np.int64)
    if kind == "counts":
        return CountTask(rows, given.to_numpy(), features.districts[rows], km=exposure(features)[rows])
    if kind == "numbers":
        return LabelTask(rows, given.to_numpy(), features.districts[rows], units=units)
    numbers, names = pd.factorize(given, sort=True)
    return LabelTask(rows, numbers, features.districts[rows], tuple(names), units=units)
