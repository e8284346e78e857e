"""Uses of a city's finished embeddings: export, search and prediction."""

from garner_ray.pipeline import GOAL, STAGES
from garner_ray.stages.declaration import AnyStage


def exported_tables() -> dict[str, AnyStage]:
    """Return the name of each table that `garner export` offers, with the stage that produces it."""
    stored = {table: stage for stage in STAGES for table in stage.exports()}
    return stored | dict.fromkeys(("cells", "graph", "model"), GOAL)
