"""Groups roads by their gap, or degree of separation, from the labels. Each gap has its own cross-validation.

A road beside labelled ones is far easier to predict than one in a district without any. So each road is predicted by a
blend that was weighted and calibrated across the same gap: on held-out segments, ways, streets or districts.
"""

from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
from scipy.spatial import KDTree

from garner_ray.analysis.predict.features import RoadFeatures
from garner_ray.analysis.predict.members import FOLDS
from garner_ray.arrays import Array
from garner_ray.labels.units import keep_together
from garner_ray.probes.ridge import group_folds

# With fewer labelled segments on shared ways than this, the gap of segments is merged into that of streets.
_MIN_SEGMENTS = 50
# Districts differ so much that fewer than this say little about the rest of a city.
MIN_DISTRICTS = 8
# A held-out score applies to roads up to this many times as far from a label as the held-out roads were.
_REACH_FACTOR = 2
# Streets are held out in place of ways if query roads have a label on their street this much less often.
_STREET_SHARE_DROP = 0.2
# A fringe has under this share of the usual density of labels, and lies this near to a district that has more.
_FRINGE_SHARE = 0.33
_FRINGE_M = 150


@dataclass(frozen=True)
class Gap:
    """The roads at one degree of separation from the labels, and the cross-validation groups that imitate it."""

    groups: Array
    """For each labelled road, the group that is held out with it."""
    is_query: Array
    """For each road, whether it lies across this gap from the labels."""
    is_remote: Array
    """For each road, whether it lies across this gap but too far from the labels for the held-out score to apply."""
    no_score_because: str | None = None


def _reach_m(places: Array, groups: Array) -> float:
    """Return how far from a label a score applies that was measured by holding out these `groups`."""
    folds = group_folds(groups, FOLDS, np.random.default_rng(0))
    distances_m = [KDTree(places[folds != fold]).query(places[folds == fold])[0] for fold in np.unique(folds)]
    return _REACH_FACTOR * float(np.quantile(np.concatenate(distances_m), 0.95))


def labelled_districts(features: RoadFeatures, rows: Array) -> Array:
    """Return each labelled road's district. Labels that spill just over a border count to the district they left.

    A survey's areas do not follow our districts, and their fringes would leak labels to every held-out district.
    """
    districts = features.districts[rows]
    places = features.places[rows]
    is_labelled = pd.Series(np.isin(np.arange(len(features)), rows))
    share = is_labelled.groupby(features.districts).mean()[districts].to_numpy()
    is_core = share >= _FRINGE_SHARE * np.median(share)
    distance_m, nearest = KDTree(places[is_core]).query(places)
    is_fringe = ~is_core & (pd.Series(distance_m).groupby(districts).transform("median").to_numpy() < _FRINGE_M)
    return np.where(is_fringe, districts[is_core][nearest], districts)


def _across_districts(
    features: RoadFeatures, rows: Array, districts: Array, groups: Array, is_far: Array, distance_m: Array
) -> Gap:
    """Return the gap of the `is_far` roads. It has no score if the labelled districts are too few or too close."""
    count = len(np.unique(groups))
    others = len(np.setdiff1d(features.districts[is_far], districts))
    is_remote = is_far & (distance_m > _reach_m(features.places[rows], groups))
    if count < min(MIN_DISTRICTS, others):
        why = f"the labels lie in {count} districts, and it takes {MIN_DISTRICTS} to speak for {others:,} others"
    elif 2 * is_remote.sum() > is_far.sum() and others > MIN_DISTRICTS:
        why = "the labels lie in one part of the city, and most other districts are far from it"
    else:
        return Gap(groups, is_far, is_remote)
    return Gap(groups, is_far, is_far, why)


def _within_districts(features: RoadFeatures, rows: Array, ways: Array, is_query: Array) -> dict[str, Gap]:
    """Return the gaps within labelled districts. Whole streets are held out for roads whose street has no label."""
    streets = pd.Series(features.streets[rows]).groupby(ways).transform("first").to_numpy()
    is_on_street = np.isin(features.streets, features.streets[rows])
    nowhere = np.zeros(len(features), dtype=bool)
    is_unlabelled = is_query & ~np.isin(np.arange(len(features)), rows)
    held_out_share = (pd.Series(ways).groupby(streets).transform("nunique") > 1).mean()
    query_share = is_on_street[is_unlabelled].mean() if is_unlabelled.any() else 1
    if query_share > held_out_share - _STREET_SHARE_DROP or len(np.unique(streets)) < 2 * FOLDS:
        return {"streets": Gap(ways, is_query, nowhere)}
    if not (is_unlabelled & is_on_street).any():
        return {"streets": Gap(streets, is_query, nowhere)}
    across_streets = Gap(streets, is_query & ~is_on_street, nowhere)
    return {"streets": across_streets, "ways": Gap(ways, is_query & is_on_street, nowhere)}


def find_gaps(features: RoadFeatures, rows: Array, units: Array | None, *, use_nearby: bool) -> dict[str, Gap]:
    """Return the gaps by name, widest first. Every road lies across exactly one gap.

    `rows` are the labelled roads. Those that share one of the `units` carry one label, and are held out together.
    """
    labelled = features.take(rows)
    districts = labelled_districts(features, rows)
    units = labelled.segments if units is None else units
    segments = keep_together(labelled.segments, units)
    segments_of_way = pd.Series(segments).groupby(labelled.ways).transform("nunique")
    has_segment_gap = use_nearby and (segments_of_way > 1).sum() >= _MIN_SEGMENTS
    is_on_way = np.isin(features.ways, labelled.ways) & has_segment_gap
    is_on_way[rows] = False
    choices = (keep_together(labelled.ways, units), segments, labelled.segments)
    streets = next(groups for groups in choices if len(set(groups)) > 1)
    distance_m = KDTree(labelled.places).query(features.places)[0]
    nowhere = np.zeros(len(features), dtype=bool)
    # A road far from every label counts as in another district, even if its own district has labels.
    reach_m = _reach_m(labelled.places, streets)
    is_far = ~np.isin(features.districts, districts) | (distance_m > reach_m)
    is_far &= ~is_on_way
    is_far[rows] = False
    groups = keep_together(districts, labelled.ways, units)
    if len(set(groups)) > 1:
        gaps = {"districts": _across_districts(features, rows, districts, groups, is_far, distance_m)}
    else:
        gaps = {"districts": Gap(streets, is_far, is_far, "the labels all lie in one district")}
    gaps |= _within_districts(features, rows, streets, ~is_far & ~is_on_way)
    if is_on_way.any():
        gaps["segments"] = Gap(segments, is_on_way, nowhere)

    is_survey_complete = (~is_far).sum() < 2 * len(rows)
    if not (gaps["districts"].no_score_because and is_far.any() and is_survey_complete):
        return gaps
    # Where most roads of one area have labels, many of the unlabelled ones near it lie just past its edge. They have
    # labels on one side only, where held-out ones had them all around.
    is_at_edge = KDTree(features.places[is_far]).query(features.places)[0] < reach_m
    is_at_edge[rows] = False
    return {name: replace(gap, is_remote=gap.is_remote | (gap.is_query & is_at_edge)) for name, gap in gaps.items()}
