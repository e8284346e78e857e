"""Gives a vector to each point, polygon, route or GPS trace: the mean of its roads' vectors, weighted by length."""

import logging
import re
from collections.abc import Callable

import geopandas as gpd
import numpy as np
import pandas as pd
import shapely
from scipy import sparse

from garner_ray.analysis.embedded import EmbeddedCity
from garner_ray.arrays import Array
from garner_ray.errors import GarnerError
from garner_ray.geo.clipping import polygons_on_plane, simple_parts
from garner_ray.geo.line_matching import metres_travelled
from garner_ray.stages.roads import OWN_SUFFIX

log = logging.getLogger(__name__)

REACH_M = 250
"""A point, or any shape that has no road of its own, takes the nearest street within this distance."""
MAX_RADIUS_M = 5000
# Streets that are this much further off than the nearest count too, so both directions and a junction's streets do.
_TIE_M = 0.01
_BATCH_SHAPES = 2048
_OUTWARDS = np.array([-1, -1, 1, 1])


def _nearest(city: EmbeddedCity, shapes: Array) -> pd.DataFrame:
    """Pair each shape (`part`) with the `row` of each road of its nearest street, if one is within reach."""
    nearest, distance_m = city.tree.query_nearest(shapes, REACH_M, return_distance=True, all_matches=False)
    found, rows = city.tree.query(shapes[nearest[0]], "dwithin", distance=distance_m + _TIE_M)
    part, rows = np.unique(np.hstack([nearest, [nearest[0][found], rows]]), axis=1)
    # A point has no length, so it counts as much as a millimetre of road.
    return pd.DataFrame({"part": part, "row": rows, "metres": city.street_shares[rows] / 1000})


def _within(city: EmbeddedCity, polygons: Array) -> pd.DataFrame:
    """Return the `metres` of each road's `row` in each polygon (`part`). A street's two directions count half each."""
    part, rows = city.tree.query(polygons, "intersects")
    lines = city.flat_lines[rows]
    shapely.prepare(polygons)
    is_cut = ~shapely.contains_properly(polygons[part], lines)
    lines[is_cut] = shapely.intersection(lines[is_cut], polygons[part[is_cut]])
    found = pd.DataFrame({"part": part, "row": rows, "metres": shapely.length(lines) * city.street_shares[rows]})
    return found[found["metres"] > 0]


def _along(city: EmbeddedCity, lines: Array) -> pd.DataFrame:
    """Return the `metres` that each line (`part`) travels on each road's `row`."""
    return metres_travelled(lines, city.network).rename(columns={"route": "part"})


def _flat_parts(city: EmbeddedCity, shapes: Array, radius_m: float) -> tuple[Array, Array]:
    """Return the simple parts of the shapes, in metres, and the shape of each. Only those near the city are kept."""
    polygons, owners = polygons_on_plane(shapes, city.lines, city.plane, REACH_M + radius_m)
    groups = [(polygons, owners)]
    without_heights = shapely.force_2d(shapes)
    for dimension in (0, 1):
        parts, owners = simple_parts(without_heights, dimension)
        groups.append((shapely.transform(parts, city.plane, interleaved=False), owners))
    # A polygon without an area, such as the box around one point, still says where it is.
    is_sliver = (shapely.get_dimensions(shapes) == 2) & (shapely.area(shapes) == 0) & ~shapely.is_empty(shapes)
    slivers = np.setdiff1d(np.flatnonzero(is_sliver), groups[0][1])
    groups.append((shapely.transform(shapely.centroid(shapes[slivers]), city.plane, interleaved=False), slivers))
    parts, owners = map(np.concatenate, zip(*groups, strict=True))
    is_placed = np.isfinite(shapely.bounds(parts)).all(axis=1)
    parts = parts[is_placed]
    owners = owners[is_placed]
    if radius_m and len(parts):
        # A shape's parts grow together, so that a road near two of them counts once.
        order = np.argsort(owners, kind="stable")
        owners, numbers = np.unique(owners[order], return_inverse=True)
        grown = shapely.buffer(shapely.geometrycollections(parts[order], indices=numbers), radius_m)
        parts, within = simple_parts(grown, 2)
        owners = owners[within]
    parts = np.where(shapely.length(parts) == 0, shapely.centroid(parts), parts)
    is_near = shapely.intersects(parts, shapely.box(*shapely.total_bounds(city.flat_lines) + REACH_M * _OUTWARDS))
    return parts[is_near], owners[is_near]


def _road_metres(city: EmbeddedCity, shapes: Array, radius_m: float) -> sparse.csr_array:
    """Return `[shapes, roads]`: the metres of each road that belong to each shape."""
    parts, owners = _flat_parts(city, shapes, radius_m)
    lines = np.flatnonzero(shapely.get_dimensions(parts) == 1)
    areas = np.flatnonzero(shapely.area(parts) > 0)

    def roads_of(some: Array, find: Callable[[EmbeddedCity, Array], pd.DataFrame]) -> pd.DataFrame:
        pairs = find(city, parts[some])
        return pairs.assign(part=some[pairs["part"]])

    found = [roads_of(lines, _along)] if len(lines) else []
    found += [roads_of(some, _within) for some in np.array_split(areas, len(areas) // _BATCH_SHAPES + 1)]
    roadless = np.setdiff1d(np.arange(len(parts)), pd.concat(found)["part"])
    pairs = pd.concat([*found, roads_of(roadless, _nearest)])
    cells = owners[pairs["part"]], pairs["row"]
    return sparse.csr_array((pairs["metres"].to_numpy(np.float32), cells), shape=(len(shapes), len(city.table)))


def with_shapes_columns(shapes: gpd.GeoDataFrame, found: pd.DataFrame) -> gpd.GeoDataFrame:
    """Add the columns of `found` to the user's. A user's column whose name clashes, such as `e0`, gets a suffix."""
    taken = "|".join([*found, r"e\d+", "fid"])
    if shapes.geometry.name != "geometry":
        shapes = shapes.rename_geometry("geometry")
    shapes = shapes.rename(columns=lambda name: name + OWN_SUFFIX if re.fullmatch(taken, str(name), re.I) else name)
    return shapes.assign(**{name: column.to_numpy() for name, column in found.items()})


def embed_shapes(city: EmbeddedCity, shapes: Array, radius_m: float = 0) -> tuple[Array, pd.DataFrame]:
    """Return a vector for each shape in WGS 84, or NaN if it has no road; and its `roads` and their `road_length_m`."""
    if not 0 <= radius_m <= MAX_RADIUS_M:
        raise GarnerError(f"The radius is {radius_m:g} m. It must be from 0 to {MAX_RADIUS_M:,}.")
    metres = _road_metres(city, shapes, radius_m)
    totals = metres.sum(axis=1)
    vectors = (metres @ city.vectors) / np.where(totals > 0, totals, np.nan)[:, None].astype(np.float32)
    lost = int((totals == 0).sum())
    if lost == len(shapes) > 1:
        raise GarnerError(
            f"None of the {len(shapes):,} shapes lies near a road of {city.store.name}. Check their CRS, and that "
            "longitude and latitude are not swapped."
        )
    if lost:
        log.warning(f"{lost:,} of {len(shapes):,} shapes are empty or far from every road. Their vectors are NaN")
    return vectors, pd.DataFrame({"roads": np.diff(metres.indptr), "road_length_m": totals.astype(float).round(1)})
