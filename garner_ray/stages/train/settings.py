"""The `train` settings: the stage's own, and those that the recipes declare."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated, Any, Self

from pydantic import ConfigDict, Field, PrivateAttr, create_model, model_validator

from garner_ray.errors import GarnerError
from garner_ray.recipes import RECIPES, default_recipe, recipe_named
from garner_ray.recipes.declaration import Recipe
from garner_ray.recipes.settings import RecipeSettings, Training
from garner_ray.settings import Names, Option, Unused

_DEFAULT = default_recipe(has_photos=True).name
_OF_SOME_RECIPES: dict[str, Any] = {
    name: (field.annotation, field)
    for recipe in RECIPES
    for name, field in recipe.settings.model_fields.items()
    if name not in Training.model_fields
}
if TYPE_CHECKING:
    OfAllRecipes = Training
else:
    OfAllRecipes = create_model("OfAllRecipes", __base__=Training, __module__=__name__, **_OF_SOME_RECIPES)


def is_model_file(model: str) -> bool:
    """Whether a value of `--model` is a file's path, and not a city's name."""
    return model.endswith(".safetensors") or "/" in model


class TrainSettings(OfAllRecipes):
    """The settings of the `train` stage and of all the built-in recipes. Those of a user's recipe are its extras."""

    model_config = ConfigDict(extra="allow")
    _own_recipe: Recipe | None = PrivateAttr(None)
    """The user's recipe as the driver found it. A worker would not import it by its name alone."""

    recipe: Annotated[str, Option("--recipe", "NAME", choices=lambda: [one.name for one in RECIPES])] = _DEFAULT
    """The training method, which sets other settings' defaults. Name your own by its entry point or MODULE:CLASS."""
    checkpoint_s: Annotated[float, Option(affects_result=False)] = Field(default=30, ge=0)
    """Seconds between checkpoints."""
    model: Annotated[str | None, Option("--model", "CITY|FILE", of_one_city=True)] = None
    """Skip training, and embed with an existing model: that of another city in the store, or a model file."""
    retrain: Annotated[bool, Option("--retrain", affects_result=False, is_remembered=False)] = False
    """Train again from the first step. Otherwise a city keeps its model, even if its map, photos or layers change."""
    with_cities: Annotated[Names, Option("--with-city", "CITY", of_one_city=True)] = ()
    """Another city in the store to train on together with this one."""

    @model_validator(mode="before")
    @classmethod
    def _recipe_defaults(cls, chosen: dict[str, Any]) -> dict[str, Any]:
        return {**recipe_named(str(chosen.get("recipe", _DEFAULT))).defaults, **chosen}

    @model_validator(mode="after")
    def _check_own_settings(self) -> Self:
        recipe = recipe_named(self.recipe)
        if recipe.code_id:
            self._own_recipe = recipe
            taken = sorted(recipe.settings.model_fields.keys() & _OF_THE_STAGE)
            if taken:
                raise GarnerError(f"The recipe {self.recipe} has a setting {taken[0]}, as `train` has. Rename it.")
            _ = self.of_recipe
        return self

    @property
    def chosen(self) -> Recipe:
        """The recipe that `recipe` names."""
        own = self._own_recipe
        return own if own and own.name == self.recipe else recipe_named(self.recipe)

    @property
    def of_recipe(self) -> RecipeSettings:
        """The settings that the recipe reads, as its own class."""
        declared = self.chosen.settings
        return declared.model_validate(self.model_dump(include=self.model_fields_set & set(declared.model_fields)))

    def inputs(self) -> dict[str, Any]:
        """Return the settings that the result depends on. With a given model, no other setting matters."""
        if self.model:
            return {"model": "a file" if is_model_file(self.model) else self.model}
        shared = super().inputs()
        if self.chosen.why_absent:  # Its defaults are unknown, and so cannot show that a result is out of date.
            return {name: value for name, value in shared.items() if name in self.model_fields_set}
        own = self.of_recipe
        return shared | (own.inputs() if self.chosen.code_id else {}) | own.implied_inputs()

    def unused(self) -> Iterator[Unused]:
        """Yield the settings that the recipe does not read, or that its other settings leave without effect."""
        if self.chosen.why_absent:
            return
        for name in _OF_SOME_RECIPES.keys() - self.chosen.settings.model_fields.keys():
            readers = " or ".join(recipe.name for recipe in RECIPES if name in recipe.settings.model_fields)
            reason = f"the {self.recipe} recipe does not read it. Leave it out, or add --recipe {readers}"
            yield Unused([name], "recipe", reason)
        yield from self.of_recipe.unused()


_OF_THE_STAGE = TrainSettings.model_fields.keys() - OfAllRecipes.model_fields.keys()
