"""The pipeline: the list of stages, which of them are out of date, and how to run those."""

from garner_ray.stages.declaration import AnyStage
from garner_ray.stages.evaluate import EVALUATE
from garner_ray.stages.fetch import FETCH
from garner_ray.stages.graphs import GRAPHS
from garner_ray.stages.images import IMAGES
from garner_ray.stages.inputs import INPUTS
from garner_ray.stages.roads import ROADS
from garner_ray.stages.train import TRAIN

STAGES: list[AnyStage] = [ROADS, FETCH, IMAGES, GRAPHS, INPUTS, TRAIN, EVALUATE]
"""Every stage, in dependency order. This is the only place where a stage is registered."""
GOAL: AnyStage = TRAIN
"""The last stage that `garner run` runs."""
