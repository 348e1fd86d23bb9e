"""Distributions of counts and of positive targets, and the quantiles of their mixtures."""

import math
from collections.abc import Sequence
from typing import ClassVar, Self

import pyro.distributions as dist
import torch
from scipy import special
from torch import Tensor
from torch.distributions.utils import broadcast_all

_HALVINGS = 32


class WithZeros(dist.TorchDistribution):
    """A target that is 0 with probability ``zero``, and else has the mean ``size``.

    ``spread`` is the relative standard deviation of the rate behind it.
    """

    arg_constraints: ClassVar[dict[str, dist.constraints.Constraint]] = {}

    def __init__(self, size: Tensor, spread: Tensor, zero: Tensor, power: Tensor) -> None:
        self.parts = self.size, self.spread, self.zero, self.power = broadcast_all(
            size, spread, zero, power
        )
        super().__init__(self.size.shape, validate_args=False)

    @staticmethod
    def stacked(components: Sequence["WithZeros"]) -> "WithZeros":
        """One with the ``components`` first."""
        parts = zip(*(component.parts for component in components), strict=True)
        return type(components[0])(*map(torch.stack, parts))

    def expand(self, batch_shape: torch.Size, _instance: None = None) -> Self:
        return type(self)(*(part.expand(batch_shape) for part in self.parts))

    @property
    def mean(self) -> Tensor:
        return (1 - self.zero) * self.size

    @property
    def variance(self) -> Tensor:
        return (1 - self.zero) * (self._variance() + self.zero * self.size.square())

    def sample(self, sample_shape: tuple[int, ...] = ()) -> Tensor:
        expanded = self.expand(torch.Size(sample_shape) + self.batch_shape)
        return expanded._sample().detach() * (torch.rand_like(expanded.zero) >= expanded.zero)

    def cdf(self, value: Tensor) -> Tensor:
        return (value >= 0) * (self.zero + (1 - self.zero) * self._cdf(value.clamp_min(0)))

    def widened(self, variance: Tensor) -> Self:
        """The same, if the logarithm of its rate has this further ``variance``."""
        square = self.spread.square()
        return type(self)(
            self.size, (square + (1 + square) * variance.expm1()).sqrt(), self.zero, self.power
        )

    def _variance(self) -> Tensor:
        raise NotImplementedError

    def _sample(self) -> Tensor:
        raise NotImplementedError

    def _cdf(self, value: Tensor) -> Tensor:
        raise NotImplementedError


class Count(WithZeros):
    """A negative binomial, which is a Poisson whose rate is a gamma, with further zeros."""

    support = dist.constraints.nonnegative_integer

    def log_prob(self, value: Tensor) -> Tensor:
        shape, size, y = self.spread.double() ** -2, self.size.double(), value.double()
        ways = (y + shape).lgamma() - shape.lgamma() - (y + 1).lgamma()
        plain = (ways - shape * (size / shape).log1p() - y * (shape / size).log1p()).to(self.size)
        plain = plain + (-self.zero).log1p()
        return torch.where(value == 0, plain.logaddexp(self.zero.log()), plain)

    def _variance(self) -> Tensor:
        return self.size + (self.size * self.spread).square()

    def _sample(self) -> Tensor:
        return torch.poisson(dist.Gamma(self.spread**-2, self.spread**-2).sample() * self.size)

    def _cdf(self, value: Tensor) -> Tensor:
        shape = self.spread**-2
        arguments = shape, value.floor() + 1, shape / (shape + self.size)
        return torch.from_numpy(special.betainc(*(argument.numpy() for argument in arguments)))


class Positive(WithZeros):
    """A gamma raised to a whole ``power``: itself at 1, and nearly a log-normal at 8."""

    support = dist.constraints.nonnegative
    POWERS = (1.0, 2.0, 4.0, 8.0)

    def log_prob(self, value: Tensor) -> Tensor:
        shape, y = self._shape().double(), value.where(value > 0, 1).double()
        log_root = (y.log() - self._log_unit()) / self.power
        plain = shape * log_root - log_root.exp() - shape.lgamma() - (self.power * y).log()
        return torch.where(value > 0, plain.to(self.size) + (-self.zero).log1p(), self.zero.log())

    def _shape(self) -> Tensor:
        return (self.power / self.spread).square()

    def _log_unit(self) -> Tensor:
        shape = self._shape().double()
        return self.size.double().log() + shape.lgamma() - (shape + self.power).lgamma()

    def _variance(self) -> Tensor:
        """The ratio of gamma functions is written as a product, since ONNX has none."""
        shape, square = self._shape(), torch.ones_like(self.size)
        for term in range(int(self.POWERS[-1])):
            square = square * (1 + (self.power > term) * self.power / (shape + term))
        return (square - 1) * self.size.square()

    def _sample(self) -> Tensor:
        log_root = dist.Gamma(self._shape(), 1.0).sample().log()
        return (self.power * log_root + self._log_unit()).exp().to(self.size)

    def _cdf(self, value: Tensor) -> Tensor:
        root = ((value.log() - self._log_unit()) / self.power).exp()
        return torch.from_numpy(special.gammainc(self._shape().numpy(), root.numpy()))


def quantile(components: WithZeros, level: Tensor | float) -> Tensor:
    """The quantile of the even mixture over dimension 0, by bisection within Cantelli's bounds."""
    mean = components.mean.mean(0)
    deviation = (components.variance + (components.mean - mean).square()).mean(0).sqrt()
    odds, whole = (level / (1 - level)) ** 0.5, isinstance(components, Count)
    low, high = (mean - deviation / odds).clamp_min(0), mean + deviation * odds
    if whole:
        low, high = low.floor() - 1, high.ceil()
    for _ in range(math.ceil((high - low).max().log2()) if whole else _HALVINGS):
        middle = ((low + high) / 2).floor() if whole else (low + high) / 2
        reached = components.cdf(middle).mean(0) >= level
        low, high = low.where(reached, middle), middle.where(reached, high)
    return high.where(components.zero.mean(0) < level, 0)


def interval(components: WithZeros, prob: float) -> tuple[Tensor, Tensor]:
    """The interval of that mixture whose probability is nearest to ``prob``.

    Where single values have mass, the one between the central quantiles would hold much more.
    """

    def nearest(level: Tensor | float) -> tuple[Tensor, Tensor]:
        """The whole number whose distribution function is nearest to ``level``, and that value."""
        end = quantile(components, level)
        before, at = components.cdf(end - 1).mean(0), components.cdf(end).mean(0)
        earlier = level - before < at - level
        return end - earlier.double(), before.where(earlier, at)

    tail = (1 - prob) / 2
    if isinstance(components, Count):
        last_below, below = nearest(tail)
        upper = nearest((below + prob).clamp_max(1 - tail / 10))[0]
        return last_below + 1, upper.maximum(last_below + 1)
    lower = quantile(components, tail)
    return lower, quantile(components, prob + tail * (lower > 0).double())
