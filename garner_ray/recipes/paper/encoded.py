"""A fast backward pass for `Z = PReLU(M·Y + b)`, when the loss uses only Z's mean and its products with a few vectors.

Such a loss gives Z a gradient of very low rank, `U·Vᵀ`. Autograd would build each of its terms as a matrix of Z's
size and add them up, and those passes over memory take longer than all the matrix products of a step. Here the
factors are handed back instead, as the gradients of two placeholders, and multiplied out once.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from garner_ray.recipes.products import Propagation, low_rank_product


class _Encode(torch.autograd.Function):
    """Computes Z and its positives' mean, and the two placeholders whose gradients are the factors of Z's."""

    @staticmethod
    def forward(context: Any, rows: Tensor, bias: Tensor, slope: Tensor, graph: Propagation, rank: int) -> Any:
        preactivation = (graph.matrix @ rows.detach()).add_(bias)
        encoded = torch.prelu(preactivation, slope)
        context.graph = graph
        context.save_for_backward(preactivation, slope)
        context.mark_non_differentiable(encoded)
        context.set_materialize_grads(False)
        mean = encoded[: len(encoded) // 2].mean(dim=0)
        return encoded, mean, encoded.new_zeros(rank, len(encoded)), encoded.new_zeros(rank, len(bias))

    @staticmethod
    def backward(context: Any, _: None, mean_gradient: Tensor, left: Tensor, right: Tensor) -> Any:
        preactivation, slope = context.saved_tensors
        count = len(preactivation) // 2
        in_mean = (torch.arange(2 * count, device=left.device) < count) / count
        left = torch.cat([left, in_mean[None]])
        right = torch.cat([right, mean_gradient[None]])
        gradient = low_rank_product(left, right)
        # In place, since nothing else needs this tensor: it becomes its negative part, then PReLU's derivative less 1.
        slope_gradient = ((left @ preactivation.clamp_(max=0)) * right).sum()
        gradient.addcmul_(gradient, preactivation.sign_().mul_(1 - slope))
        return context.graph.transposed @ gradient, gradient.sum(dim=0), slope_gradient[None], None, None


class _Products(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, encoded: Tensor, vectors: Tensor, left: Tensor, right: Tensor) -> Tensor:
        context.save_for_backward(encoded, vectors)
        return (encoded @ vectors.T).T

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> Any:
        encoded, vectors = context.saved_tensors
        return None, gradient @ encoded, gradient, vectors


@dataclass(frozen=True)
class Encoded:
    """One view's encoder output Z, as `[2n, d]`: the n positive rows, and below them the n negative rows."""

    _rows: Tensor
    mean: Tensor
    """The mean of the positive rows."""
    _left: Tensor
    _right: Tensor

    @classmethod
    def of(cls, graph: Propagation, rows: Tensor, bias: Tensor, slope: Tensor, *, vector_count: int) -> "Encoded":
        return cls(*_Encode.apply(rows.float(), bias, slope, graph, vector_count))  # type: ignore[no-untyped-call]

    def dot(self, vectors: Tensor) -> Tensor:
        """Return the `[vector_count, 2n]` dot products of `vectors` with Z's rows. Call it exactly once."""
        products: Tensor = _Products.apply(self._rows, vectors, self._left, self._right)  # type: ignore[no-untyped-call]
        return products
