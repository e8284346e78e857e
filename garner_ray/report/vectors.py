"""Shrinks the embeddings to as many principal components as fit in the page, which finds look-alikes with them."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from garner_ray.arrays import Array, unit_rows
from garner_ray.components import axes_of_covariance
from garner_ray.report.packing import pack_noise

_VECTOR_BYTES = 8 << 20
_MIN_COMPONENTS = 16
_SAMPLE_ROWS = 20_000
_BATCH_ROWS = 2048
# Quantising by this step moves a cosine by about 0.001. Most components then take few values, and compress well.
_FINEST_STEP = 0.004


def _unit_batches(vectors: Array) -> Iterator[Array]:
    return map(unit_rows, np.array_split(vectors, math.ceil(len(vectors) / _BATCH_ROWS)))


def principal_components(vectors: Array) -> tuple[Array, float]:
    """Return the leading components of the unit vectors, and their share of the variance.

    Among unit vectors the nearest has the highest cosine, and the components keep distances.
    """
    mean = sum(batch.sum(axis=0) for batch in _unit_batches(vectors)) / np.float32(len(vectors))
    sample = vectors[:: math.ceil(len(vectors) / _SAMPLE_ROWS)]
    centred = ((batch - mean).astype(np.float64) for batch in _unit_batches(sample))
    variances, axes = axes_of_covariance(np.asarray(sum(batch.T @ batch for batch in centred)))
    count = max(_MIN_COMPONENTS, _VECTOR_BYTES // len(vectors))
    total = variances[::-1].sum()  # Smallest first, which rounds least.
    share = variances[:count].sum() / total if total > 0 else 1
    kept = axes[:, :count].astype(np.float32)
    components = [((batch - mean) @ kept).astype(np.float16) for batch in _unit_batches(vectors)]
    return np.concatenate(components), float(share)


def packed_components(components: Array) -> dict[str, Any]:
    """Quantise to int8, one component after another, with a step for each."""
    steps = [round(max(float(np.abs(values).max()) / 126, _FINEST_STEP), 5) for values in components.T]
    quantised = np.round(components.astype(np.float32) / np.array(steps, np.float32))
    return {"components": pack_noise(quantised.T), "steps": steps}
