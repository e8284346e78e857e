"""A transformer and a cross-validation splitter for scikit-learn."""

from collections.abc import Iterator
from typing import Any, Self

import numpy as np
import pandas as pd
import pyarrow as pa
import shapely
from sklearn.base import BaseEstimator, TransformerMixin
from sklearn.model_selection import BaseCrossValidator

from garner_ray.analysis.places import embed_shapes
from garner_ray.api.city import City
from garner_ray.arrays import Array
from garner_ray.errors import GarnerError
from garner_ray.geo.cells import ROAD_RESOLUTION, cells_at, parents
from garner_ray.geo.lines import measure, street_numbers
from garner_ray.labels.units import keep_together, label_units, road_ways
from garner_ray.probes.ridge import group_folds
from garner_ray.probes.scoring import DISTRICT_RESOLUTION, SPATIAL_FOLDS
from garner_ray.readers.tables import read_shapes


class RoadVectors(TransformerMixin, BaseEstimator):  # type: ignore[misc]
    """Turns points, lines and polygons into vectors, as `City.embed` does. It learns nothing in `fit`.

    A frame with a `road_id` column, such as `City.embeddings()`, gives those very roads' vectors.
    """

    def __init__(self, city: City, *, radius_m: float = 0) -> None:
        self.city = city
        self.radius_m = radius_m

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.requires_fit = False
        return tags

    def fit(self, X: Any, y: Any = None) -> Self:
        """Check the city, and return the transformer unchanged."""
        if not isinstance(self.city, City):
            raise GarnerError(f"city is {self.city!r:.60}. It must be a City, from open_city.")
        return self

    def transform(self, X: Any) -> Array:
        """Return a `[rows, dim]` array with a vector for each shape or road in `X`."""
        city = self.fit(X).city._city
        if isinstance(X, pd.DataFrame) and "road_id" in X and not self.radius_m:
            return np.asarray(city.vectors[city.rows_of(X["road_id"])])
        return embed_shapes(city, np.asarray(read_shapes(X).geometry.values), self.radius_m)[0]

    def get_feature_names_out(self, input_features: Any = None) -> Array:
        """Return the names of the vectors' columns: `e0`, `e1` and so on."""
        return np.array([f"e{number}" for number in range(self.city._city.trained.embedding_dim)], dtype=object)


def _way_ids(given: Any, count: int) -> pa.ChunkedArray:
    """Return the OSM ways of each row, if the frame has them."""
    has_ways = isinstance(given, pd.DataFrame) and "osm_way_ids" in given
    cells: Any = given["osm_way_ids"] if has_ways else [None] * count
    # A CSV file or a GeoPackage has them as text.
    ids = [cell.split(";") if isinstance(cell, str) else np.ravel(cell) for cell in cells]
    return pa.chunked_array(
        [[[str(one) for one in some if pd.notna(one) and one != ""] for some in ids]], pa.list_(pa.string())
    )


def _districts(given: Any, y: Any) -> Array:
    """Return the district that each row is held out with. Roads that carry one label get the same."""
    shapes = np.asarray(read_shapes(given).geometry.values)
    lacking = (shapely.is_missing(shapes) | shapely.is_empty(shapes)).sum()
    if lacking > 0:
        raise GarnerError(f"{lacking:,} rows have no shape, and so no district. Leave them out.")
    lon, lat = shapely.get_coordinates(shapely.centroid(shapes)).T
    is_line = shapely.get_type_id(shapes) == shapely.GeometryType.LINESTRING
    if is_line.any():
        _, lon[is_line], lat[is_line] = measure(shapes[is_line])
    districts = parents(cells_at(lon=lon, lat=lat, resolution=ROAD_RESOLUTION), DISTRICT_RESOLUTION)
    segments = street_numbers(shapes)
    ways = road_ways(_way_ids(given, len(shapes)), segments, segments)
    labels = pd.Series(np.ravel(y) if y is not None and np.size(y) == len(shapes) else np.zeros(len(shapes)))
    if not (is_line.all() and pd.api.types.is_numeric_dtype(labels) and labels.notna().all()):
        return keep_together(districts, ways)
    has_names = isinstance(given, pd.DataFrame) and "name" in given
    names = pd.factorize(given["name"].map(str, na_action="ignore"))[0] if has_names else np.full(len(shapes), -1)
    return keep_together(districts, ways, label_units(shapes, segments, ways, names, labels.astype(float), None))


class DistrictSplit(BaseCrossValidator):  # type: ignore[misc]
    """Holds out whole districts, the H3 cells of about 0.7 km² on which `evaluate` and `predict` are scored.

    It reads the shapes in `X`. If `X` is a plain matrix, give the shapes as `groups`. Roads that share an
    `osm_way_ids` entry, or that touch and alone have some value of `y`, are held out together.
    """

    __metadata_request__split = {"groups": True}  # noqa: RUF012

    def __init__(self, n_splits: int = SPATIAL_FOLDS, *, seed: int = 0) -> None:
        self.n_splits = n_splits
        self.seed = seed

    def get_n_splits(self, X: Any = None, y: Any = None, groups: Any = None) -> int:
        """Return the number of folds, whatever the data."""
        return self.n_splits

    def _iter_test_masks(self, X: Any = None, y: Any = None, groups: Any = None) -> Iterator[Array]:
        districts = _districts(X if groups is None else groups, y)
        folds = group_folds(districts, max(self.n_splits, 1), np.random.default_rng(self.seed))
        if len(np.unique(folds)) < max(self.n_splits, 2):
            raise GarnerError(
                f"The rows lie in {len(np.unique(districts))} districts, which fill {len(np.unique(folds))} of "
                f"{self.n_splits} folds. Lower n_splits, to no fewer than 2, or add rows from other districts."
            )
        return (folds == fold for fold in range(self.n_splits))
