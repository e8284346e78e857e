"""From a real photo's file to the encoder's pixels, on one core, and what each shortcut costs CLIP's vector."""

import io
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cache, partial
from pathlib import Path

import cv2
import numpy as np
import torch
from PIL import Image, JpegImagePlugin

from benchmarks.encoder import SMALL_CLIP
from benchmarks.timing import Result, faster, seconds
from garner_ray.arrays import Array
from garner_ray.stages.fetch.reducing import as_stored
from garner_ray.vision.encoders import Encoder
from garner_ray.vision.pictures import decode

Way = Callable[[], list[Array]]


@cache
def _bilinear_samples(size: int) -> tuple[Array, Array]:
    across = (np.arange(size) + 0.5) * 2 / size - 1
    right, down = np.meshgrid(across, across)
    x = (np.arange(2, 6)[:, None, None] + np.arctan(right) * 2 / np.pi) * size - 0.5
    y = np.broadcast_to((1 + np.arctan2(down, np.hypot(1, right)) * 2 / np.pi) * size - 0.5, x.shape)
    corners = [(np.floor(x) + step_x, np.floor(y) + step_y) for step_x in (0, 1) for step_y in (0, 1)]
    pixels = [row * 4 * size + column % (4 * size) for column, row in corners]
    weights = [(1 - abs(x - column)) * (1 - abs(y - row)) for column, row in corners]
    return np.array(pixels, dtype=np.intp), np.array(weights, dtype=np.float32)[..., None]


def views_in_numpy(data: bytes, size: int, *, in_full: bool = False) -> Array:
    """Cut a panorama's four views with NumPy's gathers, as the reference implementation to time ours against."""
    picture = Image.open(io.BytesIO(data))
    pixels, weights = _bilinear_samples(size)
    if not in_full:
        picture.draft(None, (2 * size, 2 * size))
    panorama = np.asarray(picture.resize((4 * size, 2 * size), Image.Resampling.BICUBIC)).reshape(-1, 3)
    return np.asarray((panorama.take(pixels, axis=0) * weights).sum(axis=0) + 0.5, dtype=np.uint8)


def _decoded_in_full(data: bytes, encoder: Encoder, is_panorama: bool) -> Array:
    from torchvision.transforms import functional

    size = encoder.framing.size
    if is_panorama:
        return views_in_numpy(data, size, in_full=True)
    scaled = functional.resize(Image.open(io.BytesIO(data)), size, functional.InterpolationMode.BICUBIC)
    return np.asarray(functional.center_crop(scaled, size))[None]


def _mapillarys_smaller_copy(data: bytes) -> bytes:
    """Imitate Mapillary's 1,024-pixel copy of a photo, by halving it and compressing it as hard as the original."""
    photo = JpegImagePlugin.JpegImageFile(io.BytesIO(data))
    copy = io.BytesIO()
    smaller = photo.resize((photo.width // 2, photo.height // 2), Image.Resampling.LANCZOS)
    smaller.save(copy, "JPEG", qtables=photo.quantization, progressive=True)
    return copy.getvalue()


def _mean_cosine(encoder: Encoder, ours: Sequence[Array], expected: Sequence[Array]) -> float:
    vectors = [encoder.encode(np.concatenate(way), [len(views) for views in way]) for way in (ours, expected)]
    return torch.cosine_similarity(torch.tensor(vectors[0]), torch.tensor(vectors[1])).mean().item()


def _compare(work: str, encoder: Encoder, files: list[bytes], served: list[bytes], target: float) -> Result:
    """Time decoding `files` against decoding `served`, the same photos at the services' 2,048 pixels."""
    is_panorama = Image.open(io.BytesIO(served[0])).height == 1024
    ours = partial(decode, framing=encoder.framing, is_panorama=is_panorama)
    peer = partial(views_in_numpy, size=encoder.framing.size) if is_panorama else ours
    ways: list[Way] = [lambda: list(map(ours, files)), lambda: list(map(peer, served))]
    own, larger = (
        _mean_cosine(encoder, ways[0](), [_decoded_in_full(file, encoder, is_panorama) for file in these])
        for these in (files, served)
    )
    # In turns, so that a slow moment of the machine weighs on both.
    ours_s, peer_s = np.median([[seconds(way) for way in ways] for _ in range(21)], axis=0) / len(files)
    work += f"; cosine {own:.4f} with a full decode, and {larger:.4f} with one of the served photo"
    result = faster(work, ours_s, peer_s, target)
    return replace(result, is_met=result.is_met and own >= 0.99)


def measure(data: Path) -> Iterator[Result]:
    """Time the decoding of flat photos and panoramas, as `fetch-svi` stores them and as the services serve them."""
    cv2.setNumThreads(1)
    encoder = Encoder(SMALL_CLIP)
    photos = sorted(data.glob("samples/global_streetscapes/*/*.jpeg"))
    flat, panoramas = (
        [path.read_bytes() for path in photos if Image.open(path).height == height] for height in (1536, 1024)
    )
    from_mapillary = [as_stored(_mapillarys_smaller_copy(photo), False) for photo in flat]
    yield _compare("A flat photo as stored from Mapillary", encoder, from_mapillary, flat, 3)
    yield _compare("A flat photo as stored from Panoramax", encoder, [as_stored(one, False) for one in flat], flat, 3)
    yield _compare("A panorama as stored", encoder, [as_stored(one, True) for one in panoramas], panoramas, 2)
    yield _compare("A panorama as served", encoder, panoramas, panoramas, 1)
