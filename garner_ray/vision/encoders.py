"""Runs an image encoder on a CPU or a GPU."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch

from garner_ray.arrays import Array
from garner_ray.devices import keep_freed_memory, usable_device
from garner_ray.errors import GarnerError
from garner_ray.vision.precision import Choice, Model, Precision, choose, convert, faster_precisions
from garner_ray.vision.weights import Weights, load_weights

_MAX_PARALLEL_BATCHES = 8
_CALIBRATION_PICTURES = 16

Pixels = Array | torch.Tensor
"""Pictures as `[pictures, size, size, 3]` bytes, in an array or in a tensor on the encoder's device."""


class Encoder:
    """An image encoder on one device and in one precision. Passing `threads` sets torch's thread count."""

    def __init__(
        self,
        weights: Weights | str,
        *,
        use_gpu: bool = False,
        batch_size: int | None = None,
        precision: Precision = "fp32",
        threads: int | None = None,
    ) -> None:
        self.device = usable_device("cuda" if use_gpu else "cpu")
        keep_freed_memory()
        self.weights = load_weights(weights) if isinstance(weights, str) else weights
        self.name = self.weights.name
        self.framing = self.weights.framing
        self.precision = precision
        self.batch_size = batch_size or (128 if use_gpu else 16)
        self.overflows = 0
        """How many pictures overflowed in `precision`, and so were encoded in fp32."""
        self.undecoded: Counter[str] = Counter()
        """How many JPEGs the device was given and did not decode, by cause. The CPU decodes them."""
        self._mean = 255 * torch.tensor(self.weights.mean, device=self.device).view(3, 1, 1)
        self._std = 255 * torch.tensor(self.weights.std, device=self.device).view(3, 1, 1)
        self._copy_stream = torch.cuda.Stream() if use_gpu else None
        # A CPU encodes several batches in parallel, since threads that share one batch all wait for the slowest.
        parallel = min(threads, _MAX_PARALLEL_BATCHES) if threads and not use_gpu else 1
        self._map: Callable[..., Iterator[Any]] = ThreadPoolExecutor(parallel).map if parallel > 1 else map
        if threads:
            torch.set_num_threads(threads // parallel)

    @cached_property
    def model(self) -> Model:
        """The model in the encoder's precision and on its device. It is converted on first use."""
        return convert(self.weights.model, self.precision, self.device, self.framing.size)

    @cached_property
    def _fp32_model(self) -> Model:
        return convert(self.weights.model, "fp32", self.device, self.framing.size)

    def choose_precision(self, sample: Callable[[], Array]) -> Choice:
        """Switch to the fastest precision that preserves the vectors of `sample()`, which is called only if needed."""
        choice = Choice()
        precisions = faster_precisions(self.weights.model, self.device)
        if precisions:
            pixels = torch.tensor(sample()[:_CALIBRATION_PICTURES], device=self.device)
            if len(pixels):
                choice = choose(self.weights.model, precisions, self._normalised(pixels))
        self.precision = choice.precision
        vars(self).pop("model", None)
        return choice

    def _batches(self, pixels: Pixels) -> Iterator[torch.Tensor]:
        """Yield batches on the device. A GPU copies each on a separate stream while it encodes the one before."""
        if isinstance(pixels, torch.Tensor):
            yield from pixels.split(self.batch_size)
            return
        for start in range(0, len(pixels), self.batch_size):
            part = pixels[start : start + self.batch_size]
            batch = torch.empty(part.shape, dtype=torch.uint8, pin_memory=self._copy_stream is not None)
            batch.numpy()[...] = part
            if self._copy_stream is not None:
                with torch.cuda.stream(self._copy_stream):
                    batch = batch.to(self.device, non_blocking=True)
                torch.cuda.current_stream().wait_stream(self._copy_stream)
                batch.record_stream(torch.cuda.current_stream())
            yield batch

    def _normalised(self, batch: torch.Tensor) -> torch.Tensor:
        return batch.permute(0, 3, 1, 2).float().sub_(self._mean).div_(self._std)

    @torch.inference_mode()
    def _forward(self, model: Model, batch: torch.Tensor) -> Any:
        return model(self._normalised(batch))

    def _vectors(self, model: Model, pixels: Pixels) -> Array:
        parts = list(self._map(partial(self._forward, model), self._batches(pixels)))
        return np.array(torch.cat(parts).float().cpu().numpy())

    def encode(self, pixels: Pixels, views: Sequence[int] | Array | None = None) -> Array:
        """Return a float32 vector for each picture; or, given each photo's number of `views`, their mean for each."""
        vectors = self._vectors(self.model, pixels)
        # The precision was chosen on a sample, so an unusual picture can still overflow.
        rows = np.flatnonzero(~np.isfinite(vectors).all(axis=1)).tolist()
        if rows and self.precision != "fp32":
            vectors[rows] = self._vectors(self._fp32_model, pixels[rows])
            self.overflows += len(rows)
        if not np.isfinite(vectors).all():
            raise GarnerError(
                f"The encoder {self.name!r} gives values that are not finite, even in fp32. Its weights may be "
                "damaged: download them again, or choose another --encoder."
            )
        if views is None:
            return vectors
        sums: Array = np.add.reduceat(vectors, np.cumsum(views) - views)
        return sums / np.array(views, dtype=np.float32)[:, None]
