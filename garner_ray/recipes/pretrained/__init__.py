"""The default recipe: a network that has learnt from other cities, and a projection that is fitted to this one."""

from pathlib import Path

from garner_ray.recipes.declaration import Method, Recipe

SHIPPED_MODEL = str(Path(__file__).with_name("roads.safetensors"))
"""The pretrained network that comes with the package. `garner pretrain` makes it."""
NETWORK_KINDS = ("attributes", "structure", "surroundings")
"""The kinds of input that mean the same in every city, and so the only ones that the network reads."""
TUNING_STEPS, PRETRAINING_STEPS = 300, 5000


def _load() -> Method:
    from garner_ray.recipes.pretrained import method

    return method


PRETRAINED = Recipe(
    "pretrained",
    _load,
    defaults={"learning_rate": 0.001},
    steps_for=lambda roads: TUNING_STEPS,
    reads_columns=True,
    has_small_steps=True,
)
