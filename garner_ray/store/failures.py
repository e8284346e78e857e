"""Remembers why a city's last run failed, until a later one gets past that stage."""

from collections.abc import Collection
from contextlib import suppress
from datetime import UTC, datetime

from pydantic import BaseModel, ValidationError

from garner_ray.errors import GarnerError, first_line
from garner_ray.store import files
from garner_ray.store.city import CityStore

_RECORD = "failure.json"


class Failure(BaseModel, frozen=True):
    """The stage in which a run failed, by name, with the cause and the time."""

    stage: str
    cause: str
    failed_at: str


def cause_of(error: BaseException) -> str:
    """Return an error's message. One that the product did not foresee also gives its type."""
    return str(error) if isinstance(error, GarnerError) else f"Unexpected {type(error).__name__}: {first_line(error)}"


def last_failure(city: CityStore) -> Failure | None:
    """Return why the city's last run failed, or None if it did not."""
    with suppress(GarnerError, ValidationError):
        return Failure.model_validate(city.read_json(_RECORD))
    return None


def record_failure(city: CityStore, stage: str, cause: str) -> None:
    """Record a failure, unless the store cannot be written, or a file of the user's has the record's name."""
    with suppress(GarnerError), files.without_retries():
        if last_failure(city) or not files.info(city.uri(_RECORD)):
            now = datetime.now(UTC).isoformat(timespec="seconds")
            city.write_json(_RECORD, Failure(stage=stage, cause=cause, failed_at=now).model_dump())


def forget_failure(city: CityStore, stages: Collection[str]) -> None:
    """Forget the last failure if it was in one of these stages, which are now done."""
    failure = last_failure(city)
    if failure and failure.stage in stages:
        with suppress(GarnerError):  # The store may be read-only.
            files.remove(city.uri(_RECORD))
