"""Turns the OSM tags that `--road-column` names into columns of the directed roads."""

import re
from collections.abc import Callable, Mapping, Sequence

import numpy as np
import pandas as pd
import pyarrow as pa

from garner_ray.arrays import Array
from garner_ray.stages.roads.attributes import parse_lanes, parse_maxspeed_kph, split_values
from garner_ray.stages.roads.lines import MODEL_COLUMN_PREFIX
from garner_ray.stages.roads.passthrough import passthrough_columns

_OPPOSITE = {"left": "right", "right": "left", "forward": "backward", "backward": "forward"}
# These keys' values name a side or a direction of the way, as in `sidewalk=left`. Those of `turn=left` do not.
_KEYS_WITH_SIDED_VALUES = ("sidewalk", "footway", "cycleway", "shoulder", "verge", "overtaking", "priority")
_METRES_PER_UNIT = {"": 1, "m": 1, "cm": 0.01, "km": 1000, "mi": 1609.344, "ft": 0.3048, "feet": 0.3048, "'": 0.3048}
_METRES_PER_UNIT |= {'"': 0.0254, "in": 0.0254} | dict.fromkeys(("meter", "meters", "metre", "metres"), 1)
_TONNES_PER_UNIT = {"": 1, "t": 1, "kg": 0.001, "st": 0.90718474, "lbs": 0.00045359237}
_AMOUNT = r"""(-?[0-9]{1,9}(?:[.,][0-9]+)?)\s*([a-z'"]*)\s*"""


def _quantity(text: str, per_unit: Mapping[str, float]) -> float | None:
    """Return a quantity such as `3,5 m` or `12'6"` in the base unit, or None if it is unreadable."""
    text = text.strip().lower()
    feet_and_inches = re.fullmatch(r"""([0-9]{1,4})\s*(')\s*([0-9.]{1,6}(?<!\.))(")?""", text)
    if feet_and_inches and "'" in per_unit:
        inches = _quantity(f"{feet_and_inches[3]} in", per_unit)
        return None if inches is None else round(int(feet_and_inches[1]) * per_unit["'"] + inches, 4)
    found = re.fullmatch(_AMOUNT, text)
    if not found or found[2] not in per_unit:
        return None
    # A comma marks thousands in `10,000 lbs`, and decimals elsewhere.
    digits, unit = found.groups()
    number = float(digits.replace(",", "" if unit == "lbs" else "."))
    return round(number * per_unit[unit], 4)


def _number_parser(key: str) -> Callable[[str], float | None] | None:
    """Return the function that reads the key's values as numbers, or None if the key is not a measure."""
    plain = ":".join(part for part in key.split(":") if part not in (*_OPPOSITE, "both"))
    if re.fullmatch(r"(?!source:)(.*:)?(est_|max)?(width|height|length)(:carriageway|:physical)?", plain):
        return lambda text: _quantity(text, _METRES_PER_UNIT)
    if plain in ("maxweight", "maxweightrating", "maxaxleload"):
        return lambda text: _quantity(text, _TONNES_PER_UNIT)
    if re.fullmatch(r"(max|min)speed(:advisory|:practical|:hgv|:bus)?", plain):
        return parse_maxspeed_kph
    if plain == "layer":
        return lambda text: _quantity(text, {"": 1})
    return parse_lanes if plain == "lanes" else None


def _replace_parts(key: str, replacements: Mapping[str, str]) -> str:
    first, *others = key.split(":")
    return ":".join([first, *(replacements.get(part, part) for part in others)])


def source_keys(key: str) -> tuple[str, str, str]:
    """Return the keys that can give a road its value for `key`: along a way, against it, and for both sides."""
    return key, _replace_parts(key, _OPPOSITE), _replace_parts(key, {"left": "both", "right": "both"})


def _reversed_value(key: str, value: str) -> str:
    """Return what a way's value means to someone who travels against the way."""
    if key == "incline":
        if re.match(r"[-+]?[0-9.,]*[1-9]", value):
            return value[1:] if value[0] == "-" else f"-{value.removeprefix('+')}"
        return {"up": "down", "down": "up"}.get(value, value)
    return _OPPOSITE.get(value, value) if key in _KEYS_WITH_SIDED_VALUES else value


def _way_values(key: str, way_tags: Sequence[Mapping[str, str]]) -> pd.Series:
    """Return each way's value for `key` along it, followed by each way's value against it."""
    along, against, both = source_keys(key)
    values = [tags.get(along) or tags.get(both) for tags in way_tags]
    for tags in way_tags:
        value = tags.get(against) or tags.get(both)
        values.append(value and _reversed_value(key, value))
    return pd.Series(values, dtype=object)


def tag_columns(
    keys: Sequence[str], way_tags: Sequence[Mapping[str, str]], *, road: Array, way: Array, against: Array, mm: Array
) -> tuple[dict[str, pa.Array], list[str]]:
    """Return the roads' columns for the keys, as inputs and for exports, and notes for the log.

    `road`, `way`, `against` and `mm` give each segment's road, way, direction and length. A road takes the known value
    that holds for most of its length, and in a tie the one that sorts first.
    """
    table = pd.DataFrame(index=range(road[-1] + 1))
    notes = []
    for key in keys:
        values = _way_values(key, way_tags)
        unreadable = []
        parse = _number_parser(key)
        if parse:
            numbers = {text: parse(text) for text in values.dropna().unique()}
            unreadable = sorted(text for text, number in numbers.items() if number is None and split_values(text))
            values = values.map(numbers).astype(float)
        places = np.where(against, way + len(way_tags), way)
        segments = pd.DataFrame({"road": road, "value": values.to_numpy()[places], "mm": mm})
        lengths = segments.groupby(["road", "value"], as_index=False)["mm"].sum()
        longest = lengths.sort_values("mm", ascending=False, kind="stable").drop_duplicates("road")
        table[key] = longest.set_index("road")["value"]
        if unreadable:
            notes.append(f"{key}: {len(unreadable):,} values are no numbers and are unknown, such as {unreadable[0]!r}")
    exported = passthrough_columns(table, (), is_export=False)
    texts = (np.where(table[key].isna(), None, table[key].astype(str)) for key in keys)
    inputs = {MODEL_COLUMN_PREFIX + key: pa.array(text, pa.string()) for key, text in zip(keys, texts, strict=True)}
    return inputs | exported, notes
