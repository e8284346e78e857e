"""Loads a pretrained encoder by name. It never falls back on random weights or on another model."""

import json
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import torch

from garner_ray.arrays import Array
from garner_ray.errors import GarnerError, did_you_mean, first_line
from garner_ray.vision import hugging_face
from garner_ray.vision.hub import cache_if_cut_off
from garner_ray.vision.pictures import Framing

# open_clip lists these weights as trained with QuickGELU. timm does not, and has no name that runs them with it.
_QUICK_GELU_IN_OPEN_CLIP_ONLY = {"vit_base_patch16_clip_224.dfn2b": "ViT-B-16-quickgelu/dfn2b"}


def _wrong_activation(name: str, right_name: str) -> GarnerError:
    return GarnerError(
        f"--encoder {name!r} would run these weights with an activation that they were not trained with. "
        f"Use {right_name!r}."
    )


def _require_trained_activation(name: str) -> None:
    """Raise if timm would run a CLIP tower with GELU although its weights were trained with QuickGELU."""
    import timm

    weights: Any = timm.models.get_pretrained_cfg(name)
    full_name = f"{weights.architecture}.{weights.tag}"
    if "quickgelu" in str(weights.notes).lower() and "quickgelu" not in weights.architecture:
        raise _wrong_activation(f"timm/{name}", f"timm/{full_name.replace('_clip_', '_clip_quickgelu_')}")
    if full_name in _QUICK_GELU_IN_OPEN_CLIP_ONLY:
        raise _wrong_activation(f"timm/{name}", _QUICK_GELU_IN_OPEN_CLIP_ONLY[full_name])


def _load_timm(name: str) -> tuple[torch.nn.Module, dict[str, Any]]:
    import timm

    known = timm.list_pretrained()
    if name not in known and not any(full.startswith(f"{name}.") for full in known):
        raise GarnerError(f"timm has no pretrained model {name!r}. {did_you_mean(name, known)}")
    _require_trained_activation(name)
    model = timm.create_model(name, pretrained=True, num_classes=0)
    found = timm.data.resolve_model_data_config(model)  # type: ignore[attr-defined,no-untyped-call]
    resize_mode = {"center": "shortest"}.get(found["crop_mode"], found["crop_mode"])
    return model, found | {"size": found["input_size"][1:], "resize_mode": resize_mode}


def load_open_clip(name: str) -> tuple[Any, str]:
    """Return the whole open_clip model, with its text tower, and the name of its architecture."""
    import open_clip

    if Path(name).is_dir():
        architecture = f"local-dir:{name}"
        weights = None
    else:
        architecture, _, weights = name.rpartition("/")
        known = [f"{model}/{tag}" for model, tag in open_clip.list_pretrained()]
        if name not in known:
            raise GarnerError(
                f"--encoder {name!r} is not an open_clip MODEL/WEIGHTS, a Hugging Face OWNER/MODEL, or a folder. "
                f"{did_you_mean(name, known)}"
            )
        trained_with_quick_gelu = open_clip.get_pretrained_cfg(architecture, weights).get("quick_gelu", False)
        if trained_with_quick_gelu and not open_clip.get_model_config(architecture).get("quick_gelu"):
            raise _wrong_activation(name, f"{architecture}-quickgelu/{weights}")
    model = open_clip.create_model(architecture, pretrained=weights, require_pretrained=True)
    return model.eval(), architecture


class _ImageTower(torch.nn.Module):
    def __init__(self, clip: Any) -> None:
        super().__init__()
        self.visual = clip.visual

    def forward(self, pictures: torch.Tensor) -> Any:
        features = self.visual(pictures)
        # A captioning model gives its tokens as well.
        return features[0] if isinstance(features, tuple) else features


@contextmanager
def _loading(name: str) -> Iterator[None]:
    try:
        yield
    except GarnerError:
        raise
    except Exception as error:  # Hubs, HTTP clients and checkpoint readers each have their own.
        raise GarnerError(
            f"Cannot load the encoder {name!r}: {first_line(error)}\nCheck that its weights can be reached from "
            "the workers, or choose another with --encoder, such as timm/resnet18.a1_in1k or an open_clip folder."
        ) from None


def _library(name: str) -> str:
    """Return the library that loads an encoder. open_clip's names start with an architecture, others with an owner."""
    if Path(name).is_dir():
        return "open_clip" if any(Path(name).glob("open_clip*")) else "transformers"
    owner = name.rpartition("/")[0]
    if owner == "timm":
        return "timm"
    import open_clip

    is_architecture = owner.casefold().startswith(("vit-", *map(str.casefold, open_clip.list_models())))
    return "open_clip" if is_architecture or not owner else "transformers"


def _lacks_tokens(folder: str) -> bool:
    """Whether an open_clip folder's text tower has fewer tokens than open_clip's own tokenizer gives it."""
    from open_clip.tokenizer import SimpleTokenizer

    text = json.loads(Path(folder, "open_clip_config.json").read_bytes())["model_cfg"].get("text_cfg", {})
    if text.get("hf_tokenizer_name") or "vocab_size" not in text:
        return False
    return bool(text["vocab_size"] < SimpleTokenizer().vocab_size)


def has_text_tower(name: str) -> bool:
    """Whether `TextEncoder` can load the encoder and read any text. No weights are read to find out."""
    with _loading(name):
        library = _library(name)
        if library == "open_clip":
            return not (Path(name).is_dir() and _lacks_tokens(name))
        if library != "transformers":
            return False
        with cache_if_cut_off(name):
            return hugging_face.reads_text(name)


class TextEncoder:
    """Encodes text into the space of the photo vectors, with the text tower of a CLIP or SigLIP model."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._encode: Callable[[str], Any]
        with _loading(name), cache_if_cut_off(name):
            library = _library(name)
            if library == "open_clip" and has_text_tower(name):
                import open_clip

                clip, architecture = load_open_clip(name)
                tokenise = open_clip.get_tokenizer(architecture)
                self._encode = lambda text: clip.encode_text(tokenise([text]))
                return
            tower = hugging_face.TextTower(name) if library == "transformers" else None
            if tower is None or not tower.exists:
                raise GarnerError(
                    f"The city's photos were encoded by {name}, which cannot read text. "
                    "Run the city again with a CLIP --encoder, such as ViT-B-32-quickgelu/openai."
                )
            self._encode = tower

    @torch.inference_mode()
    def encode(self, text: str) -> Array:
        """Return a text's vector, as a `[1, dimensions]` array."""
        try:
            return np.asarray(self._encode(text).float())
        except (IndexError, RuntimeError, ValueError) as error:
            raise GarnerError(
                f"The text tower of {self._name} does not fit its tokenizer: {first_line(error)}. Mend the model, or "
                "do without text: add --without phrases."
            ) from None


def _framing(name: str, preprocess: dict[str, Any]) -> Framing:
    sides = set(np.atleast_1d(preprocess["size"]).tolist())
    if len(sides) > 1 or preprocess["resize_mode"] not in ("shortest", "squash"):
        raise GarnerError(f"The encoder {name!r} takes padded or oblong pictures. Choose one that takes squares.")
    size = sides.pop()
    scaled = math.floor(size / preprocess.get("crop_pct", 1))
    return Framing(size, max(size, scaled), preprocess["interpolation"], preprocess["resize_mode"] == "squash")


@dataclass(frozen=True)
class Weights:
    """A pretrained model and its preprocessing. One task loads it for the whole cluster."""

    name: str
    model: torch.nn.Module
    framing: Framing
    mean: Sequence[float]
    std: Sequence[float]


def load_weights(name: str) -> Weights:
    """Load an image encoder and its preprocessing, from its name on a hub or from a local folder."""
    with _loading(name), cache_if_cut_off(name):
        library = _library(name)
        if library == "transformers":
            model, found = hugging_face.load(name)
            return Weights(name, model.eval(), found.framing, found.mean, found.std)
        if library == "timm":
            model, preprocess = _load_timm(name.removeprefix("timm/"))
        else:
            clip, _ = load_open_clip(name)
            model = _ImageTower(clip)
            preprocess = clip.visual.preprocess_cfg
    return Weights(name, model.eval(), _framing(name, preprocess), preprocess["mean"], preprocess["std"])


@cache
def fetch_weights(name: str) -> None:
    """Bring all of an encoder's files into this machine's cache, its tokeniser too, or raise an error."""
    load_weights(name)
    if has_text_tower(name):
        TextEncoder(name)


def vectors_have_changed(name: str) -> bool:
    """Whether the first release's vectors of this encoder may differ from today's, and so must be made again.

    That holds for every `transformers` model but those of some common kinds. If such a model cannot be loaded, this
    raises as `load_weights` does, since the stored vectors could then not be replaced.
    """
    with _loading(name):
        if _library(name) != "transformers":
            return False
        with cache_if_cut_off(name):
            if hugging_face.is_known_unchanged(name):
                return False
            hugging_face.load(name)
    return True
