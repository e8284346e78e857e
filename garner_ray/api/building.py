"""Runs the pipeline up to a stage, for one city or for all in a store, and scores named runs."""

import logging
from dataclasses import dataclass

from garner_ray.errors import GarnerError
from garner_ray.evaluation.studies import READ_FOR_A_RUN, StudyPipeline
from garner_ray.pipeline import config
from garner_ray.pipeline.many_cities import ByCity, for_each_city
from garner_ray.pipeline.outcomes import Outcome, Outcomes
from garner_ray.pipeline.unused import refuse_unread
from garner_ray.settings import Choices
from garner_ray.stages.declaration import AnyStage
from garner_ray.stages.evaluate import EVALUATE
from garner_ray.store import runs
from garner_ray.store.city import CityStore, list_cities

log = logging.getLogger(__name__)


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

    def of_store(self, store: str) -> ByCity[Outcomes]:
        """Do the work for every city of the store that has something for the last stage to work on."""
        choices = self._choices_to_obey()
        cities = [CityStore(store, name) for name in list_cities(store)]
        suits_one_city = any(choices.get(name) for name, option in config.options().items() if option.of_one_city)
        if not cities or suits_one_city:
            raise GarnerError(f"Name the city with --city. The store {store} has {len(cities)} so far.")

        def run_if_it_applies(city: CityStore) -> Outcomes | None:
            if self.last.applies_to(config.setup_of(city, choices)):
                return self._run(pipeline, city, choices)
            log.info(f"{city.name} has nothing for {self.last.command}")
            return None

        with StudyPipeline() as pipeline:
            return for_each_city(cities, run_if_it_applies)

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
