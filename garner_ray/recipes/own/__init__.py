"""A user's own recipe: a `RoadModel` in their package, named by an entry point or as `module:name`.

A name in a store or a model file must not choose code to run. So only `import_recipe`, which is given what the user
typed, imports a module by its name. `find_recipe` loads installed entry points, and modules that are already imported.
"""

import importlib
import os
import sys
from dataclasses import dataclass
from functools import cache
from importlib import metadata
from typing import Any

from garner_ray.errors import GarnerError, did_you_mean
from garner_ray.recipes.declaration import Method, Recipe
from garner_ray.recipes.own.classes import code_id, is_model, model_class
from garner_ray.recipes.settings import RecipeSettings, Training

ENTRY_POINT_GROUP = "garner_ray.recipes"


@dataclass(frozen=True, kw_only=True)
class OwnRecipe(Recipe):
    """A recipe whose model is the user's class. It holds the class's name, which each worker imports."""

    target: str

    def load(self) -> Method:
        from garner_ray.recipes.own.method import OwnMethod

        return OwnMethod(self.target)

    @property
    def settings(self) -> type[RecipeSettings]:
        declared: type[RecipeSettings] = model_class(self.target).Settings
        return declared

    def card(self, settings: RecipeSettings) -> dict[str, Any]:
        """Return the settings that the model is built from, and the checksum of its code."""
        return {"settings": settings.model_dump(mode="json", exclude={"workers"}), "code_id": self.code_id}


@dataclass(frozen=True, kw_only=True)
class AbsentRecipe(Recipe):
    """Stands for a recipe that cannot be loaded here. Its stored results are read, but it cannot train or embed."""

    def load(self) -> Method:
        raise GarnerError(self.why_absent)

    @property
    def settings(self) -> type[RecipeSettings]:
        return RecipeSettings


def _recipe(name: str, target: str) -> OwnRecipe:
    model = model_class(target)
    declared = model.Settings
    if not (isinstance(declared, type) and issubclass(declared, RecipeSettings)):
        raise GarnerError(f"The Settings of {target} must be a subclass of garner_ray.nn.Settings.")
    required = [setting for setting, field in declared.model_fields.items() if field.is_required()]
    if required:
        raise GarnerError(f"The setting {required[0]} of {target} has no default. Give it one.")
    defaults = {setting: declared.model_fields[setting].default for setting in Training.model_fields}
    return OwnRecipe(
        name,
        __name__,
        defaults=defaults,
        if_out_of_memory=" Each GPU also holds every road's features.",
        code_id=code_id(model),
        target=target,
    )


@cache
def _entry_points(search_path: tuple[str, ...]) -> dict[str, str]:
    """Return each installed recipe's `module:name`, by its name. Scanning is slow, so it is cached for a `sys.path`."""
    return {point.name: f"{point.module}:{point.attr}" for point in metadata.entry_points(group=ENTRY_POINT_GROUP)}


def installed_recipes() -> dict[str, str]:
    """Return the `module:name` of each recipe that is installed as an entry point, by the entry point's name."""
    return _entry_points(tuple(sys.path))


def _is_imported(target: str) -> bool:
    module_name, _, name = target.partition(":")
    # `getattr` could make a module import another.
    return module_name in sys.modules and is_model(vars(sys.modules[module_name]).get(name))


def find_recipe(name: str, built_in: list[str]) -> Recipe:
    """Return the user's recipe if it is an entry point or is already imported, and otherwise an `AbsentRecipe`."""
    installed = installed_recipes()
    target = installed.get(name, name)
    if target in installed.values() or _is_imported(target):
        try:
            return _recipe(name, target)
        except GarnerError as error:
            return AbsentRecipe(name, __name__, why_absent=str(error))
    if ":" in name:
        why = (
            f"The recipe {name} is no installed entry point, and a store or a model file cannot have a module "
            f"imported. If you trust it, add --recipe {name}, or install its package with an entry point."
        )
    else:
        hint = did_you_mean(name, [*built_in, *installed])
        why = f"This garner-ray has no recipe {name!r}. {hint} Or install the recipe's package, or upgrade garner-ray."
    return AbsentRecipe(name, __name__, why_absent=why)


def import_recipe(name: str) -> None:
    """Import the recipe that the user has typed as `module:name`. The module may lie in the current folder."""
    if os.getcwd() not in sys.path:  # noqa: PTH109
        sys.path.append(os.getcwd())  # noqa: PTH109
    importlib.invalidate_caches()
    model_class(name)
