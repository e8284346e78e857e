"""A trained model as one safetensors file, whose metadata says what it was trained on."""

import json
from typing import Any, TypeVar

import safetensors.torch
import torch

from garner_ray.training.trained import BASIS_PREFIX, CARD_KEY

Model = TypeVar("Model", bound=torch.nn.Module)


def model_bytes(weights: dict[str, torch.Tensor], basis: bytes | None, card: dict[str, Any]) -> bytes:
    """`basis` is the recipe's fitted preprocessing, without which the weights mean nothing."""
    fitted = {BASIS_PREFIX + name: value for name, value in safetensors.torch.load(basis).items()} if basis else {}
    return safetensors.torch.save(weights | fitted, metadata={CARD_KEY: json.dumps(card, sort_keys=True)})


def with_weights(model: Model, data: bytes) -> Model:
    tensors = safetensors.torch.load(data)
    model.load_state_dict({name: value for name, value in tensors.items() if not name.startswith(BASIS_PREFIX)})
    return model.eval()
