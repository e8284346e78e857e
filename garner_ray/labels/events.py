"""Finds the area that a table of events covers. A road there without an event has a count of zero, not no count."""

import numpy as np
import shapely
from scipy.spatial import KDTree

from garner_ray.arrays import Array
from garner_ray.geo.lines import local_plane, measure
from garner_ray.labels.points import REACH_M

# Events this close together count as one place, such as the point to which a geocoder sends unknown addresses.
_PLACE_M = 10
# A place is a stray if its nth nearest neighbour is this many times as far as it is for nine places in ten.
_NEIGHBOURS = 4
_STRAY_FACTOR = 3
_MIN_STRAY_M = 500
# A stretch without events is a quiet part of the area if it is narrower than this, or than twice a stray's distance.
_MIN_GAP_M = 1000
# Events this far beyond the city's bounds still show that the data covers the city's edge.
_SURROUNDINGS_M = 5000


def covered_roads(lines: Array, lon: Array, lat: Array, with_events: Array) -> Array:
    """Return a mask of the roads whose midpoint lies in the area that events at these positions cover.

    Of the rows `with_events`, it is enough that any part of the road does.

    The area is an alpha shape: the small triangles of the Delaunay triangulation of the events, without strays. So it
    may be concave, or have holes or several parts. It is widened by the usual distance between events.
    """
    plane = local_plane(lines)
    middles = np.column_stack(plane(*measure(lines)[1:]))
    events = np.column_stack(plane(lon, lat))
    low = middles.min(axis=0) - _SURROUNDINGS_M
    high = middles.max(axis=0) + _SURROUNDINGS_M
    places = np.unique((events[((events > low) & (events < high)).all(axis=1)] / _PLACE_M).round(), axis=0) * _PLACE_M
    if len(places) <= _NEIGHBOURS:
        return np.zeros(len(lines), dtype=bool)
    nearest_m, nth_m = KDTree(places).query(places, [2, 1 + _NEIGHBOURS])[0].T
    stray_m = max(_MIN_STRAY_M, _STRAY_FACTOR * np.quantile(nth_m, 0.9, method="lower"))
    points = shapely.points(places[nth_m <= stray_m])
    triangles = shapely.get_parts(shapely.delaunay_triangles(shapely.multipoints(points)))
    is_small = 2 * shapely.minimum_bounding_radius(triangles) <= max(_MIN_GAP_M, 2 * stray_m)
    area = shapely.STRtree([*triangles[is_small], *points])
    margin_m = max(REACH_M + _PLACE_M, np.median(nearest_m))
    is_covered = np.zeros(len(lines), dtype=bool)
    is_covered[area.query_nearest(shapely.points(middles), margin_m, all_matches=False)[0]] = True
    projected = shapely.transform(lines[with_events], plane, interleaved=False)
    is_covered[with_events[area.query_nearest(projected, margin_m, all_matches=False)[0]]] = True
    return is_covered
