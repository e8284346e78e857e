"""Gathers the features that `predict` learns from out of a trained city, and drops those that are withheld."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import pandas as pd
import shapely

from garner_ray.analysis.embedded import EmbeddedCity
from garner_ray.analysis.predict.features import RoadFeatures
from garner_ray.analysis.traits import named_inputs
from garner_ray.arrays import Array, vector_matrix
from garner_ray.columns.named import leaks_road_class, matches_name
from garner_ray.components import axes_of_covariance, covariance_of
from garner_ray.errors import GarnerError, did_you_mean
from garner_ray.geo.lines import measure, plane_at
from garner_ray.geo.nearby import to_ecef
from garner_ray.graphs.streets import headings
from garner_ray.labels.units import road_ways, streets_in_districts
from garner_ray.probes.scoring import road_districts
from garner_ray.probes.stored import StoredArray

EMBEDDING = "embedding"
NEARBY = "nearby"
LOCAL_COLUMNS = ("position.", "photos.component_")
"""The prefixes of the columns that mean something else in each city."""
_PHOTO_COMPONENTS = 16
_SAMPLE_ROADS = 10_000


@dataclass(frozen=True)
class Axes:
    """A city's origin for positions, and its photos' principal axes. A predictor keeps them for a later map."""

    lon: float
    lat: float
    photo_directions: StoredArray

    @classmethod
    def of(cls, city: EmbeddedCity) -> Self:
        """Take the origin from the city's middle road, and fit the axes to a sample of its roads' photos."""
        lon, lat = shapely.get_coordinates(city.lines[len(city.lines) // 2])[0].tolist()
        if not city.has_photos:
            return cls(lon, lat, np.empty((0, 0)))
        vectors = vector_matrix(city.pooled("embedding")[1])
        sample = vectors[:: len(vectors) // _SAMPLE_ROADS + 1]
        _, directions = axes_of_covariance(covariance_of(sample), _PHOTO_COMPONENTS)
        return cls(lon, lat, directions.astype(np.float32))


def _photos(city: EmbeddedCity, directions: Array) -> pd.DataFrame:
    """Return the principal components of each road's photos, with NaN for a road that has none."""
    rows, column = city.pooled("embedding")
    components = pd.DataFrame(vector_matrix(column) @ directions, rows)
    return components.reindex(range(len(city.table))).add_prefix("photos.component_")


def gather_features(city: EmbeddedCity, axes: Axes) -> RoadFeatures:
    """Return every road's features, with its position and photos measured on these `axes`."""
    lengths_m, lon, lat = measure(city.lines)
    inputs = city.inputs
    parts = [named_inputs(city)]
    if city.has_photos and axes.photo_directions.size and (inputs is None or "photos.count" in inputs):
        parts.append(_photos(city, axes.photo_directions))
    if inputs is None or "position.lon" in inputs:
        # Trees split on one column at a time, and streets run in any direction, so add the diagonals.
        east, north = plane_at(lon=axes.lon, lat=axes.lat)(lon, lat)
        along = {"east": east, "north": north, "northeast": north + east, "northwest": north - east}
        parts.append(pd.DataFrame(along).add_prefix("position."))
    columns = pd.concat(parts, axis=1).drop(columns=["position.lon", "position.lat"], errors="ignore")
    segments = city.streets
    districts = road_districts(city.table)
    names = pd.factorize(city.roads["name"])[0]
    ways = road_ways(city.table["osm_way_ids"], segments, streets_in_districts(names, segments, districts))
    bearings = np.radians(headings(city.lines)[:, 0])
    is_class_known = any(matches_name(name, "attributes.highway") for name in columns)
    road_classes = pd.factorize(city.roads["highway"])[0]
    return RoadFeatures(
        vectors=city.vectors,
        columns=columns.to_numpy(np.float32),
        names=list(columns),
        places=to_ecef(np.column_stack([lon, lat])),
        headings=np.column_stack([np.sin(bearings), np.cos(bearings)]),
        lengths_m=lengths_m,
        segments=segments,
        ways=ways,
        streets=np.where(names < 0, -1 - ways, names),
        road_classes=road_classes if is_class_known else np.zeros_like(road_classes),
        districts=districts,
        transferred=np.empty((len(districts), 0), dtype=np.float32),
    )


def stack_cities(first: RoadFeatures, second: RoadFeatures) -> RoadFeatures:
    """Concatenate two cities' roads, keeping only the columns that mean the same in both."""
    shared = [name for name in first.names if name in second.names and not name.startswith(LOCAL_COLUMNS)]
    first = first.keeping(shared)
    added = second.keeping(shared).arrays
    both: dict[str, Any] = {name: np.concatenate([array, added[name]]) for name, array in first.arrays.items()}
    return replace(first, **both)


def drop_columns(features: RoadFeatures, columns: Collection[str], *, embedding: bool = False) -> RoadFeatures:
    """Drop `columns`. The embedding was made from them all, so it is dropped with any, or if `embedding` is set."""
    dropped = set(columns)
    if any(matches_name(column, "attributes.highway") for column in dropped):
        dropped |= set(filter(leaks_road_class, features.names))
        features = replace(features, road_classes=np.zeros_like(features.road_classes))
    features = features.keeping([column for column in features.names if column not in dropped])
    return replace(features, vectors=features.vectors[:, :0]) if dropped or embedding else features


def _phrase_columns(columns: list[str]) -> list[str]:
    """Return the columns of phrases, which are read from the photos and so are dropped with them."""
    return [column for column in columns if column.startswith("phrases.")]


def without_unshared(features: RoadFeatures, names: Sequence[str]) -> RoadFeatures:
    """Drop the named inputs, which another city lacks, and the embedding if there are any. Some may be absent."""
    columns = [column for column in features.names if any(matches_name(column, name) for name in names)]
    if "photos" in names:
        columns += _phrase_columns(features.names)
    return drop_columns(features, columns, embedding=bool(names))


def withhold(cities: list[RoadFeatures], names: Sequence[str]) -> list[RoadFeatures]:
    """Return each city's features without the inputs that the `--without` options name."""
    every = [column for city in cities for column in city.names]
    dropped = []
    for name in names:
        if name in (EMBEDDING, NEARBY):
            continue
        named = [column for column in every if matches_name(column, name)]
        if not named:
            parts = [column.partition("=")[0].partition(".") for column in every]
            hint = did_you_mean(name, [EMBEDDING, NEARBY, *(part[0] for part in parts), *(part[2] for part in parts)])
            raise GarnerError(f"--without {name} names nothing that the city has. {hint}")
        dropped += named
        if name == "photos":
            dropped += _phrase_columns(every)
    return [drop_columns(city, dropped, embedding=EMBEDDING in names) for city in cities]
