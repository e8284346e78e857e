"""Reproduces how earlier releases ran `transformers` models, to detect stores whose photo vectors are out of date."""

from typing import Any

import torch
from PIL import Image

from garner_ray.vision import hugging_face
from garner_ray.vision.pictures import Framing
from garner_ray.vision.processors import Preprocessing, probe_pictures


def _earlier_preprocessing(settings: dict[str, Any]) -> Preprocessing:
    side = settings["size"].get("shortest_edge") or settings["size"]["height"]
    size = settings["crop_size"]["height"] if settings.get("do_center_crop") and settings.get("crop_size") else side
    scaled = max(size, int(side / (settings.get("crop_pct") or 1)))
    interpolation = Image.Resampling(settings["resample"]).name.lower()
    framing = Framing(size, scaled, interpolation, not settings["size"].get("shortest_edge"))
    if not settings.get("do_normalize"):
        return Preprocessing(framing, (0, 0, 0), (1, 1, 1))
    return Preprocessing(framing, settings["image_mean"], settings["image_std"])


def _earlier_vectors(name: str, pictures: list[Image.Image]) -> Any:
    transformers = hugging_face.import_transformers(name)
    preprocessing = _earlier_preprocessing(transformers.AutoImageProcessor.from_pretrained(name).to_dict())
    model, loaded = transformers.AutoModel.from_pretrained(name, dtype=torch.float32, output_loading_info=True)
    found = getattr(model, "vision_model", model)(pixel_values=preprocessing.normalised(pictures))
    pooled = None if any("pooler." in key for key in loaded["missing_keys"]) else found.get("pooler_output")
    vectors = found.last_hidden_state[:, 0] if pooled is None else pooled.flatten(1)
    return getattr(model, "visual_projection", torch.nn.Identity())(vectors)


@torch.no_grad()
def gave_other_vectors(name: str) -> bool:
    """Whether earlier releases gave other vectors with this encoder than this one does, judged on one test picture."""
    pictures = probe_pictures()[:1]
    model, preprocessing = hugging_face.load(name)
    now = model(preprocessing.normalised(pictures))
    del model  # Only one copy is in memory at a time.
    try:
        before = _earlier_vectors(name, pictures)
    except (KeyError, ValueError, TypeError, RuntimeError, AttributeError):
        return False  # The model did not run then, so no vector of it was stored.
    return before.shape != now.shape or bool((before - now).norm() > 1e-3 * now.norm())
