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
from ..posterior.whitening import Whitening

_ROWS_AT_ONCE = 256


@dataclass(frozen=True)
class ChainStart:
    """The ``whitening`` of Σ_k ``weights[k]`` N(``means[k]``, R_k R_kᵀ), beside the ``modes``.

    With one mode the components are a guide's, and each R is I. With several there is one for each
    mode, and R is its symmetric root in ``roots`` [K, D, D].
    """

    whitening: Whitening
    means: Tensor
    weights: Tensor
    modes: Modes
    roots: Tensor | None = None

    @classmethod
    def of(cls, solution: Solution) -> Self:
        modes, means = solution.modes, solution.means
        assert modes is not None
        if len(modes.fits) == 1:
            return cls(
                solution.whitening, means, torch.full_like(means[:, 0], 1 / len(means)), modes
            )
        gaussians = [fit.gaussian for fit in modes.fits]
        affine = shared_scale(gaussians, modes.masses)
        relative = torch.stack([affine.relative_root(gaussian) for gaussian in gaussians])
        axes, deviations, _ = torch.linalg.svd(relative)
        means = affine.invert(torch.stack([gaussian.loc for gaussian in gaussians]))
        whitening = Whitening(affine, None, affine.log_det(), torch.tensor(True))
        return cls(whitening, means, modes.masses, modes, (axes * deviations[:, None]) @ axes.mT)

    @property
    def has_modes(self) -> bool:
        return self.roots is not None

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
