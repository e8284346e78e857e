"""The places and their tasks, and how each task's file gives a label to the roads. An unlabelled road has NaN."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import geopandas as gpd
import numpy as np
import osmium
import pandas as pd
import shapely

from garner_ray.readers.osm.areas import tagged_areas

_LAND_USES = ("commercial", "construction", "education", "industrial", "residential", "retail", "institutional")
_MIN_CLASS_SHARE = 0.03
Labeller = Callable[[gpd.GeoDataFrame, Path], pd.Series]
"""Gives labels by the roads' row, from the roads in a metric CRS and a file."""


def of_ways(roads: gpd.GeoDataFrame, file: Path) -> pd.Series:
    """Label each road with the mean value of its OSM ways, from a table of `way_id` and `value`."""
    by_way = pd.read_csv(file).groupby("way_id")["value"].mean()
    return roads["osm_way_ids"].explode().map(by_way).astype(float).groupby(level=0).mean()


def of_junction_pairs(roads: gpd.GeoDataFrame, file: Path) -> pd.Series:
    """Label each road with its speed, from a table of `u`, `v` and `speed_kph`."""
    speeds = pd.read_csv(file, dtype={"u": str, "v": str}).groupby(["u", "v"])["speed_kph"].mean()
    return roads[["u", "v"]].astype(str).join(speeds, on=["u", "v"])["speed_kph"]


def _points(roads: gpd.GeoDataFrame, file: Path) -> gpd.GeoDataFrame:
    table = pd.read_csv(file)
    return gpd.GeoDataFrame(table, geometry=gpd.points_from_xy(table["lon"], table["lat"]), crs=4326).to_crs(roads.crs)


def _by_road(roads: gpd.GeoDataFrame, points: gpd.GeoDataFrame, limit_m: float) -> pd.DataFrame:
    """Index the points by their nearest road. A street's two directions are made identical, so both get a point."""
    lines = gpd.GeoDataFrame(geometry=roads.normalize().set_precision(0.01))
    return points.sjoin_nearest(lines, max_distance=limit_m).set_index("index_right")


def _common(classes: pd.Series) -> pd.Series:
    return classes[classes.groupby(classes).transform("size") >= _MIN_CLASS_SHARE * len(classes)]


def point_means(roads: gpd.GeoDataFrame, file: Path) -> pd.Series:
    """Label each road with the mean value of the points that lie nearest to it, within 60 m."""
    return _by_road(roads, _points(roads, file), 60)["value"].groupby(level=0).mean()


def point_classes(roads: gpd.GeoDataFrame, file: Path) -> pd.Series:
    """Label each road with the commonest class of its nearest points. Rare classes are left out."""
    votes = _by_road(roads, _points(roads, file), 60)["value"]
    return _common(pd.crosstab(votes.index, votes.to_numpy()).idxmax(axis=1))


def log_events(roads: gpd.GeoDataFrame, file: Path) -> pd.Series:
    """Return log(1 + events) for the roads whose midpoint is within the events' bounding box."""
    events = _points(roads, file)
    surveyed = roads.index[roads.interpolate(0.5, normalized=True).intersects(shapely.box(*events.total_bounds))]
    return np.log1p(_by_road(roads, events, 25).index.value_counts().reindex(surveyed, fill_value=0))


def land_use(roads: gpd.GeoDataFrame, file: Path) -> pd.Series:
    """Label each road with the OSM land use within 30 m of its midpoint. Rare classes are left out."""
    shapes, uses = tagged_areas(osmium.io.File(file), "landuse", _LAND_USES)
    zones = gpd.GeoDataFrame({"use": uses}, geometry=shapes, crs=4326).to_crs(roads.crs)
    midpoints = gpd.GeoDataFrame(geometry=roads.interpolate(0.5, normalized=True))
    return _common(midpoints.sjoin_nearest(zones, max_distance=30)["use"].groupby(level=0).first())


def speed_limits(roads: gpd.GeoDataFrame, file: Path) -> pd.Series:
    """Return the speed limits that came with the map, so the file is not read again."""
    return roads["maxspeed_kph"]


@dataclass(frozen=True)
class Place:
    """A city to build and score. Its files are named by their paths in the data folder."""

    roads: str
    tasks: dict[str, tuple[Labeller, str]]
    """For each task's title, the function that labels the roads and the file that it reads."""
    images: str | None = None
    without: tuple[str, ...] = ()
    """Inputs to withhold from the model, because they are the labels."""


OF_CLASSES = (point_classes, land_use)
PLACES = {
    "manhattan": Place(
        "manhattan/roads.gpkg",
        {"speed": (of_ways, "manhattan/uber_speeds.csv"), "taxi speed": (of_junction_pairs, "manhattan/speeds.csv")},
    ),
    "midtown": Place("midtown/city.osm.pbf", {"speed": (of_ways, "manhattan/uber_speeds.csv")}),
    "seattle": Place(
        "seattle/city.osm.pbf",
        {"speed": (of_ways, "seattle/uber_speeds.csv"), "sidewalks": (of_ways, "seattle/sidewalk_scores.csv")},
    ),
    "baltimore": Place(
        "osm/baltimore.osm.pbf",
        {"land use": (land_use, "osm/baltimore.osm.pbf"), "crashes": (log_events, "baltimore/crashes.csv")},
    ),
    "liechtenstein": Place("osm/liechtenstein.osm.pbf", {"land use": (land_use, "osm/liechtenstein.osm.pbf")}),
    "raleigh": Place(
        "raleigh/roads.gpkg",
        {"decade built": (point_means, "raleigh/decade_built.csv")},
        "raleigh/clip_vectors.parquet",
    ),
    "philadelphia": Place(
        "philadelphia/roads.gpkg",
        {"crime": (point_means, "philadelphia/log_crimes.csv")},
        "philadelphia/photo_vectors.parquet",
    ),
    "san_francisco": Place(
        "san_francisco/roads.gpkg",
        {
            "zoning": (point_classes, "san_francisco/zoning.csv"),
            "parking meters": (point_classes, "san_francisco/metered_parking.csv"),
        },
        "san_francisco/clip_vectors.parquet",
    ),
    "dublin": Place(
        "dublin/roads.gpkg", {"NO₂": (of_ways, "dublin/no2.csv"), "traffic": (point_means, "dublin/log_aadt.csv")}
    ),
}
# Unlike the places above, this one played no part in choosing the recipes' design.
HELD_OUT_PLACES = {
    "malta": Place("osm/malta.osm.pbf", {"speed limit": (speed_limits, "osm/malta.osm.pbf")}, without=("maxspeed",)),
}
