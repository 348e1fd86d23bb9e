"""``LinearisedLaplace``: θ ~ N(M, s² Σ), and so f(x) ~ N(f(x; M), s² J Σ Jᵀ).

Σ inverts the GGN plus the prior's precision (MacKay, 1992), and predictions go through the
network's linearisation (Foong and others, 2019; Immer, Korzepa and Bauer, 2021).
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor
from torch.distributions import Distribution

from .._core.precision import without_autocast
from ..network.likelihood import Likelihood, PerOutput
from .covariance import CovarianceFactor, KroneckerFactor
from .jacobians import Jacobians, in_chunks
from .linearisation import Linearisation
from .widening import shifted

LOGIT_DRAWS = 32
"""The usual number of draws of a classifier's logits."""


class FunctionalVariance(NamedTuple):
    """J Σ Jᵀ for each row, by its root: the centre moves by ``root @ z`` for z ~ N(0, I).

    With a ``rotation`` it moves by ``rotation @ (root * z)``. ``shape`` is the centre's, which is
    ``transposed`` if it has its channels first.
    """

    root: Tensor
    rotation: Tensor | None
    shape: torch.Size
    transposed: bool

    @without_autocast
    def diagonal(self) -> Tensor:
        """The variance of each entry of the centre."""
        squares = self.root.square()
        mixed = squares.sum(-1) if self.rotation is None else squares @ self.rotation.square().T
        return (mixed.mT if self.transposed else mixed).reshape(self.shape)

    @without_autocast
    def shift(self, normal: Tensor) -> Tensor:
        """The centre's move at z = ``normal`` [C], or its moves at each of several [S, C]."""
        z = normal[..., None, None, :]
        if self.rotation is None:
            moved = (self.root * z).sum(-1)
        else:
            moved = self.root * z @ self.rotation.T
        return (moved.mT if self.transposed else moved).reshape(*normal.shape[:-1], *self.shape)


@dataclass(frozen=True)
class LinearisedLaplace:
    """One head's Gaussian over the weights of its ``linearisation``, with s as ``scale``.

    Logits, which it ``has_classes``, get draws of their own. Any other distribution is widened. Its
    noise then shrinks by ``noise_factor``, since calibration had made that cover both. The scale
    follows any later calibration of that noise, away from this ``temperature``.
    """

    linearisation: Linearisation
    covariance: CovarianceFactor
    has_classes: bool = False
    scale: float = 1.0
    noise_factor: PerOutput = 1.0
    temperature: PerOutput = 1.0

    @without_autocast
    def functional_variance(self, jacobians: Jacobians, shape: torch.Size) -> FunctionalVariance:
        """J Σ Jᵀ, at s = 1, for a centre of that ``shape``. Only logits keep their covariances."""
        covariance, route = self.covariance, self.linearisation.route
        if route != "backward":
            assert isinstance(covariance, KroneckerFactor)
            root, rotation = covariance.along_left(jacobians[0].inputs), covariance.eigenbasis(0)[0]
            return FunctionalVariance(root, rotation, shape, route == "transposed")
        roots = []
        for chunk in in_chunks(jacobians):
            wide = covariance.output_root(chunk).transpose(0, 1)
            if self.has_classes:
                roots.append(lower_root(wide @ wide.mT))
            else:
                roots.append((wide.square().sum(2, keepdim=True) + 1e-30).sqrt())
        return FunctionalVariance(torch.cat(roots), None, shape, False)

    @without_autocast
    def sample(self, noise: Sequence[Tensor]) -> list[Tensor]:
        """θ − M in each block [S, O, I], for standard normal ``noise`` of those shapes."""
        return [self.scale * move for move in self.covariance(noise)]

    def calibrated(self, before: Tensor, factor: Tensor, scale: float) -> "LinearisedLaplace":
        """The same at this ``scale``, with a ``factor`` on each output's whole deviation.

        The head's temperature is to be that factor times the one ``before``.
        """
        common = float(factor.log().mean().exp())
        return replace(self, scale=scale * common, temperature=(before * common).tolist())

    def at_logits(
        self, variance: FunctionalVariance, logits: Distribution, head: Likelihood, normal: Tensor
    ) -> Distribution:
        """A distribution of classes at the standard ``normal`` draw, or draws, of its logits."""
        return shifted(logits, variance.shift(normal * self.scale) / head.temperature)

    def added_variance(self, variance: FunctionalVariance, head: Likelihood) -> Tensor:
        """The variance by which to widen the centre, for the ``head``'s temperature now."""
        now, then = head.temperature, head.temperature.new_tensor(self.temperature)
        change = now / (then.view(now.shape) if then.numel() == now.numel() else then.mean())
        return variance.diagonal() * (self.scale * change).square()


def lower_root(covariance: Tensor) -> Tensor:
    """The Cholesky factors of small matrices that may be singular, by operations that ONNX has."""
    floor = 1e-6 * covariance.diagonal(0, -2, -1).sum(-1, keepdim=True) + 1e-20
    columns = []
    for i in range(covariance.shape[-1]):
        column = covariance[..., i] / (covariance[..., i, i, None].clamp_min(0) + floor).sqrt()
        covariance = covariance - column[..., :, None] * column[..., None, :]
        columns.append(column)
    return torch.stack(columns, -1)
