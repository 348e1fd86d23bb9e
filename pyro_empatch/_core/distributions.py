"""Distributions at another temperature, and weighted mixtures of them."""

import copy
import math
import operator
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor
from torch.distributions import Bernoulli, Categorical, Distribution, Normal, StudentT, Transform

from .processes import seeded
from .targets import leading, read_targets
from .tensors import Data, Placement
from .widening import added_variance

_SIMULATIONS = 4000
LOG_TEMPERATURES = np.sinh(np.linspace(-2.63, 2.63, 45))
"""Logarithms of factors from 1/1000 to 1000, closest near 1."""


def best_on_grid(nll: np.ndarray) -> tuple[float, float]:
    """The best temperature and the NLL there, from the NLL at each of ``LOG_TEMPERATURES``."""
    from scipy.interpolate import CubicSpline
    from scipy.optimize import minimize_scalar

    near = slice(max(int(nll.argmin()) - 3, 0), int(nll.argmin()) + 4)
    grid = LOG_TEMPERATURES[near]
    best = minimize_scalar(CubicSpline(grid, nll[near]), bounds=grid[[0, -1]], method="bounded")
    return math.exp(best.x), float(best.fun)


def tempered(distribution: Distribution, factor: Tensor | float) -> Distribution:
    """The logits divided by ``factor``, or the scale multiplied by it."""
    if isinstance(distribution, Categorical | Bernoulli):
        kind = Categorical if isinstance(distribution, Categorical) else Bernoulli
        return kind(logits=distribution.logits / factor, validate_args=False)
    if "scale" not in vars(distribution):
        raise TypeError(
            f"A {type(distribution).__name__} has neither logits nor a scale of its own to temper."
        )
    twin = copy.copy(distribution)
    vars(twin)["scale"] = vars(distribution)["scale"] * factor
    return twin


def cdf_of(distribution: Distribution, y: Tensor) -> Tensor:
    if not isinstance(distribution, StudentT):
        return distribution.cdf(y)
    from scipy.special import stdtr

    z = (y - distribution.loc) / distribution.scale
    return torch.as_tensor(stdtr(*(t.cpu().double().numpy() for t in (distribution.df, z)))).to(z)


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


def per_row(log_prob: Tensor, row_dim: int = 0) -> Tensor:
    """Sum over everything that lies right of the rows."""
    return log_prob.reshape(*log_prob.shape[: row_dim + 1], -1).sum(-1)


def mixture_moments(
    weights: Tensor, means: Tensor, variances: Tensor, added: Tensor | float = 0.0
) -> tuple[Tensor, Tensor, Tensor]:
    """The mean, the mean of the variances and the variance of the means, over dimension 0.

    What widening has ``added`` to the variances counts with the last.
    """
    weights = leading(weights.to(means), means)
    mean = (weights * means).sum(0)
    noise, apart = ((weights * each).sum(0) for each in (variances, (means - mean).square()))
    return mean, (noise - added).clamp_min(0), apart + added


def _stacked(distributions: Sequence[Distribution]) -> Normal | StudentT | None:
    """One distribution with the draws first, if they are all normal or all Student t."""
    for kind, names in ((Normal, ("loc", "scale")), (StudentT, ("df", "loc", "scale"))):
        if all(isinstance(each, kind) for each in distributions):
            parts = (torch.stack([getattr(d, name) for d in distributions]) for name in names)
            return kind(*parts, validate_args=False)  # type: ignore[arg-type, misc]
    return None


def pack_together(distributions: Sequence[Distribution]) -> None:
    """Move like distributions' parameters into one block each.

    Thousands of small tensors would each pin a freed activation's place in the heap.
    """
    for name, first in list(vars(distributions[0]).items()):
        parts = [vars(each).get(name) for each in distributions]
        if isinstance(first, Tensor) and all(
            getattr(p, "shape", None) == first.shape for p in parts
        ):
            for each, row in zip(distributions, torch.stack(parts), strict=True):  # type: ignore[arg-type]
                vars(each)[name] = row


def _unstacked(stack: Normal | StudentT | None) -> list[Distribution]:
    assert stack is not None
    parts = (getattr(stack, name) for name in ("df", "loc", "scale") if hasattr(stack, name))
    return [type(stack)(*each, validate_args=False) for each in zip(*parts, strict=True)]  # type: ignore[misc]


class Chunk:
    """A weighted mixture of the draws' distributions, for one batch of rows.

    Quantiles and the distribution function are exact for normal or t draws, else simulated.
    """

    def __init__(self, distributions: Sequence[Distribution], weights: Tensor) -> None:
        self.weights = weights
        self.first = distributions[0]
        self.shape = self.first.batch_shape + self.first.event_shape
        self._exact = _stacked(distributions)
        self._others = distributions if self._exact is None else ()
        added = zip(weights.tolist(), map(added_variance, distributions), strict=True)
        self._added = sum(weight * each for weight, each in added if each is not None)

    def moments(self) -> tuple[Tensor, Tensor, Tensor]:
        """The mean, the mean of the variances, and the variance of the means."""
        try:
            means, variances = self._each(lambda d: d.mean), self._each(lambda d: d.variance)
        except NotImplementedError:
            variances, means = torch.var_mean(self._simulate(), 1)
        return mixture_moments(self.weights, means, variances, self._added)

    def sample(self, count: int) -> Tensor:
        """New targets [count, rows, ...]. Each row takes its own draw."""
        picks = torch.multinomial(self.weights, count * self.shape[0], replacement=True)
        picks, found = picks.view(count, -1), None
        for number, each in enumerate(self._others or _unstacked(self._exact)):
            values = each.sample((count,))
            mine = leading((picks == number).to(values.device), values)
            found = values if found is None else values.where(mine, found)
        assert found is not None
        return found

    def log_prob(self, y: Tensor) -> Tensor:
        each = per_row(self._each(read_targets(y, self.first).log_prob), 1)
        return (each + self.weights.log().to(each)[:, None]).logsumexp(0)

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

    def _solve(self, each: Normal | StudentT, level: float) -> Tensor:
        """Newton's method, kept between the smallest and the largest of the draws' quantiles."""
        low, high = torch.aminmax(quantile_of(each, level), dim=0)
        eps, guess = torch.finfo(low.dtype).eps, (low + high) / 2
        tolerance = 4 * eps * (guess.abs() + each.scale.amax(0))
        for _ in range(2 - round(math.log2(eps))):
            excess = self.cdf(guess) - level
            low, high = torch.where(excess < 0, guess, low), torch.where(excess < 0, high, guess)
            step = excess / self._average(each.log_prob(guess).exp())
            moving = (step.abs() > tolerance) & (high - low > tolerance) & (excess.abs() > 2 * eps)
            if not moving.any():
                break
            inside = (low < guess - step) & (guess - step < high) & (2 * step.abs() < high - low)
            guess = torch.where(inside, guess - step, (low + high) / 2).where(moving, guess)
        return guess

    def _simulate(self) -> Tensor:
        count = math.ceil(_SIMULATIONS / len(self.weights))
        with seeded(0):
            return self._each(lambda d: d.sample((count,)))

    def _each(self, function: Callable[[Distribution], Tensor]) -> Tensor:
        if self._exact is not None:
            return function(self._exact)
        return torch.stack([function(distribution) for distribution in self._others])

    def _average(self, values: Tensor) -> Tensor:
        return torch.tensordot(self.weights.to(values), values, 1)


def moved(item: Data, place: Placement) -> Data:
    """A distribution with its tensors in that place, and without the checks that wait for it."""
    if isinstance(item, Tensor):
        return place(item)
    if isinstance(item, list):
        parts = [moved(each, place) for each in item]
        return item if all(map(operator.is_, parts, item)) else parts
    if not isinstance(item, Distribution | Transform) or isinstance(item, torch.nn.Module):
        return item
    held = vars(item)
    changed = {k: new for k, value in held.items() if (new := moved(value, place)) is not value}
    if changed or held.get("_validate_args"):
        vars(item := copy.copy(item)).update(changed, _validate_args=False)
    return item
