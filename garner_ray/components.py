"""Principal component analysis. Axes are the columns of a matrix, in order of falling variance."""

import numpy as np
from scipy import linalg

from garner_ray.arrays import Array

# An axis with less than this share of the largest variance is mere rounding.
MIN_VARIANCE_SHARE = 1e-6


def covariance_of(rows: Array, *, ddof: int = 0) -> Array:
    """Return the covariance of the columns in double precision, as a matrix even if there is only one column."""
    return np.atleast_2d(np.cov(rows, rowvar=False, ddof=ddof))


def axes_of_covariance(covariance: Array, count: int | None = None) -> tuple[Array, Array]:
    """Return the `count` largest variances, or all, and their axes. The sign of each axis is arbitrary."""
    variances, axes = linalg.eigh(covariance, driver="evd")
    return variances[::-1][:count], np.ascontiguousarray(axes[:, ::-1][:, :count])


def with_fixed_signs(axes: Array) -> Array:
    """Flip each axis so that its largest entry is positive. Its sign then does not depend on the machine."""
    largest = axes[np.abs(axes).argmax(axis=0), np.arange(axes.shape[1])]
    return np.asarray(axes * np.sign(largest))


def principal_axes(centred: Array, count: int) -> tuple[Array, Array]:
    """Return up to `count` of the largest variances of centred rows, and their axes, with fixed signs.

    Axes without variance are left out. The work is done in the precision of `centred`.
    """
    # With fewer rows than columns, the rows' Gram matrix is the smaller one, and has the same eigenvalues.
    is_wide = len(centred) < centred.shape[1]
    squares, axes = axes_of_covariance(centred @ centred.T if is_wide else centred.T @ centred, count)
    kept = np.flatnonzero(squares > MIN_VARIANCE_SHARE * squares[0].clip(1e-6))
    squares = squares[kept]
    axes = axes[:, kept]
    if is_wide:
        axes = centred.T @ axes / np.sqrt(squares)
    return squares / len(centred), with_fixed_signs(axes)
