"""Runs an image encoder on a CPU or a GPU."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import numpy as np
import torch

from garner_ray.arrays import Array
from garner_ray.devices import keep_freed_memory, require_usable_gpu
from garner_ray.errors import GarnerError
from garner_ray.vision import cpu
from garner_ray.vision.weights import Weights, load_weights

_MOST_LANES = 8
_PICTURES_TO_JUDGE_ON = 16


class Encoder:
    """Given `Weights`, it moves their model to its own device."""

    def __init__(self, weights: Weights | str, *, use_gpu: bool = False, batch_size: int | None = None) -> None:
        self.device = torch.device("cuda" if use_gpu else "cpu")
        if use_gpu:
            require_usable_gpu(self.device)
        keep_freed_memory()
        weights = load_weights(weights) if isinstance(weights, str) else weights
        self.name, self.framing = weights.name, weights.framing
        self.model = weights.model.to(self.device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        self.batch_size = batch_size or (128 if use_gpu else 16)
        self._mean, self._std = (
            255 * torch.tensor(part, device=self.device).view(3, 1, 1) for part in (weights.mean, weights.std)
        )
        self._copies = torch.cuda.Stream() if use_gpu else None
        self._map: Callable[..., Iterator[Any]] = map
        self._run: cpu.Model = self.model
        self._quicken: Callable[[torch.Tensor], cpu.Model] | None = None

    def _batches(self, pixels: Array) -> Iterator[torch.Tensor]:
        """On a GPU, a batch is copied on a stream of its own while the batch before it is being encoded."""
        for start in range(0, len(pixels), self.batch_size):
            part = pixels[start : start + self.batch_size]
            batch = torch.empty(part.shape, dtype=torch.uint8, pin_memory=self._copies is not None)
            batch.numpy()[...] = part
            if self._copies is not None:
                with torch.cuda.stream(self._copies):
                    batch = batch.to(self.device, non_blocking=True)
                torch.cuda.current_stream().wait_stream(self._copies)
                batch.record_stream(torch.cuda.current_stream())
            yield batch

    def _normalised(self, batch: torch.Tensor) -> torch.Tensor:
        return batch.permute(0, 3, 1, 2).float().sub_(self._mean).div_(self._std)

    @torch.inference_mode()
    def _forward(self, batch: torch.Tensor) -> Any:
        with torch.autocast(self.device.type, torch.float16, enabled=self.device.type == "cuda"):
            return self._run(self._normalised(batch))

    def use_cpu_threads(self, threads: int) -> None:
        """For many pictures. It takes several batches at once, since threads that share one all wait for the last."""
        lanes = min(threads, _MOST_LANES) if self.device.type == "cpu" else 1
        torch.set_num_threads(threads // lanes)
        if self.device.type == "cpu":
            self._quicken = partial(cpu.quickest, self.model, threads=threads // lanes)
        self._map = ThreadPoolExecutor(lanes).map if lanes > 1 else map

    def encode(self, pixels: Array, views: Sequence[int] | Array | None = None) -> Array:
        """`[pictures, size, size, 3]` bytes to float32 vectors. Each run of `views` pictures is averaged."""
        if self._quicken:
            self._run = self._quicken(self._normalised(torch.tensor(pixels[:_PICTURES_TO_JUDGE_ON])))
            self._quicken = None
        parts = list(self._map(self._forward, self._batches(pixels)))
        vectors: Array = torch.cat(parts).float().cpu().numpy()
        if not np.isfinite(vectors).all():
            raise GarnerError(
                f"The encoder {self.name!r} gave values that are not finite. If it overflows in fp16, run with "
                "--set runtime.device=cpu or choose another encoder."
            )
        if views is None:
            return vectors
        sums: Array = np.add.reduceat(vectors, np.cumsum(views) - views)
        return sums / np.array(views, dtype=np.float32)[:, None]
