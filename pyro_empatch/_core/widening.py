"""A distribution whose centre is itself normally distributed."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch import distributions as dist
from torch.distributions import Distribution

_SHIFTED = (dist.Normal, dist.StudentT, dist.Laplace)
_POSITIVE = (dist.Poisson, dist.NegativeBinomial, dist.Gamma, dist.LogNormal)
_CLASSES = (dist.Categorical, dist.Bernoulli)
_MOST_LOG_VARIANCE = 1.8
"""With more, a positive distribution of a fixed mean would pile up at zero, and narrow again."""
_ADDED = "added_variance"


def has_classes(distribution: Distribution) -> bool:
    return isinstance(distribution, _CLASSES)


def can_widen(distribution: Distribution) -> bool:
    return isinstance(distribution, (*_SHIFTED, *_POSITIVE))


def centre_of(distribution: Distribution) -> Tensor:
    """The logits, the location, or the log of a positive distribution's mean."""
    if isinstance(distribution, _CLASSES):
        return distribution.logits
    if isinstance(distribution, (*_SHIFTED, dist.LogNormal)):
        return distribution.loc
    return distribution.mean.log()


def information_of(distribution: Distribution) -> Tensor:
    """The Fisher information of each entry of the centre, for any but a categorical."""
    if isinstance(distribution, dist.Bernoulli):
        return distribution.logits.sigmoid() * (-distribution.logits).sigmoid()
    if isinstance(distribution, dist.StudentT):
        return (distribution.df + 1) / (distribution.df + 3) / distribution.scale.square()
    if isinstance(distribution, (*_SHIFTED, dist.LogNormal)):
        return distribution.scale**-2
    return distribution.mean.square() / distribution.variance


def mean_of(distribution: Distribution) -> Tensor:
    """The mean, in a form that can be traced: torch's own for a t reads its values."""
    return distribution.loc if isinstance(distribution, dist.StudentT) else distribution.mean


def variance_of(distribution: Distribution) -> Tensor:
    """The variance, in a form that can be traced."""
    if isinstance(distribution, dist.StudentT):
        freedom = distribution.df
        return distribution.scale.square() * freedom / (freedom - 2).clamp_min(0)
    return distribution.variance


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
        share = 0.5 if isinstance(distribution, dist.Laplace) else 1.0
        if isinstance(distribution, dist.StudentT):
            share = (1 - 2 / distribution.df).clamp_min(0.1)  # type: ignore[assignment]
        scale = (distribution.scale.square() + share * variance).sqrt()
        freedom = [distribution.df] if isinstance(distribution, dist.StudentT) else []
        kind: Callable[..., Distribution] = type(distribution)
        wide = kind(*freedom, distribution.loc, scale, validate_args=False)
        setattr(wide, _ADDED, variance)
        return wide
    mean, variance = distribution.mean, variance.clamp(1e-9, _MOST_LOG_VARIANCE)
    found = _positive(distribution, mean, variance)
    setattr(found, _ADDED, (found.variance - distribution.variance).clamp_min(0))
    return found


def added_variance(distribution: Distribution) -> Tensor | None:
    """The part of the variance that ``widened`` added."""
    return getattr(distribution, _ADDED, None)


def _positive(distribution: Distribution, mean: Tensor, variance: Tensor) -> Distribution:
    """Its mean times a log-normal factor of mean 1, whose log has that ``variance``."""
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


def lower_root(covariance: Tensor) -> Tensor:
    """The Cholesky factors of small matrices that may be singular, by operations that ONNX has."""
    floor = 1e-6 * covariance.diagonal(0, -2, -1).sum(-1, keepdim=True) + 1e-20
    columns = []
    for i in range(covariance.shape[-1]):
        column = covariance[..., i] / (covariance[..., i, i, None].clamp_min(0) + floor).sqrt()
        covariance = covariance - column[..., :, None] * column[..., None, :]
        columns.append(column)
    return torch.stack(columns, -1)
