"""Checks the types of the API's arguments, so that a mistake gets a message and not a traceback."""

import os
from collections.abc import Callable, Collection, Mapping
from functools import wraps
from inspect import signature
from numbers import Integral, Real
from types import UnionType
from typing import Any, ParamSpec, TypeAlias, TypeVar

import numpy as np
import pandas as pd

from garner_ray.errors import GarnerError

File: TypeAlias = str | os.PathLike[str]
Labels: TypeAlias = "File | Mapping[str, Any] | pd.Series[Any] | pd.DataFrame"
P = ParamSpec("P")
R = TypeVar("R")

_LABEL_TYPES = str | os.PathLike | Mapping | pd.Series | pd.DataFrame
# An argument's name means the same in every function. Each has its allowed types, and those in words.
_ARGUMENT_TYPES: dict[str, tuple[type | UnionType, str]] = {
    "name": (str, "text"),
    **dict.fromkeys(("store", "photo"), (str | os.PathLike | None, "a path")),
    "settings": (Mapping | None, "a dict"),
    **dict.fromkeys(("labels", "for_city_labels"), (_LABEL_TYPES | None, "a path, a frame, or values by road_id")),
    **dict.fromkeys(
        ("text", "column", "encoding", "run", "since", "trace_by", "layer", "base_map"), (str | None, "text")
    ),
    **dict.fromkeys(("top", "budget", "seed"), (Integral, "a whole number")),
    "count": (Integral | None, "a whole number"),
    "path": (str | os.PathLike, "a path"),
    **dict.fromkeys(("first", "second"), (str, "a road_id")),
    "kind": (str, "auto, classes, numbers or counts"),
    **dict.fromkeys(("min_distance_m", "coverage", "radius_m", "photos_mb"), (Real, "a number")),
    **dict.fromkeys(("distinct", "per_km", "why", "own_photos"), (bool | np.bool_, "True or False")),
    "unknown": (Collection | Real, "a code or a list of codes"),
    **dict.fromkeys(("without", "credits"), (Collection, "a name or a list of names")),
}


def listed(given: Any) -> list[Any]:
    """Return a collection as a list, and a text or any other single value as a list of one."""
    return [given] if isinstance(given, str) or not isinstance(given, Collection) else list(given)


def checked(function: Callable[P, R]) -> Callable[P, R]:
    """Make `function` raise `GarnerError` for an argument that is missing, unknown or of the wrong type."""

    @wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> R:
        try:
            given = signature(function).bind(*args, **kwargs).arguments
        except TypeError as error:
            raise GarnerError(f"{function.__name__}: {error}. See help({function.__qualname__}).") from None
        for name, (kind, words) in _ARGUMENT_TYPES.items():
            if name in given and not isinstance(given[name], kind):
                raise GarnerError(f"{function.__name__}: {name} is {given[name]!r:.60}. It must be {words}.")
        return function(*args, **kwargs)

    return call
