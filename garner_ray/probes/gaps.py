"""What lies between a road and the labels, and so which held-out labels can stand for it.

A road beside labelled ones is far easier to predict than one in a district without any. So each road is served by a
blend that was weighed and calibrated across the same gap: on held-out segments, ways, streets or districts.
"""

from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
from scipy.spatial import KDTree

from garner_ray.arrays import Array
from garner_ray.probes.blend import FOLDS
from garner_ray.probes.evidence import Evidence
from garner_ray.probes.ridge import deal_folds

# Fewer held-out segments than this say too little, and those roads are served as whole streets are.
_LEAST_SEGMENTS = 50
# Districts differ so much that fewer than this say little about the rest of a city.
LEAST_DISTRICTS = 8
# A held-out score stands for roads up to this many times as far from a label as held-out roads were.
_REACH = 2
# By how much the share of roads with a label on their street may be less for asked roads than for held-out ones.
_STREET_SHARE_APART = 0.2
# A fringe has under this share of the usual density of labels, and lies this near to a district that has more.
_FRINGE_SHARE, _FRINGE_M = 0.33, 150


@dataclass(frozen=True)
class Gap:
    groups: Array
    """For each labelled road, the group that is held out with it."""
    is_asked: Array
    """For each road, whether it lies across this gap from the labels."""
    is_remote: Array
    """For each road, whether it is asked, but lies too far from the labels for a held-out score to hold."""
    no_score_because: str | None = None


def _reach_m(places: Array, groups: Array) -> float:
    folds = deal_folds(groups, FOLDS, np.random.default_rng(0))
    distances_m = [KDTree(places[folds != fold]).query(places[folds == fold])[0] for fold in np.unique(folds)]
    return _REACH * float(np.quantile(np.concatenate(distances_m), 0.95))


def labelled_districts(evidence: Evidence, rows: Array) -> Array:
    """Each labelled road's district. Labels that only spill over a border count to the district that they came from.

    A survey's areas do not follow our districts, and their fringes would lie beside every held-out one.
    """
    districts, places = evidence.districts[rows], evidence.places[rows]
    share = pd.Series(np.isin(np.arange(len(evidence)), rows)).groupby(evidence.districts).mean()[districts].to_numpy()
    is_core = share >= _FRINGE_SHARE * np.median(share)
    distance_m, nearest = KDTree(places[is_core]).query(places)
    is_fringe = ~is_core & (pd.Series(distance_m).groupby(districts).transform("median").to_numpy() < _FRINGE_M)
    return np.where(is_fringe, districts[is_core][nearest], districts)


def _across_districts(evidence: Evidence, rows: Array, districts: Array, is_far: Array, distance_m: Array) -> Gap:
    count, others = len(np.unique(districts)), len(np.setdiff1d(evidence.districts[is_far], districts))
    is_remote = is_far & (distance_m > _reach_m(evidence.places[rows], districts))
    if count < min(LEAST_DISTRICTS, others):
        why = f"the labels lie in {count} districts, and it takes {LEAST_DISTRICTS} to speak for {others:,} others"
    elif 2 * is_remote.sum() > is_far.sum() and others > LEAST_DISTRICTS:
        why = "the labels lie in one part of the city, and most other districts are far from it"
    else:
        return Gap(districts, is_far, is_remote)
    return Gap(districts, is_far, is_far, why)


def _within_districts(evidence: Evidence, rows: Array, ways: Array, is_asked: Array) -> dict[str, Gap]:
    """A held-out way usually has labels further along its street. If the asked roads lack those, hold out streets."""
    streets = pd.Series(evidence.streets[rows]).groupby(ways).transform("first").to_numpy()
    is_on_street, nowhere = np.isin(evidence.streets, evidence.streets[rows]), np.zeros(len(evidence), dtype=bool)
    is_unlabelled = is_asked & ~np.isin(np.arange(len(evidence)), rows)
    held_out_share = (pd.Series(ways).groupby(streets).transform("nunique") > 1).mean()
    asked_share = is_on_street[is_unlabelled].mean() if is_unlabelled.any() else 1
    if asked_share > held_out_share - _STREET_SHARE_APART or len(np.unique(streets)) < 2 * FOLDS:
        return {"streets": Gap(ways, is_asked, nowhere)}
    if not (is_unlabelled & is_on_street).any():
        return {"streets": Gap(streets, is_asked, nowhere)}
    return {
        "streets": Gap(streets, is_asked & ~is_on_street, nowhere),
        "ways": Gap(ways, is_asked & is_on_street, nowhere),
    }


def find_gaps(evidence: Evidence, rows: Array, *, use_nearby: bool) -> dict[str, Gap]:
    """By name, from the widest. `rows` are the labelled roads, and every road lies across exactly one gap."""
    labelled, districts = evidence.take(rows), labelled_districts(evidence, rows)
    segments_of_way = pd.Series(labelled.segments).groupby(labelled.ways).transform("nunique")
    is_on_way = np.isin(evidence.ways, labelled.ways) & use_nearby & ((segments_of_way > 1).sum() >= _LEAST_SEGMENTS)
    is_on_way[rows] = False
    streets = labelled.ways if len(set(labelled.ways)) > 1 else labelled.segments
    distance_m, nowhere = KDTree(labelled.places).query(evidence.places)[0], np.zeros(len(evidence), dtype=bool)
    # The unlabelled end of a labelled district is far too.
    reach_m = _reach_m(labelled.places, streets)
    is_far = ~np.isin(evidence.districts, districts) | (distance_m > reach_m)
    is_far &= ~is_on_way
    is_far[rows] = False
    if len(set(districts)) > 1:
        gaps = {"districts": _across_districts(evidence, rows, districts, is_far, distance_m)}
    else:
        gaps = {"districts": Gap(streets, is_far, is_far, "the labels all lie in one district")}
    gaps |= _within_districts(evidence, rows, streets, ~is_far & ~is_on_way)
    gaps |= {"segments": Gap(labelled.segments, is_on_way, nowhere)} if is_on_way.any() else {}
    is_survey_complete = (~is_far).sum() < 2 * len(rows)
    if not (gaps["districts"].no_score_because and is_far.any() and is_survey_complete):
        return gaps
    # Where most roads of one area have labels, many of the unlabelled ones near it lie just past its edge. They have
    # labels on one side only, where held-out ones had them all around.
    is_at_edge = KDTree(evidence.places[is_far]).query(evidence.places)[0] < reach_m
    is_at_edge[rows] = False
    return {name: replace(gap, is_remote=gap.is_remote | (gap.is_asked & is_at_edge)) for name, gap in gaps.items()}
