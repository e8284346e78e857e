"""Which variants of the graphs and of the model each study compares."""

import logging
from dataclasses import dataclass, field
from typing import Any

from garner_ray.recipes import PAPER, RECIPES
from garner_ray.settings import Settings
from garner_ray.stages.declaration import Run
from garner_ray.stages.evaluate import EVALUATE, Method, Study
from garner_ray.stages.graphs import GRAPHS
from garner_ray.stages.train import TRAIN, TrainSettings

log = logging.getLogger(__name__)

PAPER_BASELINES = ("DeepWalk", "MVGRL", "CCA-SSG", "GGD", "RFN", "SRN2Vec", "SARN")
SWEEPS = {"neighbours": (2, 6, 16), "negative-degree": (6, 22, 64)}


@dataclass(frozen=True)
class Variant:
    """A method to score, with the `train` and `graphs` settings that produce its embeddings. A baseline has none."""

    method: Method
    train: TrainSettings | None = None
    graphs: dict[str, Any] = field(default_factory=dict)


def _study_variants(study: Study, seed: int, settings: Settings, has_photos: bool) -> list[Variant]:
    steps = settings.of(EVALUATE).study_steps
    shortened = {"steps": steps} if steps else {}

    def model(name: str, graphs: dict[str, Any] | None = None, swept: int | None = None, **chosen: Any) -> Variant:
        train = {"recipe": PAPER.name, "seed": seed, "dim": settings.of(TRAIN).dim, **chosen}
        if "recipe" not in chosen:  # Whole recipes are compared with their own numbers of steps.
            train = shortened | train
        return Variant(Method(name, study, swept=swept), TrainSettings.model_validate(train), graphs or {})

    match study:
        case "recipes":
            untrained = [model(f"{recipe.name}, untrained", recipe=recipe.name, steps=0) for recipe in RECIPES]
            return [*(model(recipe.name, recipe=recipe.name) for recipe in RECIPES), *untrained]
        case "baselines":
            # Garner without its similarity view and its photos is MVGRL.
            return [
                model(name, ablation="sns-aug-svi") if name == "MVGRL" else Variant(Method(name, study, name, seed))
                for name in PAPER_BASELINES
            ]
        case "ablations":
            ablations = {"paper": "none", "paper -sns": "sns", "paper -sns -aug": "sns-aug"}
            if has_photos:
                ablations["paper -sns -aug -SVI"] = "sns-aug-svi"
            return [model(name, ablation=ablation) for name, ablation in ablations.items()]
        case "graph":
            return [model(f"paper, {kind} graph", {"similarity_graph": kind}) for kind in ("knn", "threshold")]
        case "distance":
            return [model(f"paper, {kind}", {"distance": kind}) for kind in ("euclidean", "cosine")]
        case "neighbours":
            return [model(f"paper, k = {k}", {"neighbours": k}, k) for k in SWEEPS[study]]
        case "negative-degree":
            return [model(f"paper, negative degree {d}", swept=d, negative_degree=d) for d in SWEEPS[study]]


def plan_variants(run: Run) -> list[Variant]:
    """Return the variants to score: the city's own model untrained, then each study's variants for each seed."""
    train = run.settings.of(TRAIN)
    chosen = run.settings.of(EVALUATE)
    untrained = {
        "recipe": TRAIN.recipe(run).name,
        "steps": 0,
        "workers": None,
        "model": None,
        "with_cities": (),
        "pretrained": None,
        "from_scratch": False,
        "retrain": False,
    }
    variants = []
    recipe = TRAIN.recipe(run)
    if recipe.why_absent:
        log.warning(f"The untrained model is not scored, since the recipe {recipe.name} is not installed")
    elif not recipe.is_retired:
        untrained["dim"] = run.result(TRAIN).embedding_dim
        variants.append(Variant(Method("untrained model"), train.model_copy(update=untrained)))
    for study in dict.fromkeys(chosen.studies):
        for seed in range(train.seed, train.seed + chosen.seeds):
            variants += _study_variants(study, seed, run.settings, bool(run.result(GRAPHS).pooled))
    return variants
