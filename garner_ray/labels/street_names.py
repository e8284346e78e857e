"""Compares street names, whatever their case and abbreviations: `N CHARLES ST` is `North Charles Street`."""

import re
import unicodedata
from difflib import SequenceMatcher
from typing import NamedTuple

# Only these prefixes, since `cross_street`, `from_street` and `to_street` name other streets than the row's own.
STREET_COLUMN = re.compile(
    r"(on|main|primary|full)?(street|st|str|road|rd|roadway|route)(name|nam|nm)?1?|(full|site|station|location)?name"
    r"|location|(block)?address|block|stra(ss|ß)en?(name)?|straat(naam)?|(nom)?(de)?(la)?(rue|voie)|calle|via|rua|ulica"
)


def _short_forms(groups: str) -> dict[str, str]:
    """Map every word of each comma-separated group to the group's first word."""
    return {word: group.split()[0] for group in groups.split(",") for word in group.split()}


_TYPES = _short_forms(
    "st street str strasse straat saint, ave av avenue avenida avda aven, rd road, blvd boulevard bd bvd boul blv, "
    "dr drive drv doctor, ln lane la, pl place plaza plz platz piazza, ct court crt, ter terrace terr tce, way wy, "
    "hwy highway, pkwy parkway pky, expy expressway expwy, fwy freeway, cir circle, sq square, cres crescent, "
    "trl trail, aly alley, br bridge brg, tpke turnpike, cl close, gdns gardens, pde parade, qy quay quai, r rue rua, "
    "c calle carrer, v via, ul ulica ulitsa, ул улица, weg, ch chemin, rte route rt"
)
_SIDES = _short_forms(
    "n north nth, s south sth, e east, w west, ne northeast, nw northwest, se southeast, sw southwest, "
    "upper upr, lower lwr"
)
_OTHER_WORDS = _short_forms(
    "1 first, 2 second, 3 third, 4 fourth, 5 fifth, 6 sixth, 7 seventh, 8 eighth, 9 ninth, 10 tenth, 11 eleventh, "
    "12 twelfth, mt mount, ft fort, hts heights, pk park, gt great, jr junior, ctr center centre, gen general, "
    "martinlutherking mlk"
)
_FILLERS = {"the", "of", "de", "du", "des", "del", "da", "do", "di", "le", "d", "l", "block", "blk", "jr"}
# What follows the street in the description of a site: `at 5th Ave`, `north of Elm St`, `, Dublin`, `NB`.
_AFTER_STREET = re.compile(
    r"(?<=\w\w)\.?(\s*[@&,(/]|\s(at|and|near|between|btwn?|from|to|-|[nsew]/[ob]|[nsew]b|(north|south|east|west) ?"
    r"(of|bound))(\s|$)).*"
)
_MIN_RATIO = 0.85


class StreetName(NamedTuple):
    """A street's name in parts: its core, its types, such as `st`, and its sides, such as `n`."""

    core: str
    """The name without its type and side, and without spaces: `charles`."""
    types: frozenset[str]
    sides: frozenset[str]


def without_accents(text: str) -> str:
    """Return the text in lower case and without accents."""
    return "".join(c for c in unicodedata.normalize("NFKD", text.casefold()) if not unicodedata.combining(c))


def parse_name(text: str) -> StreetName:
    """Split a street's name into parts, and drop any house number or description of a site, such as `at 5th Ave`."""
    text = _AFTER_STREET.sub("", without_accents(text))
    text = re.sub(r"(?<=\w{3})(strasse|straat|str|platz|weg)\b", r" \1", re.sub(r"['\u2019]s\b", "s", text))
    text = re.sub(r"\b0*(\d+)(st|nd|rd|th)?\b", r"\1", re.sub(r"\b([ns])\.([ew])\b", r"\1\2", text))
    words = [_OTHER_WORDS.get(word, word) for word in re.findall(r"[^\W_]+", text)]
    core = [word for word in words if word not in _TYPES and word not in _SIDES and word not in _FILLERS]
    if len(core) > 1 and re.fullmatch(r"\d+x*", core[0]):  # A house number.
        core = core[1:]
    if not core and words:  # As in East North Avenue, which is named for a side, or Avenue C, for a letter.
        sides = sorted((word for word in words if word in _SIDES), key=lambda word: len(word) > 2)
        name = sides[-1] if sides else min(words, key=len)
        words.remove(name)
        core = [_SIDES.get(name, name)]
    # French and Spanish articles come before the name, and the abbreviation of Lane after it.
    types = frozenset(_TYPES[word] for word in words if word in _TYPES and (word != "la" or word == words[-1]))
    return StreetName("".join(core), types, frozenset(_SIDES[word] for word in words if word in _SIDES))


def similarity(one: StreetName, other: StreetName) -> float:
    """Return 0 for the names of different streets, and otherwise up to 1, the more the closer they agree."""
    if not one.core or (one.types and other.types and not one.types & other.types):
        return 0
    ratio = 1.0
    if one.core != other.core:
        # A slip of the pen is allowed in letters, but 112th Street is not 113th Street.
        matcher = SequenceMatcher(None, one.core, other.core)
        if matcher.quick_ratio() < _MIN_RATIO or re.findall(r"\d+", one.core) != re.findall(r"\d+", other.core):
            return 0
        ratio = matcher.ratio()
        if ratio < _MIN_RATIO:
            return 0
    # A part that the first name leaves out, as `Charles` does, speaks for no street above another.
    differences = sum(bool(mine) and mine != theirs for mine, theirs in zip(one[1:], other[1:], strict=True))
    return ratio - 0.2 * differences
