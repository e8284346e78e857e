"""Chooses which of Geofabrik's OSM extracts an area needs."""

import logging
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import shapely
import shapely.geometry

from garner_ray.errors import GarnerError

log = logging.getLogger(__name__)

# The share of an area that an extract may miss: its outline is drawn by hand, and only roughly follows borders.
_UNCOVERED_SHARE = 0.001
# An extract this large is a continent. Germany's outline covers about 50 square degrees, and Europe's thousands.
_CONTINENT_SQUARE_DEGREES = 400
# Smaller extracts cover more of a grouping's outline than this. The rest is sea.
_GROUPING_SHARE = 0.6


class Extract(NamedTuple):
    """A region of which Geofabrik offers an OSM file."""

    name: str
    url: str
    outline: shapely.Geometry
    ancestors: tuple[str, ...]
    """The names of its parent in the index, of that one's parent, and so on."""

    def may_lack(self, other: "Extract") -> bool:
        """Whether the outline encloses an extract that is no descendant, as that of Provence encloses Monaco."""
        is_related = self.name in (other.name, *other.ancestors)
        return not is_related and self.outline.intersection(other.outline).area > 0.9 * other.outline.area


def parse_index(index: Any) -> list[Extract]:
    """Return the extracts that Geofabrik's GeoJSON index lists, smallest first."""
    parents = {one["properties"]["id"]: one["properties"].get("parent") for one in index["features"]}
    found = []
    for feature in index["features"]:
        outline = shapely.make_valid(shapely.geometry.shape(feature["geometry"]))
        facts = feature["properties"]
        lineage = [facts["id"]]
        while (parent := parents.get(lineage[-1])) and parent not in lineage:
            lineage.append(parent)
        found.append(Extract(str(facts["id"]), facts["urls"]["pbf"], outline, tuple(lineage[1:])))
    return sorted(found, key=lambda extract: (extract.outline.area, extract.name))


def _is_grouping(extract: Extract, extracts: list[Extract]) -> bool:
    """Whether smaller extracts make up most of this one, as for France or the Alps. They then hold all its land."""
    smaller = np.array([one.outline for one in extracts if one.outline.area < extract.outline.area], dtype=object)
    covered = shapely.union_all(smaller[shapely.intersects(extract.outline, smaller)]).intersection(extract.outline)
    return bool(covered.area > _GROUPING_SHARE * extract.outline.area)


def _greedy_cover(
    extracts: list[Extract], area: shapely.Geometry, is_too_large: Callable[[Extract], bool]
) -> tuple[list[Extract], float]:
    """Return small extracts that together cover the area's land, and the share of the area that they leave out."""
    chosen = list[Extract]()
    left = area

    def adds_only_sea(extract: Extract) -> bool:
        if any(extract.name in part.ancestors for part in chosen) or _is_grouping(extract, extracts):
            return True
        # An island may lie in the outline of another continent than its parent's, as Réunion does.
        return not extract.ancestors and extract.outline.area >= _CONTINENT_SQUARE_DEGREES and is_too_large(extract)

    for extract in extracts:
        # A small country counts, however large the area around it is.
        least = _UNCOVERED_SHARE * min(area.area, 100 * extract.outline.area)
        adds_enough = extract.outline.intersection(left).area > least
        if adds_enough and not (chosen and adds_only_sea(extract)):
            chosen.append(extract)
            left = left.difference(extract.outline)
    return chosen, left.area / area.area


def choose_extracts(
    extracts: list[Extract], area: shapely.Geometry, size_gb: Callable[[Extract], float], largest_gb: float
) -> list[Extract]:
    """Choose the extracts to download for the area: one that covers it all, or else several smaller ones."""
    chosen, left_out = _greedy_cover(extracts, area, lambda extract: size_gb(extract) > largest_gb)
    if not chosen:
        raise GarnerError(
            f"No OSM extract covers the area {shapely.bounds(area).round(4).tolist()}. Check that it is given as "
            "west, south, east, north; or give a map file with --roads."
        )
    covering = (one for one in extracts if area.difference(one.outline).area <= _UNCOVERED_SHARE * area.area)
    whole = next((one for one in covering if not any(map(one.may_lack, chosen))), None)
    if whole:
        is_smaller = whole.outline.area < sum(one.outline.area for one in chosen)
        is_better = is_smaller or left_out > _UNCOVERED_SHARE
        if is_better and whole.outline.area < _CONTINENT_SQUARE_DEGREES and size_gb(whole) <= largest_gb:
            return [whole]
    names = " and ".join(extract.name for extract in chosen)
    total_gb = sum(map(size_gb, chosen))
    if total_gb > largest_gb:
        raise GarnerError(
            f"The area needs {total_gb:.3g} GB of OSM extracts: {names}. Narrow it, give a map file with --roads, or "
            f"allow that with --set roads.largest_download_gb={int(total_gb) + 1}."
        )
    if left_out > _UNCOVERED_SHARE:
        log.warning(f"{left_out:.0%} of the area lies outside {names}, and is taken to be sea")
    return chosen
