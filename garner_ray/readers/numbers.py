"""Turns a column of a layer, a map or labels into numbers or classes, however its file writes them."""

from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass
from functools import partial
from typing import Literal

import numpy as np
import pandas as pd

from garner_ray.arrays import Array
from garner_ray.errors import GarnerError
from garner_ray.readers import columns
from garner_ray.readers.unknown import NO_CLASS, NO_NUMBER, REAL_PREFIX, code_text, find_codes, how_to_declare

DecimalMark = Literal[".", ",", "unclear", ""]
"""What a file shows of its decimal mark. It is empty if the file shows nothing, and a point is then assumed."""

# The models work in float32, where the square of a much larger value overflows.
LARGEST = 1e15
_TEXT = "string[pyarrow]"
_CURRENCY = r"(?:US|[ACRS]|NZ|HK|MX)?\$|[£€¥₹₩₽₺₪₫₱฿円元]|USD|EUR|GBP|CHF|CAD|AUD|JPY|kr\.?|zł|Kč"
_UNIT = r"%|‰|[kcm]?m[23]?|ft|mi|ha|sq ?ft|mph|kph|km/?h|m/s|° ?[CF]?|dB(?:\(?A\)?)?|kg|min|[μu]g/m3|pp[mb]"
_EXPONENT = r"(?:[eE][+-]?[0-9]{1,3})?"
_AMBIGUOUS = r"[+-]?[1-9][0-9]{0,2}[.,][0-9]{3}"
# The US census writes a median in its lowest band so. Any other trailing minus is an accountant's negative.
_CENSUS_LOWER_BOUNDS = {"2,500-": "2500", "10,000-": "10000", "1939-": "1939"}
_CELLS_AS_EVIDENCE = 2000


class NotANumberError(GarnerError):
    """A cell is text where a number was expected."""


def _as_text(column: pd.Series) -> pd.Series:
    return column.astype(_TEXT).str.strip().replace("", None).reset_index(drop=True)


def _is_spelled_unknown(text: pd.Series, spellings: str, declared: Collection[str]) -> Array:
    lower = text.str.lower()
    words = [word.lower() for word in declared]
    is_unknown = lower.str.fullmatch(f"(?:{spellings})").fillna(False) | lower.isin(words)
    return np.asarray(is_unknown & ~(REAL_PREFIX + lower).isin(words), bool)


def _bare(text: pd.Series) -> pd.Series:
    """Return numbers with only a sign, digits, points and commas: `($1 200.50)` becomes `-1200.50`."""
    text = text.str.normalize("NFKC").str.replace("[\u2212\u2013]", "-", regex=True).replace(_CENSUS_LOWER_BOUNDS)
    # A currency or a unit is dropped only if the column has no second one, which would need a conversion.
    currencies = text[text.str.contains(_CURRENCY)].str.extract(f"({_CURRENCY})")[0]
    if currencies.nunique() == 1:
        text = text.str.replace(currencies.iloc[0], "", regex=False).str.replace(r"^([-+(]?) +| +$", r"\1", regex=True)
    has_unit = text.str.contains(rf"[0-9)] ?(?:{_UNIT})$")
    if (has_unit | (text == "0")).all() and text.str.extract(f"({_UNIT})$")[0].nunique() == 1:
        text = text.str.replace(f" ?(?:{_UNIT})$", "", regex=True)
    text = text.str.replace(r"^(?:\(([0-9].*)\)|([0-9].*)-)$", r"-\1\2", regex=True)
    text = text.mask(text.str.fullmatch(r"[0-9]{1,3}(?:,[0-9]00)*\+"), text.str.replace("[,+]", "", regex=True))
    is_spaced = text.str.fullmatch("[+-]?[1-9][0-9]{0,2}(?:[ '\u2019][0-9]{3})+(?:[.,][0-9]+)?")
    return text.mask(is_spaced, text.str.replace("[ '\u2019]", "", regex=True))


def _floats(bare: pd.Series, decimal: str) -> Array:
    """Parse bare numbers with one decimal mark, and the other mark between thousands or India's lakhs."""
    group = "," if decimal == "." else "."
    plain = rf"(?:[0-9]+[{decimal}]?[0-9]*|[{decimal}][0-9]+){_EXPONENT}"
    lakhs = r"[1-9][0-9]?(?:,[0-9]{2})+,[0-9]{3}" if group == "," else "[0-9]"
    grouped = rf"(?:[1-9][0-9]{{0,2}}(?:[{group}][0-9]{{3}})+|{lakhs})"
    pattern = rf"[+-]?(?:{plain}|{grouped}(?:[{decimal}][0-9]+)?)"
    valid = bare.where(bare.str.fullmatch(pattern)).str.replace(group, "", regex=False).str.replace(",", ".")
    return np.asarray(valid.astype("float64[pyarrow]").to_numpy(float, na_value=np.nan))


def _marks_shown(with_point: Array, with_comma: Array) -> set[str]:
    """Return the decimal marks that some cell needs to be a number, as `1,5` and `1.234.567` need a comma."""
    needs = {".": ~np.isnan(with_point) & np.isnan(with_comma), ",": np.isnan(with_point) & ~np.isnan(with_comma)}
    return {mark for mark, cells in needs.items() if cells.any()}


def decimal_mark(frame: pd.DataFrame) -> DecimalMark:
    """Return the decimal mark that a table's columns of numbers agree on. It settles values such as `12.400`."""
    marks: set[str] = set()
    for name, column in frame.head(_CELLS_AS_EVIDENCE).select_dtypes(["object", "string"]).items():
        text = _as_text(column).dropna()
        if columns.plain_name(name) in (*columns.LON, *columns.LAT):  # Degrees have no thousands.
            marks |= {mark for mark in ".," if text.str.fullmatch(rf"-?[0-9]+[{mark}][0-9]+").any()}
        elif not columns.is_identifier(str(name)) and text.str.contains("[.,]").any():
            bare = _bare(text[~_is_spelled_unknown(text, NO_NUMBER, ())].drop_duplicates())
            with_point = _floats(bare, ".")
            with_comma = _floats(bare, ",")
            if not np.isnan(np.fmax(with_point, with_comma)).any():
                marks |= _marks_shown(with_point, with_comma)
    if len(marks) == 1:
        return "." if "." in marks else ","
    # Spreadsheets put semicolons between cells in the countries that put points between thousands.
    return "unclear" if not marks and frame.attrs.get("delimiter") == ";" else ""


def _settled_mark(text: pd.Series, bare: pd.Series, shown: set[str], of_file: DecimalMark) -> str | None:
    """Return the decimal mark for the column's cells such as `12.400`, or None if nothing settles it."""
    if shown:
        return min(shown) if len(shown) == 1 else None
    unsure = bare[bare.str.fullmatch(_AMBIGUOUS)]
    used = {mark for mark in ".," if unsure.str.contains(mark, regex=False).any()}
    is_english_money = text.str.match(r"[-(]?[$£¥₹]").any()
    if of_file in (".", ","):
        mark = of_file
    elif is_english_money or (used == {"."} and not of_file):
        mark = "."
    else:
        return None
    # No number format writes both 850 and 12.400, unless that mark stands between thousands.
    has_hundreds = (bare.str.fullmatch("[1-9][0-9]{2}") & (bare != "999")).any()
    looks_grouped = has_hundreds and (unsure.str.endswith("0").any() or len(unsure) >= 8)
    return None if mark in used and looks_grouped else mark


@dataclass(frozen=True)
class ParsedColumn:
    """A column's cells, sorted into numbers, other text, and spellings of an unknown value."""

    values: Array
    """Each cell's number, or NaN. Numeric codes for unknown are still among them."""
    words: Counter[str]
    """The cells that are neither numbers nor unknown."""
    unknown: Counter[str]
    """The cells that spell "unknown", such as `NA`."""
    declared: Collection[str] = ()
    ambiguous: str | None = None
    """A cell whose point or comma could mark decimals or thousands."""

    @property
    def count(self) -> int:
        """The count of cells that are numbers."""
        return int((~np.isnan(self.values)).sum())

    def numbers(self, where: str, option: str, *, above: float = -np.inf) -> tuple[Array, Counter[str]]:
        """Return the numbers, with NaN for unknown values, and the count of each such value.

        Raise an error for a word or an ambiguous value, unless that is a code of at most `above`, which the caller
        leaves out anyway. `where` names the column, and `option` is what declares a code on the command line.
        """
        declare = partial(how_to_declare, option)
        if self.words:
            word = next(iter(self.words))
            raise NotANumberError(
                f"{where} holds numbers, and also text: {word!r} is not a number. Write plain numbers in one unit, "
                f"or add {declare(word)} if it stands for an unknown value."
                if self.count
                else f"{where}: {word!r} is not a number. Write plain numbers in one unit."
            )
        if self.ambiguous:
            raise NotANumberError(
                f"{where}: in {self.ambiguous!r} the {'comma' if ',' in self.ambiguous else 'point'} could mark "
                "decimals or thousands. Save the numbers with no thousands separator, and any decimals with a point "
                "and four digits."
            )
        codes, suspects = find_codes(self.values, self.declared)
        suspects = [suspect for suspect in suspects if suspect > above]
        if suspects:
            suspect = code_text(suspects[0])
            raise GarnerError(
                f"{where}: {suspect} stands out from the other values, and may be a code for an unknown value. "
                f"If it is, add {declare(suspect)}. If it is a real value, add {declare(REAL_PREFIX + suspect)}."
            )
        values = np.where(np.isin(self.values, codes), np.nan, self.values)
        too_large = values[abs(values) > LARGEST].tolist()
        if too_large:
            value = too_large[0]
            raise GarnerError(
                f"{where}: {value:g} is beyond ±{LARGEST:g}. If it stands for an unknown value, add "
                f"{declare(code_text(value))}. Otherwise use a larger unit."
            )
        return values, self.unknown + Counter({code_text(code): int((self.values == code).sum()) for code in codes})


def parse_column(column: pd.Series, declared: Collection[str] = (), of_file: DecimalMark = "") -> ParsedColumn:
    """Parse a column of any type. `declared` are the user's codes for unknown, and `of_file` is `decimal_mark`'s."""
    if pd.api.types.is_any_real_numeric_dtype(column):
        return ParsedColumn(column.to_numpy(float, na_value=np.nan), Counter(), Counter(), declared)
    rows, distinct = pd.factorize(_as_text(column))
    cells = pd.Series(distinct, dtype=_TEXT)
    counts = np.bincount(rows[rows >= 0], minlength=len(distinct))
    is_known = ~_is_spelled_unknown(cells, NO_NUMBER, declared)
    text = cells[is_known]
    bare = _bare(text)
    with_point = _floats(bare, ".")
    with_comma = _floats(bare, ",")
    is_unsure = np.asarray(bare.str.fullmatch(_AMBIGUOUS), bool)
    mark = _settled_mark(text, bare, _marks_shown(with_point, with_comma), of_file) if is_unsure.any() else "."
    first, second = (with_comma, with_point) if mark == "," else (with_point, with_comma)
    values = np.full(len(cells) + 1, np.nan)  # An empty cell's row is -1, which takes the last.
    values[:-1][is_known] = np.where(np.isnan(first), second, first)

    def counted(which: Array) -> Counter[str]:
        return Counter(dict(zip(cells[which], counts[which].tolist(), strict=True)))

    words = counted(is_known & np.isnan(values[:-1]))
    ambiguous = None if mark else text[is_unsure].iloc[0]
    return ParsedColumn(values[rows], words, counted(~is_known), declared, ambiguous)


def read_classes(column: pd.Series, declared: Collection[str] = ()) -> tuple[pd.Series, Counter[str]]:
    """Return a column as text, with NA for unknown values, and the count of each such value."""
    text = _as_text(column)
    values = parse_column(column, declared).values
    # A short code such as 99 is as often the class "other", and it is not averaged.
    short = {code_text(code) for code in np.unique(values[(values > 0) & (values < 9998)]).tolist()}
    real = [REAL_PREFIX + code for code in short & {"99", "998", "999"} - set(declared)]
    codes, _ = find_codes(values, [*declared, *real])
    is_unknown = _is_spelled_unknown(text, NO_CLASS, declared) | np.isin(values, codes)
    return text.mask(is_unknown).set_axis(column.index), Counter(text[is_unknown].tolist())
