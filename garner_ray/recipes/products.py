"""Dense and sparse matrix products by torch's fastest kernels, and copies to a device. All use plain autograd."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from garner_ray.arrays import Array

if TYPE_CHECKING:
    from scipy import sparse


def to_device(array: Any, device: torch.device) -> Tensor:
    """Copy an array to `device`. For a GPU it goes through pinned memory, so that the host does not wait."""
    tensor = torch.from_numpy(np.ascontiguousarray(array))
    return (tensor.pin_memory() if device.type == "cuda" else tensor).to(device, non_blocking=True)


def to_device_together(arrays: Sequence[Array], device: torch.device) -> tuple[Tensor, ...]:
    """Copy several vectors to `device` in one transfer, since starting a transfer costs more than their bytes do."""
    return to_device(np.concatenate(arrays), device).split_with_sizes([len(array) for array in arrays])


def without_autocast(device: torch.device) -> torch.autocast:
    """Return a context in which mixed precision is off, so that float32 tensors stay float32."""
    return torch.autocast(device.type, enabled=False)


def linear(rows: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Return `rows @ weight.T + bias`."""
    # MKL, which is behind `@`, leaves AVX-512 unused on AMD. A 1 × 1 convolution goes to oneDNN, which uses it.
    if rows.device.type != "cpu" or torch.backends.cpu.get_cpu_capability() != "AVX512":
        return functional.linear(rows, weight, bias)
    picture = rows.contiguous()[None, :, None, :].permute(0, 3, 1, 2)
    # Dilation changes nothing in a 1 × 1 kernel, but without it a single thread is sent to MKL after all.
    convolved = functional.conv2d(picture, weight[:, :, None, None], bias, dilation=2)
    return convolved.permute(0, 2, 3, 1).reshape(len(rows), -1)


class Linear(nn.Linear):
    """`nn.Linear` for a matrix of rows, by the kernel that `linear` chooses."""

    def forward(self, rows: Tensor) -> Tensor:
        return linear(rows, self.weight, self.bias)


@dataclass(frozen=True)
class Propagation:
    """A graph as a sparse `[target, source]` matrix in CSR form. `graph @ rows` sums each target's weighted sources."""

    offsets: Tensor
    """The index of each target's first edge."""
    sources: Tensor
    weights: Tensor

    @classmethod
    def of(cls, matrix: "sparse.csr_array", device: torch.device) -> "Propagation":
        """Copy a SciPy matrix to `device`."""
        return cls(
            offsets=to_device(matrix.indptr[:-1].astype(np.int64), device),
            sources=to_device(matrix.indices.astype(np.int64), device),
            weights=to_device(matrix.data.astype(np.float32), device),
        )

    def __matmul__(self, rows: Tensor) -> Tensor:
        """Return the sparse product with `rows`, by `embedding_bag`: several times faster than torch's CSR product."""
        weights = self.weights.to(rows.dtype)
        return functional.embedding_bag(self.sources, rows, self.offsets, mode="sum", per_sample_weights=weights)
