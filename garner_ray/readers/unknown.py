"""The words and the numeric codes with which files say that a value is unknown."""

import shlex
from collections.abc import Collection, Mapping
from contextlib import suppress
from typing import Literal

import numpy as np

from garner_ray.arrays import Array

NO_CLASS = (
    r"#?n[/.]? ?a\.?|<na>|nan|[<(]?null[>)]?|\\n|unknown|missing|undefined|suppressed|withheld|no[ _]?data"
    r"|not (?:available|applicable|known|reported|recorded|stated)|#[a-z/0]+[!?]|#nv|#n/[db]|[-–—]+|\?+|\.+|…|\*+"
    r"|\((?:x|n|na|d|s)\)|k\. ?a\.|n\. ?d\.|n/d|s/d|unbekannt|inconnu|onbekend|desconocido|sin datos?|sem dados"
    r"|нет данных|н/д|不明|未知"
)
"""A pattern for the lower-case spellings of "unknown" in any column, with the US census's and spreadsheets' marks."""
NO_NUMBER = rf"{NO_CLASS}|none|unk|tbd|n[dcr]|n/[cr]|[nx:/]|\[[xcz]\]|[+-]?inf(?:inity)?"
"""The same for a column of numbers. In a column of classes, `none` or `N` may be a class."""
REAL_PREFIX = "not:"
"""Marks a declared value as real although it looks like a code, as in `not:999`."""

_CENSUS = -111_111_111.0 * np.array([2, 3, 5, 6, 8, 9])
# NumPy's, NetCDF's and GrADS's fill values, and the limits of float32 and float64.
_FILLS = np.array([1e20, 1e30, 9.96921e36, 9.99e33, 1e38, 3.4e38, 3.40282e38, 1.79769e308])
_NINES = 10.0 ** np.arange(2, 13) - 1
_DECIMAL_NINES = np.array([99.9, 99.99, 999.9, 999.99, 9999.9, 9999.99, 99999.9, 99999.99])
_INTEGER_LIMITS = np.array([2**15 - 1, 2**15, 2**16 - 1, 2**31 - 1, 2**31, 2**32 - 1])
_LARGE = np.concatenate([_NINES, _NINES[1:4] - 1, _DECIMAL_NINES, _DECIMAL_NINES.astype(np.float32), _INTEGER_LIMITS])
_SMALL = np.array([-1, -9])
_USUAL_CODES = np.concatenate([_LARGE, -_LARGE, _SMALL, [-777, -888, -997, -6666, -7777, -8888, -9997]])

_Verdict = Literal["unknown", "ambiguous", "real"]


def _is_among(values: Array, declared: Collection[str]) -> Array:
    """Whether each value is one of the declared numbers, or what a float32 column makes of one."""
    found = np.zeros(len(values), bool)
    for text in declared:
        with suppress(ValueError), np.errstate(over="ignore"):
            found |= (values == float(text)) | (values == float(np.float32(text)))
    return found


def _by_distance(code: float, others: Array) -> _Verdict:
    """Judge a usual code by how far it lies from the column's `others`, which are sorted."""
    if not len(others):
        return "unknown" if code <= -99 or code >= 9998 else "real"
    low = others[0]
    high = others[-1]
    if code in _SMALL:  # Also real temperatures and heights, so never unknown without the user's word.
        return "ambiguous" if low >= -10 * code or (code == -9 and 0 <= low < high <= 1) else "real"
    if code < 0:
        return "unknown" if code <= 10 * low else "ambiguous" if code <= 3 * low else "real"
    if code < 2 * high:
        return "real"
    gap_in_ranges = (code - high) / (high - low or abs(high) or 1)
    if gap_in_ranges >= (100 if code in (99, 998, 999) else 15):  # Counts have long tails, which can reach 999.
        return "unknown"
    return "ambiguous" if gap_in_ranges >= 5 or code >= 9998 else "real"


def find_codes(values: Array, declared: Collection[str]) -> tuple[list[float], list[float]]:
    """Return the values of a column that stand for "unknown", and those that may or may not.

    1. Declared codes, infinities, the US census's codes and the fill values of floats are unknown.
    2. A usual code, such as -999 or 9999, is unknown if it lies far outside the other values, and real if it lies
       among or near them. In between it is ambiguous, as it is if it is far commoner than any other value.
    """
    distinct, counts = np.unique(values[~np.isnan(values)], return_counts=True)
    is_real = _is_among(distinct, [text.removeprefix(REAL_PREFIX) for text in declared if text.startswith(REAL_PREFIX)])
    is_code = np.isin(distinct, _CENSUS) | np.isinf(distinct) | _is_among(distinct, declared)
    for fill in _FILLS:
        is_code |= np.isclose(abs(distinct), fill, rtol=1e-5)
    is_code &= ~is_real
    is_usual = np.isin(distinct, _USUAL_CODES) & ~is_code & ~is_real
    is_other = ~is_code & ~is_usual
    others = distinct[is_other]
    usual_count = counts[is_other & (distinct != 0)].max(initial=1)
    unknown = distinct[is_code].tolist()
    ambiguous = []
    for code, count in zip(distinct[is_usual].tolist(), counts[is_usual], strict=True):
        verdict = _by_distance(code, others)
        is_spike = len(others) >= 10 and count >= 10 * usual_count and (abs(code) >= 998 or code < 0 <= others[0])
        if verdict == "unknown":
            unknown.append(code)
        elif verdict == "ambiguous" or is_spike:
            ambiguous.append(code)
    return unknown, ambiguous


def code_text(code: float) -> str:
    """Return a code as a user would declare it: -999, and not -999.0."""
    return repr(code).removesuffix(".0")


def how_to_declare(option: str, code: str) -> str:
    """Return the words that declare `code`. `option` is what precedes it on a command line, such as `--unknown=`."""
    return option + shlex.quote(code)


def describe_unknown(counts: Mapping[str, int]) -> str:
    """Return the counts of the values that were taken for unknown, in words: `-999 (3), NA (1)`."""
    return ", ".join(f"{value} ({count:,})" for value, count in counts.items())
