"""The names of the metrics, and how their scores are printed."""

import math

METRIC_NAMES = {
    "micro_f1": "Micro-F1", "macro_f1": "Macro-F1", "auroc": "AUROC", "mae": "MAE", "rmse": "RMSE", "mape": "MAPE",
    "recall_at_10": "Recall@10", "mrr": "MRR", "deviance_explained": "Poisson D²",
}  # fmt: skip
ERRORS = ("mae", "rmse", "mape")
"""The metrics of which less is better."""
HEADLINE_METRICS = {"numbers": "mae", "classes": "micro_f1", "counts": "deviance_explained"}
"""The metric by which `predict` is compared with its baselines, for each kind of label."""


def score_text(score: float) -> str:
    """Format a score with as many decimals as its size needs."""
    return f"{score:.{decimals(score)}f}"


def decimals(value: float) -> int:
    """Return how many decimals to print a score with: two, or enough for two significant digits of a small one."""
    return max(2, 1 - math.floor(math.log10(abs(value)))) if value and math.isfinite(value) else 2
