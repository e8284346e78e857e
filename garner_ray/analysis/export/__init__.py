"""Writes a city's tables, graph and model, and any result for its roads, to files that a user names."""

from garner_ray.pipeline import GOAL, STAGES
from garner_ray.stages.declaration import AnyStage


def exported_tables() -> dict[str, AnyStage]:
    """Return the name of each table that `garner export` offers, with the stage that produces it."""
    stored = {table: stage for stage in STAGES for table in stage.exports()}
    return stored | dict.fromkeys(("cells", "graph", "views", "model", "module"), GOAL)
