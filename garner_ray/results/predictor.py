"""A fitted predictor as one JSON file, and its use on a later map of its city or on another city."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
import pandas as pd
from pydantic import TypeAdapter, ValidationError
from scipy.spatial import KDTree
from threadpoolctl import threadpool_limits

from garner_ray.arrays import Array
from garner_ray.errors import GarnerError
from garner_ray.probes.features import RoadFeatures
from garner_ray.probes.gaps import find_gaps, labelled_districts
from garner_ray.probes.stored import StoredArray, StoredFloat
from garner_ray.results.estimate import Model, as_labels, covariate_shift, estimate
from garner_ray.results.predict import DEFAULT_COVERAGE, CityFeatures, Fit, Predicted, prediction_table
from garner_ray.results.road_features import LOCAL_COLUMNS, Axes, gather_features
from garner_ray.results.targets import Kind
from garner_ray.store import files

log = logging.getLogger(__name__)

PREDICTOR_ENDINGS = (".json",)
_WIDEST_FIRST = ("districts", "streets", "ways", "segments")
# A labelled road is found again if a road that runs the same way has its midpoint this near.
_SAME_ROAD_M = 15
# A map is a later version of the predictor's own if it has at least this share of the labelled roads.
_MIN_FOUND_SHARE = 0.5


@dataclass(frozen=True)
class SavedPredictor:
    format_version: Literal[1]
    city: str
    model: str
    """The file of the model that made the city's vectors."""
    vector_space: str
    axes: Axes
    name: str
    kind: Kind
    classes: tuple[str, ...]
    per_km: bool
    labelled: RoadFeatures
    labels: StoredArray
    """Numbers, or indices of `classes`."""
    models: list[Model]
    for_other_cities: Model
    """A model that reads neither position nor nearby labels."""
    scores: dict[str, StoredFloat]
    no_score_because: str | None
    importance: dict[str, float]


def predictor_of(predicted: Predicted) -> SavedPredictor:
    """Gather a prediction's models, and fit one more for other cities."""
    fit = predicted.fit
    if (task := fit.task) is None:
        raise GarnerError(
            "Only a prediction from one city's own labels can be saved. Leave out --for-city and --predictor."
        )
    inputs, city = fit.models[-1].inputs(fit.features), fit.of.city
    inputs = inputs.keeping([name for name in inputs.names if not name.startswith(LOCAL_COLUMNS)])
    with threadpool_limits(1):
        portable = estimate(inputs, task, DEFAULT_COVERAGE, use_nearby=False).models
    return SavedPredictor(
        1, city.store.name, city.trained.model[0].path, city.vector_space, fit.of.axes, fit.name, predicted.kind,
        fit.classes, fit.per_km, fit.features.take(task.rows).places_alone(), task.labels, fit.models,
        _nearest_model(portable, portable[-1].names, "districts"),
        predicted.scores, predicted.no_score_because, predicted.importance,
    )  # fmt: skip


def write_predictor(predictor: SavedPredictor, uri: str) -> None:
    files.write(uri, TypeAdapter(SavedPredictor).dump_json(predictor))


def read_predictor(uri: str) -> SavedPredictor:
    if not files.info(uri):
        raise GarnerError(f"{uri} does not exist. Check the path.")
    try:
        return TypeAdapter(SavedPredictor).validate_json(files.read(uri))
    except (ValidationError, TypeError, EOFError):
        raise GarnerError(
            f"{uri} is no predictor of this version of garner-ray, or is cut short. `garner predict --save` writes one."
        ) from None


def _nearest_model(models: list[Model], names: list[str], gap: str) -> Model:
    """Return the model on these inputs for a gap, or else for the next wider one, or else for the next narrower."""
    place = _WIDEST_FIRST.index(gap)
    order = [*_WIDEST_FIRST[place::-1], *_WIDEST_FIRST[place + 1 :]]
    return min((model for model in models if model.names == names), key=lambda model: order.index(model.gap))


def _with_columns(features: RoadFeatures, names: Sequence[str], city: str) -> RoadFeatures:
    """Return the features with all these columns. A class that no road of the city has is 0, and no other may lack."""
    absent = [name for name in names if name not in features.names]
    known = {name.partition("=")[0] for name in features.names}
    if lacking := [name for name in absent if name.partition("=")[0] not in known]:
        kind = lacking[0].partition(".")[0]
        raise GarnerError(
            f"The predictor reads {lacking[0]}, which {city} lacks. Give the city that input, or fit the predictor "
            f"on a city that was built with --without {kind}."
        )
    zeros = np.zeros((len(features), len(absent)), np.float32)
    return replace(features, columns=np.hstack([features.columns, zeros]), names=[*features.names, *absent])


def _find_labelled(labelled: RoadFeatures, features: RoadFeatures) -> Array:
    """Return each labelled road's row in a later map, or -1 if it has gone, or was split or joined."""
    points = [np.column_stack([one.places, _SAME_ROAD_M * one.headings]) for one in (features, labelled)]
    distance_m, rows = KDTree(points[0]).query(points[1])
    return np.where(distance_m < _SAME_ROAD_M, rows, -1)


def _relocated(model: Model, features: RoadFeatures, rows: Array) -> Model:
    """Give the model's labelled roads the later map's ids of ways, streets and classes, which define neighbours."""
    if (labelled := model.blend.ensemble.labelled) is None:
        return model
    arrays = model.inputs(features).arrays
    ids = {
        name: np.where(rows < 0, arrays[name].max() + 1, arrays[name][rows])
        for name in ("ways", "streets", "road_classes")
    }
    ensemble = replace(model.blend.ensemble, labelled=replace(labelled, **ids))
    return replace(model, blend=replace(model.blend, ensemble=ensemble))


def _on_later_map(models: list[Model], features: RoadFeatures, rows: Array) -> pd.DataFrame:
    """Return each road's `model`, `gap` and `outside`, given the rows of the labelled roads."""
    is_labelled, most, fewest = np.isin(np.arange(len(features)), rows), models[0], models[-1]
    gaps = find_gaps(features, rows, use_nearby=most.blend.ensemble.labelled is not None)
    districts = features.districts.copy()
    districts[rows] = labelled_districts(features, rows)
    further = features.keeping([name for name in most.names if name not in fewest.names])
    lacks = np.asarray(np.isnan(further.columns).any(axis=1))
    found = pd.DataFrame({"model": 0, "gap": "", "outside": False}, range(len(features)))
    for reader, is_served in ((most, ~lacks), (fewest, lacks)):
        if not is_served.any():
            continue
        _, is_unlike = covariate_shift(replace(reader.inputs(features), districts=districts), is_labelled, is_served)
        for name, gap in gaps.items():
            model, served = _nearest_model(models, reader.names, name), gap.is_query & is_served
            # A model for a narrower gap would understate the error.
            is_too_near = _WIDEST_FIRST.index(model.gap) > _WIDEST_FIRST.index(name)
            found.loc[served, "model"] = next(number for number, one in enumerate(models) if one is model)
            found.loc[served, "gap"] = name
            found.loc[served, "outside"] = (is_unlike | gap.is_remote | is_too_near)[served]
    return found


def apply_predictor(predictor: SavedPredictor, of: CityFeatures) -> Predicted:
    city, name = of.city, of.city.store.name
    has_same_model = city.trained.model[0].path == predictor.model
    if not has_same_model and city.vector_space != predictor.vector_space and predictor.for_other_cities.reads_vectors:
        raise GarnerError(
            f"{name} has another model than {predictor.city} had when the predictor was fitted, so it cannot read "
            f"these vectors. Fit it again, or embed with that model: garner train {city.store.options()} --model FILE"
        )
    features = gather_features(city, predictor.axes if has_same_model else of.axes)
    rows = _find_labelled(predictor.labelled, features)
    labels = np.array(predictor.classes, dtype=object)[predictor.labels] if predictor.classes else predictor.labels
    given = pd.Series(labels, rows)[rows >= 0]
    given, warnings = given[~given.index.duplicated()], []
    if is_own := has_same_model and len(given) >= _MIN_FOUND_SHARE * len(rows):
        features = _with_columns(features, predictor.models[0].names, name)
        models = [_relocated(model, features, rows) for model in predictor.models]
        with threadpool_limits(1):
            plan = _on_later_map(models, features, given.index.to_numpy(np.int64))
        scores, why = predictor.scores, predictor.no_score_because
    else:
        models, given = [predictor.for_other_cities], given[:0]
        features = _with_columns(features, models[0].names, name)
        plan = pd.DataFrame({"model": 0, "gap": "cities", "outside": True}, range(len(features)))
        scores, why = {}, f"the predictor was calibrated on {predictor.city}, with other roads or another model"
        warnings.append(f"There is no score and no uncertainty: {why}.")
        log.warning(warnings[0])
    parts = [
        models[number].blend.predict(models[number].inputs(features.take(some.index.to_numpy())))
        .set_axis(some.index).join(some[["gap", "outside"]])
        for number, some in plan.groupby("model")
    ]  # fmt: skip
    fit = Fit(
        of, features, models, plan["model"].to_numpy(), predictor.classes, predictor.per_km, given, predictor.name
    )
    roads = prediction_table(as_labels(parts, models[0].unit, predictor.classes), fit)
    importance = predictor.importance if is_own else {}
    return Predicted(roads, scores, predictor.kind, pd.DataFrame(), importance, warnings, why, fit=fit)
