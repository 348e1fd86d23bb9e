"""A Gaussian mixture with fixed weights and fixed scale. The means are passed in, as [K, ...]."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from .._data import is_count

Weights = Sequence[float] | Tensor | None
NEGLIGIBLE_SIGMA = 1e-5
"""At or below this scale, prediction treats the components as points."""


class Mixture:
    def __init__(self, num_components: int, weights: Weights, sigma: float) -> None:
        if not is_count(num_components):
            raise ValueError(
                f"num_components must be a whole number, at least 1, not {num_components!r}."
            )
        if not 0 <= sigma < math.inf:
            raise ValueError(f"sigma must be finite and not negative, not {sigma!r}.")
        self.num_components = int(num_components)
        self.sigma = float(sigma)
        self.weights = _checked_weights(weights, self.num_components)
        self._edges: dict[torch.device, Tensor] = {}

    def pick(self, uniform: Tensor) -> Tensor:
        """The components that Uniform(0, 1) draws stand for."""
        if uniform.device not in self._edges:
            edges = self.weights.cumsum(0)[:-1].float()
            # Rounding must not leave a sliver to trailing components of weight zero.
            edges[int(self.weights.nonzero()[-1]) :] = 2.0
            self._edges[uniform.device] = edges.to(uniform.device)
        return torch.bucketize(uniform, self._edges[uniform.device], right=True)

    def moments(self, means: Tensor) -> tuple[Tensor, Tensor]:
        """Mean and variance of each scalar."""
        weights = self.weights_for(means)
        mean = (weights * means).sum(0)
        return mean, (weights * (means - mean).square()).sum(0) + self.sigma**2

    def quantile(self, means: Tensor, level: float) -> Tensor:
        """Each scalar's smallest value at which the distribution function reaches ``level``."""
        exact = means.detach().cpu().double()
        weights = self.weights_for(exact)
        if self.sigma == 0:
            ordered, order = exact.sort(0)
            reached = weights.expand_as(exact).gather(0, order).cumsum(0)
            position = (reached < max(level - 1e-12, 1e-300)).sum(0, keepdim=True)
            return ordered.gather(0, position.clamp_max(len(exact) - 1))[0].to(means)
        low, high = exact.amin(0) - 9 * self.sigma, exact.amax(0) + 9 * self.sigma
        for _ in range(60):
            middle = (low + high) / 2
            below = (weights * torch.special.ndtr((middle - exact) / self.sigma)).sum(0) < level
            low, high = torch.where(below, middle, low), torch.where(below, high, middle)
        return high.to(means)

    def weights_for(self, means: Tensor) -> Tensor:
        """The weights, shaped to broadcast against ``means``."""
        return self.weights.to(means).view((-1,) + (1,) * (means.dim() - 1))


def log_mixture(u: Tensor, means: Tensor, weights: Tensor | None = None) -> Tensor:
    """log Σ_k p_k N(u; M_k, I) for points [n, D] and means [K, D]. By default p_k = 1/K."""
    log_weights = -math.log(len(means)) if weights is None else weights.log()
    terms = log_weights - torch.cdist(u, means).square() / 2
    return terms.logsumexp(1) - u.shape[1] * math.log(2 * math.pi) / 2


def select(means: Tensor, index: Tensor) -> Tensor:
    """The entries of ``means`` [K, *shape] that ``index`` [*batch, *shape or 1s] names."""
    if index.numel() == 1 and index.dim() < means.dim():
        return means.index_select(0, index.view(1)).view(means.shape[1:])
    extra = index.dim() - (means.dim() - 1)
    table = means.view(means.shape[:1] + (1,) * extra + means.shape[1:])
    shape = torch.broadcast_shapes(index.shape, table.shape[1:])
    return table.expand(len(means), *shape).gather(0, index.expand(1, *shape))[0]


def _checked_weights(weights: Weights, count: int) -> Tensor:
    if weights is None:
        return torch.tensor(1 / count, dtype=torch.float64, device="cpu").expand(count)
    given = torch.as_tensor(weights, dtype=torch.float64, device="cpu").detach()
    if given.shape != (count,):
        raise ValueError(
            f"weights has shape {tuple(given.shape)}, but num_components is {count}. "
            "Give one weight for each component."
        )
    if not (given >= 0).all() or not abs(float(given.sum()) - 1) < 1e-5:
        raise ValueError(
            f"weights must not be negative and must sum to 1, but {given.tolist()} "
            f"sum to {float(given.sum()):g}. Divide non-negative weights by their sum."
        )
    return given / given.sum()
