"""The fetch-svi stage, which downloads openly licensed photos along the roads."""

from collections.abc import Iterator, Sequence
from importlib import import_module
from typing import TYPE_CHECKING, Annotated, Literal

import pyarrow as pa
import pyarrow.compute as pc
from pydantic import Field

from garner_ray.settings import Choices, Option, Section
from garner_ray.stages.declaration import AnyStage, Exports, Result, Run, Setup, Stage, Staleness, error_with_options
from garner_ray.stages.roads import ROADS
from garner_ray.store.city import CityStore
from garner_ray.store.manifest import Receipt, Shards

if TYPE_CHECKING:
    from garner_ray.stages.fetch.services import Service

SERVICES = {"panoramax": "open photos, with no key", "mapillary": "open photos, with a token in MAPILLARY_TOKEN"}
"""The photo services, with their help text. Each is a module of this folder, imported only when it is used."""
SERVICE_OPTIONS = {f"--source {name}": meaning for name, meaning in SERVICES.items()}


class FetchSettings(Section):
    """Where to download photos from, and which to keep."""

    source: Annotated[Literal[*SERVICES] | None, Option("--source", "NAME", of_one_city=True)] = None  # type: ignore[valid-type]
    """The service to download photos from."""
    spacing_m: Annotated[float, Option("--spacing-m", "M")] = Field(default=50, ge=0)
    """The least distance between two photos along a street. 0 keeps all."""
    reach_m: float = Field(default=20, gt=0, le=200)
    """Photos further than this from every road are not downloaded."""
    refresh: Annotated[bool, Option("--refresh-photos", affects_result=False, is_remembered=False)] = False
    """List the service's photos again, and download those that are not stored yet. This choice is not remembered."""
    requests_per_s: Annotated[float | None, Option(affects_result=False)] = Field(default=None, gt=0)
    """The most requests a second to the service. Unless set, a rate that the service allows."""

    def service(self) -> "type[Service]":
        """Import and return the client class of the chosen service."""
        kind: type[Service] = import_module(f"{__name__}.{self.source}").SERVICE
        return kind


class Fetched(Result, frozen=True):
    """The photos that were downloaded for a city, and how many have each licence."""

    photos: Shards
    """The table of downloaded photos, in one file. Its paths are relative to that file's folder."""
    service: str
    licences: dict[str, int]
    photos_unavailable: int = 0
    listing_id: str | None = None
    """The id under which the service's answers are cached. Each refresh makes a new one, and the first has none."""


def _credits(city: CityStore, result: Fetched) -> Iterator[pa.Table]:
    """Yield the table of photos, with their licences and authors, and with absolute paths."""
    for photos in city.each_table(result.photos):
        paths = pc.replace_substring(photos["path"], "..", city.uri(), max_replacements=1)
        yield photos.drop_columns("path").append_column("path", paths)


class FetchPhotos(Stage[FetchSettings, Fetched]):
    """The stage that lists a service's photos along the roads, and downloads some that are openly licensed."""

    name = "fetch"
    command = "fetch-svi"
    settings = FetchSettings
    result = Fetched
    summary = "download openly licensed photos along the roads"
    headline = ("{photos:,} photos",)
    remarks = {
        "photos_without_open_licence": "without an open licence",
        "photos_withdrawn": "withdrawn",
        "photos_unavailable": "unavailable",
    }
    is_optional = True

    def run(self, run: Run) -> Receipt:
        from garner_ray.stages.fetch.work import fetch_svi

        return fetch_svi(run.executor, run.settings.of(self), run.result(ROADS).roads)

    def needs(self, setup: Setup) -> Sequence[AnyStage]:
        return [ROADS]

    def verify(self, setup: Setup, result: Fetched) -> Staleness | None:
        if setup.settings.of(self).refresh:
            return Staleness("unchecked", "--refresh-photos")
        return Staleness("incomplete") if result.photos_unavailable else None

    def applies_to(self, setup: Setup) -> bool:
        return bool(setup.settings.of(self).source)

    def check(self, setup: Setup, choices: Choices) -> None:
        if not self.applies_to(setup):
            raise error_with_options(setup.city, "has no source of photos", self.command, SERVICE_OPTIONS)
        if choices.get("fetch.source") or choices.get("fetch.refresh"):
            setup.settings.of(self).service().credentials()

    def exports(self) -> Exports[Fetched]:
        return {"credits": _credits}


FETCH = FetchPhotos()
