"""A fitted predictor as one JSON file, and its use on a later map of its city or on another city."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

import geopandas as gpd
import numpy as np
import pandas as pd
from pydantic import TypeAdapter, ValidationError
from threadpoolctl import threadpool_limits

from garner_ray.analysis.comparability import Comparison, VectorSpace, compare
from garner_ray.analysis.embedded import EmbeddedCity
from garner_ray.analysis.predict.drift import ReferenceSample, match_roads, positions, shifted_input
from garner_ray.analysis.predict.estimate import INTERVAL_COLUMNS, Model, as_labels, covariate_shift, estimate
from garner_ray.analysis.predict.features import RoadFeatures
from garner_ray.analysis.predict.gaps import find_gaps, labelled_districts
from garner_ray.analysis.predict.members import EMBEDDING, MEAN
from garner_ray.analysis.predict.poisson import PoissonLoss
from garner_ray.analysis.predict.prediction import (
    DEFAULT_COVERAGE,
    CityFeatures,
    Fit,
    Predicted,
    lengths_km,
    prediction_table,
)
from garner_ray.analysis.predict.road_features import LOCAL_COLUMNS, Axes, gather_features
from garner_ray.arrays import Array
from garner_ray.columns.named import matches_name
from garner_ray.columns.profile import InputProfile
from garner_ray.errors import GarnerError, first_line
from garner_ray.labels.kinds import Kind
from garner_ray.probes.metrics import HEADLINE_METRICS
from garner_ray.probes.stored import StoredArray, StoredFloat
from garner_ray.store import files
from garner_ray.store.city import CityStore

log = logging.getLogger(__name__)

PREDICTOR_ENDINGS = (".json",)
_WIDEST_FIRST = ("districts", "streets", "ways", "segments")
# A map is a later version of the predictor's own if it has at least this share of the labelled roads.
_MIN_FOUND_SHARE = 0.5


@dataclass(frozen=True)
class SavedPredictor:
    """The contents of a predictor's file: its models, its labels, and what it was fitted to."""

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
    """The label of each road in `labelled`: a number, or an index of `classes`."""
    models: list[Model]
    for_other_cities: Model
    """A model that reads neither position nor nearby labels."""
    scores: dict[str, StoredFloat]
    no_score_because: str | None
    importance: dict[str, float]
    # Files of release 0.3.0 lack the fields below.
    inputs: InputProfile | None = None
    witnesses: ReferenceSample | None = None
    units: StoredArray | None = None
    """For each labelled road, an id that is shared by the roads which carry one label."""


def _as_numbers(roads: pd.DataFrame, fit: Fit) -> pd.DataFrame:
    """Return a table's `prediction` and `uncertainty` as the models give them: counts, and indices of classes."""
    found = pd.DataFrame(roads[["prediction", "uncertainty"]])
    if fit.classes:
        return found.assign(prediction=pd.Index(fit.classes).get_indexer(found["prediction"]))
    return found.mul(lengths_km(fit.features), axis=0) if fit.per_km else found


def predictor_of(predicted: Predicted) -> SavedPredictor:
    """Gather a prediction's models, and fit one more for other cities."""
    fit = predicted.fit
    task = fit.task
    if task is None:
        raise GarnerError(
            "Only a prediction from one city's own labels can be saved. Leave out --for-city and --predictor."
        )
    inputs = fit.models[-1].inputs(fit.features)
    space = fit.of.city.vector_space
    inputs = inputs.keeping([name for name in inputs.names if not name.startswith(LOCAL_COLUMNS)])
    with threadpool_limits(1):
        models = estimate(inputs, task, DEFAULT_COVERAGE, use_nearby=False).models
    portable = _nearest_model(models, models[-1].names, "districts")
    return SavedPredictor(
        format_version=1,
        city=space.owner,
        model=space.model,
        vector_space=space.shared_id,
        axes=fit.of.axes,
        name=fit.name,
        kind=predicted.kind,
        classes=fit.classes,
        per_km=fit.per_km,
        labelled=fit.features.take(task.rows).without_inputs(),
        labels=task.labels,
        models=fit.models,
        for_other_cities=portable,
        scores=predicted.scores,
        no_score_because=predicted.no_score_because,
        importance=predicted.importance,
        inputs=space.inputs,
        witnesses=ReferenceSample.of(_as_numbers(predicted.roads, fit), fit.features, portable),
        units=task.units,
    )


def write_predictor(predictor: SavedPredictor, uri: str) -> None:
    """Write a predictor as one JSON file."""
    files.write(uri, TypeAdapter(SavedPredictor).dump_json(predictor))


def _check_model(model: Model, predictor: SavedPredictor) -> None:
    """Predict one blank road, and raise an error unless the model gives the predictor's kind of label."""
    ensemble = model.blend.ensemble
    road = predictor.labelled.take(np.arange(1))
    width = len(ensemble.ridges[EMBEDDING].weights) if model.reads_vectors else 0
    vectors = np.zeros((1, width), np.float32)
    columns = np.zeros((1, len(model.names)), np.float32)
    road = replace(road, vectors=vectors, columns=columns, names=model.names)
    if "lower" not in model.blend.predict(road):
        kind = "classes"
    elif isinstance(ensemble.loss, PoissonLoss):
        kind = "counts"
    else:
        kind = "numbers"
    outputs = len(predictor.classes) if kind == "classes" else 1
    if kind != predictor.kind or model.gap not in _WIDEST_FIRST or ensemble(road).members[MEAN].shape[1] != outputs:
        raise ValueError(f"its kind is {predictor.kind}, and it holds a model of other {kind}")


def _check_parts(predictor: SavedPredictor) -> None:
    """Raise an error unless the parts of a predictor fit each other."""
    if not predictor.models:
        raise ValueError("it has no models")
    for model in (*predictor.models, predictor.for_other_cities):
        _check_model(model, predictor)
    by_road = [*predictor.labelled.arrays.values(), predictor.labels]
    if len({len(values) for values in (*by_road, predictor.units) if values is not None}) > 1:
        raise ValueError("it has more or fewer labels than labelled roads")
    has_classes = predictor.kind == "classes"
    if bool(predictor.classes) != has_classes or (predictor.per_km and predictor.kind != "counts"):
        raise ValueError(f"its options are not those of {predictor.kind}")
    metric = HEADLINE_METRICS[predictor.kind]
    if predictor.scores and not {metric, f"baseline_{metric}"} <= predictor.scores.keys():
        raise ValueError(f"its scores are not those of {predictor.kind}")


def read_predictor(uri: str) -> SavedPredictor:
    """Read a predictor's file. Raise an error if it is missing or damaged, or its parts do not fit each other."""
    if not files.info(uri):
        raise GarnerError(f"{uri} does not exist. Check the path.")
    advice = "`garner predict --save` writes one."
    try:
        predictor = TypeAdapter(SavedPredictor).validate_json(files.read(uri))
    except (ValidationError, TypeError, EOFError):
        raise GarnerError(f"{uri} is no predictor of this version of garner-ray, or is cut short. {advice}") from None
    try:
        _check_parts(predictor)
    except Exception as error:  # NumPy and LightGBM each have their own for parts that do not fit.
        raise GarnerError(f"{uri} is no predictor that can be used: {first_line(error)}. {advice}") from None
    return predictor


def _nearest_model(models: list[Model], names: list[str], gap: str) -> Model:
    """Return the model on these inputs for a gap, or else for the next wider one, or else for the next narrower."""
    place = _WIDEST_FIRST.index(gap)
    order = [*_WIDEST_FIRST[place::-1], *_WIDEST_FIRST[place + 1 :]]
    return min((model for model in models if model.names == names), key=lambda model: order.index(model.gap))


def _with_columns(features: RoadFeatures, names: Sequence[str], city: str) -> RoadFeatures:
    """Add zeros for the one-hot columns of classes that the city lacks. Raise an error if it lacks an input."""
    absent = [name for name in names if name not in features.names]
    known = {name.partition("=")[0] for name in features.names}
    lacking = [name for name in absent if name.partition("=")[0] not in known]
    if lacking:
        kind = lacking[0].partition(".")[0]
        raise GarnerError(
            f"The predictor reads {lacking[0]}, which {city} lacks. Give the city that input, or fit the predictor "
            f"on a city that was built with --without {kind}."
        )
    zeros = np.zeros((len(features), len(absent)), np.float32)
    return replace(features, columns=np.hstack([features.columns, zeros]), names=[*features.names, *absent])


def _with_later_ids(model: Model, features: RoadFeatures, rows: Array) -> Model:
    """Give the model's labelled roads the later map's ids of ways, streets and classes, which define neighbours."""
    known = model.blend.ensemble.known
    if known is None:
        return model
    arrays = model.inputs(features).arrays
    ids = {
        name: np.where(rows < 0, arrays[name].max() + 1, arrays[name][rows])
        for name in ("ways", "streets", "road_classes")
    }
    ensemble = replace(model.blend.ensemble, known=replace(known, roads=replace(known.roads, **ids)))
    return replace(model, blend=replace(model.blend, ensemble=ensemble))


def _assign_models(models: list[Model], features: RoadFeatures, rows: Array, units: Array | None) -> pd.DataFrame:
    """Return each road's `model`, `gap` and `outside`, given the rows of the labelled roads."""
    is_labelled = np.isin(np.arange(len(features)), rows)
    full = models[0]
    reduced = models[-1]
    gaps = find_gaps(features, rows, units, use_nearby=full.blend.ensemble.known is not None)
    districts = features.districts.copy()
    districts[rows] = labelled_districts(features, rows)
    optional = features.keeping([name for name in full.names if name not in reduced.names])
    lacks = np.asarray(np.isnan(optional.columns).any(axis=1))
    found = pd.DataFrame({"model": 0, "gap": "", "outside": False}, range(len(features)))
    for reader, is_served in ((full, ~lacks), (reduced, lacks)):
        if not is_served.any():
            continue
        _, is_unlike = covariate_shift(replace(reader.inputs(features), districts=districts), is_labelled, is_served)
        for name, gap in gaps.items():
            model = _nearest_model(models, reader.names, name)
            served = gap.is_query & is_served
            # A model for a narrower gap would understate the error.
            is_too_near = _WIDEST_FIRST.index(model.gap) > _WIDEST_FIRST.index(name)
            found.loc[served, "model"] = next(number for number, one in enumerate(models) if one is model)
            found.loc[served, "gap"] = name
            found.loc[served, "outside"] = (is_unlike | gap.is_remote | is_too_near)[served]
    return found


def _require_readable(predictor: SavedPredictor, city: EmbeddedCity, comparison: Comparison) -> None:
    """Raise an error unless the city has the vectors and the inputs that the predictor reads."""
    name = city.store.name
    portable = predictor.for_other_cities
    if portable.reads_vectors and not comparison.shares_space:
        own_store = CityStore(city.store.store, predictor.city)
        model = own_store.uri(predictor.model)
        if files.info(model) is None:
            model = f"FILE, where FILE is {predictor.model} in the folder of {predictor.city}"
        raise GarnerError(
            f"{name} has another model than {predictor.city} had when the predictor was fitted, so it cannot read "
            f"these vectors. Fit it again, or use that model: garner train {city.store.options()} --model {model}"
        )
    for difference in comparison.differences:
        is_read = any(matches_name(column, one) for column in portable.names for one in difference.without)
        if is_read or portable.reads_vectors or not difference.without:
            withheld = ",".join(comparison.unshared)
            where = f"a city built with --without {withheld}" if difference.without else "this city"
            raise GarnerError(
                f"The inputs of {name} are unlike those that the predictor was fitted to: {difference.text}. "
                f"Fit it again, on {where}."
            )


def _predictions(plan: pd.DataFrame, fit: Fit) -> gpd.GeoDataFrame:
    """Predict each road with the `model` that the plan gives it, and add the plan's `gap` and `outside`."""
    parts = []
    for number, some in plan.groupby("model"):
        model = fit.models[number]
        found = model.blend.predict(model.inputs(fit.features.take(some.index.to_numpy())))
        parts.append(found.set_axis(some.index).join(some[["gap", "outside"]]))
    return prediction_table(as_labels(parts, fit.models[0].unit, fit.classes), fit)


def _drift_reason(predictor: SavedPredictor, roads: pd.DataFrame, fit: Fit) -> str | None:
    """Return why the predictor's score and intervals do not hold on a later map of its city, or None if they do."""
    shifted = shifted_input(predictor.models[0], fit.features.take(fit.given.index.to_numpy()))
    if predictor.witnesses is None:
        has_drifted = shifted is not None
    else:
        found = _as_numbers(roads, fit)
        portable = predictor.for_other_cities
        has_drifted = predictor.witnesses.has_drifted(found, fit.features, portable, predictor.kind, predictor.scores)
    if not has_drifted:
        return None
    what = f"the inputs, and most of all {shifted}," if shifted else "the inputs"
    return f"{what} have changed too much since the predictor was fitted. Fit it again"


def apply_predictor(predictor: SavedPredictor, of: CityFeatures) -> Predicted:
    """Predict a city. The saved score and intervals are given only on a map that is still like the predictor's own."""
    city = of.city
    name = city.store.name
    fitted_to = VectorSpace(predictor.city, predictor.model, predictor.vector_space, predictor.inputs)
    has_same_model = compare(city.vector_space, fitted_to).has_same_model
    features = gather_features(city, predictor.axes if has_same_model else of.axes)
    rows = match_roads(positions(predictor.labelled), features)
    is_found = (rows >= 0) & ~pd.Series(rows).duplicated().to_numpy()
    is_same_place = is_found.mean() >= _MIN_FOUND_SHARE
    _require_readable(predictor, city, compare(city.vector_space, fitted_to, same_place=is_same_place))
    labels = np.array(predictor.classes, dtype=object)[predictor.labels] if predictor.classes else predictor.labels
    given = pd.Series(labels, rows)[is_found]
    is_own = has_same_model and is_same_place
    if is_own:
        features = _with_columns(features, predictor.models[0].names, name)
        models = [_with_later_ids(model, features, rows) for model in predictor.models]
        units = None if predictor.units is None else predictor.units[is_found]
        with threadpool_limits(1):
            plan = _assign_models(models, features, rows[is_found], units)
    else:
        models = [predictor.for_other_cities]
        given = given[:0]
        features = _with_columns(features, models[0].names, name)
        plan = pd.DataFrame({"model": 0, "gap": "cities", "outside": True}, range(len(features)))
    fit = Fit(
        of=of,
        features=features,
        models=models,
        model_of_road=plan["model"].to_numpy(),
        classes=predictor.classes,
        per_km=predictor.per_km,
        given=given,
        name=predictor.name,
    )
    roads = _predictions(plan, fit)
    if is_own:
        why_invalid = _drift_reason(predictor, roads, fit)
    else:
        why_invalid = f"the predictor was calibrated on {predictor.city}, with other roads or another model"
    if why_invalid is None:
        return Predicted(
            roads=roads,
            scores=predictor.scores,
            kind=predictor.kind,
            importance=predictor.importance,
            no_score_because=predictor.no_score_because,
            fit=fit,
        )

    roads["outside"] = True
    predicted_columns = roads.columns[: roads.columns.get_loc("label")]
    roads[predicted_columns.intersection(INTERVAL_COLUMNS)] = np.nan
    warning = f"There is no score and no uncertainty: {why_invalid}."
    log.warning(warning)
    return Predicted(roads, {}, predictor.kind, warnings=[warning], no_score_because=why_invalid, fit=fit)
