"""A recipe is a way to train and embed. Each is one folder, with its settings, model, sampler and embedding."""

from garner_ray.errors import GarnerError
from garner_ray.recipes.declaration import Recipe
from garner_ray.recipes.earlier import EARLIER_RECIPES
from garner_ray.recipes.garner import GARNER
from garner_ray.recipes.paper import PAPER
from garner_ray.recipes.pretrained import PRETRAINED, PRETRAINING, is_of_network

__all__ = ["PAPER", "PRETRAINING", "RECIPES", "chosen_recipe", "default_recipe", "is_of_network", "recipe_named"]

RECIPES = [GARNER, PRETRAINED, PAPER]
"""Every built-in recipe that can make a model."""


def default_recipe(*, has_photos: bool) -> Recipe:
    """Return the recipe of a new city for which none is chosen."""
    return GARNER if has_photos else PRETRAINED


def recipe_named(name: str) -> Recipe:
    """Return the recipe of that name, even one that is retired or absent. It is safe for a name from any file."""
    for recipe in (*RECIPES, *EARLIER_RECIPES):
        if recipe.name == name:
            return recipe
    from garner_ray.recipes.own import find_recipe  # The built-in models import with torch alone, for benchmarks.

    return find_recipe(name, [recipe.name for recipe in RECIPES])


def chosen_recipe(name: str) -> Recipe:
    """Return the recipe that the user has typed, importing it if it is `module:name`, or raise an error."""
    if ":" in name:
        from garner_ray.recipes.own import import_recipe

        import_recipe(name)
    recipe = recipe_named(name)
    if recipe.why_absent:
        raise GarnerError(recipe.why_absent)
    return recipe
