"""Conversions between Arrow columns and NumPy matrices."""

from typing import Any

import numpy as np
import numpy.typing as npt
import pyarrow as pa

Array = npt.NDArray[Any]


def vector_column(matrix: Array) -> pa.Array:
    """Return a `[rows, dimensions]` matrix as an Arrow column of fixed-size lists of float32."""
    values = np.ascontiguousarray(matrix, dtype=np.float32).ravel()
    return pa.FixedSizeListArray.from_arrays(pa.array(values), matrix.shape[1])


def vector_matrix(column: pa.ChunkedArray) -> Array:
    """Return an Arrow column of fixed-size lists as a `[rows, dimensions]` matrix."""
    return np.asarray(column.combine_chunks().flatten().to_numpy()).reshape(len(column), column.type.list_size)


def unit_rows(vectors: Array) -> Array:
    """Return the vectors scaled to length 1. A row of zeros stays zero."""
    return np.asarray(vectors / np.linalg.norm(vectors, axis=1, keepdims=True).clip(1e-20))


def rank_within(groups: Array) -> Array:
    """Return each element's position (0, 1, 2, ...) within its run of equal values."""
    positions = np.arange(len(groups))
    is_first = np.ones(len(groups), dtype=bool)
    is_first[1:] = groups[1:] != groups[:-1]
    return np.asarray(positions - np.maximum.accumulate(np.where(is_first, positions, 0)))
