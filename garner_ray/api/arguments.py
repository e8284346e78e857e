"""The types of the API's arguments, which pydantic checks so that a mistake gets a message and not a traceback."""

import os
from collections.abc import Callable, Collection, Mapping
from functools import cache, wraps
from inspect import signature
from numbers import Integral, Real
from typing import Annotated, Any, Literal, ParamSpec, TypeAlias, TypeVar

import numpy as np
import pandas as pd
from pydantic import ConfigDict, GetCoreSchemaHandler, ValidationError, validate_call
from pydantic_core import CoreSchema, core_schema

from garner_ray.errors import GarnerError

P = ParamSpec("P")
R = TypeVar("R")

_WRONG_VALUE = "wrong_value"
_STRICT = ConfigDict(strict=True, arbitrary_types_allowed=True)


class Expected:
    """Says in words what an argument must be, as in `Annotated[str, Expected("text")]`.

    If `classes` are given, an instance of any of them passes, whatever the annotated type.
    """

    def __init__(self, words: str, *classes: type) -> None:
        self._words = words
        self._classes = classes

    def __repr__(self) -> str:
        return repr(self._words)

    def __get_pydantic_core_schema__(self, annotated: Any, handler: GetCoreSchemaHandler) -> CoreSchema:
        if self._classes:
            schema = core_schema.union_schema([core_schema.is_instance_schema(one) for one in self._classes])
            return core_schema.custom_error_schema(schema, _WRONG_VALUE, custom_error_message=self._words)
        return core_schema.custom_error_schema(handler(annotated), _WRONG_VALUE, custom_error_message=self._words)


Text: TypeAlias = Annotated[str, Expected("text")]
RoadId: TypeAlias = Annotated[str, Expected("a road_id")]
WholeNumber: TypeAlias = Annotated[int, Expected("a whole number", Integral)]
Number: TypeAlias = Annotated[float, Expected("a number", Real)]
Flag: TypeAlias = Annotated[bool, Expected("True or False", bool, np.bool_)]
File: TypeAlias = Annotated[str | os.PathLike[str], Expected("a path", str, os.PathLike)]
Names: TypeAlias = Annotated[str | Collection[str], Expected("a name or a list of names", Collection)]
Codes: TypeAlias = Annotated[
    str | float | Collection[str | float], Expected("a code or a list of codes", Collection, Real)
]
SettingsByName: TypeAlias = Annotated[Mapping[str, Any], Expected("a dict", Mapping)]
LabelKind: TypeAlias = Annotated[
    Literal["auto", "classes", "numbers", "counts"], Expected("auto, classes, numbers or counts")
]
Labels: TypeAlias = Annotated[
    str | os.PathLike[str] | Mapping[str, Any] | pd.Series | pd.DataFrame,
    Expected("a path, a frame, or values by road_id", str, os.PathLike, Mapping, pd.Series, pd.DataFrame),
]


def listed(given: Any) -> list[Any]:
    """Return a collection as a list, and a text or any other single value as a list of one."""
    return [given] if isinstance(given, str) or not isinstance(given, Collection) else list(given)


def _explained(function: Callable[..., Any], error: ValidationError) -> GarnerError:
    """Return an error that names the first wrong argument of a call, with its value and what was expected."""
    problems = error.errors()
    # A misspelt keyword also leaves an argument missing, and is the better clue.
    problem = next((one for one in problems if one["type"].startswith("unexpected")), problems[0])
    name = problem["loc"][0]
    if problem["type"] == "unexpected_positional_argument":
        return GarnerError(f"{function.__name__}: too many positional arguments. See help({function.__qualname__}).")
    if isinstance(name, int):
        name = list(signature(function).parameters)[name]
    if problem["type"] == _WRONG_VALUE:
        return GarnerError(f"{function.__name__}: {name} is {problem['input']!r:.60}. It must be {problem['msg']}.")
    return GarnerError(f"{function.__name__}: {problem['msg'].lower()} {name!r}. See help({function.__qualname__}).")


def checked(function: Callable[P, R]) -> Callable[P, R]:
    """Make `function` raise `GarnerError` for an argument that is missing, unknown or not of its annotated type.

    pydantic validates a call of an empty function with the same signature. So the arguments reach `function`
    unconverted, and a `ValidationError` from within it is not taken for the caller's mistake.
    """

    @cache
    def validator() -> Callable[P, Any]:
        # Made at the first call, since a method's annotations may name the class that is still being defined.
        return validate_call(config=_STRICT)(wraps(function)(lambda *args, **kwargs: None))

    @wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> R:
        try:
            validator()(*args, **kwargs)
        except ValidationError as error:
            raise _explained(function, error) from None
        return function(*args, **kwargs)

    return call
