"""Runs a search for one query of any kind, or for a batch of queries that share one calibration."""

import logging
import os
from dataclasses import KW_ONLY, dataclass
from typing import Any

import geopandas as gpd
import numpy as np
import pandas as pd

from garner_ray.analysis.embedded import EmbeddedCity
from garner_ray.analysis.search.across import OtherCities
from garner_ray.analysis.search.confidence import Confidence
from garner_ray.analysis.search.queries import metres_of_route, read_located_photos, read_queries, rows_of_roads
from garner_ray.analysis.search.similar_roads import Search, UnusablePhotoError
from garner_ray.errors import GarnerError

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class SearchRequest:
    """The options of one call of `City.search`, which apply to each of its queries."""

    city: EmbeddedCity
    search: Search
    _: KW_ONLY
    top: int
    min_distance_m: float
    distinct: bool
    others: OtherCities | None = None
    """The cities to look in, in place of this one."""

    def for_one(self, kind: str, query: Any, calibrate: object) -> gpd.GeoDataFrame:
        """Return the best roads for a query whose `kind` is `road`, `route`, `photo` or `text`."""
        self._refuse_unused_options(kind, calibrate)
        return self._best_roads(kind, query, self._confidence(calibrate))

    def for_each(self, queries: object, calibrate: object) -> gpd.GeoDataFrame:
        """Return the best roads for each query in a folder or a table, with the `query`'s name and their `rank`."""
        named = read_queries(queries)
        (kind,) = {kind for _, query in named for kind in query}
        self._refuse_unused_options(kind, calibrate)
        confidence = self._confidence(calibrate)
        found = []
        for name, query in named:
            try:
                roads = self._best_roads(kind, query[kind], confidence)
            except UnusablePhotoError as error:
                log.warning(f"Left out: {error}")
                continue
            roads = roads.rename(columns={"query": "query_own", "rank": "rank_own"})
            roads.insert(0, "query", name)
            roads.insert(1, "rank", np.arange(1, len(roads) + 1))
            found.append(roads)
        if not found:
            raise GarnerError("None of the photos can be used. Check their paths, which start from the table's folder.")
        return pd.concat(found, ignore_index=True)

    def _refuse_unused_options(self, kind: str, calibrate: object) -> None:
        if calibrate is not None and kind != "photo":
            raise GarnerError("--calibrate gives a confidence to a search by photo. Leave it out.")
        if self.others and (kind not in ("road", "route") or self.min_distance_m):
            raise GarnerError("Other cities are searched by --road or --route, and with no least distance.")
        if self.min_distance_m and kind not in ("road", "route"):
            raise GarnerError("A least distance is measured from a road. Leave it out, or search by road.")

    def _confidence(self, calibrate: object) -> Confidence | None:
        return None if calibrate is None else self.search.calibrated(read_located_photos(calibrate))

    def _best_roads(self, kind: str, query: Any, confidence: Confidence | None) -> gpd.GeoDataFrame:
        if kind == "photo":
            return self.search.like_photo(os.fspath(query), self.top, confidence, distinct=self.distinct)
        if kind == "text":
            return self.search.like_text(query, self.top, distinct=self.distinct)
        if kind == "route":
            metres = metres_of_route(self.city, query)
        else:
            metres = self.city.roads["length_m"].take(rows_of_roads(self.city, query))
        if self.others:
            return self.others.like_mean(metres, self.top, distinct=self.distinct)
        return self.search.like_mean(metres, self.top, self.min_distance_m, distinct=self.distinct)
