"""Puts the names of inputs into words, with their units."""

import re
from typing import NamedTuple


class Wording(NamedTuple):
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


def wording(name: str) -> Wording:
    """Describe an input, such as `surroundings.parks_m2_200m` or `attributes.highway=primary`."""
    kind, _, column = name.partition(".")
    if kind == "phrases":
        phrase = f"“{column.replace('_', ' ')}”"
        return Wording(f"likeness to {phrase}", "", False, name, (f"looks unlike {phrase}", f"looks like {phrase}"))
    column, _, value = column.partition("=")
    found = re.fullmatch(r"(.*?)((?:_mean)?_\d+m)", value)
    if found:  # A class's share in a layer.
        value = found[1]
        column = column + found[2]
    ranges = "|".join(_RANGES) if kind == "structure" and column != "dead_end" else "$^"
    parts = re.fullmatch(_NAME.pattern % ranges, column)
    stem, unit, within = parts.groups("") if parts else (column, "", "")
    words = _WORDS.get(stem, stem) if kind in _BUILT_IN else stem if kind == "columns" else f"{kind} {stem}"
    words = re.sub(r"^buildings_under_(\d+)m2", r"buildings up to \1 m²", words).replace("_", " ")
    if value:
        words = value.replace("_", " ") if stem == "highway" else words if value == "True" else f"{words} {value}"
    where = _RANGES.get(within) or (within and f"within {int(within[:-1]):,} m")
    is_amount = (kind == "surroundings" and stem not in ("built", "upper_floors")) or stem in _AMOUNTS
    words = "photos" if name == "photos.count" else words
    family = (
        "buildings" if stem.startswith("buildings_") else "bend" if stem == "curvature" else stem.removesuffix("_mean")
    )
    low, high = (f"few {words}", f"many {words}") if is_amount else (f"low {words}", f"high {words}")
    low, high = _LEVELS.get(stem, (low, high)) if kind in _BUILT_IN else (low, high)
    is_of_area = within and within not in _RANGES and not stem.endswith("ness")
    reach = "" if not is_of_area else " nearby" if int(within[:-1]) <= _NEARBY_M else " in the area"
    levels = low + reach, high + reach
    return Wording(f"{words} {where}".strip(), _UNITS.get(unit, ""), is_amount, f"{kind}.{family}", levels)


def number_text(value: float) -> str:
    """Return a number with three significant digits, or with all those before the point."""
    return "unknown" if value != value else f"{value:,.0f}" if abs(value) >= 100 else f"{round(value, 6) + 0:.3g}"
