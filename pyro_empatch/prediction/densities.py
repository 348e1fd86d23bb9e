"""A weighted mixture of the draws' distributions: its moments, density and quantiles."""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.distributions import Distribution, Normal, StudentT

from .._core.distributions import cdf_of, epistemic_variance, per_row
from .._core.precision import without_autocast
from .._core.processes import seeded
from .._core.targets import leading, read_targets

_SIMULATIONS = 4000


def quantile_of(distribution: Normal | StudentT, level: float) -> Tensor:
    from scipy.special import ndtri, stdtrit

    loc, scale = distribution.loc, distribution.scale
    if isinstance(distribution, Normal):
        return loc + float(ndtri(level)) * scale
    freedoms, places = distribution.df.cpu().double().unique(return_inverse=True)
    return loc + torch.as_tensor(stdtrit(freedoms.numpy(), level))[places].to(loc) * scale


def weighted_quantiles(values: Tensor, weights: Tensor, levels: Sequence[float]) -> Tensor:
    """Quantiles along the first dimension of ``values``, whose entries have ``weights``."""
    ordered, order = values.sort(0)
    reached = weights[order.cpu()].cumsum(0)
    positions = torch.stack([(reached < level - 1e-9).sum(0) for level in levels]).to(values.device)
    return ordered.gather(0, positions.clamp_max(len(values) - 1))


def mixture_moments(
    weights: Tensor, means: Tensor, variances: Tensor, added: Tensor | float = 0.0
) -> tuple[Tensor, Tensor, Tensor]:
    """The mean, the mean of the variances and the variance of the means, over dimension 0.

    What widening has ``added`` to the variances counts with the last.
    """
    weights = leading(weights.to(means), means)
    mean = means[0] + (weights * (means - means[0])).sum(0)  # An offset would magnify rounding.
    noise, apart = ((weights * term).sum(0) for term in (variances, (means - mean).square()))
    return mean, (noise - added).clamp_min(0), apart + added


def _stacked(distributions: Sequence[Distribution]) -> Normal | StudentT | None:
    """One distribution with the draws first, if they are all normal or all Student t."""
    for kind, names in ((Normal, ("loc", "scale")), (StudentT, ("df", "loc", "scale"))):
        if all(isinstance(distribution, kind) for distribution in distributions):
            parts = (torch.stack([getattr(d, name) for d in distributions]) for name in names)
            return kind(*parts, validate_args=False)  # type: ignore[arg-type, misc]
    return None


def pack_together(distributions: Sequence[Distribution]) -> None:
    """Move like distributions' parameters into one block each.

    Thousands of small tensors would each pin a freed activation's place in the heap.
    """
    for name, first in list(vars(distributions[0]).items()):
        if not isinstance(first, Tensor):
            continue
        held = (vars(distribution).get(name) for distribution in distributions)
        parts = [part for part in held if isinstance(part, Tensor) and part.shape == first.shape]
        if len(parts) == len(distributions):
            for distribution, row in zip(distributions, torch.stack(parts), strict=True):
                vars(distribution)[name] = row


def _unstacked(stack: Normal | StudentT | None) -> list[Distribution]:
    assert stack is not None
    parts = (getattr(stack, name) for name in ("df", "loc", "scale") if hasattr(stack, name))
    return [type(stack)(*arguments, validate_args=False) for arguments in zip(*parts, strict=True)]  # type: ignore[misc]


class DensityMixture:
    """A weighted mixture of the draws' distributions, for one batch of rows.

    Quantiles and the distribution function are exact for normal or t draws, else simulated.
    """

    def __init__(self, distributions: Sequence[Distribution], weights: Tensor) -> None:
        self.weights = weights
        self.first = distributions[0]
        self.shape = self.first.batch_shape + self.first.event_shape
        self._exact = _stacked(distributions)
        self._others = distributions if self._exact is None else ()
        added = zip(weights.tolist(), map(epistemic_variance, distributions), strict=True)
        self._added = sum(weight * variance for weight, variance in added if variance is not None)

    def moments(self) -> tuple[Tensor, Tensor, Tensor]:
        """The mean, the mean of the variances, and the variance of the means."""
        try:
            means, variances = self._by_draw(lambda d: d.mean), self._by_draw(lambda d: d.variance)
        except NotImplementedError:
            variances, means = torch.var_mean(self._simulate(), 1)
        return mixture_moments(self.weights, means, variances, self._added)

    def sample(self, count: int) -> Tensor:
        """New targets [count, rows, ...]. Each row takes its own draw."""
        picks = torch.multinomial(self.weights, count * self.shape[0], replacement=True)
        picks, picked = picks.view(count, -1), None
        for number, distribution in enumerate(self._others or _unstacked(self._exact)):
            values = distribution.sample((count,))
            mine = leading((picks == number).to(values.device), values)
            picked = values if picked is None else values.where(mine, picked)
        assert picked is not None
        return picked

    def log_prob(self, y: Tensor) -> Tensor:
        by_draw = per_row(self._by_draw(read_targets(y, self.first).log_prob), 1)
        return (by_draw + self.weights.log().to(by_draw)[:, None]).logsumexp(0)

    def cdf(self, y: Tensor) -> Tensor:
        if self._exact is not None:
            return self._average(cdf_of(self._exact, y))
        return self._average((self._simulate() <= y).to(y.dtype).mean(1))

    def quantiles(self, levels: Sequence[float]) -> Tensor:
        if self._exact is None:
            values = self._simulate()
            weights = self.weights.repeat_interleave(values.shape[1]) / values.shape[1]
            return weighted_quantiles(values.flatten(0, 1), weights, levels)
        return torch.stack([self._solve(self._exact, level) for level in levels])

    def _solve(self, draws: Normal | StudentT, level: float) -> Tensor:
        """Newton's method, kept between the smallest and the largest of the draws' quantiles."""
        low, high = torch.aminmax(quantile_of(draws, level), dim=0)
        eps, guess = torch.finfo(low.dtype).eps, (low + high) / 2
        tolerance = 4 * eps * (guess.abs() + draws.scale.amax(0))
        for _ in range(2 - round(math.log2(eps))):
            excess = self.cdf(guess) - level
            low, high = torch.where(excess < 0, guess, low), torch.where(excess < 0, high, guess)
            step = excess / self._average(draws.log_prob(guess).exp())
            moving = (step.abs() > tolerance) & (high - low > tolerance) & (excess.abs() > 2 * eps)
            if not moving.any():
                break
            inside = (low < guess - step) & (guess - step < high) & (2 * step.abs() < high - low)
            guess = torch.where(inside, guess - step, (low + high) / 2).where(moving, guess)
        return guess

    def _simulate(self) -> Tensor:
        count = math.ceil(_SIMULATIONS / len(self.weights))
        with seeded(0):
            return self._by_draw(lambda d: d.sample((count,)))

    def _by_draw(self, function: Callable[[Distribution], Tensor]) -> Tensor:
        if self._exact is not None:
            return function(self._exact)
        return torch.stack([function(distribution) for distribution in self._others])

    @without_autocast
    def _average(self, values: Tensor) -> Tensor:
        return torch.tensordot(self.weights.to(values), values, 1)
