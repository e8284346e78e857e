"""Picks the best-scoring search results, optionally one for each place."""

from collections.abc import Callable

import numpy as np

from garner_ray.arrays import Array


def top_k(scores: Array, count: int) -> Array:
    """Return the positions of the `count` highest scores, best first. Equal scores keep their order."""
    count = min(count, len(scores))
    rows = np.flatnonzero(scores >= np.partition(scores, -count)[-count]) if count else np.arange(0)
    return rows[np.argsort(-scores[rows], kind="stable")[:count]]


def top_k_distinct(scores: Array, count: int, is_duplicate: Callable[[Array, int], Array]) -> Array:
    """Like `top_k`, but skips duplicates of better results. `is_duplicate(rows, row)` marks those of `row`."""
    candidates = max(8 * count, 64)
    while True:
        rows = top_k(scores, candidates)
        kept = list[int]()
        while len(kept) < count and len(rows):
            kept.append(rows[0])
            rows = rows[1:][~is_duplicate(rows[1:], rows[0])]
        if len(kept) == count or candidates >= len(scores):
            return np.array(kept, dtype=np.int64)
        candidates *= 8
