"""The `train` settings: the stage's own, and those that the recipes declare."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated, Any

from pydantic import Field, create_model, model_validator

from garner_ray.recipes import RECIPES, default_recipe, recipe_named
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
    """The settings of the `train` stage and of all the recipes."""

    recipe: Annotated[str, Option("--recipe", "NAME", choices=lambda: [one.name for one in RECIPES])] = _DEFAULT
    """The training method, which sets the defaults of the other settings. A city without photos takes no step."""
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

    @property
    def of_recipe(self) -> RecipeSettings:
        """The settings that the recipe reads, as its own class."""
        declared = recipe_named(self.recipe).settings
        return declared.model_validate(self.model_dump(include=self.model_fields_set & set(declared.model_fields)))

    def inputs(self) -> dict[str, Any]:
        """Return the settings that the result depends on. With a given model, no other setting matters."""
        if self.model:
            return {"model": "a file" if is_model_file(self.model) else self.model}
        return super().inputs() | self.of_recipe.implied_inputs()

    def unused(self) -> Iterator[Unused]:
        """Yield the settings that the recipe does not read, or that its other settings leave without effect."""
        for name in _OF_SOME_RECIPES.keys() - recipe_named(self.recipe).settings.model_fields.keys():
            readers = " or ".join(recipe.name for recipe in RECIPES if name in recipe.settings.model_fields)
            reason = f"the {self.recipe} recipe does not read it. Leave it out, or add --recipe {readers}"
            yield Unused([name], "recipe", reason)
        yield from self.of_recipe.unused()
