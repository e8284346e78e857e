"""Tells from a photo's CLIP vector whether it shows a street, by comparing it with pairs of opposite texts."""

import numpy as np

from garner_ray.arrays import Array, unit_rows

_FAULTS = {
    "dark": ("a very dark, underexposed photo of a street", "a photo of a street"),
    "blurred": ("a heavily defocused image where nothing can be recognised", "a photo of a street"),
    "indoors": ("the inside of a room or a shop", "a street, or the outside of a building"),
    "windscreen": ("a dashboard and a wet windscreen", "a street seen from a car"),
}
QUALITY_PROMPTS = tuple(text for pair in _FAULTS.values() for text in pair)
# By how much a photo's cosine with a fault's text must exceed that with its opposite. It suits OpenAI's CLIP models.
_MARGIN = 0.015


def faults(vectors: Array, prompts: Array) -> dict[str, Array]:
    """Return which photos have each fault. `prompts` are the unit vectors of `QUALITY_PROMPTS`."""
    margins = unit_rows(vectors) @ (prompts[::2] - prompts[1::2]).T
    return dict(zip(_FAULTS, margins.T > _MARGIN, strict=True))


def is_usable(vectors: Array, prompts: Array) -> Array:
    """Return which photos have none of the faults. `prompts` are the unit vectors of `QUALITY_PROMPTS`."""
    return np.asarray(~np.any([*faults(vectors, prompts).values()], axis=0))
