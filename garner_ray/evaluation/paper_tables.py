"""Scores every method of the paper on the authors' data release, to reproduce the paper's tables."""

from garner_ray.evaluation.release import import_release, release_cities
from garner_ray.evaluation.studies import StudyPipeline
from garner_ray.pipeline.outcomes import Outcomes
from garner_ray.recipes import PAPER
from garner_ray.settings import Choices
from garner_ray.stages.evaluate import EVALUATE
from garner_ray.stages.train import TRAIN
from garner_ray.store.city import CityStore


def score_release(release: str, store: str, choices: Choices, *, only: str | None) -> dict[CityStore, Outcomes]:
    """Import each city of the release, or the `only` one, as `<name>-release`, and evaluate it as the paper does."""
    as_in_the_paper: Choices = {
        TRAIN.key("recipe"): PAPER.name,
        EVALUATE.key("studies"): ["baselines", "ablations"],
        EVALUATE.key("whole_labels"): False,  # The published figures are of splits by road.
    }
    outcomes = {}
    with StudyPipeline() as pipeline:
        for folder in release_cities(release, only):
            city = CityStore(store, f"{folder.name}-release")
            sources = import_release(folder, city)
            outcomes[city] = pipeline.run(city, EVALUATE, sources | as_in_the_paper | choices)
    return outcomes
