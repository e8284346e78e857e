"""Repairs lines and polygons, clips them to a city, and cuts them into small pieces. Coordinates are in degrees."""

import numpy as np
import shapely
from pyproj import Proj

from garner_ray.arrays import Array, rank_within

Window = tuple[float, float, float, float]
"""West, south, east and north. Across the antimeridian, its longitudes go on beyond 180 or -180."""

_MAX_VERTICES = 40
# About 0.1 mm. Halving cannot separate vertices that coincide.
_MIN_SIDE_DEG = 1e-9
# An edge of this length bends by a few centimetres.
_LONGEST_EDGE_DEG = 0.01


def nearest_longitudes(lon_lat: Array, lon: float) -> Array:
    """Return the `[points, 2]` coordinates, with each longitude moved by whole turns to within 180° of `lon`."""
    return np.column_stack([lon_lat[:, 0] + 360 * np.round((lon - lon_lat[:, 0]) / 360), lon_lat[:, 1]])


def window_of(lon_lat: Array, margin_m: float) -> Window:
    """Return a window that holds the `[points, 2]` coordinates, and all that lies within `margin_m` of them."""
    lon_lat = nearest_longitudes(lon_lat, lon_lat[0, 0])
    west, south = lon_lat.min(axis=0).tolist()
    east, north = lon_lat.max(axis=0).tolist()
    margin = margin_m / 111_000
    wide = float(margin / np.cos(np.radians(max(-south, north))))
    return west - wide, max(south - margin, -90), east + wide, min(north + margin, 90)


def window_longitudes(lon_lat: Array, window: Window) -> Array:
    """Return the `[points, 2]` coordinates with longitudes as the window has them, which may be beyond 180°."""
    return nearest_longitudes(lon_lat, (window[0] + window[2]) / 2)


def simple_parts(shapes: Array, dimension: int) -> tuple[Array, Array]:
    """Return the single points (0), lines (1) or polygons (2) in the shapes, and the index of each one's shape."""
    parts = shapes
    owners = np.arange(len(shapes))
    while True:  # Collections may be nested.
        is_multiple = shapely.get_type_id(parts) >= shapely.GeometryType.MULTIPOINT
        if not is_multiple.any():
            break
        members, whose = shapely.get_parts(parts[is_multiple], return_index=True)
        parts = np.concatenate([parts[~is_multiple], members])
        owners = np.concatenate([owners[~is_multiple], owners[is_multiple][whose]])
    wanted = np.flatnonzero((shapely.get_dimensions(parts) == dimension) & ~shapely.is_empty(parts))
    wanted = wanted[np.argsort(owners[wanted], kind="stable")]
    return parts[wanted], owners[wanted]


def _jumps_antimeridian(part: shapely.Geometry) -> bool:
    """Whether a line or polygon steps from about 180° to about -180°. A box around most of the world does not."""
    lon, lat = shapely.get_coordinates(part).T
    steps = np.abs(np.diff(lon))
    return bool(((steps > 300) & (steps < 360)).any() and np.ptp(lat) < 90)


def _moved_into(parts: Array, window: Window) -> tuple[Array, Array]:
    """Return the parts whose bounds meet the window, in the window's longitudes, and their indices."""
    parts = parts.copy()
    west, _, east, _ = shapely.bounds(parts).T
    for wide in np.flatnonzero(east - west > 300):
        if _jumps_antimeridian(parts[wide]):
            parts[wide] = shapely.transform(parts[wide], lambda lon_lat: nearest_longitudes(lon_lat, 180))
    west, south, east, north = shapely.bounds(parts).T
    moved = []
    indices = []
    for turn in (0, -360, 360):
        meets = (west + turn <= window[2]) & (east + turn >= window[0]) & (south <= window[3]) & (north >= window[1])
        moved.append(shapely.transform(parts[meets], np.array([turn, 0]).__add__) if turn else parts[meets])
        indices.append(np.flatnonzero(meets))
    return np.concatenate(moved), np.concatenate(indices)


def repaired(shapes: Array) -> Array:
    """Make shapes valid. A ring that crosses itself covers all that it encloses, and overlapping polygons merge."""
    shapes = shapes.copy()
    is_invalid = ~shapely.is_valid(shapes)
    shapes[is_invalid] = shapely.make_valid(shapes[is_invalid], method="structure", keep_collapsed=False)
    return shapes


def clipped_parts(shapes: Array, dimension: int, window: Window) -> tuple[Array, Array]:
    """Return the valid points (0), lines (1) or polygons (2) within the window, and the index of each one's shape."""
    parts, owners = simple_parts(shapes, dimension)
    parts, kept = _moved_into(parts, window)
    owners = owners[kept]
    if dimension == 2 and len(parts):
        # A shape's polygons are repaired together, so that ground under two of them counts once.
        order = np.argsort(owners, kind="stable")
        owners, groups = np.unique(owners[order], return_inverse=True)
        parts = shapely.multipolygons(parts[order], indices=groups)
    parts = repaired(parts)
    bounds = shapely.bounds(parts)
    sticks_out = (bounds[:, :2] < window[:2]).any(axis=1) | (bounds[:, 2:] > window[2:]).any(axis=1)
    if dimension == 2:
        parts[sticks_out] = shapely.intersection(parts[sticks_out], shapely.box(*window))
    else:
        # An intersection would merge the stretches that a line runs along twice.
        parts[sticks_out] = shapely.clip_by_rect(parts[sticks_out], *window)
    parts, whose = simple_parts(parts, dimension)
    return parts, owners[whose]


def polygons_on_plane(shapes: Array, lines: Array, plane: Proj, reach_m: float) -> tuple[Array, Array]:
    """Return the shapes' polygons in metres, as far as they lie within reach of the lines, and each one's shape.

    An edge that is straight in degrees bends on the plane, and the far side of the Earth has no place on it. So the
    polygons are clipped, and their long edges get more vertices, before they are projected.
    """
    window = window_of(shapely.get_coordinates(lines), 2 * reach_m)
    polygons, owners = clipped_parts(shapely.force_2d(shapes), 2, window)
    polygons = shapely.segmentize(polygons, _LONGEST_EDGE_DEG)
    return repaired(shapely.transform(polygons, plane, interleaved=False)), owners


def cut_polygons(polygons: Array) -> tuple[Array, Array]:
    """Halve valid polygons until each piece has few vertices. Return the pieces, and the index of each one's source."""
    pieces, owners = simple_parts(polygons, 2)
    done = []
    while True:
        bounds = shapely.bounds(pieces)
        sides = bounds[:, 2:] - bounds[:, :2]
        is_large = (shapely.get_num_coordinates(pieces) > _MAX_VERTICES) & (sides.max(axis=1) > _MIN_SIDE_DEG)
        done.append((pieces[~is_large], owners[~is_large]))
        if not is_large.any():
            return np.concatenate([some for some, _ in done]), np.concatenate([whose for _, whose in done])
        bounds = bounds[is_large]
        axis = sides[is_large].argmax(axis=1)
        rows = np.arange(is_large.sum())
        halves = np.tile(bounds + np.array([-1, -1, 1, 1]), (2, 1, 1))
        middles = (bounds[rows, axis] + bounds[rows, axis + 2]) / 2
        halves[0, rows, axis + 2] = middles
        halves[1, rows, axis] = middles
        halved = shapely.intersection(pieces[is_large], shapely.box(*halves.T).T)
        pieces, whose = simple_parts(halved.ravel(), 2)
        owners = np.tile(owners[is_large], 2)[whose]


def cut_lines(lines: Array) -> tuple[Array, Array]:
    """Cut lines into pieces of few vertices. Return the pieces, and the index of each one's source."""
    lon_lat, owners = shapely.get_coordinates(lines, return_index=True)
    # A vertex at a cut comes twice: it ends one piece and starts the next.
    rank = rank_within(owners)
    is_start = (rank % _MAX_VERTICES == 0) & (np.diff(owners, append=-1) == 0)
    rows = np.repeat(np.arange(len(owners)), 1 + (is_start & (rank > 0)))
    piece = np.cumsum(is_start[rows] & (np.diff(rows, append=-1) != 0)) - 1
    pieces = np.asarray(shapely.linestrings(lon_lat[rows], indices=piece)) if len(rows) else lines
    return pieces, owners[is_start]


def without_overlaps(polygons: Array) -> Array:
    """Return each valid polygon less the ground that earlier ones cover. It suits polygons that seldom overlap."""
    later, earlier = shapely.STRtree(polygons).query(polygons)
    is_ordered = earlier < later
    later = later[is_ordered]
    earlier = earlier[is_ordered]
    interiors_meet = shapely.relate_pattern(polygons[later], polygons[earlier], "T********")
    later = later[interiors_meet]
    earlier = earlier[interiors_meet]
    left = polygons.copy()
    rank = rank_within(later)
    for turn in range(rank.max(initial=-1) + 1):
        rows = later[rank == turn]
        left[rows] = shapely.difference(left[rows], polygons[earlier[rank == turn]])
    return left
