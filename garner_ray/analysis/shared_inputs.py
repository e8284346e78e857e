"""The inputs by which the roads of different cities are compared, where their embeddings cannot be."""

import logging
import re
from collections.abc import Iterable, Sequence

from garner_ray.analysis.comparability import Comparison
from garner_ray.columns.named import matches_name

log = logging.getLogger(__name__)

_RADIUS_M = re.compile(r"_([0-9]+)m$")
# These depend on where a map ends, or on speed limits that are guessed where it has none.
_OF_THE_MAP = re.compile(r"structure\.\w+(_city_\w+|_[0-9]+min|_[0-9]+deg|_kph_\w+)$")


def local_inputs(names: Iterable[str], reach_m: float) -> list[str]:
    """Return the inputs that describe a road, or what lies within `reach_m` of it."""
    radii = {name: _RADIUS_M.search(name) for name in names if not _OF_THE_MAP.match(name)}
    return [name for name, radius in radii.items() if radius is None or int(radius[1]) <= reach_m]


def without_unshared(names: Iterable[str], comparisons: Sequence[Comparison]) -> list[str]:
    """Return the inputs that mean the same on both sides of every comparison."""
    unshared = {name for comparison in comparisons for name in comparison.unshared}
    return [name for name in names if not any(matches_name(name, one) for one in unshared)]


def embeddings_compare(comparisons: Sequence[Comparison]) -> bool:
    """Whether the embeddings of all these pairs of cities can be compared as they are. If not, the log says why."""
    why_not = next(filter(None, (comparison.why_not for comparison in comparisons)), None)
    if why_not:
        log.warning(f"Comparing by the inputs that the cities share, and not by embeddings, since {why_not}")
    return why_not is None
