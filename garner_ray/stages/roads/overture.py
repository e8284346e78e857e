"""Reads Overture Maps' transportation segments. A segment may pass junctions, and its rules may vary along it."""

import json
import re
from collections.abc import Iterator
from itertools import pairwise
from typing import Any

import geopandas as gpd
import numpy as np
import pyarrow as pa
import shapely

from garner_ray.arrays import Array
from garner_ray.errors import GarnerError, first_line
from garner_ray.geo.lines import EARTH
from garner_ray.stages.roads import Network
from garner_ray.stages.roads.lines import TAGS, DirectedLines
from garner_ray.stages.roads.ways import Ways, is_in_network, join_ways

Record = dict[str, Any]

_SAME_POINT_M = 0.05
_CARS = {"vehicle", "motor_vehicle", "car"}
_MODES: dict[Network, set[str]] = {"drive": _CARS, "all": _CARS, "walk": {"foot"}, "bike": {"vehicle", "bicycle"}}
_LINKED_CLASSES = ("motorway", "trunk", "primary", "secondary", "tertiary")


def is_overture(frame: gpd.GeoDataFrame) -> bool:
    """Whether a layer has the columns of Overture's transportation segments."""
    return {"id", "subtype", "class"} <= set(frame) and bool({"connectors", "connector_ids"} & set(frame))


def _parse_nested(value: Any) -> Any:
    """Return a nested value as a list or a dict, or else None. GeoJSON and GeoPackage hold these as JSON text."""
    if isinstance(value, str):
        value = json.loads(value)
    if isinstance(value, np.ndarray):
        return list(value)
    return value if isinstance(value, list | dict) else None


def _rules_at(segment: Record, column: str, at: float) -> Iterator[Record]:
    """Yield the rules in a segment's `column` that hold at the fraction `at` of its length."""
    for rule in _parse_nested(segment.get(column)) or []:
        start, end = _parse_nested(rule.get("between")) or (0, 1)
        if start <= at <= end:
            yield rule


def _is_conditional(when: Record) -> bool:
    return bool(when.get("during") or any(_parse_nested(when.get(key)) for key in ("using", "recognized", "vehicle")))


def _open_headings(segment: Record, at: float, network: Network) -> set[str]:
    """Return the headings open to the network at the fraction `at` of a segment. The last rule that applies wins."""
    headings = {"forward", "backward"}
    for rule in _rules_at(segment, "access_restrictions", at):
        when = rule.get("when") or {}
        modes = _parse_nested(when.get("mode"))
        is_denied = rule["access_type"] == "denied"
        is_private = "as_private" in (_parse_nested(when.get("recognized")) or [])
        ruled = {when["heading"]} if when.get("heading") else {"forward", "backward"}
        if (modes and not _MODES[network] & set(modes)) or (network == "walk" and len(ruled) == 1):
            continue
        if is_private and not is_denied:
            return set()
        if _is_conditional(when) or (network == "all" and modes and len(ruled) == 2):
            continue
        # A rule that opens a road to a mode does not make a one-way street two-way, unless it names the heading.
        if is_denied:
            headings -= ruled
        elif len(ruled) == 1 or not headings:
            headings |= ruled
    return headings


def _is_general(rule: Record) -> bool:
    """Whether a rule holds for any car at any hour."""
    when = rule.get("when") or {}
    modes = _parse_nested(when.get("mode"))
    return not (_is_conditional(when) or (modes and not _CARS & set(modes)))


def _tags(segment: Record, at: float, headings: set[str]) -> dict[str, str | None]:
    """Return the OSM tags that describe a segment at the fraction `at` of its length."""
    flags = {flag for rule in _rules_at(segment, "road_flags", at) for flag in rule["values"]}
    subclass = next((rule["value"] for rule in _rules_at(segment, "subclass_rules", at)), segment.get("subclass"))
    highway = "road" if segment["class"] == "unknown" else segment["class"]
    if highway in _LINKED_CLASSES and ("is_link" in flags or subclass == "link"):
        highway += "_link"
    if flags & {"is_under_construction", "is_abandoned"}:
        highway = "construction"
    rules = [rule for rule in _rules_at(segment, "speed_limits", at) if rule.get("max_speed") and _is_general(rule)]
    # A limit for one heading counts only on a one-way road that has no limit for both headings.
    for_both = [rule for rule in rules if not (rule.get("when") or {}).get("heading")]
    rules = for_both or [rule for rule in rules if len(headings) == 1 and rule["when"]["heading"] in headings]
    limits = [rule["max_speed"] for rule in rules]
    return {
        "highway": highway,
        "maxspeed": ";".join(f"{limit['value']} {limit['unit']}" for limit in limits) or None,
        "bridge": "yes" if "is_bridge" in flags else None,
        "tunnel": "yes" if "is_tunnel" in flags else None,
        "name": (_parse_nested(segment.get("names")) or {}).get("primary"),
    }


def _pieces(segment: Record) -> Iterator[tuple[str, str, float, Array]]:
    """Cut a segment at its connectors. Yield each piece's two connector ids, its midpoint's fraction and its points."""
    points = shapely.get_coordinates(segment["geometry"])
    along_m = np.cumsum([0, *EARTH.line_lengths(*points.T)])
    # Overture's splitter gives every piece the original segment's id, and the range of that segment which it covers.
    first = segment.get("start_lr", 0)
    last = segment.get("end_lr", 1)
    cuts = {0.0: f"{segment['id']}@{first:g}", 1.0: f"{segment['id']}@{last:g}"}
    connectors = _parse_nested(segment["connectors"]) or []
    joints = {float(connector["at"]): connector["connector_id"] for connector in connectors}
    if joints and first <= min(joints) and max(joints) <= last and (first, last) != (0, 1):
        joints = {(at - first) / (last - first): joint for at, joint in joints.items()}
    cuts |= joints

    def point(at_m: float) -> Any:
        nearest = np.abs(along_m - at_m).argmin()
        is_vertex = abs(along_m[nearest] - at_m) < _SAME_POINT_M
        return points[nearest] if is_vertex else [np.interp(at_m, along_m, values) for values in points.T]

    for start, end in pairwise(sorted(cuts)):
        start_m = start * along_m[-1]
        end_m = end * along_m[-1]
        inner = points[(along_m >= start_m + _SAME_POINT_M) & (along_m <= end_m - _SAME_POINT_M)]
        yield cuts[start], cuts[end], (start + end) / 2, np.vstack([point(start_m), inner, point(end_m)])


def _way_ids(segment: Record) -> list[int]:
    records = (str(source.get("record_id")) for source in _parse_nested(segment.get("sources")) or [])
    return [int(found[1]) for record in records if (found := re.match(r"w([0-9]{1,18})\b", record))]


def _ways(frame: gpd.GeoDataFrame, network: Network) -> tuple[Ways, Array, int]:
    """Convert segments to ways. Also return the connector ids by node number, and how many segments were left out."""
    ends = []
    osm_ids = []
    tags = []
    directions = []
    points = [np.empty((0, 2))]
    used = set()
    roads = frame[(frame["subtype"] == "road") & (frame.geom_type == "LineString")]
    for number, segment in enumerate(roads.fillna({"start_lr": 0, "end_lr": 1}).to_dict("records")):
        for start, end, at, line in _pieces(segment):
            headings = _open_headings(segment, at, network)
            found = _tags(segment, at, headings)
            if headings and is_in_network(found.get, network):
                used.add(number)
                ends += [start, end]
                osm_ids.append(_way_ids(segment))
                tags.append(tuple(map(found.get, TAGS)))
                directions.append(("forward" in headings) - ("backward" in headings))
                points.append(line)
    connectors, numbers = np.unique(np.array(ends, dtype=object), return_inverse=True)
    sizes = np.array([len(line) for line in points[1:]], dtype=np.int64)
    # Connectors get the lowest node numbers, so that an isolated ring is cut at a connector.
    node_ids = len(connectors) + np.arange(sizes.sum())
    last = np.cumsum(sizes) - 1
    node_ids[last - sizes + 1] = numbers[::2]
    node_ids[last] = numbers[1::2]
    lon, lat = np.concatenate(points).T
    ways = Ways(
        osm_ids=pa.array(osm_ids, pa.list_(pa.int64())),
        tags=tags,
        directions=np.array(directions),
        node_way=np.repeat(np.arange(len(sizes)), sizes),
        node_ids=node_ids,
        lon=lon,
        lat=lat,
    )
    return ways, connectors, len(frame) - len(used)


def _drop_duplicates(frame: gpd.GeoDataFrame) -> gpd.GeoDataFrame:
    """Drop the repeats and older versions of segments that overlapping downloads leave. Keep a split one's pieces."""
    if "version" in frame:
        is_older = frame["version"] < frame.groupby("id")["version"].transform("max")
        frame = frame[~is_older.fillna(False)]
    return frame[~frame[["id"]].assign(line=frame.geometry.to_wkb()).duplicated()]


def read_overture(
    frame: gpd.GeoDataFrame, *, label: str, network: Network, area: shapely.Geometry | None
) -> DirectedLines:
    """Cut Overture's segments at their connectors, and join those of the network into directed roads."""
    if "connectors" not in frame:
        raise GarnerError(f"{label} has no `connectors` column to say where segments meet. Use a later release.")
    try:
        ways, connectors, left_out = _ways(_drop_duplicates(frame), network)
    except (ValueError, TypeError, LookupError, AttributeError, RecursionError) as error:
        raise GarnerError(
            f"The nested columns of {label} are not as Overture writes them ({first_line(error)}). "
            "Download the segments again, as GeoParquet."
        ) from None
    roads = join_ways(ways, label=label, network=network, area=area)
    roads.u = connectors[roads.u]
    roads.v = connectors[roads.v]
    roads.counts = {"segments_outside_the_network": left_out}
    return roads
