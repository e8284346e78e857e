"""Linear probes: how well a matrix of road vectors predicts labels."""

import math

METRIC_NAMES = {
    "micro_f1": "Micro-F1", "macro_f1": "Macro-F1", "auroc": "AUROC", "mae": "MAE", "rmse": "RMSE", "mape": "MAPE",
    "recall_at_10": "Recall@10", "mrr": "MRR",
}  # fmt: skip


def decimals(value: float) -> int:
    """How many decimals to print a score with: two, or as many as show two significant digits of a small one."""
    return max(2, 1 - math.floor(math.log10(abs(value)))) if value and math.isfinite(value) else 2
