"""Which ways belong to a network, and in which direction they may be travelled."""

import re
from collections.abc import Callable
from functools import cache

from garner_ray.roads.settings import Network

_NOT_A_ROAD = "abandoned|bus_guideway|construction|no|planned|platform|proposed|raceway|razed|rest_area|services"
_ALWAYS = {"area": "yes", "access": "private"}
# A way is left out when a tag contains one of these words. They select what OSMnx's network types do.
_LEFT_OUT: dict[Network, dict[str, str]] = {
    "drive": {
        "highway": f"{_NOT_A_ROAD}|bridleway|corridor|cycleway|elevator|escalator|footway|path|pedestrian"
        "|service|steps|track",
        "motor_vehicle": "no",
        "motorcar": "no",
        "service": "alley|driveway|emergency_access|parking|private",
    },
    "walk": {
        "highway": f"{_NOT_A_ROAD}|cycleway|motor",
        "foot": "no",
        "service": "private",
        **dict.fromkeys(("sidewalk", "sidewalk:both", "sidewalk:left", "sidewalk:right"), "separate"),
    },
    "bike": {
        "highway": f"{_NOT_A_ROAD}|corridor|elevator|escalator|footway|motor|steps",
        "bicycle": "no",
        "service": "private",
    },
    "all": {"highway": _NOT_A_ROAD, "service": "private"},
}
_RULES = {network: list((rules | _ALWAYS).items()) for network, rules in _LEFT_OUT.items()}


@cache
def _contains(words: str, value: str) -> bool:
    return re.search(words, value) is not None


def belongs(tag: Callable[[str], str | None], network: Network) -> bool:
    return not any((value := tag(key)) and _contains(words, value) for key, words in _RULES[network])


def travel_direction(oneway: str | None, junction: str | None) -> int:
    """1 along the line only, -1 against it only, 0 both ways."""
    value = (oneway or "").strip().lower()
    if value in ("-1", "-1.0", "reverse", "t", "tf"):
        return -1
    if value in ("yes", "y", "true", "1", "1.0", "f", "ft"):
        return 1
    return int(junction == "roundabout" and value not in ("no", "false", "0"))
