"""Studies: evaluations that run stages again, to make other graphs, other models and query photos' vectors."""

from garner_ray.errors import GarnerError
from garner_ray.pipeline import config
from garner_ray.pipeline.named_runs import setup_of_run
from garner_ray.pipeline.running import Pipeline
from garner_ray.pipeline.unused import refuse_unused
from garner_ray.settings import RUNTIME, Choices
from garner_ray.stages.declaration import AnyStage, Run
from garner_ray.stages.evaluate import EVALUATE
from garner_ray.store import runs
from garner_ray.store.city import CityStore
from garner_ray.store.manifest import Manifest, Receipt

READ_FOR_A_RUN = (EVALUATE.key(""), RUNTIME.key(""))
"""The prefixes of the settings that apply to the evaluation of a named run."""


class StudyPipeline(Pipeline):
    """A pipeline that also makes the studies' variants, and has the `evaluate` stage score them."""

    def work(self, stage: AnyStage, run: Run) -> Receipt:
        if stage is not EVALUATE:
            return stage.run(run)
        from garner_ray.evaluation.running import run_studies

        return run_studies(run)

    def evaluate(self, city: CityStore, choices: Choices, run: str | None = None) -> Manifest:
        """Evaluate the city, after bringing it up to date; or a named `run` as it was, which keeps the scores."""
        if not runs.is_named(run):
            return self.run(city, EVALUATE, choices)[EVALUATE].manifest
        others = [name for name, value in choices.items() if value and not name.startswith(READ_FOR_A_RUN)]
        if others:
            raise GarnerError(f"{config.display_name(others[0])} has no effect on the run {run}. Leave it out.")
        remembered = {name: value for name, value in config.remembered(city).items() if name.startswith(READ_FOR_A_RUN)}
        setup = setup_of_run(city, run, remembered | choices)
        refuse_unused(setup.settings, EVALUATE, choices)
        EVALUATE.check(setup, choices)
        lacking = [stage.command for stage in EVALUATE.needs(setup) if not setup.has(stage)]
        if lacking:
            raise GarnerError(f"The run {run} was made without {lacking[0]}, which that study reads. Leave it out.")
        manifest = self.run_apart(EVALUATE, setup, EVALUATE.name)
        runs.write_run(city.stage(EVALUATE.name), run, manifest)
        return manifest
