"""Evaluation with variants of the city: other graphs, other models, and query photos. It runs stages to make them."""

from garner_ray.pipeline.running import Pipeline
from garner_ray.stages.declaration import AnyStage, Run
from garner_ray.stages.evaluate import EVALUATE
from garner_ray.store.manifest import Receipt


class StudyPipeline(Pipeline):
    """A pipeline whose `evaluate` stage is given those variants to score."""

    def work(self, stage: AnyStage, run: Run) -> Receipt:
        if stage is not EVALUATE:
            return stage.run(run)
        from garner_ray.studies.running import run_studies

        return run_studies(run)
