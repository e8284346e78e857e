"""Turns OSM features into what is summed near each road: points for counts and lengths, and polygons for areas."""

from collections.abc import Iterator

import numpy as np
import shapely

from garner_ray.arrays import Array
from garner_ray.geo.clipping import Window, clipped_parts, cut_polygons, repaired, window_longitudes
from garner_ray.geo.nearby import areas_m2, points_along, to_ecef
from garner_ray.stages.inputs.osm.features import (
    AREAS,
    BUILDING_SIZES_M2,
    BUILDINGS,
    BUILT,
    COUNTED,
    FEATURE_TYPES,
    LINES,
)
from garner_ray.stages.inputs.osm.reading import Features
from garner_ray.stages.inputs.points import Batch, one_hot

_SPACING_M = 25
_MAX_POINTS = 100_000
# Points are placed on straight chords, and a longer one would run far underground.
_MAX_SEGMENT_DEG = 0.05
# Two polygons of one type are one thing if their intersection is this share of their union.
_SAME_GROUND = 0.9


def _of_types(is_type: Array, *names: str) -> tuple[Array, Array]:
    """Return a feature's row and the index in `FEATURE_TYPES`, for each of the named types that a feature has."""
    type_ids = np.array([FEATURE_TYPES.index(name) for name in names])
    rows, columns = np.nonzero(is_type[:, type_ids])
    return rows, type_ids[columns]


def _drawn_twice(shapes: Array) -> tuple[Array, Array]:
    """Return the rows of the first and the later of each pair of valid polygons that cover about the same ground."""
    area = shapely.area(shapes)
    bounds = shapely.bounds(shapes)
    polygons = np.flatnonzero(area > 0)
    first, later = polygons[shapely.STRtree(shapes[polygons]).query(shapes[polygons])]
    # Comparing the bounds first spares nearly every overlay.
    slack = (bounds[:, 2:] - bounds[:, :2]).max(axis=1) / 4
    is_alike = (first < later) & (np.abs(bounds[first] - bounds[later]).max(axis=1) < slack[first])
    first = first[is_alike]
    later = later[is_alike]
    shared = shapely.area(shapely.intersection(shapes[first], shapes[later]))
    is_same = shared > _SAME_GROUND * (area[first] + area[later] - shared)
    return first[is_same], later[is_same]


def _counted(shapes: Array, type_ids: Array, window: Window) -> Batch:
    """Return a point of amount 1 at each shape's centroid, if that lies within the window."""
    centres = window_longitudes(shapely.get_coordinates(shapely.centroid(shapes)), window)
    is_near = ((centres >= window[:2]) & (centres <= window[2:])).all(axis=1)
    return to_ecef(centres[is_near]), one_hot(type_ids[is_near], np.ones(is_near.sum()), len(FEATURE_TYPES))


def weighted_points(features: Features, window: Window) -> Iterator[Batch]:
    """Yield the points of the counted types, of the buildings by size, and along the types that are lines."""
    shapes = repaired(features.shapes)
    shapes = np.where(shapely.is_empty(shapes), features.shapes, shapes)
    first, later = _drawn_twice(shapes)
    is_type = features.is_type.copy()
    np.logical_and.at(is_type, later, ~is_type[first])
    rows, type_ids = _of_types(is_type, *COUNTED)
    yield _counted(shapes[rows], type_ids, window)

    buildings = shapes[is_type[:, BUILT] & (shapely.area(shapes) > 0)]
    sizes = np.searchsorted(BUILDING_SIZES_M2, areas_m2(buildings), side="right")
    yield _counted(buildings, FEATURE_TYPES.index(BUILDINGS[0]) + sizes, window)

    rows, type_ids = _of_types(is_type, *LINES)
    drawn = features.shapes[rows]
    outlines = np.where(shapely.get_dimensions(drawn) == 2, shapely.boundary(drawn), drawn)
    lines, whose = clipped_parts(outlines, 1, window)
    is_long = shapely.length(lines) > _MAX_SEGMENT_DEG
    lines[is_long] = shapely.segmentize(lines[is_long], _MAX_SEGMENT_DEG)
    points, line, length_m = points_along(lines, _SPACING_M, _MAX_POINTS)
    yield points, one_hot(type_ids[whose[line]], length_m, len(FEATURE_TYPES))


def ground_pieces(features: Features, window: Window) -> tuple[Array, Array]:
    """Return pieces of the types that are areas, and their `[pieces, 2]` indices in `FEATURE_TYPES` and floors.

    The tallest come first, so that they keep the ground where buildings overlap, and then the largest.
    """
    rows, type_ids = _of_types(features.is_type, *AREAS, "built_m2")
    polygons, whose = clipped_parts(features.shapes[rows], 2, window)
    pieces, polygon = cut_polygons(polygons)
    floors = features.floors[rows[whose[polygon]]]
    order = np.lexsort((-shapely.area(pieces), -floors))
    return pieces[order], np.column_stack([type_ids[whose[polygon]], floors])[order]
