"""A trained model with its city's inputs, as one torch module and as one file."""

import json
import os
from collections.abc import Iterable
from typing import Any

import numpy as np
import safetensors.numpy
import torch
from torch import Tensor, nn

from garner_ray.arrays import Array
from garner_ray.errors import GarnerError
from garner_ray.recipes import recipe_named
from garner_ray.recipes.parts import with_prefix
from garner_ray.store import datasets, files
from garner_ray.store.manifest import FORMAT_VERSION

_CARD_KEY = "garner_module"


class RoadEncoder(nn.Module):
    """Maps road indices to their embeddings, with gradients. Get one from `City.module` or `RoadEncoder.load`.

    Its parameters are the model's own, which all roads share, so tuning on some roads changes the vectors of all.
    The city's inputs move with it to a device, but are not in its `state_dict`.
    """

    def __init__(
        self, card: dict[str, Any], model: dict[str, Array], roads: dict[str, Array], road_ids: list[str]
    ) -> None:
        super().__init__()
        self.road_ids = road_ids
        """The `road_id` of each index, in the order of `City.embeddings`."""
        self.dim: int = card["shape"]["embedding_dim"]
        """The width of a vector."""
        self.embedder = recipe_named(card["recipe"]).load().new_module(card, model, roads)
        self._card = card
        self._arrays = {"model": model, "roads": roads}
        self._index_of = {road_id: index for index, road_id in enumerate(road_ids)}
        self.eval()

    def indices(self, road_ids: Iterable[str]) -> Tensor:
        """Return the index of each `road_id`."""
        try:
            return torch.tensor([self._index_of[road_id] for road_id in road_ids], dtype=torch.int64)
        except KeyError as error:
            raise GarnerError(f"The city has no road {error}. Its ids look like {self.road_ids[0]!r}.") from None

    def forward(self, indices: Tensor) -> Tensor:
        """Return `[..., dim]` vectors for indices of any shape. A road that is repeated is embedded once."""
        if not isinstance(indices, Tensor) or indices.dtype not in (torch.int32, torch.int64):
            raise GarnerError("A RoadEncoder takes a tensor of integers. Its `indices` method gives them for road ids.")
        if not indices.numel():
            return next(self.parameters()).new_empty((*indices.shape, self.dim))
        roads, places = indices.unique(return_inverse=True)
        if roads[0] < 0 or roads[-1] >= len(self.road_ids):
            raise IndexError(
                f"Road indices run from 0 to {len(self.road_ids) - 1}, and these from {roads[0]} to {roads[-1]}. "
                "Pad a sequence with any valid index, and mask it afterwards."
            )
        return nn.functional.embedding(places, self.embedder(roads.long()))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the module, with its present weights and the city's inputs, as one `.safetensors` file."""
        uri = files.absolute(os.fspath(path))
        if not uri.endswith(".safetensors"):
            raise GarnerError(f"{uri} must end in .safetensors.")
        state = {name: value.detach().cpu().numpy() for name, value in self.state_dict().items()}
        groups = self._arrays | {"state": state}
        tensors = {f"{group}/{name}": values for group, arrays in groups.items() for name, values in arrays.items()}
        tensors["road_ids"] = np.frombuffer(json.dumps(self.road_ids).encode(), np.uint8)
        contiguous = {name: np.asarray(values, order="C") for name, values in tensors.items()}
        # `save_file` would make a file that only its owner can read.
        files.write(uri, safetensors.numpy.save(contiguous, metadata={_CARD_KEY: json.dumps(self._card)}))

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "RoadEncoder":
        """Read a file from `save` or from `garner export --table module`. It needs no store, and unpickles nothing."""
        uri = files.absolute(os.fspath(path))
        try:
            with datasets.local_copy(uri) as local, safetensors.safe_open(local, "numpy") as file:
                card = json.loads(file.metadata()[_CARD_KEY])
                tensors = safetensors.numpy.load_file(local)
            road_ids = json.loads(tensors["road_ids"].tobytes())
        except (safetensors.SafetensorError, OSError, ValueError, TypeError, KeyError):
            raise GarnerError(f"{uri} is not a whole module. `garner export --table module` writes one.") from None
        if card["format_version"] > FORMAT_VERSION:
            raise GarnerError(f"{uri} was written by a later garner-ray. Upgrade garner-ray.")
        module = cls(card, with_prefix(tensors, "model/"), with_prefix(tensors, "roads/"), road_ids)
        module.load_state_dict({name: torch.tensor(values) for name, values in with_prefix(tensors, "state/").items()})
        return module
