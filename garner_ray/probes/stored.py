"""Types for the fields of a fitted model, which tell pydantic how to write them as JSON. Nothing is pickled."""

import base64
import io
from typing import Annotated, Any

import numpy as np
from pydantic import PlainSerializer, PlainValidator

from garner_ray.arrays import Array


def _array_text(values: Array) -> str:
    file = io.BytesIO()
    np.save(file, values, allow_pickle=False)
    return base64.b64encode(file.getvalue()).decode()


def _array(text: str) -> Array:
    return np.asarray(np.load(io.BytesIO(base64.b64decode(text)), allow_pickle=False))


def _trees(text: str) -> Any:
    import lightgbm

    try:
        return lightgbm.Booster(model_str=text)
    except lightgbm.basic.LightGBMError as error:
        raise ValueError(str(error)) from None


StoredFloat = Annotated[float, PlainSerializer(str)]
"""A number that may be infinite or NaN, which JSON has no number for."""
StoredArray = Annotated[Array, PlainValidator(_array), PlainSerializer(_array_text)]
StoredTrees = Annotated[Any, PlainValidator(_trees), PlainSerializer(lambda trees: trees.model_to_string())]
"""A LightGBM `Booster`."""
