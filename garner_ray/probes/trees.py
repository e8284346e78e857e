"""Gradient-boosted trees with fixed settings, as an ensemble member and as a baseline."""

from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np

from garner_ray.arrays import Array

if TYPE_CHECKING:
    from lightgbm import Booster

MAX_ROWS = 50_000
# Each tree sees about this many columns, which makes it fast and decorrelates the trees.
_COLUMNS_PER_TREE = 32
# A baseline has no ridge beside it, so its trees must see a column often enough to learn from that one alone.
MIN_BASELINE_SHARE = 0.5


def boost(
    features: Array,
    target: Array,
    *,
    objective: str = "l2",
    weights: Array | None = None,
    rounds: int = 130,
    leaves: int = 24,
    min_share: float = 0,
) -> "Booster":
    """Fit LightGBM without tuning. Missing values are NaN. Each tree sees at least `min_share` of the columns."""
    import lightgbm

    rows = np.random.default_rng(0).permutation(len(features))[:MAX_ROWS]
    options = {
        "objective": objective,
        "learning_rate": 10 / rounds,
        "num_leaves": leaves,
        "min_data_in_leaf": int(np.clip(len(rows) // 40, 3, 20)),
        "feature_fraction": float(np.clip(_COLUMNS_PER_TREE / features.shape[1], min_share, 0.8)),
        "lambda_l2": 5,
        "max_bin": 63,
        # Folds run in parallel instead. Threads that share one tree stall whenever the machine is busy.
        "num_threads": 1,
        "force_col_wise": True,
        "verbosity": -1,
    }
    data = lightgbm.Dataset(features[rows], target[rows], weight=None if weights is None else weights[rows])
    return lightgbm.train(options, data, rounds)


def predict_with(trees: "Booster", features: Array) -> Array:
    """Return the trees' prediction for each row, on one thread. There may be no rows."""
    return np.asarray(trees.predict(features, num_threads=1)) if len(features) else np.empty(0)


def contributions(trees: "Booster", features: Array) -> Array:
    """Return each column's SHAP value for each row. They add up to the row's raw score, less the mean score."""
    return np.asarray(trees.predict(features, pred_contrib=True))[:, :-1]


def fit_trees(features: Array, targets: Array, groups: Array) -> Callable[[Array], Array]:
    """Fit trees to each column of `targets`, and return their predictor. `groups` only mirrors `fit_probe`."""
    models = [boost(features, target, min_share=MIN_BASELINE_SHARE) for target in targets.T]
    return lambda rows: np.column_stack([predict_with(model, rows) for model in models])
