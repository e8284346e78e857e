"""Runs a stage once more with other settings, and leaves the city's own result as it is."""

from dataclasses import replace
from typing import Any

from garner_ray.settings import Settings
from garner_ray.stages.declaration import R, Run, Stage


def run_variant(stage: Stage[Any, R], run: Run, settings: Settings) -> R:
    """The variant's files go to the folder of `run`. Its receipts count only under the stage's own version."""
    other = replace(run, settings=settings)
    executor = replace(run.executor, version=stage.code_version(other))
    return stage.result.of(stage.run(replace(other, executor=executor, source_ids=stage.source_ids(other))))
