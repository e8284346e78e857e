"""Loads vision models from Hugging Face's `transformers`, such as DINOv2, SigLIP, CLIP and ViT."""

import math
from importlib.util import find_spec
from typing import Any

import torch

from garner_ray.errors import GarnerError, first_line
from garner_ray.vision.pooling import Pooled, features_of, has_text_tower
from garner_ray.vision.processors import Preprocessing, UnsupportedError, preprocessing_of, probe_pictures

# The first release pooled these types of model as this one does, and prepared pictures as these processors do.
_UNCHANGED_MODEL_TYPES = (
    "vit", "deit", "vit_msn", "dinov2", "dinov2_with_registers", "dinov3_vit", "clip", "clip_vision_model", "siglip",
    "siglip_vision_model", "swin", "swinv2", "convnext", "convnextv2", "resnet",
)  # fmt: skip
_UNCHANGED_PROCESSORS = ("ViT", "DeiT", "Beit", "Bit", "DINOv3ViT", "CLIP", "Siglip", "ConvNext")
_CONVNEXT_SQUASHES_FROM_PX = 384


def _import_transformers(name: str) -> Any:
    if not find_spec("transformers"):
        raise GarnerError(f"The encoder {name!r} needs the transformers extra: pip install '.[transformers]'")
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    return transformers


def _config(name: str) -> Any:
    return _import_transformers(name).AutoConfig.from_pretrained(name, trust_remote_code=False)


def _processor(name: str) -> Any:
    return _import_transformers(name).AutoImageProcessor.from_pretrained(name, trust_remote_code=False)


def _saved_class(config: Any) -> str:
    """Return the name of the class that a checkpoint was saved from, or an empty string if it does not say."""
    return str(config.architectures[0]) if config.architectures else ""


def _model(name: str) -> tuple[Any, bool]:
    """Return the model without its task head, and whether the checkpoint has all the weights of its pooler."""
    saved_as = _saved_class(_config(name))
    # AutoModel would drop the projection of a `CLIPVisionModelWithProjection`.
    class_name = saved_as if saved_as.endswith("VisionModelWithProjection") else "AutoModel"
    kind = getattr(_import_transformers(name), class_name)
    model, loaded = kind.from_pretrained(name, dtype=torch.float32, output_loading_info=True)
    missing = [key for key in loaded["missing_keys"] if "num_batches_tracked" not in key]
    # A classifier's checkpoint may lack the pooler, and other pooling is then used. A model with a text tower needs it.
    needed = [key for key in missing if "pooler." not in key or has_text_tower(model)]
    if needed:
        raise GarnerError(f"The encoder {name!r} lacks weights, such as {min(needed)}. Choose a whole vision model.")
    return model.eval(), not missing


def load(name: str) -> tuple[torch.nn.Module, Preprocessing]:
    """Return a model that gives one vector for a picture, and its preprocessing. Both are checked on test pictures."""
    processor = _processor(name)
    try:
        preprocessing = preprocessing_of(processor)
        model, has_trained_pooler = _model(name)
        pictures = preprocessing.normalised(probe_pictures())
        try:
            pooled = Pooled(model, pictures, has_trained_pooler=has_trained_pooler, is_bgr=preprocessing.is_bgr)
        except (ValueError, TypeError, RuntimeError, AttributeError) as error:
            raise UnsupportedError(f"does not run on its own processor's pictures: {first_line(error)}") from None
    except UnsupportedError as cause:
        raise GarnerError(
            f"The encoder {name!r} {str(cause).rstrip('.')}. Choose another --encoder, such as facebook/dinov2-small, "
            "or encode the photos yourself and give --images a table of their vectors."
        ) from None
    return pooled, preprocessing


def _is_pooling_unchanged(config: Any) -> bool:
    saved_as = _saved_class(config)
    if saved_as.endswith("VisionModelWithProjection") or not getattr(config, "vision_use_head", True):
        return False
    # Of BEiT's checkpoints, only a classifier's is sure to have a pooler.
    return config.model_type in _UNCHANGED_MODEL_TYPES or saved_as == "BeitForImageClassification"


def _is_preprocessing_unchanged(processor: Any) -> bool:
    family = type(processor).__name__.partition("ImageProcessor")[0]
    if family not in _UNCHANGED_PROCESSORS:
        return False
    settings = processor.to_dict()
    if family == "ConvNext" and settings["size"].get("shortest_edge", 0) >= _CONVNEXT_SQUASHES_FROM_PX:
        return False
    return bool(settings.get("do_rescale")) and math.isclose(settings["rescale_factor"], 1 / 255, rel_tol=1e-3)


def is_known_unchanged(name: str) -> bool:
    """Whether a model's config and processor are of kinds that give the same vectors now as in the first release."""
    return _is_pooling_unchanged(_config(name)) and _is_preprocessing_unchanged(_processor(name))


def reads_text(name: str) -> bool:
    """Whether the model has a text tower, and a tokenizer for it."""
    return hasattr(_config(name), "text_config") and _tokeniser(name) is not None


def _tokeniser(name: str) -> Any:
    try:
        tokeniser = _import_transformers(name).AutoTokenizer.from_pretrained(name)
    except (OSError, ValueError, TypeError):
        return None
    # Given a folder with no vocabulary, `transformers` makes a tokenizer to which every word is unknown.
    return None if set(tokeniser.get_vocab()) <= set(tokeniser.all_special_tokens) else tokeniser


class TextTower:
    """A model's text encoder: calling it gives a text's vector. `exists` is false if the model has none."""

    def __init__(self, name: str) -> None:
        self._model, _ = _model(name)
        self.exists = has_text_tower(self._model)
        if not self.exists:
            return
        self._tokeniser = _tokeniser(name)
        if self._tokeniser is None:
            raise GarnerError(f"The encoder {name!r} has no tokenizer, so it cannot read text. Save one beside it.")

    def __call__(self, text: str) -> Any:
        config = self._model.config
        length = min(config.text_config.max_position_embeddings, self._tokeniser.model_max_length)
        options = {"max_length": length, "truncation": True, "return_tensors": "pt"}
        if config.model_type.startswith("siglip"):
            # Match SigLIP's training: padded and unmasked, since it pools its last position, and in lower case, which
            # SigLIP2's tokenizer does not apply.
            text = text.lower()
            options |= {"padding": "max_length", "return_attention_mask": False}
        return features_of(self._model.get_text_features(**self._tokeniser([text], **options)))
