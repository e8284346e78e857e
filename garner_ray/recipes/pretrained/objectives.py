"""What the network reads and what it learns to predict: each input's group, and the targets with their weights."""

from collections.abc import Mapping, Sequence

import numpy as np

from garner_ray.arrays import Array
from garner_ray.columns.named import leaks_road_class
from garner_ray.recipes.inputs import TAG_TARGETS
from garner_ray.recipes.pretrained.network import GROUPS, NO_GROUP, NetworkShape

TRAITS = ("class", "lanes", "speed", "rules")
"""The first targets, each from the group of its name: the class's rank, lanes each way, speed limit and one-way."""
PHOTO_TARGETS = 16

# The rank of a class is the log of a speed that is usual for it, in km/h.
_CLASS_KPH = {
    "motorway": 90, "trunk": 70, "primary": 55, "secondary": 47, "tertiary": 40, "motorway_link": 50, "trunk_link": 45,
    "primary_link": 40, "secondary_link": 35, "tertiary_link": 35, "unclassified": 32, "busway": 30, "residential": 26,
    "living_street": 20, "service": 16,
}  # fmt: skip
_PATH_KPH = 10
_CLASS_PREFIX = "attributes.highway="
# About the standard deviation of a trait or a tag within a city. Dividing by it weighs them like the scaled inputs.
_USUAL_DEVIATION = 0.35
_TRAIT_WEIGHTS = (1, 1, 1.5, 0.5)
# The total weight in the loss of all the targets of each kind.
_WEIGHTS = {"shape": 2, "network": 2, "surroundings": 6, "tags": 8, "photos": 3}
# A target that has its lowest value on all but this share of the roads is taken to be unmapped in that city.
_MIN_MAPPED_SHARE = 0.03


def group_of(key: str) -> str:
    """Return the group of an input, given its key in the scaling, such as `road/attributes.lanes`."""
    form, _, name = key.partition("/")
    if name.startswith(_CLASS_PREFIX) or leaks_road_class(name):
        return "class"
    if name.startswith(("attributes.lanes", "attributes.maxspeed")):
        return "lanes" if "lanes" in name else "speed"
    if name.startswith("surroundings."):
        return "surroundings"
    if "oneway" in name or (name.startswith("attributes.") and name != "attributes.length_m"):
        return "rules"
    return "shape" if form == "road" else "network"


def shape_of(road_keys: Sequence[str], area_keys: Sequence[str]) -> NetworkShape:
    """Return the shape of a network with these inputs. Its targets are in the order in which `targets` gives them."""
    groups = [group_of(key) for key in (*road_keys, *area_keys)]
    kinds = [group for group in groups if group not in TRAITS]
    kinds += ["tags"] * len(TAG_TARGETS) + ["photos"] * PHOTO_TARGETS
    numbers = [GROUPS.index(group) for group in groups]
    return NetworkShape(
        road_groups=numbers[: len(road_keys)],
        area_groups=numbers[len(road_keys) :],
        target_groups=[GROUPS.index(kind) if kind in GROUPS else NO_GROUP for kind in (*TRAITS, *kinds)],
        target_weights=[*_TRAIT_WEIGHTS, *(_WEIGHTS[kind] / kinds.count(kind) for kind in kinds)],
    )


def traits(raw: Mapping[str, Array], roads: int) -> Array:
    """Return each road's `TRAITS` from its unscaled inputs, with NaN where one is unknown or withheld."""
    unknown = np.full(roads, np.nan)
    rank = np.full(roads, np.nan)
    for name, values in raw.items():
        if name.startswith(_CLASS_PREFIX):
            rank[values > 0] = np.log(_CLASS_KPH.get(name.removeprefix(_CLASS_PREFIX), _PATH_KPH))
    oneway = raw.get("attributes.oneway=True", unknown)
    lanes = np.log(raw.get("attributes.lanes", unknown) / np.where(oneway > 0, 1, 2))
    return np.column_stack([rank, lanes, np.log(raw.get("attributes.maxspeed_kph", unknown)), oneway])


def known_groups(raw: Mapping[str, Array], road_traits: Array, keys: Sequence[str]) -> list[str]:
    """Return the groups that say anything about these roads. A map with no one-way street is taken to lack `rules`."""
    has_trait = np.append(~np.isnan(road_traits[:, :-1]).all(axis=0), (road_traits[:, -1] > 0).any())
    others = {group_of(key) for key in keys if key.partition("/")[2] in raw} - set(TRAITS)
    return sorted(others | {name for name, is_known in zip(TRAITS, has_trait, strict=True) if is_known})


def targets(shape: NetworkShape, road_traits: Array, scaled: Array, tags: Array, photos: Array) -> Array:
    """Return the targets of some roads of one city. `scaled` has their own inputs, and then those of their area."""
    is_target = [GROUPS[group] not in TRAITS for group in (*shape.road_groups, *shape.area_groups)]
    found = np.hstack([road_traits / _USUAL_DEVIATION, scaled[:, is_target], tags / _USUAL_DEVIATION, photos])
    is_known = ~np.isnan(found)
    is_above_lowest = found > found.min(axis=0, initial=np.inf, where=is_known)
    is_unmapped = is_above_lowest.sum(axis=0) <= _MIN_MAPPED_SHARE * is_known.sum(axis=0)
    found[:, is_unmapped] = np.nan
    return found
