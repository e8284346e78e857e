"""Pools the output of any `transformers` vision model into one vector for each picture.

The first of these that the model has is taken:

1. Its vector in the space that it shares with text.
2. Its pooled vector, unless the checkpoint lacks the pooler's weights, which are then random.
3. Its class token.
4. The mean of its patch tokens, or of its feature map.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from garner_ray.vision.processors import UnsupportedError

_CLASS_TOKEN_NAMES = ("cls_token", "class_token", "class_embedding")


def has_text_tower(model: Any) -> bool:
    """Whether a loaded model encodes both pictures and text, as CLIP and SigLIP do."""
    return hasattr(model, "get_image_features") and hasattr(model, "get_text_features")


def features_of(output: Any) -> Any:
    """Return the tensor from `get_image_features` or `get_text_features`, which `transformers` 5 wraps in an object."""
    return output if isinstance(output, Tensor) else output.pooler_output


def _field(output: Any, name: str) -> Any:
    return output[name].flatten(1)


def _class_token(output: Any) -> Any:
    return output.last_hidden_state[:, 0]


def _mean(output: Any, axes: tuple[int, ...], skipped_tokens: int = 0) -> Any:
    return output.last_hidden_state[:, skipped_tokens:].mean(axes)


class Pooled(nn.Module):
    """Maps `[n, 3, size, size]` RGB pictures to `[n, d]` vectors. The pooling is chosen and checked on `pictures`."""

    def __init__(self, model: Any, pictures: Tensor, *, has_trained_pooler: bool, is_bgr: bool) -> None:
        super().__init__()
        self.model = model
        self.is_bgr = is_bgr
        self.has_text_tower = has_text_tower(model)
        if self.has_text_tower and hasattr(model, "text_model"):
            del model.text_model  # It would be copied to every worker and GPU, and never run.
        # A masked autoencoder hides patches at random even in evaluation mode.
        self.shuffles_patches = model.config.model_type == "vit_mae"
        if self.shuffles_patches:
            model.config.mask_ratio = 0.0
        with torch.no_grad():
            output = self._output(pictures[:1])
            self.pool = self._pooling(output, pictures[:1], has_trained_pooler=has_trained_pooler)
            _require_repeatable(self.pool(output), self(pictures))
        # Changing mode empties LeViT's cache of attention biases, which `.to(dtype)` would leave in float32.
        self.train().eval()

    def forward(self, pictures: Tensor) -> Any:
        """Return one vector for each picture."""
        return self.pool(self._output(pictures))

    def _output(self, pictures: Tensor) -> Any:
        inputs = {"pixel_values": pictures.flip(1) if self.is_bgr else pictures}
        if self.has_text_tower:
            return self.model.get_image_features(**inputs)
        if self.shuffles_patches:
            # Patches are sorted by their noise, so rising noise keeps their order, and with it the rounding.
            patches = (pictures.shape[2] // self.model.config.patch_size) ** 2
            inputs["noise"] = torch.arange(patches, device=pictures.device).expand(pictures.shape[0], -1)
        return self.model(**inputs, return_dict=True)

    def _pooling(self, output: Any, picture: Tensor, *, has_trained_pooler: bool) -> Callable[[Any], Any]:
        if self.has_text_tower:
            return features_of
        # CvT gives its class token apart from its feature map.
        for name in ("image_embeds", "pooler_output", "cls_token_value"):
            if name == "pooler_output" and not has_trained_pooler:
                continue
            found = output.get(name)
            if isinstance(found, Tensor) and found.squeeze().ndim == 1:
                return partial(_field, name=name)
        states = output.get("last_hidden_state")
        if not isinstance(states, Tensor) or states.ndim not in (3, 4):
            raise UnsupportedError(f"gives no vector, tokens or feature map, but {', '.join(output)}")
        if states.ndim == 3:
            return self._token_pooling(states.shape[1])
        return partial(_mean, axes=self._map_axes(states.shape, picture))

    def _token_pooling(self, tokens: int) -> Callable[[Any], Any]:
        """Choose how to pool tokens. The patches are a square number, so any other count includes special tokens."""
        has_class_token = any(name.endswith(_CLASS_TOKEN_NAMES) for name, _ in self.model.named_parameters())
        has_special_tokens = math.isqrt(tokens) ** 2 != tokens
        if has_class_token != has_special_tokens:
            raise UnsupportedError(f"gives {tokens} tokens, and it is not known which of them describe the picture")
        if not has_class_token:
            return partial(_mean, axes=(1,))
        # BEiT and data2vec have a class token, but say in this setting that their patches are what to use.
        if getattr(self.model.config, "use_mean_pooling", False):
            return partial(_mean, axes=(1,), skipped_tokens=1)
        return _class_token

    def _map_axes(self, shape: torch.Size, picture: Tensor) -> tuple[int, int]:
        """Return the two spatial axes of a feature map, which are equally long. The channels are first or last."""
        if shape[1] == shape[2] == shape[3]:  # A larger picture changes all but the number of channels.
            shape = self._output(picture.repeat(1, 1, 2, 2)).last_hidden_state.shape
        if (shape[1] == shape[2]) == (shape[2] == shape[3]):
            raise UnsupportedError(f"gives a feature map of {list(shape[1:])}, whose channels cannot be told apart")
        return (1, 2) if shape[1] == shape[2] else (2, 3)


def _require_repeatable(alone: Any, in_batch: Any) -> None:
    """Raise unless a picture's vector is finite, and the same alone as at the start of a batch."""
    if not isinstance(alone, Tensor) or alone.ndim != 2:
        raise UnsupportedError("does not give one vector for a picture")
    if not in_batch.isfinite().all():
        raise UnsupportedError("gives values that are not finite")
    if (alone[0] - in_batch[0]).norm() > 1e-3 * alone.norm():
        raise UnsupportedError("gives different vectors for the same picture")
