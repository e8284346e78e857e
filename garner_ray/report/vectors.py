"""Shrinks the embeddings to as many principal components as fit in the page, which finds look-alikes with them."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from garner_ray.arrays import Array, unit_rows
from garner_ray.report.packing import pack_noise

_VECTOR_BYTES = 8 << 20
_MIN_COMPONENTS = 16
_SAMPLE_ROWS = 20_000
_BATCH_ROWS = 2048
# Quantising by this step moves a cosine by about 0.001. Most components then take few values, and compress well.
_FINEST_STEP = 0.004


def principal_components(vectors: Array) -> tuple[Array, float]:
    """Return the leading components of the unit vectors, and their share of the variance.

    Among unit vectors the nearest has the highest cosine, and the components keep distances.
    """

    def runs(some: Array) -> Iterator[Array]:
        return map(unit_rows, np.array_split(some, -(-len(some) // _BATCH_ROWS)))

    mean = sum(run.sum(axis=0) for run in runs(vectors)) / np.float32(len(vectors))
    sample = ((run - mean).astype(np.float64) for run in runs(vectors[:: -(-len(vectors) // _SAMPLE_ROWS)]))
    variances, directions = np.linalg.eigh(np.asarray(sum(run.T @ run for run in sample)))
    count = max(_MIN_COMPONENTS, _VECTOR_BYTES // len(vectors))
    share = variances[::-1][:count].sum() / variances.sum() if variances.sum() > 0 else 1
    kept = directions[:, ::-1][:, :count].astype(np.float32)
    return np.concatenate([((run - mean) @ kept).astype(np.float16) for run in runs(vectors)]), float(share)


def packed_components(components: Array) -> dict[str, Any]:
    """Quantise to int8, one component after another, with a step for each."""
    steps = [round(max(float(np.abs(values).max()) / 126, _FINEST_STEP), 5) for values in components.T]
    return {"components": pack_noise(np.round(components.astype("f4") / np.array(steps, "f4")).T), "steps": steps}
