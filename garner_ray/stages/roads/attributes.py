"""Parses a road's tags into typed attributes, and encodes those as X, the paper's attribute matrix."""

import re
from collections.abc import Callable
from statistics import fmean

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from garner_ray.arrays import Array
from garner_ray.geo.cells import ROAD_RESOLUTION, cells_at
from garner_ray.geo.lines import measure, road_lines
from garner_ray.stages.roads import HIGHWAY_CLASSES
from garner_ray.stages.roads.lines import MODEL_COLUMN_PREFIX, PASSTHROUGH_PREFIX

MAX_SPEED_KPH = 200
MAX_LANES = 20

_KPH_PER_UNIT = {"": 1.0, "km/h": 1.0, "kmh": 1.0, "kph": 1.0, "mph": 1.609344, "knots": 1.852}
_NO_VALUE = ("", "nan", "null", "<na>")
_NO = ("no", "false", "0", "0.0", "f", "n", "none")

# The bin edges lie between the usual limits, so that 30 km/h and 20 mph share a bin.
_SPEED_BIN_ENDS_KPH = (25, 35, 45, 55, 65, 85, 105)
_CATEGORIES: dict[str, tuple[object, ...]] = {
    "highway": (*HIGHWAY_CLASSES, "other"),
    "oneway": (False, True),
    "lanes": (None, 1, 2, 3, 4, 5, 6),
    "maxspeed_kph": (None, *(f"<={end}" for end in _SPEED_BIN_ENDS_KPH), f">{_SPEED_BIN_ENDS_KPH[-1]}"),
    "bridge": (True,),
    "tunnel": (True,),
    "junction": ("roundabout", "other"),
    "access": ("open", "destination", "restricted"),
}
VOCABULARY = (*(f"{name}={value}" for name, values in _CATEGORIES.items() for value in values), "log_length")


def split_values(text: str | None) -> list[str]:
    """Split a tag into its lower-case values. It may be written as `a;b`, `a|b` or `['a', 'b']`."""
    text = (text or "").strip().lower()
    separators = "[;|,]" if text.startswith("[") else "[;|]"
    values = (value.strip(" \t[]'\"") for value in re.split(separators, text))
    return [value for value in values if value not in _NO_VALUE]


def parse_highway(text: str | None) -> str | None:
    """Return the most important known road class in a tag, or else its first value in alphabetical order."""
    values = split_values(text)
    return next((name for name in HIGHWAY_CLASSES if name in values), min(values, default=None))


def _speed_kph(value: str) -> float | None:
    zone = re.fullmatch(r"[a-z]{2}:zone:?([0-9]{2})", value)
    if zone:
        return float(zone[1]) * _KPH_PER_UNIT["mph" if value[:2] in ("gb", "uk", "us") else ""]
    found = re.fullmatch(r"([0-9]{1,4}(?:[.,][0-9]+)?)\s*([a-z/]*)", value)
    if not found or found[2] not in _KPH_PER_UNIT:
        return None
    speed = float(found[1].replace(",", ".")) * _KPH_PER_UNIT[found[2]]
    return speed if 1 <= speed <= MAX_SPEED_KPH else None


def parse_maxspeed_kph(text: str | None) -> float | None:
    """Return the mean of a tag's distinct speed limits, or None if none is readable."""
    speeds = set(filter(None, map(_speed_kph, split_values(text))))
    return round(fmean(speeds), 1) if speeds else None


def parse_lanes(text: str | None) -> int | None:
    """Return the largest plausible lane count in a tag, or None if it has none."""
    counts = [int(float(value)) for value in split_values(text) if re.fullmatch(r"[0-9]{1,2}(\.[0-9]+)?", value)]
    return max((count for count in counts if 1 <= count <= MAX_LANES), default=None)


def parse_flag(text: str | None) -> bool:
    """Whether a `bridge` or `tunnel` tag holds for any part of the road. A kind, such as `viaduct`, means yes."""
    return any(value not in _NO for value in split_values(text))


def parse_junction(text: str | None) -> str | None:
    """Return `roundabout` or `other` for a `junction` tag, or None if it marks no junction."""
    values = set(split_values(text)) - set(_NO)
    if not values:
        return None
    return "roundabout" if values & {"roundabout", "circular"} else "other"


def parse_access(text: str | None) -> str | None:
    """Return an access tag's most restrictive value, as `restricted`, `destination` or `open`."""
    values = set(split_values(text)) - {"unknown"}
    if not values:
        return None
    open_values = {"yes", "permissive", "designated", "public"}
    if values - open_values - {"destination", "customers", "delivery"}:
        return "restricted"
    return "destination" if values - open_values else "open"


def _category(name: str, value: object) -> object:
    if name == "highway" and value is not None and value not in HIGHWAY_CLASSES:
        return "other"
    if name == "lanes" and isinstance(value, int):
        return min(value, 6)
    if name == "maxspeed_kph" and isinstance(value, float):
        return _CATEGORIES[name][1 + int(np.searchsorted(_SPEED_BIN_ENDS_KPH, value))]
    return value


def attribute_matrix(roads: pa.Table) -> Array:
    """Return X: a row of one-hot attributes and log length for each road, in the order of `VOCABULARY`."""
    blocks = []
    for name, categories in _CATEGORIES.items():
        encoded = roads[name].combine_chunks().dictionary_encode(null_encoding="encode")
        found = [_category(name, value) for value in encoded.dictionary.to_pylist()]
        one_hot = np.array([[value == category for category in categories] for value in found])
        blocks.append(one_hot[encoded.indices.to_numpy()])
    # Fixed constants, not the city's statistics, so that a model carries over to other cities.
    log_length = np.log((roads["length_m"].to_numpy() + 1) / 100)
    return np.column_stack([*blocks, log_length]).astype(np.float32)


def _parse(column: pa.ChunkedArray, parser: Callable[[str | None], object], kind: pa.DataType) -> pa.Array:
    encoded = column.combine_chunks().dictionary_encode(null_encoding="encode")
    return pa.array([parser(text) for text in encoded.dictionary.to_pylist()], kind).take(encoded.indices)


def parse_attributes(raw: pa.Table) -> pa.Table:
    """Parse the roads' text tags into typed columns, and add each road's length and H3 cell."""
    length_m, lon, lat = measure(road_lines(raw))
    columns = {name: raw[name] for name in ("road_id", "u", "v", "name")} | {
        "highway": _parse(raw["highway"], parse_highway, pa.string()),
        "oneway": raw["oneway"],
        "lanes": _parse(raw["lanes"], parse_lanes, pa.int32()),
        "maxspeed_kph": _parse(raw["maxspeed"], parse_maxspeed_kph, pa.float64()),
        "bridge": _parse(raw["bridge"], parse_flag, pa.bool_()),
        "tunnel": _parse(raw["tunnel"], parse_flag, pa.bool_()),
        "junction": _parse(raw["junction"], parse_junction, pa.string()),
        "access": _parse(raw["access"], parse_access, pa.string()),
        "length_m": length_m,
    }
    copied = [name for name in ("osm_way_ids", "geometry", "start", "end", "attributes") if name in raw.column_names]
    copied += [name for name in raw.column_names if name.startswith((MODEL_COLUMN_PREFIX, PASSTHROUGH_PREFIX))]
    columns |= {name: raw[name] for name in copied} | {"cell": cells_at(lon=lon, lat=lat, resolution=ROAD_RESOLUTION)}
    for tag, parsed in (("lanes", "lanes"), ("maxspeed", "maxspeed_kph")):
        columns[f"unreadable_{tag}"] = pc.and_(pc.is_valid(raw[tag]), pc.is_null(columns[parsed]))
    return pa.table(columns)
