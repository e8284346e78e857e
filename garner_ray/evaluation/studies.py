"""Studies: evaluations that run stages again, to make other graphs, other models and query photos' vectors."""

from garner_ray.errors import GarnerError
from garner_ray.pipeline import config
from garner_ray.pipeline.lists import merge_appended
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

    @staticmethod
    def work(stage: AnyStage, run: Run) -> Receipt:
        """Do a stage's work. For `evaluate`, that includes training the variants that it compares."""
        if stage is not EVALUATE:
            return stage.run(run)
        from garner_ray.evaluation.running import run_studies

        return run_studies(run)

    def evaluate_run(self, city: CityStore, run: str, choices: Choices) -> Manifest:
        """Evaluate a named run as it was, and keep the scores under its name. `choices` are among `READ_FOR_A_RUN`."""
        remembered = config.starting_with(READ_FOR_A_RUN, config.remembered(city))
        setup = setup_of_run(city, run, remembered | merge_appended(remembered, choices))
        refuse_unused(setup.settings, EVALUATE, choices)
        EVALUATE.check(setup, choices)
        lacking = [stage.command for stage in EVALUATE.needs(setup) if not setup.has(stage)]
        if lacking:
            raise GarnerError(f"The run {run} was made without {lacking[0]}, which that study reads. Leave it out.")
        manifest = self.run_apart(EVALUATE, setup, EVALUATE.name)
        runs.write_run(city.stage(EVALUATE.name), run, manifest)
        return manifest
