"""A stand-in for a finished city, which takes no training."""

from functools import cached_property
from types import SimpleNamespace

import h3
import numpy as np
import pandas as pd
import pyarrow as pa
import shapely

from garner_ray.analysis.comparability import VectorSpace
from garner_ray.analysis.embedded import EmbeddedCity, as_frame
from garner_ray.analysis.predict.prediction import CityFeatures, predict
from garner_ray.geo.lines import measure
from garner_ray.labels.assignment import labels_by_id
from tests.made_up import street_grid


class PlainCity(EmbeddedCity):
    """Enough roads and districts to measure a rate on, with random vectors. A way is a few segments in a row."""

    inputs, has_photos, for_predict = None, False, cached_property(CityFeatures)
    store = SimpleNamespace(name="grid", options=lambda: "--city grid")
    vector_space = VectorSpace("grid", "one model", "one model", None)

    def __init__(self, side=60, **place):
        streets, rng = street_grid(side, **place), np.random.default_rng(0)
        self.lines, count = np.array(streets.geometry.values), len(streets)
        self.ways = np.arange(count) // 4
        self.vectors = rng.normal(size=(count, 12)).astype(np.float32)
        columns = {
            "road_id": list(map(str, range(count))),
            **{name: streets[name].to_numpy() for name in ("name", "highway", "oneway")},
            **{name: np.zeros(count, bool) for name in ("bridge", "tunnel")},
            **{name: pa.nulls(count, pa.string()) for name in ("junction", "access")},
            "lanes": rng.integers(1, 5, count),
            "maxspeed_kph": pa.nulls(count, pa.float64()),
            "length_m": measure(self.lines)[0],
            "osm_way_ids": self.ways[:, None].tolist(),
            "h3": [h3.latlng_to_cell(point.y, point.x, 9) for point in shapely.centroid(self.lines)],
            "geometry": shapely.to_wkb(self.lines),
        }
        self.table = pa.table(columns)
        self.roads = as_frame(self.table)


def predicted(city, values, is_given, coverage=0.9, other=None, **options):
    given = pd.Series(values, city.roads["road_id"])[is_given]
    labels, other = labels_by_id(given, city.table), other and other.for_predict
    return predict(city.for_predict, labels, "labels", "auto", coverage, other=other, **options)


def hidden_roads(result, truth):
    roads = result.roads.assign(truth=truth, error=(result.roads["prediction"] - truth).abs())
    return roads.assign(is_held=roads["truth"].between(roads["lower"], roads["upper"]))[roads["label"].isna()]
