"""The masked recipe, an autoencoder: it reconstructs a road's hidden inputs from the rest and its views."""

import math

from garner_ray.recipes.declaration import Method, Recipe


def _load() -> Method:
    from garner_ray.recipes.masked import method

    return method


def _steps_for(roads: int) -> int:
    """Return the default number of steps. It grows as √roads, since a city's variety grows slower than its size."""
    return min(max(50 * round(math.sqrt(roads) / 8), 500), 4000)


MASKED = Recipe("masked", _load, steps_for=_steps_for, reads_columns=True, has_small_steps=True)
