"""Does the same work for many cities, so that one city's failure does not stop the others."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Generic, TypeVar

from garner_ray.errors import GarnerError
from garner_ray.store.city import CityStore

T = TypeVar("T")
U = TypeVar("U")


@dataclass(frozen=True)
class ByCity(Generic[T]):
    """The result of each city that succeeded, and the error of each that failed. A skipped city is in neither."""

    count: int
    """The number of all the cities."""
    done: dict[CityStore, T] = field(default_factory=dict)
    failed: dict[CityStore, GarnerError] = field(default_factory=dict)
    seconds: float = 0

    def map(self, change: Callable[[CityStore, T], U]) -> "ByCity[U]":
        """Return the same, with `change` applied to each city's result."""
        done = {city: change(city, result) for city, result in self.done.items()}
        return ByCity(self.count, done, self.failed, self.seconds)


def for_each_city(cities: Sequence[CityStore], work: Callable[[CityStore], T | None]) -> ByCity[T]:
    """Call `work` on each city in turn, and collect its results and errors. It returns None to skip a city."""
    results = ByCity[T](len(cities))
    for city in cities:
        try:
            result = work(city)
        except GarnerError as error:
            results.failed[city] = error
        else:
            if result is not None:
                results.done[city] = result
    return results
