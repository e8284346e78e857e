"""Finds the resize, crop and colour normalisation that give the same pixels as a `transformers` image processor.

Processors give the same settings different meanings: ConvNeXt's `shortest_edge` squashes from 384 pixels up, and
LeViT's is multiplied by 256/224. So a processor is run on test pictures, and its settings only suggest what to try.
"""

import io
import itertools
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from PIL import Image

from garner_ray.arrays import Array
from garner_ray.vision.pictures import Framing, decode

# A mean difference in pixel values of 0 to 255. Pillow's and torchvision's filters differ by less, wrong crops by more.
_MAX_PIXEL_ERROR = 2.0


class UnsupportedError(Exception):
    """A model or its processor cannot be used. The message completes the sentence "The encoder NAME ..."."""


@dataclass(frozen=True)
class Preprocessing:
    """How to prepare a model's pictures. `mean` and `std` apply to RGB values from 0 to 1."""

    framing: Framing
    mean: tuple[float, ...]
    std: tuple[float, ...]
    is_bgr: bool = False
    """Whether the model takes blue first. The channels are then reversed after `mean` and `std` are applied."""

    def crop(self, picture: Image.Image) -> Array:
        """Return the picture as `[size, size, 3]` bytes, resized and cropped by the same code as a photo is."""
        file = io.BytesIO()
        picture.save(file, "BMP")
        return np.asarray(decode(file.getvalue(), self.framing)[0])

    def normalised(self, pictures: list[Image.Image]) -> torch.Tensor:
        """Return the pictures as a normalised `[pictures, 3, size, size]` RGB tensor."""
        pixels = (np.stack([self.crop(picture) for picture in pictures]) / 255 - self.mean) / self.std
        return torch.tensor(pixels, dtype=torch.float32).permute(0, 3, 1, 2).contiguous()


def probe_pictures() -> list[Image.Image]:
    """Return a wide and a tall test picture of smooth blotches, which are sensitive to the crop but not the filter."""
    blotches = np.random.default_rng(0).integers(0, 256, (2, 8, 8, 3), dtype=np.uint8)
    wide, tall = map(Image.fromarray, blotches)
    return [wide.resize((640, 480), Image.Resampling.BICUBIC), tall.resize((420, 600), Image.Resampling.BICUBIC)]


def _processed(processor: Any, picture: Image.Image) -> Array:
    """Return the processor's output for a picture, as `[size, size, 3]`."""
    pixels = processor([picture], return_tensors="pt").get("pixel_values")
    if not isinstance(pixels, torch.Tensor) or pixels.ndim != 4 or pixels.shape[:2] != (1, 3):
        raise UnsupportedError("takes patches, tiles or frames, not one picture in three colours")
    if pixels.shape[2] != pixels.shape[3]:
        raise UnsupportedError("takes oblong pictures, not squares")
    return np.asarray(pixels[0].permute(1, 2, 0).double())


def _colours(processor: Any) -> tuple[tuple[float, ...], tuple[float, ...], bool]:
    """Infer the processor's mean, standard deviation and whether it is BGR, from its output for solid colours."""
    plain = [_processed(processor, Image.new("RGB", (64, 64), colour)) for colour in ("black", "white", "red")]
    black, white, red = (np.median(pixels, axis=(0, 1)) for pixels in plain)
    is_bgr = bool(np.isclose(red[0], black[0]))
    if is_bgr:
        black = black[::-1]
        white = white[::-1]
    return tuple((black / (black - white)).tolist()), tuple((1 / (white - black)).tolist()), is_bgr


def _framings(settings: dict[str, Any], size: int) -> list[Framing]:
    """Return every resize and crop that a processor's settings could mean."""
    asked = dict(settings.get("size") or {})
    side = asked.get("shortest_edge") or asked.get("height") or size
    sides = {size, side, int(side / (settings.get("crop_pct") or 1)), int(256 / 224 * side)}
    interpolation = Image.Resampling(settings.get("resample", Image.Resampling.BICUBIC)).name.lower()
    large_enough = sorted(scaled for scaled in sides if scaled >= size)
    return [Framing(size, scaled, interpolation, squash) for scaled in large_enough for squash in (False, True)]


def _pixel_error(ours: Preprocessing, picture: Image.Image, theirs: Array) -> float:
    """Return the mean difference from the processor's pixels, forgiving the one-pixel shift of an odd margin."""
    size = ours.framing.size
    crop = ours.crop(picture)
    levels = 255 * ((theirs[..., ::-1] if ours.is_bgr else theirs) * ours.std + ours.mean)
    shifts = itertools.product((0, 1), repeat=2)
    return min(float(np.abs(crop[: size - y, : size - x] - levels[y:, x:]).mean()) for y, x in shifts)


def preprocessing_of(processor: Any) -> Preprocessing:
    """Return the preprocessing that reproduces the processor's pixels, or raise if none does."""
    pictures = probe_pictures()
    wanted = [_processed(processor, picture) for picture in pictures]
    if len({pixels.shape for pixels in wanted}) > 1:
        raise UnsupportedError("takes pictures of many sizes, not of one")
    colours = _colours(processor)
    candidates = [Preprocessing(framing, *colours) for framing in _framings(processor.to_dict(), len(wanted[0]))]
    errors = [max(_pixel_error(one, *pair) for pair in zip(pictures, wanted, strict=True)) for one in candidates]
    if not min(errors) <= _MAX_PIXEL_ERROR:
        raise UnsupportedError(
            f"has a {type(processor).__name__} that does something other than scale a picture, take its middle and "
            "normalise its colours, such as padding it"
        )
    return candidates[int(np.argmin(errors))]
