"""The recipe that trains Garner as the paper describes it."""

from garner_ray.recipes.declaration import Recipe

STEPS = 2500
SAMPLE_SIZE = 4000

PAPER = Recipe(
    "paper",
    __name__,
    defaults={"steps": STEPS, "sample_size": SAMPLE_SIZE},
    if_out_of_memory=" Or use another --recipe: the paper's holds every road's features on each GPU.",
)
