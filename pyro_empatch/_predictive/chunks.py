"""A weighted mixture of the draws' distributions, for one batch of rows."""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.distributions import Distribution, Normal

from .._data import seeded
from .targets import read_targets

_SIMULATIONS = 4000


def weighted_quantiles(values: Tensor, weights: Tensor, levels: Sequence[float]) -> Tensor:
    """Quantiles along the first dimension of ``values``, whose entries have ``weights``."""
    ordered, order = values.sort(0)
    reached = weights[order.cpu()].cumsum(0)
    positions = torch.stack([(reached < level - 1e-9).sum(0) for level in levels]).to(values.device)
    return ordered.gather(0, positions.clamp_max(len(values) - 1))


def per_row(log_prob: Tensor, row_dim: int = 0) -> Tensor:
    """Sum over everything that lies right of the rows."""
    return log_prob.reshape(*log_prob.shape[: row_dim + 1], -1).sum(-1)


def stacked_normals(distributions: Sequence[Distribution]) -> Normal | None:
    normals = [each for each in distributions if isinstance(each, Normal)]
    if len(normals) < len(distributions):
        return None
    loc, scale = torch.stack([d.loc for d in normals]), torch.stack([d.scale for d in normals])
    return Normal(loc, scale, validate_args=False)


class Chunk:
    """Quantiles and the distribution function are exact for normal draws, else simulated."""

    def __init__(self, distributions: Sequence[Distribution], weights: Tensor) -> None:
        self.weights = weights
        self.first = distributions[0]
        self.shape = self.first.batch_shape + self.first.event_shape
        self._normal = stacked_normals(distributions)
        self._others = distributions if self._normal is None else ()

    def moments(self) -> tuple[Tensor, Tensor, Tensor]:
        """The mean, the mean of the variances, and the variance of the means."""
        try:
            means, variances = self._each(lambda d: d.mean), self._each(lambda d: d.variance)
        except NotImplementedError:
            variances, means = torch.var_mean(self._simulate(), 1)
        mean = self._average(means)
        return mean, self._average(variances), self._average((means - mean).square())

    def log_prob(self, y: Tensor) -> Tensor:
        each = per_row(self._each(read_targets(y, self.first).log_prob), 1)
        return (each + self.weights.log().to(each)[:, None]).logsumexp(0)

    def cdf(self, y: Tensor) -> Tensor:
        if self._normal is not None:
            return self._average(self._normal.cdf(y))
        return self._average((self._simulate() <= y).to(y.dtype).mean(1))

    def quantiles(self, levels: Sequence[float]) -> Tensor:
        if self._normal is None:
            values = self._simulate()
            weights = self.weights.repeat_interleave(values.shape[1]) / values.shape[1]
            return weighted_quantiles(values.flatten(0, 1), weights, levels)
        return torch.stack([self._bisect(self._normal, level) for level in levels])

    def _bisect(self, normal: Normal, level: float) -> Tensor:
        """The mixture's quantile lies between the smallest and largest of its parts'."""
        z = float(torch.special.ndtri(torch.tensor(level, dtype=torch.float64, device="cpu")))
        low, high = torch.aminmax(normal.loc + z * normal.scale, dim=0)
        for _ in range(2 - round(math.log2(torch.finfo(low.dtype).eps))):
            middle = (low + high) / 2
            below = self.cdf(middle) < level
            low, high = torch.where(below, middle, low), torch.where(below, high, middle)
        return high

    def _simulate(self) -> Tensor:
        count = math.ceil(_SIMULATIONS / len(self.weights))
        with seeded(0):
            return self._each(lambda d: d.sample((count,)))

    def _each(self, function: Callable[[Distribution], Tensor]) -> Tensor:
        if self._normal is not None:
            return function(self._normal)
        return torch.stack([function(distribution) for distribution in self._others])

    def _average(self, values: Tensor) -> Tensor:
        return torch.tensordot(self.weights.to(values), values, 1)
