"""Finds the cut and the scaling of colours that give the same pixels as a `transformers` image processor.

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

# The mean difference, in levels of 255. Pillow's and torchvision's filters differ by less, and other cuts by more.
_MOST_PIXEL_ERROR = 2.0


class NotUnderstoodError(Exception):
    """The message is the cause, and completes "The encoder NAME ..."."""


@dataclass(frozen=True)
class Preprocessing:
    """`mean` and `std` are of red, green and blue values from 0 to 1, in that order."""

    framing: Framing
    mean: tuple[float, ...]
    std: tuple[float, ...]
    is_bgr: bool = False
    """Whether the model takes blue first. The channels are then reversed after `mean` and `std` are applied."""

    def cut(self, picture: Image.Image) -> Array:
        """`[size, size, 3]` bytes, made as those of a photo are."""
        picture.save(file := io.BytesIO(), "BMP")
        pixels: Array = decode(file.getvalue(), self.framing)[0]
        return pixels

    def normalised(self, pictures: list[Image.Image]) -> torch.Tensor:
        """`[pictures, 3, size, size]`, red first."""
        pixels = (np.stack([self.cut(picture) for picture in pictures]) / 255 - self.mean) / self.std
        return torch.tensor(pixels, dtype=torch.float32).permute(0, 3, 1, 2).contiguous()


def probe_pictures() -> list[Image.Image]:
    """A wide and a tall one, of smooth blotches: the cut changes their pixels much, and the filter little."""
    blotches = np.random.default_rng(0).integers(0, 256, (2, 8, 8, 3), dtype=np.uint8)
    sizes = [(640, 480), (420, 600)]
    return [
        Image.fromarray(one).resize(size, Image.Resampling.BICUBIC) for one, size in zip(blotches, sizes, strict=True)
    ]


def _processed(processor: Any, picture: Image.Image) -> Array:
    """`[size, size, 3]`, as the model would get it."""
    pixels = processor([picture], return_tensors="pt").get("pixel_values")
    if not isinstance(pixels, torch.Tensor) or pixels.ndim != 4 or pixels.shape[:2] != (1, 3):
        raise NotUnderstoodError("takes patches, tiles or frames, not one picture in three colours")
    if pixels.shape[2] != pixels.shape[3]:
        raise NotUnderstoodError("takes oblong pictures, not squares")
    return np.asarray(pixels[0].permute(1, 2, 0).double())


def _colours(processor: Any) -> tuple[tuple[float, ...], tuple[float, ...], bool]:
    """The mean, the standard deviation and whether blue is first, from what becomes of plain colours."""
    plain = [_processed(processor, Image.new("RGB", (64, 64), colour)) for colour in ("black", "white", "red")]
    black, white, red = (np.median(pixels, axis=(0, 1)) for pixels in plain)
    is_bgr = bool(np.isclose(red[0], black[0]))
    if is_bgr:
        black, white = black[::-1], white[::-1]
    return tuple((black / (black - white)).tolist()), tuple((1 / (white - black)).tolist()), is_bgr


def _framings(settings: dict[str, Any], size: int) -> list[Framing]:
    """Every cut that the settings can mean."""
    asked = dict(settings.get("size") or {})
    side = asked.get("shortest_edge") or asked.get("height") or size
    sides = {size, side, int(side / (settings.get("crop_pct") or 1)), int(256 / 224 * side)}
    interpolation = Image.Resampling(settings.get("resample", Image.Resampling.BICUBIC)).name.lower()
    return [
        Framing(size, scaled, interpolation, squash)
        for scaled, squash in itertools.product(sorted(sides), (False, True))
        if scaled >= size
    ]


def _pixel_error(ours: Preprocessing, picture: Image.Image, theirs: Array) -> float:
    """Where a margin is odd, torchvision and `transformers` may cut one pixel apart, which does not count."""
    size, cut = ours.framing.size, ours.cut(picture)
    levels = 255 * ((theirs[..., ::-1] if ours.is_bgr else theirs) * ours.std + ours.mean)
    shifts = itertools.product((0, 1), repeat=2)
    return min(float(np.abs(cut[: size - y, : size - x] - levels[y:, x:]).mean()) for y, x in shifts)


def preprocessing_of(processor: Any) -> Preprocessing:
    pictures = probe_pictures()
    wanted = [_processed(processor, picture) for picture in pictures]
    if len({pixels.shape for pixels in wanted}) > 1:
        raise NotUnderstoodError("takes pictures of many sizes, not of one")
    colours = _colours(processor)
    tried = [Preprocessing(framing, *colours) for framing in _framings(processor.to_dict(), len(wanted[0]))]
    errors = [max(_pixel_error(one, *pair) for pair in zip(pictures, wanted, strict=True)) for one in tried]
    if not min(errors) <= _MOST_PIXEL_ERROR:
        raise NotUnderstoodError(
            f"has a {type(processor).__name__} that does something other than scale a picture, take its middle and "
            "normalise its colours, such as padding it"
        )
    return tried[int(np.argmin(errors))]
