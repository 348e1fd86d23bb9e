"""Whitened coordinates, in which the family becomes a real posterior."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields, replace
from typing import Self

import torch
from torch import Tensor

MOST_DENSE = 512
"""Above so many latents, a scale is diagonal but for a few directions."""
Transport = Callable[[Tensor], tuple[Tensor, Tensor]]
"""From points [..., D] to the latents, and the log |Jacobian| of that map."""


@dataclass(frozen=True)
class Affine:
    """z = loc + scale · (F u), which is also the Gaussian that it makes of u ~ N(0, I).

    F is ``factor`` [D, D]. With an orthonormal ``basis`` [D, r], F is ``factor`` [r, r] within
    that subspace, and the identity outside it.
    """

    loc: Tensor
    scale: Tensor
    factor: Tensor
    basis: Tensor | None = None

    def __call__(self, u: Tensor) -> Tensor:
        return self.loc + self.push(u)

    def pull(self, gradient: Tensor) -> Tensor:
        """A gradient in z as one in u."""
        return self._mix(gradient * self.scale, self.factor)

    def push(self, move: Tensor) -> Tensor:
        """A move in u as one in z."""
        return self.scale * self._mix(move, self.factor.T)

    def invert(self, z: Tensor) -> Tensor:
        return self._mix((z - self.loc) / self.scale, torch.linalg.inv(self.factor).T)

    def relative_root(self, other: "Affine") -> Tensor:
        """The matrix [D, D] that takes another dense map's u to this one's, but for a shift."""
        return torch.linalg.solve(self.factor, (other.scale / self.scale)[:, None] * other.factor)

    def covers(self, z: Tensor) -> Tensor:
        """Which points [n, D] the Gaussian might have drawn: within five deviations of χ²."""
        size = len(self.loc)
        return self.invert(z).square().sum(1) < size + 5 * (2 * size) ** 0.5 + 4

    def pull_inverse(self, gradient: Tensor) -> Tensor:
        """A gradient in u as one in z."""
        return self._mix(gradient, torch.linalg.inv(self.factor)) / self.scale

    def log_det(self) -> Tensor:
        return self.scale.log().sum() + torch.linalg.slogdet(self.factor).logabsdet

    def deviations(self) -> Tensor:
        """Each coordinate's standard deviation."""
        if self.basis is None:
            return self.scale * self.factor.norm(dim=1)
        inside = (self.basis @ self.factor).square() - self.basis.square()
        return self.scale * (1 + inside.sum(1)).sqrt()

    def conditional_deviations(self) -> Tensor:
        """Each coordinate's standard deviation given the others, which a mean field would have."""
        inverse = replace(self, scale=1 / self.scale, factor=torch.linalg.inv(self.factor).T)
        return 1 / inverse.deviations()

    def then(self, shift: Tensor, matrix: Tensor) -> Self:
        """The dense map u ↦ self(shift + matrix u), with rows of length 1 in its factor."""
        factor = self.factor @ matrix
        size = factor.norm(dim=1)
        return replace(
            self, loc=self(shift), scale=self.scale * size, factor=factor / size[:, None]
        )

    def _mix(self, rows: Tensor, matrix: Tensor) -> Tensor:
        if self.basis is None:
            return rows @ matrix
        inside = rows @ self.basis
        return rows + (inside @ matrix - inside) @ self.basis.T


@dataclass(frozen=True)
class Pooling:
    """Straightens the funnel of a hierarchy, in which ``parents`` set the spread of ``children``.

    The model is taken to give a child a normal prior, whose mean and log scale are linear in the
    parents, with coefficients ``prior`` [2, 1 + parents, children]. The rest of it is taken as one
    normal observation of the child times a gain, whose log is linear in the parents with ``gain``
    [parents, children]. That observation's precision, and precision times value, are ``evidence``
    [2, children]. A centred hierarchy acts through the prior, and a non-centred one through the
    gain. The child follows the conditional posterior, and stays put at the parents' ``centre``.
    """

    children: Tensor
    parents: Tensor
    centre: Tensor
    prior: Tensor
    gain: Tensor
    evidence: Tensor

    def __call__(self, y: Tensor) -> tuple[Tensor, Tensor]:
        """The moved points, and log |Jacobian|, which is triangular in the model's order."""
        mean, log_sd = self._conditional(y[..., self.parents] - self.centre)
        mean_0, log_sd_0 = self._conditional(torch.zeros_like(self.centre))
        moved = mean + (log_sd - log_sd_0).exp() * (y[..., self.children] - mean_0)
        return y.index_copy(-1, self.children, moved), (log_sd - log_sd_0).sum(-1)

    def _conditional(self, offset: Tensor) -> tuple[Tensor, Tensor]:
        loc, log_scale = (
            coefficients[0] + offset @ coefficients[1:] for coefficients in self.prior
        )
        (precision, weighted), log_gain = self.evidence, offset @ self.gain
        log_sd = -torch.logaddexp(-2 * log_scale, precision.log() + 2 * log_gain) / 2
        pull = weighted - precision * loc * log_gain.exp()
        return loc + pull * (log_gain + 2 * log_sd).exp(), log_sd


@dataclass(frozen=True)
class Whitening:
    """The map from whitened coordinates to the latents, and whether its fit ``converged``."""

    affine: Affine
    pooling: Pooling | None
    log_det: Tensor
    converged: Tensor

    def __call__(self, u: Tensor) -> tuple[Tensor, Tensor]:
        """The latents [..., D], and log |∂z/∂u|."""
        z, extra = (self.affine(u), 0.0) if self.pooling is None else self.pooling(self.affine(u))
        return z, self.log_det + extra

    def tensors(self) -> dict[str, Tensor]:
        """As a module's buffers."""
        parts = vars(self.affine) | (vars(self.pooling) if self.pooling else {}) | vars(self)
        return {PREFIX + key: value for key, value in parts.items() if isinstance(value, Tensor)}

    @classmethod
    def of(cls, buffers: Mapping[str, Tensor]) -> Self:
        def part(kind: type) -> list[Tensor]:
            return [
                buffers[key] for entry in fields(kind) if (key := PREFIX + entry.name) in buffers
            ]

        pooling = part(Pooling)
        return cls(Affine(*part(Affine)), Pooling(*pooling) if pooling else None, *part(cls))


PREFIX = "whitening_"
