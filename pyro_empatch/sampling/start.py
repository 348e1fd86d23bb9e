"""``ChainStart``: the mixture that chains start from and jump by, and that weighs the evidence."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import torch
from torch import Tensor

from ..posterior.mixture import shared_scale
from ..posterior.modes import Modes
from ..posterior.solve import Solution
from ..posterior.whitening import Affine, Transport

_ROWS_AT_ONCE = 256


@dataclass(frozen=True)
class ChainStart:
    """Σ_k ``weights[k]`` N(``means[k]``, R_k R_kᵀ) in whitened coordinates, beside the ``modes``.

    An ``affine`` map takes those to the chains' own, and any ``transport`` on to the latents.
    With one mode the components are a guide's, and each R is I. With several there is one for each
    mode, and R is its symmetric root in ``roots`` [K, D, D].
    """

    affine: Affine
    transport: Transport | None
    means: Tensor
    weights: Tensor
    modes: Modes
    roots: Tensor | None = None

    @classmethod
    def of(cls, solution: Solution) -> Self:
        modes, means = solution.modes, solution.means
        assert modes is not None
        if len(modes.fits) == 1:
            weights = torch.full_like(means[:, 0], 1 / len(means))
            return cls(solution.whitening.affine, solution.whitening.pooling, means, weights, modes)
        gaussians = [fit.gaussian for fit in modes.fits]
        affine = shared_scale(gaussians, modes.masses)
        relative = torch.stack([affine.relative_root(gaussian) for gaussian in gaussians])
        axes, deviations, _ = torch.linalg.svd(relative)
        means = affine.invert(torch.stack([gaussian.loc for gaussian in gaussians]))
        return cls(affine, None, means, modes.masses, modes, (axes * deviations[:, None]) @ axes.mT)

    @property
    def has_modes(self) -> bool:
        return self.roots is not None

    def latents_at(self, u: Tensor) -> tuple[Tensor, Tensor]:
        """The latents at whitened points, and log |∂z/∂u|."""
        y = self.affine(u)
        z, log_det = (y, 0.0) if self.transport is None else self.transport(y)
        return z, self.affine.log_det() + log_det

    def pick(self, count: int) -> Tensor:
        return torch.multinomial(self.weights, count, replacement=True)

    def place(self, components: Tensor, noise: Tensor) -> Tensor:
        """The whitened points that these ``components`` make of standard ``noise`` [n, D]."""
        if self.roots is None:
            return self.means[components] + noise
        pairs = zip(components.split(_ROWS_AT_ONCE), noise.split(_ROWS_AT_ONCE), strict=True)
        moves = [(self.roots[k] @ rows[..., None])[..., 0] for k, rows in pairs]
        return self.means[components] + torch.cat(moves)

    def noise_of(self, u: Tensor) -> Tensor:
        """The noise [n, K, D] that each mode's component would make these points of."""
        return ((u - self.means[:, None]) @ self._inverse_roots).transpose(0, 1)

    def log_terms(self, u: Tensor) -> Tensor:
        """Each component's weighted log density [n, K] at whitened points."""
        constants = self._log_weights - u.shape[1] * math.log(2 * math.pi) / 2
        if self.roots is None:
            return constants - torch.cdist(u, self.means).square() / 2
        squares = [self.noise_of(rows).square().sum(2) for rows in u.split(_ROWS_AT_ONCE)]
        return constants - torch.cat(squares) / 2

    def within_modes(self, u: Tensor) -> Tensor:
        """The points, each less the centre of its mode if there are several."""
        return u - self.means[self.log_terms(u).argmax(1)] if self.has_modes else u

    @cached_property
    def _inverse_roots(self) -> Tensor:
        return torch.linalg.inv(self.roots)

    @cached_property
    def _log_weights(self) -> Tensor:
        return self.weights.log() - (0 if self.roots is None else self.roots.logdet())
