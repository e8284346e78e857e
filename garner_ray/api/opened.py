"""The part of `City` that the other classes of the API use. It is apart so that `City` can import those."""

from typing import Annotated, TypeAlias

from garner_ray.analysis.embedded import EmbeddedCity
from garner_ray.analysis.predict.prediction import CityFeatures
from garner_ray.analysis.search.similar_roads import Search
from garner_ray.api.arguments import Expected


class OpenedCity:
    """A finished city's stored result, with the caches that searches and predictions fill."""

    def __init__(self, embedded: EmbeddedCity) -> None:
        self._read_from(embedded)

    def _read_from(self, embedded: EmbeddedCity) -> None:
        self._city = embedded
        self._search = Search(embedded)
        self._features = CityFeatures(embedded)


AnyCity: TypeAlias = Annotated[OpenedCity, Expected("a City, from open_city")]
