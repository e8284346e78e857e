"""Matrix products, by the fastest kernels that torch has for them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor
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


def linear(rows: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Return `rows @ weight.T + bias`."""
    # MKL, which is behind `@`, leaves AVX-512 unused on AMD. A 1 × 1 convolution goes to oneDNN, which uses it.
    if rows.device.type != "cpu" or torch.backends.cpu.get_cpu_capability() != "AVX512":
        return functional.linear(rows, weight, bias)
    picture = rows.contiguous()[None, :, None, :].permute(0, 3, 1, 2)
    # Dilation changes nothing in a 1 × 1 kernel, but without it a single thread is sent to MKL after all.
    convolved = functional.conv2d(picture, weight[:, :, None, None], bias, dilation=2)
    return convolved.permute(0, 2, 3, 1).reshape(len(rows), -1)


def low_rank_product(left: Tensor, right: Tensor) -> Tensor:
    """Return `left.T @ right` for factors of two or three rows, in a fifth of the time that BLAS takes."""
    rows = torch.arange(len(right), device=right.device).expand(left.shape[1], -1)
    return functional.embedding_bag(rows, right, mode="sum", per_sample_weights=left.T.contiguous())


@dataclass(frozen=True)
class SparseRows:
    offsets: Tensor
    columns: Tensor
    weights: Tensor

    @classmethod
    def of(cls, matrix: "sparse.csr_array", device: torch.device) -> "SparseRows":
        parts = (matrix.indptr[:-1].astype(np.int64), matrix.indices.astype(np.int64), matrix.data.astype(np.float32))
        return cls(*(to_device(part, device) for part in parts))

    def __matmul__(self, rows: Tensor) -> Tensor:
        """Return the sparse product with `rows`, by `embedding_bag`: several times faster than torch's CSR product."""
        weights = self.weights.to(rows.dtype)
        return functional.embedding_bag(self.columns, rows, self.offsets, mode="sum", per_sample_weights=weights)


@dataclass(frozen=True)
class DenseRows:
    values: Tensor

    def __matmul__(self, rows: Tensor) -> Tensor:
        return linear(self.values, rows.T)


@dataclass(frozen=True)
class Propagation:
    """A graph as a `[target, source]` matrix, together with the transpose that every backward pass needs."""

    matrix: SparseRows | DenseRows
    transposed: SparseRows | Tensor

    @classmethod
    def dense(cls, matrix: Tensor) -> "Propagation":
        return cls(DenseRows(matrix), matrix.T)

    @classmethod
    def of(cls, matrix: "sparse.csr_array", device: torch.device) -> "Propagation":
        return cls(SparseRows.of(matrix, device), SparseRows.of(matrix.T.tocsr(), device))
