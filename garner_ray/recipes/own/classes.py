"""Imports a user's model class, and tells one version of its code from another."""

import importlib
import inspect
import sys
import traceback
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

from garner_ray.errors import GarnerError, did_you_mean, first_line
from garner_ray.store.manifest import checksum, fingerprint

if TYPE_CHECKING:
    from garner_ray.recipes.paper.base import RoadModel

_NOT_THE_USERS = {"garner_ray", "torch", "abc", "builtins"}


def is_model(found: object) -> bool:
    """Whether `found` is a subclass of `RoadModel`."""
    from garner_ray.recipes.paper.base import RoadModel

    return isinstance(found, type) and issubclass(found, RoadModel)


def _imported(name: str, load: Callable[[], Any]) -> Any:
    """Return `load()`. Whatever the user's module raises becomes an error that says where."""
    try:
        return load()
    except ModuleNotFoundError as error:
        raise GarnerError(
            f"Cannot import the recipe {name}: {error}. Install its package wherever the work runs. On a cluster, "
            "`ray job submit --working-dir` or its runtime environment sends it to every node."
        ) from None
    except Exception as error:
        place = traceback.extract_tb(error.__traceback__)[-1]
        where = "" if isinstance(error, SyntaxError) else f" ({place.filename}, line {place.lineno})"
        raise GarnerError(
            f"Importing the recipe {name} raised {type(error).__name__}: {first_line(error)}{where}."
        ) from None


def model_class(target: str) -> "type[RoadModel]":
    """Import the class `module:name`, and check that it is a whole `RoadModel`."""
    module_name, _, name = target.partition(":")
    if module_name == "__main__" or not all(map(str.isidentifier, [*module_name.split("."), name])):
        raise GarnerError(
            f"The recipe {target} must name a module that workers can import, and a class in it, as in my_idea:MyModel."
        )
    module = _imported(target, lambda: importlib.import_module(module_name))
    found: Any = getattr(module, name, None)
    if not is_model(found):
        models = [one for one, value in vars(module).items() if is_model(value)]
        hint = did_you_mean(name, models) if models else "Write one."
        raise GarnerError(f"{module_name} has no subclass of garner_ray.nn.RoadModel named {name}. {hint}")
    if inspect.isabstract(found):
        raise GarnerError(f"The recipe {target} lacks {' and '.join(sorted(found.__abstractmethods__))}. Write that.")
    return found  # type: ignore[no-any-return]


@cache
def code_id(model: type) -> str:
    """Return a checksum of the Python files of each package that the class, or a base class of the user's, is from."""
    packages = {base.__module__.partition(".")[0] for base in model.__mro__} - _NOT_THE_USERS
    paths: list[Path] = []
    for name in sorted(packages):
        module = sys.modules[name]
        folders = getattr(module, "__path__", ())
        paths += [path for folder in folders for path in sorted(Path(folder).rglob("[!.]*.py"))]
        if not folders:
            paths.append(Path(inspect.getfile(module)))
    return fingerprint(model.__name__, [checksum(path.read_bytes()) for path in paths])
