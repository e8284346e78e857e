"""Finds the roads that are most like some other roads, a photo or a text."""

import logging
from functools import cached_property
from typing import TYPE_CHECKING

import geopandas as gpd
import numpy as np
import pandas as pd
import shapely

from garner_ray.analysis.embedded import EmbeddedCity, with_columns
from garner_ray.analysis.search.confidence import MIN_PHOTOS, Confidence
from garner_ray.analysis.search.photo_index import COPY_COSINE, PLACE_M, RUNNERS_UP, PhotoIndex
from garner_ray.analysis.search.ranking import top_k, top_k_distinct
from garner_ray.arrays import Array, unit_rows, vector_matrix
from garner_ray.errors import GarnerError
from garner_ray.stages.images import IMAGES
from garner_ray.store import files
from garner_ray.store.manifest import fingerprint
from garner_ray.vision.pictures import MAX_FILE_BYTES, BadPictureError, decode

if TYPE_CHECKING:
    from garner_ray.vision.encoders import Encoder
    from garner_ray.vision.weights import TextEncoder

log = logging.getLogger(__name__)

SAME_PLACE_M = 100


class UnusablePhotoError(GarnerError):
    """A query photo cannot be read. The other queries of a batch can still run."""


class Search:
    """Exact cosine search in one city. The first query of each kind loads what it needs, and later ones reuse that."""

    def __init__(self, city: EmbeddedCity) -> None:
        self._city = city
        self._confidences: dict[str, Confidence] = {}

    def _found(self, found: pd.DataFrame) -> gpd.GeoDataFrame:
        """Return the roads in the `row` column of `found`, with its other columns after their `road_id`."""
        return with_columns(self._city.roads.take(found["row"]).reset_index(drop=True), found.drop(columns="row"))

    @cached_property
    def _norms(self) -> Array:
        return np.asarray(np.sqrt(np.einsum("ij,ij->i", self._city.vectors, self._city.vectors)).clip(1e-20))

    @cached_property
    def _names(self) -> Array:
        """An id for each road's street name. Every unnamed road has an id of its own."""
        numbers = pd.factorize(self._city.roads["name"])[0]
        return np.where(numbers < 0, -1 - np.arange(len(numbers)), numbers)

    def _ranked(self, rows: Array, scores: Array, top: int, *, distinct: bool) -> Array:
        """Return the positions in `rows` of the `top` best roads: one for each place, if `distinct`."""

        def is_same_place(others: Array, one: int) -> Array:
            lines = self._city.flat_lines
            is_near = shapely.dwithin(lines[rows[others]], lines[rows[one]], SAME_PLACE_M)
            return np.asarray(is_near | (self._names[rows[others]] == self._names[rows[one]]))

        return top_k_distinct(scores, top, is_same_place) if distinct else top_k(scores, top)

    def _within(self, rows: Array, distance_m: float) -> Array:
        """Return whether each of the city's roads lies within the distance of one of the roads in `rows`."""
        lines = shapely.multilinestrings(self._city.flat_lines[rows])
        is_within = np.zeros(len(self._city.flat_lines), dtype=bool)
        is_within[self._city.tree.query(lines, "dwithin", distance=distance_m)] = True
        return is_within

    def like_mean(self, metres: pd.Series, top: int, min_distance_m: float, *, distinct: bool) -> gpd.GeoDataFrame:
        """Rank the other roads by cosine to a weighted mean of some roads. `metres` has their weights, by row.

        With `distinct`, one road for each place comes first, and any others only fill up the `top`.
        """
        vectors = self._city.vectors
        query_rows = metres.index.to_numpy()
        total = metres.to_numpy(np.float32).clip(1) @ unit_rows(vectors[query_rows])
        scores = vectors @ unit_rows(total[None])[0] / self._norms

        is_left = ~self._within(query_rows, np.nextafter(min_distance_m, 0)) if min_distance_m else np.isfinite(scores)
        is_left[query_rows] = False
        found = query_rows[:0]
        if distinct:
            is_query_place = self._within(query_rows, SAME_PLACE_M) | np.isin(self._names, self._names[query_rows])
            rows = np.flatnonzero(is_left & ~is_query_place)
            found = rows[self._ranked(rows, scores[rows], top, distinct=True)]
            is_left[found] = False
        rows = np.flatnonzero(is_left)
        found = np.append(found, rows[self._ranked(rows, scores[rows], top - len(found), distinct=False)])

        query_lines = shapely.multilinestrings(self._city.flat_lines[query_rows])
        distance_m = shapely.distance(query_lines, self._city.flat_lines[found])
        return self._found(pd.DataFrame({"row": found, "score": scores[found].astype(float), "distance_m": distance_m}))

    @cached_property
    def _encoder_name(self) -> str:
        """The name by which to load the encoder that made the city's image vectors, or an error if there is none."""
        city = self._city.store
        trained = self._city.trained
        if trained.encoder is None:
            raise GarnerError(f"{city.name} was built without photos, so it can be searched by road alone.")
        name = IMAGES.loadable_encoder(self._city.present_settings, trained.encoder, trained.encoder_id)
        if name:
            return name
        if trained.encoder == trained.encoder_id:
            raise GarnerError(
                f"{city.name}'s image vectors came from a table, and their encoder is not known here. "
                "Search by road, or build the city from its photos."
            )
        raise GarnerError(
            f"The encoder {trained.encoder} is missing or has changed since {city.name}'s photos were encoded. "
            f"If it has moved, run: garner {IMAGES.command} {city.options()} --encoder FOLDER"
        )

    @cached_property
    def _encoder(self) -> "Encoder":
        name = self._encoder_name
        from garner_ray.vision.encoders import Encoder

        return Encoder(name)

    @cached_property
    def _text_encoder(self) -> "TextEncoder":
        name = self._encoder_name
        from garner_ray.vision.weights import TextEncoder

        return TextEncoder(name)

    @cached_property
    def _road_means(self) -> tuple[Array, Array]:
        """The rows of the roads that have photos, and their photos' mean vector, of length 1."""
        rows, vectors = self._city.pooled("embedding")
        return rows, unit_rows(vector_matrix(vectors))

    @cached_property
    def _photos(self) -> PhotoIndex:
        return PhotoIndex(self._city)

    def _search_photo(self, path: str, top: int, *, distinct: bool) -> pd.DataFrame:
        try:
            data = files.read(files.absolute(path), limit=MAX_FILE_BYTES)
            pixels = decode(data, self._encoder.framing)
        except (BadPictureError, OSError) as error:
            reason = "missing file" if isinstance(error, FileNotFoundError) else error
            raise UnusablePhotoError(f"Cannot use the photo {path}: {reason}. Check the path and the file.") from None
        query = self._encoder.encode(pixels, [len(pixels)])[0]
        return self._photos.search(query, top, distinct=distinct)

    def calibrated(self, photos: pd.DataFrame) -> Confidence:
        """Fit the confidence to photos with a `path`, `lon` and `lat`. A road within `PLACE_M` of one is right."""
        key = fingerprint(photos.to_numpy().tolist())
        if key in self._confidences:
            return self._confidences[key]
        places = shapely.points(np.column_stack(self._city.plane(photos["lon"].to_numpy(), photos["lat"].to_numpy())))
        if not len(self._city.tree.query(places, "dwithin", distance=PLACE_M)[0]):
            raise GarnerError(
                f"No photo of --calibrate lies near a road of {self._city.store.name}. Check that longitude and "
                "latitude are not swapped."
            )
        searches = []
        for path, place in zip(photos["path"], places, strict=True):
            try:
                found = self._search_photo(path, RUNNERS_UP, distinct=True)
            except UnusablePhotoError as error:
                log.warning(f"Left out of the calibration: {error}")
                continue
            if found["score"][0] <= COPY_COSINE:  # A photo that the city has would only find itself.
                is_right = shapely.dwithin(self._city.flat_lines[found["row"]], place, PLACE_M)
                searches.append(found.assign(is_right=is_right))
        if len(searches) < MIN_PHOTOS:
            raise GarnerError(
                f"--calibrate takes {MIN_PHOTOS} photos with positions that are not among the city's own, and has "
                f"{len(searches)}. Give more, or leave it out."
            )
        self._confidences[key] = Confidence.fit(searches)
        return self._confidences[key]

    def like_photo(self, path: str, top: int, confidence: Confidence | None, *, distinct: bool) -> gpd.GeoDataFrame:
        """Rank roads by how well their photos match. Their `confidence` is NaN unless one is given."""
        found = self._search_photo(path, top, distinct=distinct)
        found["lead"] = confidence(found) if confidence else np.nan
        return self._found(found.rename(columns={"lead": "confidence"}))

    def like_text(self, text: str, top: int, *, distinct: bool) -> gpd.GeoDataFrame:
        """Rank the roads that have photos by the cosine between a text and their photos' mean vector."""
        if not text.strip():
            raise GarnerError("The text is empty. Describe a street, as in 'a narrow lane with trees'.")
        query = self._text_encoder.encode(text)
        rows, means = self._road_means
        scores = means @ unit_rows(query)[0]
        found = self._ranked(rows, scores, top, distinct=distinct)
        return self._found(pd.DataFrame({"row": rows[found], "score": scores[found].astype(float)}))
