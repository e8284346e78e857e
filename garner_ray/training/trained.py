"""A model that was trained before, and whether a city fits it. It needs no torch."""

import json
from dataclasses import dataclass
from typing import Any

import safetensors.numpy

from garner_ray.errors import GarnerError
from garner_ray.store import files
from garner_ray.store.city import CityStore, existing_city
from garner_ray.store.manifest import FORMAT_VERSION
from garner_ray.training.settings import is_model_file

CARD_KEY = "garner"
BASIS_PREFIX = "basis."
_CARD_FIELDS = {"recipe", "shape", "vocabulary", "encoder", "encoder_id", "image_dim", "ablation", "cities"}


@dataclass(frozen=True)
class TrainedModel:
    data: bytes
    card: dict[str, Any]
    basis: bytes | None


def model_uri(store: str, model: str) -> str | None:
    """None for a city that has no model."""
    if is_model_file(model):
        return model
    city = CityStore(store, model)
    manifest = city.stage("train").manifest()
    return city.uri(manifest.file("model").path) if manifest else None


def _parse(uri: str) -> TrainedModel:
    try:
        with files.local_copy(uri) as path, safetensors.safe_open(path, "numpy") as file:
            card, data = json.loads(file.metadata()[CARD_KEY]), path.read_bytes()
        if card["format_version"] > FORMAT_VERSION:
            raise GarnerError(f"{uri} was written by a later garner-ray. Upgrade garner-ray.")
        if not card.keys() >= _CARD_FIELDS:
            raise KeyError
    except (safetensors.SafetensorError, OSError, ValueError, TypeError, KeyError):
        raise GarnerError(f"{uri} is not a whole garner-ray model. `garner export --table model` writes one.") from None
    tensors = safetensors.numpy.load(data)
    basis = {name.removeprefix(BASIS_PREFIX): tensors[name] for name in tensors if name.startswith(BASIS_PREFIX)}
    return TrainedModel(data, card, safetensors.numpy.save(basis) if basis else None)


def read_model(store: str, model: str) -> TrainedModel:
    """`model` is a file, or a city of the store."""
    if is_model_file(model):
        if not files.info(model):
            raise GarnerError(f"--model {model} does not exist. Check the path.")
        return _parse(model)
    city = existing_city(store, model)
    if (manifest := city.stage("train").manifest()) is None:
        raise GarnerError(f"{model} has no model yet. Run: garner train {city.options()}")
    city.read_bytes(manifest.file("model"))  # For its checksum.
    return _parse(city.uri(manifest.file("model").path))


def require_same_inputs(theirs: dict[str, Any], ours: dict[str, Any], owner: str, city: str) -> None:
    """Each side is a model's card, or a city's."""
    if theirs["vocabulary"] != ours["vocabulary"]:
        raise GarnerError(f"{owner} and {city} describe roads by different attributes. Read both from map files.")
    if ours["encoder"] and not theirs["encoder"]:
        raise GarnerError(f"{owner} has no photos, and {city} has. Add --no-images.")
    if theirs["encoder"] and not ours["encoder"]:
        raise GarnerError(
            f"{owner} has photos, and {city} has none. Give it some, with --encoder {theirs['encoder']}; "
            "or use --no-images for both."
        )
    if any(theirs[name] != ours[name] for name in ("encoder_id", "image_dim")):
        raise GarnerError(
            f"{owner} has {theirs['image_dim']} values a photo from {theirs['encoder']}, and {city} has "
            f"{ours['image_dim']} from {ours['encoder']}. Use one --encoder for both."
        )
