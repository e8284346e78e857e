"""Gives each road its parsed attributes, its true length and its H3 cell."""

from collections.abc import Callable

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import shapely
from pyproj import Geod

from garner_ray.arrays import Array
from garner_ray.cells import ROAD_RESOLUTION, cells_at
from garner_ray.geometry import road_lines
from garner_ray.roads import tags

_EARTH = Geod(ellps="WGS84")


def measure(lines: Array) -> tuple[Array, Array, Array]:
    """Each line's length in metres, and the longitude and latitude halfway along it."""
    # In one orientation, so that both directions of a street get the same figures to the last bit.
    points, owners = shapely.get_coordinates(shapely.normalize(lines), return_index=True)
    (lon, lat), within = points.T, np.diff(owners) == 0
    azimuth, _, step_m = _EARTH.inv(lon[:-1], lat[:-1], lon[1:], lat[1:])
    # Whole micrometres add up exactly, wherever in the block a line lies.
    along = np.concatenate([[0], np.cumsum(np.round(step_m * within * 1e6).astype(np.int64))])
    first = np.flatnonzero(np.diff(owners, prepend=-1))
    last = np.append(first[1:], len(owners)) - 1
    halfway = (along[first] + along[last]) // 2
    step = np.clip(np.searchsorted(along, halfway, side="right") - 1, first, last - 1)
    mid_lon, mid_lat, _ = _EARTH.fwd(lon[step], lat[step], azimuth[step], (halfway - along[step]) / 1e6)
    return (along[last] - along[first]) / 1e6, mid_lon, mid_lat


def _parse(column: pa.ChunkedArray, parser: Callable[[str | None], object], kind: pa.DataType) -> pa.Array:
    encoded = column.combine_chunks().dictionary_encode(null_encoding="encode")
    return pa.array([parser(text) for text in encoded.dictionary.to_pylist()], kind).take(encoded.indices)


def describe_roads(raw: pa.Table) -> pa.Table:
    length_m, lon, lat = measure(road_lines(raw))
    lanes = _parse(raw["lanes"], tags.parse_lanes, pa.int32())
    maxspeed_kph = _parse(raw["maxspeed"], tags.parse_maxspeed_kph, pa.float64())
    return pa.table(
        {
            **{name: raw[name] for name in ("road_id", "u", "v", "name")},
            "highway": _parse(raw["highway"], tags.parse_highway, pa.string()),
            "oneway": raw["oneway"],
            "lanes": lanes,
            "maxspeed_kph": maxspeed_kph,
            "bridge": _parse(raw["bridge"], tags.parse_flag, pa.bool_()),
            "tunnel": _parse(raw["tunnel"], tags.parse_flag, pa.bool_()),
            "junction": _parse(raw["junction"], tags.parse_junction, pa.string()),
            "access": _parse(raw["access"], tags.parse_access, pa.string()),
            "length_m": length_m,
            **{
                name: raw[name]
                for name in ("osm_way_ids", "geometry", "start", "end", "attributes")
                if name in raw.column_names
            },
            "cell": cells_at(lon=lon, lat=lat, resolution=ROAD_RESOLUTION),
            "unreadable_lanes": pc.and_(pc.is_valid(raw["lanes"]), pc.is_null(lanes)),
            "unreadable_maxspeed": pc.and_(pc.is_valid(raw["maxspeed"]), pc.is_null(maxspeed_kph)),
        }
    )
