"""A column of the map: each road's value, and the classes and colours of its legend."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd
from matplotlib import colormaps
from matplotlib.colors import LinearSegmentedColormap, to_hex

from garner_ray.arrays import Array
from garner_ray.report.packing import pack_integers, pack_json

# Okabe and Ito's colours, and then Paul Tol's. Both sets are made for colour-blind readers.
CLASS_COLOURS = (
    "#0072b2", "#e69f00", "#009e73", "#cc79a7", "#d55e00", "#56b4e9", "#332288", "#999933", "#882255", "#222222",
)  # fmt: skip
FAINT = "#b9bcc0"
"""The colour of a class that is only the background to the others, which are drawn over it."""
_OTHER_COLOUR = "#8d8d8d"
# The ends of each scale are dark enough for a thin line on a pale map, and so is the middle of the diverging one.
_RISING = LinearSegmentedColormap.from_list("rising", colormaps["inferno"](np.linspace(0.8, 0.06, 32)))
_DIVERGING = LinearSegmentedColormap.from_list("diverging", ["#08306b", "#4292c6", "#b5b0a8", "#e8822e", "#8c2400"])
_NUMBER_CLASSES = 7


@dataclass(frozen=True)
class Column:
    """One value for each road, which can colour the map or appear on a street's card."""

    key: str
    """The name by which the script and `--colour-by` know it."""
    title: str
    values: pd.Series
    """One for each road, in their order."""
    group: str = ""
    """Its heading in the list of colourings. A column without one is only for a street's card."""
    unit: str = ""
    note: str = ""
    """A sentence for the legend."""
    colours: dict[Any, str] = field(default_factory=dict)
    """For classes, each one's colour in the legend's order. By default the commonest take `CLASS_COLOURS`."""
    captions: dict[Any, str] = field(default_factory=dict)
    """For classes, what the legend and the card say beside each."""
    digits: int = 4
    """The significant digits that numbers keep."""
    is_on_card: bool = False
    blank: str = "unknown"
    """What the legend calls a road without a value."""

    @property
    def has_numbers(self) -> bool:
        """Whether the values are shown on a scale of numbers, and not as classes."""
        kinds = pd.api.types
        return not self.colours and kinds.is_numeric_dtype(self.values) and not kinds.is_bool_dtype(self.values)

    def packed(self) -> dict[str, Any]:
        """Return the column for the page: its distinct values, and each road's place among them from 1, or else 0."""
        distinct: list[Any]
        if self.has_numbers:
            numbers = self.values.to_numpy(float, na_value=np.nan)
            finite = np.where(np.isfinite(numbers), numbers, np.nan)
            codes, found = pd.factorize(_rounded(finite, self.digits), sort=True)
            distinct = [float(f"{one:.15g}") for one in found]
            legend = _number_legend(np.array(distinct), np.bincount(codes + 1)[1:])
        else:
            codes, found = pd.factorize(self.values)
            distinct = [_class_text(one) for one in found]
            legend = self._class_legend(list(found), distinct, np.bincount(codes + 1)[1:]) if self.group else {}
        return {
            "key": self.key,
            "title": self.title,
            "group": self.group,
            "unit": self.unit,
            "note": self.note,
            "blank": self.blank,
            "faint": FAINT,
            "distinct": pack_json(distinct),
            "codes": pack_integers(codes + 1),
            **legend,
            "hasNumbers": self.has_numbers,
            "isOnCard": self.is_on_card,
        }

    def _class_legend(self, found: list[Any], texts: list[str], counts: Array) -> dict[str, Any]:
        """Return the legend's `classes` and `palette`, given the distinct values, their texts and their counts."""
        commonest = (found[place] for place in np.argsort(-counts, kind="stable"))
        colours = self.colours or dict(zip(commonest, CLASS_COLOURS, strict=False))
        text_of = dict(zip(found, texts, strict=True))
        classes: list[dict[str, str | None]] = [
            {"value": text_of[one], "colour": colour, "caption": self.captions.get(one, "")}
            for one, colour in colours.items()
            if one in text_of
        ]
        if len(classes) < len(found):  # One last class holds all those that have no colour of their own.
            classes.append({"value": None, "colour": _OTHER_COLOUR, "caption": ""})
        return {"classes": classes, "palette": list(colours.values())}


def _class_text(value: object) -> str:
    if isinstance(value, bool | np.bool_):
        return "yes" if value else "no"
    return str(value)


def _rounded(numbers: Array, digits: int) -> Array:
    """Round to significant digits, which compress far better. Whole numbers, such as years and counts, stay exact."""
    if (numbers == np.round(numbers))[~np.isnan(numbers)].all():
        return numbers
    with np.errstate(divide="ignore"):
        step = 10.0 ** (np.floor(np.log10(np.abs(numbers))).clip(-300) - digits + 1)
    return np.asarray(np.round(numbers / step) * step + 0)


def _quantile_breaks(distinct: Array, counts: Array) -> Array:
    """Return breaks between classes of about equal size, with as few digits as keep them apart."""
    # A value that most roads have, such as no shops, takes one class and leaves the others to the rest.
    weights = counts.clip(max=max((counts.sum() - counts.max()) / (_NUMBER_CLASSES - 1), 1))
    shares = np.linspace(0, 1, _NUMBER_CLASSES + 1)[1:-1]
    last_of_classes = np.searchsorted(np.cumsum(weights), shares * weights.sum()).clip(max=len(distinct) - 2)
    exact = distinct[last_of_classes + 1]
    rounded = (np.unique([float(f"{one:.{digits}g}") for one in exact]) for digits in range(2, 16))
    breaks = next(one for one in rounded if len(one) == len(set(exact)) and one[0] > distinct[0])
    return np.asarray(breaks[breaks <= distinct[-1]])


def _number_legend(distinct: Array, counts: Array) -> dict[str, Any]:
    """Return the `breaks` between classes that hold about as many roads each, and the classes' `colours`."""
    if not len(distinct):
        return {"breaks": [], "colours": [], "isStepped": False}
    low, high = np.quantile(distinct, [0.1, 0.9], weights=counts, method="inverted_cdf")
    is_signed = low < 0 < high and 0.2 < -low / high < 5
    is_stepped = len(distinct) <= _NUMBER_CLASSES
    if is_stepped:
        breaks = distinct[1:]
    elif is_signed:
        sizes = np.quantile(np.abs(distinct), [0.25, 0.55, 0.85], weights=counts, method="inverted_cdf")
        breaks = np.unique([side * float(f"{size:.2g}") for size in sizes for side in (-1, 1) if size])
    else:
        breaks = _quantile_breaks(distinct, counts)
    scale = _DIVERGING if is_signed else _RISING
    colours = [to_hex(scale(at)) for at in np.linspace(0, 1, len(breaks) + 1)]
    if not is_stepped and distinct[0] == 0 and breaks[0] <= distinct[1]:  # Roads with none at all are the background.
        colours = [FAINT, *(to_hex(scale(at)) for at in np.linspace(0, 1, len(breaks)))]
    return {"breaks": breaks.tolist(), "colours": colours, "isStepped": bool(is_stepped)}
