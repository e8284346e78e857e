"""A summary of a city's inputs, and the one test of whether two cities, or two versions of a city, have like ones.

Models, predictors and comparisons all depend on it: a vector means the same only if it was made from the same kinds
of thing, in the same units.
"""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pandas as pd
from pydantic import BaseModel

from garner_ray.columns.named import Columns
from garner_ray.store.city import CityStore
from garner_ray.store.manifest import Shards

BUILT_IN_KINDS = ("attributes", "structure", "surroundings", "photos", "phrases", "position")
"""The kinds of input that are the same in every city. Any other is the user's own: a layer, or `columns`."""
_PATH_CLASSES = ("footway", "path", "steps", "pedestrian", "cycleway")
_BUILT_AREA = "surroundings.built_m2_200m"
_OF_BUILDINGS = ("buildings", "built", "upper_floors", "homes", "workplaces")
_OTHER_SURROUNDINGS = re.compile(rf"surroundings\.(?!{'|'.join(_OF_BUILDINGS)}).*_600m")


class _Source(NamedTuple):
    """Something that a map may have or lack as a whole."""

    words: str
    """The end of a sentence that starts "20% of the roads", such as "have photos"."""
    without: tuple[str, ...]
    """The names that `--without` takes to withhold it."""
    least_share: float = 0.15
    ratio: float = 3
    """Two maps differ in it if one has it on `least_share` of its roads, and on this many times the other's share."""


# Cities really differ in their mix of classes and of one-way streets, so only a near absence of those counts.
_SOURCES = {
    "highway": _Source("are of another class than the commonest", ("highway",), 0.05, 50),
    "oneway": _Source("are one-way", ("oneway",), 0.03, 50),
    "lanes": _Source("have lane counts", ("lanes",)),
    "maxspeed_kph": _Source("have speed limits", ("maxspeed",)),
    "buildings": _Source("have buildings nearby", _OF_BUILDINGS),
    "surroundings": _Source("have shops, parks or the like nearby", ("surroundings",)),
    "structure": _Source("have inputs from the network's structure", ("structure",)),
    "position": _Source("have their position as an input", ("position",)),
    "photos": _Source("have photos", ("photos",)),
    "paths": _Source("are paths for walking or cycling", ()),
}
_SAMPLED_ROADS = 20_000
# A column of the user's, or one of its classes, differs as a source does, with these limits.
_COLUMN_SHARE = 0.05
_COLUMN_RATIO = 10
# A column is in another unit if its values are this many times as large. Cities really differ more than versions do.
_SIZE_RATIO_IN_ONE_PLACE = 5
_SIZE_RATIO_BETWEEN_PLACES = 30
_LEAST_BUILT_M2 = 500
# Models cut values off five standard deviations from the mean, which is about twice the range of the middle 80%.
_MAX_SHIFT_IN_RANGES = 2


class ColumnProfile(BaseModel, frozen=True):
    """Summary statistics of one input column, over a sample of roads."""

    varies: bool
    share: float
    """The share of the roads whose value is known and not 0."""
    size: float
    """The upper quartile of those values' magnitudes."""
    low: float
    middle: float
    high: float
    """With `low` and `middle`, the quantiles at 10%, 50% and 90% of the known values."""

    @classmethod
    def of(cls, sample: pd.Series, *, varies: bool) -> "ColumnProfile":
        """Summarise a sample of a column. `varies` says whether the whole column has more than one value."""
        known = sample.dropna().to_numpy(float)
        magnitudes = np.abs(known[known != 0])
        size = np.quantile(magnitudes, 0.75) if len(magnitudes) else 0
        low, middle, high = np.quantile(known, [0.1, 0.5, 0.9]) if len(known) else (0, 0, 0)
        return cls(varies=varies, share=len(magnitudes) / len(sample), size=size, low=low, middle=middle, high=high)


_ABSENT = ColumnProfile(varies=False, share=0, size=0, low=0, middle=0, high=0)


class InputProfile(BaseModel, frozen=True):
    """A summary of a city's inputs that is small enough to store with a model or a predictor."""

    network: str
    """Which ways were kept: the `roads.network` setting."""
    kinds: list[str]
    coverage: dict[str, float]
    """For each of `_SOURCES`, the share of the roads that have it. It is 0 for one that is withheld."""
    built_m2: float
    """The mean area of the buildings near a road."""
    columns: dict[str, ColumnProfile]
    """The user's own columns: those of layers, and of `--road-column`."""


def _sampled(city: CityStore, shards: Shards, names: list[str]) -> tuple[pd.DataFrame, pd.Series]:
    """Return a sample of some columns, and whether each varies anywhere. One shard at a time is in memory."""
    stride = sum(file.rows for file in shards) // _SAMPLED_ROADS + 1
    samples = []
    extremes = []
    for file in shards:
        frame = city.read_table(file, names).to_pandas()
        samples.append(frame[::stride])
        numbers = frame.select_dtypes("number")
        extremes += [numbers.min(), numbers.max()]
    return pd.concat(samples, ignore_index=True), pd.DataFrame(extremes).nunique() > 1


def _vector_profiles(city: CityStore, roads: Shards, part: Columns) -> dict[str, ColumnProfile]:
    """Summarise each value of a user's vector, over a sample of roads."""
    stride = sum(file.rows for file in roads) // _SAMPLED_ROADS + 1
    rows = np.vstack([part.read(city, shard, file.rows)[::stride].copy() for shard, file in enumerate(roads)])
    sample = pd.DataFrame(rows, columns=part.names)
    return {name: ColumnProfile.of(column, varies=column.nunique() > 1) for name, column in sample.items()}


def _attribute_coverage(roads: pd.DataFrame) -> dict[str, float]:
    return {
        "highway": 1 - roads["highway"].value_counts(normalize=True, dropna=False).max(),
        "oneway": roads["oneway"].mean(),
        "lanes": roads["lanes"].notna().mean(),
        "maxspeed_kph": roads["maxspeed_kph"].notna().mean(),
    }


def profile_inputs(
    city: CityStore, roads: Shards, columns: Sequence[Columns], pooled: Shards | None, network: str
) -> InputProfile:
    """Summarise a city's inputs. Without `columns`, they are the roads' attributes and any `pooled` photos."""
    attributes, _ = _sampled(city, roads, ["highway", "oneway", "lanes", "maxspeed_kph"])
    kinds = {part.kind for part in columns} - {"phrases"}
    if not kinds:
        kinds = {"attributes", "photos"} if pooled else {"attributes"}
    coverage = dict.fromkeys(_SOURCES, 0.0)
    given = {name.partition("=")[0] for part in columns for name in part.names}
    for name, share in _attribute_coverage(attributes).items():
        if not columns or f"attributes.{name}" in given:
            coverage[name] = share
    coverage["paths"] = attributes["highway"].isin(_PATH_CLASSES).mean()
    coverage |= dict.fromkeys(kinds & {"structure", "position"}, 1.0)
    if pooled and "photos" in kinds:
        coverage["photos"] = sum(file.rows for file in pooled) / sum(file.rows for file in roads)
    own: dict[str, ColumnProfile] = {}
    built_m2 = 0.0
    for part in columns:
        if part.kind == "surroundings":
            others = list(filter(_OTHER_SURROUNDINGS.fullmatch, part.names))
            names = [name for name in part.names if name in others or name == _BUILT_AREA]
            if not names:
                continue
            sample, _ = _sampled(city, part.shards, names)
            coverage["surroundings"] = (sample[others] > 0).any(axis=1).mean()
            if _BUILT_AREA in sample:
                coverage["buildings"] = (sample[_BUILT_AREA] > 0).mean()
                built_m2 = sample[_BUILT_AREA].mean()
        elif part.kind not in BUILT_IN_KINDS and part.form == "vector":
            own |= _vector_profiles(city, roads, part)
        elif part.kind not in BUILT_IN_KINDS:
            sample, varies = _sampled(city, part.shards, part.names)
            own |= {name: ColumnProfile.of(sample[name], varies=bool(varies[name])) for name in part.names}
    return InputProfile(network=network, kinds=sorted(kinds), coverage=coverage, built_m2=built_m2, columns=own)


@dataclass(frozen=True)
class Difference:
    """One way in which two sets of inputs are unlike, and how to remove it."""

    text: str
    """The difference in words, with the first side's figure before the second's."""
    without: tuple[str, ...]
    """The inputs that both sides must do without to be alike in this. Empty if withholding cannot mend it."""


def _are_apart(first: float, second: float, least: float, ratio: float) -> bool:
    """Whether the larger value is at least `least`, and more than `ratio` times the smaller."""
    return max(first, second) >= least and max(first, second) > ratio * min(first, second)


def _source_differences(first: InputProfile, second: InputProfile) -> Iterator[Difference]:
    if first.network != second.network:
        yield Difference(f"the network is {first.network}, against {second.network}", ())
    for name, source in _SOURCES.items():
        shares = first.coverage[name], second.coverage[name]
        is_absent_from_one = name == "photos" and min(shares) == 0 < max(shares)
        if is_absent_from_one or _are_apart(*shares, source.least_share, source.ratio):
            yield Difference(f"{shares[0]:.0%} of the roads {source.words}, against {shares[1]:.0%}", source.without)


def _column_difference(first: ColumnProfile, second: ColumnProfile, *, same_place: bool) -> str | None:
    if _are_apart(first.share, second.share, _COLUMN_SHARE, _COLUMN_RATIO):
        return f"has a value on {first.share:.0%} of the roads, against {second.share:.0%}"
    ratio = _SIZE_RATIO_IN_ONE_PLACE if same_place else _SIZE_RATIO_BETWEEN_PLACES
    if first.size and second.size and _are_apart(first.size, second.size, 0, ratio):
        return f"has values of about {first.size:.3g}, against {second.size:.3g}"
    widest = max(first.high - first.low, second.high - second.low)
    if same_place and 0 < _MAX_SHIFT_IN_RANGES * widest < abs(first.middle - second.middle):
        return f"has a median of {first.middle:.6g}, against {second.middle:.6g}"
    return None


def _varying_inputs(profile: InputProfile) -> set[str]:
    """Return the user's inputs that vary. The classes of a column, such as `columns.surface=gravel`, are one input."""
    return {name.partition("=")[0] for name, column in profile.columns.items() if column.varies}


def _own_differences(
    first: InputProfile, second: InputProfile, names: Iterable[str], *, same_place: bool
) -> Iterator[Difference]:
    varying = [_varying_inputs(first), _varying_inputs(second)]
    for name in names:
        stem = name.partition("=")[0]
        one = first.columns.get(name, _ABSENT)
        other = second.columns.get(name, _ABSENT)
        text = None
        if (stem in varying[0]) != (stem in varying[1]):
            states = ["varies" if stem in side else "is absent or the same on every road" for side in varying]
            text = f"{stem} {states[0]}, and in the other it {states[1]}"
        elif stem in varying[0] and "=" not in name:
            found = _column_difference(one, other, same_place=same_place)
            text = f"{name} {found}" if found else None
        elif stem in varying[0] and _are_apart(one.share, other.share, _COLUMN_SHARE, _COLUMN_RATIO):
            text = f"{name} holds for {one.share:.0%} of the roads, against {other.share:.0%}"
        if text:
            kind = name.partition(".")[0]
            yield Difference(text, (stem if kind == "columns" else kind,))


def unseen_columns(city: InputProfile, fitted_to: InputProfile) -> list[Difference]:
    """Return the city's own columns that a model cannot read, as they are unlike those it was `fitted_to`.

    A column that the city has on far fewer roads, or not at all, does not count.
    """
    names = [
        name
        for name, column in city.columns.items()
        if column.varies and _COLUMN_RATIO * column.share >= fitted_to.columns.get(name, _ABSENT).share
    ]
    return list(_own_differences(city, fitted_to, names, same_place=False))


def names_to_withhold(found: Sequence[Difference]) -> list[str]:
    """Return the names for `--without` that remove the differences, less the parts of a kind that is named whole."""
    names = [name for difference in found for name in difference.without]
    return [name for name in names if not ("surroundings" in names and name in _OF_BUILDINGS)]


def differences(first: InputProfile, second: InputProfile, *, same_place: bool) -> list[Difference]:
    """Return what keeps two sets of inputs from being alike, with one entry for each source or input of the user's.

    1. They are of other networks, such as one for walking and one for driving.
    2. One has a source, such as buildings or speed limits, on far more of its roads.
    3. A column of the user's varies in only one, has other classes, or is in another unit.
    4. For two versions of the `same_place`: a column's values have moved out of their range, most buildings
       came or went, or a kind of input did.
    """
    found = list(_source_differences(first, second))
    found += _own_differences(first, second, first.columns | second.columns, same_place=same_place)
    if same_place:
        if _are_apart(first.built_m2, second.built_m2, _LEAST_BUILT_M2, _SIZE_RATIO_IN_ONE_PLACE):
            text = f"{first.built_m2:,.0f} m² are built near a road, against {second.built_m2:,.0f}"
            found.append(Difference(text, _OF_BUILDINGS))
        found += [Difference(f"only one has {kind}", (kind,)) for kind in sorted({*first.kinds} ^ {*second.kinds})]
    by_input: dict[tuple[str, ...], Difference] = {}
    for difference in found:
        by_input.setdefault(difference.without, difference)
    return list(by_input.values())
