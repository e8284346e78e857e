"""The columns that the map shows of a prediction, street types, a survey or a change, and of a city itself."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import cycle
from typing import Any

import geopandas as gpd
import numpy as np
import pandas as pd
from matplotlib.colors import to_hex

from garner_ray.analysis.changes import CHANGES, count_changes, counts_text
from garner_ray.analysis.embedded import EmbeddedCity
from garner_ray.analysis.predict.explanation import REASONS, Explanation
from garner_ray.analysis.predict.prediction import Predicted, score_line
from garner_ray.analysis.street_types import StreetTypes
from garner_ray.analysis.traits import Traits
from garner_ray.analysis.wording import number_text, wording
from garner_ray.arrays import Array
from garner_ray.errors import GarnerError
from garner_ray.labels.assignment import SPEED_COLUMNS
from garner_ray.readers.columns import plain_name
from garner_ray.report.columns import CLASS_COLOURS, FAINT, Column
from garner_ray.stages.roads import OWN_SUFFIX, ROAD_COLUMNS

_CLASS_COLOURS = {
    "motorway": "#332288", "trunk": "#882255", "primary": "#d55e00", "secondary": "#e69f00", "tertiary": "#009e73",
    "residential": "#56b4e9", "unclassified": "#999933", "living_street": "#cc79a7", "service": "#0072b2",
}  # fmt: skip
_STATUS_COLOURS = {"labelled": "#111111", "predicted": "#56b4e9", "outside": "#d55e00"}
_CHANGE_COLOURS = dict(zip(CHANGES[1:], ("#009e73", "#e69f00", "#0072b2", "#56b4e9", "#cc79a7", FAINT), strict=True))
_ATTRIBUTES = {
    "lanes": ("Lanes", ""), "maxspeed_kph": ("Speed limit", "km/h"), "oneway": ("One-way", ""),
    "length_m": ("Length", "m"),
}  # fmt: skip
_UNIT_ENDINGS = {"kph": "km/h", "kmh": "km/h", "mph": "mph"}
_LABEL_NAMES = dict.fromkeys(SPEED_COLUMNS, "speed") | {"maxspeedkph": "speed limit", "landuse": "land use"}
# The embedding's colours run from dark to light, and from blue to orange, which colour-blind readers tell apart.
_CORNERS = np.array([[[8, 40, 110], [120, 35, 10]], [[80, 180, 240], [250, 175, 50]]]) / 255
_HUES = 6
_SHADES = 4
_SAMPLE_ROADS = 20_000


@dataclass(frozen=True)
class View:
    """What a map is of. Its first column colours the map when it opens."""

    title: str = ""
    columns: list[Column] = field(default_factory=list)
    summary: list[str] = field(default_factory=list)
    """Sentences for the top of the page."""
    removed: Sequence[Any] = ()
    """The lines of roads that have left the map."""

    def led_by(self, other: "View") -> "View":
        """Return this view with the title of another, whose columns and sentences come first."""
        return View(other.title, [*other.columns, *self.columns], [*other.summary, *self.summary], self.removed)


def _upper(text: str) -> str:
    return text[:1].upper() + text[1:]


def of_types(found: StreetTypes, city: EmbeddedCity) -> View:
    """Return the view of a city's street types, which may have been found together with other cities'."""
    roads = found.roads
    types = found.types.set_index("type")
    if f"share_in_{city.store.name}" in types:
        roads = roads[roads["city"] == city.store.name]
    captions = (types["description"] + types["share"].map(" ({:.0%})".format)).to_dict()
    colours = dict(zip(types.index, cycle(CLASS_COLOURS), strict=False))
    column = Column(
        key="type",
        title="Street type",
        values=roads["type"],
        group="Overview",
        note="Streets with similar vectors, and each type's share of the length.",
        colours=colours,
        captions=captions,
        is_on_card=True,
    )
    return View("street types", [column])


def _reason_columns(predicted: Predicted, why: Explanation, unit: str) -> Iterator[Column]:
    """Yield the columns from which a street's card explains its prediction."""
    words = {name: _upper(wording(name).text if "." in name else name) for name in why.inputs.index}
    units = {name: wording(name).unit for name in why.inputs.index if "." in name}
    for rank in range(1, REASONS + 1):
        names = why.roads[f"reason_{rank}"]
        values = why.roads[f"value_{rank}"]
        numbers = pd.to_numeric(values, errors="coerce")
        values = numbers.map(number_text, na_action="ignore").astype(object).where(numbers.notna(), values)
        texts = (values.astype("string") + " " + names.map(units).astype("string").fillna("")).str.strip()
        yield Column(f"reason_{rank}", "Main reason", names.map(words), group="Prediction" if rank == 1 else "")
        yield Column(f"value_{rank}", "", texts)
        yield Column(f"effect_{rank}", "", why.roads[f"effect_{rank}"], unit=unit, digits=3)
    for name in why.roads.filter(regex="^from_|^covered|^baseline"):
        yield Column(name, "", why.roads[name], unit=unit, digits=3)
    if "like_1" in why.roads:
        yield Column("like", "", pd.Series(predicted.fit.of.city.rows_of(why.roads["like_1"])))


def _subject_and_unit(predicted: Predicted) -> tuple[str, str]:
    """Return the words for what was predicted, and its unit, which is empty if it has none or is not known."""
    if predicted.kind == "counts":
        return "events", "events per km" if predicted.fit.per_km else "events"
    name = plain_name(predicted.fit.name)
    unit = next((unit for ending, unit in _UNIT_ENDINGS.items() if name.endswith(ending)), "")
    subject = _LABEL_NAMES.get(name, predicted.fit.name.replace("_", " "))
    return subject, unit if predicted.kind == "numbers" else ""


def of_prediction(predicted: Predicted, why: Explanation) -> View:
    """Return the view of a prediction, with its uncertainty, labels and reasons. `why` must explain every road."""
    roads = predicted.roads
    is_class = predicted.kind == "classes"
    what, unit = _subject_and_unit(predicted)
    colours = {}
    if is_class:
        classes = pd.concat([roads["prediction"], roads["label"]]).value_counts().index
        colours = dict(zip(classes, CLASS_COLOURS, strict=False))
    status = pd.Series(np.select([roads["label"].notna(), roads["outside"]], ["labelled", "outside"], "predicted"))
    doubt = "The chance that the predicted class is wrong." if is_class else "Half the width of the interval."
    captions = {"outside": "unlike the labelled roads or far from them, so no score applies"}
    column = partial(Column, group="Prediction", is_on_card=True)
    ends = () if is_class else ("lower", "upper")
    columns = [
        column("prediction", f"Predicted {what}", roads["prediction"], unit=unit, colours=colours),
        column("uncertainty", "Uncertainty", roads["uncertainty"], unit=unit, note=doubt, blank="not measured"),
        *(column(end, f"{end.title()} bound", roads[end], group="", unit=unit) for end in ends),
        column("label", "Label", roads["label"], unit=unit, colours=colours, blank="no label"),
        column("status", "Label status", status, colours=_STATUS_COLOURS, captions=captions),
        *_reason_columns(predicted, why, unit),
    ]
    # The prediction's warnings stay off the page, which may be shared: they name the user's folders.
    counts = status.value_counts()
    summary = f"{counts.get('labelled', 0):,} roads have a label, and {counts.get('outside', 0):,} are outside."
    return View(f"predicted {what}", columns, [score_line(predicted), summary])


def of_survey(chosen: gpd.GeoDataFrame, city: EmbeddedCity) -> View:
    """Return the view of the streets that were chosen for a survey, with their ranks."""
    ranks = pd.Series(chosen["rank"].to_numpy(), city.streets[city.rows_of(chosen["road_id"])]).reindex(city.streets)
    column = partial(Column, group="Survey", blank="other streets")
    states = ranks.notna().map({True: "to survey"})
    columns = [
        column("survey", "Streets to survey", states, colours={"to survey": "#d55e00"}),
        column("rank", "Place in the survey", ranks, note="The first teaches the most.", is_on_card=True),
    ]
    return View("streets to survey", columns, [f"Labels on these {len(chosen):,} streets would teach the most."])


def of_changes(found: gpd.GeoDataFrame, city: EmbeddedCity, since: str) -> View:
    """Return the view of what has changed since the run named `since`. `found` is the result of `changes`."""
    roads = found.dropna(subset="road_id").drop_duplicates("road_id").set_index("road_id").loc[city.roads["road_id"]]
    column = partial(Column, is_on_card=True)
    texts = {"edits": "Edits", "inputs_moved": "Inputs that moved"}
    columns = [
        column("change", "Change", roads["change"], "Change", note=f"Since “{since}”.", colours=_CHANGE_COLOURS),
        *(column(name, title, roads[name].where(roads[name] != "")) for name, title in texts.items()),
    ]
    if roads["cosine"].notna().any():
        note = "1 less the cosine between a road's vectors, before and after."
        columns.append(column("moved", "Vector moved", (1 - roads["cosine"]).round(4), "Change", note=note))
    summary = counts_text(count_changes(found))
    removed = list(found.geometry[found["change"] == "removed"])
    sentences = [f"Roads since the run “{since}”: {summary}.", found.attrs["no_cosine_because"]]
    return View("changes", columns, list(filter(None, sentences)), removed)


def embedding_column(components: Array, traits: Traits) -> Column:
    """Colour by the two leading components, and explain each by the input that follows it most closely."""
    ranks = pd.DataFrame(components[:, :2].astype(np.float32)).rank(pct=True, method="min").to_numpy()
    hue, shade = np.ceil(ranks * [_HUES, _SHADES]).astype(int).T - 1
    colours = {
        row * _HUES + place: to_hex(np.einsum("i,j,ijc->c", [1 - light, light], [1 - warm, warm], _CORNERS))
        for row, light in enumerate(np.linspace(0, 1, _SHADES))
        for place, warm in enumerate(np.linspace(0, 1, _HUES))
    }
    sample = slice(None, None, len(ranks) // _SAMPLE_ROADS + 1)
    ends = []
    agreement = (ranks[sample] - ranks[sample].mean(axis=0)).T @ np.nan_to_num(traits.scaled(sample))
    for strengths, colour, other in zip(agreement, ("orange", "lighter"), ("blue", "darker"), strict=True):
        for trait in traits.strongest(np.abs(strengths), 1, 0):
            ends.append(f"{colour if strengths[trait] > 0 else other} mostly means: {traits.level_text(trait, 1)}")
    note = "Streets of similar colour have similar vectors. " + "".join(f"{_upper(end)}. " for end in ends)
    classes = pd.Series(shade * _HUES + hue)
    return Column("embedding", "Embedding", classes, group="Overview", note=note.strip(), colours=colours)


def road_columns(city: EmbeddedCity) -> Iterator[Column]:
    """Yield the columns that every page has: the roads' names, classes and attributes, and any counts of photos."""
    roads = city.roads
    yield Column("name", "Name", roads["name"])
    classes = roads["highway"].str.replace("_", " ")
    colours = {name.replace("_", " "): colour for name, colour in _CLASS_COLOURS.items()}
    is_usual = classes.isin(list(colours)).mean() > 0.7
    yield Column("highway", "Road class", classes, "Roads", colours=colours if is_usual else {}, is_on_card=True)
    for name, (title, unit) in _ATTRIBUTES.items():
        yield Column(name, title, roads[name], group="Roads", unit=unit, is_on_card=True)
    if city.has_photos:
        rows, counts = city.pooled("photos")
        photos = pd.Series(counts.to_numpy(), rows).reindex(range(len(roads)))
        note = "The photos that lie near each road."
        yield Column("photos", "Photos", photos, "Roads", note=note, blank="none", is_on_card=True)


def own_column(name: str, values: pd.Series) -> Column:
    """Return a column of the user's. Anything but numbers and flags is shown as text."""
    values = values.infer_objects()
    if not pd.api.types.is_numeric_dtype(values):
        values = values.map(str, na_action="ignore")
    return Column(name, name, values, "Your columns", digits=6)


def of_values(values: pd.Series, city: EmbeddedCity) -> View:
    """Return the view of a user's own Series of values, which is indexed by `road_id`."""
    if values.index.has_duplicates or not values.index.isin(city.roads["road_id"]).any():
        raise GarnerError(
            "The values must be indexed by this city's road_id, once each. Try frame.set_index('road_id')['x']."
        )
    name = str(values.name or "value")
    column = own_column(name, values.reindex(city.roads["road_id"]))
    return View(name, [replace(column, key=f"given.{name}", is_on_card=True)])


def own_columns(city: EmbeddedCity, taken: Collection[str]) -> Iterator[Column]:
    """Yield the columns that came with the user's map. One whose name is `taken` gets a suffix."""
    for name in city.roads:
        if name not in ROAD_COLUMNS:
            yield own_column(name + OWN_SUFFIX if name in taken else name, city.roads[name])


def input_column(name: str, values: pd.Series, *, is_flag: bool) -> Column:
    """Return the column of one of the model's inputs, with a title in words. A flag is shown as yes or no."""
    words = wording(name)
    kind = name.partition(".")[0]
    group = "Phrases" if kind == "phrases" else f"Inputs: {kind}"
    if is_flag:
        flags = values.map({1: "yes", 0: "no"})
        return Column(name, _upper(words.text), flags, group, colours={"yes": "#d55e00", "no": FAINT})
    if kind == "phrases":
        note = "The higher, the better a road's photos fit the phrase."
        return Column(name, _upper(words.text), values, group, note=note, digits=3, blank="no photos")
    note = "Nearer things count more." if words.is_amount else ""
    return Column(name, _upper(words.text), values, group, unit=words.unit, note=note, digits=3)
