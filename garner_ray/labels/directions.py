"""Reads the direction of travel that a row of labels names, such as `NB`, `eastbound`, `Süd` or a bearing."""

import re
from dataclasses import dataclass

import numpy as np
import pandas as pd
import pyarrow as pa

from garner_ray.arrays import Array
from garner_ray.labels.street_names import STREET_COLUMN, without_accents
from garner_ray.readers import columns

# Only these prefixes, since `wind_direction`, and an address's `street_direction`, are not directions of travel.
DIRECTION_COLUMN = re.compile(
    r"(cnt|count|counter|trav|travel|traffic|flow|lane|veh|vehicle|route|compass|cardinal)?"
    r"(dir|direction|heading|bearing|azimuth|bound)(of)?(travel|traffic|flow|count)?(name|code|desc|deg|degrees)?"
    r"|(fahrt)?richtung|(rij)?richting|sens(decirculation)?|sentido|direzione"
)
_BEARING_COLUMN = re.compile(r"heading|bearing|azimuth|deg")
# In other columns, numbers that all lie below this are a publisher's codes, such as 1 and 2, and not degrees.
_MIN_DEGREES = 45
_BOUND = r"\b(?:[nsew]/?b|(?:north|south|east|west)[ -]?bound)\b"
_WORDS = {
    "w": "west|ouest|oeste|ovest", "e": "east|leste|este?|oo?st", "n": "north|noo?rd|norte|nor",
    "s": "south|sue?d|su[rl]|zuid",
}  # fmt: skip
_COMPASS = dict(
    zip(re.findall(r"\w+", "n nne ne ene e ese se sse s ssw sw wsw w wnw nw nnw"), np.arange(16) * 22.5, strict=True)
)
_NO_DIRECTION = re.compile(
    rf"(both|all|two|2|bi|beide|ambos|deux)\W*(ways?|dir\w*|richtungen|sens|sentidos)?|b|c|combined|total|u|unk|unknown"
    rf"|{columns.NO_VALUE}|"
)


@dataclass(frozen=True)
class Directions:
    """The directions of travel that the rows of a table name, and the column that they were read from."""

    column: str
    bearings: Array
    """Each row's bearing in degrees clockwise from north. NaN if it names no direction, or both."""
    unreadable: pd.Series
    """The cells that are neither a direction nor a word such as `both`, indexed by their row."""


def _letters(text: str) -> str:
    """Return a direction in compass letters: `North-East bound` gives `ne`, and `south to north` gives `s>n`."""
    text = re.sub(r"bound|bnd|wards?$|^(to|towards?|nach|vers( le)?|richtung) |^from (?=.* to )", "", text)
    for letter, words in _WORDS.items():
        text = re.sub(rf"(?:{words})(?:en\b)?", letter, text)
    return re.sub(r"(?<=[nsew])\W?b|[\s._-]", "", re.sub(r" to |→", ">", text))


def _letter_o(words: list[str], column: str) -> str:
    """Return what O stands for: `e` in German and Dutch, `w` in Romance languages, or `o` if nothing tells which."""
    if any(re.fullmatch(r"w|west(en)?|oo?st(en)?", word) for word in words):
        return "e"
    if any(re.fullmatch(r"e|l?este?|ouest|oeste|ovest", word) for word in words):
        return "w"
    if "richt" in column:
        return "e"
    return "w" if column.startswith(("sen", "direz")) else "o"


def _bearings_of_words(words: list[str], column: str) -> dict[str, float]:
    """Return the bearing of each word that can be read, or NaN if it stands for both directions."""
    meaning = _letter_o(words, column)
    letters = {word: re.sub(r"^([ns]?)o$", rf"\1{meaning}", _letters(word)) for word in words}
    found = {}
    for word, text in letters.items():
        last = text.rpartition(">")[2]
        if _NO_DIRECTION.fullmatch(word):
            found[word] = np.nan
        elif last in _COMPASS:
            found[word] = _COMPASS[last]
        elif re.sub(r"and|\W", "", text) in ("ns", "sn", "ew", "we"):
            # `N-S` is both directions, unless `S-N` is there too: then each is from one side to the other.
            found[word] = _COMPASS[text[-1]] if len(text) == 2 and text[::-1] in letters.values() else np.nan
    return found


def _direction_cells(table: pa.Table) -> tuple[str, pd.Series] | None:
    """Return the column that is named for directions, or else one with words such as `NB`, and its directions."""
    name = next(filter(DIRECTION_COLUMN.fullmatch, table.column_names), None)
    if name:
        return name, table[name].to_pandas()
    for name in table.column_names:
        sample = table[name][:1000].to_pandas().dropna().str.casefold()
        if sample.nunique() > 1 and sample.str.fullmatch(_BOUND).mean() > 0.5:
            return name, table[name].to_pandas()
    for name in filter(STREET_COLUMN.fullmatch, table.column_names):
        cells = table[name].to_pandas().str.casefold().str.extract(f"({_BOUND})")[0]
        if cells.notna().any():
            return name, cells
    return None


def read_directions(table: pa.Table) -> Directions:
    """Return the direction of each row of a table of text. Without a column of directions, no row has one."""
    column, cells = _direction_cells(table) or ("", pd.Series(dtype=str, index=range(len(table))))
    codes, distinct = pd.factorize(cells.fillna(""))
    words = [without_accents(word) for word in distinct]
    degrees = columns.numbers(pa.chunked_array([[re.sub(r"deg\w*$", "", word) for word in words]], pa.string()))
    is_degrees = (degrees >= 0) & (degrees <= 360)
    known = _bearings_of_words([word for word, number in zip(words, degrees, strict=True) if np.isnan(number)], column)
    if _BEARING_COLUMN.search(column) or (is_degrees & (degrees >= _MIN_DEGREES) & (degrees != 99)).any():
        # Devices write -1 or 999 where they have no bearing.
        bearings = np.where(is_degrees, degrees, np.nan)
        known |= {word: bearings[n] for n, word in enumerate(words) if not np.isnan(degrees[n])}
    is_known = np.array([word in known for word in words], dtype=bool)[codes]
    return Directions(column, np.array([known.get(word, np.nan) for word in words])[codes], cells[~is_known])
