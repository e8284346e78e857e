"""Explains a prediction: what each named input adds on each road, and which labelled roads are most like it."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import pandas as pd

from garner_ray.analysis.predict.estimate import Model
from garner_ray.analysis.predict.members import EMBEDDING, NEARBY, TRANSFERRED, InputScale
from garner_ray.analysis.predict.prediction import Fit, lengths_km
from garner_ray.analysis.predict.road_features import LOCAL_COLUMNS
from garner_ray.arrays import Array, unit_rows

REASONS = 3
"""How many inputs are named as the reasons for each prediction."""
_NEAREST_LABELLED = 3
# The columns for the members whose effect no named input accounts for.
_MEMBER_COLUMNS = {"from_embedding": EMBEDDING, "from_nearby_labels": NEARBY, "from_other_city": TRANSFERRED}
_BATCH_ROADS = 4096
_MAX_LABELLED = 20_000


@dataclass(frozen=True)
class Explanation:
    """The reasons for some roads' predictions: feature attributions, and the most similar labelled roads."""

    roads: pd.DataFrame
    """For each road, its main reasons with their values and effects, the other terms, and like labelled roads."""
    inputs: pd.Series
    """Each input's mean absolute effect, largest first."""
    covered: float
    """The share of the blend whose models read named inputs. The rest is the embedding and nearby labels."""


def input_of(column: str) -> str:
    """Return the input that a column belongs to. All the classes of one attribute are one, as are all the axes."""
    if column.startswith(LOCAL_COLUMNS):
        return column.partition(".")[0]
    return column.partition("=")[0] if column.startswith(("attributes.", "columns.")) else column


def _values(fit: Fit, name: str, rows: Array) -> pd.Series:
    """Return an input's value on some roads as text: its number, or else the name of its class."""
    features = fit.features
    roads = fit.of.city.roads
    if name in features.names:
        return pd.Series(features.columns[rows, features.names.index(name)]).map("{:.6g}".format, na_action="ignore")
    own = name.partition(".")[2]
    return roads[own].take(rows).astype("string") if own in roads else pd.Series(None, rows, dtype="string")


def _batches(fit: Fit, rows: Array, outputs: Array) -> Iterator[tuple[Model, int, Array]]:
    """Yield batches of positions in `rows`, each with the model and the output that its roads share."""
    groups = pd.DataFrame({"model": fit.model_of_road[rows], "output": outputs}).groupby(["model", "output"]).indices
    for (model, output), positions in groups.items():
        for some in np.array_split(positions, math.ceil(len(positions) / _BATCH_ROADS)):
            yield fit.models[model], int(output), some


def _nearest_labelled(fit: Fit, rows: Array) -> dict[str, Array]:
    """Return the ids and labels of each road's nearest labelled streets, in the features that predicted it."""
    features = fit.features
    given = fit.given
    given = given[~pd.Series(features.segments[given.index]).duplicated().to_numpy()]
    given = given[:: len(given) // _MAX_LABELLED + 1]
    if len(given) <= _NEAREST_LABELLED:
        return {}
    labelled = given.index.to_numpy(np.int64)
    nearest = np.empty((len(rows), _NEAREST_LABELLED), np.int64)
    labels = given.to_numpy() / lengths_km(features)[labelled] if fit.per_km else given.to_numpy()
    for model, _, some in _batches(fit, rows, np.zeros(len(rows), int)):
        known = model.inputs(features.take(labelled))
        query = model.inputs(features.take(rows[some]))
        if model.reads_vectors:
            scores = query.vectors @ unit_rows(known.vectors).T
        else:
            scale = InputScale.fit(known.columns)
            scores = scale(query.columns) @ unit_rows(scale(known.columns)).T
        scores[query.segments[:, None] == known.segments] = -np.inf
        for rank in range(_NEAREST_LABELLED):
            nearest[some, rank] = scores.argmax(axis=1)
            scores[np.arange(len(some)), nearest[some, rank]] = -np.inf
    ids = fit.of.city.roads["road_id"].to_numpy(object)[labelled]
    columns = {}
    for rank, positions in enumerate(nearest.T, start=1):
        columns[f"like_{rank}"] = ids[positions]
        columns[f"like_{rank}_label"] = labels[positions]
    return columns


def _attributions(fit: Fit, predictions: pd.Series, rows: Array, names: pd.Index) -> tuple[Array, dict[str, Array]]:
    """Return the `[roads, inputs]` effects of the inputs with these `names`, and the other terms by their column."""
    effects = np.zeros((len(rows), len(names)), np.float32)
    terms = {name: np.zeros(len(rows)) for name in (*_MEMBER_COLUMNS, "baseline", "covered")}
    outputs = pd.Index(fit.classes).get_indexer(predictions.take(rows)) if fit.classes else np.zeros(len(rows), int)
    for model, output, some in _batches(fit, rows, outputs):
        inputs = model.inputs(fit.features.take(rows[some]))
        found = model.blend.effects(inputs, output)
        scale = model.unit / (lengths_km(inputs) if fit.per_km else 1)
        belongs = names.get_indexer([input_of(name) for name in model.names])[:, None] == np.arange(len(names))
        effects[some] = ((found.of_columns @ belongs).T * scale).T
        for name, member in _MEMBER_COLUMNS.items():
            terms[name][some] = found.of_members.get(member, 0) * scale
        terms["baseline"][some] = found.baseline * scale
        terms["covered"][some] = found.covered
    if not fit.features.transferred.shape[1]:
        del terms["from_other_city"]
    return effects, terms


def _main_reasons(fit: Fit, rows: Array, names: pd.Index, effects: Array) -> dict[str, Array]:
    """Return columns with the name, value and effect of each road's strongest inputs, and the sum of the others."""
    # A class's reasons are those that speak for it. A number's may push it either way.
    order = np.argsort(-effects if fit.classes else -np.abs(effects), axis=1, kind="stable")[:, :REASONS]
    main = np.take_along_axis(effects, order, axis=1).astype(float)
    columns = {}
    for rank, inputs in enumerate(order.T):
        values = np.full(len(rows), None, dtype=object)
        has_effect = main[:, rank] != 0
        for index in np.unique(inputs[has_effect]):
            is_reason = (inputs == index) & has_effect
            values[is_reason] = _values(fit, names[index], rows[is_reason]).to_numpy(object, na_value=None)
        columns[f"reason_{rank + 1}"] = pd.Series(names[inputs]).where(has_effect, None).to_numpy(object)
        columns[f"value_{rank + 1}"] = values
        columns[f"effect_{rank + 1}"] = main[:, rank]
    columns["from_other_inputs"] = effects.sum(axis=1, dtype=float) - main.sum(axis=1)
    return columns


def explain(fit: Fit, predictions: pd.Series, rows: Array) -> Explanation:
    """Explain the `predictions` of some rows. A class is explained by its score, which is about its probability."""
    names = pd.Index(dict.fromkeys(input_of(name) for model in fit.models for name in model.names), dtype=object)
    effects, terms = _attributions(fit, predictions, rows, names)
    ids = fit.of.city.roads["road_id"].to_numpy(object)[rows]
    roads = pd.DataFrame(
        {"road_id": ids, **_main_reasons(fit, rows, names, effects), **terms, **_nearest_labelled(fit, rows)}
    )
    ranked = pd.Series(np.abs(effects).mean(axis=0), names, dtype=float).sort_values(ascending=False, kind="stable")
    return Explanation(roads, ranked[ranked > 0], float(terms["covered"].mean()))
