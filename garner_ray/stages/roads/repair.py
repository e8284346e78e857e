"""Repairs the topology of lines without junction ids: cuts and snaps them so that they meet end to end."""

import math
from collections import Counter
from dataclasses import dataclass

import numpy as np
import pandas as pd
import shapely
from scipy.spatial import KDTree

from garner_ray.arrays import Array
from garner_ray.errors import GarnerError
from garner_ray.geo.lines import local_plane, street_numbers
from garner_ray.graphs.matrices import connected_components
from garner_ray.stages.roads import RoadSettings
from garner_ray.stages.roads.lines import position_keys

SNAP_M = 1
_WIDEST_GAP_M = 15
# Overpasses can look like flaws, so a file is left as it is if its repairs number under this share of its lines.
FLAWED_SHARE = 0.01
# A network is fragmented if its largest connected component holds less than this share of its lines.
_CONNECTED_SHARE = 0.8


@dataclass(frozen=True)
class Lines:
    """A set of lines as one flat array of points. `owners` gives the line that each point belongs to."""

    lon_lat: Array
    owners: Array
    rows: Array
    """For each line, the row of the original line that it was cut from."""
    levels: Array
    """The level of each original line: above 0 on a bridge, and below 0 in a tunnel."""

    @property
    def shapes(self) -> Array:
        """The lines as shapely geometries."""
        return np.asarray(shapely.linestrings(self.lon_lat, indices=self.owners))

    @property
    def ends(self) -> Array:
        """The indices of every line's first point, followed by those of every line's last point."""
        first = np.flatnonzero(np.diff(self.owners, prepend=-1))
        return np.concatenate([first, np.append(first[1:], len(self.owners)) - 1])

    def components(self) -> Array:
        """Return the number of each line's connected component."""
        junctions = np.unique(position_keys(self.lon_lat[self.ends]), return_inverse=True)[1]
        starts, ends = np.split(junctions, 2)
        return connected_components(junctions.max() + 1, starts, ends)[starts]

    def with_points(self, lines: Array, lon_lat: Array) -> "Lines":
        """Return a copy with each point of `lon_lat` inserted into its line of `lines`, at the nearest position."""
        shapes = self.shapes
        plane = local_plane(shapes)
        points = np.column_stack(plane(*self.lon_lat.T))
        along_m = np.cumsum([0, *np.linalg.norm(np.diff(points, axis=0), axis=1)])
        first, last = np.split(self.ends, 2)
        flat = shapely.transform(shapes[lines], plane, interleaved=False)
        at_m = along_m[first[lines]] + shapely.line_locate_point(flat, shapely.points(*plane(*lon_lat.T)))
        order = np.lexsort((at_m, lines))
        before = np.searchsorted(along_m, at_m).clip(first[lines] + 1, last[lines])[order]
        owners = np.insert(self.owners, before, lines[order])
        return Lines(np.insert(self.lon_lat, before, lon_lat[order], axis=0), owners, self.rows, self.levels)

    def cut_at_shared_points(self) -> "Lines":
        """Cut each line at the vertices where another line ends, or passes on the same level."""
        keys = position_keys(self.lon_lat)
        is_end = np.isin(np.arange(len(self.owners)), self.ends)
        points = pd.DataFrame({"key": keys, "level": self.levels[self.rows][self.owners]})
        points["street"] = street_numbers(self.shapes)[self.owners]
        is_cut = np.isin(keys, keys[is_end]) | (points.groupby(["key", "level"])["street"].transform("nunique") > 1)
        # A repeated vertex is cut only once, and never if it repeats its line's own end.
        runs = np.cumsum((np.diff(keys, prepend=-1) != 0) | (np.diff(self.owners, prepend=-1) != 0))
        is_cut = is_cut.to_numpy() & ~np.isin(runs, runs[is_end]) & (np.diff(runs, prepend=0) > 0)
        taken = np.repeat(np.arange(len(keys)), 1 + is_cut)
        starts = (np.diff(taken, prepend=-1) == 0) | (np.diff(self.owners[taken], prepend=-1) != 0)
        return Lines(self.lon_lat[taken], np.cumsum(starts) - 1, self.rows[self.owners[taken[starts]]], self.levels)

    def snapped(self, reach_m: float) -> tuple["Lines", int]:
        """Snap each dangling end to an end within reach, or else to a line on its level. Also return how many moved."""
        shapes = self.shapes
        plane = local_plane(shapes)
        ends = self.ends
        keys, first, junction = np.unique(position_keys(self.lon_lat[ends]), return_index=True, return_inverse=True)
        streets = np.tile(street_numbers(shapes), 2)
        street_ends = np.unique(np.column_stack([junction, 2 * streets + _is_loop_end(junction)]), axis=0)
        degree = np.bincount(street_ends[:, 0])
        lon_lat = self.lon_lat[ends[first]]
        line = self.owners[ends[first]]
        points = np.column_stack(plane(*lon_lat.T))

        # Group the junctions that a small gap separates, and move each group to its busiest member.
        one, other = KDTree(points).query_pairs(reach_m, output_type="ndarray").T
        joined_pairs = list(zip(*np.sort(np.split(junction, 2), 0), strict=True))
        is_joined = pd.MultiIndex.from_arrays([one, other]).isin(joined_pairs)
        is_gap = (np.minimum(degree[one], degree[other]) == 1) & ~is_joined
        groups = connected_components(len(keys), one[is_gap], other[is_gap])
        busiest = np.argsort(-degree, kind="stable")
        target = busiest[np.unique(groups[busiest], return_index=True)[1]][groups]
        moved = lon_lat[target]

        # Move each dangling end that is in no group onto the nearest other street.
        loose = np.flatnonzero((degree == 1) & (np.bincount(groups)[groups] == 1))
        flat = shapely.transform(shapes, plane, interleaved=False)
        levels = self.levels[self.rows]
        end, onto = shapely.STRtree(flat).query(shapely.points(points[loose]), "dwithin", distance=reach_m)
        end = loose[end]
        sides = np.column_stack(np.split(junction, 2))
        # A short stub's end lies near the line that the stub branches from, and must not be snapped back onto it.
        is_apart = ~(sides[line[end]][:, :, None] == sides[onto][:, None, :]).any(axis=(1, 2))
        gap_m = shapely.distance(shapely.points(points[end]), flat[onto])
        near = pd.DataFrame({"end": end, "onto": onto, "gap_m": gap_m, "street": streets[onto]})
        near = near[(is_apart | (gap_m < 0.05)) & (streets[onto] != streets[line[end]])]
        near = near[levels[near["onto"]] == levels[line[near["end"]]]].sort_values("gap_m", kind="stable")
        near = near[near["street"] == near.groupby("end")["street"].transform("first")]
        end = near["end"].to_numpy()
        onto = near["onto"].to_numpy()
        feet = shapely.get_point(shapely.shortest_line(flat[onto], shapely.points(points[end])), 0)
        moved[end] = np.column_stack(plane(shapely.get_x(feet), shapely.get_y(feet), inverse=True))
        all_points = self.lon_lat.copy()
        is_moved = (target != np.arange(len(keys))) | np.isin(np.arange(len(keys)), end)
        all_points[ends[is_moved[junction]]] = moved[junction[is_moved[junction]]]
        lines = Lines(all_points, self.owners, self.rows, self.levels).with_points(onto, moved[end])
        return lines.cut_at_shared_points(), int(is_moved.sum())

    def cut_at_crossings(self) -> "Lines":
        """Cut each pair of lines that cross on the same level, at a new point that they share."""
        shapes = self.shapes
        plane = local_plane(shapes)
        levels = self.levels[self.rows]
        flat = shapely.transform(shapes, plane, interleaved=False)
        one, other = shapely.STRtree(flat).query(flat, "crosses")
        is_junction = (one < other) & (levels[one] == levels[other])
        one = one[is_junction]
        other = other[is_junction]
        points, pair = shapely.get_coordinates(shapely.intersection(flat[one], flat[other]), return_index=True)
        lon_lat = np.tile(np.column_stack(plane(points[:, 0], points[:, 1], inverse=True)), (2, 1))
        return self.with_points(np.concatenate([one[pair], other[pair]]), lon_lat).cut_at_shared_points()


def _is_loop_end(junction: Array) -> Array:
    """Return 1 for the second end of each loop and 0 for other ends, so that a loop's junction has degree 2."""
    start, end = np.split(junction, 2)
    return np.concatenate([np.zeros_like(start), start == end])


def _check_connected(lines: Lines, settings: RoadSettings, label: str) -> None:
    """Raise an error if the network is fragmented and cutting or snapping would join it. Only the user can choose."""
    sizes = np.bincount(lines.components())
    if sizes.max() >= _CONNECTED_SHARE * sizes.sum():
        return
    crossing = "cross without a shared point. If those are junctions, add --set roads.cut_crossings=true"
    short = f"end up to {_WIDEST_GAP_M} m short of others. To join them, add --set roads.snap_m=METRES"
    remedies = {}
    if not settings.cut_crossings:
        remedies[crossing] = lines.cut_at_crossings()
    if settings.snap_m is None:
        remedies[short] = lines.snapped(_WIDEST_GAP_M)[0]
    for cause, repaired in remedies.items():
        left = repaired.components().max() + 1
        if left <= len(sizes) / 2:
            raise GarnerError(
                f"The roads of {label} are in {len(sizes):,} pieces, and could be in {left:,}: lines {cause}. "
                "To take them as they are, add --set roads.repair=false."
            )


def repair(shapes: Array, levels: Array, settings: RoadSettings, label: str) -> tuple[Array, Array, Counter[str]]:
    """Return the repaired lines, the index in `shapes` that each comes from, and counts of the repairs."""
    lon_lat, owners = shapely.get_coordinates(shapes, return_index=True)
    given = Lines(lon_lat, owners, np.arange(len(shapes)), levels)
    lines = given.cut_at_shared_points()
    joined = 0
    if settings.snap_m != 0:
        lines, joined = lines.snapped(settings.snap_m or SNAP_M)
    if settings.cut_crossings:
        lines = lines.cut_at_crossings()
    counts = Counter(ends_joined=joined, cuts_at_junctions=len(lines.rows) - len(shapes))
    if counts.total() < math.ceil(FLAWED_SHARE * len(shapes)) and not (settings.snap_m or settings.cut_crossings):
        _check_connected(given, settings, label)
        return shapes, given.rows, Counter()
    _check_connected(lines, settings, label)
    counts["pieces_joined"] = int(given.components().max() - lines.components().max())
    return lines.shapes, lines.rows, +counts
