"""Reads a trained model's file, and checks that a city's inputs suit the model. It needs no torch."""

import json
import logging
import re
from dataclasses import dataclass
from typing import Any

import numpy as np
import safetensors.numpy

from garner_ray.arrays import Array
from garner_ray.errors import GarnerError, first_line
from garner_ray.recipes.declaration import BASIS_PREFIX
from garner_ray.store import datasets
from garner_ray.store.manifest import FORMAT_VERSION

log = logging.getLogger(__name__)

CARD_KEY = "garner"
HUB_PREFIX = "hf://"
_HUB_FILE = "model.safetensors"
_CARD_FIELDS = {"recipe", "shape", "vocabulary", "encoder", "encoder_id", "image_dim", "ablation", "cities"}


@dataclass(frozen=True)
class TrainedModel:
    """The content of a model file: its bytes, its model card, and its fitted preprocessing as safetensors."""

    data: bytes
    card: dict[str, Any]
    basis: bytes | None

    @property
    def is_network_alone(self) -> bool:
        """Whether the file holds a pretrained network without a projection, and so cannot embed as it is."""
        return bool(self.card.get("is_network_alone"))

    def tensors(self) -> dict[str, Array]:
        """Return all the file's tensors, by name."""
        return safetensors.numpy.load(self.data)


def model_bytes(tensors: dict[str, Array], card: dict[str, Any]) -> bytes:
    """Return the content of a model file."""
    contiguous = {name: np.asarray(values, order="C") for name, values in tensors.items()}
    return safetensors.numpy.save(contiguous, metadata={CARD_KEY: json.dumps(card, sort_keys=True)})


def located(model: str) -> str:
    """Return the path of a model's file. One named `hf://OWNER/NAME[@REVISION][/FILE]` is downloaded first."""
    if not model.startswith(HUB_PREFIX):
        return model
    from huggingface_hub import hf_hub_download

    name = re.fullmatch(r"([^/@]+/[^/@]+)(?:@([^/]+))?(?:/(.+))?", model.removeprefix(HUB_PREFIX))
    if not name:
        raise GarnerError(f"{model} names no model. Write {HUB_PREFIX}OWNER/NAME.")
    try:
        return str(hf_hub_download(name[1], name[3] or _HUB_FILE, revision=name[2]))
    except Exception as error:  # The hub and its HTTP client each have their own.
        raise GarnerError(f"Cannot download {model}: {first_line(error)}\nCheck its name, or give a file.") from None


def read_model_file(uri: str) -> TrainedModel:
    """Read a model file. Raise an error if it is damaged, or of a later format."""
    try:
        with datasets.local_copy(uri) as path, safetensors.safe_open(path, "numpy") as file:
            card = json.loads(file.metadata()[CARD_KEY])
            data = path.read_bytes()
        if card["format_version"] > FORMAT_VERSION:
            raise GarnerError(f"{uri} was written by a later garner-ray. Upgrade garner-ray.")
        if not card.keys() >= _CARD_FIELDS:
            raise KeyError
    except (safetensors.SafetensorError, OSError, ValueError, TypeError, KeyError):
        raise GarnerError(f"{uri} is not a whole garner-ray model. `garner export --table model` writes one.") from None
    tensors = safetensors.numpy.load(data)
    basis = {name.removeprefix(BASIS_PREFIX): tensors[name] for name in tensors if name.startswith(BASIS_PREFIX)}
    return TrainedModel(data, card, safetensors.numpy.save(basis) if basis else None)


def require_same_inputs(theirs: dict[str, Any], ours: dict[str, Any], owner: str, city: str) -> None:
    """Raise unless the cards of `owner` (a model or a city) and of `city` agree on attributes and photo vectors."""
    if "kinds" in theirs:
        if not (theirs["encoder"] and ours["encoder"]):
            return  # A recipe that reads every kind of input can do without photos on either side.
    elif theirs["vocabulary"] != ours["vocabulary"]:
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


def require_known_kinds(model: dict[str, Any], ours: dict[str, Any], owner: str, city: str) -> None:
    """Compare two cards: raise if the city has a kind of input that the model lacks, and warn of the reverse."""
    known = set(model.get("kinds", ()))
    given = set(ours.get("kinds", ()))
    new = ",".join(sorted(given - known))
    if new:
        raise GarnerError(f"{owner} was trained without {new}, which {city} has. Add --without {new}.")
    lacking = ", ".join(sorted(known - given))
    if lacking:
        log.warning(
            f"{owner} was trained with {lacking}, which {city} lacks: its roads count as average in that, and "
            "its vectors do not compare with those of a city that has it"
        )
