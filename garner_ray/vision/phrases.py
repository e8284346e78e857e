"""The built-in phrases that describe a street, and the vectors of phrases in a CLIP encoder's space.

The vectors of the built-in texts come with the package for OpenAI's CLIP models, so that a table of their photo
vectors needs no download. `python -m garner_ray.vision.phrases` makes that file again.
"""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import safetensors.numpy

from garner_ray.arrays import Array, unit_rows
from garner_ray.vision.quality import QUALITY_PROMPTS

STREET_PHRASES = (
    "shops and restaurants", "office buildings", "high-rise towers", "apartment blocks", "terraced houses",
    "detached houses", "factories and warehouses", "historic buildings", "modern buildings", "run-down buildings",
    "expensive houses", "a construction site", "a school or a church", "a car park", "a petrol station", "many trees",
    "a park", "front gardens and lawns", "fields and farmland", "water", "a steep hill", "many pedestrians",
    "heavy traffic", "parked cars", "many lanes", "a narrow lane", "wide sidewalks", "a bicycle lane", "buses or trams",
    "a bridge or an overpass", "an unpaved road", "graffiti and litter",
)  # fmt: skip
SHIPPED_ENCODERS = tuple(f"ViT-{size}-quickgelu/openai" for size in ("B-32", "L-14"))
_SHIPPED_VECTORS = Path(__file__).with_name("phrases.safetensors")
_PLAIN_STREET = "a photo of a street"


def _prompt(phrase: str) -> str:
    return f"{_PLAIN_STREET} with {phrase}"


BUILT_IN_TEXTS = (_PLAIN_STREET, *map(_prompt, STREET_PHRASES), *QUALITY_PROMPTS)


def reads_text(encoder: str) -> bool:
    """Whether the encoder can encode text too. torch is imported only when this is called."""
    from garner_ray.vision.weights import has_text_tower

    return has_text_tower(encoder)


def encode_texts(encoder: str, texts: Sequence[str]) -> Array:
    """Return the texts' vectors, of length 1, from the encoder's text tower."""
    from garner_ray.vision.weights import TextEncoder

    tower = TextEncoder(encoder)
    return unit_rows(np.concatenate([tower.encode(text) for text in texts]))


def _vectors(encoder: str, texts: Sequence[str]) -> Array:
    shipped = safetensors.numpy.load_file(_SHIPPED_VECTORS).get(encoder)
    known = {} if shipped is None else dict(zip(BUILT_IN_TEXTS, shipped.astype(np.float32), strict=True))
    new = [text for text in texts if text not in known]
    if new:
        known |= zip(new, encode_texts(encoder, new), strict=True)
    return np.array([known[text] for text in texts])


def phrase_directions(encoder: str, phrases: Sequence[str]) -> Array:
    """Return the vector of a street with each phrase, less that of a plain street, which all photos resemble."""
    vectors = _vectors(encoder, [_PLAIN_STREET, *map(_prompt, phrases)])
    return np.asarray(vectors[1:] - vectors[0])


def quality_prompts(encoder: str | None) -> Array | None:
    """Return the vectors of `QUALITY_PROMPTS`, or None unless the encoder is one that they were measured with."""
    return _vectors(encoder, QUALITY_PROMPTS) if encoder and encoder in SHIPPED_ENCODERS else None


if __name__ == "__main__":
    vectors = {encoder: encode_texts(encoder, BUILT_IN_TEXTS).astype(np.float16) for encoder in SHIPPED_ENCODERS}
    safetensors.numpy.save_file(vectors, _SHIPPED_VECTORS)
