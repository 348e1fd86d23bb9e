"""SOAP (Vyas and others, 2024): Adam in the eigenvectors of each matrix's gradients.

A step of these small networks costs mostly Python's time, so fewer and better steps pay.
"""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

_BETAS, _MEMORY, _REFRESH, _LARGEST = (0.9, 0.95), 0.95, 10, 400


class Soap(torch.optim.Adam):
    """Adam, which sees each of ``matrices`` as Lᵀ W R.

    L and R are the eigenvectors of running means of G Gᵀ and Gᵀ G, where G is W's gradient.
    """

    def __init__(self, params: Iterable[Any], matrices: Sequence[Tensor], lr: float) -> None:
        super().__init__(params, lr, _BETAS, fused=True)
        self.taken = 0
        # For each side that is small enough to turn: its dimension, that mean and its eigenvectors.
        self.sides = {
            matrix: [
                (dim, torch.zeros(size, size), torch.eye(size))
                for dim, size in enumerate(matrix.shape)
                if size <= _LARGEST
            ]
            for matrix in matrices
        }

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        before = []
        for matrix, sides in self.sides.items():
            assert matrix.grad is not None
            turned = gradient = matrix.grad
            for dim, mean, basis in sides:
                rows = gradient.T if dim else gradient
                mean.addmm_(rows, rows.T, beta=_MEMORY)
                if self.taken % _REFRESH == 1 or self.taken in (2, 4):
                    self._refresh(matrix, dim, mean, basis)
                turned = _times(turned, basis, dim)
            before.append(matrix.clone())
            matrix.zero_().grad = turned
        super().step()  # It leaves the step in each matrix.
        for (matrix, sides), start in zip(self.sides.items(), before, strict=True):
            step = matrix
            for dim, _, basis in sides:
                step = _times(step, basis.T, dim)
            matrix.copy_(start + step)
        self.taken += 1

    def _refresh(self, matrix: Tensor, dim: int, mean: Tensor, basis: Tensor) -> None:
        """Find the eigenvectors again, and turn Adam's moments to them."""
        jitter = 1e-6 * torch.eye(len(mean))
        new = torch.linalg.eigh(mean / (mean.trace() + 1e-30) + jitter).eigenvectors
        turn, moments = basis.T @ new, self.state[matrix]
        moments["exp_avg"] = _times(moments["exp_avg"], turn, dim)
        moments["exp_avg_sq"] = _times(moments["exp_avg_sq"], turn.square(), dim)
        basis.copy_(new)


def _times(values: Tensor, basis: Tensor, dim: int) -> Tensor:
    return values @ basis if dim else basis.T @ values
