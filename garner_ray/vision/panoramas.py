"""Tells a panorama from a flat photo of the same shape, and cuts it into perspective views."""

import math
from functools import lru_cache

import numpy as np
from PIL import Image

from garner_ray.arrays import Array
from garner_ray.vision.tags import Sphere

VIEWS = 4
SEAM_HEIGHT = 128
"""The height in pixels at which a picture's edges are compared."""
# The limit on the difference across the seam, as a multiple of that between adjacent columns.
# Three real panoramas, turned to every heading, reach 1.9. Of 1,250 flat street photos, 99.8% are above 2.1.
_MAX_SEAM_CONTRAST = 2
_MIN_EDGE_DEVIATION = 2


def is_two_to_one(size: tuple[int, int]) -> bool:
    """Whether a picture of that width and height has the shape of a full equirectangular panorama."""
    return abs(size[0] / size[1] - 2) < 0.01


def edges_meet(picture: Image.Image) -> bool:
    """Whether the right edge continues into the left one, as in a full panorama and hardly ever in a flat photo."""
    height = min(SEAM_HEIGHT, picture.height)
    small = np.asarray(picture.resize((2 * height, height), Image.Resampling.BOX), dtype=np.int16)
    if small[:, 0].std(axis=0).max() < _MIN_EDGE_DEVIATION:
        return False  # Plain borders match each other too.
    seam, *steps = np.abs(small - np.roll(small, 1, axis=1)).sum(axis=0).sum(axis=1)
    return bool(seam <= _MAX_SEAM_CONTRAST * max(np.mean(steps), np.mean(steps[:4] + steps[-4:])))


@lru_cache(8)
def _view_sources(size: int, width: int, height: int, sphere: Sphere) -> tuple[tuple[Array, Array], int, int]:
    """Return the x and y that each pixel of each 90° view samples in a band of rows, and the band's top and bottom."""
    across = (np.arange(size) + 0.5) * 2 / size - 1
    right, down = np.meshgrid(across, across)
    if sphere.turn == 1:
        headings = 0.5 + np.arange(VIEWS) / VIEWS
    else:
        headings = np.linspace(1 / 8, sphere.turn - 1 / 8, math.ceil(sphere.turn * VIEWS))
    circle = width / sphere.turn
    x = ((headings[:, None, None] + np.arctan(right) / math.tau) * circle - 0.5) % width
    y = (height * sphere.horizon + np.arctan2(down, np.hypot(1, right)) / math.tau * circle - 0.5).clip(0, height - 1)
    top = math.floor(y.min())
    bottom = math.ceil(y.max()) + 1
    xs, ys = (part.reshape(-1, size).astype(np.float32) for part in np.broadcast_arrays(x, y - top))
    return (xs, ys), top, bottom


def cut_views(picture: Image.Image, size: int, sphere: Sphere) -> Array:
    """Return `[views, size, size, 3]` bytes: four 90° views around the horizon, or fewer of a cropped panorama."""
    import cv2

    width = round(VIEWS * size * sphere.turn)
    height = min(VIEWS * size, max(1, round(width * picture.height / picture.width)))
    sources, top, bottom = _view_sources(size, width, height, sphere)
    # Scaled first, since bilinear sampling of a larger picture would alias. The views show only a band of its rows.
    band = (0, top * picture.height / height, picture.width, bottom * picture.height / height)
    scaled = np.asarray(picture.resize((width, bottom - top), Image.Resampling.BICUBIC, band))
    views = cv2.remap(scaled, *sources, cv2.INTER_LINEAR, borderMode=cv2.BORDER_WRAP)
    return np.asarray(views).reshape(-1, size, size, 3)
