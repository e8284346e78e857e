"""Studies: evaluations that run stages again, to make other graphs, other models and query photos' vectors."""

from garner_ray.pipeline.running import Pipeline
from garner_ray.stages.declaration import AnyStage, Run
from garner_ray.stages.evaluate import EVALUATE
from garner_ray.store.manifest import Receipt


class StudyPipeline(Pipeline):
    """A pipeline that also makes the studies' variants, and has the `evaluate` stage score them."""

    def work(self, stage: AnyStage, run: Run) -> Receipt:
        if stage is not EVALUATE:
            return stage.run(run)
        from garner_ray.studies.running import run_studies

        return run_studies(run)
