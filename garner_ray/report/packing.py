"""Packs arrays and lists for the page, which inflates each only when it is needed."""

import base64
import json
import zlib
from typing import Any

import numpy as np

from garner_ray.arrays import Array


def _deflated(data: bytes, strategy: int = zlib.Z_DEFAULT_STRATEGY) -> str:
    packer = zlib.compressobj(4, strategy=strategy)
    return base64.b64encode(packer.compress(data) + packer.flush()).decode()


def pack_json(value: Any) -> str:
    """Pack a value as compact JSON, deflated and in base64."""
    return _deflated(json.dumps(value, separators=(",", ":"), allow_nan=False).encode())


def pack_integers(values: Array) -> str:
    """Pack 32-bit integers as four planes of bytes, the lowest first. The higher planes are mostly zeros."""
    return _deflated(np.ascontiguousarray(values, "<u4").view("u1").reshape(-1, 4).T.tobytes())


def pack_steps(values: Array) -> str:
    """Pack integers as the differences between neighbours, with the sign in the lowest bit (zigzag coding)."""
    steps: Array = np.diff(values.astype(np.int64), prepend=0)
    return pack_integers((steps << 1) ^ (steps >> 63))


def pack_noise(values: Array) -> str:
    """Pack signed bytes that have no repeats to find. Looking for some would lengthen their codes."""
    return _deflated(values.astype("i1").tobytes(), zlib.Z_HUFFMAN_ONLY)
