"""A city's named inputs on one scale, to say what sets roads apart and in what they agree or differ."""

import re
from collections.abc import Iterator
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from garner_ray import asinh
from garner_ray.analysis.embedded import EmbeddedCity
from garner_ray.analysis.wording import Wording, number_text, wording
from garner_ray.arrays import Array

# These repeat another column, or say where a road is and not what it is like.
_NOT_TRAITS = re.compile(r"position\.|attributes\.(lanes=|maxspeed_kph=|oneway=False|access=open)")
# Nobody can picture these. They are named only where asked for, and in the reasons for a prediction.
_OBSCURE = re.compile(r"structure\.(links|least_turn|degree|closeness_200deg|betweenness_200deg|\w+_angle)")
MAX_DEVIATIONS = 3
# Two roads agree if both lie this many standard deviations to one side, and differ if twice as far apart.
NOTABLE = 0.5
_SAMPLE_ROADS = 20_000
_NUMBERS = ("lanes", "maxspeed_kph", "length_m", "oneway", "bridge", "tunnel")
_WORDS = ("highway", "junction", "access")


def named_inputs(city: EmbeddedCity) -> pd.DataFrame:
    """Return the city's table of inputs or, for a recipe that has none, the roads' attributes as numeric columns."""
    if city.inputs is not None:
        return city.inputs
    roads = city.roads
    frame = pd.concat([roads[list(_NUMBERS)], pd.get_dummies(roads[list(_WORDS)], prefix_sep="=")], axis=1)
    return frame.astype(np.float32).add_prefix("attributes.")


class Traits:
    """The inputs that describe what a road is like, as standard scores and in words. A `trait` is a column's index."""

    def __init__(self, inputs: pd.DataFrame, scale_of: "Traits | None" = None) -> None:
        """Scale the inputs by their own spread, or as `scale_of` does, which has the same columns."""
        own_names = [name for name in inputs if not _NOT_TRAITS.match(name)]
        self.names: list[str] = scale_of.names if scale_of else own_names
        self.values: Array = inputs.reindex(columns=self.names).to_numpy(np.float32)
        self._scale: tuple[Array, Array, Array] = scale_of._scale if scale_of else self._fit_scale()
        self.wordings: list[Wording] = list(map(wording, self.names))

    def _fit_scale(self) -> tuple[Array, Array, Array]:
        """Return each trait's unit for asinh, and its mean and standard deviation after asinh."""
        sample = self.values[:: len(self.values) // _SAMPLE_ROADS + 1].astype(np.float64)
        unit = asinh.mean_magnitude(sample)
        unit[unit == 0] = 1
        mean, deviation = asinh.moments(sample, unit)
        deviation = np.where(deviation > 1e-6, deviation, 1)
        return unit.astype(np.float32), mean.astype(np.float32), deviation.astype(np.float32)

    def scaled(self, rows: Array | slice = slice(None)) -> Array:
        """Return standard scores, after asinh has compressed long tails. An unknown value stays NaN."""
        return asinh.standardised(self.values[rows], *self._scale).clip(-MAX_DEVIATIONS, MAX_DEVIATIONS)

    @cached_property
    def is_flag(self) -> Array:
        """Whether each trait is something that a road has or has not."""
        is_binary = ((self.values == 0) | (self.values == 1) | np.isnan(self.values)).all(axis=0)
        return np.asarray(is_binary & [" within " not in one.text and "lanes" not in one.text for one in self.wordings])

    @cached_property
    def is_plain(self) -> Array:
        """Whether each trait is one that a reader can picture, unlike a centrality by angle."""
        return np.array([not _OBSCURE.match(name) for name in self.names], dtype=bool)

    def strongest(self, strengths: Array, count: int, least: float) -> list[int]:
        """Return the plain traits of the highest strength above `least`, with one for each family."""
        found: dict[str, int] = {}
        for trait in np.argsort(-np.nan_to_num(strengths, nan=-np.inf), kind="stable").tolist():
            if len(found) == count or not strengths[trait] > least:
                break
            if self.is_plain[trait]:
                found.setdefault(self.wordings[trait].family, trait)
        return list(found.values())

    def value_text(self, trait: int, value: float) -> str:
        """Return a trait's value in words: `yes` or `no`, a number with its unit, or `unknown`."""
        if self.is_flag[trait] and value in (0, 1):
            return "yes" if value else "no"
        unit = "" if np.isnan(value) else self.wordings[trait].unit
        return f"{number_text(value)} {unit}".strip()

    def level_text(self, trait: int, score: float) -> str:
        """Return such words as `few shops nearby`, for a standard score above or below 0."""
        words = self.wordings[trait]
        low, high = (f"not {words.text}", words.text) if self.is_flag[trait] else words.levels
        return high if score > 0 else low

    def for_page(self, trait: int) -> dict[str, Any]:
        """Return what the report's script needs to say, as `likeness` does, in what two roads agree."""
        scale = [float(part[trait]) for part in self._scale]
        levels = [self.level_text(trait, side) for side in (-1, 1)]
        return {"key": self.names[trait], "family": self.wordings[trait].family, "scale": scale, "levels": levels}

    def _compared(self, first: int, second: int, count: int) -> Iterator[tuple[str, int, float]]:
        """Yield `agree` or `differ`, a trait and the first road's score in it: up to `count` traits of each kind."""
        one, other = self.scaled(np.array([first, second]))
        apart = np.abs(one - other)
        shared = np.minimum(np.abs(one), np.abs(other)) * (one * other > 0) - apart / 2
        agreeing = self.strongest(np.where(self.is_flag & (one < 0), 0, shared), count, NOTABLE)
        yield from (("agree", trait, one[trait]) for trait in agreeing)
        yield from (("differ", trait, one[trait]) for trait in self.strongest(apart, count, 2 * NOTABLE))

    def compare(self, first: int, second: int, count: int = 5) -> pd.DataFrame:
        """Return the traits in which two roads are both unusual in the same way, and those in which they are unlike."""
        rows = []
        for verdict, trait, score in self._compared(first, second, count):
            text = self.level_text(trait, score) if verdict == "agree" else self.wordings[trait].text
            rows.append((verdict, self.names[trait], text, *self.values[[first, second], trait].tolist()))
        return pd.DataFrame(rows, columns=["verdict", "input", "description", "first", "second"])

    def change_text(self, trait: int, before: float, after: float, joint: str) -> str:
        """Return a trait's name and two of its values, with the word or the sign `joint` between them."""
        return f"{self.wordings[trait].text}: {self.value_text(trait, before)} {joint} {self.value_text(trait, after)}"

    def likeness(self, first: int, second: int, count: int = 3) -> dict[str, str]:
        """Return in what two roads `agree` and `differ`, as one line of text for each."""
        found: dict[str, list[str]] = {"agree": [], "differ": []}
        for verdict, trait, score in self._compared(first, second, count):
            there, here = self.values[[first, second], trait]
            if verdict == "agree":
                found[verdict].append(self.level_text(trait, score))
            else:
                found[verdict].append(self.change_text(trait, here, there, "against"))
        return {verdict: "; ".join(texts) for verdict, texts in found.items()}
