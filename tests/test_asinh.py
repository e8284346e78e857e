import numpy as np

from garner_ray import asinh


def test_columns_are_standardised_and_missing_values_stay_missing():
    values = np.array([[0, 2, -4, 9000, np.nan], [1, 2, 3, 4, 5]]).T
    unit = asinh.mean_magnitude(values)
    np.testing.assert_allclose(unit, [3002, 3])
    scaled = asinh.standardised(values, unit, *asinh.moments(values, unit))
    np.testing.assert_array_equal(np.isnan(scaled), np.isnan(values))
    np.testing.assert_allclose(np.nanmean(scaled, axis=0), 0, atol=1e-12)
    np.testing.assert_allclose(np.nanstd(scaled, axis=0), 1)


def test_a_column_of_zeros_or_without_values_gives_zeros():
    values = np.array([[0, np.nan], [0, np.nan]])
    np.testing.assert_array_equal(asinh.mean_magnitude(values), 0)
    np.testing.assert_array_equal(asinh.moments(values, np.ones(2)), 0)
