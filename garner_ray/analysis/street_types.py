"""Groups the streets of one city, or of several, into types, and describes each by what sets it apart."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import combinations

import geopandas as gpd
import numpy as np
import pandas as pd
from sklearn.cluster import KMeans
from sklearn.exceptions import ConvergenceWarning
from sklearn.metrics import adjusted_rand_score
from threadpoolctl import threadpool_limits

from garner_ray.analysis.comparability import Comparison, compare
from garner_ray.analysis.embedded import EmbeddedCity, with_columns
from garner_ray.analysis.shared_inputs import embeddings_compare, local_inputs, without_unshared
from garner_ray.analysis.traits import NOTABLE, Traits, named_inputs
from garner_ray.arrays import Array
from garner_ray.components import axes_of_covariance, covariance_of
from garner_ray.errors import GarnerError

MAX_TYPES = 30
_COUNTS = range(5, 10)
_MIN_STREETS_PER_TYPE = 5
_COMPONENTS = 16
_SAMPLE_STREETS = 6000
# With this many starts, k-means finds nearly the same optimum from any seed.
_STARTS = 40
_RESAMPLES = 6
# A street weighs by its length up to this, or a few rural roads would get types of their own.
_MAX_WEIGHT_M = 300
_TYPICAL_STREETS = 3
# Inputs of a wider reach would group districts.
_REACH_M = 100
# A road class is named in a description if it has this share of the type's length.
_MAIN_CLASS_SHARE = 0.2


@dataclass(frozen=True)
class StreetTypes:
    """The type of each road, and a table that describes the types."""

    roads: gpd.GeoDataFrame
    """Every road with its `type` and that type's `description`, and with its `city` if there are several."""
    types: pd.DataFrame
    """Each `type`, longest first, with its `description`, `share` of the length, `length_km` and `typical` streets."""


def _steadiest_count(points: Array, weights: Array) -> int:
    """Return the number of types that changes least when the streets are reweighted at random (a bootstrap)."""

    def agreement(count: int) -> float:
        draws = np.random.default_rng(0).exponential(size=(_RESAMPLES, len(points)))
        means = KMeans(count, n_init=3, random_state=0)
        found = [means.fit_predict(points, sample_weight=weights * draw) for draw in draws]
        return float(np.mean([adjusted_rand_score(*pair) for pair in combinations(found, 2)]))

    counts = [count for count in _COUNTS if _MIN_STREETS_PER_TYPE * count <= len(points)]
    return max(counts, key=agreement) if counts else min(2, len(points))


def _cluster(vectors: Array, lengths_m: Array, count: int | None, seed: int) -> tuple[Array, Array]:
    """Return each street's type, numbered from 1 by falling length, and its distance from that type's centre."""
    sample = np.random.default_rng(0).permutation(len(vectors))[:_SAMPLE_STREETS]
    with threadpool_limits(1), warnings.catch_warnings():
        # A tiny town may have fewer distinct streets than types.
        warnings.simplefilter("ignore", ConvergenceWarning)
        warnings.simplefilter("ignore", RuntimeWarning)
        _, axes = axes_of_covariance(covariance_of(vectors[sample]), min(_COMPONENTS, len(sample)))
        points = (vectors - vectors[sample].mean(axis=0)) @ axes.astype(vectors.dtype)
        weights = lengths_m[sample].clip(1, _MAX_WEIGHT_M)
        means = KMeans(count or _steadiest_count(points[sample], weights), n_init=_STARTS, random_state=seed)
        distances = means.fit(points[sample], sample_weight=weights).transform(points)
    clusters = distances.argmin(axis=1)
    longest_first = np.argsort(-np.bincount(clusters, lengths_m), kind="stable")
    type_of_cluster = 1 + np.argsort(longest_first)
    return type_of_cluster[clusters], distances.min(axis=1)


def _descriptions(traits: Traits, roads: pd.DataFrame, lengths_m: Array) -> dict[int, str]:
    """Describe each type by its main road classes, and by the inputs that lie furthest from the other types'."""
    types = roads["type"].to_numpy()
    weights = lengths_m.clip(0.5, _MAX_WEIGHT_M)
    members = (np.unique(types)[:, None] == types) * weights.astype(np.float32)
    scaled = traits.scaled()
    sums = members @ np.nan_to_num(scaled)
    totals = members @ ~np.isnan(scaled)
    own_means = sums / totals.clip(1e-9)
    others_means = (sums.sum(axis=0) - sums) / (totals.sum(axis=0) - totals).clip(1e-9)
    apart = own_means - others_means
    is_usual = members @ (traits.values == 1) > members.sum(axis=1)[:, None] / 3
    is_class = np.array([name.startswith("attributes.highway=") for name in traits.names], dtype=bool)
    found = {}
    for number, gaps, is_common, own in zip(np.unique(types), apart, is_usual, members, strict=True):
        classes = pd.Series(own / own.sum()).groupby(roads["highway"].to_numpy()).sum().nlargest(2)
        main = " and ".join(str(name).replace("_", " ") for name in classes.index[classes >= _MAIN_CLASS_SHARE])
        strengths = np.abs(gaps) * ~is_class * (~traits.is_flag | (is_common & (gaps > 0)))
        levels = [traits.level_text(trait, gaps[trait]) for trait in traits.strongest(strengths, 3, NOTABLE / 2)]
        text = f"{main or 'mixed'}: {', '.join(levels) or 'no marked trait'}"
        found[int(number)] = text[0].upper() + text[1:]
    return found


def _typical(roads: pd.DataFrame) -> pd.DataFrame:
    """Return the roads nearest to each type's centre, on different streets. Those with a name come first."""
    roads = roads.assign(shown=roads["name"].fillna(roads["road_id"]), is_nameless=roads["name"].isna())
    nearest = roads.sort_values(["is_nameless", "distance"], kind="stable").drop_duplicates(["type", "shown"])
    lists = nearest.groupby("type").head(_TYPICAL_STREETS).groupby("type")[["shown", "road_id"]].agg(list)
    return lists.set_axis(["typical", "typical_road_ids"], axis=1)


def _street_vectors(cities: Sequence[EmbeddedCity], comparisons: Sequence[Comparison], inputs: pd.DataFrame) -> Array:
    """Return a vector for each street. Of several cities, each one's mean is taken out, or types would be cities."""
    if embeddings_compare(comparisons):
        by_city = [city.vectors for city in cities]
    else:
        scaled = np.nan_to_num(Traits(inputs[local_inputs(inputs, _REACH_M)]).scaled())
        by_city = np.split(scaled, np.cumsum([len(city.table) for city in cities[:-1]]))
    streets = [city.street_means(vectors) for city, vectors in zip(cities, by_city, strict=True)]
    return np.vstack([vectors - vectors.mean(axis=0) for vectors in streets]) if comparisons else streets[0]


def street_types(cities: Sequence[EmbeddedCity], count: int | None = None, seed: int = 0) -> StreetTypes:
    """Cluster the cities' streets by k-means on their leading components. Both directions of a street get one type."""
    comparisons = [compare(second.vector_space, first.vector_space) for first, second in combinations(cities, 2)]
    for comparison in comparisons:
        comparison.require_same_network()
    inputs = pd.concat([named_inputs(city) for city in cities], join="inner", ignore_index=True)
    inputs = inputs[without_unshared(inputs, comparisons)]
    starts = np.cumsum([0, *(city.streets.max() + 1 for city in cities)])
    if count is not None and not 2 <= count <= min(MAX_TYPES, starts[-1]):
        raise GarnerError(f"The number of types is {count}. It must be from 2 to {min(MAX_TYPES, starts[-1])}.")
    streets = np.concatenate([start + city.streets for start, city in zip(starts, cities, strict=False)])
    lengths_m = np.concatenate([city.roads["length_m"].to_numpy() * city.street_shares for city in cities])
    vectors = _street_vectors(cities, comparisons, inputs)
    types, distances = _cluster(vectors, np.bincount(streets, lengths_m), count, seed)

    roads = pd.concat([city.roads for city in cities], ignore_index=True)
    found = roads[["road_id", "name", "highway"]].assign(type=types[streets], distance=distances[streets])
    descriptions = _descriptions(Traits(inputs), found, lengths_m)
    km = pd.Series(lengths_m / 1000).groupby(found["type"]).sum()
    table = pd.DataFrame({"description": descriptions, "share": km / km.sum(), "length_km": km}).join(_typical(found))
    columns = found[["type"]].assign(description=found["type"].map(descriptions))
    if len(cities) > 1:
        columns.insert(0, "city", np.repeat([city.store.name for city in cities], [len(city.table) for city in cities]))
        shares = pd.crosstab(columns["type"], columns["city"], lengths_m, aggfunc="sum", normalize="columns")
        table = table.join(shares.add_prefix("share_in_"))
    return StreetTypes(with_columns(roads, columns), table.rename_axis("type").reset_index())
