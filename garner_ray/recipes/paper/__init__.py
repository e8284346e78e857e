"""The recipe that trains Garner as the paper describes it."""

from garner_ray.recipes.declaration import Method, Recipe


def _load() -> Method:
    from garner_ray.recipes.paper import method

    return method


PAPER = Recipe(
    "paper",
    _load,
    defaults={"steps": 2500, "sample_size": 4000, "learning_rate": 0.001},
    if_out_of_memory=" Or use another --recipe: the paper's holds every road's features on each GPU.",
)
