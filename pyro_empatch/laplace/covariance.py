"""The Laplace posterior's covariance Σ = T Tᵀ = (GGN + prior precision)⁻¹, as its factor T.

The weights come in blocks. Each is a layer's matrix [O, I], with any bias as its last column.
"""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, nn

from .jacobians import JacobianFactors, Jacobians


class CovarianceFactor(nn.Module):
    """T, which is never changed. The prior has the standard deviation ``priors[b]`` in block b."""

    name: str
    priors: Tensor

    def __init__(self, tensors: Mapping[str, Tensor]) -> None:
        super().__init__()
        for key, tensor in tensors.items():
            self.register_buffer(key, tensor)

    def forward(self, noise: Sequence[Tensor]) -> list[Tensor]:
        """T ε, for blocks [S, O, I]."""
        raise NotImplementedError

    def output_root(self, jacobians: Jacobians) -> Tensor:
        """J T [C, N, any], whose square is the covariance J Σ Jᵀ of each row's C outputs."""
        raise NotImplementedError

    def deviations(self, shapes: Sequence[torch.Size]) -> list[Tensor]:
        """Each weight's standard deviation, for blocks of these shapes."""
        raise NotImplementedError

    def log_det(self, shapes: Sequence[torch.Size]) -> Tensor:
        """log |T|."""
        raise NotImplementedError


class LowRankFactor(CovarianceFactor):
    """The prior, times ``shrink`` [r] along each direction of an orthonormal ``basis`` [r, P]."""

    name = "low-rank"
    basis: Tensor
    shrink: Tensor

    def _shrunk(self, flat: Tensor) -> Tensor:
        return flat + (flat @ self.basis.T * (self.shrink - 1)) @ self.basis

    def _blocks(self, flat: Tensor, shapes: Sequence[torch.Size]) -> list[Tensor]:
        parts = enumerate(flat.split([shape.numel() for shape in shapes], -1))
        return [self.priors[b] * part.unflatten(-1, shapes[b]) for b, part in parts]

    def forward(self, noise: Sequence[Tensor]) -> list[Tensor]:
        flat = torch.cat([block.flatten(1) for block in noise], 1)
        return self._blocks(self._shrunk(flat), [block.shape[1:] for block in noise])

    def output_root(self, jacobians: Jacobians) -> Tensor:
        scaled = [
            JacobianFactors(inputs * self.priors[b], gradients).jacobian()
            for b, (inputs, gradients) in enumerate(jacobians)
        ]
        return self._shrunk(torch.cat(scaled, 2))

    def deviations(self, shapes: Sequence[torch.Size]) -> list[Tensor]:
        lost = (1 - self.shrink.square()) @ self.basis.square()
        return self._blocks((1 - lost).clamp_min(self.shrink.square().min()).sqrt(), shapes)

    def log_det(self, shapes: Sequence[torch.Size]) -> Tensor:
        counts = self.priors.new_tensor([shape.numel() for shape in shapes])
        return counts @ self.priors.log() + self.shrink.log().sum()


class KroneckerFactor(CovarianceFactor):
    """Independent blocks, whose GGN is a matrix for the outputs times one for the inputs (KFAC).

    Block b has their eigenvectors ``left{b}`` and ``right{b}``, and their ``…_values{b}``.
    """

    name = "Kronecker-factored"

    def eigenbasis(self, b: int) -> tuple[Tensor, Tensor, Tensor]:
        """The block's eigenvectors, and the variance [O, I] along each pair of them."""
        names = "left", "right", "left_values", "right_values"
        left, right, rows, columns = (getattr(self, f"{name}{b}") for name in names)
        return left, right, 1 / (rows[:, None] * columns + self.priors[b] ** -2)

    def forward(self, noise: Sequence[Tensor]) -> list[Tensor]:
        moves = []
        for b, epsilon in enumerate(noise):
            left, right, variances = self.eigenbasis(b)
            moves.append(left @ (epsilon * variances.sqrt()) @ right.T)
        return moves

    def output_root(self, jacobians: Jacobians) -> Tensor:
        roots = []
        for b, (inputs, gradients) in enumerate(jacobians):
            left, right, variances = self.eigenbasis(b)
            if inputs.shape[1] == 1:
                roots.append(gradients[:, :, 0] @ left * self.along_left(inputs[:, 0], b))
            else:
                rotated = JacobianFactors(inputs @ right, gradients @ left)
                roots.append(rotated.jacobian() * variances.sqrt().flatten())
        return torch.cat(roots, 2)

    def along_left(self, inputs: Tensor, b: int = 0) -> Tensor:
        """The deviations [..., O] of the layer's outputs along ``left``, which are independent."""
        _, right, variances = self.eigenbasis(b)
        return ((inputs @ right).square() @ variances.T + 1e-30).sqrt()

    def deviations(self, shapes: Sequence[torch.Size]) -> list[Tensor]:
        return [
            (left.square() @ variances @ right.square().T).sqrt()
            for left, right, variances in map(self.eigenbasis, range(len(shapes)))
        ]

    def log_det(self, shapes: Sequence[torch.Size]) -> Tensor:
        return (
            torch.stack([self.eigenbasis(b)[2].log().sum() for b in range(len(shapes))]).sum() / 2
        )


def covariance_factor(tensors: Mapping[str, Tensor]) -> CovarianceFactor:
    """The factor whose ``state_dict`` this is."""
    return (LowRankFactor if "basis" in tensors else KroneckerFactor)(tensors)
