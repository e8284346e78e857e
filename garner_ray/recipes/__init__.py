"""A recipe is a way to train and embed. Each is one folder, with its model, its sampler and its embedding."""

from garner_ray.errors import GarnerError, did_you_mean
from garner_ray.recipes.declaration import Recipe
from garner_ray.recipes.masked import MASKED
from garner_ray.recipes.multiscale import MULTISCALE
from garner_ray.recipes.paper import PAPER
from garner_ray.recipes.pretrained import PRETRAINED

RECIPES = [PRETRAINED, MASKED, MULTISCALE, PAPER]
"""Every recipe. The first is the default."""


def recipe_named(name: str) -> Recipe:
    recipes = {recipe.name: recipe for recipe in RECIPES}
    if name not in recipes:
        raise GarnerError(f"This garner-ray has no recipe {name!r}. {did_you_mean(name, recipes)} Or upgrade it.")
    return recipes[name]
