"""Decides whether `predict`'s labels are classes or numbers, and refuses those that nothing can be learnt from."""

from typing import Literal

import numpy as np
import pandas as pd

from garner_ray.arrays import Array
from garner_ray.errors import GarnerError
from garner_ray.probes import label_values
from garner_ray.probes import labels as reading
from garner_ray.probes.features import RoadFeatures
from garner_ray.probes.scoring import LabelTask
from garner_ray.tables import columns

Kind = Literal["classes", "numbers"]
MIN_LABELLED_STREETS = 10
MAX_CLASSES = 200


def kind_of(labels: reading.Labels) -> Kind:
    """Infer the kind: numbers if most values are numeric, except for integer codes in a column such as `class`."""
    is_code = labels.column in set(reading.FUNCTION_COLUMNS) - {"label"}
    if is_code and labels.values.str.fullmatch(r"[0-9]+").all():
        return "classes"
    is_empty = labels.values.str.fullmatch(columns.NO_VALUE, case=False)
    return "numbers" if (labels.values.str.match(r"[-+(\u2212]?[.,]?\d") | is_empty).mean() > 0.5 else "classes"


def _values(labels: reading.Labels, source: str, kind: Kind) -> pd.Series:
    if kind == "classes":
        return label_values.as_classes(labels, source)
    try:
        return label_values.as_numbers(labels, source, above=0 if labels.column in reading.SPEED_COLUMNS else -np.inf)
    except label_values.NotANumberError as error:
        raise GarnerError(f"{error} If the values are names, or bands such as 0-10, add --kind classes.") from None


def count_streets(features: RoadFeatures, rows: Array) -> int:
    return len(np.unique(features.segments[rows]))


def checked_values(features: RoadFeatures, labels: reading.Labels, source: str, kind: Kind) -> pd.Series:
    """Return one label for each labelled road, indexed by its row. Raise an error if they are too few or uniform."""
    given = _values(labels, source, kind)
    if kind == "classes" and not 2 <= given.nunique() <= MAX_CLASSES:
        raise GarnerError(
            f"{source}, column {labels.column}, has {given.nunique():,} classes, and it takes 2 to {MAX_CLASSES}. "
            "Choose another --column, or --kind numbers."
        )
    if (count := count_streets(features, given.index.to_numpy(np.int64))) < MIN_LABELLED_STREETS:
        raise GarnerError(f"{source} labels {count} streets, and it takes {MIN_LABELLED_STREETS}. Label more.")
    if kind == "numbers" and np.allclose(given, given.iloc[0], rtol=1e-12, atol=0):
        raise GarnerError(
            f"{source}, column {labels.column}, is {given.iloc[0]:g} on every road, so there is nothing to learn. "
            "Add roads with other values, or choose another --column."
        )
    return given


def task_of(features: RoadFeatures, given: pd.Series, kind: Kind) -> LabelTask:
    rows = given.index.to_numpy(np.int64)
    if kind == "numbers":
        return LabelTask(rows, given.to_numpy(), features.districts[rows])
    numbers, names = pd.factorize(given, sort=True)
    return LabelTask(rows, numbers, features.districts[rows], tuple(names))
