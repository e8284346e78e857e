"""Loads vision models from Hugging Face's `transformers`, such as DINOv2, SigLIP, CLIP and ViT."""

from importlib.util import find_spec
from typing import Any

import torch

from garner_ray.errors import GarnerError, first_line
from garner_ray.vision.pooling import Pooled, features_of, has_text_tower
from garner_ray.vision.processors import Preprocessing, UnsupportedError, preprocessing_of, probe_pictures


def import_transformers(name: str) -> Any:
    if not find_spec("transformers"):
        raise GarnerError(f"The encoder {name!r} needs the transformers extra: pip install '.[transformers]'")
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    return transformers


def _model(name: str) -> tuple[Any, bool]:
    """Return the model without its task head, and whether the checkpoint has all the weights of its pooler."""
    transformers = import_transformers(name)
    saved_as = (transformers.AutoConfig.from_pretrained(name, trust_remote_code=False).architectures or [""])[0]
    # AutoModel would drop the projection of a `CLIPVisionModelWithProjection`.
    kind = getattr(transformers, saved_as if saved_as.endswith("VisionModelWithProjection") else "AutoModel")
    model, loaded = kind.from_pretrained(name, dtype=torch.float32, output_loading_info=True)
    missing = [key for key in loaded["missing_keys"] if "num_batches_tracked" not in key]
    # A classifier's checkpoint may lack the pooler, and other pooling is then used. A model with a text tower needs it.
    needed = [key for key in missing if "pooler." not in key or has_text_tower(model)]
    if needed:
        raise GarnerError(f"The encoder {name!r} lacks weights, such as {min(needed)}. Choose a whole vision model.")
    return model.eval(), not missing


def load(name: str) -> tuple[torch.nn.Module, Preprocessing]:
    """Return a model that gives one vector for a picture, and its preprocessing. Both are checked on test pictures."""
    processor = import_transformers(name).AutoImageProcessor.from_pretrained(name, trust_remote_code=False)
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


def reads_text(name: str) -> bool:
    """Whether the model has a text tower, and a tokenizer for it."""
    config = import_transformers(name).AutoConfig.from_pretrained(name, trust_remote_code=False)
    return hasattr(config, "text_config") and _tokeniser(name) is not None


def _tokeniser(name: str) -> Any:
    try:
        tokeniser = import_transformers(name).AutoTokenizer.from_pretrained(name)
    except (OSError, ValueError, TypeError):
        return None
    # Given a folder with no vocabulary, `transformers` makes a tokenizer to which every word is unknown.
    return None if set(tokeniser.get_vocab()) <= set(tokeniser.all_special_tokens) else tokeniser


class TextTower:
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
