"""A head's distribution as a function of its centre, and widened by that centre's variance."""

from collections.abc import Callable

from torch import Tensor
from torch import distributions as dist
from torch.distributions import Distribution

from .._core.distributions import EPISTEMIC_VARIANCE, has_classes
from ..network.likelihood import Likelihood

_SHIFTED = (dist.Normal, dist.StudentT, dist.Laplace)
_POSITIVE = (dist.Poisson, dist.NegativeBinomial, dist.Gamma, dist.LogNormal)
_CLASSES = (dist.Categorical, dist.Bernoulli)
_MOST_LOG_VARIANCE = 1.8
"""With more, a positive distribution of a fixed mean would pile up at zero, and narrow again."""


def can_widen(distribution: Distribution) -> bool:
    """Whether it is of a known kind, or is positive and has a method ``widened`` of its own."""
    return isinstance(distribution, (*_SHIFTED, *_POSITIVE)) or hasattr(distribution, "widened")


def centre_of(distribution: Distribution) -> Tensor:
    """The logits, the location, or the log of a positive distribution's mean."""
    if isinstance(distribution, _CLASSES):
        return distribution.logits
    if isinstance(distribution, (*_SHIFTED, dist.LogNormal)):
        return distribution.loc
    return distribution.mean.log()


def untempered_centre(distribution: Distribution, head: Likelihood) -> Tensor:
    """The centre, which for classes is the logits at a temperature of 1."""
    return centre_of(distribution) * (head.temperature if has_classes(distribution) else 1)


def fisher_information(distribution: Distribution) -> Tensor:
    """The Fisher information of each entry of the centre, for any but a categorical."""
    if isinstance(distribution, dist.Bernoulli):
        return distribution.logits.sigmoid() * (-distribution.logits).sigmoid()
    if isinstance(distribution, dist.StudentT):
        return (distribution.df + 1) / (distribution.df + 3) / distribution.scale.square()
    if isinstance(distribution, (*_SHIFTED, dist.LogNormal)):
        return distribution.scale**-2
    return distribution.mean.square() / distribution.variance


def shifted(distribution: Distribution, shift: Tensor) -> Distribution:
    """A distribution of classes with ``shift`` added to its logits."""
    kind = dist.Categorical if isinstance(distribution, dist.Categorical) else dist.Bernoulli
    return kind(logits=centre_of(distribution) + shift, validate_args=False)


def widened(distribution: Distribution, variance: Tensor) -> Distribution:
    """The distribution with the same mean, if its centre has this ``variance``.

    It is exact for a normal, and otherwise has the right variance. A Poisson becomes a negative
    binomial.
    """
    if isinstance(distribution, _SHIFTED):
        share: Tensor | float = 0.5 if isinstance(distribution, dist.Laplace) else 1.0
        if isinstance(distribution, dist.StudentT):
            share = (1 - 2 / distribution.df).clamp_min(0.1)
        scale = (distribution.scale.square() + share * variance).sqrt()
        freedom = [distribution.df] if isinstance(distribution, dist.StudentT) else []
        kind: Callable[..., Distribution] = type(distribution)
        wide = kind(*freedom, distribution.loc, scale, validate_args=False)
        setattr(wide, EPISTEMIC_VARIANCE, variance)
        return wide
    mean, variance = distribution.mean, variance.clamp(1e-9, _MOST_LOG_VARIANCE)
    wide = _positive(distribution, mean, variance)
    setattr(wide, EPISTEMIC_VARIANCE, (wide.variance - distribution.variance).clamp_min(0))
    return wide


def _positive(distribution: Distribution, mean: Tensor, variance: Tensor) -> Distribution:
    """Its mean times a log-normal factor of mean 1, whose log has that ``variance``."""
    if hasattr(distribution, "widened"):
        return distribution.widened(variance)
    if isinstance(distribution, dist.LogNormal):
        scale = (distribution.scale.square() + variance).sqrt()
        return dist.LogNormal(distribution.loc - variance / 2, scale, validate_args=False)
    shape = getattr(distribution, "concentration", getattr(distribution, "total_count", None))
    factor = variance.expm1().clamp_min(1e-9)
    shape = 1 / (factor if shape is None else factor + (1 + factor) / shape)
    if isinstance(distribution, dist.Gamma):
        return dist.Gamma(shape, shape / mean, validate_args=False)
    return _Counts(shape, logits=mean.log() - shape.log(), validate_args=False)


class _Counts(dist.NegativeBinomial):
    """One that is nearly a Poisson needs double precision for its log density."""

    def log_prob(self, value: Tensor) -> Tensor:
        count, logits, seen = (t.cpu().double() for t in (self.total_count, self.logits, value))
        exact = dist.NegativeBinomial(count, logits=logits, validate_args=False)
        return exact.log_prob(seen).to(self.logits)
