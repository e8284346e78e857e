"""Node subsampling: draws batches of roads from a few stored chunks at a time, so memory is the same in any city."""

import threading
from collections.abc import Callable
from functools import lru_cache

import numpy as np
import torch

from garner_ray.arrays import Array
from garner_ray.recipes.garner.model import Batch, Shape
from garner_ray.recipes.parts import TOPOLOGY, step_rng
from garner_ray.recipes.products import to_device

CHUNK_ROADS = 1024
HELD_CHUNKS = 16
# One held chunk is replaced this often, so each stays for about as many draws as it has roads.
_STEPS_PER_SWAP = 4
# With less dropout, the encoders overfit a city's few thousand photos.
DROPOUT = 0.6

Chunk = dict[str, Array]
"""Some roads' rows in each view, their `photos`, and the `weights` by which they are drawn."""


class RoadSampler:
    """Draws roads by their weights from a rotating set of chunks, and applies dropout to their rows."""

    held_out = ()

    def __init__(
        self,
        shape: Shape,
        read_chunk: Callable[[int], Chunk],
        *,
        chunk_roads: Array,
        negative_graph: Array | None,
        has_photos: bool,
        sample_size: int,
        seed: int,
        device: torch.device,
    ) -> None:
        """`negative_graph` lists the neighbours of each of a batch's roads, or is None for no spectral negatives."""
        self._shape = shape
        # The cache has spare room, since draws from before and after a chunk is replaced may run at once.
        self._read_chunk = lru_cache(HELD_CHUNKS + 4)(read_chunk)
        self._reading = threading.Lock()
        self._chances = chunk_roads / chunk_roads.sum()
        self._negative_graph = negative_graph
        self._has_photos = has_photos
        self._sample_size = sample_size
        self._seed = seed
        self._device = device

    def _held_chunks(self, step: int, rank: int) -> tuple[Array, Array]:
        """Return the chunks that a step draws from, and their shares. Over many steps each has its share of roads."""
        if len(self._chances) <= HELD_CHUNKS:
            return np.arange(len(self._chances)), self._chances
        swaps = range(step // _STEPS_PER_SWAP, step // _STEPS_PER_SWAP + HELD_CHUNKS)
        draws = [np.random.default_rng([self._seed, swap, rank, 1]).random() for swap in swaps]
        chunks = np.searchsorted(np.cumsum(self._chances)[:-1], draws, side="right")
        return chunks, np.full(HELD_CHUNKS, 1 / HELD_CHUNKS)

    def _draw_rows(self, step: int, rank: int, rng: np.random.Generator) -> dict[str, Array]:
        numbers, shares = self._held_chunks(step, rank)
        with self._reading:
            chunks = [self._read_chunk(int(number)) for number in numbers]
        parts: dict[str, list[Array]] = {name: [] for name in (*self._shape.view_weights, "photos")}
        for chunk, count in zip(chunks, rng.multinomial(self._sample_size, shares), strict=True):
            totals = np.cumsum(chunk["weights"])
            rows = np.searchsorted(totals[:-1], rng.random(count) * totals[-1], side="right")
            for name, found in parts.items():
                found.append(chunk[name][rows])
        return {name: np.concatenate(found, dtype=np.float32) for name, found in parts.items()}

    def __call__(self, step: int, rank: int) -> Batch:
        rng = step_rng(self._seed, step, rank)
        rows = self._draw_rows(step, rank, rng)
        if self._negative_graph is not None:
            rows["negatives"] = rows[TOPOLOGY][self._negative_graph].mean(axis=1)
        tensors = {}
        for name, values in rows.items():
            is_kept = rng.random(values.shape, dtype=np.float32) > DROPOUT
            tensors[name] = to_device(values * is_kept / np.float32(1 - DROPOUT), self._device)
        photos = tensors.pop("photos")
        negatives = tensors.pop("negatives", None)
        return Batch(tensors, photos, self._has_photos, negatives)
