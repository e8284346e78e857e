"""The type that every map reader returns, and the geometry functions that the readers share."""

from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa
import shapely

from garner_ray.arrays import Array
from garner_ray.errors import GarnerError
from garner_ray.readers.formats import Bounds

TAGS = ("highway", "lanes", "maxspeed", "bridge", "tunnel", "junction", "access", "name")
MODEL_COLUMN_PREFIX = "own:"
"""Prefix for the user's columns that the model reads: those that `roads.columns` names."""
PASSTHROUGH_PREFIX = "kept:"
"""Prefix for the map file's extra columns, which are only passed through to exports."""

# Ways are also read this far around an area, so that a road which crosses the area's edge ends at a true junction.
MARGIN_DEGREES = 0.05
# Libraries round bounds differently, so each is asked for about ten metres more than is needed.
_SLACK_DEGREES = 1e-4


@dataclass
class DirectedLines:
    """A map's directed roads, one entry each. Each line runs from its junction `u` to its junction `v`, in WGS 84."""

    lines: Array
    u: Array | None
    """The source's junction ids, as integers or text. None if the source has none."""
    v: Array | None
    columns: pa.Table
    """`oneway`, `osm_way_ids`, and each of `TAGS` as text; several values are joined by ';'."""
    counts: dict[str, int] = field(default_factory=dict)
    ids: pa.Array | None = None
    """The file's own `road_id` values, if it already has one row for each directed road."""
    end_levels: Array | None = None
    """The level of each road's two ends, `[roads, 2]`. Without junction ids, ends meet only on the same level."""
    notes: list[str] = field(default_factory=list)
    """Log messages that tell the user how the file was interpreted."""


def end_points(lines: Array) -> tuple[Array, Array]:
    """Return the lines' first points and their last points, each `[lines, 2]`."""
    first, last = (shapely.get_coordinates(shapely.get_point(lines, place)) for place in (0, -1))
    return first, last


def position_keys(lon_lat: Array) -> Array:
    """Return an integer key for each position, rounded to OSM's precision of about a centimetre."""
    lon = np.round(lon_lat[:, 0] * 1e7).astype(np.int64) % 3_600_000_000
    return np.asarray(lon * 1_800_000_001 + np.round((lon_lat[:, 1] + 90) * 1e7).astype(np.int64))


def bounds_to_read(area: shapely.Geometry) -> Bounds:
    """Return the bounds of an area, widened by the margin in which ways are read too."""
    west, south, east, north = area.bounds
    reach = MARGIN_DEGREES + _SLACK_DEGREES
    return max(west - reach, -180), max(south - reach, -90), min(east + reach, 180), min(north + reach, 90)


def outside_error(label: str, area: shapely.Geometry, network: str | None = None) -> GarnerError:
    """Return the error for a map that has no road in the city's area."""
    message = (
        f"No road of {label} lies in the city's area, {shapely.bounds(area).round(4).tolist()}. "
        "Check --place, --bbox or --boundary: longitude comes first."
    )
    if network:
        message += f" Only ways of the {network} network count."
    return GarnerError(message)
