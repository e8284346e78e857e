"""Synthetic photos that cost about as much to decode as real ones. It needs Pillow and NumPy alone."""

import io

import numpy as np
from PIL import Image


def synthetic_jpeg(seed: int, size: tuple[int, int] = (2048, 1536), *, progressive: bool = True) -> bytes:
    """Noise at every scale, which compresses about as a street photo does."""
    rng = np.random.default_rng(seed)
    pixels = np.zeros((size[1], size[0], 3), np.float32)
    for side in (4, 16, 64, 256, 1024):
        layer = Image.fromarray(rng.integers(256, size=(side, side, 3), dtype=np.uint8)).resize(size)
        pixels += (np.asarray(layer) - 127.5) * 0.6 * side**-0.3
    encoded = io.BytesIO()
    picture = Image.fromarray((pixels + 128).clip(0, 255).astype(np.uint8))
    picture.save(encoded, "JPEG", quality=80, progressive=progressive)
    return encoded.getvalue()
