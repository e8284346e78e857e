"""Runs the pipeline up to a stage, for one city or for many. It also plans such a run, and downloads for it."""

import logging
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import TypeVar

from garner_ray.errors import GarnerError
from garner_ray.evaluation.studies import READ_FOR_A_RUN, StudyPipeline
from garner_ray.pipeline import config
from garner_ray.pipeline.city_lists import read_cities, with_shared
from garner_ray.pipeline.downloading import Downloaded, download_for
from garner_ray.pipeline.legs import CityJob, Goal
from garner_ray.pipeline.many_cities import ByCity, for_each_city
from garner_ray.pipeline.outcomes import Outcome, Outcomes
from garner_ray.pipeline.planning import Plan, Planner
from garner_ray.pipeline.running import Pipeline
from garner_ray.pipeline.side_by_side import run_cities
from garner_ray.pipeline.unused import refuse_unread
from garner_ray.settings import Choices
from garner_ray.stages.declaration import AnyStage
from garner_ray.stages.evaluate import EVALUATE
from garner_ray.stages.images import IMAGES
from garner_ray.stages.roads import ROADS
from garner_ray.store import runs
from garner_ray.store.city import CityStore, list_cities
from garner_ray.store.failures import last_failure

log = logging.getLogger(__name__)
T = TypeVar("T")


@dataclass(frozen=True)
class Build:
    """A request to bring the stage `last`, and those that it needs, up to date."""

    last: AnyStage
    choices: Choices
    run: str | None = None
    """For `evaluate`, the named run to score in place of the latest. Otherwise, a name to keep the result under."""
    from_config_file: frozenset[str] = frozenset()
    """The names of the `choices` that only a config file gives. It serves all commands, so some may go unread."""

    def of_city(self, city: CityStore) -> Outcomes:
        """Do the work for one city, which may be new, and return each stage's outcome."""
        with StudyPipeline() as pipeline:
            return self.on(pipeline, city)

    def on(self, pipeline: StudyPipeline, city: CityStore) -> Outcomes:
        """Do the work for one city on an open pipeline, which may serve several."""
        return self._run(pipeline, city, self._choices_to_obey())

    def of_cities(self, store: str, listing: str | None, summarise: Callable[[CityStore, Outcomes], T]) -> ByCity[T]:
        """Do the work for many cities side by side: those of a folder or a table, or else all of the store's.

        Only what `summarise` returns is kept of each.
        """
        cities, refused = self._cities(store, listing)
        goal = Goal(self.last, summarise, StudyPipeline.work, keep_as=self.run)
        results: ByCity[T] = run_cities(cities, goal, self.choices)
        if listing:
            for city, error in refused.items():
                CityJob(city, {}).failed(str(error))
        return replace(results, count=len(cities) + len(refused), failed=refused | results.failed)

    def plans(self, store: str, name: str | None, listing: str | None) -> ByCity[Plan]:
        """Return what the work would be for the named city, or else for those of `of_cities`. Nothing is changed."""
        with Planner(store) as planner:
            return self._for_each(store, name, listing, lambda city, choices: planner.plan(city, self.last, choices))

    def downloads(self, store: str, name: str | None, listing: str | None) -> ByCity[Downloaded]:
        """Fetch what the work takes from the network, for the named city or else for those of `of_cities`."""
        with Pipeline() as pipeline:
            return self._for_each(store, name, listing, partial(download_for, pipeline))

    def _for_each(
        self, store: str, name: str | None, listing: str | None, work: Callable[[CityStore, Choices], T]
    ) -> ByCity[T]:
        if name is not None:
            city = CityStore(store, name)
            return ByCity(1, done={city: work(city, self.choices)})
        cities, refused = self._cities(store, listing)
        results = for_each_city(list(cities), lambda city: work(city, cities[city]))
        return replace(results, count=len(cities) + len(refused), failed=refused | results.failed)

    def _cities(self, store: str, listing: str | None) -> tuple[dict[CityStore, Choices], dict[CityStore, GarnerError]]:
        """Return the cities to work on, each with its choices, and those that have an error already."""
        found = self._listed(store, listing) if listing else self._stored(store)
        refused = {city: one for city, one in found.items() if isinstance(one, GarnerError)}
        cities = {city: one for city, one in found.items() if not isinstance(one, GarnerError)}
        return with_shared(cities, self.choices, self.last) if listing else cities, refused

    def _listed(self, store: str, listing: str) -> dict[CityStore, Choices | GarnerError]:
        return {CityStore(store, name): choices for name, choices in read_cities(listing, store).items()}

    def _stored(self, store: str) -> dict[CityStore, Choices | GarnerError]:
        """Return the store's cities that have something for the last stage to work on."""
        choices = self._choices_to_obey()
        cities = [CityStore(store, name) for name in list_cities(store)]
        suits_one_city = any(choices.get(name) for name, option in config.options().items() if option.of_one_city)
        if not cities or suits_one_city:
            raise GarnerError(f"Name the city with --city. The store {store} has {len(cities)} so far.")

        def choices_if_it_applies(city: CityStore) -> Choices | None:
            setup = config.setup_of(city, choices)
            failure = last_failure(city)
            if failure and failure.stage == ROADS.name and not setup.settings.of(ROADS).is_chosen:
                raise GarnerError(failure.cause)  # The city has forgotten the map that failed, but not why.
            if self.last.applies_to(setup):
                return choices
            log.info(f"{city.name} has nothing for {self.last.command}")
            return None

        found = for_each_city(cities, choices_if_it_applies)
        return {**found.done, **found.failed}

    def _choices_to_obey(self) -> Choices:
        """Return the choices to run with. A named run is scored as it was, so those of its stages are refused."""
        if not (self.last is EVALUATE and runs.is_named(self.run)):
            return self.choices
        direct = {name: value for name, value in self.choices.items() if name not in self.from_config_file}
        refuse_unread(direct, READ_FOR_A_RUN, f"{EVALUATE.command} of the run {self.run}")
        return config.starting_with(READ_FOR_A_RUN, self.choices)

    def _run(self, pipeline: StudyPipeline, city: CityStore, choices: Choices) -> Outcomes:
        if self.last is not EVALUATE:
            return pipeline.run(city, self.last, choices, keep_as=self.run)
        if runs.is_named(self.run):
            return {EVALUATE: Outcome(pipeline.evaluate_run(city, self.run, choices), ran=True)}
        return pipeline.run(city, EVALUATE, choices)


def download_encoder(choices: Choices) -> str:
    """Fetch the encoder that the choices name, or else the default one, and return its name."""
    refuse_unread(choices, (IMAGES.key("encoder"),), "download with no city")
    encoder = config.resolve(choices).of(IMAGES).encoder
    IMAGES.fetch_weights(encoder)
    return encoder
