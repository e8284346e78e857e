"""Condenses the results of `City`'s methods into the figures and short tables that the commands print."""

from dataclasses import dataclass

import geopandas as gpd
import pandas as pd
import shapely

from garner_ray.analysis.changes import changed_streets, count_changes, counts_text, moved_streets
from garner_ray.analysis.predict.prediction import score_line

__all__ = ["STEADY_COSINE", "ChangeReport", "change_report", "located_hits", "score_line"]

STEADY_COSINE = 0.99


@dataclass(frozen=True)
class ChangeReport:
    """The gist of what `City.diff` found."""

    counts: dict[str, int]
    """The number of roads with each kind of change."""
    counts_text: str
    changed_streets: pd.DataFrame
    moved_streets: pd.DataFrame
    steady_share: float | None
    """The share of the remaining roads whose cosine with their earlier vector is over `STEADY_COSINE`."""
    no_cosine_because: str | None


def change_report(changes: gpd.GeoDataFrame, top: int) -> ChangeReport:
    """Count a diff's changes, and list the `top` streets that changed and those whose vectors moved most."""
    counts = count_changes(changes)
    cosines = changes.drop_duplicates("road_id")["cosine"].dropna()
    return ChangeReport(
        counts=counts,
        counts_text=counts_text(counts),
        changed_streets=changed_streets(changes)[:top],
        moved_streets=moved_streets(changes)[:top],
        steady_share=float((cosines > STEADY_COSINE).mean()) if len(cosines) else None,
        no_cosine_because=changes.attrs["no_cosine_because"],
    )


def located_hits(found: gpd.GeoDataFrame) -> pd.DataFrame:
    """Return a search's own columns, with each road's name and class, and the `lon` and `lat` of its midpoint."""
    midpoints = shapely.line_interpolate_point(found.geometry.values, 0.5, normalized=True)
    lon, lat = shapely.get_coordinates(midpoints).T
    of_the_search = found.columns[: found.columns.get_loc("u")]  # The user's own columns may have any name.
    return found[[*of_the_search, "name", "highway"]].assign(lon=lon, lat=lat)
