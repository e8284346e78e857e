"""Puts the names of inputs into words, with their units."""

import math
import re
from typing import NamedTuple


class Wording(NamedTuple):
    """The words for one input."""

    text: str
    """Such as `shops within 200 m`."""
    unit: str
    is_amount: bool
    """Whether it sums the things around a road."""
    family: str
    """Shared by the inputs that tell nearly the same, such as one count at three radii."""
    levels: tuple[str, str]
    """Words for a low and a high value, such as `few shops nearby`."""


_UNITS = {"m": "m", "m2": "m²", "kph": "km/h", "deg": "°"}
_WORDS = {
    "highway": "road class", "oneway": "one-way", "maxspeed": "speed limit", "bend": "bending",
    "leads_nowhere": "no way through", "street": "length of the whole street", "street_block": "block length",
    "degree": "number of streets", "links": "number of ways on", "least_turn": "smallest turn",
    "crossing_street": "length of the crossing street", "crossing": "speed of the crossing street",
    "closeness": "reach", "betweenness": "through traffic", "farness": "remoteness", "streets": "street density",
    "oneway_share": "share of one-way streets", "grid_order": "grid regularity", "forks": "three-way junctions",
    "built": "building cover", "upper_floors": "upper-floor area", "plants": "industrial plants",
    "worship": "places of worship", "health": "clinics and pharmacies", "parking": "parking places",
    "calming": "traffic calming features", "car_trade": "car businesses", "tourism": "sights and hotels",
    "leisure": "leisure places", "street_furniture": "benches and bins", "waterside": "waterfronts",
    "buildings_larger": "very large buildings",
}  # fmt: skip
_RANGES = {
    "start": "at its start", "end": "at its end", "200deg": "within 200° of turns", "5min": "within 5 minutes",
    "city_distance": "across the city by distance", "city_angle": "across the city by turns",
    "city_time": "across the city by time",
}  # fmt: skip
_LEVELS = {
    "length": ("short segment", "long segment"), "lanes": ("few lanes", "many lanes"), "bend": ("straight", "winding"),
    "curvature": ("straight", "curved"), "street": ("short street", "long street"),
    "street_block": ("short blocks", "long blocks"), "crossing": ("slow cross streets", "fast cross streets"),
    "crossing_street": ("short cross streets", "long cross streets"), "farness": ("central", "remote"),
    "closeness": ("poorly connected", "well connected"), "streets": ("sparse streets", "dense streets"),
    "betweenness": ("little through traffic", "much through traffic"),
    "oneway_share": ("few one-way streets", "many one-way streets"), "grid_order": ("no grid", "a regular grid"),
    "built": ("little built up", "densely built"), "upper_floors": ("low buildings", "tall buildings"),
}  # fmt: skip
_NEARBY_M = 300
_AMOUNTS = ("main_roads", "highways", "dead_ends", "forks", "crossroads", "count")
_BUILT_IN = ("attributes", "structure", "surroundings")
_NAME = re.compile(r"(?P<stem>.+?)(?:_(?P<unit>m|m2|kph|deg)(?=$|_\d+m$|_start$|_end$))?(?:_(?P<range>\d+m|%s))?")


class _Name(NamedTuple):
    """The parts of an input's name, such as `surroundings.parks_m2_200m`. A part that it lacks is empty."""

    kind: str
    stem: str
    unit: str
    within: str
    """A radius such as `200m`, or a key of `_RANGES`."""
    value: str
    """The class that the input stands for, which follows `=`."""


def _parse(name: str) -> _Name:
    kind, _, column = name.partition(".")
    column, _, value = column.partition("=")
    share_in_layer = re.fullmatch(r"(.*?)((?:_mean)?_\d+m)", value)
    if share_in_layer:  # The radius follows the class.
        value = share_in_layer[1]
        column = column + share_in_layer[2]
    ranges = "|".join(_RANGES) if kind == "structure" and column != "dead_end" else "$^"
    parts = re.fullmatch(_NAME.pattern % ranges, column)
    stem, unit, within = parts.groups("") if parts else (column, "", "")
    return _Name(kind, stem, unit, within, value)


def _subject(name: _Name) -> str:
    """Return the words for what an input measures, without its range."""
    if (name.kind, name.stem) == ("photos", "count"):
        return "photos"
    if name.kind in _BUILT_IN:
        words = _WORDS.get(name.stem, name.stem)
    elif name.kind == "columns":
        words = name.stem
    else:
        words = f"{name.kind} {name.stem}"
    words = re.sub(r"^buildings_under_(\d+)m2", r"buildings up to \1 m²", words).replace("_", " ")
    if name.value and name.stem == "highway":
        return name.value.replace("_", " ")
    return words if name.value in ("", "True") else f"{words} {name.value}"


def _radius_m(name: _Name) -> int | None:
    """Return the radius in an input's name, or None if it has another range or none."""
    return int(name.within.removesuffix("m")) if name.within and name.within not in _RANGES else None


def _family(stem: str) -> str:
    if stem.startswith("buildings_"):
        return "buildings"
    return "bend" if stem == "curvature" else stem.removesuffix("_mean")


def _levels(name: _Name, subject: str, *, is_amount: bool) -> tuple[str, str]:
    """Return the words for a low and a high value of an input."""
    if name.kind in _BUILT_IN and name.stem in _LEVELS:
        low, high = _LEVELS[name.stem]
    else:
        low = f"few {subject}" if is_amount else f"low {subject}"
        high = f"many {subject}" if is_amount else f"high {subject}"
    radius_m = _radius_m(name)
    # The radius of a centrality, such as closeness, limits its paths and is no area around the road.
    if radius_m is None or name.stem.endswith("ness"):
        return low, high
    reach = "nearby" if radius_m <= _NEARBY_M else "in the area"
    return f"{low} {reach}", f"{high} {reach}"


def wording(name: str) -> Wording:
    """Describe an input, such as `surroundings.parks_m2_200m` or `attributes.highway=primary`."""
    kind, _, column = name.partition(".")
    if kind == "phrases":
        phrase = f"“{column.replace('_', ' ')}”"
        levels = (f"looks unlike {phrase}", f"looks like {phrase}")
        return Wording(text=f"likeness to {phrase}", unit="", is_amount=False, family=name, levels=levels)
    parts = _parse(name)
    subject = _subject(parts)
    radius_m = _radius_m(parts)
    where = _RANGES.get(parts.within, "") if radius_m is None else f"within {radius_m:,} m"
    is_amount = (kind == "surroundings" and parts.stem not in ("built", "upper_floors")) or parts.stem in _AMOUNTS
    return Wording(
        text=f"{subject} {where}".strip(),
        unit=_UNITS.get(parts.unit, ""),
        is_amount=is_amount,
        family=f"{kind}.{_family(parts.stem)}",
        levels=_levels(parts, subject, is_amount=is_amount),
    )


def number_text(value: float) -> str:
    """Return a number with three significant digits, or with all those before the point."""
    if math.isnan(value):
        return "unknown"
    if abs(value) >= 100:
        return f"{value:,.0f}"
    return f"{round(value, 6) + 0:.3g}"  # Adding 0 turns -0.0 into 0.0.
