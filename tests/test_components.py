import numpy as np
import pytest
from sklearn.decomposition import PCA

from garner_ray.components import axes_of_covariance, covariance_of, principal_axes, with_fixed_signs


@pytest.mark.parametrize("shape", [(50, 8), (8, 50)], ids=["tall", "wide"])
def test_both_routes_give_scikit_learns_components(shape):
    rows = np.random.default_rng(0).normal(size=shape)
    expected = PCA(5).fit(rows)

    variances, axes = axes_of_covariance(covariance_of(rows, ddof=1), 5)
    np.testing.assert_allclose(variances, expected.explained_variance_)
    np.testing.assert_allclose(with_fixed_signs(axes), expected.components_.T)

    variances, axes = principal_axes(rows - rows.mean(axis=0), 5)
    np.testing.assert_allclose(variances, expected.transform(rows).var(axis=0))
    np.testing.assert_allclose(axes, expected.components_.T)


def test_axes_without_variance_are_left_out():
    line = np.outer(np.float32([-1, 0, 1]), np.float32([3, -4]))
    _, axes = principal_axes(line, 2)
    assert axes.dtype == np.float32
    np.testing.assert_allclose(axes, [[-0.6], [0.8]], rtol=1e-6)
    assert principal_axes(0 * line, 2)[1].shape == (2, 0)
