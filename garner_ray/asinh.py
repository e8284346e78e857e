"""Standardises columns with long tails, by the inverse hyperbolic sine.

`asinh(value / unit)` is linear below the unit and logarithmic above it, and takes zeros and negative values.
Each function works on every column of a matrix, or on a single column. A missing value is NaN.
"""

import numpy as np

from garner_ray.arrays import Array


def mean_magnitude(values: Array) -> Array:
    """Return the mean absolute value of each column's non-zero values, as a choice of unit. It is 0 without any."""
    counts = (np.nan_to_num(values) != 0).sum(axis=0)
    return np.asarray(np.nansum(np.abs(values), axis=0) / counts.clip(1))


def moments(values: Array, unit: Array) -> tuple[Array, Array]:
    """Return each column's mean and standard deviation after compression. Both are 0 if no value is known."""
    compressed = np.arcsinh(values / unit)
    counts = (~np.isnan(values)).sum(axis=0).clip(1)
    mean = np.nansum(compressed, axis=0) / counts
    return mean, np.sqrt(np.nansum(np.square(compressed - mean), axis=0) / counts)


def standardised(values: Array, unit: Array, mean: Array, deviation: Array | float = 1) -> Array:
    """Return the compressed values' distance from the `mean`, in units of `deviation`. A missing value stays NaN."""
    return np.asarray((np.arcsinh(values / unit) - mean) / deviation)
